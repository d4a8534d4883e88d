"""What can be proved about a value's elements, so that harmless code is left alone."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum

import torch

from fusepass._torch import fakes
from fusepass.graph import kinds
from fusepass.graph.names import name_of
from fusepass.graph.values import Value

INF = math.inf
_FURTHEST_LOG = 32  # operations


class Doubt(IntEnum):
    NONE = 0  # taken to be finite: constants, parameters, the outputs of layers
    FILLED = 1  # may hold an infinite constant, as masked attention scores do
    ANY = 2  # may hold NaN or inf: the graph's inputs, and singular operations


class Risk(IntEnum):
    """When a zero upstream gradient can come out of an operation as NaN."""

    NONE = 0
    INPUT = 1  # if an operand is NaN
    INFINITE = 2  # if an operand is infinite, too
    SINGULAR = 3  # at finite operands, too


@dataclass(frozen=True)
class Bounds:
    """low and high bound the elements that are not NaN."""

    low: float = -INF
    high: float = INF
    doubt: Doubt = Doubt.NONE
    is_mask: bool = False  # provably cast from bool
    is_fragile: bool = False  # an infinity on the way here turns a zero gradient into NaN
    hides_a_pole: bool = False  # a logarithm on the way here lies behind an unknown operation


def is_positive(value: Value) -> bool:
    dtype = value.dtype if value.dtype and value.dtype.is_floating_point else torch.float32
    return value.bounds.low >= torch.finfo(dtype).tiny


def is_nonzero(value: Value) -> bool:
    return is_positive(value) or value.bounds.high < 0 or value.op == "scalar"


def is_singular(value: Value) -> bool:
    """Whether the operation can give a non-finite value or slope at finite operands."""
    op = value.op
    if op not in kinds.SINGULAR:
        return False
    first = value.args[0].bounds
    if op in kinds.LOGS or op in ("sqrt", "rsqrt"):
        return not is_positive(value.args[0])
    if op in ("div", "fmod", "remainder"):
        return len(value.args) > 1 and not is_nonzero(value.args[1])
    if op == "pow":
        exponent = value.args[1].number
        if exponent is None:
            return True
        return not (exponent >= 0 and exponent % 1 == 0) and not is_positive(value.args[0])
    if op in ("exp", "exp2", "expm1"):
        return first.high > 10
    if op == "log1p":
        return first.low <= -1
    if op in ("acos", "asin", "atanh", "erfinv"):
        return first.low <= -1 or first.high >= 1
    return True


def risk_of(value: Value) -> Risk:
    if is_singular(value):
        return Risk.SINGULAR
    if not _minds_its_operands(value):
        return Risk.NONE
    return Risk.INPUT if value.op in kinds.FLAT_AT_INFINITY else Risk.INFINITE


def _minds_its_operands(value: Value) -> bool:
    doubts = [arg.bounds.doubt for arg in value.args]
    if value.op in ("mul", "div"):
        a, b = value.args
        return bool((a.differentiable and doubts[1]) or (b.differentiable and doubts[0]))
    if value.op in ("softmax", "log_softmax"):
        return doubts[0] == Doubt.ANY
    is_curved = value.op in kinds.SINGULAR | kinds.SMOOTH | kinds.REDUCTIONS | kinds.ROWWISE
    is_linear = value.op in kinds.LINEAR_REDUCTIONS or value.op in ("cumsum", "flip")
    return is_curved and not is_linear and any(doubts)


def infer(value: Value) -> Bounds:
    bounds = _of_elements(value)
    if not value.differentiable:
        return replace(bounds, is_fragile=False, hides_a_pole=False)
    if value.op == "opaque":
        return replace(bounds, hides_a_pole=value.node is not None and _has_a_log(value))
    is_own = risk_of(value) >= Risk.INFINITE
    return replace(
        bounds,
        is_fragile=is_own or any(arg.bounds.is_fragile for arg in value.args),
        hides_a_pole=any(arg.bounds.hides_a_pole for arg in value.args),
    )


def _has_a_log(opaque: Value) -> bool:
    assert opaque.node is not None
    if name_of(opaque.node) in kinds.LAYERS:
        return False
    pending = [opaque.view[source] for source in opaque.node.all_input_nodes]
    for value in pending:
        if value.differentiable and len(pending) < _FURTHEST_LOG:
            if value.bounds.hides_a_pole or (value.op in kinds.LOGS and is_singular(value)):
                return True
            pending += value.args
    return False


def _of_elements(value: Value) -> Bounds:
    if value.op == "const" and value.number is not None:
        if math.isnan(value.number):
            return Bounds(doubt=Doubt.ANY)
        doubt = Doubt.FILLED if math.isinf(value.number) else Doubt.NONE
        return Bounds(value.number, value.number, doubt)
    if value.dtype == torch.bool or value.op in kinds.PREDICATES:
        return Bounds(0, 1, is_mask=True)
    if value.op in ("const", "scalar") or (value.dtype and not value.dtype.is_floating_point):
        return Bounds()
    if value.op == "opaque":
        is_layer = value.node is not None and name_of(value.node) in kinds.LAYERS
        is_parameter = isinstance(value.example, torch.nn.Parameter)
        return Bounds(doubt=Doubt.NONE if is_layer or is_parameter else Doubt.ANY)
    doubt = max((arg.bounds.doubt for arg in value.args), default=Doubt.NONE)
    return replace(_interval(value), doubt=Doubt.ANY if is_singular(value) else doubt)


def _interval(value: Value) -> Bounds:
    op, args = value.op, [arg.bounds for arg in value.args]
    a, b = args[0], args[-1]
    if op in kinds.REARRANGEMENTS or op in ("cast", "detach", "compact", "amax", "amin"):
        return a
    if op == "mean":
        return Bounds(a.low, a.high)
    if op in ("where", "cat", "stack"):
        options = args[1:] if op == "where" else args
        return Bounds(min(o.low for o in options), max(o.high for o in options))
    if op in ("maximum", "minimum"):
        pick = max if op == "maximum" else min
        return Bounds(pick(a.low, b.low), pick(a.high, b.high))
    if op == "clamp":
        for pick, limit in zip((max, min), value.args[1:], strict=True):
            if limit.op != "const" or limit.number is not None:
                a = Bounds(pick(a.low, limit.bounds.low), pick(a.high, limit.bounds.high))
        return Bounds(a.low, a.high)
    if op == "neg":
        return Bounds(-a.high, -a.low)
    if op == "add":
        return _between(a.low + b.low, a.high + b.high)
    if op == "sub":
        is_complement = value.args[0].number == 1 and b.is_mask
        return replace(_between(a.low - b.high, a.high - b.low), is_mask=is_complement)
    if op == "mul" and value.args[0] is not value.args[1]:
        corners = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
        return Bounds(min(corners), max(corners), is_mask=a.is_mask and b.is_mask)
    if op == "div" and value.args[1].number and value.args[1].number > 0:
        return _between(a.low / b.low, a.high / b.low)
    if op in ("sigmoid", "softmax"):
        return Bounds(0, 1)
    if op in ("tanh", "sin", "cos", "erf"):
        return Bounds(-1, 1)
    if op in ("log_softmax", "logsigmoid"):
        return Bounds(high=0)
    if op == "sqrt":
        return Bounds(math.sqrt(max(a.low, 0)))
    if op == "sum" and a.low >= 0:
        shape = value.args[0].shape
        return Bounds(a.low if shape and all(fakes.known(n > 0) for n in shape) else 0)
    is_even_power = op == "pow" and (value.args[1].number or 1) % 2 == 0
    if is_even_power or op in ("mul", "abs", "relu", "exp", "softplus", "norm", "var", "std"):
        return Bounds(0)
    return Bounds()


def _between(low: float, high: float) -> Bounds:
    return Bounds(-INF if math.isnan(low) else low, INF if math.isnan(high) else high)
