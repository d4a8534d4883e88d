"""fusepass.verify: hold a compile to the contract on the user's own inputs."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusepass.diagnostics import state
from fusepass.diagnostics.explain import Function, check_arguments, compiled_aside
from fusepass.diagnostics.float64 import InFloat64
from fusepass.diagnostics.recording import Recorder
from fusepass.engine.settings import split_options
from fusepass.options import Given
from fusepass.reporting import text
from fusepass.reporting.report import Report

# "Within rounding": this many units of the dtype's epsilon, for float32 and wider, then for halves.
_ROUNDINGS, _HALF_ROUNDINGS = 64, 4
_FLOAT64_DOUBT = 1e-3
Results = dict[str, Tensor]


@dataclass(frozen=True)
class Check:
    """One output or gradient. Errors are the largest absolute ones against float64."""

    name: str
    repaired: int  # not finite in eager, finite under fusepass
    still_not_finite: int
    eager_error: float
    fusepass_error: float
    breach: str | None = None
    rules: tuple[str, ...] = ()  # those without which the breach goes away


@dataclass(frozen=True)
class Verification:
    checks: list[Check]
    report: Report

    @property
    def ok(self) -> bool:
        return not any(check.breach for check in self.checks)

    def __str__(self) -> str:
        width = max((len(check.name) for check in self.checks), default=0)
        lines = [f"{'':{width}}  repaired  not finite  eager error  fusepass error"]
        lines += [
            f"{c.name:{width}}  {c.repaired:8}  {c.still_not_finite:10}  "
            f"{c.eager_error:11.1e}  {c.fusepass_error:14.1e}"
            for c in self.checks
        ]
        lines += [f"{text.place(r)}  {text.verdict(r)}  {r.rule}" for r in self.report.rewrites]
        for check in self.checks:
            if check.breach:
                culprit = ", ".join(check.rules) or "no single rule"
                lines.append(f"BREACH in {check.name}: {check.breach} (caused by {culprit})")
        return "\n".join([*lines, "the contract holds" if self.ok else "the contract is broken"])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def verify(fn: Function, options: Given = None) -> Callable[..., Verification]:
    """verify(fn)(*args, **kwargs) runs fn in eager, under fusepass and in float64, and compares
    every output and gradient. Tensors, gradients and random state are left as they were.
    """
    check_arguments("fusepass.verify", fn, options)
    ours = split_options(options)[0]

    def run(*args: Any, **kwargs: Any) -> Verification:
        with torch.compiler.set_stance("force_eager"):
            eager = _evaluate(fn, fn, args, kwargs)
            exact = _evaluate(fn, fn, args, kwargs, InFloat64())

        def compiled_results(extra: dict[str, Any]) -> tuple[Results, Report]:
            recorder = Recorder(wants_code=False)
            settings = {**(options or {}), **extra, "fallback_random": True}
            with compiled_aside(fn, settings, recorder) as compiled:
                return _evaluate(compiled, fn, args, kwargs), recorder.report()

        stock = cache(lambda: compiled_results({"fusepass.disable": True})[0])

        def checked(*excluded: str) -> tuple[list[Check], Report]:
            got, report = compiled_results({"fusepass.exclude": [*ours.exclude, *excluded]})
            checks = []
            for name, result in eager.items():
                sides = (name, result, got.get(name), exact.get(name), ours.strict)
                check = compare(*sides)
                checks.append(compare(*sides, stock().get(name)) if check.breach else check)
            return _with_half_repairs(checks), report

        checks, report = checked()
        if any(check.breach for check in checks):
            without = {r: checked(r)[0] for r in dict.fromkeys(r.rule for r in report.rewrites)}
            checks = [
                replace(c, rules=tuple(r for r in without if c.breach and not without[r][i].breach))
                for i, c in enumerate(checks)
            ]
        return Verification(checks, report)

    return run


def _with_half_repairs(checks: list[Check]) -> list[Check]:
    """A repair that leaves every output finite also silences the user's own test for NaN."""
    outputs = [c for c in checks if c.name.startswith("output")]
    unrepaired = [c for c in outputs if c.still_not_finite]
    if unrepaired or not any(c.repaired for c in outputs):
        return checks
    problem = "not finite, although the output was repaired to a finite value"
    halves = {c: f"{text.counted(c.still_not_finite, 'element')} {problem}" for c in checks}
    return [replace(c, breach=c.breach or halves[c]) if c.still_not_finite else c for c in checks]


def _evaluate(
    call: Function, fn: Function, args: Any, kwargs: Any, wide: InFloat64 | None = None
) -> Results:
    """Outputs, and the gradients of a fixed random weighting of them."""
    with state.preserved(fn, args, kwargs) as reached:
        named = list(state.reachable(_by_name(fn, args, kwargs)))
        args, kwargs, cut = state.stand_ins(args, kwargs)
        leaves = {
            n: cut.get(id(t), t) for n, t in named if isinstance(t, Tensor) and t.requires_grad
        }
        known = set(map(id, leaves.values()))
        leaves |= {name: leaf for name, leaf in reached.items() if id(leaf) not in known}
        with wide or nullcontext():
            returned = call(*args, **kwargs)
        outputs = {n: t for n, t in state.reachable({"output": returned}) if isinstance(t, Tensor)}
        results = {name: output.detach().clone() for name, output in outputs.items()}
        sources = {n: wide.twin(t) if wide else t for n, t in leaves.items() if t.is_leaf}
        roots = [t for t in outputs.values() if t.requires_grad and t.is_floating_point()]
        # A function that calls backward() itself has left its gradients in .grad.
        if roots and sources and all(leaf.grad is None for leaf in sources.values()):
            generator = torch.Generator().manual_seed(0)
            weights = [torch.randint(8, 24, t.shape, generator=generator).to(t) / 16 for t in roots]
            with wide or nullcontext():  # checkpointed code runs again here
                torch.autograd.backward(roots, weights, inputs=list(sources.values()))
        for name, leaf in sources.items():
            if leaf.grad is not None:
                results[f"gradient of {name}"] = leaf.grad.to_dense().clone()
        return results


def _by_name(fn: Function, args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        return dict(signature.bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


def compare(
    name: str,
    eager: Tensor,
    got: Tensor | None,
    exact: Tensor | None,
    strict: bool,
    stock: Tensor | None = None,
) -> Check:
    """Stock Inductor computes halves in float32, so its result conforms as well as eager's."""
    got = torch.zeros_like(eager) if got is None else got
    if got.shape != eager.shape or got.dtype != eager.dtype:
        mismatch = f"it is {got.dtype} {list(got.shape)}, not {eager.dtype} {list(eager.shape)}"
        return Check(name, 0, 0, 0.0, 0.0, mismatch)
    exact = eager if exact is None or exact.shape != eager.shape else exact
    roundings = _HALF_ROUNDINGS if eager.element_size() < 4 else _ROUNDINGS
    is_inexact = eager.is_floating_point() or eager.is_complex()
    limits = torch.finfo(eager.dtype) if is_inexact else None
    unit, underflow = (roundings * limits.eps, limits.tiny) if limits else (0, 0)
    wide = torch.promote_types(eager.dtype, torch.float64)
    eager, got, exact = (t.to("cpu", wide).flatten() for t in (eager, got, exact))
    was_finite, is_finite, is_known = eager.isfinite(), got.isfinite(), exact.isfinite()
    eager_error, error = (eager - exact).abs(), (got - exact).abs()
    # Sums cancel, so rounding is relative to a typical element as well as to each one's own size.
    typical = _median(got.abs()[is_finite & (got != 0)])
    allowed = unit * (got.abs() + typical + underflow) + 4 * _median(
        eager_error[was_finite & is_known]
    )
    # A gradient that is truly 0, as that of a bias before a batch norm, is noise and nothing else.
    worst = _largest(eager_error[was_finite & is_known])
    allowed += 16 * worst * (worst > _largest(exact.abs()[is_known]))
    # Where eager fails outright, the same formula may have few digits left in float64 too.
    doubt = torch.where(was_finite, 2 * eager_error, _FLOAT64_DOUBT * exact.abs())
    is_close = (error <= allowed + doubt) & is_known
    is_close |= (got - eager).abs() <= allowed
    as_stock = torch.zeros_like(is_close)
    if stock is not None and stock.numel() == got.numel():
        stock = stock.to("cpu", wide).flatten()
        as_stock = ((got - stock).abs() <= allowed) | (~is_finite & ~stock.isfinite())
        # Earlier layers in a narrow dtype leave a relative error, whatever this tensor's dtype is.
        noise = _median((eager_error / exact.abs())[was_finite & is_known & (exact != 0)])
        is_close |= is_known & (error <= allowed + doubt + 8 * noise * exact.abs())
    breaches = {
        "finite in eager and not under fusepass": was_finite & ~is_finite & (is_known | strict),
        "further from the truth than eager": was_finite & is_finite & ~is_close,
        "repaired to a value that float64 contradicts": ~was_finite
        & is_finite
        & is_known
        & ~is_close,
        "repaired although numerics is strict": ~was_finite & is_finite & strict,
    }
    breach = None
    for problem, where in breaches.items():
        where = where & ~as_stock
        if breach is None and where.any():
            i = int(where.nonzero()[0])
            example = f"element {i} is {got[i]:.7g}, eager {eager[i]:.7g}, float64 {exact[i]:.7g}"
            breach = f"{text.counted(int(where.sum()), 'element')} {problem}; {example}"
    repaired, left = int((~was_finite & is_finite).sum()), int((~is_finite).sum())
    return Check(name, repaired, left, worst, _largest(error[is_finite & is_known]), breach)


def _median(values: Tensor) -> float:
    return float(values.median()) if values.numel() else 0.0


def _largest(values: Tensor) -> float:
    return float(values.max()) if values.numel() else 0.0
