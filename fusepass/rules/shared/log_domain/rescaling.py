"""Emits the scaled form of a whole expression of exponentials."""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

import torch

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.bounds import is_mask
from fusepass.graph.maths import absolute, detach, eq, exp, log, log_softmax, ne, where
from fusepass.graph.names import example_of, first_argument, name_of
from fusepass.graph.normal import was_made_positive
from fusepass.graph.origins import Origin
from fusepass.graph.refusals import LimitReached, Refusal
from fusepass.graph.table import INF, Op
from fusepass.graph.values import Value, gate
from fusepass.rules.shared import formulas
from fusepass.rules.shared.formulas import Shift
from fusepass.rules.shared.log_domain import rereading, scaled, sums, weights
from fusepass.rules.shared.log_domain.calls import contraction_of, scatter_of, triangle_of
from fusepass.rules.shared.log_domain.scaled import Number, Scaled, Zero, full_size, widened
from fusepass.rules.shared.log_domain.survey import (
    MOVES,
    SUMS,
    Part,
    form_of,
    large_product_of,
    may_share_exponents,
    operands_in,
    power_of,
    weighs_its_own_exponent,
)

MOST_SUMS = 256  # Each becomes some 40 operations, which Inductor must compile.


def rescale(value: Value, shakes: bool = False) -> Scaled:
    """Each part of an expression is emitted once, however many logarithms and ratios share it."""
    view, form = value.view, form_of(value)
    if form is None:
        return weights.as_scaled(value.core, shakes)
    if form.depth > MOST_SUMS:
        raise LimitReached(
            f"this expression of exponentials has more than {MOST_SUMS} sums in a row, too many to "
            "rescale, so it still overflows above 88.7",
            "work in log space, with torch.logsumexp",
        )
    known: dict[Value, Scaled] = view.memos[view.precision, view.effects.mode[view.cursor], shakes]

    def is_ready(each: Value) -> bool:
        """An edit may have been undone since, or may lie after the cursor."""
        parts = known[each].tensors if each in known else None
        return parts is not None and all(any(map(view.is_available, x.holders)) for x in parts)

    def read(each: Value) -> Scaled:
        found = known[each.core]
        return scaled.with_positive_zero(found) if was_made_positive(each) else found

    if not is_ready(value.core):
        rereading.check(value)
    pending, emitted = [value.core], set[Value]()
    while pending:
        last = pending[-1]
        if last in emitted or is_ready(last):
            emitted.add(pending.pop())
            continue
        operands = [operand.core for operand in operands_in(last)]
        if waiting := [x for x in operands if x not in emitted and form_of(x)]:
            pending += waiting
            continue
        result = _step(last, [read(x) if form_of(x) else x.core for x in operands_in(last)], shakes)
        known[last] = result if last.differentiable else scaled.detached(result)
        emitted.add(pending.pop())
    return read(value)


def as_number(value: Value, shakes: bool) -> Value:
    """A sum that is a factor of the last product or quotient is shifted with the others in mind."""
    view = value.view
    for side, others in _factors(value):
        own, moves = side.core, list[Value]()
        while own.op in MOVES:
            own, moves = own.args[0].core, [own, *moves]
        is_a_sum = own.op in (Op.ADD, Op.SUB, Op.SUM, Op.MEAN, Op.CUMSUM, Op.OPAQUE)
        if is_a_sum and own.shape is not None and form_of(own) and rescale(own).zero is Zero.UNSURE:
            factors = [(op, rescale(other, shakes)) for op, other in others]
            sizes = ((op, scaled.magnitude(scaled.undivided(x), view)) for op, x in factors)
            size = reduce(operator.add, (x if op is Op.DIV else -x for op, x in sizes))
            unit = where(absolute(size) < INF, size, -INF)
            terms = [rescale(x, shakes) if form_of(x) else x.core for x in operands_in(own)]
            total = _step(own, terms, shakes, _lowest_for_each(own, moves, full_size(unit, value)))
            total = total if own.differentiable else scaled.detached(total)
            total = reduce(lambda x, move: _step(move, [x], shakes), moves, total)
            total = total if side.differentiable else scaled.detached(total)
            for op, factor in factors:
                combine = scaled.quotient if op is Op.DIV else scaled.product
                # Bringing a tiny rest near 1 would take its gradient out of range.
                total = combine(replace(total, spread=0), factor)
            return scaled.as_number(total, view)
    return scaled.as_number(rescale(value, shakes), view)


def _factors(value: Value, depth: int = 2) -> Iterator[tuple[Value, list[tuple[Op, Value]]]]:
    """Each factor above the line, with what it is then multiplied or divided by."""
    sides = operands_in(value)
    for index in range(2 if value.op is Op.MUL else 1 if value.op is Op.DIV else 0):
        own, other = sides[index], (value.op, sides[1 - index])
        yield own, [other]
        is_plain = all(map(form_of, own.core.args)) and own.differentiable == value.differentiable
        if depth and is_plain and form_of(own):
            yield from ((x, [*rest, other]) for x, rest in _factors(own.core, depth - 1))


def _lowest_for_each(source: Value, moves: list[Value], levels: Value) -> Value:
    """For each element of the source, the lowest level that it is moved and broadcast to."""
    view, shape = source.view, source.shape or ()
    if not moves and fakes.same_sizes(shape, levels.shape or ()):
        return levels
    like = view.holder(full_size(INF, source))
    lowest = view.insert("flatten", like)
    count, device = view.size(lowest, 0), example_of(like).device
    places = view[view.insert("reshape_as", view.insert(torch.arange, count, device=device), like)]
    places = reduce(lambda x, move: view.repeated(move, x), moves, places)
    given = view.holder(levels)
    targets = view.insert("flatten", view.insert("expand_as", view.holder(places), given))
    lowest = view.insert(
        "scatter_reduce", lowest, 0, targets, view.insert("flatten", given), "amin"
    )
    return view[view.insert("reshape_as", lowest, like)]


def logarithm(value: Value) -> Value:
    compute = partial(_logarithm, value)
    return weights.unless_a_weight_decides(value, compute, lambda: log(detach(value)))


def _logarithm(value: Value, shakes: bool) -> Value:
    if contraction := large_product_of(value):
        rereading.check_large_product(contraction)
        factors = [rescale(operand, shakes) for operand in contraction.operands]
        result = sums.log_of_large_product(value.core, contraction, factors)
        return result if value.differentiable else detach(result)
    form, found = form_of(value), rescale(value, shakes)
    result = scaled.logarithm(found, value.view)
    if value.core.op is Op.DIV:
        result = _with_the_sign_of_a_share(value.core, result)
    if not isinstance(found.exponent, Value) or not result.differentiable:
        return result
    # The logarithm of a product with a NaN has a slope of NaN, and not of 1, in the exponent.
    parts = [found.exponent] if form and form.has(Part.EXP) else []
    parts += [x for x in (found.rest, found.divisor) if isinstance(x, Value)]
    if not parts:
        return result
    return result * where(reduce(operator.or_, (ne(x, x) for x in parts)), math.nan, 1.0)


def _with_the_sign_of_a_share(ratio: Value, found: Value) -> Value:
    """The logarithm of a whole share, or of its reciprocal, is 0, and a root may follow."""
    above, below = (bool((form := form_of(x)) and form.has(SUMS)) for x in ratio.args)
    if not (above or below) or not may_share_exponents(*ratio.args):
        return found
    excess = found if below else -found
    rounding = 16 * torch.finfo(ratio.view.precision or torch.float32).eps
    return found - where((excess > 0) & (excess < rounding), detach(found), 0.0)


def log_probabilities(softmax: Value) -> Value:
    x, dims = softmax.args[0], softmax.dims
    if "like" in softmax.params or softmax.params["dtype"] is not None and softmax.dtype is None:
        like = Shift(softmax.params.get("like", Shift.SOFTMAX))
        return formulas.shifted_log_softmax(x, dims=dims, like=like)
    if softmax.params["dtype"] == torch.float64:
        return log_softmax(x, dims[0], dtype=torch.float64)
    return log_softmax(x, dims[0])


def _leaf(value: Value, shakes: bool) -> Scaled:
    if value.op is Op.SOFTMAX:
        return Scaled(log_probabilities(value))
    x = widened(value.args[0])
    if value.op is not Op.EXPM1:
        return Scaled(x if value.op is Op.EXP else Op.LOGSIGMOID(x))
    zero = Zero.EXACT
    if weights.has_an_unsure_argument(value):
        weight = weights.as_scaled(value.args[0].core, shakes, depth=0)
        x, zero = scaled.as_tensor(value.view, weight.rest), weight.zero
    # expm1(x) is exp(x) * -expm1(-x), whose second factor cannot overflow for a positive x.
    is_large = x > 1
    near = formulas.stable_expm1(where(is_large, 0.0, x))
    rest = where(is_large, 1 - exp(-where(is_large, x, 1.0)), near)
    return Scaled(where(is_large, x, 0.0), rest=rest, spread=INF, zero=zero, zero_has_slope=True)


def _step(
    value: Value, operands: list[Scaled | Value], shakes: bool, unit: Value | None = None
) -> Scaled:
    op, view = value.op, value.view
    if not operands:
        return _leaf(value, shakes)
    if op is Op.MUL:
        for mask, other in (operands, operands[::-1]):
            if isinstance(mask, Value) and isinstance(other, Scaled) and is_mask(mask):
                other = scaled.masked(other, ne(mask, 0))
                return (
                    other
                    if mask.bounds.is_mask
                    else scaled.product(other, weights.as_scaled(mask, shakes))
                )
    found = [x if isinstance(x, Scaled) else weights.as_scaled(x, shakes) for x in operands]
    x, y = found[0], found[-1]
    is_zero = [isinstance(each, Value) and each.number == 0 for each in operands]
    if contraction := contraction_of(value):
        return sums.contracted(value, contraction, found, unit)
    if scatter := scatter_of(value):
        added = sums.scattered(scatter, y, unit)
        return added if is_zero[0] else sums.added(value, x, added, unit)
    if node := triangle_of(value):
        like = view.holder(full_size(x.tensors[0], value))
        ones = view.insert(torch.ones_like, like, dtype=torch.bool)
        return scaled.masked(x, view[view.repeat(node, {first_argument(node): ones})])
    if op is Op.MUL and any(map(weighs_its_own_exponent, value.args)):
        return scaled.normalised(scaled.product(x, y))  # A mask's fill is its weight too.
    if op in (Op.MUL, Op.DIV):
        return scaled.product(x, y) if op is Op.MUL else scaled.quotient(x, y)
    if op is Op.NEG or (op is Op.SUB and is_zero[0]):  # -0 and 0 - 0 differ in sign.
        return replace(y, rest=-y.rest if op is Op.NEG else 0.0 - y.rest, zero_has_slope=True)
    if op is Op.SUB and (taken := _mask_of_what_is_taken(value)):
        # As two terms, their gradients would reach a temperature apart, and not cancel.
        return scaled.product(x, weights.as_scaled(where(ne(taken, 0), 0.0, 1.0), shakes))
    if op is Op.ADD and any(is_zero):
        return scaled.with_positive_zero(y if is_zero[0] else x)
    if op in (Op.ADD, Op.SUB):
        return x if is_zero[1] else sums.added(value, x, y, unit, op)
    if op is Op.WHERE:
        return scaled.selected(value.args[0], x, y)
    if op is Op.CLAMP:
        return _clamped(value, x)
    if op in (Op.SUM, Op.MEAN):
        return sums.reduced(value, x, unit)
    if op is Op.CUMSUM:
        return sums.running_sum(value, x, unit)
    if op is Op.PROD:
        return sums.multiplied_along(value, x)
    if op in MOVES:
        return x.mapped(lambda part: view.repeated(value, full_size(part, value.args[0])))
    if op in table.JOINS:
        return _joined(value, list(map(scaled.undivided, found)))
    if op is Op.DETACH:
        return x
    if op is Op.WEIGHT_OF_VANISHING_LOG:
        return x.mapped(lambda part: gate(ne(part, -INF), part, Origin.REMOVES_INFINITY))
    power = power_of(value)
    return scaled.power(x, power) if power else _to_a_tensor_power(x, value.args[1])


def _mask_of_what_is_taken(difference: Value) -> Value | None:
    """The mask in `e - e * mask`."""
    whole, part = (x.core for x in difference.args)
    for x, mask in (part.args, part.args[::-1]) if part.op is Op.MUL else ():
        source = mask.behind(Op.CAST).producer
        if x.core is whole and (mask.bounds.is_mask or (source and name_of(source) == "eye")):
            return mask
    return None


def _clamped(value: Value, x: Scaled) -> Scaled:
    """Unless x is above the floor the user's own call serves, with its slopes at a tie and NaN."""
    view, floor = value.view, value.args[1].number
    number = scaled.as_number(x, view)
    is_low = ~(number > floor)
    # The shift of a NaN may be huge, and would spoil the gradient of 0 that the clamp gives it.
    own = replace(x, shift=where(ne(number, number), 0.0, scaled.as_tensor(view, x.shift)))
    low = scaled.as_number(scaled.selected(is_low, own, scaled.constant(floor)), view)
    return scaled.selected(is_low, Scaled(rest=view.repeated(value, low), spread=INF), x)


def _joined(value: Value, pieces: list[Scaled]) -> Scaled:
    view, join = value.view, torch.cat if value.op is Op.CAT else torch.stack

    def part(name: str) -> Number:
        parts = [getattr(piece, name) for piece in pieces]
        if all(isinstance(each, float) and each == parts[0] for each in parts):
            return float(parts[0])
        whole = [view.holder(each) for each in map(full_size, parts, value.args)]
        return view[view.insert(join, whole, value.dims[0])]

    spread = max(x.spread for x in pieces)
    return Scaled(part("exponent"), part("shift"), part("rest"), spread, *scaled.zeros_of(*pieces))


def _to_a_tensor_power(x: Scaled, power: Value) -> Scaled:
    """Where an infinite operand makes the result 0, or leaves it 1, the power has no slope."""
    if isinstance(x.rest, Value) or isinstance(x.divisor, Value):
        raise Refusal("the base of this power may be negative, and its exponent is not a constant")
    size = scaled.logarithm(x, power.view)
    power = scaled.as_tensor(power.view, 1.0) * power if power.op is Op.SCALAR else power
    is_one = (eq(size, 0) | eq(power, 0)) & ~((absolute(size) < INF) & (absolute(power) < INF))
    is_zero = eq(size * power, -INF)
    ordinary = where(is_one | is_zero, 0.0, size) * where(is_one | is_zero, 0.0, power)
    # Under a logarithm, a base of 0 has its slope, as the -inf of a log_softmax has.
    is_absent = is_zero & (absolute(power) < INF)
    absent = where(is_absent, size, 0.0) * where(is_absent, detach(power), 0.0)
    return Scaled(where(is_zero & ~is_absent, -INF, ordinary + absent))
