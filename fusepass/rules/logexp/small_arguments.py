"""log(1 + x) and exp(x) - 1, which lose the digits of a small x."""

from fusepass.graph.maths import exp, log1p
from fusepass.graph.names import op_of
from fusepass.graph.normal import positive_zero
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.patterns import ACCURACY, X, Y, rule
from fusepass.rules.logexp.elementary import logs
from fusepass.rules.shared import formulas
from fusepass.rules.shared.formulas import in_base


def _check_uncompensated(rounded: Value, partner: Op) -> None:
    """Kahan's log1p and expm1 divide one use of a rounded value by another to cancel its error."""
    for node in rounded.holders:
        if any(op_of(user) is partner for user in node.users):
            raise Refusal("the rounded intermediate is used again, perhaps to cancel its own error")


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
    addend = x if y is None else -y
    assert addend is not None  # each pattern binds one of the two
    return in_base(root, positive_zero(log1p(addend)))


@rule(
    "logexp.expm1", ACCURACY, exp(X).called("a") - 1, 1 - exp(X).called("a"), example="exp(x) - 1"
)
def exp_minus_one(a: Value, x: Value, root: Value) -> Value:
    """exp(x) - 1 is expm1(x), which keeps the digits of a small x."""
    _check_uncompensated(a, Op.LOG)
    result = formulas.stable_expm1(x)
    return positive_zero(result if root.args[0].core is a else -result)
