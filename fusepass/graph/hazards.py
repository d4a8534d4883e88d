"""Where a NaN or an infinity may come from, in a value or in the gradient that goes through it."""

import math
from enum import IntEnum
from typing import NamedTuple

import torch

from fusepass.graph import table
from fusepass.graph.bounds import is_nonzero
from fusepass.graph.names import name_of, op_of
from fusepass.graph.table import Kind, Op, Reads, Slope
from fusepass.graph.values import Value

_ARITHMETIC = (Kind.POINTWISE, Kind.REDUCTION, Kind.ROWWISE)
_MASKABLE_LAYERS = {op for op in table.LAYERS if op.traits.reads is not Reads.ALL}
_MASKABLE_LAYERS |= {Op.EMBEDDING, Op.DROPOUT}


class Finiteness(IntEnum):
    ASSUMED_FINITE = 0  # constants, parameters, and the outputs of layers
    HAS_INF_FILL = 1  # it may hold an infinite constant, as masked attention scores do
    UNKNOWN = 2  # the graph's inputs, and the results of singular operations


class Risk(IntEnum):
    """When an operation can turn a gradient of 0 into NaN. Each case includes those above it."""

    NONE = 0
    NAN_OPERAND = 1
    INFINITE_OPERAND = 2
    SINGULAR = 3  # even at finite operands


class Hazards(NamedTuple):
    finiteness: Finiteness
    risk: Risk  # that of the value's own operation
    may_be_made_infinite: bool  # by this graph's own maths, from finite inputs
    # The other three are about what lies behind the value, and are False if it needs no gradient.
    zero_grad_may_become_nan: bool = False
    passed_unmaskable_op: bool = False  # a NaN may have come through one that no mask gets past
    has_unguardable_log: bool = False  # a logarithm lies behind such an operation


def infer(value: Value) -> Hazards:
    operands, risk = [arg.hazards for arg in value.args], _risk(value)
    is_bounded = -math.inf < value.bounds.low and value.bounds.high < math.inf
    may_overflow = risk is Risk.SINGULAR or any(each.may_be_made_infinite for each in operands)
    own = _finiteness(value, risk), risk, may_overflow and not is_bounded
    if not value.differentiable:
        return Hazards(*own)
    if value.op is Op.OPAQUE:
        return Hazards(*own, False, _is_unmaskable(value), _reads_a_singular_log(value))
    return Hazards(
        *own,
        risk >= Risk.INFINITE_OPERAND or any(each.zero_grad_may_become_nan for each in operands),
        any(each.passed_unmaskable_op for each in operands),
        any(each.has_unguardable_log for each in operands),
    )


def _finiteness(value: Value, risk: Risk) -> Finiteness:
    if value.number is not None and not math.isfinite(value.number):
        return Finiteness.UNKNOWN if math.isnan(value.number) else Finiteness.HAS_INF_FILL
    is_discrete = value.dtype is not None and not value.dtype.is_floating_point
    if is_discrete or value.op in (Op.CONST, Op.SCALAR, *table.PREDICATES):
        return Finiteness.ASSUMED_FINITE
    if value.op is Op.OPAQUE:
        is_a_layer = value.producer is not None and op_of(value.producer) in table.LAYERS
        is_trusted = is_a_layer or isinstance(value.example, torch.nn.Parameter)
        return Finiteness.ASSUMED_FINITE if is_trusted else Finiteness.UNKNOWN
    if risk is Risk.SINGULAR:
        return Finiteness.UNKNOWN
    return max(arg.hazards.finiteness for arg in value.args)


def _risk(value: Value) -> Risk:
    if value.op in table.SINGULAR and _may_meet_a_singularity(value):
        return Risk.SINGULAR
    if not _slope_reads_nonfinite_operand(value):
        return Risk.NONE
    return Risk.NAN_OPERAND if value.op.traits.slope is Slope.LEVELS_OFF else Risk.INFINITE_OPERAND


def _may_meet_a_singularity(value: Value) -> bool:
    traits = value.op.traits
    if traits.poles is None:
        return True
    if value.op is Op.POW:
        exponent = value.args[1].number
        if exponent is None or (exponent >= 0 and exponent % 1 == 0):
            return exponent is None
    if len(value.args) <= traits.index:
        return False
    x = value.args[traits.index]
    if x.bounds.low < traits.domain[0] or x.bounds.high > traits.domain[1]:
        return True
    points = (*traits.poles, *traits.steep_at)
    return any(x.bounds.low <= p <= x.bounds.high if p != 0 else not is_nonzero(x) for p in points)


def _slope_reads_nonfinite_operand(value: Value) -> bool:
    if value.op in (Op.MUL, Op.DIV):
        a, b = value.args
        return any(x.differentiable and y.may_be_nonfinite for x, y in ((a, b), (b, a)))
    traits = value.op.traits
    if traits.slope is Slope.CONSTANT or traits.kind not in _ARITHMETIC:
        return False
    return any(arg.may_be_nonfinite for arg in value.args)


def _is_unmaskable(opaque: Value) -> bool:
    node = opaque.producer
    if node is None:
        return True  # no mask is carried past a write or a hook
    maker = node.all_input_nodes[0] if name_of(node) == "getitem" else node
    is_harmless = (name_of(maker) or "").startswith(("fusepass.", "broadcast_t"))
    if is_harmless or not node.op.startswith("call"):
        return False
    if op_of(node) in _MASKABLE_LAYERS:
        return any(opaque.view[n].hazards.passed_unmaskable_op for n in node.all_input_nodes)
    return True


def _reads_a_singular_log(opaque: Value) -> bool:
    if opaque.node is None or op_of(opaque.node) in table.LAYERS:
        return False
    return any(
        value.hazards.has_unguardable_log
        or (value.differentiable and value.op in table.LOGS and value.is_singular)
        for source in opaque.node.all_input_nodes
        for value in opaque.view[source].cone(lambda each: each.hazards.zero_grad_may_become_nan)
    )
