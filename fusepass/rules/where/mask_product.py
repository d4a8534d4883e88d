"""A factor of 0 that discards what it multiplies, even a NaN or an infinity."""

import math

import torch

from fusepass.graph import table
from fusepass.graph.bounds import is_mask, is_nonzero
from fusepass.graph.hazards import Finiteness
from fusepass.graph.maths import absolute, eq, ne
from fusepass.graph.names import is_state, name_of, op_of
from fusepass.graph.normal import is_constant
from fusepass.graph.origins import Origin, is_ours, origin_of
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.patterns import REPAIR, X, Y, rule
from fusepass.rules.shared.formulas import filled_at_infinity, only_where
from fusepass.rules.shared.log_domain.rereading import may_be_spoiled_by_an_overflow

_PLAIN = {Op.NEG, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.CLAMP, Op.SUM, Op.CAST, Op.DETACH}
_PLAIN |= {*table.SELECTS, *table.REARRANGEMENTS}
_TABLES = ("arange", "eye", "one_hot", "tril", "triu")


def _is_data(value: Value) -> bool:
    """Whether a 0 in it was given, and is not what is left of something that underflowed."""

    def is_arithmetic(each: Value) -> bool:
        may_underflow = each.op is Op.CAST and each.dtype == torch.float16
        may_underflow &= any(x.dtype in (torch.float32, torch.float64) for x in each.args)
        return each.op in _PLAIN and not is_mask(each) and not may_underflow

    def is_given(each: Value) -> bool:
        if each.op is not Op.OPAQUE:
            return is_constant(each) or is_mask(each)
        node = each.producer
        return node is not None and (not node.op.startswith("call") or name_of(node) in _TABLES)

    return all(is_arithmetic(each) or is_given(each) for each in value.cone(is_arithmetic))


@rule("where.mask_product", REPAIR, X * Y, is_late=True, example="exp(x) * mask")
def mask_product(x: Value, y: Value) -> Value | None:
    """A bool or integer factor of 0 removes a NaN or inf, and a float factor of 0 that needs no
    gradient removes an inf. Neither sends a gradient back.
    """
    can_discard = not (y.differentiable or is_constant(y) or is_nonzero(y))
    if not can_discard or not x.may_be_nonfinite or is_constant(x):
        return None
    given = y.behind(Op.CAST).node
    if given is None or origin_of(given) is Origin.RULE:
        return None  # a factor that a rule wrote
    if (source := x.behind(Op.CAST, *table.REARRANGEMENTS).node) and is_state(source):
        return None
    if is_mask(y):
        if x.hazards.may_be_made_infinite and may_be_spoiled_by_an_overflow(y):
            return None  # only the NaN would give that away
        live = ne(y, 0)
        if x.hazards.passed_unmaskable_op and not x.hazards.may_be_made_infinite:
            return None  # the gradient behind would stay NaN
        # A NaN that came through an unmaskable operation stays, as it does in the gradient.
        only_infinities = x.hazards.passed_unmaskable_op
        is_lost = eq(absolute(x), math.inf) if only_infinities else ~(absolute(x) < math.inf)
        return filled_at_infinity(~live & is_lost, 0.0, only_where(live, x)) * y
    cursor = x.view.cursor
    is_summed = all(op_of(user) in (Op.SUM, Op.MEAN) for user in cursor.users)
    is_at_risk = x.hazards.may_be_made_infinite or x.hazards.finiteness is Finiteness.HAS_INF_FILL
    is_at_risk |= x.differentiable and is_summed  # a loss for each token, which may be infinite
    if not is_at_risk or not _is_data(y) or not y.shape or is_ours(cursor):
        return None
    is_zero = eq(y, 0)
    kept = only_where(~is_zero | ne(x, x), x) if x.hazards.may_be_made_infinite else x
    return filled_at_infinity(is_zero & eq(absolute(x), math.inf), 0.0, kept) * y
