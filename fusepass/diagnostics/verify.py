"""fusepass.verify: hold a compile to the contract on the user's own inputs."""

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusepass.diagnostics import state
from fusepass.diagnostics.comparison import Check, compare
from fusepass.diagnostics.explain import Function, check_arguments, compiled_in_isolation
from fusepass.diagnostics.float64 import InFloat64
from fusepass.diagnostics.recording import Recorder
from fusepass.diagnostics.rounding import RandomRounding
from fusepass.engine.settings import split_options
from fusepass.options import Given
from fusepass.reporting import text
from fusepass.reporting.report import Report

_DISTURBED_RUNS = 3
Results = dict[str, Tensor]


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
                fallback = "Inductor, and no rule" if check.stock_agrees else "no single rule"
                culprit = ", ".join(check.rules) or fallback
                lines.append(f"BREACH in {check.name}: {check.breach} (caused by {culprit})")
        lines.append("the contract holds" if self.ok else "the contract is broken")
        if bad := [c.name for c in self.checks if c.really_not_finite]:
            lines[-1] += (
                f", but NaN or inf is really in {', '.join(bad)}, under fusepass as in eager"
            )
            lines.append("help: fusepass.locate names the line where it is born")
        return "\n".join(lines)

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
            recorder = Recorder(wants_code=False, evidence_bytes=math.inf)
            settings = {**(options or {}), **extra, "fallback_random": True}
            with compiled_in_isolation(fn, settings, recorder) as compiled:
                return _evaluate(compiled, fn, args, kwargs), recorder.report()

        stock = cache(lambda: compiled_results({"fusepass.disable": True})[0])
        disturbed = cache(lambda: _disturbed_results(fn, args, kwargs))

        def checked(*excluded: str) -> tuple[list[Check], Report]:
            got, report = compiled_results({"fusepass.exclude": [*ours.exclude, *excluded]})
            checks = []
            for name, result in eager.items():
                sides = (name, result, got.get(name), exact.get(name), ours.strict)
                check = compare(*sides)
                if check.breach:
                    others = [results[name] for results in disturbed() if name in results]
                    check = compare(*sides, stock().get(name), others)
                checks.append(check)
            return _flag_partial_repairs(checks), report

        checks, report = checked()
        if any(check.breach and not check.stock_agrees for check in checks):
            without = {r: checked(r)[0] for r in dict.fromkeys(r.rule for r in report.rewrites)}
            checks = [
                replace(c, rules=tuple(r for r in without if c.breach and not without[r][i].breach))
                for i, c in enumerate(checks)
            ]
        return Verification(checks, report)

    return run


def _disturbed_results(fn: Function, args: Any, kwargs: Any) -> list[Results]:
    found = []
    for seed in range(_DISTURBED_RUNS):
        # A disturbed value may fail a check of its range, such as that of a probability.
        with suppress(Exception), torch.compiler.set_stance("force_eager"), RandomRounding(seed):
            found.append(_evaluate(fn, fn, args, kwargs))
    return found


def _flag_partial_repairs(checks: list[Check]) -> list[Check]:
    """Objects to a NaN gradient behind repaired outputs, which hide it from the user's checks."""
    outputs = [c for c in checks if c.name.startswith("output")]
    unrepaired = [c for c in outputs if c.still_not_finite]
    if unrepaired or not any(c.repaired for c in outputs):
        return checks
    problem = "not finite, although the output was repaired to a finite value"
    texts = {c: f"{text.counted(c.still_not_finite, 'element')} {problem}" for c in checks}
    return [replace(c, breach=c.breach or texts[c]) if c.still_not_finite else c for c in checks]


def _evaluate(
    call: Function, fn: Function, args: Any, kwargs: Any, wide: InFloat64 | None = None
) -> Results:
    """Outputs, and the gradients of a fixed random weighting of them."""
    with state.preserved(fn, args, kwargs) as reached:
        named = list(state.reachable(state.named_arguments(fn, args, kwargs)))
        args, kwargs, cut = state.detached_arguments(args, kwargs)
        leaves = {
            n: cut.get(id(t), t) for n, t in named if isinstance(t, Tensor) and t.requires_grad
        }
        known = set(map(id, leaves.values()))
        leaves |= {name: leaf for name, leaf in reached.items() if id(leaf) not in known}
        with wide or nullcontext():
            returned = call(*args, **kwargs)
        outputs = {n: t for n, t in state.reachable({"output": returned}) if isinstance(t, Tensor)}
        results = {name: output.detach().clone() for name, output in outputs.items()}
        sources = {n: wide.widen(t) if wide else t for n, t in leaves.items() if t.is_leaf}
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
