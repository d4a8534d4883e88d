"""The largest elements of a row and their positions: argmax, max(dim) and a small topk."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph.composites import composite
from fusepass.graph.names import example_of, name_of, named_arguments, tensor_of
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.rows import calculus
from fusepass.rows import expressions as ex
from fusepass.rows.calculus import Traced
from fusepass.rows.expressions import TRUE, Fn, equal, node, where
from fusepass.rows.pairs import fits_float32
from fusepass.rows.precision import FLOATS
from fusepass.rows.sums import anywhere

_LARGEST_K = 8  # Each takes two more passes over a row that is in the cache.
_FIELDS = {0: False, "values": False, 1: True, "indices": True}


def is_ranked(value: Value) -> bool:
    """Whether it names one element of each row. Unlike those, amax shares a gradient among ties."""
    is_an_item = value.op in (Op.AMAX, Op.AMIN) and "item" in value.params and value.differentiable
    return is_an_item or value.op in (Op.ARGMAX, Op.ARGMIN, Op.RANKED)


def gives_positions(value: Value) -> bool:
    return is_ranked(value) and value.dtype == torch.int64


def _order(value: Value) -> tuple[int, bool]:
    """How many elements come before it, and whether the largest comes first."""
    return value.params.get("rank", 0), value.op not in (Op.AMIN, Op.ARGMIN)


def lifted(value: Value, x: Traced, guards: bool) -> Traced | None:
    """NaN comes before any number, and the first of equal elements before the others."""
    source, (rank, is_largest) = value.args[0].core, _order(value)
    if source.dtype not in FLOATS or not fits_float32((source.shape or ())[value.dims[0]]):
        return None
    rounded = x.expr if x.expr.fn is Fn.LOAD else ex.rounded(x.expr, source.dtype)
    key, column, remaining = rounded if is_largest else -rounded, node(Fn.COLUMN), TRUE
    for _ in range(rank + 1):
        is_nan = remaining & ex.is_nan(key)
        best = where(anywhere(is_nan), math.nan, node(Fn.MAX, where(remaining, key, -math.inf)))
        is_best = is_nan | (remaining & equal(key, best))
        position = -node(Fn.MAX, where(is_best, -column, -math.inf))
        is_chosen = equal(column, position)
        remaining = remaining & ~is_chosen
    if gives_positions(value):
        return calculus.constant(position)
    sources: list[tuple[Traced, calculus.Sends]] = [
        (x, lambda term: [term.where(is_chosen, guards)])
    ]
    return Traced(best if is_largest else -best, False, sources)


def twin_arguments(value: Value) -> tuple[int, bool, bool]:
    return *_order(value), gives_positions(value)


def by_torch(x: Tensor, rank: int, is_largest: bool, gives_position: bool) -> Tensor:
    if rank == 0:
        return (torch.max if is_largest else torch.min)(x, -1, keepdim=True)[gives_position]
    return x.sort(dim=-1, descending=True, stable=True)[gives_position][..., rank : rank + 1]


def _example(x: Tensor, *, dims: tuple[int], gives_position: bool, **_: Any) -> Tensor:
    return x.max(dims[0], keepdim=True)[gives_position]


@composite(Op.RANKED, _example, keepdim=True)
def _ranked(x: Value, *, dims: tuple[int], k: int, rank: int, gives_position: bool) -> Value:
    view = x.view
    top = view.insert("topk", view.holder(x), k, dims[0])
    field = view.insert(operator.getitem, top, int(gives_position))
    return view[view.insert("narrow", field, dims[0], rank, 1)]


def top_of(view: View, item: Node, lengths: set[str]) -> Callable[[], Value] | None:
    """For the values or the indices of a small topk: emits them as one result for each rank."""
    call = item.args[0] if name_of(item) in ("getitem", "getattr") else None
    if not isinstance(call, Node) or name_of(call) != "topk" or call in view.effects.writers:
        return None
    given = named_arguments(call, "input k dim largest sorted")
    k, dim, source, field = given["k"], given.get("dim", -1), given["input"], item.args[1]
    is_known = isinstance(k, int) and isinstance(dim, int) and isinstance(field, (int, str))
    if (
        not is_known
        or not 0 < k <= _LARGEST_K
        or field not in _FIELDS
        or not example_of(source).ndim
    ):
        return None
    modes, x = view.effects.mode, view.read(source, call)
    if given.get("largest", True) is not True or modes[call] != modes[item]:
        return None
    if str(example_of(source).size(dim)) not in lengths or x.dtype not in FLOATS:
        return None
    dims = (dim % example_of(source).ndim - example_of(source).ndim,)
    each = partial(_ranked, x, dims=dims, k=k, gives_position=_FIELDS[field])
    return lambda: view[view.insert(torch.cat, [view.holder(each(rank=i)) for i in range(k)], dim)]


def picks_by_label(value: Value) -> bool:
    """Whether it is z[torch.arange(len(z)), labels]."""
    index: Any = value.node.args[1] if value.node and name_of(value.node) == "getitem" else None
    if value.node is None or not isinstance(index, (tuple, list)) or len(index) != 2:
        return False
    rows = (value.args[0].shape or ())[:-1]
    tensors = [example_of(each) for each in index if tensor_of(each) is not None]
    if len(tensors) != 2 or not all(fakes.same_sizes(x.shape, rows) for x in tensors):
        return False
    call = value.view.read(index[0], value.node).producer
    if call is None or name_of(call) != "arange":
        return False
    return len(call.args) == 1 and call.kwargs.keys().isdisjoint({"start", "end", "step"})
