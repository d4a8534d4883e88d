"""Two halves of one tensor, such as its positive and its negative part."""

import math
import operator
from collections.abc import Hashable

from torch.fx import Node

from fusepass.graph.maths import eq
from fusepass.graph.normal import rebuilt, terms
from fusepass.graph.origins import Origin, is_ours, with_origin
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.patterns import EXACT, REPAIR, Rule, rule
from fusepass.rules.context import Context, Edit
from fusepass.rules.shared.formulas import filled_at_infinity, with_no_slope_at_infinity

BY_MASK = Rule(
    "sieve.mask",
    EXACT,
    "Both sides of a mask come from one read of the input.",
    example="where(mask, x, 0), where(mask, 0, x)",
)
BY_SIGN = Rule(
    "sieve.sign",
    EXACT,
    "The positive and negative parts come from one read of the input. "
    "Each spelling keeps its own gradient at 0.",
    example="x.clamp(min=0), x.clamp(max=0)",
)
RULES = (BY_MASK, BY_SIGN)


@rule("sieve.infinite", REPAIR, Op.ADD, Op.SUB, example="x - x.clamp(max=0)")
def infinite_part(root: Value) -> Value | None:
    """x - x.clamp(max=0), as in Binomial.log_prob, is 0, not NaN, at -inf."""
    signed = terms(root)
    for sign, part in signed:
        if part.op is Op.CLAMP and (-sign, x := part.args[0].core) in signed and x.may_be_nonfinite:
            limits = [arg.number if arg.op is Op.CONST else math.nan for arg in part.args[1:]]
            occurs_once = [t for _, t in signed if t in (x, part)] in ([x, part], [part, x])
            if limits in ([None, 0], [0, None]) and occurs_once and root.args[1].core in (x, part):
                dead = eq(x, -math.inf if limits[0] is None else math.inf)
                finite = {v: filled_at_infinity(dead, 0.0, v) for v in (x, part)}
                return with_no_slope_at_infinity(rebuilt(root, finite, as_sum=True), dead, x)
    return None


def pair_sieves(context: Context) -> None:
    """Has both halves computed side by side, from one read of the input."""
    if not any(map(context.allows, RULES)):
        return
    view, pairs = context.view, []
    waiting: dict[tuple[Hashable, bool], Node] = {}
    for node in context.graph.nodes:
        is_candidate = node.users and not is_ours(node) and view[node].dtype is not None
        if not is_candidate or not (half := _half(view[node])) or not view.computes(node):
            continue
        which, shared, side = half
        key = (shared, view.effects.mode[node])
        if (first := waiting.pop((key, not side), None)) is None:
            waiting[key, side] = node
        elif context.allows(which):
            pairs.append((which, first, node))
    for which, first, second in pairs:
        with context.edit(which, second) as edit:
            _join(edit, view, first, second)


def _half(value: Value) -> tuple[Rule, Hashable, bool] | None:
    """The rule, what both halves share, and which half this is."""
    args = value.args
    if value.op is Op.WHERE and (args[1].op is Op.CONST) != (args[2].op is Op.CONST):
        side = args[2].op is Op.CONST
        kept, fill = (args[1], args[2]) if side else (args[2], args[1])
        return BY_MASK, (args[0], kept, repr(fill.number * 1.0)), side
    if value.op is Op.RELU:
        x, side = args[0], True
    elif value.op in (Op.MAXIMUM, Op.MINIMUM) and 0 in (args[0].number, args[1].number):
        x, side = args[1] if args[0].number == 0 else args[0], value.op is Op.MAXIMUM
    elif value.op is Op.CLAMP and all(bound.op is Op.CONST for bound in args[1:]):
        if {args[1].number, args[2].number} != {0, None}:
            return None
        x, side = args[0], args[1].number == 0
    else:
        return None
    if x.op is Op.CONST or x.dtype != value.dtype or (x.dtype and not x.dtype.is_signed):
        return None
    return (BY_SIGN, x.args[0], not side) if x.op is Op.NEG else (BY_SIGN, x, side)


def _join(edit: Edit, view: View, first: Node, second: Node) -> None:
    view.cursor, view.precision, halves = first, None, [view[first], view[second]]
    results = _by_mask(view, *halves) if edit.rule is BY_MASK else [_again(view, h) for h in halves]
    if results is None:
        return
    new = [view.conform(*pair) for pair in zip(results, (first, second), strict=True)]
    for node in edit.changes.inserted:
        with_origin(Origin.USER, node)  # these are still the user's selects
    view.replace(first, new[0])
    view.replace(second, new[1])
    edit.report(new[1])


def _by_mask(view: View, first: Value, second: Value) -> list[Node] | None:
    mask, a, b = first.args
    kept, fill = (a, b) if b.op is Op.CONST else (b, a)
    # A constant tensor may have been rounded to a dtype of its own, or have widened the result.
    is_plain_fill = fill.example is None or fill.dtype == kept.dtype
    if not is_plain_fill or kept.op is Op.SCALAR or not first.dtype == second.dtype == kept.dtype:
        return None
    both = view.holder(kept.apply("fusepass.sieve", kept, mask, fill.number))
    halves = [view.insert(operator.getitem, both, index) for index in (0, 1)]
    return halves if kept is a else halves[::-1]


def _again(view: View, half: Value) -> Node:
    """The same call at the cursor. Its constants may be defined later, so they are made anew."""
    x = next(arg for arg in half.args if arg.op is not Op.CONST)
    if x.op is Op.NEG and not any(n < view.cursor for n in x.holders):
        x = -x.args[0]
    if half.op is Op.CLAMP:
        bounds = [bound.number for bound in half.args[1:]]
        spelled = half.params["spelled"]
        return view.holder(x.apply(spelled, x, *(bounds if spelled == "clamp" else [0])))
    zero = [] if half.op is Op.RELU else [x.apply("zeros_like", x)]
    return view.holder(x.apply(half.op, x, *zero))
