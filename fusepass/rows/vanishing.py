"""Products in which 0 * log(0) is 0, spelled so that their sums can run beside the maxima.

The rules test each logarithm for its pole, which would make the sum wait for the normalisers. Here
the logarithm is dropped wherever its weight is 0, unless it is really NaN.
"""

import math
from collections.abc import Iterable

import torch

from fusepass.rows import calculus
from fusepass.rows import expressions as ex
from fusepass.rows.calculus import Softmax, Traced
from fusepass.rows.expressions import FALSE, ONE, TRUE, Expr, Fn, call, equal
from fusepass.rows.sums import is_exponential, is_present, row_sum, split_scale
from fusepass.rules.softmax import SMALLEST_MIXED

_SUBNORMAL = torch.finfo(torch.float32).tiny


def without_poles(logarithm: Traced, weights: list[Traced]) -> Traced | None:
    """The logarithm, but 0 wherever a weight is 0. None if that would change a weight's gradient,
    which it does not for a probability of a softmax, whose own slope is 0 there.
    """
    exponentials, live = [], TRUE
    for weight in weights:
        if is_exponential(e := split_scale(weight.expr)[1]):
            exponentials.append(e)
        elif weight.is_wide and not weight.is_differentiable:
            live &= ex.as_boolean(weight.expr)
        else:
            return None
    if len(weights) == 1 and (ratio := _log_of_share(logarithm.expr, weights[0].expr)):
        logarithm = calculus.pointwise(ratio, (logarithm, ONE))
    for e in exponentials:
        live &= is_present(e)
        if _takes_a_logarithm(logarithm.expr):  # a mixture underflows just before its parts do
            live &= ~(e < _SUBNORMAL) | ex.is_finite(logarithm.expr)
    nans = [_where_undefined(term, exponentials) for term in _terms(logarithm.expr)]
    live |= ex.some(nan for nan in nans if nan.is_wide)
    nan_rows = ex.where(ex.some(nan for nan in nans if not nan.is_wide), math.nan, 1)
    # This is no select: a weight of 0 discards nothing, so a NaN row still has a NaN gradient.
    finite = ex.where(live, logarithm.expr, 0) * nan_rows
    # The 0 of one weight must not hide a NaN in another. A probability spreads its own NaN.
    trusted = [
        x.expr for x in weights if len(weights) == 1 or is_exponential(split_scale(x.expr)[1])
    ]
    return calculus.vanishing(finite, logarithm, trusted, live)


def _takes_a_logarithm(x: Expr) -> bool:
    return any(part.fn is Fn.LOG and part.is_wide and part.stage for part in ex.ordered([x]))


def _terms(x: Expr) -> list[Expr]:
    if x.is_wide and x.fn in (Fn.ADD, Fn.SUB):
        return [term for arg in x.args for term in _terms(arg)]
    scale, rest = split_scale(x)
    return _terms(rest) if scale.number and rest.is_wide and rest is not x else [x]


def _where_undefined(term: Expr, exponentials: list[Expr]) -> Expr:
    """Where a term of the logarithm is a NaN that no other factor of the product shows."""
    if term.fn is Fn.SHIFTED:
        normaliser = row_sum(call(Fn.EXP, term))
        return ~((normaliser > 0) & ex.is_finite(normaliser))
    if any(_spreads_nan(term, e.args[0].args[0]) for e in exponentials):
        return FALSE
    if term.fn is Fn.LOG and term.args[0].fn is Fn.DIV:  # 0 / 0 is a pole here
        return ex.is_nan(term) & ~ex.every(call(Fn.LE, 0, side) for side in term.args[0].args)
    return ex.is_nan(term)


def _spreads_nan(source: Expr, result: Expr) -> bool:
    arithmetic = (Fn.ADD, Fn.SUB, Fn.MUL, Fn.DIV, Fn.NEG)
    return source in ex.ordered([result], lambda x: x.fn not in arithmetic)


def _log_of_share(difference: Expr, p: Expr) -> Expr | None:
    """log(p) - log(a mixture that holds p) as one logarithm."""

    def parts_of(mixture: Expr) -> list[Expr]:
        if mixture.fn is Fn.ADD:
            return [part for arg in mixture.args for part in parts_of(arg)]
        others = [arg for arg in mixture.args if not 1e-6 < (arg.number or 0) < 1e6]
        return parts_of(others[0]) if mixture.fn is Fn.MUL and len(others) == 1 else [mixture]

    if difference.fn is not Fn.SUB or difference.args[1].fn is not Fn.LOG:
        return None
    own, mixture = difference.args[0], difference.args[1].args[0]
    is_normal = p > SMALLEST_MIXED
    is_log_p = own.args[:2] == (is_normal, call(Fn.LOG, ex.where(is_normal, p, 1)))
    parts = parts_of(mixture)
    is_mixture = p in parts and all(is_exponential(split_scale(part)[1]) for part in parts)
    return call(Fn.LOG, p / mixture) if is_log_p and is_mixture else None


def kl_div_of_probabilities(
    lq: Traced, target: Traced, softmaxes: Iterable[Softmax], vanishes: bool
) -> Traced | None:
    """The elements of kl_div. None leaves them as the rule wrote them."""
    if not vanishes:
        # As xlogy: 0 where the target is, and with no repair a slope of NaN there.
        zero, logarithm = equal(target.expr, 0), call(Fn.LOG, target.expr)
        entropy = ex.where(zero, 0, target.expr * logarithm)
        slope = ex.where(zero, math.nan, logarithm + 1)
        return calculus.pointwise(entropy, (target, slope)) - target * lq
    own = calculus.log(target)
    # Against the logarithm of a mixture, only log(p) itself cancels the rounding of p.
    for softmax in () if _takes_a_logarithm(lq.expr) else softmaxes:
        if softmax.probabilities is target:
            own = softmax.logs
        elif softmax.probabilities.expr is target.expr and not target.is_differentiable:
            own = softmax.logs.detached()
    ratio = without_poles(own - lq, [target])
    return ratio and target * ratio
