"""Finite values with an infinite slope, such as sqrt(0). That slope counts as 0."""

import math
import operator
from functools import reduce

import torch
from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.calls import call_of, parse
from fusepass.graph.liveness import Live, Liveness, long_dims
from fusepass.graph.maths import absolute, detach, eq, ne, total, where
from fusepass.graph.names import name_of, op_of
from fusepass.graph.normal import is_square_root, product
from fusepass.graph.origins import Origin
from fusepass.graph.table import Op
from fusepass.graph.values import Value, gate
from fusepass.graph.view import View
from fusepass.patterns import CONVENTION, REPAIR, Rule
from fusepass.rules.context import Context, Edit
from fusepass.rules.shared.formulas import with_no_slope, with_no_slope_at_infinity
from fusepass.rules.where.branches import BRANCH

EDGE = Rule(
    "where.edge",
    REPAIR,
    "The infinite slope of a root or a power under 1 at 0, or of an empty logsumexp, counts as 0. "
    + CONVENTION,
    changes_values=False,
    example="sqrt(x)",
)
NORM_AT_ZERO = Rule(
    "where.norm_at_zero",
    REPAIR,
    "The gradient of a length or deviation written by hand is 0, not NaN, at the zero vector, as "
    f"that of torch.linalg.vector_norm is. {CONVENTION}",
    changes_values=False,
    example="sqrt((x * x).sum(0))",
)
ACOS_AT_ONE = Rule(
    "where.acos_at_one",
    REPAIR,
    f"The infinite slope of acos and asin at -1 and 1 counts as 0. {CONVENTION}",
    changes_values=False,
    example="acos(x)",
)
_FURTHEST_SELECT = 4  # operations after a root. One that is further only costs a needless repair.


def flatten_edges(context: Context) -> None:
    view = context.view
    for node in [node for node in context.graph.nodes if op_of(node).traits.steep_at]:
        value = view[node]
        if not (node.users and value.differentiable and view.computes(node) and _has_edge(value)):
            continue
        if context.allows(BRANCH) and _is_kept_from_zero(view, node, value):
            continue
        if context.allows(rule := edge_rule_for(value)):
            with context.edit(rule, node) as edit:
                view.move_to(node)
                edit.report(view.substitute(node, _flattened(view, node, value)))
    if context.any_order and context.allows(NORM_AT_ZERO):
        for node in [node for node in context.graph.nodes if _is_a_length(node)]:
            if node.users and view[node].differentiable and view.computes(node):
                with context.edit(NORM_AT_ZERO, node) as edit:
                    _flatten_length(view, node, edit)


def _is_a_length(node: Node) -> bool:
    """Whether it is a built-in deviation, or a norm whose slope is a quotient by its value."""
    if op_of(node) not in (Op.NORM, Op.STD) or parse(node) is None:
        return False
    if op_of(node) is Op.STD:
        return True
    order = node.args[1] if len(node.args) > 1 else node.kwargs.get("p", node.kwargs.get("ord"))
    return order in (None, "fro") or (isinstance(order, (int, float)) and 1 < order < math.inf)


def _flatten_length(view: View, node: Node, edit: Edit) -> None:
    """The built-in has a slope of 0 at the zero vector, and yet its second derivative is NaN."""
    operand, liveness = call_of(node).operands[0], Liveness(view)
    if view.read(operand, node).bounds.low > 0:
        return
    view.move_to(node)
    detached = view.repeat(node, {operand: view.insert("detach", operand)})
    is_long = view.insert(operator.ne, detached, 0)
    live = liveness.on_operand(Live((), lambda: is_long, long_dims(is_long)), node, 0)
    if live is not None:
        length = view.repeat(node, {operand: view.gate(liveness.emit(live), operand)})
        edit.report(view.substitute(node, view[length]))


def _is_kept_from_zero(view: View, node: Node, root: Value) -> bool:
    """As in where(x > 0, 2 * sqrt(x), y), which the guard of that branch takes care of."""
    if root.op not in (Op.SQRT, Op.POW):
        return False
    for _ in range(_FURTHEST_SELECT):
        if len(node.users) != 1:
            break
        (user,), operand = node.users, node
        if (call := parse(user)) is None or call.op not in table.POINTWISE:
            break
        if call.op is Op.WHERE and call.operands[1:].count(operand) == 1:
            test, is_first = view.read(call.operands[0], user), call.operands[1] is operand
            test, is_first = (test.args[0], not is_first) if test.op is Op.NOT else (test, is_first)
            tests_the_operand = len(test.args) == 2 and test.args[0] is root.args[0]
            limit = test.args[1].number if tests_the_operand else None
            is_above = test.op is Op.GT and is_first and limit is not None and limit >= 0
            return is_above or (test.op is Op.EQ and not is_first and limit == 0)
        node = user
    return False


def _is_a_log_sum(value: Value) -> bool:
    return value.op.traits.steep_at == (-math.inf,)


def _has_edge(value: Value) -> bool:
    if _is_a_log_sum(value):
        return any(arg.may_be_nonfinite for arg in value.args)
    if value.op is Op.POW and not value.args[0].differentiable:
        return False
    if value.op is Op.POW and not 0 < (value.args[1].number or 0.5) < 1:
        return False
    return bool(value.op.traits.steep_at) and value.is_singular


def _edge(value: Value) -> Value:
    x, y = value.args[0], value.args[-1]
    edge = reduce(operator.or_, (eq(x, point) for point in value.op.traits.steep_at))
    if value.op is Op.HYPOT:
        return edge & eq(y, 0)
    return edge & (y > 0) & (y < 1) if value.op is Op.POW and y.number is None else edge


def _flattened(view: View, node: Node, value: Value) -> Value:
    operands = zip(call_of(node).operands, value.args, strict=True)
    sources = {n: arg for n, arg in operands if arg.differentiable}
    if _is_a_log_sum(value):
        return _without_absent_terms(view, node, value, sources)
    live = ~_edge(value)
    result = view[view.repeat(node, {n: view.holder(gate(live, x)) for n, x in sources.items()})]
    for x in sources.values():
        result = with_no_slope(result, live, x)
    return result


def _without_absent_terms(
    view: View, node: Node, value: Value, sources: dict[Node, Value]
) -> Value:
    """A term of -inf gets no gradient, unless a NaN beside it makes the sum NaN."""
    dims = list(value.dims) if value.op is not Op.LOGADDEXP else []
    has_nan = reduce(operator.or_, (ne(x, x) for x in value.args))
    if value.op is not Op.LOGADDEXP:
        has_nan = total(where(has_nan, 1.0, 0.0), dims, keepdim=True) > 0

    def gather(x: Value) -> Value:
        if value.op is Op.LOGSUMEXP:
            return total(x, dims, keepdim=value.params["keepdim"])
        return Op.CUMSUM(x, dims[0]) if value.op is Op.LOGCUMSUMEXP else x

    gates = {n: view.holder(gate(ne(x, -math.inf) | has_nan, x)) for n, x in sources.items()}
    result = view[view.repeat(node, gates)]
    if value.op is Op.LOGADDEXP and view.any_order:
        result = _larger_if_far_apart(node, value, result)
    for x in sources.values():
        result = with_no_slope_at_infinity(result, eq(x, -math.inf), x, gather)
    return result


def _larger_if_far_apart(node: Node, value: Value, near: Value) -> Value:
    """Torch's second derivative is NaN where the ratio of the terms overflows, as it does beside a
    term of -inf. The sum is the larger term there, to the last digit.
    """
    (a, b), largest = value.args, torch.finfo(value.view.precision or torch.float32).max
    limit = math.log2(largest) if name_of(node) == "logaddexp2" else math.log(largest)
    is_far, ours = absolute(detach(a) - detach(b)) > limit, Origin.REMOVES_INFINITY
    larger = where(a > b, a, b, origin=ours) + 0.0
    return where(is_far, larger, near, origin=ours)


def edge_rule_for(value: Value) -> Rule:
    if is_square_root(value) and _is_a_sum_of_squares(value.args[0].core):
        return NORM_AT_ZERO
    return ACOS_AT_ONE if value.op in (Op.ACOS, Op.ASIN) else EDGE


def _is_a_sum_of_squares(value: Value) -> bool:
    """Scaled and rearranged in any way, and with no epsilon."""
    parts = product(value.behind(*table.REARRANGEMENTS))
    factors = [f.behind(*table.REARRANGEMENTS) for f in parts.factors if f.differentiable]
    is_a_sum = len(factors) == 1 and factors[0].op in (Op.SUM, Op.MEAN, Op.ADD, Op.VAR)
    return is_a_sum and factors[0].bounds.low == 0
