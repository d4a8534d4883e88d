"""Two halves of one tensor. They are computed side by side, from one read of the input."""

import operator
from collections.abc import Hashable

from torch.fx import Node

from fusepass.graph.editor import ORIGIN
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.patterns import EXACT, Rule
from fusepass.rules.context import Context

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


def pair_sieves(context: Context) -> None:
    if not any(map(context.allows, RULES)):
        return
    view = context.view()
    waiting: dict[tuple[Hashable, bool], Node] = {}
    for node in list(context.graph.nodes):
        value = view[node]
        is_candidate = node.users and not node.meta.get(ORIGIN) and view.computes(node)
        if not is_candidate or value.dtype is None or not (half := _half(value)):
            continue
        rule, key, side = half
        key = (key, view.effects.mode[node])
        first = waiting.pop((key, not side), None)
        if first is None:
            waiting[key, side] = node
        elif context.allows(rule):
            with context.attempt(rule, node):
                _join(context, view, rule, first, node)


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
        x, side = args[args[0].number == 0], value.op is Op.MAXIMUM
    elif value.op is Op.CLAMP and all(bound.op is Op.CONST for bound in args[1:]):
        if {args[1].number, args[2].number} != {0, None}:
            return None
        x, side = args[0], args[1].number == 0
    else:
        return None
    if x.op is Op.CONST or x.dtype != value.dtype or (x.dtype and not x.dtype.is_signed):
        return None
    return (BY_SIGN, x.args[0], not side) if x.op is Op.NEG else (BY_SIGN, x, side)


def _join(context: Context, view: View, rule: Rule, first: Node, second: Node) -> None:
    view.cursor, first_new = first, len(view.inserted)
    halves = [view[first], view[second]]
    results = _by_mask(view, *halves) if rule is BY_MASK else [_again(view, h) for h in halves]
    if results is None:
        return
    new = [view.conform(*pair) for pair in zip(results, (first, second), strict=True)]
    context.rewrote(rule, second, new[1], view.inserted[first_new:])
    for node in view.inserted[first_new:]:
        del node.meta[ORIGIN]  # these are still the user's selects
    view.replace(first, new[0])
    view.replace(second, new[1])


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
    if x.op is Op.NEG and not any(n < view.cursor for n, _ in x.holders):
        x = -x.args[0]
    if half.op is Op.CLAMP:
        bounds = [bound.number for bound in half.args[1:]]
        spelled = half.params["spelled"]
        return view.holder(x.apply(spelled, x, *(bounds if spelled == "clamp" else [0])))
    zero = [] if half.op is Op.RELU else [x.apply("zeros_like", x)]
    return view.holder(x.apply(half.op, x, *zero))
