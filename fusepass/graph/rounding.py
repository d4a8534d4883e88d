"""Rounds Python numbers as a tensor of some dtype would store them."""

import math

import torch


def rounded_to(dtype: torch.dtype, number: float) -> float:
    """The nearest number of a floating dtype, with ties to even and overflow to infinity."""
    if number == 0 or not math.isfinite(number):
        return number
    limits = torch.finfo(dtype)
    spacing = max(2.0 ** (math.frexp(number)[1] - 1), limits.tiny) * limits.eps
    size = round(abs(number) / spacing) * spacing
    return math.copysign(size if size <= limits.max else math.inf, number)
