"""Emits the scaled form of a whole expression of exponentials."""

from dataclasses import replace

import torch

from fusepass.graph import table
from fusepass.graph.bounds import is_mask
from fusepass.graph.maths import absolute, detach, eq, exp, log_softmax, ne, where
from fusepass.graph.names import op_of
from fusepass.graph.refusals import LimitReached, Refusal
from fusepass.graph.table import INF, Op
from fusepass.graph.values import Value
from fusepass.graph.walking import walk
from fusepass.rules.shared import formulas
from fusepass.rules.shared.formulas import Shift
from fusepass.rules.shared.log_domain import scaled, sums
from fusepass.rules.shared.log_domain.calls import contraction_of, scatter_of
from fusepass.rules.shared.log_domain.scaled import Number, Scaled, Zero, full_size, widened
from fusepass.rules.shared.log_domain.survey import MOVES, Part, form_of, operands_in, power_of

MOST_SUMS = 256  # Each becomes some 40 operations, which Inductor must compile.
_MAY_UNDERFLOW = {*table.OVERFLOWING, Op.SOFTMAX, Op.SIGMOID, Op.SOFTPLUS, Op.ERFC, Op.NDTR}
_MAY_UNDERFLOW |= {Op.PROD, Op.CUMPROD}


def rescale(value: Value) -> Scaled:
    """Each part of an expression is emitted once, however many logarithms and ratios share it."""
    view, form = value.view, form_of(value)
    if form is None:
        return _plain(value.core)
    if form.has(Part.LARGE_PRODUCT):
        raise sums.too_many_terms()
    if form.depth > MOST_SUMS:
        raise LimitReached(
            f"this expression of exponentials has more than {MOST_SUMS} sums in a row, too many to "
            "rescale, so it still overflows above 88.7",
            "work in log space, with torch.logsumexp",
        )
    known: dict[Value, Scaled] = view.memos[view.precision, view.effects.mode[view.cursor]]

    def is_ready(each: Value) -> bool:
        """An edit may have been undone since, or may lie after the cursor."""
        parts = known[each].tensors if each in known else None
        return parts is not None and all(any(map(view.is_available, x.holders)) for x in parts)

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
        result = _step(last, [known[x] if form_of(x) else x for x in operands])
        known[last] = result if last.differentiable else result.mapped(_detached)
        emitted.add(pending.pop())
    return known[value.core]


def logarithm(value: Value) -> Value:
    view, form = value.view, form_of(value)
    assert form is not None
    if not form.has(Part.LARGE_PRODUCT):
        result = scaled.logarithm(found := rescale(value), view)
        return scaled.with_nan_slope(result, found.exponent) if form.has(Part.EXP) else result
    contraction = contraction_of(value.core)
    if contraction is None or contraction.is_small:
        raise sums.too_many_terms()
    factors = [rescale(operand) for operand in contraction.operands]
    result = sums.log_of_large_product(value.core, contraction, factors)
    return result if value.differentiable else detach(result)


def log_probabilities(softmax: Value) -> Value:
    x, dims = softmax.args[0], softmax.dims
    if "like" in softmax.params or softmax.params["dtype"] is not None and softmax.dtype is None:
        like = Shift(softmax.params.get("like", Shift.SOFTMAX))
        return formulas.shifted_log_softmax(x, dims=dims, like=like)
    if softmax.params["dtype"] == torch.float64:
        return log_softmax(x, dims[0], dtype=torch.float64)
    return log_softmax(x, dims[0])


def _detached(part: Value) -> Value:
    return detach(part) if part.differentiable else part


def _plain(value: Value) -> Scaled:
    if value.number is not None:
        return scaled.constant(value.number)
    if value.op is Op.SCALAR:
        return Scaled(rest=scaled.as_tensor(value.view, 1.0) * value, spread=INF, zero=Zero.WEIGHT)
    rest = widened(value) if value.dtype else value * 1.0
    return Scaled(rest=rest, spread=INF, zero=_zero_of(value))


def _zero_of(weight: Value) -> Zero:
    """A weight that comes from an exponential, by steps that we cannot follow, may underflow."""
    if weight.node is None:
        return _zero_of(weight.args[0]) if weight.args else Zero.WEIGHT
    sources = walk(
        [weight.node], lambda n: () if op_of(n) in table.LAYERS else n.all_input_nodes, ""
    )
    for count, node in enumerate(sources):
        if op_of(node) in _MAY_UNDERFLOW or count > 64:
            return Zero.UNSURE
    return Zero.WEIGHT


def _leaf(value: Value) -> Scaled:
    if value.op is Op.SOFTMAX:
        return Scaled(log_probabilities(value))
    x = widened(value.args[0])
    if value.op is not Op.EXPM1:
        return Scaled(x if value.op is Op.EXP else Op.LOGSIGMOID(x))
    # expm1(x) is exp(x) * -expm1(-x), whose second factor cannot overflow for a positive x.
    is_large = x > 1
    near = formulas.stable_expm1(where(is_large, 0.0, x))
    rest = where(is_large, 1 - exp(-where(is_large, x, 1.0)), near)
    return Scaled(where(is_large, x, 0.0), rest=rest, spread=INF)


def _step(value: Value, operands: list[Scaled | Value]) -> Scaled:
    op, view = value.op, value.view
    if not operands:
        return _leaf(value)
    if op is Op.MUL:
        for mask, other in (operands, operands[::-1]):
            if isinstance(mask, Value) and isinstance(other, Scaled) and is_mask(mask):
                other = scaled.masked(other, ne(mask, 0))
                return other if mask.bounds.is_mask else scaled.product(other, _plain(mask))
    found = [x if isinstance(x, Scaled) else _plain(x) for x in operands]
    x, y = found[0], found[-1]
    is_zero = [isinstance(each, Value) and each.number == 0 for each in operands]
    if contraction := contraction_of(value):
        return sums.contracted(value, contraction, found)
    if scatter := scatter_of(value):
        added = sums.scattered(value, scatter, y)
        return added if is_zero[0] else sums.added(value, x, added)
    if op in (Op.MUL, Op.DIV):
        return scaled.product(x, y) if op is Op.MUL else scaled.quotient(x, y)
    if op is Op.NEG or (op is Op.SUB and is_zero[0]):
        return replace(y, rest=-y.rest)
    if op in (Op.ADD, Op.SUB):
        return y if is_zero[0] else x if is_zero[1] else sums.added(value, x, y, op)
    if op is Op.WHERE:
        return scaled.selected(value.args[0], x, y)
    if op is Op.CLAMP:
        floor = value.args[1].number
        return scaled.selected(scaled.as_number(x, view) < floor, scaled.constant(floor), x)
    if op in (Op.SUM, Op.MEAN):
        return sums.reduced(value, x)
    if op is Op.CUMSUM:
        return sums.running_sum(value, x)
    if op in (Op.PROD, Op.CUMPROD):
        return sums.multiplied_along(value, x)
    if op in MOVES:
        return x.mapped(lambda part: view.repeated(value, full_size(part, value.args[0])))
    if op in table.JOINS:
        return _joined(value, list(map(scaled.undivided, found)))
    if op is Op.DETACH:
        return x
    power = power_of(value)
    return scaled.power(x, power) if power else _to_a_tensor_power(x, value.args[1])


def _joined(value: Value, pieces: list[Scaled]) -> Scaled:
    view, join = value.view, torch.cat if value.op is Op.CAT else torch.stack

    def part(name: str) -> Number:
        parts = [getattr(piece, name) for piece in pieces]
        if all(isinstance(each, float) and each == parts[0] for each in parts):
            return float(parts[0])
        whole = [view.holder(each) for each in map(full_size, parts, value.args)]
        return view[view.insert(join, whole, value.dims[0])]

    spread, zero = max(x.spread for x in pieces), max(x.zero for x in pieces)
    return Scaled(part("exponent"), part("shift"), part("rest"), spread, zero)


def _to_a_tensor_power(x: Scaled, power: Value) -> Scaled:
    """A base of 0 or inf gives 0, 1 or inf, and no gradient."""
    if isinstance(x.rest, Value) or isinstance(x.divisor, Value):
        raise Refusal("the base of this power may be negative, and its exponent is not a constant")
    size = scaled.logarithm(x, power.view)
    power = scaled.as_tensor(power.view, 1.0) * power if power.op is Op.SCALAR else power
    is_infinite = eq(absolute(size), INF)
    extreme = where(ne(power, 0), detach(size) * detach(power), 0.0)
    return Scaled(where(is_infinite, extreme, where(is_infinite, 0.0, size) * power))
