"""Stable formulas that several rules emit. Both branches of a select see harmless arguments."""

import math
from collections.abc import Callable
from enum import Enum, auto

import torch

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.editor import ABSORBING, DISCARDING, ORIGIN, Refusal
from fusepass.graph.maths import absolute, amax, detach, eq, exp, expm1, gate, log, ne, total, where
from fusepass.graph.normal import product
from fusepass.graph.table import Op
from fusepass.graph.values import Value

Dims = tuple[int, ...]
_NATS = {Op.LOG2: math.log(2), Op.LOG10: math.log(10)}
_UNDERFLOW = -104  # exp() of less is 0 in float32


def in_base(logarithm: Value, natural: Value) -> Value:
    """A natural logarithm in the base of the one it replaces.

    log2(8) is exactly 3 and log(8) / log(2) need not be, so the original stays where it is right.
    """
    if logarithm.op not in _NATS:
        return natural
    scaled = natural * (1 / _NATS[logarithm.op])
    original = logarithm.apply(logarithm.op, detach(logarithm.args[0]))
    difference = original - detach(scaled)
    rounding = 4 * torch.finfo(scaled.dtype or torch.float32).eps
    is_right = absolute(difference) < absolute(detach(scaled)) * rounding
    return (scaled + where(is_right, difference, 0.0)).disguised_as(scaled)


def _check_guardable(value: Value) -> None:
    """A finite loss with a NaN gradient is worse than a NaN loss."""
    if value.bounds.hides_a_pole:
        raise Refusal(
            "a logarithm lies behind an operation that a mask cannot be carried through, so the "
            "value would be repaired while its gradient stayed NaN",
            "take the logarithm after that operation",
        )


def absorbing(dead: Value, fill: float, value: Value) -> Value:
    """where(dead, fill, value), for elements at which an infinity would have made a NaN. What lies
    behind is guarded as well, or the repair is withheld.
    """
    _check_guardable(value)
    result = where(dead, fill, value)
    value.view.inserted[-1].meta[ORIGIN] = ABSORBING
    return result


def only_where(live: Value, value: Value) -> Value:
    """The value, of which nothing at all sends a gradient back where it is not live."""
    _check_guardable(value)
    if not value.differentiable or value.op is Op.OPAQUE:
        return value
    result = gate(live, value)
    value.view.inserted[-1].meta[ORIGIN] = DISCARDING
    return result


def sheltered(value: Value, dead: Callable[[], Value]) -> Value:
    """The value, which sends no gradient back where it is dead, if a zero one could become NaN."""
    _check_guardable(value)
    return gate(~dead(), value, absorbs=True) if value.bounds.is_fragile else value


def with_no_slope(result: Value, live: Value, x: Value) -> Value:
    """For a result computed from gate(live, x). Where x is not live its slope is 0, and yet an
    upstream gradient that is inf or NaN still shows.
    """
    return result - where(live, 0.0, (detach(x) - x) * live) if x.differentiable else result


def letting_nan_back(
    result: Value, dead: Value, x: Value, gather: Callable[[Value], Value] = lambda each: each
) -> Value:
    """As with_no_slope, for a result that withholds its gradient from x where x is infinite.
    `gather` sums the elements of x that go into each one of the result.

    The link is 0 with a slope of 0. It is left out where that 0 could become NaN further back.
    """
    if not x.differentiable or x.bounds.is_fragile:
        return result
    return result - Op.SIGMOID(-math.inf - gather(absolute(where(dead, x, 0.0))))


def as_logits(x: Value) -> Value:
    return gate(ne(x, -math.inf), x, absorbs=True) if x.bounds.is_fragile else x


def stable_sigmoid(x: Value) -> Value:
    """torch.sigmoid's gradient, y * (1 - y), loses all its digits above x = 17; this keeps them."""
    small = exp(where(x < 0, x, -x))
    return x.view.declare(where(x < 0, small, 1.0) / (1 + small), Op.SIGMOID, x)


def stable_expm1(x: Value) -> Value:
    """torch.expm1's gradient, y + 1, loses all its digits below x = -17; this keeps them."""
    if not x.differentiable:
        return expm1(x)
    is_low = x < -1
    both = where(is_low, exp(where(is_low, x, 0.0)) - 1, expm1(where(is_low, 0.0, x)))
    return x.view.declare(both, Op.EXPM1, x)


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
    fills = [fill for x in exponents if (fill := _mask_fill(x)) is not None]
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
    if like == Shift.BY_HAND:
        shift = where(eq(shift, -math.inf), 0.0, shift)
    elif like != Shift.SOFTMAX:
        shift = usable_shift(shift, *([x] if like == Shift.NONE else []))
    e = exp(as_logits(x) - shift)
    return shift, e, total(e, list(dims), keepdim=True)


def keeps_masked_rows(softmax: Value) -> bool:
    """Whether a softmax that a rule wrote leaves a fully masked row unshifted."""
    return softmax.params.get("like") is Shift.NONE and _mask_fill(softmax.args[0]) is not None


def _mask_fill(x: Value, depth: int = 8) -> float | None:
    """The very negative constant with which the graph masks elements of x, as it arrives in x."""
    x = x.behind(*table.REARRANGEMENTS, Op.CAST, Op.DETACH)
    if x.number is not None:
        return x.number if -math.inf < x.number < _UNDERFLOW else None
    if -math.inf < x.bounds.low < _UNDERFLOW:
        return x.bounds.low
    if not depth or x.op not in (Op.WHERE, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, *table.JOINS):
        return None
    fills = [fill for arg in x.args if (fill := _mask_fill(arg, depth - 1)) is not None]
    if x.op in (Op.SUB, Op.NEG):
        scales = [constant.number or 0 for constant in product(x.args[-1]).constants]
        fills += [-max(scales)] if max(scales, default=0) > -_UNDERFLOW else []
    if not fills or x.op not in (Op.MUL, Op.DIV):
        return max(fills, default=None)
    scale = next((arg.number for arg in x.args if arg.number and arg.number > 0), None)
    if scale is None:
        return max(*fills, -2e3)  # an unknown factor may have shrunk it
    return min(max(fills) * (scale if x.op is Op.MUL else 1 / scale), _UNDERFLOW)
