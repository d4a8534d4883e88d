"""Compositions of log and exp that overflow, underflow or cancel."""

import math

from fusepass.graph.calls import parse
from fusepass.graph.composites import composite
from fusepass.graph.maths import eq, exp, expm1, log, log1p, log2, log10, logsigmoid, sigmoid, where
from fusepass.graph.normal import negated, positive_zero
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.patterns import REPAIR, A, Pattern, X, Y, rule
from fusepass.rules.shared import formulas
from fusepass.rules.shared.formulas import filled_at_infinity, in_base, with_no_slope_at_infinity
from fusepass.rules.shared.log_domain.survey import form_of

_CERTAIN = 1e4  # a logit whose sigmoid is 1 in every dtype
NO_EPSILON = "F.logsigmoid is finite everywhere and needs no epsilon"


def logs(argument: Pattern) -> tuple[Pattern, ...]:
    return log(argument), log2(argument), log10(argument)


_LOGS_OF_COMPLEMENT = (*logs(1 - sigmoid(X)), log1p(-sigmoid(X)))


def _signed(root: Value, negative: Value) -> Value:
    """Where a negative result underflows, log(1 - 0) is +0 and log1p(-0) is -0."""
    return _negative_zero(negative) if root.op is Op.LOG1P else positive_zero(negative)


@composite(Op.CAST, is_transparent=True)
def _negative_zero(value: Value) -> Value:
    return -(0 - value)


@rule("logexp.log_sigmoid", REPAIR, *logs(sigmoid(X)), hint=NO_EPSILON, example="log(sigmoid(x))")
def log_sigmoid(x: Value, root: Value) -> Value:
    """log(sigmoid(x)) is x, not -inf, below about x = -88."""
    return in_base(root, logsigmoid(x))


@rule(
    "logexp.log_one_minus_sigmoid",
    REPAIR,
    *_LOGS_OF_COMPLEMENT,
    hint=NO_EPSILON,
    example="log(1 - sigmoid(x))",
)
def log_one_minus_sigmoid(x: Value, root: Value) -> Value:
    """log(1 - sigmoid(x)) is -x, not -inf, above about x = 17."""
    return in_base(root, _signed(root, logsigmoid(negated(x))))


@rule("logexp.softplus", REPAIR, *logs(1 + exp(X)), log1p(exp(X)), example="log(1 + exp(x))")
def softplus(x: Value, root: Value) -> Value:
    """log(1 + exp(x)) is x, not inf, above x = 88.7."""
    return in_base(root, positive_zero(-logsigmoid(negated(x))))


@rule(
    "logexp.sigmoid",
    REPAIR,
    exp(X) / (1 + exp(X)),
    exp(X) / (exp(X) + exp(Y)),
    example="exp(x) / (1 + exp(x))",
)
def exponential_share(x: Value, y: Value | None = None) -> Value:
    """exp(x) / (1 + exp(x)) and exp(x) / (exp(x) + exp(y)) are sigmoids, which stay finite above x
    = 88.7.
    """
    odds = x if y is None else x - y
    formulas.check_guardable(odds)
    gated = formulas.gate_if_zero_grad_may_become_nan(odds, lambda: Op.NE(Op.ABS(odds), math.inf))
    return formulas.stable_sigmoid(gated)


@rule("logexp.logistic", REPAIR, A / (1 + exp(X)), example="y / (1 + exp(-x))")
def logistic(a: Value, x: Value) -> Value | None:
    """The gradient of a / (1 + exp(-x)) is 0, not NaN, below x = -88.7."""
    if (above := form_of(a)) and above.overflows:
        return None  # That overflow must meet this one, in the log domain.
    share = formulas.stable_sigmoid(negated(x))
    return share if a.number == 1 else a * share


@rule(
    "logexp.log1mexp",
    REPAIR,
    *logs(-expm1(X)),
    *logs(1 - exp(X)),
    log1p(-exp(X)),
    example="log(1 - exp(x))",
)
def log1mexp(x: Value, root: Value) -> Value:
    """log(1 - exp(x)) stays finite just below x = 0, and keeps its digits below x = -17."""
    return in_base(root, _signed(root, formulas.log1mexp(x)))


@rule("logexp.log_expm1", REPAIR, *logs(expm1(X)), *logs(exp(X) - 1), example="log(exp(x) - 1)")
def log_expm1(x: Value, root: Value) -> Value:
    """log(exp(x) - 1), the inverse of softplus, stays finite above x = 88.7."""
    is_large = x > 1
    large, small = where(is_large, x, 1.0), where(is_large, 1.0, x)
    near = log(formulas.stable_expm1(small))
    return in_base(root, where(is_large, large + log1p(-exp(-large)), near))


@rule(
    "logexp.certain",
    REPAIR,
    Op.BINARY_CROSS_ENTROPY_WITH_LOGITS,
    Op.LOSS,
    example="F.binary_cross_entropy_with_logits(x, weights)",
)
def certain(root: Value) -> Value | None:
    """binary_cross_entropy_with_logits, and so Bernoulli, is 0, not NaN, for an infinite logit with
    the outcome that it predicts.
    """
    if root.params["loss"] is not Op.BINARY_CROSS_ENTROPY_WITH_LOGITS:
        return None
    (z, outcome), call, view = root.args[:2], parse(root.view.cursor), root.view
    # The slope in the outcome is infinite there, unless a sigmoid flattens it.
    if not z.may_be_nonfinite or (outcome.differentiable and outcome.core.op is not Op.SIGMOID):
        return None
    if call is None or call.operands.count(call.operands[0]) > 1:
        return None
    is_true, is_false = eq(z, math.inf) & eq(outcome, 1), eq(z, -math.inf) & eq(outcome, 0)
    finite = filled_at_infinity(is_false, -_CERTAIN, filled_at_infinity(is_true, _CERTAIN, z))
    finite = with_no_slope_at_infinity(finite, is_true | is_false, z)
    return view[view.repeat(view.cursor, {call.operands[0]: view.holder(finite)})]
