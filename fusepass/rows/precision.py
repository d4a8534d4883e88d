"""What float32 can hold of the user's values, and where a row program rounds as eager does."""

import torch
from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.calls import parsed_op
from fusepass.graph.dims import operands_of
from fusepass.graph.names import name_of, op_of
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import HALVES, Op
from fusepass.graph.values import Value
from fusepass.graph.walking import walk
from fusepass.rows import calculus, pointwise
from fusepass.rows import expressions as ex
from fusepass.rows.calculus import Traced
from fusepass.rows.expressions import Fn

FLOATS = (torch.float32, *HALVES)
UNCHANGED = (Op.CAST, Op.DETACH, Op.EXPAND)
# In a half, these round an operand that has another dtype before they use it.
_SELECTS = (Op.WHERE, *pointwise.CHOICES)
_SMALLEST_EPSILON = 1e-33
_PASS_ON_A_ZERO = {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.WHERE, Op.GATE, Op.RESHAPE, Op.SLICE}
_PASS_ON_A_ZERO |= {Op.PERMUTE, Op.VANISHING_LOG, Op.WEIGHT_OF_VANISHING_LOG, *UNCHANGED}
_IGNORE_THE_SIGN_OF_ZERO = {Op.SUM, Op.MEAN, Op.LOSS, Op.KL_DIV, Op.EXP, Op.LOG, Op.ABS, Op.ISNAN}
_IGNORE_THE_SIGN_OF_ZERO |= {Op.SOFTMAX, Op.LOG_SOFTMAX, Op.LOGSUMEXP, Op.CONST, *table.COMPARISONS}


def can_hold(value: Value) -> bool:
    """Whether float32 holds a pointwise result, and the integers that it may compare."""
    if value.op is Op.CAST:
        return value.dtype in FLOATS
    is_exact = value.dtype in (*FLOATS, torch.bool) or value.op in UNCHANGED
    return is_exact and not (value.op in table.PREDICATES and _compares_integers(value))


def is_one_hot(value: Value) -> bool:
    return value.producer is not None and name_of(value.producer) == "one_hot"


def _compares_integers(value: Value) -> bool:
    others = (a for a in value.args if not is_one_hot(a))
    return any(arg.dtype not in (*FLOATS, torch.bool, None) for arg in others)


def compared_in(value: Value) -> torch.dtype | None:
    """The dtype in which a comparison or a test for NaN reads its operands."""
    if value.op not in table.PREDICATES and not value.op.traits.tests_nan:
        return None
    return pointwise.common_dtype(a.example for a in value.args if a.dtype in FLOATS)


def as_read_by(user: Value, operand: Value, x: Traced) -> Traced:
    """Halves are computed in float32, but are compared as the halves that they stand for. A number
    or a wider scalar is rounded wherever eager rounds it.
    """
    is_on_cpu = user.example is not None and user.example.device.type == "cpu"
    if dtype := compared_in(user):
        is_exact = operand.dtype == dtype and x.expr.fn in (Fn.LOAD, Fn.ROW)
        rounding = x.expr if is_exact else ex.rounded(x.expr, dtype)
    elif user.op in _SELECTS or (user.op in (Op.ADD, Op.SUB) and is_on_cpu):
        is_exact = operand.dtype in (user.dtype, torch.bool)
        rounding = x.expr if is_exact else ex.rounded_unless_tiny(x.expr, user.dtype)
    else:
        return x
    if user.op.traits.tests_nan:  # it must see an overflow, and passes any other number on as it is
        rounding = ex.where(ex.is_finite(rounding), x.expr, rounding)
    return calculus.rounded(x, rounding)


def as_cast_by(cast: Value, x: Traced) -> Traced:
    """One that the user wrote rounds. One that restores the dtype after a rule need not."""
    is_exact = cast.params.get("is_transparent") or cast.args[0].dtype in (cast.dtype, torch.bool)
    x = x.as_number()
    return x if is_exact else calculus.rounded(x, ex.rounded(x.expr, cast.dtype))


def check_its_epsilon(value: Value) -> None:
    """A gradient's per-row factors come last, too late to keep a weight / epsilon in range."""
    is_a_guard = value.differentiable and value.op in (Op.ADD, *_SELECTS)
    if is_a_guard and any(0 < (arg.number or 0) < _SMALLEST_EPSILON for arg in value.args):
        raise Refusal(
            f"a quotient by an epsilon under {_SMALLEST_EPSILON:g} could overflow in its gradient",
            "use log_softmax, which needs no epsilon",
        )


def may_show_the_sign_of_zero(value: Value) -> bool:
    """False if the value only goes, through arithmetic, into sums and their like."""

    def passing_users(node: Node) -> list[Node]:
        return [user for user in node.users if parsed_op(user) in _PASS_ON_A_ZERO]

    def shows_it(user: Node, node: Node) -> bool:
        if parsed_op(user) is Op.DIV:
            return operands_of(user)[1] is node
        is_known = parsed_op(user) in _PASS_ON_A_ZERO | _IGNORE_THE_SIGN_OF_ZERO
        return not is_known and op_of(user) is not Op.QUERY

    reached = walk(value.holders, passing_users, "the arithmetic on a masked value")
    return any(shows_it(user, node) for node in reached for user in node.users)
