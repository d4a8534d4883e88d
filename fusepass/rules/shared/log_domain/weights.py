"""The ordinary tensors among the factors and terms of an expression of exponentials.

One that is computed may have left the format itself. Its 0 or infinity then stands for an unknown
number, and a repair would hide the NaN that gives that away.
"""

import math
from collections.abc import Callable
from itertools import islice

import torch

from fusepass.graph import table
from fusepass.graph.bounds import is_mask
from fusepass.graph.maths import absolute, clamp, detach, eq, ne, where
from fusepass.graph.names import name_of
from fusepass.graph.normal import is_constant
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import INF, Op
from fusepass.graph.values import Value
from fusepass.graph.walking import BUDGET
from fusepass.rules.shared.log_domain import scaled
from fusepass.rules.shared.log_domain.scaled import Scaled, Zero, widened
from fusepass.rules.shared.log_domain.survey import (
    MOVES,
    form_of,
    large_product_of,
    operands_in,
    steps_of,
)

_KEEP_ELEMENTS = {Op.NEG, Op.ABS, Op.DETACH, Op.WHERE, Op.CLAMP, Op.RELU, Op.MAXIMUM, Op.MINIMUM}
_KEEP_ELEMENTS |= {*MOVES, *table.JOINS}
_ROUND = (Op.ADD, Op.SUB, Op.SUM, Op.MEAN, Op.SQRT, Op.MUL)


def as_scaled(value: Value, shakes: bool, depth: int = 2) -> Scaled:
    """With `shakes`, an unsure element moves to the other end of what it may stand for."""
    if value.number is not None:
        return scaled.constant(value.number)
    if value.op is Op.SCALAR:  # It is a float64, and may underflow as it becomes a tensor.
        return Scaled(rest=scaled.as_tensor(value.view, 1.0) * value, spread=INF, zero=Zero.UNSURE)
    if depth and value.op is Op.MUL and value.dtype and all(map(_is_a_factor, value.args)):
        # A product of weights may underflow, and its factors' shifts do not.
        found = scaled.product(
            *(as_scaled(factor.core, shakes, depth - 1) for factor in value.args)
        )
        return found if value.differentiable else scaled.detached(found)
    rest = widened(value) if value.dtype else value * 1.0
    exact = Zero.EXACT if value.differentiable else Zero.WEIGHT
    zero = exact if has_exact_zeros(value) else Zero.UNSURE
    if zero is Zero.UNSURE and value.dtype == torch.float16:
        raise Refusal(
            "a weight is computed in float16, where it may underflow, so the exponentials beside "
            "it still overflow above 11",
            "compute the weight in float32",
        )
    rest = _shaken(rest, value.dtype) if shakes and zero is Zero.UNSURE else rest
    return Scaled(rest=rest, spread=INF, zero=zero, zero_has_slope=value.differentiable)


def _shaken(weight: Value, computed_in: torch.dtype | None) -> Value:
    is_wide = computed_in == weight.dtype == torch.float64  # One with no dims may be narrowed.
    limits = torch.finfo(torch.float64 if is_wide else torch.float32)
    has_few_digits = absolute(weight) < limits.tiny
    error = where(eq(weight, 0), limits.tiny, weight * 0 + limits.tiny * limits.eps)
    return where(has_few_digits, weight + error, clamp(weight, -limits.max, limits.max))


def unless_a_weight_decides(
    expression: Value,
    compute: Callable[[bool], Value],
    in_eager: Callable[[], Value],
    unit: float = 1.0,
) -> Value:
    """`compute(shakes)` gives a repair. Where that differs from eager, and depends on what an
    unsure weight stands for, the result is NaN. Below `unit`, differences count absolutely.
    """
    found = compute(False)
    product = large_product_of(expression)
    parts = product.operands if product else (expression,)
    operands = {x.core for part in parts for step in steps_of(part) for x in operands_in(step)}
    operands.update(part.core for part in parts)
    is_sure = all(form_of(x) or has_exact_zeros(x) for x in operands)
    if is_sure and not any(map(has_an_unsure_argument, operands)):
        return found
    own = detach(found)
    size = where(absolute(own) < INF, absolute(own), 0.0) + unit

    def differs(other: Value, tolerance: float) -> Value:
        return ~((absolute(other - own) <= tolerance * size) | eq(other, own))

    rounding = max(1e-3, 32 * torch.finfo(expression.dtype or torch.float32).eps)
    eager = in_eager()
    is_unknown = differs(detach(compute(True)), 1e-5) & differs(eager, rounding)
    if product:  # It does not look at its terms one by one, for a 0 that meets an overflow.
        is_unknown = is_unknown | ne(eager, eager)
    return found * where(is_unknown & eq(own, own), math.nan, 1.0)


def has_an_unsure_argument(x: Value) -> bool:
    """Near 0, expm1 is its own argument, which is then a weight like any other."""
    return x.op is Op.EXPM1 and not has_exact_zeros(x.args[0].core)


def _is_a_factor(x: Value) -> bool:
    return _is_a_weight(x) or (x.number is not None and 0 < abs(x.number) < INF)


def _is_a_weight(factor: Value) -> bool:
    return not is_constant(factor) and not is_mask(factor)


def _is_a_table(x: Value) -> bool:
    """A mask of floats, such as torch.eye or zeros that are scattered into ones."""
    node = x.producer if x.op is Op.OPAQUE else None
    if node is None or name_of(node) not in ("eye", "one_hot", "tril", "triu", "scatter"):
        return False
    return not any(_is_a_weight(x.view.read(source, node)) for source in node.all_input_nodes)


def has_exact_zeros(weight: Value) -> bool:
    """Whether a 0 in it is no underflow, and an infinity no overflow."""

    def is_given(x: Value) -> bool:
        is_an_input = x.op is Op.OPAQUE and x.producer is not None and "call" not in x.producer.op
        return (is_an_input and not x.view.is_a_body) or not _is_a_weight(x) or _is_a_table(x)

    def passes_on(x: Value) -> bool:
        return _keeps_zeros_exact(x) and not is_given(x)

    behind = list(islice(weight.cone(passes_on), BUDGET))
    return len(behind) < BUDGET and all(is_given(x) or passes_on(x) for x in behind)


def _keeps_zeros_exact(x: Value) -> bool:
    if x.op is Op.CAST:  # `Value.core` has passed over those that widen.
        source = x.args[0].dtype
        return source is not None and not source.is_floating_point
    if x.op in (Op.ADD, Op.SUB, Op.SUM, Op.MEAN):
        # One subtraction is exact where it gives 0, but a sum before it has been rounded.
        is_unsigned = x.op is not Op.SUB and all(term.bounds.low >= 0 for term in x.args)
        before = (y for term in x.args for y in term.cone(lambda y: y.op in _KEEP_ELEMENTS))
        is_first = x.op in (Op.ADD, Op.SUB) and not any(y.op in _ROUND for y in before)
        may_overflow = sum(max(-term.bounds.low, term.bounds.high) == INF for term in x.args)
        return (is_unsigned or is_first) and may_overflow < len(x.args)
    return (
        x.op in _KEEP_ELEMENTS or x.op is Op.SQRT or (x.op is Op.MUL and any(map(is_mask, x.args)))
    )
