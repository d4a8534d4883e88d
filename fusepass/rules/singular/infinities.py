"""Infinities that stand for a number: one under a mask's 0, and the logarithm of 0."""

import math

from fusepass.graph import table
from fusepass.graph.bounds import is_mask, is_nonzero
from fusepass.graph.calls import parse
from fusepass.graph.editor import INSERTED, ORIGIN
from fusepass.graph.maths import absolute, eq, gate, ne
from fusepass.graph.names import is_state, name_of, op_of
from fusepass.graph.normal import is_constant, rebuilt, terms
from fusepass.graph.table import Op
from fusepass.graph.values import Doubt, Value
from fusepass.patterns import REPAIR, X, Y, any_of, rule
from fusepass.rules.algebra.formulas import absorbing, letting_nan_back, only_where

_PLAIN = (Op.CAST, Op.DETACH, Op.NEG, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.WHERE, Op.CLAMP, Op.SUM)
_TABLES = ("arange", "eye", "one_hot", "tril", "triu")
_CERTAIN = 1e4  # a logit whose sigmoid is 1 in every dtype


def _is_data(value: Value) -> bool:
    """Whether a 0 in it was given, and is not what is left of something that underflowed."""

    def is_arithmetic(each: Value) -> bool:
        return (each.op in _PLAIN or each.op in table.REARRANGEMENTS) and not is_mask(each)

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
    if not x.bounds.doubt or y.differentiable or is_constant(x) or is_constant(y) or is_nonzero(y):
        return None
    given = y.behind(Op.CAST).node
    if given is None or given.meta.get(ORIGIN) == INSERTED:
        return None  # a factor that a rule wrote
    if (source := x.behind(Op.CAST, *table.REARRANGEMENTS).node) and is_state(source):
        return None
    if is_mask(y):
        live = ne(y, 0)
        if x.bounds.is_veiled and not x.bounds.is_blown_up:
            return None  # the gradient behind would stay NaN
        # Behind a veil, only an infinity can be this graph's own doing.
        is_lost = eq(absolute(x), math.inf) if x.bounds.is_veiled else ~(absolute(x) < math.inf)
        return absorbing(~live & is_lost, 0.0, only_where(live, x)) * y
    cursor = x.view.cursor
    is_summed = all(op_of(user) in (Op.SUM, Op.MEAN) for user in cursor.users)
    is_at_risk = x.bounds.is_blown_up or x.bounds.doubt == Doubt.FILLED
    is_at_risk |= x.differentiable and is_summed  # a loss for each token, which may be infinite
    if not is_at_risk or not _is_data(y) or not y.shape or cursor.meta.get(ORIGIN):
        return None
    is_zero = eq(y, 0)
    kept = only_where(~is_zero | ne(x, x), x) if x.bounds.is_blown_up else x
    return absorbing(is_zero & eq(absolute(x), math.inf), 0.0, kept) * y


@rule(
    "softmax.absent",
    REPAIR,
    X * Y,
    changes_values=False,
    example="x.softmax(0) * x.clamp(min=-3e38)",
)
def absent(x: Value, y: Value) -> Value | None:
    """A probability of 0 times a logit that is clamped up from -inf, as in Categorical.entropy, has
    a finite gradient.
    """
    is_clamped = y.op is Op.CLAMP and -math.inf < y.bounds.low < -6e4
    return gate(ne(x, 0), x) * y if is_clamped and x.op is Op.SOFTMAX and x.differentiable else None


@rule(
    "logexp.certain",
    REPAIR,
    *any_of(Op.BINARY_CROSS_ENTROPY_WITH_LOGITS, Op.LOSS),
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
    if not z.bounds.doubt or (outcome.differentiable and outcome.core.op is not Op.SIGMOID):
        return None
    if call is None or call.operands.count(call.operands[0]) > 1:
        return None
    is_true, is_false = eq(z, math.inf) & eq(outcome, 1), eq(z, -math.inf) & eq(outcome, 0)
    finite = absorbing(is_false, -_CERTAIN, absorbing(is_true, _CERTAIN, z))
    finite = letting_nan_back(finite, is_true | is_false, z)
    return view[view.repeat(view.cursor, {call.operands[0]: view.holder(finite)})]


@rule("sieve.infinite", REPAIR, *any_of(Op.ADD, Op.SUB), example="x - x.clamp(max=0)")
def infinite_part(root: Value) -> Value | None:
    """x - x.clamp(max=0), as in Binomial.log_prob, is 0, not NaN, at -inf."""
    signed = terms(root)
    for sign, part in signed:
        if part.op is Op.CLAMP and (-sign, x := part.args[0].core) in signed and x.bounds.doubt:
            limits = [arg.number if arg.op is Op.CONST else math.nan for arg in part.args[1:]]
            occurs_once = [t for _, t in signed if t in (x, part)] in ([x, part], [part, x])
            if limits in ([None, 0], [0, None]) and occurs_once and root.args[1].core in (x, part):
                dead = eq(x, -math.inf if limits[0] is None else math.inf)
                finite = {v: absorbing(dead, 0.0, v) for v in (x, part)}
                return letting_nan_back(rebuilt(root, finite, as_sum=True), dead, x)
    return None
