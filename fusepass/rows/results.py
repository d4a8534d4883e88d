"""The nodes that end a row program: reductions along the row, picks by label, built-in losses."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.names import example_of, name_of, named_arguments
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.rows import calculus, composites, ranking
from fusepass.rows import expressions as ex
from fusepass.rows.calculus import Traced, constant
from fusepass.rows.frames import Frame, Lifted, RowLayout
from fusepass.rows.lifting import ROW_REDUCTIONS, Lifter, fits
from fusepass.rows.precision import FLOATS
from fusepass.rows.program import Shape
from fusepass.rows.twin import Twin

Finish = Callable[[RowLayout, Node], Node]


@dataclass
class Result:
    """A node as a per-row result. `finish` makes the node from it, given the shape of `like` with
    1 at `dim`.
    """

    node: Node
    traced: Traced
    frame: Frame
    like: Value
    dim: int
    finish: Finish
    value: Value

    def repeated_in(self, twin: Twin) -> Node:
        value, dim = self.value, self.dim
        if value.op is not Op.LOSS:
            return twin.reduced(value, dim)
        if value.params["loss"] is not Op.KL_DIV:
            return twin.classification(value, dim, self.frame)
        operands = (twin.operand(x, self.like, dim, self.frame) for x in value.args)
        each = twin.call(value, F.kl_div, *operands, reduction="none", **value.params["options"])
        reduction = "mean" if value.params["reduction"] == "mean" else "sum"
        return twin.call(value, reduction, each, -1, keepdim=True)


def result_of(
    lifter: Lifter, node: Node, lengths: set[str], gets_a_gradient: bool
) -> Result | None:
    """`lengths` are those of the rows that are worth a program. A result that is only used detached
    must be detached in the program too, or it would get zeros, and 0 times a NaN slope is NaN.
    """
    outer = lifter.context.view[node]
    value, shape = outer.core, outer.core.args[0].shape if outer.core.args else None
    is_held = value.dtype in FLOATS or ranking.gives_positions(value)
    if not is_held or not shape or fakes.data_dependent_symbols(shape):
        return None
    found: list[tuple[int, Lifted, Finish]] = []
    for dim in (d for d in range(-1, -len(shape) - 1, -1) if str(shape[d]) in lengths):
        if lifted := _lifted(lifter, value, dim):
            found.append((dim, *lifted))
            if _has_a_softmax(lifted[0].traced):  # of several dims that fit, this is the row
                found = found[-1:]
                break
    if not found:
        return None
    dim, rows, finish = found[0]
    traced = rows.traced if outer.differentiable and gets_a_gradient else rows.traced.detached()
    assert rows.frame is not None
    return Result(node, traced, rows.frame, value.args[0], dim, finish, value)


def maxima_in(results: list[Result]) -> list[ex.Expr]:
    """There is one for each softmax, which is shifted by it."""
    return [x for x in ex.ordered(r.traced.expr for r in results) if x.fn is ex.Fn.SHIFT_MAX]


def _has_a_softmax(traced: Traced) -> bool:
    return any(x.fn is ex.Fn.SHIFT_MAX for x in ex.ordered([traced.expr]))


def _lifted(lifter: Lifter, value: Value, dim: int) -> tuple[Lifted, Finish] | None:
    if value.op is Op.LOSS and value.params["loss"] in table.CLASSIFICATIONS:
        rank = len(value.args[0].shape or ())
        return _classification(lifter, value, dim) if dim == min(1, rank - 1) - rank else None
    if value.op is Op.LOSS and value.params["loss"] is Op.KL_DIV:
        is_alike = fits(value.args[1], value.args[0].shape or ())
        elements = (
            composites.kl_div(lifter, value, value.args[0], dim, vanishes=False)
            if is_alike
            else None
        )
        if elements is None:
            return None
        rows = calculus.total(elements.traced)
        is_mean = value.params["reduction"] == "mean"
        rows = rows / constant(ex.LENGTH) if is_mean else rows
        return Lifted(rows, elements.frame), _reducing(value, dim)
    if value.op is Op.INDEX:
        return _indexed(lifter, value) if dim == -1 else None
    if value.op not in ROW_REDUCTIONS or dim not in value.dims:
        return None
    is_linear = value.op in (Op.SUM, Op.MEAN)
    rows_lifted = lifter.reduced(value, dim) if is_linear or len(value.dims) == 1 else None

    def finish(rows: RowLayout, result: Node) -> Node:
        keepdim = value.params.get("keepdim", True)
        if len(value.dims) > 1:
            return rows.insert(str(value.op), result, list(value.dims), keepdim)
        return result if keepdim else rows.insert("squeeze", result, dim)

    return (rows_lifted, finish) if rows_lifted else None


def _reducing(loss: Value, dim: int, count: Callable[[RowLayout], Node] | None = None) -> Finish:
    def finish(rows: RowLayout, result: Node) -> Node:
        reduction = loss.params["reduction"]
        if reduction == "none":
            return rows.insert("squeeze", result, dim)
        total = rows.insert("mean" if reduction == "mean" and count is None else "sum", result)
        if reduction == "batchmean":
            assert loss.args[0].node is not None
            return rows.insert(operator.truediv, total, rows.view.size(loss.args[0].node, 0))
        if count is None or reduction == "sum":
            return total
        return rows.insert(operator.truediv, total, count(rows))

    return finish


def _classification(lifter: Lifter, loss: Value, dim: int) -> tuple[Lifted, Finish] | None:
    options, (logits, target) = loss.params["options"], loss.args[:2]
    x = lifter.wide(logits, dim)
    frame, smoothing = x.frame, options.get("label_smoothing", 0.0)
    assert frame is not None
    has_a_softmax = loss.params["loss"] is Op.CROSS_ENTROPY
    logs = lifter.softmax(x, loss).logs if has_a_softmax else x.traced.as_number()
    weight: Value | None = options.get("weight")
    weighted = logs * lifter.per_column(weight) if weight else logs
    if target.dtype in FLOATS:
        if (found := lifter.operands_of([logits, target], logits, dim)) is None:
            return None
        p = found[0][1]
        if smoothing:
            p = p * constant(1 - smoothing) + constant(ex.const(smoothing) / ex.LENGTH)
        elements = p * logs * lifter.per_column(weight) if weight else p * logs
        return Lifted(-calculus.total(elements), frame), _reducing(loss, dim)
    if target.dtype != torch.int64:
        return None
    ignored = options.get("ignore_index", -100)

    def counted(rows: RowLayout) -> Node:
        return rows.insert(operator.ne, rows.view.holder(target), ignored)

    def labels(rows: RowLayout) -> Node:
        return rows.insert(torch.where, counted(rows), rows.view.holder(target), 0)

    def count(rows: RowLayout) -> Node:
        if weight is None:
            return rows.insert("sum", counted(rows))
        # The kernel reports a label that is out of range, so this lookup need not.
        table_of = rows.insert("float", rows.view.holder(weight))
        safe = rows.insert("remainder", labels(rows), rows.view.size(table_of, 0))
        chosen = rows.insert(operator.getitem, table_of, safe)
        return rows.insert("sum", rows.insert(torch.where, counted(rows), chosen, 0.0))

    label = lifter.per_row((target,), frame, labels, ignored, Shape.LABEL).expr
    result = calculus.pick(logs, label, lifter.guards)
    live = lifter.per_row((target,), frame, counted, ("counted", ignored)).expr
    if weight:  # eager reads that of no other class, nor any for an ignored row: it may be infinite
        own = calculus.pick(lifter.per_column(weight), label, lifter.guards)
        result = result * calculus.select(live, own, constant(0), lifter.guards)
    if smoothing:
        spread = calculus.total(weighted)
        spread = spread * constant(ex.const(smoothing) / ex.LENGTH)
        result = result * constant(1 - smoothing) + spread
    lifter.labels[loss], lifter.counted[loss] = label, live
    result = calculus.select(live, -result, constant(0), lifter.guards)
    return Lifted(result, frame), _reducing(loss, dim, count)


def _indexed(lifter: Lifter, value: Value) -> tuple[Lifted, Finish] | None:
    """z[torch.arange(len(z)), labels], and take_along_dim."""
    node, shape = value.node, value.args[0].shape or ()
    if node is None or len(node.args) < 2:
        return None
    index: Any = node.args[1]
    if name_of(node) == "take_along_dim":
        along = named_arguments(node, "input indices dim").get("dim")
        shapes = (value.shape or (), example_of(index).shape)  # either may be broadcast
        is_one_a_row = along in (-1, len(shape) - 1)
        is_one_a_row &= all(fakes.same_sizes(own, (*shape[:-1], 1)) for own in shapes)
        source = index if is_one_a_row else None
    else:
        source = index[1] if len(shape) == 2 and ranking.picks_by_label(value) else None
    if not isinstance(source, Node) or example_of(source).dtype != torch.int64:
        return None
    x, labels = lifter.wide(value.args[0], -1), value.view.read(source, node)
    assert x.frame is not None

    def wrapped(rows: RowLayout) -> Node:
        given = rows.view.holder(labels)
        from_the_end = rows.insert(operator.add, given, rows.view.size(rows.logits, -1))
        return rows.insert(torch.where, rows.insert(operator.lt, given, 0), from_the_end, given)

    label = lifter.per_row((labels,), x.frame, wrapped, "wrapped", Shape.LABEL).expr
    lifter.labels[value] = label
    keeps_dim = len(value.shape or ()) == len(shape)
    picked = Lifted(calculus.pick(x.traced.as_number(), label, lifter.guards), x.frame)
    return picked, lambda rows, result: result if keeps_dim else rows.insert("squeeze", result, -1)
