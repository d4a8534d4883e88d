"""Sums of scaled numbers. Each sum is shifted by its own largest term, so no term that counts is
lost.
"""

import operator
from dataclasses import replace
from functools import reduce

import torch

from fusepass.graph.dims import Labels
from fusepass.graph.maths import absolute, clamp, detach, eq, exp, log, total, where
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import INF, Op
from fusepass.graph.values import Value
from fusepass.rules.shared import formulas
from fusepass.rules.shared.log_domain import scaled
from fusepass.rules.shared.log_domain.calls import Contraction, Scatter
from fusepass.rules.shared.log_domain.scaled import (
    WIDE,
    Number,
    Scaled,
    as_tensor,
    full_size,
    magnitude,
    relative,
    undivided,
)

# A sum is taken to have few enough terms, and enough digits left where they cancel, for this.
_SPREAD_OF_A_SUM = WIDE
_LOWEST_WITH_DIGITS = 1e-290  # in float64


def _usable(maximum: Value, *terms: Scaled) -> Value:
    exponents = [term.exponent for term in terms if isinstance(term.exponent, Value)]
    shift = formulas.usable_shift(maximum, *exponents)
    return where(eq(shift, shift), shift, 0.0)  # A mask may yet discard a NaN, but not its shift.


def _shift_for(maximum: Value, *terms: Scaled) -> Value:
    return _usable(scaled.rounded(maximum), *terms)


def _term(x: Scaled) -> Scaled:
    """The rest of a sum is no wider than those of its terms allow."""
    x = undivided(x)
    return replace(x, spread=INF) if x.spread > WIDE / 2 else x


def _sum(shift: Value, rest: Value) -> Scaled:
    return Scaled(0.0, shift, rest, _SPREAD_OF_A_SUM)


def added(value: Value, a: Scaled, b: Scaled, op: Op = Op.ADD) -> Scaled:
    view, (a, b) = value.view, map(_term, (a, b))
    maximum = Op.MAXIMUM(magnitude(a, view), magnitude(b, view))
    if op is Op.SUB and a.is_bare and b.is_bare:
        # One of the two is 0, and the other keeps the digits that would cancel.
        shift = _usable(maximum, a, b)
        first, second = (formulas.stable_expm1(x.exponent - shift) for x in (a, b))
        return Scaled(shift, 0.0, first - second, INF)
    shift = _shift_for(maximum, a, b)
    return _sum(shift, op(relative(a, shift, view), relative(b, shift, view)))


def _along(x: Scaled, size: Value, dims: tuple[int, ...]) -> tuple[Value, Value]:
    """The shift of each sum along dims, and the terms relative to it."""
    shift = _shift_for(formulas.row_maximum(size, dims), x)
    return shift, relative(x, shift, size.view)


def reduced(value: Value, x: Scaled) -> Scaled:
    x, operand, keepdim = _term(x), value.args[0], value.params["keepdim"]
    shift, terms = _along(x, full_size(magnitude(x, value.view), operand), value.dims)
    rest = value.apply(value.op, full_size(terms, operand), list(value.dims), keepdim=keepdim)
    return _sum(shift if keepdim else formulas.squeezed(shift, value.dims), rest)


def scattered(value: Value, scatter: Scatter, x: Scaled) -> Scaled:
    """Without the scatter's base."""
    view, x, dim = value.view, _term(x), scatter.dim
    index = view.clone_if_overwritten_later(view.unchanged(scatter.index, scatter.node))
    size = view.holder(full_size(magnitude(x, view), scatter.source))
    sizes, each = view.sizes(view.holder(scatter.base)), index
    if scatter.indexes_slices:
        shape = [-1 if d == dim % len(sizes) else 1 for d in range(len(sizes))]
        each = view.insert("expand_as", view.insert("reshape", index, shape), size)
    each = view.insert("long", each)
    absent = view.filled(size, sizes, -INF, view.precision)
    shift = _shift_for(view[view.insert("scatter_reduce", absent, dim, each, size, "amax")], x)
    own = view[view.insert("gather", view.holder(shift), dim, each)]
    terms = view.holder(full_size(relative(x, own, view), scatter.source))
    zeros = view.filled(terms, sizes, 0.0, view.precision)
    if scatter.reduce == "sum":
        name = "index_add" if scatter.indexes_slices else "scatter_add"
        return _sum(shift, view[view.insert(name, zeros, dim, index, terms)])
    counted = {"include_self": scatter.includes_base}
    mean = view.insert("scatter_reduce", zeros, dim, index, terms, "mean", **counted)
    return _sum(shift, view[mean])


def running_sum(value: Value, x: Scaled) -> Scaled:
    """A scan that doubles its reach in each step. Unlike logcumsumexp it takes signed terms, and
    has derivatives of any order.
    """
    view, x, dim = value.view, _term(x), value.dims[0]
    length = value.shape[dim] if value.shape is not None else None
    if not isinstance(length, int):
        return _running_sum_of_any_length(value, x)
    size = view.holder(full_size(magnitude(x, view), value))
    maximum = scaled.rounded(
        view[view.insert(operator.getitem, view.insert("cummax", size, dim), 0)]
    )
    shift = _usable(maximum, x)
    # Shifts must not fall, so the positions before the first term take the shift of that term.
    is_early = shift > maximum
    first = Op.AMIN(where(is_early, INF, shift), [dim], keepdim=True)
    shift = where(is_early & (first < INF), first, shift)
    rest, reach = full_size(relative(x, shift, view), value), 1

    def part(whole: Value, start: int, count: int) -> Value:
        return whole.apply("narrow", whole, dim, start, count)

    while reach < length:
        count = length - reach
        decay = exp(clamp(part(shift, 0, count) - part(shift, reach, count), None, 0))
        pieces = part(rest, 0, reach), part(rest, reach, count) + part(rest, 0, count) * decay
        rest = view[view.insert(torch.cat, [view.holder(piece) for piece in pieces], dim)]
        reach *= 2
    return _sum(shift, rest)


def _running_sum_of_any_length(value: Value, x: Scaled) -> Scaled:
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
    wide = Op.LOGCUMSUMEXP(exponent.apply("to", exponent, torch.float64), value.dims[0])
    return Scaled(wide.apply("to", wide, precision))


def _has_float64(value: Value) -> bool:
    return value.example is not None and value.example.device.type in ("cpu", "cuda")


def multiplied_along(value: Value, x: Scaled) -> Scaled:
    """prod and cumprod. Only the signs and the zeros of the rest are multiplied."""
    x, operand, dims = undivided(x), value.args[0], list(value.dims)

    def summed(part: Number) -> Number:
        if part == 0:
            return 0.0
        if value.op is Op.CUMPROD:
            return Op.CUMSUM(full_size(part, operand), dims[0])
        return total(full_size(part, operand), dims, keepdim=value.params["keepdim"])

    if x.rest == 1:
        return Scaled(summed(x.exponent), summed(x.shift))
    rest = as_tensor(value.view, x.rest)
    is_zero = eq(rest, 0)
    sizes = log(absolute(where(is_zero, 1.0, rest)))
    signs = where(is_zero, rest, rest.apply("sign", detach(rest)))
    signs = value.view.repeated(value, full_size(signs, operand))
    return Scaled(summed(scaled.plus(x.exponent, sizes)), summed(x.shift), signs, 0, x.zero)


def _aligned(part: Value, labels: Labels, order: list[int]) -> Value:
    """With a dim for each label of `order`."""
    dims = sorted(range(len(labels)), key=lambda dim: order.index(labels[dim]))
    if dims != sorted(dims):
        part = part.apply("permute", part, dims)
    for dim, label in enumerate(order):
        if label not in labels:
            part = part.apply("unsqueeze", part, dim)
    return part


def contracted(value: Value, contraction: Contraction, factors: list[Scaled]) -> Scaled:
    """Term by term, since the largest term of a row times a column may lie anywhere."""
    view, summed = value.view, contraction.summed
    order = [*range(-len(value.shape or ()), 0), *summed]

    def spread_out(x: Scaled, operand: Value, labels: Labels) -> Scaled:
        x = undivided(x) if x.tensors else replace(x, exponent=full_size(x.exponent, operand))
        return x.mapped(lambda part: _aligned(full_size(part, operand), labels, order))

    x = reduce(scaled.product, map(spread_out, factors, contraction.operands, contraction.labels))
    if not summed:
        return x
    x, dims = _term(x), tuple(range(-len(summed), 0))
    shift, terms = _along(x, magnitude(x, view), dims)
    return _sum(formulas.squeezed(shift, dims), total(terms, list(dims)))


def log_of_large_product(value: Value, contraction: Contraction, factors: list[Scaled]) -> Value:
    """Each operand is shifted along the summed dims, and the product is taken in float64.

    That loses a sum whose terms all lie e^667 below its operands' largest. Its logarithm is then
    -inf, as in eager.
    """
    view, precision, node = value.view, value.view.precision, contraction.node
    sources = [x for x in node.all_input_nodes]
    if precision == torch.float64 or not _has_float64(value) or len(sources) != len(factors):
        raise too_many_terms()
    order, shifts, substitutes = list(range(-len(value.shape or ()), 0)), [], {}
    for x, operand, labels in zip(factors, contraction.operands, contraction.labels, strict=True):
        x, dims = _term(x), tuple(d for d, label in enumerate(labels) if label >= 0)
        source = next((n for n in sources if view.read(n, node) is operand), None)
        if source is None or not dims:
            raise too_many_terms()
        shift = _shift_for(formulas.row_maximum(full_size(magnitude(x, view), operand), dims), x)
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
