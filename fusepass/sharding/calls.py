"""The calls that a rewritten graph makes to move between DTensors and their parts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fusepass._torch import dtensors
from fusepass.graph.editor import Target, function_of
from fusepass.graph.refusals import Refusal
from fusepass.rows.operators import HEAD_PROGRAM, ROW_PROGRAM
from fusepass.rows.plan import Plan, planned
from fusepass.rows.program import ColumnShard, RowProgram, Shape

Placements = tuple[Any, ...]
# What one dim of the mesh cuts: the columns, a leading dim by its number, or nothing.
Cut = int | None
_COLUMNS = -1
_MOST_COLUMNS = 1 << 24  # Float32 holds each position up to this.


def replicated_beside(x: Tensor, other: Any) -> Any:
    """A plain tensor that meets a DTensor is the same on each rank, as torch assumes too."""
    api, mesh = dtensors.api(), other.device_mesh
    return api.DTensor.from_local(x, mesh, [api.Replicate()] * mesh.ndim, run_check=False)


def reduced(x: Any) -> Any:
    replicate = dtensors.api().Replicate()
    return x.redistribute(placements=[replicate if p.is_partial() else p for p in x.placements])


def is_any(x: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch's own `any` gathers the dim that it reduces."""
    return reduced(x.bool().sum(*args, **kwargs)) != 0


def log_softmax(x: Any, dims: tuple[int, ...], dtype: torch.dtype | None) -> Any:
    """Torch's own would lose its backward, if that ran under loss_parallel."""
    x = x.to(dtype or x.dtype)
    shifted = x - x.detach().amax(dims, keepdim=True)
    return shifted - shifted.exp().sum(dims, keepdim=True).log()


def described(placements: Placements) -> list[int | str | None]:
    """As constants that a graph can hold: a sharded dim, a partial result's reduction, or None."""
    api = dtensors.api()
    if any(type(p) not in (api.Shard, api.Partial, api.Replicate) for p in placements):
        raise Refusal(f"its result would have to be placed as {placements} again")
    return [p.dim if p.is_shard() else p.reduce_op if p.is_partial() else None for p in placements]


def placed_as(x: Any, wanted: list[int | str | None]) -> Any:
    api, mesh = dtensors.api(), x.device_mesh
    final = [
        api.Replicate() if p is None else api.Shard(p) if isinstance(p, int) else api.Partial(p)
        for p in wanted
    ]
    pairs = list(zip(x.placements, final, strict=True))
    # Torch's own call makes nothing partial, so that is a step of its own.
    split = [d for d, (old, new) in enumerate(pairs) if new.is_partial() and new != old]
    x = x.redistribute(mesh, [api.Replicate() if d in split else p for d, p in enumerate(final)])
    if not split:
        return x
    is_left_out = any(wanted[d] == "sum" and dtensors.position_in(mesh, d) for d in split)
    part = _PartOfASum.apply(x.to_local(), is_left_out)
    return _from_parts(part, mesh, final, x.shape, x.stride())


class _PartOfASum(torch.autograd.Function):
    """The first rank holds it all. The gradient of a partial sum is whole on every rank."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, is_left_out: bool) -> Tensor:
        return x.masked_fill(x.new_full((), is_left_out, dtype=torch.bool), 0)

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> tuple[Tensor, None]:
        return tangent, None


def _from_parts(x: Tensor, mesh: Any, placements: Any, shape: Any, strides: Any) -> Any:
    sizes = {"shape": torch.Size(shape), "stride": tuple(strides)} if len(shape) else {}
    return dtensors.api().DTensor.from_local(x, mesh, placements, run_check=False, **sizes)


def on_parts(target: Target) -> Callable[..., Any]:
    """The call on each rank's own part. Its operands are replicated, or it goes by element."""

    def run_on_parts(*args: Any, **kwargs: Any) -> Any:
        first = dtensors.found_in((args, kwargs))[0]
        args, kwargs = tree_map_only(type(first), lambda x: x.to_local(), (args, kwargs))
        part = function_of(target)(*args, **kwargs).contiguous()
        shape = part.shape if all(p.is_replicate() for p in first.placements) else first.shape
        strides = dtensors.contiguous_strides(shape)
        return _from_parts(part, first.device_mesh, first.placements, shape, strides)

    return run_on_parts


def _cut_by(placement: Any, rank: int) -> Cut:
    if placement.is_partial():
        raise Refusal("an operand is a partial sum over the ranks")
    if type(placement) is dtensors.api().Shard:
        return _COLUMNS if placement.dim % rank == rank - 1 else placement.dim % rank
    if not placement.is_replicate():
        raise Refusal(f"an operand is placed as {placement}")
    return None


def _cuts(plan: Plan, tensors: list[Any]) -> list[Cut]:
    """For each dim of the mesh. Columns stay where they are if any operand has them sharded."""
    wide = [i for i in range(len(plan.program.inputs)) if plan.shape(i) is Shape.WIDE]
    cuts: list[Cut] = []
    for d in range(tensors[0].device_mesh.ndim):
        own = {i: _cut_by(tensors[i].placements[d], tensors[i].ndim) for i in wide}
        for i, head in plan.heads.items():
            of_weight = _cut_by(tensors[head.weight].placements[d], 2)
            if _COLUMNS in (own[i], of_weight):
                raise Refusal("the layer is sharded along its inputs")
            own[i] = _COLUMNS if of_weight == 0 else own[i]
        cuts.append(_COLUMNS if _COLUMNS in own.values() else own[0])
    if cuts.count(_COLUMNS) > 1:
        raise Refusal("the vocabulary is sharded along several dims of the mesh")
    return cuts


def _check_each_rank_has_rows(mesh: Any, cuts: list[Cut], rows: Sequence[Any]) -> None:
    """A rank without any would move its backward into its forward, with the collectives in it."""
    fewest = list(rows)
    for d, cut in enumerate(cuts):
        if cut is not None and cut != _COLUMNS:
            ranks = mesh.size(d)
            fewest[cut] -= (fewest[cut] + ranks - 1) // ranks * (ranks - 1)
            if fewest[cut] <= 0:
                raise Refusal("a rank holds none of the rows")


def _shard_of(plan: Plan, tensors: list[Any], dim: int) -> ColumnShard:
    """Torch cuts a dim into equal parts, of which the last ones may be short."""
    mesh, length = tensors[0].device_mesh, int(plan.row_length(tensors))
    ranks = mesh.size(dim)
    width = math.ceil(length / ranks)
    if width * (ranks - 1) >= length:
        raise Refusal("a rank holds none of the vocabulary")
    if length > _MOST_COLUMNS:
        raise Refusal(f"a sharded vocabulary may have at most {_MOST_COLUMNS} words")
    first = width * dtensors.position_in(mesh, dim)
    return ColumnShard(dtensors.group_name(mesh, dim), ranks, first, length)


def _own_part(plan: Plan, position: int, x: Any, cuts: list[Cut], rows: Sequence[Any]) -> Tensor:
    """Where the ranks each add to a shared tensor's gradient, that gradient is a partial sum."""
    api, shape = dtensors.api(), plan.shape(position)
    is_by_row = shape in (Shape.ROW, Shape.LABEL)
    if shape is not Shape.COLUMN and any(cut not in (_COLUMNS, None) for cut in cuts):
        x = x.reshape(rows if is_by_row else (*rows, x.size(-1)))
    elif is_by_row:
        x = x.flatten()

    def placements_for(cut: Cut) -> tuple[Any, Any]:
        if cut is None or (cut == _COLUMNS and is_by_row):
            return api.Replicate(), api.Replicate()
        if position in plan.heads if cut == _COLUMNS else shape is Shape.COLUMN:
            return api.Replicate(), api.Partial()
        dim = 0 if shape is Shape.COLUMN else cut % x.ndim
        return api.Shard(dim), api.Shard(dim)

    own, of_gradient = zip(*map(placements_for, cuts), strict=True)
    x = x if x.placements == own else x.redistribute(placements=own)
    part = x.to_local(grad_placements=of_gradient)
    return part.flatten() if is_by_row else part


def program_on_parts(text: str, tensors: list[Any]) -> list[Any]:
    """A row program or a head on DTensors. If rows are sharded, its results keep their dims."""
    api, mesh, plan = dtensors.api(), tensors[0].device_mesh, planned(text, ())
    if any(x.device_mesh != mesh for x in tensors):
        raise Refusal("its operands are on different meshes")
    if mesh.get_coordinate() is None:
        raise Refusal("this rank is not in the mesh")
    cuts, rows = _cuts(plan, tensors), tensors[0].shape[:-1]
    _check_each_rank_has_rows(mesh, cuts, rows)
    shard = _shard_of(plan, tensors, cuts.index(_COLUMNS)) if _COLUMNS in cuts else None
    program: RowProgram = replace(plan.program, shard=shard)
    parts = [_own_part(plan, i, x, cuts, rows) for i, x in enumerate(tensors)]
    found = (HEAD_PROGRAM if program.heads else ROW_PROGRAM)(program.to_text(), parts)
    everywhere = [api.Replicate()] * mesh.ndim
    by_row = [api.Replicate() if cut in (_COLUMNS, None) else api.Shard(cut) for cut in cuts]

    def placed(x: Tensor) -> Any:
        if x.ndim == 0 or by_row == everywhere:
            return api.DTensor.from_local(x, mesh, everywhere, run_check=False)
        shaped = x.view(parts[0].shape[:-1])
        return _from_parts(shaped, mesh, by_row, rows, dtensors.contiguous_strides(rows))

    return list(map(placed, found))
