"""The two ends of an expression of exponentials: a logarithm and a ratio.

One mechanism computes them all. The simplest shapes are reported under names of their own.
"""

import math
from functools import partial
from itertools import islice

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.bounds import is_mask
from fusepass.graph.calls import parse
from fusepass.graph.maths import absolute, detach, eq, exp, log, log1p, log2, log10, where
from fusepass.graph.names import example_of, op_of
from fusepass.graph.normal import positive_zero
from fusepass.graph.origins import Origin, is_ours, with_origin
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.graph.walking import BUDGET, walk
from fusepass.patterns import REPAIR, Rule, X, rule
from fusepass.rules.context import Context
from fusepass.rules.shared.formulas import in_base
from fusepass.rules.shared.log_domain import rereading, scaled
from fusepass.rules.shared.log_domain.calls import Contraction, contraction_of
from fusepass.rules.shared.log_domain.rescaling import as_number, logarithm, rescale
from fusepass.rules.shared.log_domain.sums import too_many_terms
from fusepass.rules.shared.log_domain.survey import (
    MOVES,
    SUMS,
    Part,
    form_of,
    is_a_share,
    large_product_of,
    may_leave_the_format,
    operands_in,
    steps_of,
)
from fusepass.rules.shared.log_domain.weights import unless_a_weight_decides

LOGS = (log(X), log2(X), log10(X))
_POINTWISE_SUM = Part.EXP | Part.ADDITION
_ROUND_APART = (Op.CUMSUM, Op.MEAN, Op.POW, Op.SQRT, Op.RSQRT)
_KEEP_INFINITIES = {
    Op.ADD,
    Op.SUB,
    Op.NEG,
    Op.MUL,
    Op.DIV,
    Op.ABS,
    Op.CAST,
    Op.SUM,
    Op.MEAN,
    *MOVES,
}
_KEEP_INFINITIES |= {Op.AMAX, Op.MAXIMUM, Op.RELU, Op.CLAMP, Op.WHERE, Op.CUMSUM, *table.JOINS}
_TERMS_OF_A_DIVERGENCE = (Op.ADD, Op.SUB, Op.NEG, Op.MUL, Op.DIV, Op.CAST, Op.DETACH)


def rule_for_log_of(x: Value) -> str | None:
    """The name under which the logarithm of x is repaired, if it needs that."""
    form = form_of(x)
    if large_product_of(x):
        return "logexp.log_domain"
    if form is None or not may_leave_the_format(x):
        return None
    if form.parts == Part.SOFTMAX:
        return "softmax.log_of_softmax"
    if form.parts | Part.ADDITION | Part.WEIGHT == _POINTWISE_SUM | Part.WEIGHT | Part.REDUCTION:
        return "softmax.logsumexp"
    if form.parts in (Part.EXP, Part.SIGMOID, _POINTWISE_SUM, _POINTWISE_SUM | Part.WEIGHT):
        return "logexp.log_of_exponentials"
    if not form.has(Part.EXP) and (not form.has(Part.SOFTMAX) or _is_in_a_divergence(x)):
        return None
    return "logexp.log_domain"


def _is_in_a_divergence(x: Value) -> bool:
    """Whether the logarithm is weighted by probabilities that x is made of, as that of a mixture
    is in Jensen-Shannon. It then vanishes where they do, and must round as they do.
    """
    view = x.view
    made_of = set(walk([x.core], lambda v: [a.core for a in operands_in(v)], "this mixture"))
    made_of = {each.behind(Op.DETACH) for each in made_of if each.number is None}

    def onward(node: Node) -> list[Node]:
        return (
            list(node.users) if node is view.cursor or op_of(node) in _TERMS_OF_A_DIVERGENCE else []
        )

    for _, node in zip(range(32), walk([view.cursor], onward, None), strict=False):
        call = parse(node)
        if call and call.op in (Op.MUL, Op.KL_DIV, Op.LOSS):
            factors = (view.read(operand, node) for operand in call.operands)
            if any(_is_one_of(factor, made_of) for factor in factors):
                return True
    return False


def _is_one_of(factor: Value, probabilities: set[Value]) -> bool:
    factor = factor.behind(Op.DETACH)
    if factor.op in (Op.MUL, Op.NEG) and factor not in probabilities:
        return any(arg.behind(Op.DETACH) in probabilities for arg in factor.args)
    if factor.op is Op.LOG_SOFTMAX:  # the target of kl_div(log_target=True)
        return any(p.op is Op.SOFTMAX and p.args[0] is factor.args[0] for p in probabilities)
    return factor in probabilities


@rule(
    "logexp.softplus_of_sum",
    REPAIR,
    *(p.op(1 + X) for p in LOGS if p.op),
    log1p(X),
    example="log(1 + exp(x).sum(0))",
)
def softplus_of_sum(x: Value, root: Value) -> Value | None:
    """log(1 + a sum of exponentials) stays finite once an exponent passes 88.7."""
    form = form_of(x)
    if form is None or not form.overflows or not form.has(Part.EXP):
        return None
    if form.is_repaired and form.is_signed:
        return None  # Only as an ordinary tensor is a negated share sure to be -1 at the lowest.
    return in_base(root, unless_a_weight_decides(x, partial(_log1p, x), lambda: log1p(detach(x))))


def _log1p(x: Value, shakes: bool) -> Value:
    found, view = scaled.undivided(rescale(x, shakes)), x.view
    # Taking the shift out cancels digits against a small rest, so it is done only if it must be.
    is_large = scaled.magnitude(found, view) > 40
    if found.rest != 1:
        is_large = is_large & (scaled.as_tensor(view, found.rest) > 0)
    level = scaled.logarithm(scaled.selected(is_large, found, scaled.Scaled()), view)
    small = scaled.as_number(scaled.selected(is_large, scaled.Scaled(), found), view)
    result = where(is_large, level, 0.0) + log1p(where(is_large, exp(-level), small))
    if found.rest == 1 or not (form := form_of(x)) or not form.is_signed:
        return result
    # The slope of log1p is 0 at -inf. Only the user's own overflow shows that NaN in a gradient.
    return where(eq(small, -math.inf), log1p(x), result, origin=Origin.STANDS_FOR_DISCARD)


@rule("logexp.log_of_exponentials", REPAIR, *LOGS, example="log(2 * exp(x) - exp(y))")
def log_of_exponentials(x: Value, root: Value) -> Value | None:
    """The logarithm of a weighted sum, difference or product of exponentials stays finite above
    88.7 and below -104.
    """
    is_mine = rule_for_log_of(x) == "logexp.log_of_exponentials"
    return in_base(root, positive_zero(logarithm(x))) if is_mine else None


@rule("logexp.log_domain", REPAIR, *LOGS, example="log(exp(x).prod(0) @ y.softmax(1))")
def log_domain(x: Value, root: Value) -> Value | None:
    """A logarithm or a ratio of exponentials that meet in products, powers, sums, scatters or
    matrix products, as in a segment softmax or Sinkhorn's iterations, stays finite where only its
    parts leave the format.
    """
    is_mine = rule_for_log_of(x) == "logexp.log_domain"
    return in_base(root, positive_zero(logarithm(x))) if is_mine else None


RATIO_OF_SUMS = Rule(
    "logexp.ratio_of_sums",
    REPAIR,
    "A ratio of sums of exponentials, such as tanh written out, stays finite above x = 88.7.",
    example="(exp(x) - exp(-x)) / (exp(x) + exp(-x))",
)


def repair_ratios(context: Context) -> None:
    """A ratio that only feeds later ones never becomes an ordinary tensor, since what underflows
    in it may count again there.
    """
    view = context.view
    if not any(op_of(node) in (Op.EXP, Op.SOFTMAX) for node in context.graph.nodes):
        return
    ratios = _ratios_that_are_read(view)
    with view.keeping_values():
        for node in ratios:
            is_pointwise = (form := form_of(view[node])) and form.parts == _POINTWISE_SUM
            chosen = RATIO_OF_SUMS if is_pointwise else log_domain
            if not context.allows(chosen):
                continue
            with context.edit(chosen, node) as edit:
                context.check_unobserved(chosen, node)
                view.move_to(node)
                new = view.substitute(node, _checked_ratio(view[node], node))
                view.assume_equal(new, node)
                edit.report(new)


def _ratios_that_are_read(view: View) -> list[Node]:
    """In graph order, those whose elements are needed as an ordinary tensor."""
    read: set[Node] = set()
    found = []
    for node in reversed(view.graph.nodes):
        has_effects = not node.users and not view.effects.may_be_erased(node)
        if (node not in read and not has_effects) or op_of(node) is Op.QUERY:
            continue
        # A logarithm that is still there has been left to the rules for 0 * log(0 / 0).
        is_in_a_log = any(user in read and op_of(user) in table.LOGS for user in node.users)
        if is_in_a_log or not _is_a_ratio(view, node):
            read.update(node.all_input_nodes)
            continue
        found.append(node)
        is_inside = not _large_product_in(view[node])
        read.update(_read_as_they_are(view, node) if is_inside else node.all_input_nodes)
    return found[::-1]


def _is_a_ratio(view: View, node: Node) -> bool:
    value = view[node]
    is_own = view.computes(node) or (value.op is Op.OPAQUE and value.node is node)
    if not is_own or is_ours(node) or (value.dtype and not value.dtype.is_floating_point):
        return False
    form = form_of(value)
    return bool(form and form.needs_repair) or _large_product_in(value) is not None


def _large_product_in(ratio: Value) -> Contraction | None:
    """One with exponentials, on one side of a quotient that has some on its other side too."""
    sides = [side.behind(*MOVES) for side in ratio.args] if ratio.op is Op.DIV else []
    for own, other in (sides, sides[::-1]) if sides else ():
        product = large_product_of(own)
        forms = map(form_of, product.operands) if product else ()
        if any(form and form.has(Part.EXP) for form in forms):
            return product if form_of(other) or large_product_of(other) else None
    return None


def _read_as_they_are(view: View, ratio: Node) -> list[Node]:
    """The exponents, weights and masks behind a ratio. They may come from earlier ratios."""
    seen: set[Node] = view.memos[__name__].setdefault("inside a ratio", set())

    def is_a_step(node: Node) -> bool:
        return form_of(view[node]) is not None and bool(operands_in(view[node].core))

    def inward(node: Node) -> list[Node]:
        return [n for n in node.all_input_nodes if n not in seen] if is_a_step(node) else []

    behind = list(walk([ratio], inward, None))
    seen.update(behind)
    return [node for node in behind if not is_a_step(node)]


def _checked_ratio(value: Value, node: Node) -> Value:
    def in_eager() -> Value:
        return detach(value.view[with_origin(Origin.RULE, value.view.repeat(node, {}))])

    found = unless_a_weight_decides(value, partial(_ratio, value), in_eager, unit=1e-15)
    if not found.differentiable or not _meets_a_slope_of_zero_at_infinity(node):
        return found
    # Only its last product overflows, so an infinite loss would have finite gradients of 0.
    return found * where(eq(absolute(found), math.inf), math.inf, 1.0)


def _meets_a_slope_of_zero_at_infinity(ratio: Node) -> bool:
    """In an operation that keeps the infinity, as a logarithm does and `tanh` does not."""

    def onward(node: Node) -> list[Node]:
        return list(node.users) if node is ratio or op_of(node) in _KEEP_INFINITIES else []

    later = islice(walk([ratio], onward, None), 1, BUDGET)
    return any(op_of(node) in (*table.LOGS, Op.LOG1P, Op.SQRT, Op.POW, Op.ASINH) for node in later)


def _ratio(value: Value, shakes: bool) -> Value:
    view = value.view
    product = contraction_of(value.args[0].core) if value.op is Op.DIV else None
    if product is None or product.has_few_terms or not _is_attention(product, value.args[1]):
        if _large_product_in(value):
            raise too_many_terms()
        rereading.check(value, is_last=True)
        return _with_eagers_last_digits(value, as_number(value, shakes))
    rereading.check_large_product(product)
    # Shares are at most 1, so they can be an ordinary operand of a product of any size.
    weights, source = product.operands[0], product.node.all_input_nodes[0]
    sides = (rescale(side, shakes) for side in (weights, value.args[1]))
    shares = scaled.as_number(scaled.quotient(*sides), view)
    operand = view.cast_like(view.holder(scaled.full_size(shares, weights)), source)
    return view[view.repeat(product.node, {source: operand})]


def _with_eagers_last_digits(ratio: Value, found: Value) -> Value:
    """Some steps, a sum in a sum, and a trained weight round a term otherwise on each side. But a
    share that is exactly 1 in eager must stay so, since it may be taken from 1.
    """
    if ratio.op not in (Op.MUL, Op.DIV) or ratio.dtype != ratio.view.precision:
        return found
    if not all(map(form_of, ratio.args)):
        return found
    if (
        not any(map(_rounds_apart, steps_of(ratio)))
        and rescale(ratio.args[1]).spread <= scaled.WIDE
    ):
        return found
    error = ratio.op(*map(detach, ratio.args)) - detach(found)
    rounding = 64 * torch.finfo(ratio.dtype or torch.float32).eps
    # Adding a 0 would lose the sign of a -0.
    return found - where(absolute(error) < rounding * absolute(detach(found)), -error, 0.0)


def _rounds_apart(step: Value) -> bool:
    is_scaled = step.op in (Op.MUL, Op.DIV) and not all(map(form_of, step.args))
    is_scaled = is_scaled and not any(map(is_mask, step.args))
    forms = filter(None, map(form_of, operands_in(step)))
    is_nested = step.op not in MOVES and step.op is not Op.DIV and any(x.has(SUMS) for x in forms)
    is_nested &= step.op is not Op.ADD or all(map(form_of, step.args))  # An epsilon comes last.
    return is_scaled or is_nested or step.op in _ROUND_APART or contraction_of(step) is not None


def _is_attention(product: Contraction, total: Value) -> bool:
    """Whether product / total is (exp(s) @ v) / exp(s).sum(-1, keepdim=True)."""
    weights, result, node = product.operands[0], example_of(product.node), product.node
    if len(product.operands) != 2 or len(node.all_input_nodes) != 2 or form_of(product.operands[1]):
        return False
    if total.view.read(node.all_input_nodes[0], node) is not weights or not form_of(weights):
        return False
    *rows, inner = product.labels[0]
    is_by_rows = inner >= 0 and rows == list(range(-result.ndim, -1))
    is_for_each_row = fakes.same_sizes(total.shape or (), [*(weights.shape or ())[:-1], 1])
    needs_gradient = any(operand.differentiable for operand in product.operands)
    has_same_gradient = total.view[node].differentiable or not needs_gradient
    sums = (
        x for x in total.cone(lambda each: each is not weights.core) if x.op in table.REDUCTIONS
    )
    is_own = is_a_share(weights, total) and [x.dims for x in sums] == [(-1,)]
    return is_by_rows and is_for_each_row and has_same_gradient and is_own
