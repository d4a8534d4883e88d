"""Finds the logarithms in a product, and makes 0 * log(0) vanish together with its gradients."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import torch

from fusepass.graph import table
from fusepass.graph.bounds import is_nonzero, is_positive
from fusepass.graph.composites import composite
from fusepass.graph.maths import absolute, detach, eq, where
from fusepass.graph.normal import PRODUCTS, SUMS, is_constant, product, rebuilt, terms
from fusepass.graph.origins import Origin
from fusepass.graph.refusals import LimitReached
from fusepass.graph.table import Op
from fusepass.graph.values import Value, gate
from fusepass.patterns import without_epsilon
from fusepass.rules.shared.formulas import check_guardable, filled_at_infinity

Fill = Callable[[Value, float, Value], Value]
_SEEN_THROUGH = (*table.REARRANGEMENTS, Op.NEG, Op.DETACH)


def can_vanish(factor: Value) -> bool:
    return not is_constant(factor) and not is_nonzero(factor)


def is_logarithm(value: Value) -> bool:
    """A logarithm whose argument may be 0."""
    if value.op not in (*table.LOGS, Op.LOG1P) or not value.is_singular:
        return False
    return value.op is Op.LOG1P or without_epsilon(value.args[0]) is None


def is_log_probability(value: Value, factors: list[Value]) -> bool:
    """Whether -inf in the value stands for a probability of 0, by its origin or its partner."""
    inner = value.behind(*_SEEN_THROUGH)
    if inner.op in (Op.LOG_SOFTMAX, Op.LOGSIGMOID) or (inner is not value and is_logarithm(inner)):
        return bool(inner.may_be_nonfinite) or inner.op is Op.LOG_SOFTMAX
    if inner.params.get("loss") in table.CLASSIFICATIONS:
        return inner.params["reduction"] == "none"
    # A temperature is one more factor, of the logits and of the whole product alike.
    partners = (factor.behind(Op.DETACH) for factor in factors)
    logits = [p.args[0].behind(Op.DETACH) for p in partners if p.op in (Op.EXP, Op.SOFTMAX)]
    return any(z is inner or _is_tempered(z, inner) for z in logits)


def _is_tempered(logits: Value, source: Value) -> bool:
    parts = product(logits)
    is_positive_scale = parts.sign > 0 and all((c.number or 0) >= 0 for c in parts.constants)
    return is_positive_scale and parts.sources == [source]


def log_terms(factor: Value, factors: list[Value]) -> list[Value]:
    """The terms of a factor that is a logarithm or a sum containing one; otherwise nothing."""
    parts = [term for _, term in terms(factor)]
    has_log = any(is_logarithm(term) or is_log_probability(term, factors) for term in parts)
    return parts if has_log else []


def check_within_reach(factors: list[Value]) -> None:
    """Refuses a product with a logarithm in the part that the normal form has left unopened."""
    for factor in (f for f in factors if f.hazards.may_be_made_infinite and len(factors) > 1):
        unopened = [(factor, PRODUCTS)] + [(term, SUMS) for _, term in terms(factor)]
        for part, ops in unopened:
            if part.op in ops and _holds_a_logarithm(part, ops):
                raise LimitReached(
                    "the product or the sum around a logarithm is too long to search, so "
                    "0 * log(0) stays NaN",
                    "multiply the logarithm by its weight first",
                )


def _holds_a_logarithm(value: Value, ops: tuple[Op, ...]) -> bool:
    return any(map(is_logarithm, value.cone(lambda each: each.op in ops)))


def _has_a_pole(term: Value) -> bool:
    if term.op not in table.LOGS:
        return not is_constant(term) and (term.dtype is None or term.dtype.is_floating_point)
    y = term.args[0].core
    return not is_positive(y) or (y.op is Op.DIV and can_vanish(y.args[1].core))


def _at_pole(term: Value, is_negated: bool = False) -> Value:
    """Where a term is the logarithm of 0, or of a ratio with 0 below."""
    if term.op is Op.LOG1P:
        return eq(term.args[0], -1)
    if term.op in table.LOGS:
        y = term.args[0].core
        if y.op is Op.DIV and can_vanish(y.args[1].core):
            return eq(y, 0) | (eq(y.args[1], 0) & (y.args[0] >= 0))
        return eq(y, 0)
    if term.op is Op.LOGSIGMOID:
        return eq(term.args[0], -math.inf)
    return eq(term, math.inf if is_negated else -math.inf)


def _is_negated(term: Value) -> bool:
    """Whether the term is minus a log-probability, so that its pole is +inf."""
    flips = False
    while term.op in _SEEN_THROUGH:
        flips, term = flips != (term.op is Op.NEG), term.args[0].core
    return flips != (term.params.get("loss") in table.CLASSIFICATIONS)


def neutral(term: Value, dead: Value, fill: Fill = filled_at_infinity) -> Value:
    """The term, but 0 where `dead` holds, with no gradient there."""
    if term.op is Op.LOG1P:
        return term.apply(term.op, filled_at_infinity(dead, 0.0, term.args[0]))
    if term.op not in table.LOGS:
        return fill(dead, 0.0, term)
    y = term.args[0].core
    if y.op is Op.DIV and not is_constant(y.args[1]) and y.args[0].op is not Op.CONST:
        above, below = (fill(dead, 1.0, side) for side in y.args)
        return term.apply(term.op, above / below)
    return term.apply(term.op, fill(dead, 1.0, y))


def _filled_with_its_slope(dead: Value, number: float, x: Value) -> Value:
    """A term that is finite beside another's pole keeps its slope. A weight of 0 multiplies that,
    and the weight's own derivative brings it back at second order.
    """
    if not x.differentiable:
        return filled_at_infinity(dead, number, x)
    is_ordinary = dead & (absolute(x) < math.inf)
    if number:  # The second derivative of its logarithm squares it.
        is_ordinary = is_ordinary & (absolute(x) > (1e-2 if x.dtype == torch.float16 else 1e-18))
    kept = filled_at_infinity(dead & ~is_ordinary, number, x)
    own = where(is_ordinary, detach(kept), number)
    return kept / own if number else kept - own


def _is_defined(term: Value) -> Value:
    if term.op in table.LOGS and term.args[0].core.op is not Op.DIV:
        return term.args[0] >= 0
    return eq(term, term) | _at_pole(term) if term.op in table.LOGS else eq(term, term)


def _where_it_vanishes(factor: Value, weights: Sequence[Value]) -> Value:
    """Where a logarithmic factor is infinite and one of its weights is 0."""
    zero = reduce(operator.or_, (eq(weight, 0) for weight in weights))
    if len(weights) > 1:  # the 0 of one weight must not keep the NaN of another from the gradients
        zero = reduce(operator.and_, (eq(w, w) for w in weights if w.may_be_nonfinite), zero)
    poles = _terms_with_poles(factor)
    dead = zero & reduce(operator.or_, (_at_pole(term, _is_negated(term)) for term in poles))
    if len(poles) > 1:  # nor may the pole of one term hide a real NaN in another
        dead = reduce(operator.and_, map(_is_defined, poles), dead)
    return dead


def _terms_with_poles(factor: Value) -> list[Value]:
    return list(dict.fromkeys(term for _, term in terms(factor) if _has_a_pole(term)))


@composite(Op.VANISHING_LOG)
def vanishing_log(factor: Value, *, weights: Sequence[Value]) -> Value:
    """A logarithmic factor of a product, which is 0 where it was infinite and a weight is 0."""
    dead = _where_it_vanishes(factor, weights)
    fill = _filled_with_its_slope if factor.view.any_order else filled_at_infinity
    neutrals = {term: neutral(term, dead, fill) for term in _terms_with_poles(factor)}
    return rebuilt(factor, neutrals, as_sum=True)


@composite(Op.WEIGHT_OF_VANISHING_LOG)
def _weight_of_vanishing_log(weight: Value, *, logs: Sequence[Value]) -> Value:
    """The weight itself, which sends no gradient back where one of those logarithms vanishes."""
    masks = (_where_it_vanishes(x.core.args[0], x.core.params["weights"]) for x in logs)
    return gate(~reduce(operator.or_, masks), weight, Origin.REMOVES_INFINITY)


def check_can_vanish(factor: Value) -> None:
    """A composite cannot be refused once it is written, so this refuses for its body."""
    check_guardable(factor)
    for _, term in terms(factor):
        argument = term.args[0].core if term.op in (*table.LOGS, Op.LOG1P, Op.LOGSIGMOID) else term
        for part in (term, argument, *(argument.args if argument.op is Op.DIV else ())):
            factor.view.check_readable(part)


def with_vanishing_logs(logs: list[Value], others: list[Value]) -> dict[Value, Value]:
    """What to put for each factor of a product, so that 0 * log(0) is 0 and sends nothing back."""
    weights = [factor for factor in others if can_vanish(factor)] or others
    substitutes = {}
    for factor in logs:
        if _terms_with_poles(logarithm := without_earlier_repair(factor)):
            check_can_vanish(logarithm)
            substitutes[factor] = vanishing_log(logarithm, weights=weights)
    repaired = list(substitutes.values())
    for factor in others if repaired else ():
        check_guardable(factor)
        if factor.hazards.zero_grad_may_become_nan:
            substitutes[factor] = _weight_of_vanishing_log(factor, logs=repaired)
    return substitutes


def without_earlier_repair(factor: Value) -> Value:
    """A product that is extended after its repair is repaired again, with more weights."""
    return factor.behind(Op.VANISHING_LOG)


def vanishing_product(weight: Value, logarithm: Value) -> tuple[Value, Value]:
    """Both factors of weight * logarithm, such that 0 * -inf is 0 and sends no gradient back."""
    substitutes = with_vanishing_logs([logarithm], [weight])
    return substitutes.get(weight, weight), substitutes.get(logarithm, logarithm)
