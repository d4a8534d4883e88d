"""What can be proved about a value's elements, so that harmless code is left alone."""

import math
from dataclasses import replace
from enum import IntEnum

import torch

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.names import name_of, op_of
from fusepass.graph.table import Kind, Op, Slope
from fusepass.graph.values import Bounds, Doubt, Value

INF = math.inf
_KEEP_ROWS = ("dropout", "addmm", "einsum")


class Risk(IntEnum):
    """When a zero upstream gradient can come out of an operation as NaN."""

    NONE = 0
    INPUT = 1  # if an operand is NaN
    INFINITE = 2  # if an operand is infinite, too
    SINGULAR = 3  # at finite operands, too


def is_positive(value: Value) -> bool:
    dtype = value.dtype if value.dtype and value.dtype.is_floating_point else torch.float32
    return value.bounds.low >= torch.finfo(dtype).tiny


def is_nonzero(value: Value) -> bool:
    return is_positive(value) or value.bounds.high < 0 or value.op is Op.SCALAR


def is_singular(value: Value) -> bool:
    """Whether the operation can give a non-finite value or slope at finite operands."""
    row = value.op.row
    if value.op not in table.SINGULAR or row.poles is None:
        return value.op in table.SINGULAR
    if value.op is Op.POW and (n := value.args[1].number) is not None and n >= 0 and n % 1 == 0:
        return False
    if len(value.args) <= row.index or (value.op is Op.POW and value.args[1].number is None):
        return value.op is Op.POW
    x = value.args[row.index]
    if x.bounds.low < row.domain[0] or x.bounds.high > row.domain[1]:
        return True
    points = (*row.poles, *row.steep_at)
    return any(x.bounds.low <= p <= x.bounds.high if p else not is_nonzero(x) for p in points)


def risk_of(value: Value) -> Risk:
    if is_singular(value):
        return Risk.SINGULAR
    if not _minds_its_operands(value):
        return Risk.NONE
    return Risk.INPUT if value.op.row.slope is Slope.LEVELS_OFF else Risk.INFINITE


def _minds_its_operands(value: Value) -> bool:
    doubts = [arg.bounds.doubt for arg in value.args]
    if value.op in (Op.MUL, Op.DIV):
        a, b = value.args
        return bool((a.differentiable and doubts[1]) or (b.differentiable and doubts[0]))
    is_arithmetic = value.op.kind in (Kind.POINTWISE, Kind.REDUCTION, Kind.ROWWISE)
    return is_arithmetic and value.op.row.slope is not Slope.CONSTANT and any(doubts)


def is_mask(value: Value) -> bool:
    """Bool or integer at its source, so that a 0 discards what it multiplies."""
    source = value.behind(Op.CAST, Op.DETACH, *table.REARRANGEMENTS)
    is_discrete = source.dtype is not None and not source.dtype.is_floating_point
    return value.bounds.is_mask or (is_discrete and source.op is not Op.CONST)


def infer(value: Value) -> Bounds:
    bounds = _of_elements(value)
    is_bounded = -INF < bounds.low and bounds.high < INF
    is_blown_up = is_singular(value) or any(arg.bounds.is_blown_up for arg in value.args)
    bounds = replace(bounds, is_blown_up=is_blown_up and not is_bounded)
    if not value.differentiable:
        return replace(bounds, is_fragile=False, hides_a_pole=False, is_veiled=False)
    if value.op is Op.OPAQUE:
        return replace(
            bounds,
            hides_a_pole=value.node is not None and _has_a_log(value),
            is_veiled=_veils(value),
        )
    is_own = risk_of(value) >= Risk.INFINITE
    is_fragile = is_own or any(arg.bounds.is_fragile for arg in value.args)
    hides_a_pole = any(arg.bounds.hides_a_pole for arg in value.args)
    return replace(
        bounds,
        is_fragile=is_fragile,
        hides_a_pole=hides_a_pole,
        is_veiled=any(arg.bounds.is_veiled for arg in value.args),
    )


def _veils(opaque: Value) -> bool:
    node = opaque.producer
    if node is None:
        return True  # no mask is carried past a write or a hook
    maker = node.all_input_nodes[0] if name_of(node) == "getitem" else node
    is_clear = (name_of(maker) or "").startswith(("fusepass.", "broadcast_t"))
    if is_clear or not node.op.startswith("call"):
        return False
    if op_of(node) in table.LAYERS - {Op.LAYER, Op.BATCH_NORM} or name_of(node) in _KEEP_ROWS:
        return any(opaque.view[source].bounds.is_veiled for source in node.all_input_nodes)
    return True


def _is_a_layer(opaque: Value) -> bool:
    return opaque.producer is not None and op_of(opaque.producer) in table.LAYERS


def _has_a_log(opaque: Value) -> bool:
    assert opaque.node is not None
    if op_of(opaque.node) in table.LAYERS:
        return False
    return any(
        value.bounds.hides_a_pole
        or (value.differentiable and value.op in table.LOGS and is_singular(value))
        for source in opaque.node.all_input_nodes
        for value in opaque.view[source].cone(lambda each: each.bounds.is_fragile)
    )


def _of_elements(value: Value) -> Bounds:
    if value.op is Op.CONST and value.number is not None:
        if math.isnan(value.number):
            return Bounds(doubt=Doubt.ANY)
        doubt = Doubt.FILLED if math.isinf(value.number) else Doubt.NONE
        return Bounds(value.number, value.number, doubt)
    if value.dtype == torch.bool or value.op in table.PREDICATES:
        return Bounds(0, 1, is_mask=True)
    if value.op in (Op.CONST, Op.SCALAR) or (value.dtype and not value.dtype.is_floating_point):
        return Bounds()
    if value.op is Op.OPAQUE:
        is_parameter = isinstance(value.example, torch.nn.Parameter)
        return Bounds(doubt=Doubt.NONE if _is_a_layer(value) or is_parameter else Doubt.ANY)
    doubt = max((arg.bounds.doubt for arg in value.args), default=Doubt.NONE)
    return replace(_interval(value), doubt=Doubt.ANY if is_singular(value) else doubt)


def _interval(value: Value) -> Bounds:
    op, args = value.op, [arg.bounds for arg in value.args]
    a, b = args[0], args[-1]
    if op in table.REARRANGEMENTS or op in (Op.CAST, Op.DETACH, Op.COMPACT, Op.AMAX, Op.AMIN):
        return a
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
        return replace(_between(a.low - b.high, a.high - b.low), is_mask=is_complement)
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
    return Bounds(0) if is_even_power or op is Op.MUL else Bounds(*op.row.range)


def _between(low: float, high: float) -> Bounds:
    return Bounds(-INF if math.isnan(low) else low, INF if math.isnan(high) else high)
