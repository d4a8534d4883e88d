"""What can be proved about the range of a value's elements, so that harmless code is left alone."""

import math
from typing import NamedTuple

import torch

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.table import INF, Op
from fusepass.graph.values import Value

_TAKE_ELEMENTS = {Op.CAST, Op.DETACH, Op.COMPACT, Op.AMAX, Op.AMIN, *table.REARRANGEMENTS}
_TAKE_ELEMENTS |= {Op.WEIGHT_OF_VANISHING_LOG}


class Bounds(NamedTuple):
    """low and high bound the elements that are not NaN."""

    low: float = -INF
    high: float = INF
    is_mask: bool = False  # provably cast from bool


def is_positive(value: Value) -> bool:
    dtype = value.dtype if value.dtype and value.dtype.is_floating_point else torch.float32
    return value.bounds.low >= torch.finfo(dtype).tiny


def is_nonzero(value: Value) -> bool:
    return is_positive(value) or value.bounds.high < 0 or value.op is Op.SCALAR


def is_mask(value: Value) -> bool:
    """Bool or integer at its source, so that a 0 discards what it multiplies."""
    source = value.behind(Op.CAST, Op.DETACH, *table.REARRANGEMENTS)
    is_discrete = source.dtype is not None and not source.dtype.is_floating_point
    return value.bounds.is_mask or (is_discrete and source.op is not Op.CONST)


def infer(value: Value) -> Bounds:
    if value.number is not None:
        return Bounds() if math.isnan(value.number) else Bounds(value.number, value.number)
    if value.dtype == torch.bool or value.op in table.PREDICATES:
        return Bounds(0, 1, is_mask=True)
    if not value.args or (value.dtype and not value.dtype.is_floating_point):
        return Bounds()
    return _interval(value)


def _interval(value: Value) -> Bounds:
    op, args = value.op, [arg.bounds for arg in value.args]
    a, b = args[0], args[-1]
    if op in _TAKE_ELEMENTS:
        return a
    if op is Op.VANISHING_LOG:
        return Bounds(min(a.low, 0), max(a.high, 0))
    if op is Op.GATE:
        return b
    if op is Op.MEAN:
        return Bounds(a.low, a.high)
    if op in (Op.WHERE, Op.CAT, Op.STACK):
        options = args[1:] if op is Op.WHERE else args
        return Bounds(min(o.low for o in options), max(o.high for o in options))
    if op in (Op.MAXIMUM, Op.MINIMUM):
        pick = max if op is Op.MAXIMUM else min
        return Bounds(pick(a.low, b.low), pick(a.high, b.high))
    if op is Op.CLAMP:
        for pick, limit in zip((max, min), value.args[1:], strict=True):
            if limit.op is not Op.CONST or limit.number is not None:
                a = Bounds(pick(a.low, limit.bounds.low), pick(a.high, limit.bounds.high))
        return Bounds(a.low, a.high)
    if op is Op.NEG:
        return Bounds(-a.high, -a.low)
    if op is Op.ADD:
        return _between(a.low + b.low, a.high + b.high)
    if op is Op.SUB:
        is_complement = value.args[0].number == 1 and b.is_mask
        return _between(a.low - b.high, a.high - b.low)._replace(is_mask=is_complement)
    if op is Op.MUL and value.args[0] is not value.args[1]:
        corners = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
        return Bounds(min(corners), max(corners), is_mask=a.is_mask and b.is_mask)
    if op is Op.DIV and value.args[1].number and value.args[1].number > 0:
        return _between(a.low / b.low, a.high / b.low)
    if op is Op.SQRT:
        return Bounds(math.sqrt(max(a.low, 0)))
    if op is Op.SUM and a.low >= 0:
        shape = value.args[0].shape
        return Bounds(a.low if shape and all(fakes.known(n > 0) for n in shape) else 0)
    is_even_power = op is Op.POW and (value.args[1].number or 1) % 2 == 0
    return Bounds(0) if is_even_power or op is Op.MUL else Bounds(*op.traits.range)


def _between(low: float, high: float) -> Bounds:
    return Bounds(-INF if math.isnan(low) else low, INF if math.isnan(high) else high)
