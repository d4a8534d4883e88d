"""Says why an optimizer made a NaN or inf of finite gradients."""

import inspect
import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd
from fusepass.graph import source
from fusepass.graph.walking import walk
from fusepass.nonfinite import checks, wording
from fusepass.nonfinite.tape import Site
from fusepass.reporting.findings import Origin

_TESTS = {*"isnan isinf isfinite nan_to_num nan_to_num_".split()}


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def origin_in(optimizer: torch.optim.Optimizer, parameter: Tensor, name: str, site: Site) -> Origin:
    groups = optimizer.param_groups
    group = next(each for each in groups if any(x is parameter for x in each["params"]))
    values = checks.local(parameter)
    assert values is not None
    cause, hint = _cause(group, optimizer.state.get(parameter, {}), values, parameter.grad)
    what = f"{type(optimizer).__name__} wrote {wording.bad_elements(values)} to {name}"
    return wording.origin_at(Site("step", site.stack), "optimizer", f"{what}: {cause}", hint)


def _cause(
    group: dict[str, Any], state: dict[str, Any], values: Tensor, gradient: Tensor | None
) -> tuple[str, str]:
    dtype, eps = str(values.dtype).removeprefix("torch."), group.get("eps")
    numbers = {
        k: float(x) for k, x in group.items() if k in ("lr", "weight_decay") and x is not None
    }
    if name := next((name for name, x in numbers.items() if not math.isfinite(x)), None):
        return f"its {name} is {numbers[name]}", "check the scheduler, or whatever sets that"
    is_bad = ~values.isfinite()
    kept = {k: x for k, v in state.items() if (x := checks.local(v)) is not None}
    kept = {name: x[is_bad] for name, x in kept.items() if x.shape == values.shape}
    if isinstance(eps, float) and torch.tensor(eps, dtype=values.dtype) == 0:
        if divisor := next((k for k, x in kept.items() if (x == 0).all()), None):
            wider = "keep the parameters in float32 and use autocast, or " if eps else ""
            least = max(torch.finfo(values.dtype).tiny, 1e-8)
            cause = f"eps={eps:g} is 0 in {dtype}, and so is {divisor}, by which it divides"
            return cause, f"{wider}raise eps to {least:.0e} or more"
    local = checks.local(gradient)
    sizes = f", with gradients up to {float(local.abs().max()):.3g}" if local is not None else ""
    sizes += f" and lr={numbers['lr']:g}" if sizes and "lr" in numbers else ""
    if name := next((name for name, x in kept.items() if not x.isfinite().all()), None):
        hint = "clip the gradients, or check the state that was loaded"
        return f"its state {name} is not finite in {dtype}{sizes}", hint
    hint = "lower the learning rate, clip the gradients, or keep the parameters in a wider dtype"
    return f"the update is not finite in {dtype}{sizes}", hint


def looks_for_nan(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its step, a hook of it, or an optimizer that it wraps reaches a test for NaN."""

    def wrapped(outer: Any) -> list[Any]:
        return [x for x in vars(outer).values() if isinstance(x, torch.optim.Optimizer)]

    chain = list(walk([optimizer], wrapped, None))
    hooks = [hook for each in chain for hook in autograd.step_hooks_of(each)]
    classes = [base for each in (*chain, *hooks) for base in type(each).__mro__]

    def functions(x: Any) -> list[Any]:
        """It may also be a method of any kind, a partial or a callable object."""
        inside = (x, getattr(x, "func", None), getattr(x, "__func__", None), type(x).__call__)
        found = map(inspect.unwrap, filter(inspect.isfunction, inside))
        return [f for f in found if not source.is_machinery(f.__code__.co_filename)]

    def names_in(function: Any) -> set[str]:
        codes = walk([function.__code__], lambda c: filter(inspect.iscode, c.co_consts), None)
        return {name for code in codes for name in code.co_names}

    def called_by(function: Any) -> list[Any]:
        scopes = [function.__globals__, *map(vars, classes)]
        named = [scope[name] for name in names_in(function) for scope in scopes if name in scope]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is not assigned.
                named.append(cell.cell_contents)
        return [f for x in named for f in functions(x)]

    first = (type(optimizer).step, *hooks)
    reached = walk([f for x in first for f in functions(x)], called_by, None)
    return any(not _TESTS.isdisjoint(names_in(function)) for function in reached)
