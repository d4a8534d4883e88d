"""Runs output layers and their row program over chunks of rows."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import fakes
from fusepass.kernels.rows import aten, launching
from fusepass.rows import head_operators, operators
from fusepass.rows.expressions import TRUE
from fusepass.rows.program import Shape, scheduled

Chunk = slice | Tensor  # of rows
_ALIGNMENT = 128  # rows: the tile of a GPU's matmul


class _Loop:
    def __init__(
        self,
        text: str,
        wanted: list[int],
        needed: list[int],
        heads: list[int],
        chunk_bytes: int,
        tensors: list[Tensor],
    ) -> None:
        self.schedule = schedule = scheduled(text, tuple(wanted))
        self.heads, self.needed, self.tensors = head_operators.heads_in(heads), needed, tensors
        self.shapes = [kind.shape for kind in schedule.program.inputs]
        self.rows = tensors[0].numel() // tensors[0].size(-1)
        weights = {i: tensors[head.weight] for i, head in self.heads.items()}
        row_bytes = max(len(w) * w.element_size() for w in weights.values())
        is_masked = schedule.program.live is not TRUE
        live = aten.live_rows(schedule, tensors) if is_masked else None
        # A CPU skips the rows that are discarded. A GPU would have to wait for their number.
        skips = live is not None and fakes.is_on_cpu(live)
        self.chosen = live.nonzero()[:, 0] if live is not None and skips else None
        self.live = None if skips else live
        self.count = self.rows if self.chosen is None else len(self.chosen)
        self.step = _rows_per_chunk(self.count, max(1, chunk_bytes // row_bytes))
        self.buffers = {
            i: launching.on_huge_pages(schedule, w.new_empty(self.step, len(w)))
            for i, w in weights.items()
        }

    def results(self) -> list[Tensor]:
        return [x.zero_() for x in operators.empty_results(self.schedule, self.tensors[0])]

    def gradients(self) -> list[Tensor]:
        fresh = head_operators.empty_gradients(self.schedule, self.needed, self.tensors)
        return [launching.on_huge_pages(self.schedule, x).zero_() for x in fresh]

    def __iter__(self) -> Iterator[tuple[Chunk, list[Tensor], dict[int, Tensor]]]:
        """(the rows, the program's inputs for them, each head's hidden states)"""
        for start in range(0, self.count, self.step):
            rows: Any = slice(start, min(start + self.step, self.count))
            rows = rows if self.chosen is None else self.chosen[rows]
            inputs = [
                x
                if shape is Shape.COLUMN
                else _rows_of(x, rows)
                if shape is Shape.WIDE
                else x[rows]
                for x, shape in zip(self.tensors, self.shapes, strict=False)
            ]
            hidden = {i: inputs[i] for i in self.heads}
            for i, (_, weight, bias) in self.heads.items():
                if self.live is not None:  # a NaN in a discarded row must not reach the weights
                    hidden[i] = hidden[i].where(self.live[rows, None], 0)
                operands, out = (
                    (hidden[i], self.tensors[weight].t()),
                    self.buffers[i][: len(hidden[i])],
                )
                inputs[i] = (
                    torch.mm(*operands, out=out)
                    if bias < 0
                    else torch.addmm(self.tensors[bias], *operands, out=out)
                )
            yield rows, inputs, hidden

    def add_gradients(
        self,
        totals: list[Tensor],
        rows: Chunk,
        inputs: list[Tensor],
        hidden: dict[int, Tensor],
        given: list[Tensor],
    ) -> None:
        """The gradient of a head's logits is written over them."""
        schedule, total = self.schedule, dict(zip(self.needed, totals, strict=True))
        targets = [
            inputs[i] if i in self.heads else inputs[i].new_empty(inputs[i].shape)
            for i in schedule.wanted
        ]
        found = launching.backward(schedule, inputs, given, targets)
        for i, gradient in zip(schedule.wanted, found, strict=True):
            if head := self.heads.get(i):
                if head.weight in total:
                    _add_product(total[head.weight], gradient.t(), hidden[i])
                if head.bias in total:
                    total[head.bias] += gradient.sum(0, dtype=torch.float32)
                if i in total:
                    total[i].view(self.rows, -1)[rows] = gradient @ self.tensors[head.weight]
            elif self.shapes[i] is Shape.COLUMN:
                total[i] += gradient
            else:
                total[i].view(self.rows, *gradient.shape[1:])[rows] = gradient


def _rows_per_chunk(rows: int, most: int) -> int:
    """As few chunks as fit, of about one size."""
    even = math.ceil(rows / math.ceil(rows / most)) if rows else 1
    aligned = math.ceil(even / _ALIGNMENT) * _ALIGNMENT
    return min(aligned, max(rows, 1)) if aligned <= most else even


def _rows_of(x: Tensor, rows: Chunk) -> Tensor:
    if x.ndim <= 2 or x.is_contiguous():
        return x.view(-1, x.size(-1))[rows] if x.ndim != 2 else x[rows]
    index = (
        torch.arange(rows.start, rows.stop, device=x.device) if isinstance(rows, slice) else rows
    )
    place: list[Tensor] = []
    for size in x.shape[-2::-1]:
        index, place = index // size, [index % size, *place]
    return x[tuple(place)]


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cuda and total.is_contiguous():
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total += a @ b


def _store(results: list[Tensor], rows: Chunk, found: list[Tensor]) -> None:
    for result, part in zip(results, found, strict=False):
        result[rows] = part


def _forward(*call: Any) -> list[Tensor]:
    loop = _Loop(*call)
    results = loop.results()
    for rows, inputs, _ in loop:
        _store(results, rows, launching.forward(loop.schedule, inputs))
    return results


def _backward(*arguments: Any) -> list[Tensor]:
    *call, saved, tangents = arguments
    loop = _Loop(*call)
    gradients = loop.gradients()
    for rows, inputs, hidden in loop:
        loop.add_gradients(gradients, rows, inputs, hidden, [x[rows] for x in (saved, *tangents)])
    return gradients


def _both(*call: Any) -> list[Tensor]:
    loop = _Loop(*call)
    results, gradients = loop.results()[:-1], loop.gradients()
    for rows, inputs, hidden in loop:
        found = launching.forward(loop.schedule, inputs)
        _store(results, rows, found)
        loop.add_gradients(gradients, rows, inputs, hidden, found[-1:])
    return results + gradients


for _name, _kernel in {"forward": _forward, "backward": _backward, "both": _both}.items():
    operators.library.impl(f"_head_{_name}", _kernel, "CompositeExplicitAutograd")
