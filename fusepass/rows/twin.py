"""A row program's twin: the calls that it replaced, repeated by torch on plain rows.

The twin shares the program's inputs and nothing of its algebra or its calculus, so the two can be
compared on a few rows, and the twin can serve where they differ. In it, a wide value is rows x n, a
per-row value is rows x 1, and each node's `meta` has the dtype that the user's call gave.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusepass.graph import table
from fusepass.graph.calls import parse
from fusepass.graph.composites import gate
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.rows import ranking
from fusepass.rows.expressions import Expr
from fusepass.rows.frames import Frame, source_dim
from fusepass.rows.lifting import ROW_REDUCTIONS, Lifter, fits, is_formula, row_dim
from fusepass.rows.precision import compared_in

# Keys of node.meta.
DTYPE, SLOT, IS_POINTWISE = "dtype", "slot", "is_pointwise"
COLUMNS = -1  # the slot of a placeholder that stands for arange(n) in each row

# The view gives these one canonical form, which need not be that of the user's call.
_CANONICAL: dict[Op, Callable[..., Any]] = {
    **{op: getattr(operator, str(op)) for op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG)},
    **{op: getattr(operator, str(op)) for op in (Op.EQ, Op.GT, Op.GE)},
    **{op: getattr(torch, f"logical_{op}") for op in (Op.NOT, Op.AND, Op.OR)},
    **{op: getattr(torch, str(op)) for op in (Op.WHERE, Op.EXP, Op.LOG)},
    **dict.fromkeys([Op.CAST, Op.DETACH, Op.EXPAND], torch.clone),
    Op.DIV: operator.truediv,
    Op.GATE: gate,
}


class Twin:
    def __init__(self, lifter: Lifter) -> None:
        self.lifter, self.graph = lifter, Graph()
        self._known: dict[object, Node] = {}

    @property
    def slots(self) -> list[int]:
        """The lifter's operands that it reads."""
        found = (node.meta[SLOT] for node in self.graph.find_nodes(op="placeholder"))
        return [slot for slot in found if slot != COLUMNS]

    def finished(self, results: list[Node], positions: dict[int, int]) -> Graph:
        """`positions` says where each of the lifter's operands is among the program's inputs."""
        for node in self.graph.find_nodes(op="placeholder"):
            node.meta[SLOT] = positions.get(node.meta[SLOT], COLUMNS)
        self.graph.output(results)
        return self.graph

    def input(self, operand: Expr | None, dtype: torch.dtype | None = None) -> Node:
        slot = COLUMNS if operand is None else operand.slot
        if (slot, dtype) not in self._known:
            node = self._known[slot, dtype] = self.graph.placeholder(f"input{len(self._known)}")
            node.meta = {SLOT: slot, DTYPE: dtype}
        return self._known[slot, dtype]

    def call(self, like: Value | None, function: Any, *args: Any, **kwargs: Any) -> Node:
        """With the dtype and the stop-gradient of `like`."""
        kind = "call_method" if isinstance(function, str) else "call_function"
        node = self.graph.create_node(kind, function, args, kwargs)
        if like is None:
            return node
        node.meta = {DTYPE: like.dtype, IS_POINTWISE: like.op in table.POINTWISE}
        return node if like.differentiable else self.graph.call_method("detach", (node,))

    def wide(self, value: Value, dim: int) -> Node:
        if (value, dim) not in self._known:
            self._known[value, dim] = self._wide(value, dim)
        return self._known[value, dim]

    def _wide(self, value: Value, dim: int) -> Node:
        lifter, op, args = self.lifter, value.op, value.args
        if other := lifter.stand_in(value, dim):
            return self.wide(other, dim)
        lifted = lifter.wide(value, dim)
        assert lifted.frame is not None
        if (value, dim) in lifter.inputs:
            return self.input(lifted.traced.expr, value.dtype)
        if op in (Op.SOFTMAX, Op.LOG_SOFTMAX):
            return self.call(value, str(op), self._widened(self.wide(args[0], dim), value), -1)
        if op in (Op.RESHAPE, Op.PERMUTE, Op.SLICE):
            return self.call(value, "clone", self.wide(args[0], source_dim(value, dim) or -1))
        if op is Op.OPAQUE:  # one_hot
            return self.call(value, operator.eq, self.input(None), self.input(lifter.labels[value]))
        if op in table.REDUCTIONS:
            stack = self.call(None, torch.stack, [self.wide(x, dim) for x in args[0].core.args])
            return self.call(value, str(op), self._widened(stack, value), 0)
        found = self._pointwise(value, [self.operand(x, value, dim, lifted.frame) for x in args])
        if any(fits(x, value.shape or ()) and x.op is not Op.CONST for x in args):
            return found
        return self.call(None, "expand_as", found, self.input(None))

    def operand(self, value: Value, like: Value, dim: int, frame: Frame) -> Any:
        """One that is broadcast to the shape of `like`."""
        shape = like.shape or ()
        if value.op is Op.CONST:
            return self._per_row(value)
        if fits(value, shape):
            return self.wide(value, dim)
        if self.lifter.row_inside(value, shape, dim):
            return self._per_row(value)
        return self.input(self.lifter.narrow(value, like, dim, frame).traced.expr, value.dtype)

    def _per_row(self, value: Value) -> Any:
        if is_formula(value):
            return self._per_row(self.lifter.stand_ins.formula(value))
        if value.op is Op.CONST:
            is_tensor = value.example is not None
            number = value.number
            return self.call(value, _full, self.input(None), number) if is_tensor else number
        if (value, None) not in self._known:
            if value.op in ROW_REDUCTIONS:
                found = self.reduced(value, row_dim(value) or -1)
            elif value.op is Op.RESHAPE:
                found = self.call(value, "clone", self._per_row(value.args[0]))
            else:
                found = self._pointwise(value, [self._per_row(x) for x in value.args])
            self._known[value, None] = found
        return self._known[value, None]

    def reduced(self, value: Value, dim: int) -> Node:
        if ranking.is_ranked(value):
            x = self.wide(value.args[0], dim)
            return self.call(value, ranking.by_torch, x, *ranking.twin_arguments(value))
        x = self._widened(self.wide(value.args[0], dim), value)
        if value.op in (Op.GATHER, Op.INDEX):
            return self.call(value, "gather", x, -1, self.input(self.lifter.labels[value]))
        return self.call(value, str(value.op), x, -1, keepdim=True)

    def classification(self, loss: Value, dim: int, frame: Frame) -> Node:
        (logits, target), options = loss.args[:2], dict(loss.params["options"])
        options.pop("ignore_index", None)
        if weight := options.get("weight"):
            column = self.input(self.lifter.per_column(weight).expr, weight.dtype)
            options["weight"] = self._widened(column, loss)
        function = getattr(F, str(loss.params["loss"]))
        x = self._widened(self.wide(logits, dim), loss)
        if loss in self.lifter.labels:
            given = self.call(None, "flatten", self.input(self.lifter.labels[loss]))
        else:
            given = self._widened(self.operand(target, logits, dim, frame), loss)
        each = self.call(loss, function, x, given, reduction="none", **options)
        return self.kept(self.call(None, "unsqueeze", each, -1), self.lifter.counted.get(loss))

    def kept(self, result: Node, mask: Expr | None) -> Node:
        if mask is None:
            return result
        return self.call(None, torch.where, self.input(mask, torch.bool), result, 0)

    def _widened(self, x: Node, like: Value) -> Node:
        """As a `dtype=` argument, or autocast, has the call do."""
        node = self.call(None, "clone", x)
        node.meta = {DTYPE: like.dtype}
        return node

    def _pointwise(self, value: Value, args: list[Any]) -> Node:
        if dtype := compared_in(value):  # in every precision, so that a fill value is recognised
            args = [self.call(None, "to", x, dtype) if isinstance(x, Node) else x for x in args]
        if value.op in _CANONICAL:
            return self.call(value, _CANONICAL[value.op], *args)
        for point in self.lifter.edges(value):
            is_at_edge = self.call(None, operator.eq, args[0], point)
            frozen = self.call(None, "detach", args[0])
            args[0] = self.call(None, torch.where, is_at_edge, frozen, args[0])
        assert value.node is not None and (call := parse(value.node)) is not None
        given = {n: x for n, x in zip(call.operands, args, strict=True) if isinstance(n, Node)}
        written, keywords = map_arg((value.node.args, value.node.kwargs), given.__getitem__)
        return self.call(value, value.node.target, *written, **keywords)


def _full(columns: Tensor, number: float) -> Tensor:
    return columns.new_full((), number, dtype=torch.float64)
