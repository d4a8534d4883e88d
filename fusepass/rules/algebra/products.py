"""Finds the logarithms in a product, and makes 0 * log(0) vanish together with its gradients."""

import math
import operator
from functools import reduce

from fusepass.graph import table
from fusepass.graph.bounds import is_nonzero, is_positive, is_singular
from fusepass.graph.editor import LimitReached
from fusepass.graph.maths import eq
from fusepass.graph.normal import PRODUCTS, SUMS, is_constant, product, rebuilt, terms
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.patterns import without_epsilon
from fusepass.rules.algebra.formulas import absorbing, sheltered

_SEEN_THROUGH = (*table.REARRANGEMENTS, Op.NEG, Op.DETACH)


def can_vanish(factor: Value) -> bool:
    return not is_constant(factor) and not is_nonzero(factor)


def is_logarithm(value: Value) -> bool:
    """A logarithm whose argument may be 0."""
    if value.op not in (*table.LOGS, Op.LOG1P) or not is_singular(value):
        return False
    return value.op is Op.LOG1P or without_epsilon(value.args[0]) is None


def is_log_probability(value: Value, factors: list[Value]) -> bool:
    """Whether -inf in the value stands for a probability of 0, by its origin or its partner."""
    inner = value.behind(*_SEEN_THROUGH)
    if inner.op in (Op.LOG_SOFTMAX, Op.LOGSIGMOID) or (inner is not value and is_logarithm(inner)):
        return bool(inner.bounds.doubt) or inner.op is Op.LOG_SOFTMAX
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
    for factor in (f for f in factors if f.bounds.is_blown_up and factors[1:]):
        unopened = [(factor, PRODUCTS)] + [(term, SUMS) for _, term in terms(factor)]
        for part, ops in unopened:
            behind = part.cone(lambda each, ops=ops: each.op in ops)  # type: ignore[misc]
            if part.op in ops and any(map(is_logarithm, behind)):
                raise LimitReached(
                    "the product or the sum around a logarithm is too long to search, so "
                    "0 * log(0) stays NaN",
                    "multiply the logarithm by its weight first",
                )


def any_zero(factors: list[Value]) -> Value:
    return reduce(operator.or_, (eq(factor, 0) for factor in factors))


def _at_pole(term: Value, signed: bool) -> Value | None:
    """Where a term is the logarithm of 0, or of a ratio with 0 below."""
    if term.op is Op.LOG1P:
        return eq(term.args[0], -1)
    if term.op in table.LOGS:
        y = term.args[0].core
        if y.op is Op.DIV and can_vanish(y.args[1].core):
            return eq(y, 0) | (eq(y.args[1], 0) & (y.args[0] >= 0))
        return None if is_positive(y) else eq(y, 0)
    if term.op in (Op.CONST, Op.SCALAR) or (term.dtype and not term.dtype.is_floating_point):
        return None
    if term.op is Op.LOGSIGMOID:
        return eq(term.args[0], -math.inf)
    return eq(term, -math.inf if signed else math.inf)


def _is_negated(term: Value) -> bool:
    """Whether the term is minus a log-probability, so that its pole is +inf."""
    flips = False
    while term.op in _SEEN_THROUGH:
        flips, term = flips != (term.op is Op.NEG), term.args[0].core
    return flips != (term.params.get("loss") in table.CLASSIFICATIONS)


def neutral(term: Value, dead: Value) -> Value:
    """The term, but 0 where `dead` holds, with no gradient there."""
    if term.op is Op.LOG1P:
        return term.apply(term.op, absorbing(dead, 0.0, term.args[0]))
    if term.op not in table.LOGS:
        return absorbing(dead, 0.0, term)
    y = term.args[0].core
    if y.op is Op.DIV and not is_constant(y.args[1]) and y.args[0].op is not Op.CONST:
        above, below = (absorbing(dead, 1.0, side) for side in y.args)
        return term.apply(term.op, above / below)
    return term.apply(term.op, absorbing(dead, 1.0, y))


def _is_defined(term: Value) -> Value:
    if term.op in table.LOGS and term.args[0].core.op is not Op.DIV:
        return term.args[0] >= 0
    return eq(term, term) | _at_pole(term, True) if term.op in table.LOGS else eq(term, term)


def vanishing(factor: Value, zero: Value) -> tuple[Value, Value]:
    """A logarithmic factor that is 0 where it was infinite and another factor is `zero`, and the
    mask of those places.
    """
    signed = terms(factor)
    poles = {t: pole for _, t in signed if (pole := _at_pole(t, not _is_negated(t))) is not None}
    if not poles:
        return factor, zero & ~zero
    dead = zero & reduce(operator.or_, poles.values())
    if len(poles) > 1:  # the pole of one term must not hide a real NaN in another
        dead = reduce(operator.and_, map(_is_defined, poles), dead)
    return rebuilt(factor, {term: neutral(term, dead) for term in poles}, as_sum=True), dead


def vanishing_product(weight: Value, logarithm: Value) -> tuple[Value, Value]:
    """Both factors of weight * logarithm, such that 0 * -inf is 0 and sends no gradient back."""
    finite, dead = vanishing(logarithm, eq(weight, 0))
    return sheltered(weight, lambda: dead), finite
