"""The elements of an operand that a call leaves out, even if all of its own result is live."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.bounds import is_mask
from fusepass.graph.calls import Call, parse
from fusepass.graph.effects import nodes_in
from fusepass.graph.hazards import Finiteness, Risk
from fusepass.graph.liveness import Live, Liveness, long_dims
from fusepass.graph.names import by_position, example_of, name_of, op_of, tensor_of
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View

# Those of Op.OVERWRITE that take new elements as their last argument, with how many they take.
_ARGUMENT_COUNTS = {
    "masked_scatter": 3,
    "index_put": 3,
    "index_fill": 4,
    "index_copy": 4,
    "scatter": 4,
}
_BOUNDED = (Op.EXP, Op.SIGMOID, Op.TANH, Op.ERF, Op.ERFC, Op.NDTR, Op.ATAN)
_CARRIES_AN_OVERFLOW = {Op.NEG, Op.ADD, Op.SUB, Op.MUL, Op.POW, Op.SQRT, Op.SUM, Op.MEAN}
_CARRIES_AN_OVERFLOW |= {Op.WHERE, Op.GATE, *table.REARRANGEMENTS}


class Masking(NamedTuple):
    """A select or a product that keeps an operand only where a mask is nonzero, or is zero."""

    user: Node
    mask: Node
    keeps_nonzero: bool

    @property
    def is_product(self) -> bool:
        """What it discards is multiplied by 0, which a NaN survives."""
        return op_of(self.user) is Op.MUL

    def live(self, liveness: Liveness) -> Live:
        test = operator.ne if self.keeps_nonzero else operator.eq

        def build() -> Node:
            return liveness.insert(test, liveness.read(self.mask, self.user), 0)

        return Live((), build, long_dims(self.mask))


def masking_of(view: View, user: Node, operand: Node) -> Masking | None:
    call = parse(user)
    if call is None or call.op not in (Op.WHERE, Op.MUL) or call.operands.count(operand) != 1:
        return None
    first, second = call.operands[:2]
    mask = second if call.op is Op.MUL and first is operand else first
    if mask is operand or tensor_of(mask) is None or not is_mask(view.read(mask, user)):
        return None
    return Masking(user, mask, call.op is Op.MUL or second is operand)


class Discard(NamedTuple):
    kept: Live  # it may have the shape of the call's result, to which the operand is broadcast
    risk: Risk  # the least risk behind the operand for which a gate is worth its cost


def discard_of(liveness: Liveness, node: Node, operand: Node) -> Discard | None:
    """For all calls but selects, products, slices and lookups."""
    call, view, insert = parse(node), liveness.view, liveness.insert
    if tensor_of(operand) is None or node in view.effects.writers:
        return None

    def discard(risk: Risk, build: Callable[[], Node]) -> Discard:
        return Discard(Live((), build, long_dims(operand) | long_dims(node)), risk)

    if op_of(node) is Op.OVERWRITE:
        build = _not_overwritten(liveness, node, operand)
        return build and discard(Risk.NAN_OPERAND, build)
    if call and call.params.get("loss") in table.CLASSIFICATIONS and operand is call.operands[0]:
        return _by_label(liveness, node, call)
    if liveness.hoister:  # the others go by the operand's own elements
        return None
    if name_of(node) == "topk" and by_position(node)[0][:1] == (operand,):
        return discard(Risk.SINGULAR, lambda: _largest(view, node, operand))
    if call is None or operand not in call.operands:
        return None
    op, (first, *others) = call.op, call.operands
    if op is Op.TUPLE and "spelled" not in call.params:
        build = _used_parts(view, node, operand)
        return build and discard(Risk.NAN_OPERAND, build)
    if op is Op.COMPACT:
        mask = call.params["mask"]
        is_full = fakes.same_sizes(example_of(mask).shape, example_of(operand).shape)
        return discard(Risk.NAN_OPERAND, lambda: mask) if is_full else None
    if op in (Op.NANSUM, Op.NANMEAN):
        return discard(Risk.NAN_OPERAND, lambda: insert(operator.eq, operand, operand))
    if op is Op.NAN_TO_NUM:
        return discard(Risk.NAN_OPERAND, lambda: insert("isfinite", operand))
    if op in (Op.AMAX, Op.AMIN, Op.TUPLE) and op_of(node) in (Op.AMAX, Op.AMIN):
        return discard(Risk.INFINITE_OPERAND, lambda: _extremes(view, node, call))
    if op in (Op.MAXIMUM, Op.MINIMUM) and first is not others[0]:
        rival = others[0] if operand is first else first
        limits = (rival, None) if op is Op.MAXIMUM else (None, rival)
        return discard(Risk.INFINITE_OPERAND, lambda: _within(view, operand, *limits))
    if op is Op.CLAMP and operand is first and operand not in others:
        return discard(Risk.INFINITE_OPERAND, lambda: _within(view, operand, *others))
    if name_of(node) in ("hardtanh", "relu6") and operand is first:
        return discard(Risk.SINGULAR, lambda: _unclamped(view, node, operand))
    if op is Op.RELU:
        return discard(Risk.SINGULAR, lambda: _within(view, operand, 0, None))
    if _levels_off(view[node], view.read(operand, node)):
        return discard(Risk.SINGULAR, lambda: _not_levelled(view, node, operand))
    return None


def _not_levelled(view: View, node: Node, operand: Node) -> Node:
    """An infinite divisor is not discarded by a numerator that makes the quotient NaN."""
    kept = view.insert(operator.ne, view.insert("abs", operand), math.inf)
    numerator = view[node].args[0]
    if view[node].op is not Op.DIV or not numerator.may_be_nonfinite or numerator.number:
        return kept
    is_finite = view.insert("isfinite", view.holder(numerator))
    return view.insert(operator.or_, kept, view.insert(operator.invert, is_finite))


def _within(view: View, x: Node, low: Any, high: Any) -> Node:
    """A NaN is chosen, as in eager."""
    tests = [(operator.lt, low), (operator.gt, high)]
    outside = [view.insert(test, x, limit) for test, limit in tests if limit is not None]
    either = view.insert(operator.or_, *outside) if len(outside) == 2 else outside[0]
    return view.insert(operator.invert, either)


def _extremes(view: View, node: Node, call: Call) -> Node:
    x, dims = call.operands[0], list(call.params["dims"] or ())
    extreme = view.insert(str(op_of(node)), view.insert("detach", x), dims, True)
    return _within(view, x, *((extreme, None) if op_of(node) is Op.AMAX else (None, extreme)))


def _unclamped(view: View, node: Node, operand: Node) -> Node:
    result = view.repeat(node, {operand: view.insert("detach", operand)})
    return _within(view, operand, result, result)


def _largest(view: View, topk: Node, operand: Node) -> Node:
    args, kwargs = by_position(topk)
    dim = args[2] if len(args) > 2 else kwargs.get("dim", -1)
    both = view.repeat(topk, {operand: view.insert("detach", operand)})
    blank = view.insert(torch.zeros_like, operand, dtype=torch.bool)
    return view.insert("scatter", blank, dim, view.insert(operator.getitem, both, 1), True)


def _used_parts(view: View, node: Node, operand: Node) -> Callable[[], Node] | None:
    items: list[Any] = [user.args[-1] for user in node.users if user.users]
    parts = example_of(node)
    if not parts or not all(isinstance(item, int) for item in items):
        return None
    used = {item % len(parts) for item in items}
    unused = set(range(len(parts))) - used

    def build() -> Node:
        marks_used = len(used) <= len(unused)  # whichever takes fewer writes
        mask = view.insert(torch.full_like, operand, not marks_used, dtype=torch.bool)
        pieces = view.repeat(node, {operand: mask})
        for item in sorted(used if marks_used else unused):
            view.insert("fill_", view.insert(operator.getitem, pieces, item), marks_used)
        return mask

    return build if unused else None


def _by_label(liveness: Liveness, node: Node, call: Call) -> Discard | None:
    (x, labels), view, insert = call.operands[:2], liveness.view, liveness.insert
    if getattr(tensor_of(labels), "dtype", None) != torch.int64 or not liveness.can_read(labels):
        return None
    rank, has_a_softmax = example_of(x).ndim, call.params["loss"] is Op.CROSS_ENTROPY
    dim, ignored = min(1, rank - 1), call.params["options"].get("ignore_index", -100)
    is_by_row = has_a_softmax or liveness.hoister is not None

    def build() -> Node:
        column = insert("unsqueeze", liveness.read(labels, node), dim)
        counts = insert(operator.ne, column, ignored)
        if is_by_row:
            return counts
        safe = insert("clamp", column, 0, insert(operator.sub, view.size(x, dim), 1))
        return insert("scatter", insert(torch.zeros_like, x, dtype=torch.bool), dim, safe, counts)

    # The softmax inside cross_entropy is itself at risk, from a row of -inf.
    is_at_risk = has_a_softmax and view[x].may_be_nonfinite
    kept = Live((), build, long_dims(x) - {dim - rank} if is_by_row else long_dims(x))
    return Discard(kept, Risk.NONE if is_at_risk else Risk.NAN_OPERAND)


def _not_overwritten(liveness: Liveness, node: Node, operand: Node) -> Callable[[], Node] | None:
    """The same call on a mask of ones, with False for the new elements."""
    view, name, (args, kwargs) = liveness.view, name_of(node), by_position(node)
    takes_elements = name in _ARGUMENT_COUNTS
    if args[:1] != (operand,) or operand in args[1:]:
        return None
    if takes_elements and (kwargs or len(args) != _ARGUMENT_COUNTS[str(name)]):
        return None
    places = args[1:-1] if takes_elements else (*args[1:], *kwargs.values())

    def filled(like: Any, number: bool) -> Any:
        is_a_number = tensor_of(like) is None
        return number if is_a_number else view.filled(like, view.sizes(like), number, torch.bool)

    def build() -> Node:
        where = map_arg(places, lambda n: liveness.read(n, node))
        new = [filled(args[-1], False)] if takes_elements else []
        return view.insert(node.target, filled(operand, True), *where, *new)

    return build if liveness.can_read(*nodes_in(places)) else None


def _levels_off(result: Value, operand: Value) -> bool:
    """As 1 / exp(x) and exp(-exp(x)) do. An infinity from a pole is another matter: the slope of
    exp(log(x)) at 0 is 1.
    """
    if result.op is Op.DIV:
        return (
            result.args[1] is operand and _overflows(operand) and not _may_be_huge(result.args[0])
        )
    is_finite = result.op is not Op.EXP or operand.bounds.high < math.inf
    return result.op in _BOUNDED and is_finite and _overflows(operand)


def _may_be_huge(value: Value) -> bool:
    """A matrix product of exponentials may be, too."""
    behind = value.cone(lambda each: each.op in _CARRIES_AN_OVERFLOW)
    products = (
        x.producer for x in behind if x.producer and name_of(x.producer) in table.SUMS_OF_PRODUCTS
    )
    factors = (
        value.view[source].behind(Op.DETACH) for node in products for source in node.all_input_nodes
    )
    return _overflows(value) or any(map(_overflows, factors))


def _overflows(value: Value) -> bool:
    def carries(each: Value) -> bool:
        return each.op in _CARRIES_AN_OVERFLOW and each.hazards.finiteness is Finiteness.UNKNOWN

    return any(x.op in table.OVERFLOWING and x.is_singular for x in value.cone(carries))
