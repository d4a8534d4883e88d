"""What a deferred tensor means, as an expression over a matrix with a row for each token."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusepass.deferred.layers import Layer
from fusepass.deferred.lines import users_line
from fusepass.graph.source import Place
from fusepass.graph.walking import walk

Dim = int | None  # counted from the end. None is for a tensor with one element of each row
_DEEPEST = 64  # operations
_NARROW = 8  # times fewer columns than the vocabulary


class NeedsWhole(Exception):
    """An operation cannot be put off. The message says why, if there is more to say."""


# With these, torch refuses an operation. On whole logits it then raises eager's own error.
REFUSALS = (NeedsWhole, RuntimeError, IndexError, ValueError, TypeError, AssertionError)


def columns_last(x: Tensor, dim: Dim) -> Tensor:
    return x.unsqueeze(-1) if dim is None else x.movedim(dim, -1)


def row_shape(shape: torch.Size, dim: Dim) -> list[int]:
    return [size for d, size in enumerate(shape, -len(shape)) if d != dim]


@dataclass(eq=False, frozen=True)
class Operand:
    """An ordinary tensor. With `rows`, it has that shape and then columns once it is broadcast."""

    tensor: Tensor
    rows: list[int] | None = None
    is_flat: bool = False  # it has one number for each row, and no dim for the columns

    def by_row(self) -> Tensor:
        if self.rows is None:
            return self.tensor
        if self.is_flat:
            return self.tensor.flatten()
        columns = self.tensor.size(-1)
        return self.tensor.expand(*self.rows, columns).reshape(math.prod(self.rows), columns)


@dataclass(eq=False, frozen=True)
class Expr:
    """A layer, a `Selection` of another's rows, or a call whose arguments are expressions,
    operands and constants. Each call computes a row of its result from that row alone.
    """

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: int
    columns: int
    dtype: torch.dtype | None = None  # of a pointwise call
    place: Place = field(default_factory=users_line)
    is_respelled: bool = False  # The user's call runs along another dim, and rounds differently.

    @cached_property
    def sources(self) -> list["Expr"]:
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Expr)]

    @cached_property
    def layers(self) -> frozenset[Layer]:
        own = [self.target] if isinstance(self.target, Layer) else []
        return frozenset(own).union(*(source.layers for source in self.sources))

    @cached_property
    def depth(self) -> int:
        return 1 + max((source.depth for source in self.sources), default=0)

    @property
    def is_too_deep(self) -> bool:
        return self.depth > _DEEPEST

    @property
    def is_narrow(self) -> bool:
        return all(self.columns * _NARROW <= len(layer.weight) for layer in self.layers)

    @property
    def drops_rows(self) -> bool:
        selections = (part for part in self.parts() if isinstance(part.target, Selection))
        return any(len(x.target.index.unique()) < x.sources[0].rows for x in selections)

    def then(self, target: Any, *args: Any, columns: int | None = None, **kwargs: Any) -> "Expr":
        columns = self.columns if columns is None else columns
        return Expr(target, (self, *args), kwargs, self.rows, columns)

    def detached(self) -> "Expr":
        if self.target == "detach":
            return self
        return replace(self, target="detach", args=(self,), kwargs={})

    def at_rows(self, index: Tensor) -> "Expr":
        """`index` is on the CPU, and has an entry for each row of the result."""
        index = index.flatten()
        if len(index) == self.rows and index.equal(row_numbers([self.rows])):
            return self
        if isinstance(self.target, Selection):
            return self.sources[0].at_rows(self.target.index[index])
        return replace(self, target=Selection(index), args=(self,), kwargs={}, rows=len(index))

    def parts(self) -> Iterator["Expr"]:
        return walk([self], lambda part: part.sources, None)


@dataclass(eq=False, frozen=True)
class Selection:
    index: Tensor


def row_numbers(shape: list[int]) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(shape)


@dataclass(eq=False, frozen=True)
class Recipe:
    """The tensor's `dim` holds the expression's columns, and its other dims the rows, in order."""

    expr: Expr
    dim: Dim
    item: int | None = None  # which of the expression's several results it is
    # If the tensor also reduces the rows: what makes it from the expression's matrix.
    finish: Callable[[Tensor], Tensor] | None = None
    is_a_total: bool = False  # `finish` needs only the sum of the matrix's rows

    @property
    def is_a_matrix(self) -> bool:
        """Whether the tensor is the expression itself, so that other operations can build on it."""
        return self.finish is None and self.item is None

    @property
    def is_small(self) -> bool:
        """Whether it should be computed at once, as the result of a reduction is."""
        return self.finish is not None or self.expr.is_narrow

    def shaped(self, matrix: Tensor, like: Tensor) -> Tensor:
        if self.finish:
            return self.finish(matrix).to(like.dtype).reshape(like.shape)
        rows = matrix.reshape(*row_shape(like.shape, self.dim), self.expr.columns)
        return rows.squeeze(-1) if self.dim is None else rows.movedim(-1, self.dim)
