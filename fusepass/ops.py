"""The public xlogy, logit and sieve: argument checks in front of the fusepass:: operators.

The checks are plain Python, so they raise the same errors in eager and compiled code.
"""

from typing import Any

import torch
from torch import Tensor

from fusepass import decompositions  # noqa: F401 - defines the operators


def _check_real(function: str, name: str, value: Any) -> None:
    is_tensor = isinstance(value, Tensor)
    if value.is_complex() if is_tensor else not isinstance(value, (int, float)):
        got = value.dtype if is_tensor else type(value).__name__
        raise TypeError(f"{function}: {name} must be a real tensor or number, got {got}")


def _check_broadcast(function: str, names: str, a: Tensor, b: Tensor) -> None:
    for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False):
        if m != n and m != 1 and n != 1:
            raise ValueError(
                f"{function}: {names} must have shapes that broadcast, "
                f"got {list(a.shape)} and {list(b.shape)}"
            )


def _as_tensor(value: Tensor | float, other: Tensor | float) -> Tensor:
    """A number becomes a 0-dim tensor that promotes as the number would."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(other, Tensor):
        return torch.scalar_tensor(value)
    dtype = other.dtype if other.is_floating_point() else torch.get_default_dtype()
    # 0-dim operands do not widen the result, so halves can keep the number in float32.
    dtype = torch.promote_types(dtype, torch.float32) if other.ndim else dtype
    return torch.scalar_tensor(value, dtype=dtype, device=other.device)


def _script_xlogy(x: Tensor, y: Tensor) -> Tensor:
    return torch.ops.fusepass.xlogy(x, y)


def _script_logit(x: Tensor, eps: float | None = None) -> Tensor:
    if eps is not None and not (eps >= 0.0 and eps <= 0.5):
        raise ValueError("fusepass.logit: eps must be None or a number in [0, 0.5]")
    return torch.ops.fusepass.logit(x, eps)


def _script_sieve(a: Tensor, mask: Tensor, fill: int | float = 0) -> tuple[Tensor, Tensor]:
    if isinstance(fill, int):
        return torch.ops.fusepass.sieve(a, mask, fill)
    return torch.ops.fusepass.sieve(a, mask, fill)


def xlogy(x: Tensor | float, y: Tensor | float) -> Tensor:
    """x * log(y), and 0 where x is 0 unless y is NaN, as scipy.special.xlogy.

    At x = 0 the gradient for y is 0, and that for x is log(y) if y > 0 and 0 otherwise.
    """
    _check_real("fusepass.xlogy", "x", x)
    _check_real("fusepass.xlogy", "y", y)
    x, y = _as_tensor(x, y), _as_tensor(y, x)
    _check_broadcast("fusepass.xlogy", "x and y", x, y)
    return torch.ops.fusepass.xlogy.default(x, y)


def logit(x: Tensor | float, eps: float | None = None) -> Tensor:
    """log(x / (1 - x)), after clamping x to [eps, 1 - eps]. Halves are computed in float32."""
    _check_real("fusepass.logit", "x", x)
    if eps is not None and (isinstance(eps, bool) or not isinstance(eps, (int, float))):
        got = type(eps).__name__
        raise TypeError(f"fusepass.logit: eps must be None or a number in [0, 0.5], got {got}")
    if eps is not None and not 0 <= eps <= 0.5:
        raise ValueError(f"fusepass.logit: eps must be None or a number in [0, 0.5], got {eps}")
    return torch.ops.fusepass.logit.default(_as_tensor(x, 0.0), eps)


def sieve(a: Tensor | float, mask: Tensor, fill: Tensor | float = 0) -> tuple[Tensor, Tensor]:
    """(a where mask else fill, a where not mask else fill). Broadcasts as torch.where does."""
    _check_real("fusepass.sieve", "a", a)
    _check_real("fusepass.sieve", "fill", fill)
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"fusepass.sieve: mask must be a tensor of torch.bool, got {got}")
    if not isinstance(a, Tensor):
        a = torch.tensor(a, device=mask.device)
    _check_broadcast("fusepass.sieve", "a and mask", a, mask)
    if not isinstance(fill, Tensor):
        return torch.ops.fusepass.sieve.default(a, mask, fill)
    _check_broadcast("fusepass.sieve", "a and fill", a, fill)
    _check_broadcast("fusepass.sieve", "mask and fill", mask, fill)
    return torch.where(mask, a, fill), torch.where(mask, fill, a)


# TorchScript compiles these stand-ins in their place.
for _public, _script in ((xlogy, _script_xlogy), (logit, _script_logit), (sieve, _script_sieve)):
    vars(_public)["__prepare_scriptable__"] = lambda stand_in=_script: stand_in
