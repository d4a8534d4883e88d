"""The recipes of views and of indexing, which choose among a deferred tensor's rows and columns."""

import math
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fusepass._torch.storages import Layout
from fusepass.deferred.recipes import (
    Dim,
    NeedsWhole,
    Operand,
    Recipe,
    columns_last,
    row_numbers,
    row_shape,
)

_MOST_REPEATS = 4  # of each row, on average


def _row_starts(x: Tensor, dim: Dim) -> Tensor:
    """Where each row begins in the storage."""
    starts = torch.full((), x.storage_offset(), dtype=torch.int64, device="cpu")
    for d, (size, stride) in enumerate(zip(x.shape, x.stride(), strict=True), -x.ndim):
        if d != dim:
            starts = starts[..., None] + torch.arange(size, device="cpu") * stride
    return starts.flatten()


def _ways_to_lie_along_a_row(view: Tensor, stride: int, columns: int) -> Iterator[tuple[Dim, int]]:
    """The dims of a view that may hold columns, widest first, each with its step in columns."""
    for dim in sorted(range(-view.ndim, 0), key=view.size, reverse=True):
        step, remainder = divmod(view.stride(dim), stride)
        if view.size(dim) > 1 and step and not remainder and (view.size(dim) - 1) * step < columns:
            yield dim, step
    yield None, 1


def of_view(x: Tensor, recipe: Recipe, view: Tensor) -> Recipe | None:
    """Any view is understood from its strides: it must take the same columns of some of x's rows.
    None if it does not, as when it flattens everything.
    """
    expr = recipe.expr
    if Layout.of(view) == Layout.of(x):
        return recipe
    if not expr.rows or not expr.columns:
        return None
    stride = max(x.stride(recipe.dim), 1) if recipe.dim else 1
    starts, order = _row_starts(x, recipe.dim).sort()
    distances = -starts + int(view.storage_offset())
    firsts = distances[(distances >= 0) & (distances < expr.columns * stride)]
    firsts = firsts[firsts % stride == 0] // stride
    first = int(firsts[0]) if len(firsts) and view.numel() else 0
    for dim, step in _ways_to_lie_along_a_row(view, stride, expr.columns):
        count = view.size(dim) if dim else 1
        end = first + (count - 1) * step + 1
        if end > expr.columns or math.prod(row_shape(view.shape, dim)) > _MOST_REPEATS * expr.rows:
            continue
        wanted = _row_starts(view, dim) - first * stride
        found = torch.searchsorted(starts, wanted).clamp(max=expr.rows - 1)
        if starts[found].equal(wanted):
            rows = expr.at_rows(order[found])
            if count < expr.columns:
                columns = (slice(None), slice(first, end, step))
                rows = rows.then(operator.getitem, columns, columns=count)
            return Recipe(rows, dim)
    return None


def as_positions(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """An entry for each dim of x, with each mask turned into the positions where it is set."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype in (torch.int64, torch.int32):
            found.append(index if index is None else index.long())
        elif index.dtype == torch.bool and index.shape == x.shape[len(found) :][: index.ndim]:
            found += index.nonzero().unbind(1) if index.ndim else [None] * (x.ndim + 1)
        else:
            raise NeedsWhole
    devices = (x.device, torch.device("cpu"))
    if len(found) > x.ndim or any(i is not None and i.device not in devices for i in found):
        raise NeedsWhole
    return found + [None] * (x.ndim - len(found))


def of_index(x: Tensor, recipe: Recipe, positions: list[Tensor | None], result: Tensor) -> Recipe:
    """x[positions]. Indexing the rows' numbers in the same way shows which rows it takes, and
    raises for a position that is out of range.
    """
    expr, dim = recipe.expr, recipe.dim
    on_cpu = [None if index is None else index.cpu() for index in positions]
    numbers = row_numbers(row_shape(x.shape, dim))
    numbers = numbers if dim is None else numbers.unsqueeze(dim)
    by_column = on_cpu[dim] if dim else None
    if by_column is None:
        taken = torch.ops.aten.index(numbers, on_cpu)
        dims = [d for d in range(-result.ndim, 0) if taken.size(d) != result.size(d)]
        if taken.numel() > _MOST_REPEATS * expr.rows:
            raise NeedsWhole
        return Recipe(expr.at_rows(taken), dims[0] if dims else None)
    assert dim is not None
    columns = torch.arange(expr.columns, device="cpu")
    if by_column.ndim == 1 and sum(index is not None for index in positions) == 1:
        chosen = Operand(columns[by_column].to(x.device))
        return Recipe(expr.then("index_select", -1, chosen, columns=len(by_column)), dim)
    if result.numel() > _MOST_REPEATS * expr.rows:
        raise NeedsWhole
    columns = columns.view(-1, *[1] * (-dim - 1))
    rows, picks = (
        torch.ops.aten.index(each.expand(x.shape), on_cpu) for each in (numbers, columns)
    )
    labels = Operand(picks.reshape(-1, 1).to(x.device), [picks.numel()])
    return Recipe(expr.at_rows(rows).then("gather", -1, labels, columns=1), None)


def of_gather(x: Tensor, recipe: Recipe, dim: int, index: Tensor) -> Recipe:
    """`index` is a private copy."""
    rows = row_shape(x.shape, recipe.dim)
    if dim % x.ndim - x.ndim != recipe.dim or row_shape(index.shape, recipe.dim) != rows:
        raise NeedsWhole
    labels = Operand(columns_last(index.long(), recipe.dim), rows)
    expr = recipe.expr.then("gather", -1, labels, columns=index.size(dim))
    if not expr.is_narrow:  # it would run later, too late to report a label that is out of range
        raise NeedsWhole
    return Recipe(expr, recipe.dim)
