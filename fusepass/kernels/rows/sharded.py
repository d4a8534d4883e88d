"""Runs a row program on a rank's own columns. After each pass the ranks exchange a few numbers a
row, and each merges them in the same order, so that all get the same results.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusepass._torch import dtensors
from fusepass.kernels.rows import aten
from fusepass.rows import shards
from fusepass.rows.expressions import LENGTH, Expr, Fn, node
from fusepass.rows.plan import Plan, row_count
from fusepass.rows.program import ColumnShard, Schedule, Shape, corrected
from fusepass.rows.shards import FIRST_COLUMN, Part

# Runs one kernel, as a `launching.Launcher` does for a schedule that it already knows.
Kernel = Callable[[Schedule, str, Sequence[Tensor], Sequence[Tensor]], int]
Known = dict[Expr, Tensor]  # each is rows x 1
_ALIGNED_COLUMNS = 16  # A GPU's kernel may write up to the next such boundary.


@dataclass(frozen=True)
class _Piece:
    """Some of this rank's columns, and where they begin in the whole row."""

    columns: slice
    first: int


def _pieces(plan: Plan, count: int) -> list[_Piece]:
    """A sample's rows are whole. They are cut in two, so that a check covers the merge as well."""
    if plan.shard:
        return [_Piece(slice(0, count), plan.shard.first)]
    middle = count // 2 // _ALIGNED_COLUMNS * _ALIGNED_COLUMNS
    return [_Piece(slice(a, b), a) for a, b in ((0, middle), (middle, count)) if b > a]


def launch(
    plan: Plan, kernel: Kernel, phase: str, inputs: Sequence[Tensor], others: Sequence[Tensor]
) -> int:
    schedule, rows, count = plan.schedule, row_count(inputs), inputs[0].size(-1)
    length = plan.shard.length if plan.shard else count
    kinds = schedule.program.inputs

    def filled(number: int) -> Tensor:
        return inputs[0].new_full((), number, dtype=torch.float32).expand(rows, 1)

    known: Known = {LENGTH: filled(length)}
    for i, x in enumerate(inputs):
        if kinds[i].shape is Shape.LABEL:
            known[node(Fn.LABEL, slot=i)] = x[:, None].float()

    def inputs_for(part: Part, piece: _Piece) -> list[Tensor]:
        own = [
            _own_labels(x, piece, length)
            if kind.shape is Shape.LABEL
            else (x[..., piece.columns] if kind.has_columns else x)
            for x, kind in zip(inputs, kinds, strict=True)
        ]
        values = known | {FIRST_COLUMN: filled(piece.first)}
        return own + [values[x][:, 0] for x in part.given]

    if phase == "backward":
        stored, count_before = others[0], 1 + len(schedule.tangents)
        known |= {x: stored[:, i, None] for i, x in enumerate(schedule.saved)}
        part = shards.backward_part(schedule)
        for piece in _pieces(plan, count):
            gradients = [
                x[..., piece.columns] if kinds[i].has_columns else x
                for i, x in zip(schedule.wanted, others[count_before:], strict=True)
            ]
            given = [*others[:count_before], *gradients]
            kernel(part.schedule, phase, inputs_for(part, piece), given)
        return 0
    for part in shards.forward_parts(schedule):
        shares = []
        for piece in _pieces(plan, count):
            outputs = part.schedule.empty_results(inputs[0])
            if failed := kernel(part.schedule, phase, inputs_for(part, piece), outputs):
                return failed
            shares.append(torch.stack(outputs[:-1]))
        every = _gathered(shares[0], plan.shard) if plan.shard else torch.stack(shares)
        known |= _merged(schedule, part, every, inputs, known)
    return aten.forward(schedule, inputs, others, known)


def _gathered(x: Tensor, shard: ColumnShard) -> Tensor:
    return dtensors.gathered(x, shard.group, shard.ranks)


def _own_labels(labels: Tensor, piece: _Piece, length: int) -> Tensor:
    """One that is out of range stays so, for the kernel to report."""
    nearest = (labels - piece.first).clamp(0, piece.columns.stop - piece.columns.start - 1)
    return nearest.where((labels >= 0) & (labels < length), -1)


def _merged(
    schedule: Schedule, part: Part, shares: Tensor, inputs: Sequence[Tensor], known: Known
) -> Known:
    """`shares` is ranks x reductions x rows. They are joined as the blocks of one row are."""
    own = dict(zip(part.gives, shares[..., None].unbind(1), strict=True))
    merged = {x: own[x].amax(0) for x in own if x.fn in (Fn.SHIFT_MAX, Fn.MAX)}
    rises = {node(Fn.MAX_DELTA, x): own[x] - merged[x] for x in merged if x.fn is Fn.SHIFT_MAX}
    running = [x for x in own if x.fn is Fn.RUNNING]
    found = aten.evaluated(schedule, list(map(corrected, running)), inputs, known | own | rises)
    own |= dict(zip(running, found, strict=True))
    return merged | {x: own[x].sum(0) for x in own if x not in merged}


def live_anywhere(live: Tensor, shard: ColumnShard) -> Tensor:
    """All ranks must cut the same rows into the same chunks, even if their masks differ."""
    return _gathered(live.to(torch.uint8), shard).any(0).bool()


def largest_of(numbers: list[int], shard: ColumnShard, like: Tensor) -> list[int]:
    """Over the ranks, for each position."""
    return _gathered(like.new_tensor(numbers, dtype=torch.int64), shard).amax(0).tolist()


def _dim_of_columns(plan: Plan, position: int) -> int | None:
    if position >= len(plan.program.inputs):
        return 0  # a weight or a bias
    is_cut = plan.program.inputs[position].has_columns and position not in plan.heads
    return -1 if is_cut else None


def with_whole_rows(plan: Plan, tensors: list[Tensor]) -> list[Tensor]:
    """For the twin, which knows nothing of shards. A head gathers its weight, and no logits."""

    def whole(position: int, x: Tensor) -> Tensor:
        dim, shard = _dim_of_columns(plan, position), plan.shard
        if dim is None or shard is None:
            return x
        shape = list(x.shape)
        shape[dim] = shard.length
        padded = x.new_zeros(shape, dtype=torch.float32)
        padded.narrow(dim, shard.first, x.size(dim)).copy_(x)
        return dtensors.summed(padded, shard.group).to(x.dtype)

    return [whole(i, x) for i, x in enumerate(tensors)]


def own_gradients(plan: Plan, tensors: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
    """From the gradients of whole rows. The ranks will add up those of the hidden states."""
    if plan.shard is None:
        return gradients
    first, own = plan.shard.first, plan.empty_gradients(tensors)
    for i, target, x in zip(plan.needed, own, gradients, strict=True):
        if (dim := _dim_of_columns(plan, i)) is not None:
            x = x.narrow(dim, first, target.size(dim))
        target.zero_() if i in plan.heads and first else target.copy_(x)
    return own
