"""Finite values with an infinite slope, such as sqrt(0).

In a graph where a value has been repaired, such a slope would leave the loss finite and its
gradient NaN, so there it counts as 0. Elsewhere the commonest ones are reported.
"""

import math
import operator
from functools import cache, reduce

import torch
from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.bounds import is_singular
from fusepass.graph.calls import parse
from fusepass.graph.editor import ORIGIN, Refusal
from fusepass.graph.maths import eq, gate, ne
from fusepass.graph.names import op_of
from fusepass.graph.normal import product
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.patterns import REPAIR, Rule
from fusepass.rules.algebra.formulas import with_no_slope
from fusepass.rules.context import Context

EDGE = Rule(
    "where.edge",
    REPAIR,
    "Beside a repaired value, the infinite slope of a root at 0, of acos at 1 or of an empty "
    "logsumexp would have left the gradient NaN; it now counts as 0.",
    changes_values=False,
)
NORM_AT_ZERO = Rule(
    "where.norm_at_zero",
    REPAIR,
    "Reports a length written as the square root of a sum of squares. Never rewrites.",
)
ACOS_AT_ONE = Rule(
    "where.acos_at_one",
    REPAIR,
    "Reports acos or asin of a value clamped to [-1, 1]. Never rewrites.",
)


def flatten_edges(context: Context) -> None:
    if not any(op_of(node).row.steep_at for node in context.graph.nodes):
        return
    view = context.view()
    for node in list(context.graph.nodes):
        value = view[node]
        if not (node.users and value.differentiable and view.computes(node) and _has_edge(value)):
            continue
        view.move_to(node)
        first_new = len(view.inserted)
        if context.has_repaired_a_value and context.allows(EDGE):
            with context.attempt(EDGE, node):
                new = view.substitute(node, _flattened(view, node, value))
                context.rewrote(EDGE, node, new, view.inserted[first_new:])
        elif (hazard := _hazard(node, value)) and context.allows(hazard[0]):
            context.missed(hazard[0], node, hazard[1])


def _is_a_log_sum(value: Value) -> bool:
    return value.op.row.steep_at == (-math.inf,)


def _has_edge(value: Value) -> bool:
    if _is_a_log_sum(value):
        return any(arg.bounds.doubt for arg in value.args)
    if value.op is Op.POW and not value.args[0].differentiable:
        return False
    if value.op is Op.POW and not 0 < (value.args[1].number or 0.5) < 1:
        return False
    return bool(value.op.row.steep_at) and is_singular(value)


def _edge(value: Value) -> Value:
    x, y = value.args[0], value.args[-1]
    edge = reduce(operator.or_, (eq(x, point) for point in value.op.row.steep_at))
    if value.op is Op.HYPOT:
        return edge & eq(y, 0)
    return edge & (y > 0) & (y < 1) if value.op is Op.POW and y.number is None else edge


def _flattened(view: View, node: Node, value: Value) -> Value:
    call = parse(node)
    assert call is not None
    sources = {
        n: arg for n, arg in zip(call.operands, value.args, strict=True) if arg.differentiable
    }
    if _is_a_log_sum(value):
        gates = {n: view.holder(gate(ne(x, -math.inf), x)) for n, x in sources.items()}
        return view[view.repeat(node, gates)]
    live = ~_edge(value)
    result = view[view.repeat(node, {n: view.holder(gate(live, x)) for n, x in sources.items()})]
    for x in sources.values():
        result = with_no_slope(result, live, x)
    return result


def _hazard(node: Node, value: Value) -> tuple[Rule, Refusal] | None:
    if node.meta.get(ORIGIN) or all(op_of(u) is Op.WHERE for u in node.users):
        return None
    x = value.args[0].core
    is_root = value.op is Op.SQRT or (value.op is Op.POW and value.args[1].number == 0.5)
    if is_root and _is_a_sum_of_squares(x):
        return NORM_AT_ZERO, Refusal(
            "the gradient of this square root is NaN where the whole vector is 0",
            "torch.linalg.vector_norm takes it to be 0 there; or add an epsilon under the root",
        )
    reaches_edge = x.bounds.low == -1 or x.bounds.high == 1
    if value.op in (Op.ACOS, Op.ASIN) and reaches_edge and _passes_a_slope_at_its_bound(x):
        return ACOS_AT_ONE, Refusal(
            f"the slope of {value.op} is infinite at -1 and 1, and the clamp lets both through",
            "clamp to [-1 + 1e-6, 1 - 1e-6], or take the angle with torch.atan2",
        )
    return None


def _is_a_sum_of_squares(value: Value) -> bool:
    """Scaled and rearranged in any way, and with no epsilon."""
    parts = product(value.behind(*table.REARRANGEMENTS))
    factors = [f.behind(*table.REARRANGEMENTS) for f in parts.factors if f.differentiable]
    is_a_sum = len(factors) == 1 and factors[0].op in (Op.SUM, Op.MEAN, Op.ADD, Op.VAR)
    return is_a_sum and factors[0].bounds.low == 0


def _passes_a_slope_at_its_bound(value: Value) -> bool:
    if value.op is Op.CLAMP:
        return _has_slope_at_bound(value.params["spelled"])
    return value.op in (Op.MINIMUM, Op.MAXIMUM)


@cache
def _has_slope_at_bound(clamp: str) -> bool:
    """It differs between versions of torch."""
    with torch.inference_mode(False), torch.enable_grad():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            x = torch.ones((), device="cpu", requires_grad=True)
            return bool(torch.autograd.grad(getattr(x, clamp)(1.0), x)[0])
