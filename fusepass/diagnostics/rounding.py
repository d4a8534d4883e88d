"""Runs unedited code with other rounding errors, to show how much of a result they can explain."""

from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd
from fusepass.nonfinite.tape import is_readable, op_name

# Operations that only select stay exact, since autograd finds a maximum again by equality.
_ROUNDING = {
    *"add sub mul div exp log sum mean mm addmm bmm baddbmm mv dot convolution".split(),
    *"_softmax _log_softmax".split(),
}


class RandomRounding(autograd.DispatchMode):
    """Moves each result of arithmetic by up to one epsilon of its own dtype."""

    supports_higher_order_operators = True

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if op_name(func) in _ROUNDING and is_readable(result) and result.is_floating_point():
            result.copy_(self._moved(result))
        return result

    def _moved(self, x: Tensor) -> Tensor:
        """Whole numbers, such as masks and counts, were computed exactly."""
        draws = torch.rand(x.shape, generator=self._generator, dtype=torch.float32, device="cpu")
        error = (2 * draws - 1).to(x.device) * torch.finfo(x.dtype).eps
        return torch.where(x == x.round(), x, x + x * error)
