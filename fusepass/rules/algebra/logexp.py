"""Compositions of log and exp that overflow, underflow or cancel."""

import math

from fusepass.graph.editor import Refusal
from fusepass.graph.maths import eq, exp, expm1, log, log1p, log2, log10, logsigmoid, sigmoid, where
from fusepass.graph.names import op_of
from fusepass.graph.normal import negated, positive_zero
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.patterns import ACCURACY, REPAIR, A, B, Pattern, X, Y, rule
from fusepass.rules.algebra import formulas
from fusepass.rules.algebra.exponentials import WEIGHT, Scaled, ingredients, relative, rescale
from fusepass.rules.algebra.formulas import in_base

NO_EPSILON = "F.logsigmoid is finite everywhere and needs no epsilon"


def logs(argument: Pattern) -> tuple[Pattern, ...]:
    return log(argument), log2(argument), log10(argument)


_LOGS_OF_COMPLEMENT = (*logs(1 - sigmoid(X)), log1p(-sigmoid(X)))


def _signed(root: Value, negative: Value) -> Value:
    """Where a negative result underflows, log(1 - 0) is +0 and log1p(-0) is -0."""
    if root.op is not Op.LOG1P:
        return positive_zero(negative)
    return (-(0 - negative)).disguised_as(negative)


def _check_uncompensated(rounded: Value, partner: Op) -> None:
    """Kahan's log1p and expm1 divide one use of a rounded value by another to cancel its error."""
    for node, _ in rounded.holders:
        if any(op_of(user) is partner for user in node.users):
            raise Refusal("the rounded intermediate is used again, perhaps to cancel its own error")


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


@rule("logexp.softplus_of_sum", REPAIR, *logs(1 + X), log1p(X), example="log(1 + exp(x).sum(0))")
def softplus_of_sum(x: Value, root: Value) -> Value | None:
    """log(1 + a sum of exponentials) stays finite once an exponent passes 88.7."""
    kinds = ingredients(x) or set()
    if not kinds or kinds & {Op.SOFTMAX, Op.SIGMOID, WEIGHT} or x.bounds.low < 0:
        return None
    scaled = rescale(x)
    shift, rest = scaled.shift, scaled.rest
    # Taking the shift out cancels digits against a small rest, so it is done only if it must be.
    is_large = shift > 87
    if rest is not None:
        is_large = (is_large | (shift + log(Op.DETACH(rest)) > 80)) & (rest > 0)
    level = where(is_large, shift if rest is None else shift + log(where(is_large, rest, 1.0)), 1.0)
    small = relative(Scaled(where(is_large, 0.0, shift), rest), 0)
    return in_base(root, where(is_large, level, 0.0) + log1p(where(is_large, exp(-level), small)))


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
    return formulas.stable_sigmoid(formulas.sheltered(odds, lambda: eq(Op.ABS(odds), math.inf)))


@rule("logexp.ratio_of_sums", REPAIR, A / B, example="(exp(x) - exp(-x)) / (exp(x) + exp(-x))")
def ratio_of_sums(a: Value, b: Value) -> Value | None:
    """A ratio of sums of exponentials, such as tanh written out, stays finite above x = 88.7."""
    is_a_sum = ingredients(b) == {Op.EXP, Op.ADD} and b.op is Op.ADD and b.bounds.low >= 0
    if not is_a_sum or (
        a.op is not Op.EXPM1 and ingredients(a) not in ({Op.EXP}, {Op.EXP, Op.ADD})
    ):
        return None
    above, below = Scaled(a.args[0]) if a.op is Op.EXPM1 else rescale(a), rescale(b)
    is_far, far = b > 1e18, relative(above, below.shift) / below.rest
    return where(is_far, formulas.only_where(is_far, far), formulas.only_where(~is_far, a / b))


@rule("logexp.logistic", REPAIR, A / (1 + exp(X)), example="y / (1 + exp(-x))")
def logistic(a: Value, x: Value) -> Value:
    """The gradient of a / (1 + exp(-x)) is 0, not NaN, below x = -88.7."""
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


@rule("logexp.log_of_exponentials", REPAIR, *logs(X), example="log(2 * exp(x) - exp(y))")
def log_of_exponentials(x: Value, root: Value) -> Value | None:
    """The logarithm of a weighted sum, difference or product of exponentials stays finite above
    88.7 and below -104.
    """
    kinds = ingredients(x)
    if kinds not in ({Op.EXP}, {Op.SIGMOID}, {Op.EXP, Op.ADD}, {Op.EXP, Op.ADD, WEIGHT}):
        return None
    scaled = rescale(x)
    result, shift = scaled.logarithm(), scaled.shift
    if kinds == {Op.EXP} and result.differentiable:  # log(exp(NaN)) has a slope of NaN, not of 1
        result = result * where(Op.NE(shift, shift), Op.DETACH(shift), 1.0)
    return in_base(root, positive_zero(result))


@rule(
    "logexp.log1p",
    ACCURACY,
    *logs((1 + X).called("a")),
    *logs((1 - Y).called("a")),
    example="log(1 + x)",
)
def log_one_plus(a: Value, root: Value, x: Value | None = None, y: Value | None = None) -> Value:
    """log(1 + x) is log1p(x), which keeps the digits of a small x."""
    _check_uncompensated(a, Op.SUB)
    return in_base(root, positive_zero(log1p(x if y is None else -y)))


@rule(
    "logexp.expm1", ACCURACY, exp(X).called("a") - 1, 1 - exp(X).called("a"), example="exp(x) - 1"
)
def exp_minus_one(a: Value, x: Value, root: Value) -> Value:
    """exp(x) - 1 is expm1(x), which keeps the digits of a small x."""
    _check_uncompensated(a, Op.LOG)
    result = formulas.stable_expm1(x)
    return positive_zero(result if root.args[0].core is a else -result)
