"""Which rows of the logits a tensor's rows are, after views such as z[:, :-1].flatten(0, 1).

A program runs over all the rows of the logits behind such views, so that it writes their whole
gradient once. The small per-row tensors are moved to and from that order instead.
"""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View


@dataclass(frozen=True)
class Step:
    """A slice or a permutation of rows."""

    key: str
    value: Value = field(compare=False)
    dim: int = field(compare=False)  # that of the row, in the step's operand


@dataclass(frozen=True)
class Frame:
    """Reshapes keep the order of rows, and so are no steps."""

    size: str  # rows x n, behind the steps
    steps: tuple[Step, ...] = ()

    @staticmethod
    def of(shape: tuple[fakes.Size, ...], dim: int) -> "Frame":
        return Frame(f"{math.prod(without(shape, dim))} x {shape[dim]}")

    def after(self, value: Value, dim: int) -> "Frame":
        assert value.node is not None
        how = value.params.get("order") or (
            value.node.target,
            value.node.args[1:],
            value.node.kwargs,
        )
        step = Step(f"{value.args[0].shape} {dim} {how}", value, dim)
        return Frame(self.size, (*self.steps, step))


def without(shape: tuple[fakes.Size, ...], dim: int) -> list[fakes.Size]:
    return [size for d, size in enumerate(shape, -len(shape)) if d != dim]


def source_dim(value: Value, dim: int) -> int | None:
    """The dim of a view's operand that the view's `dim` is, if the view leaves it whole."""
    after, before = value.shape or (), value.args[0].shape or ()
    if value.op is Op.PERMUTE:
        return value.params["order"][dim] - len(after)
    if value.op is Op.SLICE:
        # Only the last dim is certain to be the same dim, and a slice of it is no whole row.
        is_whole = dim == -1 and len(before) > 1 and "item" not in value.params
        is_whole = is_whole and fakes.known(before[-1] == after[-1])
        return -1 if is_whole and _slices_rows_only(value) else None
    for d in range(-1, -len(before) - 1, -1):
        trailing = math.prod(before[d:]) == math.prod(after[dim:])
        if fakes.known(before[d] == after[dim]) and fakes.known(trailing):
            return d
    return None


def _slices_rows_only(value: Value) -> bool:
    """Told by the strides: the view's last dim is its operand's, and no other dim is."""
    assert value.example is not None and value.args[0].example is not None
    before, after = value.args[0].example, value.example
    others = [
        s
        for n, s in zip(before.shape[:-1], before.stride(), strict=False)
        if not fakes.known(n == 1)
    ]
    is_last = fakes.known(before.stride(-1) == 1) and fakes.known(after.stride(-1) == 1)
    return is_last and not any(fakes.known(stride == 1) for stride in others)


class Rows:
    """Emits the nodes that move per-row tensors between a frame and the program's flat rows."""

    def __init__(self, view: View, logits: Node) -> None:
        self.view, self.insert, self.logits = view, view.insert, logits
        rank = logits.meta["example_value"].ndim
        self.count = view.count(logits, tuple(range(rank - 1)))
        self._positions: dict[Frame, Node] = {}

    def shape(self, like: Value, dim: int) -> list[Any]:
        """That of a wide value, with 1 for its row."""
        assert like.node is not None
        dims = range(-len(like.shape or ()), 0)
        return [1 if d == dim else self.view.size(like.node, d) for d in dims]

    def filled(self, number: float, dtype: torch.dtype) -> Node:
        return self.insert("new_full", self.logits, [self.count], number, dtype=dtype)

    def positions(self, frame: Frame) -> Node:
        if frame not in self._positions:
            device = self.logits.meta["example_value"].device
            with fakes.mode_of(self.logits.meta["example_value"]):
                found = self.insert(torch.arange, self.count, device=device)
            for step in frame.steps:
                shape = self.shape(step.value.args[0], step.dim)
                found = self._repeated(step, self.insert("reshape", found, shape))
            self._positions[frame] = self.insert("flatten", found)
        return self._positions[frame]

    def _repeated(self, step: Step, rows: Node) -> Node:
        assert step.value.node is not None
        if step.value.op is Op.SLICE:  # the slice may name the row's full length
            wide = [*self.shape(step.value.args[0], -1)[:-1], self.view.size(self.logits, -1)]
            rows = self.insert("expand", rows, wide)
        moved = self.view.repeat(step.value.node, {step.value.node.all_input_nodes[0]: rows})
        return self.insert("select", moved, -1, 0) if step.value.op is Op.SLICE else moved

    def scattered(self, values: Node, frame: Frame, fill: float) -> Node:
        flat = self.insert("flatten", values)
        if not frame.steps:
            return flat
        background = self.filled(fill, flat.meta["example_value"].dtype)
        return self.insert("scatter", background, 0, self.positions(frame), flat)

    def gathered(self, flat: Node, frame: Frame) -> Node:
        return self.insert(operator.getitem, flat, self.positions(frame)) if frame.steps else flat
