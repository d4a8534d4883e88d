"""Every way of leaving a value out, said as a gate, so that one pass can guard what lies behind."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.bounds import Risk, is_singular
from fusepass.graph.calls import Call, parse
from fusepass.graph.editor import DISCARDING, ORIGIN, LimitReached
from fusepass.graph.functional import OVERWRITES
from fusepass.graph.names import by_position, example_of, name_of, op_of, tensor_of
from fusepass.graph.table import Op
from fusepass.graph.values import Doubt, Value
from fusepass.graph.view import View
from fusepass.rules.where import liveness

# The risk from which a gate is needed, and what emits the mask of the elements that are kept.
Discard = tuple[Risk, Callable[[], Node]]
_MOST_SLICES = 8  # each is guarded by a mask as large as the whole
_CARRIES_AN_OVERFLOW = {Op.NEG, Op.ADD, Op.SUB, Op.MUL, Op.POW, Op.SQRT, Op.SUM, Op.MEAN, Op.WHERE}
_CARRIES_AN_OVERFLOW |= table.REARRANGEMENTS


def discard(view: View, node: Node, operand: Node) -> Discard | None:
    """How the node leaves out elements of one operand, if it does."""
    call, insert = parse(node), view.insert
    if call is None:
        return _by_name(view, node, operand)
    if operand not in call.operands or tensor_of(operand) is None:
        return None
    op, (first, *others) = call.op, call.operands
    if op in (Op.SLICE, Op.INDEX, Op.GATHER):
        if "item" in call.params or name_of(node) in ("repeat", "tile") or _is_covered(operand):
            return None
        if len(_slices_of(operand)) > _MOST_SLICES:
            return Risk.SINGULAR, _too_many_slices
        return Risk.INPUT, lambda: liveness.read_by(view, None, node, call)
    if op is Op.TUPLE and "spelled" not in call.params:
        return _unused_parts(view, node, operand)
    if op is Op.COMPACT and fakes.same_sizes(
        example_of(call.params["mask"]).shape, example_of(operand).shape
    ):
        return Risk.INPUT, lambda: call.params["mask"]
    if op in (Op.NANSUM, Op.NANMEAN):
        return Risk.INPUT, lambda: insert(operator.eq, operand, operand)
    if op is Op.NAN_TO_NUM:
        return Risk.INPUT, lambda: insert("isfinite", operand)
    if call.params.get("loss") in table.CLASSIFICATIONS and operand is first:
        return _by_label(view, call)
    if op in (Op.AMAX, Op.AMIN, Op.TUPLE):
        is_max, dims = "max" in str(name_of(node)), list(call.params["dims"] or ())

        def extremes() -> Node:
            top = insert("amax" if is_max else "amin", insert("detach", operand), dims, True)
            return _within(view, operand, *((top, None) if is_max else (None, top)))

        return Risk.INFINITE, extremes
    if op in (Op.MAXIMUM, Op.MINIMUM) and first is not others[0]:
        rival = others[0] if operand is first else first
        limits = (rival, None) if op is Op.MAXIMUM else (None, rival)
        return Risk.INFINITE, lambda: _within(view, operand, *limits)
    if op is Op.CLAMP and operand is first and operand not in others:
        return Risk.INFINITE, lambda: _within(view, operand, *others)
    if name_of(node) in ("hardtanh", "relu6") and operand is first:

        def unchanged() -> Node:
            result = view.repeat(node, {operand: insert("detach", operand)})
            return _within(view, operand, result, result)

        return Risk.SINGULAR, unchanged
    if op is Op.RELU:
        return Risk.SINGULAR, lambda: _within(view, operand, 0, None)
    if _levels_off(view[node], view.read(operand, node)):
        return Risk.SINGULAR, lambda: insert(operator.ne, insert("abs", operand), math.inf)
    return None


def gated(view: View, node: Node, operand: Node, live: Node) -> Node:
    """Puts the gate between the operand and the node. The mask may have the node's shape."""
    gate = view.gate(liveness.folded(view, live, example_of(operand)), operand)
    gate.meta[ORIGIN] = DISCARDING
    conformed = view.conform(gate, operand)
    node.replace_input_with(operand, conformed)
    return gate


def _within(view: View, x: Node, low: Any, high: Any) -> Node:
    """A NaN is chosen, as in eager."""
    tests = [(operator.lt, low), (operator.gt, high)]
    outside = [view.insert(test, x, limit) for test, limit in tests if limit is not None]
    return view.insert(
        operator.invert, view.insert(operator.or_, *outside) if outside[1:] else outside[0]
    )


def _slices_of(operand: Node) -> list[Node]:
    return [u for u in operand.users if (call := parse(u)) and call.op is Op.SLICE and u.users]


def _is_covered(operand: Node) -> bool:
    """Whether its slices may well read all of it between them."""
    read = sum(fakes.size_hint(example_of(user).numel()) for user in _slices_of(operand))
    return read >= max(1, fakes.size_hint(example_of(operand).numel()))


def _too_many_slices() -> Node:
    raise LimitReached(
        f"more than {_MOST_SLICES} slices of one tensor are taken, too many to guard each, so a "
        "NaN or an infinite slope in what they leave out still reaches the gradient",
        "take one slice first, and cut that into its parts",
    )


def _unused_parts(view: View, node: Node, operand: Node) -> Discard | None:
    items: list[Any] = [user.args[-1] for user in node.users if user.users]
    parts = example_of(node)
    if not parts or not all(isinstance(i, int) for i in items):
        return None
    used = {item % len(parts) for item in items}
    unused = set(range(len(parts))) - used

    def read() -> Node:
        marks_used = len(used) <= len(unused)
        blank = torch.zeros_like if marks_used else torch.ones_like
        mask = view.insert(blank, operand, dtype=torch.bool)
        pieces = view.repeat(node, {operand: mask})
        for item in sorted(used if marks_used else unused):
            view.insert("fill_", view.insert(operator.getitem, pieces, item), marks_used)
        return mask

    return (Risk.INPUT, read) if unused else None


def _by_label(view: View, call: Call) -> Discard | None:
    (x, labels), insert = call.operands[:2], view.insert
    if tensor_of(labels) is None or example_of(labels).dtype != torch.int64:
        return None
    dim, ignored = min(1, example_of(x).ndim - 1), call.params["options"].get("ignore_index", -100)

    def counted() -> Node:
        column = insert("unsqueeze", labels, dim)
        live = insert(operator.ne, column, ignored)
        if call.params["loss"] is Op.CROSS_ENTROPY:
            return live
        nowhere = insert(torch.zeros_like, x, dtype=torch.bool)
        safe = insert("clamp", column, 0, insert(operator.sub, view.size(x, dim), 1))
        return insert("scatter", nowhere, dim, safe, live)

    # cross_entropy has a softmax inside, which a row of -inf turns into NaN.
    is_at_risk = call.params["loss"] is Op.CROSS_ENTROPY and view[x].bounds.doubt
    return Risk.NONE if is_at_risk else Risk.INPUT, counted


def _by_name(view: View, node: Node, operand: Node) -> Discard | None:
    name, insert = name_of(node), view.insert
    args, kwargs = by_position(node)
    if args[:1] != (operand,) or node in view.effects.writers:
        return None
    if name in ("tril", "triu"):
        return Risk.INPUT, lambda: view.repeat(
            node, {operand: insert(torch.ones_like, operand, dtype=torch.bool)}
        )
    is_plain = not kwargs and len(args) == OVERWRITES.get(name or "")
    if is_plain and operand not in args[1:]:

        def kept() -> Node:
            everywhere, source = insert(torch.ones_like, operand, dtype=torch.bool), args[-1]
            lost = (
                False
                if tensor_of(source) is None
                else insert(torch.zeros_like, source, dtype=torch.bool)
            )
            return insert(node.target, everywhere, *args[1:-1], lost)

        return Risk.INPUT, kept
    dim = args[2] if args[2:] else kwargs.get("dim", -1)

    def largest() -> Node:
        index = insert(operator.getitem, view.repeat(node, {operand: insert("detach", operand)}), 1)
        return insert(
            "scatter", insert(torch.zeros_like, operand, dtype=torch.bool), dim, index, True
        )

    return (Risk.SINGULAR, largest) if name == "topk" and op_of(node) is Op.OPAQUE else None


def _levels_off(result: Value, operand: Value) -> bool:
    """As 1 / exp(x) and exp(-exp(x)) do. An infinity from a pole is another matter: the slope of
    exp(log(x)) at 0 is 1.
    """
    if result.op is Op.DIV:
        return result.args[1] is operand and _overflows(operand) and not _overflows(result.args[0])
    is_finite = result.op is not Op.EXP or operand.bounds.high < math.inf
    return result.op in _BOUNDED and is_finite and _overflows(operand)


_BOUNDED = (Op.EXP, Op.SIGMOID, Op.TANH, Op.ERF, Op.ERFC, Op.NDTR, Op.ATAN)


def _overflows(value: Value) -> bool:
    def carries(each: Value) -> bool:
        return each.op in _CARRIES_AN_OVERFLOW and each.bounds.doubt is Doubt.ANY

    return any(each.op in table.OVERFLOWING and is_singular(each) for each in value.cone(carries))
