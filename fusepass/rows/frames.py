"""Which rows of the logits a tensor's rows are, after views such as z[:, :-1].flatten(0, 1).

A program runs over all the rows of the logits behind such views, so that it writes their whole
gradient once. The small per-row tensors are moved to and from that order instead.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph.dims import operand_dim
from fusepass.graph.names import example_of
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.rows.calculus import Traced


@dataclass(frozen=True)
class RowMove:
    """A slice or a permutation of rows."""

    key: str  # equal for equal moves
    value: Value = field(compare=False)
    dim: int = field(compare=False)  # along which each row of its operand runs


@dataclass(frozen=True)
class Frame:
    """The way from the rows of the logits to those of a tensor. A reshape moves no row."""

    size: str  # "rows x length" before any move. As text, symbolic sizes compare without guards.
    steps: tuple[RowMove, ...] = ()

    @staticmethod
    def of(shape: tuple[fakes.Size, ...], dim: int) -> "Frame":
        return Frame(f"{math.prod(without(shape, dim))} x {shape[dim]}")

    def after(self, value: Value, dim: int) -> "Frame":
        assert value.node is not None
        call = value.node.target, value.node.args[1:], value.node.kwargs
        how = value.params.get("order") or call
        step = RowMove(f"{value.args[0].shape} {dim} {how}", value, dim)
        return Frame(self.size, (*self.steps, step))


@dataclass(frozen=True)
class Lifted:
    """A value as a row expression, with the frame of its rows."""

    traced: Traced
    frame: Frame | None = None  # None if it is the same for every row


def with_size_one(shape: tuple[fakes.Size, ...], dim: int) -> list[fakes.Size]:
    """In this package, a dim always counts from the end."""
    return [1 if d == dim else size for d, size in enumerate(shape, -len(shape))]


def without(shape: tuple[fakes.Size, ...], dim: int) -> list[fakes.Size]:
    return [size for d, size in enumerate(shape, -len(shape)) if d != dim]


def source_dim(value: Value, dim: int) -> int | None:
    """The dim of a view's operand that the view's `dim` is, if the view leaves it whole."""
    # A slice is followed only if rows run along the last dim, and it is no item of a tuple.
    is_supported = value.op is not Op.SLICE or (dim == -1 and "item" not in value.params)
    found = operand_dim(value.node, dim) if value.node and is_supported else None
    return found if value.op is not Op.SLICE or found == -1 else None


class RowLayout:
    """Emits the nodes that move per-row tensors between a frame and the program's flat rows."""

    def __init__(self, view: View, logits: Callable[["RowLayout"], Node]) -> None:
        self.view, self.insert = view, view.insert
        self.logits = logits(self)
        self.count = view.count(self.logits, tuple(range(example_of(self.logits).ndim - 1)))
        self._positions: dict[Frame, Node] = {}

    def shape(self, like: Value, dim: int) -> list[Any]:
        """That of a wide value, with 1 for its row."""
        node = like.node or like.behind(Op.DETACH).node  # no_grad detaches without a node
        assert node is not None
        dims = range(-len(like.shape or ()), 0)
        return [1 if d == dim else self.view.size(node, d) for d in dims]

    def filled(self, number: float, dtype: torch.dtype) -> Node:
        return self.insert("new_full", self.logits, [self.count], number, dtype=dtype)

    def positions(self, frame: Frame) -> Node:
        """For each row of the frame, its number among the program's."""
        if frame not in self._positions:
            found = self.insert(torch.arange, self.count, device=example_of(self.logits).device)
            for step in frame.steps:
                shape = self.shape(step.value.args[0], step.dim)
                found = self._apply_move(step, self.insert("reshape", found, shape))
            self._positions[frame] = self.insert("flatten", found)
        return self._positions[frame]

    def _apply_move(self, step: RowMove, rows: Node) -> Node:
        assert step.value.node is not None
        if step.value.op is Op.SLICE:  # it may say [..., :length], so it needs all the columns
            wide = [*self.shape(step.value.args[0], -1)[:-1], self.view.size(self.logits, -1)]
            rows = self.insert("expand", rows, wide)
        moved = self.view.repeat(step.value.node, {step.value.node.all_input_nodes[0]: rows})
        return self.insert("select", moved, -1, 0) if step.value.op is Op.SLICE else moved

    def scattered(self, values: Node, frame: Frame, fill: float) -> Node:
        """Puts them in the program's order, with `fill` for the rows that the frame lacks."""
        flat = self.insert("flatten", values)
        if not frame.steps:
            return flat
        background = self.filled(fill, example_of(flat).dtype)
        return self.insert("scatter", background, 0, self.positions(frame), flat)

    def gathered(self, flat: Node, frame: Frame) -> Node:
        return self.insert(operator.getitem, flat, self.positions(frame)) if frame.steps else flat
