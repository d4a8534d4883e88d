"""Says why an optimizer made a NaN or inf of finite gradients."""

import math
from typing import Any

import torch
from torch import Tensor

from fusepass.nonfinite import checks, wording
from fusepass.nonfinite.tape import Site
from fusepass.reporting.findings import Origin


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
