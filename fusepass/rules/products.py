"""Finds the logarithms in a product, and makes 0 * log(0) vanish together with its gradients."""

import math
import operator
from functools import reduce

from fusepass.graph import kinds
from fusepass.graph.bounds import is_nonzero, is_positive, is_singular
from fusepass.graph.maths import eq
from fusepass.graph.values import Value
from fusepass.patterns import without_epsilon
from fusepass.rules.formulas import absorbing, sheltered

_SEEN_THROUGH = (*kinds.REARRANGEMENTS, "neg", "detach")


def can_vanish(factor: Value) -> bool:
    return factor.op not in ("const", "scalar") and not is_nonzero(factor)


def is_logarithm(value: Value) -> bool:
    """A logarithm whose argument may be 0."""
    if value.op not in (*kinds.LOGS, "log1p") or not is_singular(value):
        return False
    return value.op == "log1p" or without_epsilon(value.args[0]) is None


def is_log_probability(value: Value, factors: list[Value]) -> bool:
    """Whether -inf in the value stands for a probability of 0, by its origin or its partner."""
    inner = value.behind(*_SEEN_THROUGH)
    if inner.op in ("log_softmax", "logsigmoid") or (inner is not value and is_logarithm(inner)):
        return bool(inner.bounds.doubt) or inner.op == "log_softmax"
    if inner.params.get("name") in ("cross_entropy", "nll_loss"):
        return inner.params["reduction"] == "none"
    partners = (factor.behind("detach") for factor in factors)
    return any(
        partner.op in ("exp", "softmax") and partner.args[0].behind("detach") is inner
        for partner in partners
    )


def log_terms(factor: Value, factors: list[Value]) -> list[Value]:
    """The terms of a factor that is a logarithm or a sum containing one; otherwise nothing."""
    terms = [term for _, term in factor.terms()]
    has_log = any(is_logarithm(term) or is_log_probability(term, factors) for term in terms)
    return terms if has_log else []


def any_zero(factors: list[Value]) -> Value:
    return reduce(operator.or_, (eq(factor, 0) for factor in factors))


def _at_pole(term: Value, signed: bool) -> Value | None:
    """Where a term is the logarithm of 0, or of a ratio with 0 below."""
    if term.op == "log1p":
        return eq(term.args[0], -1)
    if term.op in kinds.LOGS:
        y = term.args[0].core
        if y.op == "div" and can_vanish(y.args[1].core):
            return eq(y, 0) | (eq(y.args[1], 0) & (y.args[0] >= 0))
        return None if is_positive(y) else eq(y, 0)
    if term.op in ("const", "scalar") or (term.dtype and not term.dtype.is_floating_point):
        return None
    if term.op == "logsigmoid":
        return eq(term.args[0], -math.inf)
    return eq(term, -math.inf if signed else math.inf)


def _is_negated(term: Value) -> bool:
    """Whether the term is minus a log-probability, so that its pole is +inf."""
    flips = False
    while term.op in _SEEN_THROUGH:
        flips, term = flips != (term.op == "neg"), term.args[0].core
    return flips != (term.params.get("name") in ("cross_entropy", "nll_loss"))


def neutral(term: Value, dead: Value) -> Value:
    """The term, but 0 where `dead` holds, with no gradient there."""
    if term.op == "log1p":
        return term.apply(term.op, absorbing(dead, 0.0, term.args[0]))
    if term.op not in kinds.LOGS:
        return absorbing(dead, 0.0, term)
    y = term.args[0].core
    if y.op == "div" and y.args[1].op not in ("const", "scalar") and y.args[0].op != "const":
        return term.apply(
            term.op, absorbing(dead, 1.0, y.args[0]) / absorbing(dead, 1.0, y.args[1])
        )
    return term.apply(term.op, absorbing(dead, 1.0, y))


def _is_defined(term: Value) -> Value:
    if term.op in kinds.LOGS and term.args[0].core.op != "div":
        return term.args[0] >= 0
    return eq(term, term) | _at_pole(term, True) if term.op in kinds.LOGS else eq(term, term)


def vanishing(factor: Value, zero: Value) -> tuple[Value, Value]:
    """A logarithmic factor that is 0 where it was infinite and another factor is `zero`, and the
    mask of those places.
    """
    signed = list(factor.terms())
    poles = {t: pole for _, t in signed if (pole := _at_pole(t, not _is_negated(t))) is not None}
    if not poles:
        return factor, zero & ~zero
    dead = zero & reduce(operator.or_, poles.values())
    if len(poles) > 1:  # the pole of one term must not hide a real NaN in another
        dead = reduce(operator.and_, map(_is_defined, poles), dead)
    return _resummed(factor, {term: neutral(term, dead) for term in poles}), dead


def vanishing_product(weight: Value, logarithm: Value) -> tuple[Value, Value]:
    """Both factors of weight * logarithm, such that 0 * -inf is 0 and sends no gradient back."""
    finite, dead = vanishing(logarithm, eq(weight, 0))
    return sheltered(weight, lambda: dead), finite


def _resummed(value: Value, neutralised: dict[Value, Value]) -> Value:
    value = value.core
    if value in neutralised:
        return neutralised[value]
    if value.op not in ("add", "sub", "neg"):
        return value
    return value.apply(value.op, *(_resummed(arg, neutralised) for arg in value.args))
