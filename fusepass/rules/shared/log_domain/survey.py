"""What an expression of exponentials is made of, and whether it may leave its format.

The ranges only decide whether a repair is worth its cost, so they may assume that weights are of
ordinary size. The repair itself relies on none of them.
"""

import math
from dataclasses import dataclass, replace
from enum import Flag, auto

import torch

from fusepass.graph import table
from fusepass.graph.bounds import is_mask
from fusepass.graph.names import first_argument
from fusepass.graph.normal import is_constant, product
from fusepass.graph.table import INF, Op
from fusepass.graph.values import Value
from fusepass.graph.walking import walk
from fusepass.rules.shared.formulas import has_elements
from fusepass.rules.shared.log_domain.calls import (
    Contraction,
    contraction_of,
    scatter_of,
    triangle_of,
)
from fusepass.rules.shared.maxima import subtracted_maximum

MOVES = {*table.REARRANGEMENTS, Op.FLIP, Op.ROLL}
_KEEP_EXPONENTS = {*MOVES, Op.DETACH, Op.CAST, Op.NEG, Op.MUL, Op.DIV, Op.SUB, Op.GATHER, Op.AMAX}
_POWERS = {Op.SQRT: 0.5, Op.RSQRT: -0.5}
_HIGHEST_POWER = 64  # of a rest near 1, which must stay in range
_STEPS = {Op.MUL, Op.DIV, Op.ADD, Op.SUB, Op.NEG, Op.DETACH, *MOVES, *table.JOINS, *_POWERS}
_STEPS |= {Op.SUM, Op.MEAN, Op.CUMSUM, Op.PROD}


class Part(Flag):
    """What an expression may hold, besides constants, masks and views."""

    EXP = auto()
    SOFTMAX = auto()
    SIGMOID = auto()
    WEIGHT = auto()  # any other factor
    ADDITION = auto()
    REDUCTION = auto()
    OTHER_SUM = auto()  # a scatter, a running sum or a matrix product
    OTHER_STEP = auto()  # a power, a product along a dim, a clamp or a join


SUMS = Part.ADDITION | Part.REDUCTION | Part.OTHER_SUM


@dataclass(frozen=True)
class Form:
    parts: Part
    # The range of the logarithm, zeros aside.
    low: float = 0
    high: float = 0
    overflows: bool = False  # it may be computed from an overflow, even after its ratios' repair
    is_signed: bool = False
    divides: bool = False  # by an expression
    depth: int = 0  # the most sums that follow one another
    needs_repair: bool = False  # it is a ratio whose operands may leave the format
    is_repaired: bool = False  # it is, or is computed from, such a ratio

    def has(self, parts: Part) -> bool:
        return bool(self.parts & parts)


def operands_in(value: Value) -> tuple[Value, ...]:
    """Those through which an expression may go on. The others are read as they are."""
    op, args = value.op, value.args
    if op is Op.OPAQUE:
        if scatter := scatter_of(value):
            return scatter.base, scatter.source
        if node := triangle_of(value):
            return (value.view.read(first_argument(node), node),)
        found = contraction_of(value)
        return found.operands if found and found.is_small else ()
    if op is Op.WHERE:
        return args[1:]
    if op is Op.WEIGHT_OF_VANISHING_LOG:
        return args if all(map(weighs_its_own_exponent, value.params["logs"])) else ()
    return args[:1] if op in (Op.POW, Op.CLAMP) else args if op in _STEPS else ()


def weighs_its_own_exponent(factor: Value) -> bool:
    """Whether it is the `x` of a repaired `exp(x) * x`. That vanishes only at an `x` of -inf, and
    so never for an underflow.
    """
    if factor.core.op is not Op.VANISHING_LOG:
        return False
    x, weights = factor.core.args[0].behind(Op.DETACH), factor.core.params["weights"]
    exponents = (w.core.args[0].behind(Op.DETACH) for w in weights if w.core.op is Op.EXP)
    return any(exponent is x or product(exponent).sources == [x] for exponent in exponents)


def form_of(value: Value) -> Form | None:
    """None if it is no expression of exponentials. Each value is surveyed once, operands first."""
    forms: dict[Value, Form | None] = value.view.memos[__name__]
    pending = [value.core]
    while value.core not in forms:
        operands = [operand.core for operand in operands_in(pending[-1])]
        if unknown := [operand for operand in operands if operand not in forms]:
            pending.append(unknown[0])
            continue
        last, found = pending.pop(), [forms[operand] for operand in operands]
        form = _step(last, operands, found) if any(found) else _leaf(last)
        # The margin is for the length of a sum.
        may_overflow = form is not None and form.high > 0.9 * math.log(_limits(last).max)
        forms[last] = replace(form, overflows=True) if form and may_overflow else form
    return forms[value.core]


def steps_of(expression: Value) -> set[Value]:
    """The expression and those that it is made of, down to the exponentials."""

    def inward(step: Value) -> list[Value]:
        return [operand.core for operand in operands_in(step) if form_of(operand)]

    return set(walk([expression.core], inward, None))


def _limits(value: Value) -> torch.finfo:
    return torch.finfo(
        value.dtype if value.dtype and value.dtype.is_floating_point else torch.float32
    )


def may_leave_the_format(value: Value) -> bool:
    form = form_of(value)
    return form is not None and (form.overflows or form.low < math.log(_limits(value.core).tiny))


def large_product_of(value: Value) -> Contraction | None:
    """A product of exponentials that may leave the format, with too many terms to shift each one.
    In a longer expression it counts as a weight.
    """
    found = contraction_of(value.core)
    is_at_risk = found and not found.is_small and any(map(may_leave_the_format, found.operands))
    return found if is_at_risk else None


def power_of(value: Value) -> float | None:
    return value.args[1].number if value.op is Op.POW else _POWERS.get(value.op)


def _leaf(value: Value) -> Form | None:
    if value.op in (Op.SOFTMAX, Op.SIGMOID):
        low = min(value.args[0].bounds.low, 0) if value.op is Op.SIGMOID else -INF
        return Form(Part[value.op.name], low)
    if value.op not in (Op.EXP, Op.EXPM1):
        return None
    x = value.args[0]
    high = min(x.bounds.high, 0 if _maximum_under(value) else INF)
    if value.op is Op.EXPM1:
        return Form(Part.EXP | Part.ADDITION, 0, max(high, 0), is_signed=True)
    return Form(Part.EXP, x.bounds.low, high)


def _maximum_under(exponential: Value) -> Value | None:
    """The maximum, of a row or of a segment, that the user has taken out of the exponent."""
    x = exponential.args[0].core
    if x.op in (Op.MUL, Op.DIV) and (x.args[1].number or 0) > 0:
        x = x.args[0].core
    if found := subtracted_maximum(x) or subtracted_maximum(x, Op.LOGSUMEXP):
        return found
    found = x.args[1].behind(*MOVES, Op.DETACH) if x.op is Op.SUB else None
    scatter = found and scatter_of(found)
    if not scatter or scatter.reduce != "amax":
        return None
    return found if scatter.source.behind(Op.DETACH) is x.args[0].behind(Op.DETACH) else None


def _plain(value: Value) -> Form:
    number, is_signed = value.number, value.bounds.low < 0
    if number is not None:
        size = math.log(abs(number)) if number and math.isfinite(number) else 0
        return Form(Part(0), size, size, is_signed=is_signed)
    is_a_weight = not is_constant(value) and not value.bounds.is_mask
    return Form(Part.WEIGHT if is_a_weight else Part(0), is_signed=is_signed and is_a_weight)


def _merged(forms: list[Form], part: Part | None = None) -> Form:
    parts = part or Part(0)
    for form in forms:
        parts |= form.parts
    return Form(
        parts,
        min(form.low for form in forms),
        max(form.high for form in forms),
        any(form.overflows for form in forms),
        any(form.is_signed for form in forms),
        any(form.divides for form in forms),
        max(form.depth for form in forms) + bool(part and part & SUMS),
        is_repaired=any(form.is_repaired for form in forms),
    )


def _step(value: Value, operands: list[Value], found: list[Form | None]) -> Form | None:
    op, x = value.op, operands[0]
    forms = [form or _plain(operand) for operand, form in zip(operands, found, strict=True)]
    if contraction := contraction_of(value):
        return _contraction(value, contraction, forms, found)
    if op in (Op.MUL, Op.DIV):
        return _product(value, forms, found)
    if op in (Op.POW, *_POWERS):
        return _power(value, forms[0])
    is_negated = forms[-1].is_repaired and (op is Op.NEG or (op is Op.SUB and found[0] is None))
    may_be_negated = any(form.is_repaired and form.is_signed for form in forms)
    if is_negated or (may_be_negated and op in (Op.ADD, Op.SUB) and not all(found)):
        return None  # Only as an ordinary tensor is a share sure not to exceed 1.
    if op in (Op.NEG, Op.DETACH, Op.WEIGHT_OF_VANISHING_LOG, *MOVES) or triangle_of(value):
        return replace(_merged(forms), is_signed=forms[0].is_signed or op is Op.NEG)
    if op is Op.CLAMP:
        floor, has_ceiling = value.args[1].number, value.args[2].op is not Op.CONST
        has_ceiling |= value.args[2].number is not None
        if has_ceiling or not floor or not _limits(value).tiny <= floor < _limits(value).max:
            return None
        return replace(_merged(forms, Part.OTHER_STEP), low=max(forms[0].low, math.log(floor)))
    if op in table.REDUCTIONS or op in table.ROWWISE:
        is_supported = has_elements(x) and (value.dims or value.shape is None)
        return _along_dims(value, x, forms[0]) if is_supported else None
    if all(found) and _cancels_shared_terms(value, forms):
        return None
    # Any tensor could be a term too, but then every residual stream would be an expression.
    plain = [operand for operand, form in zip(operands, found, strict=True) if form is None]
    is_a_total = op in (Op.ADD, Op.SUB) and any(f and _is_a_positive_total(f) for f in found)
    if not is_a_total and not all(is_constant(term) or term.bounds.low >= 0 for term in plain):
        return None
    if not all(math.isfinite(term.number or 0) for term in plain):
        return None
    terms = [form for operand, form in zip(operands, forms, strict=True) if operand.number != 0]
    if op is Op.OPAQUE:
        return _scatter(value, terms)
    if op in table.JOINS and value.shape is None:
        return None
    if op not in (Op.ADD, Op.SUB):
        return _merged(terms, Part.OTHER_STEP if len(operands) > 2 or terms[1:] else None)
    form = _merged(terms, Part.ADDITION if len(terms) > 1 else None)
    is_signed = form.is_signed or op is Op.SUB
    return replace(form, low=max(term.low for term in terms), is_signed=is_signed)


def _cancels_shared_terms(value: Value, forms: list[Form]) -> bool:
    """As `e.cumsum(0) - e` and `p * e - q * e` do. They keep their digits only as they are
    written, since a sum has a shift of its own and a product rounds the sum of its exponents.
    """
    negates = value.op is Op.ADD and any(x.core.op is Op.NEG for x in value.args)
    if value.op is not Op.SUB and not negates:
        return False
    left, right = map(steps_of, value.args)
    has_a_sum = any(form.has(Part.REDUCTION | Part.OTHER_SUM) for form in forms)
    products = (x for x in left | right if x.op in (Op.MUL, Op.DIV) or contraction_of(x))
    adds_exponents = any(all(map(form_of, operands_in(x))) for x in products)
    return (has_a_sum or adds_exponents) and not _sources(left).isdisjoint(_sources(right))


def _sources(steps: set[Value]) -> set[Value]:
    """The tensors whose elements are the exponents, however those are moved or scaled."""

    def source(x: Value) -> Value:
        x = x.behind(*MOVES, Op.DETACH, Op.NEG)
        is_scaled = x.op in (Op.MUL, Op.DIV) and not x.args[1].shape
        return source(x.args[0]) if is_scaled else x

    return {source(step.args[0]) for step in steps if not operands_in(step)}


def may_share_exponents(a: Value, b: Value) -> bool:
    """Whether a term of one may be a term of the other, even if it is picked or joined first."""

    def inward(x: Value) -> list[Value]:
        count = len(x.args) if x.op in (*table.JOINS, Op.WHERE) else x.op in _KEEP_EXPONENTS
        return [arg.core for arg in x.args[:count] if not is_constant(arg) and not is_mask(arg)]

    def behind(side: Value) -> set[Value]:
        exponents = (x.args[0].core for x in steps_of(side) if form_of(x) and not operands_in(x))
        return set(walk(exponents, inward, None))

    return not behind(a).isdisjoint(behind(b))


def _multiplied(value: Value, forms: list[Form], found: list[Form | None], form: Form) -> Form:
    """A product needs a repair if a quotient in it may overflow while another factor underflows."""
    lows, highs = [each.low for each in forms], [each.high for each in forms]
    needs_repair = sum(map(bool, found)) > 1 and form.divides and form.overflows
    needs_repair &= form.has(SUMS | Part.SOFTMAX) and form.has(Part.EXP | Part.SOFTMAX)
    # What underflows in a repaired ratio counts again in a later one, whatever its epsilon.
    needs_repair |= value.op is Op.DIV and forms[1].is_repaired and bool(found[0])
    # A weight over an overflow is a finite 0, which a repair beside it would let pass for right.
    is_over_a_sum = value.op is Op.DIV and forms[1].has(Part.REDUCTION | Part.OTHER_SUM)
    needs_repair |= is_over_a_sum and forms[1].overflows
    form = replace(form, is_repaired=form.is_repaired or needs_repair)
    low, high = -INF if -INF in lows else sum(lows), INF if INF in highs else sum(highs)
    overflows = form.overflows and not needs_repair
    return replace(form, low=low, high=high, overflows=overflows, needs_repair=needs_repair)


def _product(value: Value, forms: list[Form], found: list[Form | None]) -> Form | None:
    (a, b), form = value.args, _merged(forms)
    if any(x.number is not None and not (x.number and math.isfinite(x.number)) for x in (a, b)):
        return None
    if value.op is Op.DIV:
        if _is_a_weighted_mean(forms[1]):
            return None
        forms = [forms[0], replace(forms[1], low=-forms[1].high, high=-forms[1].low)]
        if found[1]:
            form = replace(form, divides=True, overflows=form.overflows or may_leave_the_format(b))
    form = _multiplied(value, forms, found, form)
    return replace(form, high=0) if value.op is Op.DIV and is_a_share(a, b) else form


def is_a_share(a: Value, b: Value) -> bool:
    """Whether b is a sum of the elements of a, perhaps with an epsilon."""
    b = b.behind(*MOVES, Op.CLAMP)
    if b.op is Op.ADD and any(map(is_constant, b.args)):
        b = b.args[is_constant(b.args[0])].behind(*MOVES)
    scatter = scatter_of(b)
    terms = scatter.source if scatter else b.args[0] if b.op in (Op.SUM, Op.MEAN) else None
    return terms is not None and terms.core is a.core


def _is_a_positive_total(form: Form) -> bool:
    return form.has(Part.REDUCTION | Part.OTHER_SUM) and form.overflows and not form.is_signed


def _is_a_weighted_mean(form: Form) -> bool:
    """As attention gives. It is an ordinary activation, and dividing by its norm is no ratio."""
    return form.is_signed and form.has(Part.OTHER_SUM) and not form.has(Part.EXP)


def _power(value: Value, base: Form) -> Form | None:
    power, form = power_of(value), _merged([base], Part.OTHER_STEP)
    if power is None:
        is_bare = not base.has(SUMS | Part.WEIGHT) and not base.is_signed
        return replace(form, low=-INF, high=base.high and INF) if is_bare else None
    if not 0 < abs(power) <= _HIGHEST_POWER or _is_a_weighted_mean(base):
        return None
    low, high = sorted((base.low * power, base.high * power))
    form = replace(form, low=low, high=high, divides=form.divides or power < 0)
    return replace(form, needs_repair=base.is_repaired and 0 < power < 1)  # It lifts an underflow.


def _along_dims(value: Value, x: Value, term: Form) -> Form | None:
    if value.op is Op.PROD:
        low, high = -INF if term.low < 0 else 0, INF if term.high > 0 else 0
        form = replace(_merged([term], Part.OTHER_STEP), low=low, high=high)
        return form if value.shape is not None else None
    if value.op is Op.CUMSUM:
        return _merged([term], Part.OTHER_SUM)
    peak = x if x.op is Op.SOFTMAX else _maximum_under(x) if x.op is Op.EXP else None
    has_its_peak = peak is not None and peak.op is not Op.OPAQUE
    has_its_peak = has_its_peak and peak is not None and set(peak.dims) <= set(value.dims)
    form = _merged([term], Part.REDUCTION)
    return replace(form, low=0) if has_its_peak else form


def _scatter(value: Value, terms: list[Form]) -> Form | None:
    scatter = scatter_of(value)
    assert scatter is not None
    is_a_sum = scatter.reduce == "sum" and scatter.includes_base
    if not is_a_sum and (scatter.base.number != 0 or scatter.reduce not in ("sum", "mean")):
        return None
    source = scatter.source.core
    if form_of(source) is None and source.number is not None:
        return None
    peak = _maximum_under(source) if source.op is Op.EXP else None
    low = 0 if peak is not None and peak.op is Op.OPAQUE else terms[0].low
    return replace(_merged(terms, Part.OTHER_SUM), low=low)


def _contraction(
    value: Value, contraction: Contraction, forms: list[Form], found: list[Form | None]
) -> Form | None:
    if any(operand.number == 0 for operand in contraction.operands):
        return None
    part = Part.OTHER_SUM if contraction.summed else Part.OTHER_STEP
    return _multiplied(value, forms, found, _merged(forms, part))
