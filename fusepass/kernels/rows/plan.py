"""What one of our operators is asked to compute, and how its tensors are cut into rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusepass.rows.head_operators import Head
from fusepass.rows.program import Schedule, Shape

Chunk = slice | Tensor  # of rows


@dataclass(frozen=True, eq=False)
class Plan:
    """A row program, with the heads that give its logits if it has any."""

    schedule: Schedule
    needed: tuple[int, ...]  # the tensors that get a gradient
    heads: dict[int, Head]
    chunk_bytes: int = 0

    def shape(self, position: int) -> Shape:
        """Weights and biases, which follow the inputs, are shared by all rows as a column is."""
        inputs = self.schedule.program.inputs
        return inputs[position].shape if position < len(inputs) else Shape.COLUMN

    def row_length(self, tensors: list[Tensor]) -> int:
        return len(tensors[self.heads[0].weight]) if 0 in self.heads else tensors[0].size(-1)

    def at_rows(self, tensors: list[Tensor], rows: Chunk) -> list[Tensor]:
        return [_at_rows(x, self.shape(i), rows) for i, x in enumerate(tensors)]


def row_count(tensors: list[Tensor]) -> int:
    return tensors[0].shape[:-1].numel()


def _at_rows(x: Tensor, shape: Shape, rows: Chunk) -> Tensor:
    if shape is not Shape.WIDE:
        return x if shape is Shape.COLUMN else x[rows]
    if x.ndim <= 2 or x.is_contiguous():
        return x.view(-1, x.size(-1))[rows] if x.ndim != 2 else x[rows]
    index = (
        torch.arange(rows.start, rows.stop, device=x.device) if isinstance(rows, slice) else rows
    )
    place: list[Tensor] = []
    for size in x.shape[-2::-1]:
        index, place = index // size, [index % size, *place]
    return x[tuple(place)]


def slices(rows: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
