"""Sums of scaled numbers. Each sum is shifted by its own largest term, so no term that counts is
lost.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch

from fusepass.graph.dims import Labels
from fusepass.graph.maths import absolute, clamp, detach, eq, exp, log, ne, total, where
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import INF, Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.rules.shared import formulas
from fusepass.rules.shared.formulas import Dims
from fusepass.rules.shared.log_domain import scaled
from fusepass.rules.shared.log_domain.calls import Contraction, Scatter
from fusepass.rules.shared.log_domain.scaled import (
    WIDE,
    Number,
    Scaled,
    Zero,
    as_tensor,
    full_size,
    magnitude,
    relative,
    undivided,
)
from fusepass.rules.shared.log_domain.survey import Part, form_of

# A sum is taken to have few enough terms, and enough digits left where they cancel, for this.
_SPREAD_OF_A_SUM = WIDE
_LOWEST_WITH_DIGITS = 1e-290  # in float64
Measure = Callable[[Scaled, View], Value]
Largest = Callable[[Measure], Value]  # emits the largest measure among the terms of each sum


def _usable(maximum: Value, *terms: Scaled) -> Value:
    exponents = [term.exponent for term in terms if isinstance(term.exponent, Value)]
    shift = formulas.usable_shift(maximum, *exponents)
    # A mask may yet discard a NaN, but not its shift. And huge shifts do not add exactly.
    has_both = any(isinstance(x.exponent, Value) and x.shift != 0 for x in terms)
    most = scaled.largest_exact_shift(shift.view) if has_both else INF
    return where(absolute(shift) < most, shift, 0.0)


def _term(x: Scaled) -> Scaled:
    """The rest of a sum is no wider than those of its terms allow."""
    x = undivided(x)
    return replace(x, spread=INF) if x.spread > WIDE / 2 else x


@dataclass(frozen=True)
class _Scale:
    """Each sum is a multiple of exp(exponent + shift)."""

    exponent: Number
    shift: Value
    top: Value  # about the logarithm of its largest term

    def squeezed(self, dims: Dims) -> "_Scale":
        def own(part: Any) -> Any:
            return formulas.squeezed(part, dims) if isinstance(part, Value) else part

        return _Scale(own(self.exponent), own(self.shift), own(self.top))


def _sum(scale: _Scale, rest: Value, *terms: Scaled) -> Scaled:
    zero, has_slope = scaled.zeros_of(*terms)
    # A sum that passes for fully masked is not shifted, and may only have underflowed.
    is_masked = any(isinstance(x.exponent, Value) and formulas.mask_fill(x.exponent) for x in terms)
    may_be_raised = has_slope or zero is Zero.UNSURE  # by `_levels`, which leaves a tiny rest
    zero = Zero.UNSURE if has_slope or is_masked or zero is Zero.UNSURE else Zero.EXACT
    spread, exponent = INF if may_be_raised else _SPREAD_OF_A_SUM, scale.exponent
    if rest.bounds.low < 0:
        # Terms may cancel to 0 by rounding alone. Where eager has inf - inf, that stays a NaN.
        limit = scaled.log_of_largest(rest.view)
        is_unknown = eq(rest, 0) & (scale.top > clamp(scale.shift - 0.8 * limit, limit))
        exponent = scaled.plus(exponent, where(is_unknown, math.nan, 0.0))
    return Scaled(exponent, scale.shift, rest, spread, zero, has_slope)


def _levels(
    level: Value, largest: Largest, unit: Value | None, *terms: Scaled
) -> tuple[Value, Value | None]:
    """A level for each sum that has a term other than 0, and if need be one for those without.

    A term of 0 may have a huge slope. The level rises to keep that in range, as far as the other
    terms can bear, or as far as `unit`: the level at which the sum adds 1 to the final result.
    """
    zero, has_slope = scaled.zeros_of(*terms)
    if not has_slope and zero is not Zero.UNSURE:
        return level, None
    with_zeros, limit = largest(scaled.scale_of), scaled.log_of_largest(level.view)
    bearable = level + 0.7 * limit
    if unit is not None:
        bearable = Op.MAXIMUM(bearable, unit - limit / 2)
    raised = Op.MAXIMUM(level, Op.MINIMUM(with_zeros - limit / 2, bearable))
    return where(level > -INF, raised, level), with_zeros


def _is_spoiled(largest: Largest, level: Value, unit: Value | None) -> Value:
    """Where a weight that may have underflowed could count in a sum, and in the final result."""
    lost = largest(scaled.scale_of_underflows)
    counts = (lost > -INF) & (lost > level - 17)  # e^-17 is a rounding error
    return counts if unit is None else counts & (lost > unit + 17)


def _scale(largest: Largest, unit: Value | None, *terms: Scaled) -> _Scale:
    """A small sum stays as eager has it if it may be spoiled, or if eager loses its value and keeps
    a slope that no shift could.
    """
    top = largest(magnitude)
    unit = None if unit is None else unit.apply("reshape_as", unit, top)
    level, with_zeros = _levels(top, largest, unit, *terms)
    if with_zeros is None:
        return _Scale(0.0, _usable(scaled.rounded(level), *terms), top)
    limit = scaled.log_of_largest(level.view)
    stays = (with_zeros > level + 0.9 * limit) & (level > -INF) & (level < -0.48 * limit)
    if scaled.zeros_of(*terms)[0] is Zero.UNSURE:
        stays = stays | _is_spoiled(largest, level, unit)
    found = where(eq(level, -INF), with_zeros, level)
    shift = _usable(scaled.rounded(where(stays, clamp(found, 0), found)), *terms)
    # Later sums must not take one that has no terms for a 0 with a slope.
    return _Scale(where(eq(with_zeros, -INF), with_zeros, 0.0), shift, top)


def added(value: Value, a: Scaled, b: Scaled, unit: Value | None, op: Op = Op.ADD) -> Scaled:
    view, (a, b) = value.view, map(_term, (a, b))

    def largest(measure: Measure) -> Value:
        found = Op.MAXIMUM(*(measure(x, view) for x in (a, b)))
        return found if unit is None else full_size(found, value)

    if op is Op.SUB and a.is_bare and b.is_bare:
        # One of the two is 0, and the other keeps the digits that would cancel.
        shift = _usable(largest(magnitude), a, b)
        first, second = (formulas.stable_expm1(x.exponent - shift) for x in (a, b))
        return Scaled(shift, 0.0, first - second, INF, Zero.UNSURE, zero_has_slope=True)
    scale = _scale(largest, unit, a, b)
    left, right = (relative(x, scale.shift, view) for x in (a, b))
    found = _sum(scale, rest := op(left, right), a, b)
    if op is Op.ADD:
        return found
    if (form := form_of(value)) and form.has(Part.REDUCTION | Part.OTHER_SUM):
        # It may take from a sum a term of its own that was computed in another way.
        is_rounding = absolute(detach(rest)) < 1e-4 * absolute(detach(left))
        is_unknown = is_rounding & (scale.top > scaled.log_of_largest(view))
        exponent = scaled.plus(found.exponent, where(is_unknown, math.nan, 0.0))
        found = replace(found, exponent=exponent)
    return replace(found, zero=Zero.UNSURE, zero_has_slope=True)


def reduced(value: Value, x: Scaled, unit: Value | None) -> Scaled:
    view, x, operand, keepdim = value.view, _term(x), value.args[0], value.params["keepdim"]

    def largest(measure: Measure) -> Value:
        sizes = full_size(measure(x, view), operand)
        return formulas.row_maximum(sizes, value.dims)

    scale = _scale(largest, unit, x)
    terms = full_size(relative(x, scale.shift, view), operand)
    rest = value.apply(value.op, terms, list(value.dims), keepdim=keepdim)
    return _sum(scale if keepdim else scale.squeezed(value.dims), rest, x)


def scattered(scatter: Scatter, x: Scaled, unit: Value | None) -> Scaled:
    """Without the scatter's base."""
    view, x, dim = scatter.source.view, _term(x), scatter.dim
    index = view.clone_if_overwritten_later(view.unchanged(scatter.index, scatter.node))
    like = view.holder(full_size(x.tensors[0] if x.tensors else 0.0, scatter.source))
    sizes, each = view.sizes(view.holder(scatter.base)), index
    if scatter.indexes_slices:
        shape = [-1 if d == dim % len(sizes) else 1 for d in range(len(sizes))]
        each = view.insert("expand_as", view.insert("reshape", index, shape), like)
    each = view.insert("long", each)

    def largest(measure: Measure) -> Value:
        size = view.holder(full_size(measure(x, view), scatter.source))
        absent = view.filled(size, sizes, -INF, view.precision)
        return view[view.insert("scatter_reduce", absent, dim, each, size, "amax")]

    scale = _scale(largest, unit, x)
    own = view[view.insert("gather", view.holder(scale.shift), dim, each)]
    terms = view.holder(full_size(relative(x, own, view), scatter.source))
    zeros = view.filled(terms, sizes, 0.0, view.precision)
    if scatter.reduce == "sum":
        name = "index_add" if scatter.indexes_slices else "scatter_add"
        return _sum(scale, view[view.insert(name, zeros, dim, index, terms)], x)
    counted = {"include_self": scatter.includes_base}
    mean = view.insert("scatter_reduce", zeros, dim, index, terms, "mean", **counted)
    return _sum(scale, view[mean], x)


def _running_maximum(x: Value, dim: int) -> Value:
    view = x.view
    return view[view.insert(operator.getitem, view.insert("cummax", view.holder(x), dim), 0)]


def running_sum(value: Value, x: Scaled, unit: Value | None) -> Scaled:
    """A scan takes signed terms and has derivatives of any order, but is slow to compile."""
    view, x, dim = value.view, _term(x), value.dims[0]
    length = value.shape[dim] if value.shape is not None else None
    if not isinstance(length, int) or (x.is_bare and not view.any_order):
        return _by_logcumsumexp(value, x)

    def largest(measure: Measure) -> Value:
        return _running_maximum(full_size(measure(x, view), value), dim)

    # Shifts must not fall, so each position takes no higher unit or shift than a later one has.
    if unit is not None:
        unit = -Op.FLIP(_running_maximum(Op.FLIP(-unit, [dim]), dim), [dim])
    level, with_zeros = _levels(top := largest(magnitude), largest, unit, x)
    if x.zero is Zero.UNSURE:  # Any later position may be spoiled too.
        is_spoiled = _running_maximum(where(_is_spoiled(largest, level, unit), 1.0, 0.0), dim) > 0
        level = where(is_spoiled, clamp(level, 0), level)
    shift = _usable(level := scaled.rounded(level), x)
    is_early = shift > level
    first = Op.AMIN(where(is_early, INF, shift), [dim], keepdim=True)
    own = 0.0 if with_zeros is None else _usable(scaled.rounded(with_zeros), x)
    shift = where(is_early, Op.MINIMUM(first, as_tensor(view, own)), shift)
    scanned = _scanned(full_size(relative(x, shift, view), value), shift, dim, length)
    # Only torch's own order keeps the sums of positive terms from falling, as a CDF must not.
    limit = scaled.log_of_largest(view)
    is_high = (shift if with_zeros is None else Op.MAXIMUM(shift, with_zeros)) > 0.85 * limit
    if unit is not None:  # The gradient of an unshifted sum would underflow.
        is_high = is_high | (unit > 0.85 * limit)
    lowered = replace(x, shift=scaled.minus(x.shift, where(is_high, shift, 0.0)))
    plain = Op.CUMSUM(full_size(scaled.as_number(lowered, view), value), dim)
    is_far = is_high | (shift < -0.75 * limit)
    found = _sum(_Scale(0.0, where(is_far, shift, 0.0), top), where(is_far, scanned, plain), x)
    return replace(found, spread=INF)


def _scanned(terms: Value, shift: Value, dim: int, length: int) -> Value:
    """Each step doubles how far back a position's sum reaches."""
    view, reach = terms.view, 1

    def part(whole: Value, start: int, count: int) -> Value:
        return whole.apply("narrow", whole, dim, start, count)

    while reach < length:
        count = length - reach
        decay = exp(clamp(part(shift, 0, count) - part(shift, reach, count), None, 0))
        pieces = part(terms, 0, reach), part(terms, reach, count) + part(terms, 0, count) * decay
        terms = view[view.insert(torch.cat, [view.holder(piece) for piece in pieces], dim)]
        reach *= 2
    return terms


def _by_logcumsumexp(value: Value, x: Scaled) -> Scaled:
    if not x.is_bare:
        raise Refusal(
            "the terms of this cumsum have weights and its length is not fixed, so its "
            "exponentials still overflow above 88.7",
            "add the weights' logarithms to the exponents, and use torch.logcumsumexp",
        )
    exponent, precision = full_size(x.exponent, value), value.view.precision
    if not _has_float64(exponent):
        return Scaled(Op.LOGCUMSUMEXP(exponent, value.dims[0]))
    # Autograd's slope for logcumsumexp is rounded to the size of its operand.
    wide, dim = exponent.apply("to", exponent, torch.float64), value.dims[0]
    found = Op.LOGCUMSUMEXP(wide, dim)
    if value.view.any_order:
        # Its second derivative is NaN at a gradient of 0, so it serves only beyond float64's range.
        is_in_range, direct = _shifted_once(wide, dim)
        # What lies far below the maximum comes first, as padding does, and gets a shift of its own.
        is_padding, early = _shifted_once(where(is_in_range, -INF, wide), dim)
        for is_known, known in ((is_padding & ~is_in_range, early), (is_in_range, direct)):
            sides = formulas.only_where(is_known, known), formulas.only_where(~is_known, found)
            found = where(is_known, *sides)
    whole = where(absolute(found) < INF, scaled.rounded(detach(found)), 0.0)
    shift = whole.apply("to", whole, precision)
    fraction = found - shift
    return Scaled(fraction.apply("to", fraction, precision), shift)


def _shifted_once(exponent: Value, dim: int) -> tuple[Value, Value]:
    """Where float64 holds the running sum and its square, and its logarithm there."""
    shift = formulas.row_maximum(exponent, (dim,))
    shift = where(eq(shift, -INF), 0.0, shift)
    sums = Op.CUMSUM(exp(exponent - shift), dim)
    is_in_range = sums > 1e-100
    return is_in_range, log(where(is_in_range, sums, 1.0)) + shift


def _has_float64(value: Value) -> bool:
    return value.example is not None and value.example.device.type in ("cpu", "cuda")


def multiplied_along(value: Value, x: Scaled) -> Scaled:
    """Only the signs and the zeros of the rest are multiplied."""
    x, operand, dims = undivided(x), value.args[0], list(value.dims)

    def summed(part: Number) -> Number:
        if part == 0:
            return 0.0
        return total(full_size(part, operand), dims, keepdim=value.params["keepdim"])

    if x.rest == 1:
        return Scaled(summed(x.exponent), summed(x.shift))
    if value.view.any_order:  # The second derivative of the logarithm squares the rest.
        x = scaled.normalised(x, WIDE, keeps_underflow=True)
    rest = as_tensor(value.view, x.rest)
    is_zero = eq(rest, 0)
    sizes = log(absolute(where(is_zero, 1.0, rest)))
    signs = where(is_zero, rest, rest.apply("sign", detach(rest)))
    signs = value.view.repeated(value, full_size(signs, operand))
    exponent = summed(scaled.plus(x.exponent, sizes))
    if x.zero is Zero.UNSURE:
        size = as_tensor(value.view, scaled.plus(exponent, summed(x.shift)))
        is_unknown = eq(signs, 0) & (size > scaled.log_of_largest(value.view))
        exponent = scaled.plus(exponent, where(is_unknown, math.nan, 0.0))
    return Scaled(exponent, summed(x.shift), signs, 0, *scaled.zeros_of(x))


def _aligned(part: Value, labels: Labels, order: list[int]) -> Value:
    """With a dim for each label of `order`."""
    dims = sorted(range(len(labels)), key=lambda dim: order.index(labels[dim]))
    if dims != sorted(dims):
        part = part.apply("permute", part, dims)
    for dim, label in enumerate(order):
        if label not in labels:
            part = part.apply("unsqueeze", part, dim)
    return part


def contracted(
    value: Value, contraction: Contraction, factors: list[Scaled], unit: Value | None
) -> Scaled:
    """Term by term, since the largest term of a row times a column may lie anywhere."""
    view, summed = value.view, contraction.summed
    order = [*range(-len(value.shape or ()), 0), *summed]

    def spread_out(x: Scaled, operand: Value, labels: Labels) -> Scaled:
        x = undivided(x) if x.tensors else replace(x, exponent=full_size(x.exponent, operand))
        if len(labels) > 1 and (mixed := set(labels) & set(contraction.along_diagonals)):
            x = _with_nans_spread(x, operand, [labels.index(label) for label in mixed])
        return x.mapped(lambda part: _aligned(full_size(part, operand), labels, order))

    x = reduce(scaled.product, map(spread_out, factors, contraction.operands, contraction.labels))
    if not summed:
        return x
    x, dims = _term(x), tuple(range(-len(summed), 0))
    scale = _scale(lambda measure: formulas.row_maximum(_whole(measure, x, view), dims), unit, x)
    return _sum(scale.squeezed(dims), total(relative(x, scale.shift, view), list(dims)), x)


def _whole(measure: Measure, x: Scaled, view: View) -> Value:
    """With every dim that a part of x has."""
    parts = [view.holder(part) for part in (measure(x, view), *x.tensors)]
    return view[view.insert(operator.getitem, view.insert(torch.broadcast_tensors, *parts), 0)]


def _with_nans_spread(x: Scaled, operand: Value, dims: list[int]) -> Scaled:
    """The zeros beside a diagonal do not remove a NaN."""
    is_nan = reduce(operator.or_, (ne(part, part) for part in x.tensors))
    count = total(full_size(where(is_nan, 1.0, 0.0), operand), dims, keepdim=True)
    return replace(x, exponent=scaled.plus(x.exponent, where(count > 0, math.nan, 0.0)))


def log_of_large_product(value: Value, contraction: Contraction, factors: list[Scaled]) -> Value:
    """Each operand is shifted along the summed dims, and the product is taken in float64.

    That loses a sum whose terms all lie e^667 below its operands' largest. Its logarithm is then
    -inf, as in eager.
    """
    view, precision, node = value.view, value.view.precision, contraction.node
    sources = node.all_input_nodes
    if precision == torch.float64 or not _has_float64(value) or len(sources) != len(factors):
        raise too_many_terms()
    order, shifts, substitutes = list(range(-len(value.shape or ()), 0)), [], {}
    for x, operand, labels in zip(factors, contraction.operands, contraction.labels, strict=True):
        x, dims = _term(x), tuple(d for d, label in enumerate(labels) if label >= 0)
        source = next((n for n in sources if view.read(n, node) is operand), None)
        if source is None or not dims:
            raise too_many_terms()
        sizes = full_size(magnitude(x, view), operand)
        shift = _usable(scaled.rounded(formulas.row_maximum(sizes, dims)), x)
        kept = tuple(label for label in labels if label < 0)
        shifts.append(_aligned(formulas.squeezed(shift, dims), kept, order))
        view.precision = torch.float64
        try:
            terms = relative(x.mapped(scaled.widened), scaled.widened(shift), view)
            substitutes[source] = view.holder(full_size(terms, operand))
        finally:
            view.precision = precision
    if len(substitutes) != len(factors):
        raise too_many_terms()
    sums = view[view.repeat(node, substitutes)]
    sums = sums * where(absolute(sums) < _LOWEST_WITH_DIGITS, 0.0, 1.0)
    return reduce(operator.add, shifts, log(sums))


def too_many_terms() -> Refusal:
    return Refusal(
        "this matrix product has too many terms to shift each by itself, so its exponentials still "
        "overflow above 88.7 and underflow below -104",
        "work in log space: (a[..., None] + b[..., None, :, :]).logsumexp(-2)",
    )
