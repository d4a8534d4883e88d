"""Rescales an expression of exponentials as exp(shift) * rest, with a rest that cannot overflow."""

import math
import operator
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from weakref import WeakKeyDictionary

import torch

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.maths import absolute, clamp, detach, eq, exp, log, log_softmax, ne, where
from fusepass.graph.normal import product
from fusepass.graph.refusals import LimitReached, epsilon_in_the_way
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.patterns import without_epsilon
from fusepass.rules.shared import formulas
from fusepass.rules.shared.formulas import Shift

_MOST_OPERATIONS = 128
_STRUCTURE = {Op.MUL, Op.DIV, Op.NEG, Op.ADD, Op.SUB, Op.SUM, Op.MEAN, Op.WHERE}
_STRUCTURE |= table.REARRANGEMENTS


class Part(Enum):
    """What an expression of exponentials may be made of, besides constants, masks and views."""

    EXP = auto()
    SOFTMAX = auto()
    SIGMOID = auto()
    ADDITION = auto()
    REDUCTION = auto()
    WEIGHT = auto()  # any other factor


@dataclass(frozen=True)
class Scaled:
    shift: Value
    rest: Value | None = None  # None stands for 1

    def logarithm(self) -> Value:
        return self.shift if self.rest is None else self.shift + log(self.rest)


@dataclass(frozen=True)
class _Survey:
    kinds: set[Part] | None
    size: int  # the operations that rescaling would visit, a shared one each time


_surveys: WeakKeyDictionary[Value, _Survey] = WeakKeyDictionary()


def parts_to_rescale(value: Value) -> set[Part] | None:
    """None if the expression cannot be rescaled."""
    return _survey(value).kinds


def _survey(value: Value) -> _Survey:
    """Each value is surveyed once, operands first, so an expression may be of any depth."""
    pending = [value.core]
    while value.core not in _surveys:
        last = pending[-1]
        operands = [arg.core for arg in last.args] if last.op in _STRUCTURE else []
        if unknown := [operand for operand in operands if operand not in _surveys]:
            pending.append(unknown[0])
            continue
        size = 1 + sum(_surveys[operand].size for operand in operands if _surveys[operand].kinds)
        _surveys[pending.pop()] = _Survey(_kinds(last), size)
    return _surveys[value.core]


def _kinds(value: Value) -> set[Part] | None:
    op = value.op
    if op in (Op.EXP, Op.SOFTMAX, Op.SIGMOID):
        return {Part[op.name]}
    if op not in _STRUCTURE:
        return None
    if op is Op.WHERE:
        kept = [arg for arg in value.args[1:] if arg.number != 0]
        return parts_to_rescale(kept[0]) if len(kept) == 1 else None
    parts = [parts_to_rescale(arg) for arg in value.args]
    found = set().union(*(part for part in parts if part))
    plain = [arg for arg, part in zip(value.args, parts, strict=True) if part is None]
    if not found:
        return None
    if _added_to_zero(value):
        return found
    if op in (Op.ADD, Op.SUB):
        return found | {Part.ADDITION} if all(arg.number for arg in plain) else None
    if op in (Op.SUM, Op.MEAN):
        is_supported = formulas.has_elements(value.args[0]) and (value.dims or value.shape is None)
        return found | {Part.REDUCTION} if is_supported else None
    if any(arg.op not in (Op.CONST, Op.SCALAR) and not arg.bounds.is_mask for arg in plain):
        return found | {Part.WEIGHT}
    return found


def _added_to_zero(value: Value) -> Value | None:
    """The other term of 0 + x, which is how Python's sum() starts."""
    terms = [arg for arg in value.args if arg.number != 0] if value.op is Op.ADD else []
    return terms[0] if len(terms) == 1 else None


def rescale(value: Value) -> Scaled:
    """Emit the rescaled form of an expression for which parts_to_rescale() is not None."""
    if _survey(value).size > _MOST_OPERATIONS:
        raise LimitReached(
            f"this expression of exponentials has more than {_MOST_OPERATIONS} operations, too "
            "many to rescale, so it still overflows above 88.7",
            "stack the exponents, and use torch.logsumexp or torch.softmax",
        )
    value = value.core
    op, args = value.op, value.args
    if op is Op.EXP:
        return Scaled(args[0])
    if op is Op.SIGMOID:
        return Scaled(Op.LOGSIGMOID(args[0]))
    if op is Op.SOFTMAX:
        return Scaled(log_probabilities(value))
    if op is Op.WHERE:
        mask, kept = (args[0], args[1]) if args[2].number == 0 else (~args[0], args[2])
        inner = rescale(kept)
        rest = inner.rest and where(mask, inner.rest, 0.0)
        return Scaled(where(mask, inner.shift, -math.inf), rest)
    if op in (Op.MUL, Op.DIV, Op.NEG):
        return _product(value)
    if term := _added_to_zero(value):
        return rescale(term)
    if op in (Op.ADD, Op.SUB):
        return _addition(value)
    if op in (Op.SUM, Op.MEAN):
        return _reduction(value)
    inner = _full_size(rescale(args[0]), args[0])
    repeated = value.view.repeated
    return Scaled(repeated(value, inner.shift), inner.rest and repeated(value, inner.rest))


def log_probabilities(softmax: Value) -> Value:
    x, dims = softmax.args[0], softmax.dims
    if "like" in softmax.params or softmax.params["dtype"] is not None and softmax.dtype is None:
        like = Shift(softmax.params.get("like", Shift.SOFTMAX))
        return formulas.shifted_log_softmax(x, dims=dims, like=like)
    if softmax.params["dtype"] == torch.float64:
        return log_softmax(x, dims[0], dtype=torch.float64)
    return log_softmax(x, dims[0])


def _product(value: Value) -> Scaled:
    parts = product(value)
    above = [rescale(f) for f in parts.factors if parts_to_rescale(f)]
    below = [rescale(f) for f in parts.divisors if parts_to_rescale(f)]
    shifts = [*(term.shift for term in above), *(-term.shift for term in below)]
    shift = reduce(operator.add, shifts)
    weights = [f for f in (*parts.constants, *parts.factors) if not parts_to_rescale(f)]
    divisors = [f for f in parts.divisors if not parts_to_rescale(f)]
    divisors += [term.rest for term in below if term.rest]
    weights += [term.rest for term in above if term.rest]
    if weights == parts.masks and not divisors and parts.sign > 0:
        for mask in weights:
            shift = where(ne(mask, 0), shift, -math.inf)
        return Scaled(shift)
    rest = reduce(operator.mul, weights, shift.apply("ones_like", shift * 1.0))
    rest = reduce(operator.truediv, divisors, rest)
    return Scaled(shift, rest if parts.sign > 0 else -rest)


def _full_size(scaled: Scaled, like: Value) -> Scaled:
    """Give both parts the shape of the expression, which a weight or a constant may have set."""

    def expanded(part: Value) -> Value:
        is_full = part.shape is not None and fakes.same_sizes(part.shape, like.shape or ())
        return part if is_full else like.apply("expand_as", part, like)

    return Scaled(expanded(scaled.shift), scaled.rest and expanded(scaled.rest))


def _log_magnitude(term: Scaled) -> Value:
    """About the logarithm of the term's magnitude, detached."""
    if term.rest is None:
        return detach(term.shift)
    size = clamp(log(absolute(detach(term.rest) * 1.0)), -80, 80)
    return where(eq(term.rest, 0), -math.inf, detach(term.shift) + size)


def relative(term: Scaled, shift: Value | float) -> Value:
    """The term divided by exp(shift). A zero weight does not meet an overflow."""
    exponent = formulas.as_logits(term.shift) - shift
    if term.rest is None:
        return exp(exponent)
    limit = math.log(torch.finfo(exponent.dtype or torch.float32).max) - 1e-3
    return term.rest * exp(where(eq(term.rest, 0) & (exponent > limit), -math.inf, exponent))


def _addition(value: Value) -> Scaled:
    if padded := without_epsilon(value):
        raise epsilon_in_the_way(padded[1], "torch.logsumexp and torch.logaddexp need no epsilon")
    terms = [rescale(arg) if parts_to_rescale(arg) else None for arg in value.args]
    present = [term for term in terms if term]
    maximum = reduce(Op.MAXIMUM, map(_log_magnitude, present))
    for arg, term in zip(value.args, terms, strict=True):
        if term is None:
            maximum = clamp(maximum, math.log(abs(arg.number)))
    shift = formulas.usable_shift(maximum, *(term.shift for term in present))
    if value.op is Op.SUB and all(term and term.rest is None for term in terms):
        # One of the two is 0, and the other keeps the digits that would cancel.
        a, b = (formulas.stable_expm1(term.shift - shift) for term in present)
    else:
        a, b = (
            relative(term, shift) if term else arg * exp(-shift)
            for arg, term in zip(value.args, terms, strict=True)
        )
    return Scaled(shift, value.apply(value.op, a, b))


def _reduction(value: Value) -> Scaled:
    term, dims = _full_size(rescale(value.args[0]), value.args[0]), list(value.dims)
    maximum = formulas.row_maximum(_log_magnitude(term), value.dims)
    shift = formulas.usable_shift(maximum, term.shift)
    keepdim = value.params["keepdim"]
    rest = value.apply(value.op, relative(term, shift), dims, keepdim=keepdim)
    if not keepdim:
        shift = formulas.squeezed(shift, value.dims)
    return Scaled(shift, rest)
