"""Notices a write to a loss's operand between its forward and its first backward.

Autograd does not count a write through `.data` or by a collective. A fused loss recomputes from
operands that the user's own calls would not have kept, such as a teacher's weight, so such a write
spoils a gradient that eager gets right.
"""

import torch
from torch import Tensor

_MOST_FORWARDS = 64  # that are remembered while no backward comes
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes


class Overwrites:
    def __init__(self, is_wanted: bool) -> None:
        self._remaining = _MOST_FORWARDS if is_wanted else 0
        # What a forward stored tells its backward from those of the other micro-batches.
        self._checksums: dict[tuple[int, int], list[int]] = {}

    @property
    def is_due(self) -> bool:
        return self._remaining > 0

    def remember(self, tensors: list[Tensor], stored: Tensor) -> None:
        self._remaining -= 1
        self._checksums[stored.data_ptr(), _checksum(stored)] = list(map(_checksum, tensors))

    def first_changed(self, tensors: list[Tensor], stored: Tensor) -> Tensor | None:
        before = self._checksums.get((stored.data_ptr(), _checksum(stored)), [])
        self._remaining, self._checksums = 0, {}
        pairs = zip(tensors, before, strict=False)
        return next((x for x, checksum in pairs if _checksum(x) != checksum), None)


def _checksum(x: Tensor) -> int:
    """A sum of integers wraps around, and so does not depend on its order."""
    integer = _INTEGERS.get(x.element_size())
    return int(x.detach().view(integer).sum(dtype=integer)) if integer else 0
