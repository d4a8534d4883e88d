"""What one of our operators is asked to compute, and how its tensors are cut into rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from fusepass.rows.program import ColumnShard, Head, RowProgram, Schedule, Shape

Chunk = slice | Tensor  # of rows
# The most logits that a slow fallback takes at a time, since it keeps all their intermediates.
UNFUSED_CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True, eq=False)
class Plan:
    """Its tensors are the program's inputs, with hidden states in the place of each head's logits,
    and then the heads' weights and biases.
    """

    schedule: Schedule
    needed: tuple[int, ...] = ()  # the tensors that get a gradient
    chunk_bytes: int = 0
    is_a_sample: bool = False  # A check takes this rank's columns for whole rows.

    @property
    def program(self) -> RowProgram:
        return self.schedule.program

    @property
    def shard(self) -> ColumnShard | None:
        """None if running it involves no other rank."""
        return None if self.is_a_sample else self.program.shard

    @cached_property
    def heads(self) -> dict[int, Head]:
        return {head.hidden: head for head in self.program.heads}

    def shape(self, position: int) -> Shape:
        """Weights and biases, which follow the inputs, are shared by all rows as a column is."""
        inputs = self.program.inputs
        return inputs[position].shape if position < len(inputs) else Shape.COLUMN

    def empty_gradients(self, tensors: list[Tensor], sums_chunks: bool = False) -> list[Tensor]:
        """A weight's has the weight's layout. One that several chunks add to is float32."""
        gradients = []
        for i in self.needed:
            x, is_a_weight = tensors[i], i >= len(self.program.inputs)
            dtype = torch.float32 if sums_chunks and self.shape(i) is Shape.COLUMN else x.dtype
            layout = torch.preserve_format if is_a_weight else torch.contiguous_format
            gradients.append(torch.empty_like(x, dtype=dtype, memory_format=layout))
        return gradients

    def add_chunk(self, position: int, total: Tensor, rows: Chunk, part: Tensor) -> None:
        """Takes one chunk's part of a tensor's gradient into the total."""
        if self.shape(position) is Shape.COLUMN:
            total += part
        else:
            total.view(-1, *part.shape[1:])[rows] = part

    def row_length(self, tensors: list[Tensor]) -> int:
        return len(tensors[self.heads[0].weight]) if 0 in self.heads else tensors[0].size(-1)

    def at_rows(self, tensors: Sequence[Tensor], rows: Chunk) -> list[Tensor]:
        return [_at_rows(x, self.shape(i), rows) for i, x in enumerate(tensors)]


@cache
def planned(text: str, needed: tuple[int, ...]) -> Plan:
    program = RowProgram.from_text(text)
    inputs = range(len(program.inputs))
    wanted = tuple(i for i in inputs if any(j in needed for j in program.sources_of(i)))
    return Plan(Schedule(program, wanted), needed, program.settings.chunk_bytes)


def chunks_lower_the_peak(logit_bytes: float, half_weight_bytes: float, chunk_bytes: float) -> bool:
    """Across chunks, the gradient of a half weight is summed in float32, which takes twice its
    bytes. That exists first beside a chunk, and then beside the half that it is rounded to.
    """
    chunked = 2 * half_weight_bytes + max(half_weight_bytes, chunk_bytes)
    return chunked < half_weight_bytes + logit_bytes


def row_count(tensors: Sequence[Tensor]) -> int:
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
