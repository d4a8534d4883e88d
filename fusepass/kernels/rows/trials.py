"""Tries our own kernel for one of a head's products beside torch.mm: is it right, and faster?"""

import time
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import storages
from fusepass.kernels.rows import matmuls, tiled

_COMPARED_ROWS, _COMPARED_WORDS = 23, 1031  # so that tiles and blocks have ragged edges
# Multiplications for each thread. With fewer, all would stay in the cache, unlike in a real call.
_TIMED_WORK, _FEWEST_TIMED_WORDS = 1 << 31, 2048
_MOST_ROUNDS, _SECONDS = 5, 0.25
_MARGIN = 0.95  # A tie goes to torch.mm, which later processes need not load a library for.


class Product(Enum):
    """Each is named as its function is, in both `matmuls.py` and `tiled.py`."""

    LOGITS = "write_logits"
    HIDDEN_GRADIENT = "hidden_gradient"
    WEIGHT_GRADIENT = "add_weight_gradient"

    def by(self, module: ModuleType) -> Any:
        return getattr(module, self.value)


def _arguments(
    product: Product,
    weight: Tensor,
    result_dtype: torch.dtype,
    rows: int,
    fill: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    logits = fill(matmuls.logits_buffer(weight, rows))
    hidden = fill(weight.new_empty(rows, weight.size(1)))
    if product is Product.LOGITS:
        return [logits, hidden, weight, fill(weight.new_empty(len(weight)))]
    if product is Product.HIDDEN_GRADIENT:
        return [logits, weight]
    return [fill(torch.empty_like(weight, dtype=result_dtype)), logits, hidden]


def _result(function: Callable[..., Tensor | None], arguments: list[Tensor]) -> Tensor:
    with storages.without_autocast():
        returned = function(*arguments)
    return arguments[0] if returned is None else returned


def compare(product: Product, weight: Tensor, result_dtype: torch.dtype) -> None:
    """Raises if our kernel differs from torch.mm for a weight of this width and layout. Sums of
    small whole numbers are exact in any order, so no tolerance is needed.
    """
    generator = torch.Generator().manual_seed(0)

    def fill(x: Tensor) -> Tensor:
        return x.random_(-4, 5, generator=generator)

    few = fill(torch.empty_like(weight[:_COMPARED_WORDS]))
    arguments = _arguments(product, few, result_dtype, _COMPARED_ROWS, fill)
    expected = _result(product.by(matmuls), [x.to(torch.float32, copy=True) for x in arguments])
    if not torch.equal(_result(product.by(tiled), arguments), expected.to(result_dtype)):
        raise ArithmeticError(f"{product.value} differed from torch.mm")


def is_tiled_faster(product: Product, weight: Tensor, result_dtype: torch.dtype, rows: int) -> bool:
    """They take turns on the first words of the weight, and the best time of each counts."""
    words = _TIMED_WORK * torch.get_num_threads() // (rows * weight.size(1))
    part = weight[: max(words, _FEWEST_TIMED_WORDS)]
    arguments = _arguments(product, part, result_dtype, rows, partial(Tensor.fill_, value=0.5))
    times: dict[ModuleType, list[float]] = {tiled: [], matmuls: []}
    for done in range(1, _MOST_ROUNDS + 1):
        for module, own in times.items():
            start = time.perf_counter()
            _result(product.by(module), arguments)
            own.append(time.perf_counter() - start)
        # The first round may include work that torch does only once for a shape.
        if done > 1 and sum(map(sum, times.values())) > _SECONDS:
            break
    return min(times[tiled]) < _MARGIN * min(times[matmuls])
