"""Runs unedited code in float64, as a reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
# Drawn in the dtype that was asked for, since float64 would give other numbers.
_DRAWS = (torch.rand, torch.randn, torch.rand_like, torch.randn_like)


class InFloat64(TorchFunctionMode):
    """Each narrower tensor that the code touches is replaced by one float64 copy."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def widen(self, item: Any) -> Any:
        if isinstance(item, torch.dtype):
            return torch.float64 if item in _NARROW else item
        if not isinstance(item, Tensor) or item.dtype not in _NARROW:
            return item
        if id(item) not in self._copies:
            is_input = item.is_leaf and item.requires_grad
            wide = item.detach().double().requires_grad_() if is_input else item.double()
            self._copies[id(item)] = (item, wide)
        return self._copies[id(item)][1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS:
            return func(*args, **({"dtype": torch.float32} | kwargs)).double()
        args, kwargs = tree_map(self.widen, (args, kwargs))
        return (Tensor.double if func in _CASTS else func)(*args, **kwargs)
