"""The composite definitions of xlogy, logit and sieve in ATen operations.

Autograd, vmap and Inductor all see through them, so they fuse with their neighbours in the forward
and in the backward. A gradient is withheld by selecting, never by multiplying by zero.
xlogy and logit must stay scriptable, as fusepass.jit.rewrite inlines them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Number = bool | int | float


def _floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x / 1


def _widened(x: Tensor, result: torch.dtype) -> Tensor:
    return x.to(torch.promote_types(result, torch.float32))


def _clamped(p: Tensor, eps: float) -> Tensor:
    """With torch.logit's gradient at a bound and at NaN. That of clamp() varies by version."""
    return torch.where((p >= eps) & (p <= 1 - eps), p, p.detach().clamp(eps, 1 - eps))


def xlogy(x: Tensor, y: Tensor) -> Tensor:
    """aten.xlogy has the right values; its gradients at x = 0 are NaN unless y > 0."""
    dtype = torch.result_type(x if y.is_floating_point() else _floating(x), y)
    x, y = _widened(x, dtype), _widened(y, dtype)
    live = (x != 0) | (y > 0)
    harmless = y.detach().clamp(min=1.0)  # keeps NaN, and spares forward-mode AD a 0 / 0
    return torch.xlogy(torch.where(live, x, x.detach()), torch.where(live, y, harmless)).to(dtype)


def logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = _floating(x)
    p = _widened(x, x.dtype)
    if eps is not None:
        p = _clamped(p, eps)
    # The built-in has the cheaper backward and the formula the cheaper forward.
    return (torch.logit(p) if p.requires_grad else torch.log(p / (1 - p))).to(x.dtype)


def sieve(a: Tensor, mask: Tensor, fill: Number = 0) -> tuple[Tensor, Tensor]:
    return torch.where(mask, a, fill), torch.where(mask, fill, a)


def aten_xlogy(x: Tensor | Number, y: Tensor | Number) -> Tensor:
    dtype = torch.result_type(x, y)  # type: ignore[arg-type]
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    like = x if isinstance(x, Tensor) else y
    assert isinstance(like, Tensor)
    wide = torch.promote_types(dtype, torch.float32)
    x, y = (
        v.to(wide) if isinstance(v, Tensor) else like.new_full((), v, dtype=wide) for v in (x, y)
    )
    vanishes = (x == 0) & ((y <= 0) | (y == math.inf))
    return (x * torch.log(torch.where(vanishes, 1.0, y))).to(dtype)


def aten_logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = _floating(x)
    p = _widened(x, x.dtype)
    p = p if eps is None or eps < 0 else _clamped(p, eps)
    return torch.log(p / (1 - p)).to(x.dtype)


# Saved programs name these operators, so a schema may gain optional arguments but never change.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "xlogy(Tensor x, Tensor y) -> Tensor": xlogy,
    "logit(Tensor x, float? eps=None) -> Tensor": logit,
    "sieve(Tensor a, Tensor mask, Scalar fill=0) -> (Tensor, Tensor)": sieve,
}
_library = torch.library.Library("fusepass", "DEF")
for _schema, _definition in _OPERATORS.items():
    _name = _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
    for _key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        _library.impl(_name, _definition, _key)


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    """Decompositions of the fusepass operators, aten.xlogy and aten.logit into simpler ATen ones.

    Pass it to `ExportedProgram.run_decompositions` or `functorch.compile.aot_function`.
    """
    return {
        torch.ops.fusepass.xlogy.default: xlogy,
        torch.ops.fusepass.logit.default: logit,
        torch.ops.fusepass.sieve.default: sieve,
        aten.xlogy.Tensor: aten_xlogy,
        aten.xlogy.Scalar_Self: aten_xlogy,
        aten.xlogy.Scalar_Other: aten_xlogy,
        aten.logit.default: aten_logit,
    }
