"""Stable formulas that several rules emit. Both branches of a select see harmless arguments."""

import math
from collections.abc import Callable
from enum import Enum, auto

import torch

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.composites import composite
from fusepass.graph.maths import absolute, amax, detach, eq, exp, expm1, log, ne, total, where
from fusepass.graph.normal import product
from fusepass.graph.origins import Origin
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op
from fusepass.graph.values import Value, gate

Dims = tuple[int, ...]
NATS = {Op.LOG2: math.log(2), Op.LOG10: math.log(10)}
_CARRIES_A_FILL = (Op.WHERE, Op.GATE, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, *table.JOINS)
_UNDERFLOW = -104  # exp() of less is 0 in float32


def in_base(logarithm: Value, natural: Value) -> Value:
    """A natural logarithm in the base of the one that it replaces."""
    if logarithm.op not in NATS:
        return natural
    scaled = natural * (1 / NATS[logarithm.op])
    return _exact_at_powers(scaled, original=logarithm.op(detach(logarithm.args[0])))


@composite(Op.CAST, is_transparent=True)
def _exact_at_powers(scaled: Value, *, original: Value) -> Value:
    """log2(8) is exactly 3 and log(8) / log(2) need not be, so a right original stays."""
    difference = original - detach(scaled)
    rounding = 4 * torch.finfo(scaled.dtype or torch.float32).eps
    is_right = absolute(difference) < absolute(detach(scaled)) * rounding
    return scaled + where(is_right, difference, 0.0)


def check_guardable(value: Value) -> None:
    """A finite loss with a NaN gradient is worse than a NaN loss."""
    if value.hazards.has_unguardable_log:
        raise Refusal(
            "a logarithm lies behind an operation that a mask cannot be carried through, so the "
            "value would be repaired while its gradient stayed NaN",
            "take the logarithm after that operation",
        )


def filled_at_infinity(dead: Value, fill: float, value: Value) -> Value:
    """where(dead, fill, value), for elements at which an infinity would have made a NaN. What lies
    behind is guarded as well, or the repair is withheld.
    """
    check_guardable(value)
    return where(dead, fill, value, origin=Origin.REMOVES_INFINITY)


def only_where(live: Value, value: Value) -> Value:
    """The value, of which nothing at all sends a gradient back where it is not live."""
    check_guardable(value)
    return value if value.op is Op.OPAQUE else gate(live, value, Origin.STANDS_FOR_DISCARD)


def gate_if_zero_grad_may_become_nan(value: Value, live: Callable[[], Value]) -> Value:
    if not value.hazards.zero_grad_may_become_nan:
        return value
    return gate(live(), value, Origin.REMOVES_INFINITY)


def with_no_slope(result: Value, live: Value, x: Value) -> Value:
    """For a result computed from gate(live, x). Where x is not live its slope is 0, and yet an
    upstream gradient that is inf or NaN still shows.
    """
    return result - where(live, 0.0, (detach(x) - x) * live) if x.differentiable else result


def with_no_slope_at_infinity(
    result: Value, dead: Value, x: Value, gather: Callable[[Value], Value] = lambda each: each
) -> Value:
    """As with_no_slope, for a result that withholds its gradient from x where x is infinite.
    `gather` sums the elements of x that go into each one of the result.

    The link is 0 with a slope of 0. It is left out where that 0 could become NaN further back.
    """
    if not x.differentiable or x.hazards.zero_grad_may_become_nan:
        return result
    return result - Op.SIGMOID(-math.inf - gather(absolute(where(dead, x, 0.0))))


def as_logits(x: Value) -> Value:
    """A logit of -inf is absent, and must send no gradient to whatever made it."""
    return gate_if_zero_grad_may_become_nan(x, lambda: ne(x, -math.inf))


@composite(Op.SIGMOID)
def stable_sigmoid(x: Value) -> Value:
    """torch.sigmoid's gradient, y * (1 - y), loses all its digits above x = 17; this keeps them."""
    small = exp(where(x < 0, x, -x))
    return where(x < 0, small, 1.0) / (1 + small)


@composite(Op.EXPM1)
def stable_expm1(x: Value) -> Value:
    """torch.expm1's gradient, y + 1, loses all its digits below x = -17; this keeps them."""
    if not x.differentiable:
        return expm1(x)
    is_low = x < -1
    return where(is_low, exp(where(is_low, x, 0.0)) - 1, expm1(where(is_low, 0.0, x)))


def stable_logsigmoid(x: Value) -> Value:
    """The built-in's second derivative, (y - 1) * y, loses all its digits above x = 17."""
    return where(x < 0, x, 0.0) - Op.LOG1P(exp(where(x < 0, x, -x)))


def log1mexp(x: Value) -> Value:
    is_near = x > -math.log(2)
    near, far = where(is_near, x, -1.0), where(is_near, -1.0, x)
    return where(is_near, log(-expm1(near)), Op.LOG1P(-exp(far)))


def has_elements(value: Value) -> bool:
    """amax() rejects an empty dim, where a sum gives 0."""
    return value.shape is None or all(fakes.known(size > 0) for size in value.shape)


def row_maximum(x: Value, dims: Dims) -> Value:
    """Detached. Where the shape is unknown, logsumexp stands in because it accepts empty rows."""
    is_empty_safe = x.shape is None and dims
    return (Op.LOGSUMEXP if is_empty_safe else amax)(detach(x), list(dims), keepdim=True)


def usable_shift(maximum: Value, *exponents: Value) -> Value:
    """No shift for rows that are infinite or fully masked, so they stay what eager makes them."""
    unusable = eq(absolute(maximum), math.inf)
    fills = [fill for x in exponents if (fill := mask_fill(x)) is not None]
    if fills:
        unusable = unusable | (maximum < max(fills) / 2)
    # Beside +inf the finite ones must not overflow too. 6e4 fits in every dtype.
    return where(unusable, Op.CLAMP(maximum, 0, 6e4), maximum)


class Shift(Enum):
    """How the user's own spelling treats a row that is infinite or fully masked."""

    SOFTMAX = auto()  # shifts every row by its maximum
    LOGSUMEXP = auto()  # shifts every row whose maximum is finite
    BY_HAND = auto()  # as SOFTMAX, but repaired where the maximum is -inf
    NONE = auto()  # shifts nothing, so a fully masked row sums to 0


def shifted_exponentials(x: Value, dims: Dims, like: Shift) -> tuple[Value, Value, Value]:
    """(shift, exp(x - shift), the sum of that along dims)"""
    shift = row_maximum(x, dims)
    if like is Shift.BY_HAND:
        shift = where(eq(shift, -math.inf), 0.0, shift)
    elif like is Shift.LOGSUMEXP:
        shift = usable_shift(shift)
    elif like is Shift.NONE:
        shift = usable_shift(shift, x)
    e = exp(as_logits(x) - shift)
    return shift, e, total(e, list(dims), keepdim=True)


@composite(Op.SOFTMAX, dtype=None)
def shifted_softmax(x: Value, *, dims: Dims, like: Shift) -> Value:
    _, e, normaliser = shifted_exponentials(x, dims, like)
    return e * (1 / normaliser)


@composite(Op.LOG_SOFTMAX, dtype=None)
def shifted_log_softmax(x: Value, *, dims: Dims, like: Shift) -> Value:
    shift, _, normaliser = shifted_exponentials(x, dims, like)
    return x - shift - log(normaliser)


@composite(Op.LOGSUMEXP, example=lambda x, dims, keepdim, like: x.sum(dims, keepdim))
def shifted_logsumexp(x: Value, *, dims: Dims, keepdim: bool, like: Shift) -> Value:
    # The slope of a row of -inf is NaN, and a later exp() would make its value finite.
    if like is Shift.BY_HAND and x.differentiable:
        x = gate(ne(row_maximum(x, dims), -math.inf), x)
    shift, _, normaliser = shifted_exponentials(x, dims, like)
    result = shift + log(normaliser)
    return result if keepdim else squeezed(result, dims)


def squeezed(x: Value, dims: Dims) -> Value:
    return x.apply("squeeze", x, list(dims)) if dims else x.apply("squeeze", x)


def keeps_masked_rows(softmax: Value) -> bool:
    """Whether a softmax that a rule wrote leaves a fully masked row unshifted."""
    return softmax.params.get("like") is Shift.NONE and mask_fill(softmax.args[0]) is not None


def mask_fill(x: Value, depth: int = 8) -> float | None:
    """The very negative constant with which the graph masks elements of x, as it arrives in x."""
    x = x.behind(*table.REARRANGEMENTS, Op.CAST, Op.DETACH)
    if x.number is not None:
        return x.number if -math.inf < x.number < _UNDERFLOW else None
    if -math.inf < x.bounds.low < _UNDERFLOW:
        return x.bounds.low
    if depth == 0 or x.op not in _CARRIES_A_FILL:
        return None
    fills = [fill for arg in x.args if (fill := mask_fill(arg, depth - 1)) is not None]
    if x.op in (Op.SUB, Op.NEG):
        scales = [constant.number or 0 for constant in product(x.args[-1]).constants]
        fills += [-max(scales)] if max(scales, default=0) > -_UNDERFLOW else []
    if not fills or x.op not in (Op.MUL, Op.DIV):
        return max(fills, default=None)
    scale = next((arg.number for arg in x.args if arg.number and arg.number > 0), None)
    if scale is None:
        return max(*fills, -2e3)  # an unknown factor may have shrunk it
    return min(max(fills) * (scale if x.op is Op.MUL else 1 / scale), _UNDERFLOW)
