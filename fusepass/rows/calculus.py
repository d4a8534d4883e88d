"""Values of a row program, and their gradients.

A gradient is kept as terms, each a per-row factor that holds the tangent, times something that
needs no tangent. So where the backward would sum along the row, that sum is taken in the forward
and saved, and what is left of the backward is pointwise. A term also keeps its condition outside
every slope that it meets, which is why nothing that was discarded can turn it into NaN.

`guards` says throughout whether that repair is allowed. Without it, what is not selected gets a
gradient of 0, which goes on to meet the slopes behind it, as in autograd.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from fusepass.graph.refusals import Refusal
from fusepass.rows import expressions as ex
from fusepass.rows.expressions import FALSE, ONE, TRUE, ZERO, Expr, Fn, call, equal, node, where
from fusepass.rows.sums import (
    anywhere,
    is_of_ordinary_size,
    is_present,
    row_sum,
    shifted,
    split_scale,
)

# A tangent of 0 that does not mean "discarded" arrives as this, or as the sum of a few of these.
LIVE_ZERO = 2.0**-126
_MOST_TERMS = 64
_serials = itertools.count()


@dataclass(frozen=True)
class Term:
    """scale * wide where it is live, and 0 elsewhere."""

    scale: Expr
    wide: Expr = ONE
    live: Expr = TRUE
    # The elements that selects have let through. Even a scale of NaN does not reach the others.
    selected: Expr = TRUE
    comes_from_nan: Expr = FALSE  # the rows in which the result that sent it is NaN

    def times(self, slope: Expr, live: Expr = TRUE) -> "Term":
        slope, term = ex.as_number(slope), replace(self, live=self.live & live)
        if slope.fn is Fn.NEG:
            slope, term = slope.args[0], replace(term, scale=-term.scale)
        # A small constant may be what keeps the product in range when the next slope is huge.
        is_small = term.wide is not ONE and 0 < abs(slope.number or 0) < 0.25
        # A select keeps the scale from what it leaves out, but not the slopes that lie behind it.
        is_a_number = slope.number is not None and math.isfinite(slope.number)
        must_reach_all = not is_a_number and not term.selects_are_guarded
        if slope.is_wide or is_small or must_reach_all:
            return replace(term, wide=_times(term.wide, slope))
        return replace(term, scale=_times(term.scale, slope))

    def where(self, condition: Expr, guards: bool) -> "Term":
        term = replace(self, selected=self.selected & condition) if condition.is_wide else self
        if guards:
            return replace(term, live=self.live & condition)
        if condition.is_wide:
            return replace(term, wide=where(condition, self.wide, 0))
        wide = ONE if self.wide is ONE else where(condition, self.wide, 0)
        return replace(term, scale=where(condition, self.scale, 0), wide=wide)

    def summed(self, guards: bool, present: Expr = TRUE) -> "Term":
        """Over the elements that are `present`. A NaN result may owe its NaN to one that is not."""
        conditions = ex.parts(Fn.AND, self.live)
        live = ex.every(c for c in conditions if c.is_wide)
        total, of_present = (row_sum(where(each, self.wide, 0)) for each in (live, live & present))
        whole_rows = ex.every(c for c in conditions if not c.is_wide)
        term = replace(self, wide=ONE, live=whole_rows, selected=TRUE)
        total = where(self.comes_from_nan, total, of_present)
        # A select that was no guard sends a 0, which must still meet a NaN behind it.
        guarded = ex.every(c for c in ex.parts(Fn.AND, self.selected) if c in conditions)
        if guards and not self.selects_are_guarded:
            term, guards = term.where(anywhere(guarded), guards), False
        return term.where(anywhere(self.selected), guards).times(total)

    @property
    def selects_are_guarded(self) -> bool:
        return set(ex.parts(Fn.AND, self.selected)) <= {TRUE, *ex.parts(Fn.AND, self.live)}

    @property
    def elements(self) -> Expr:
        """Where it is live."""
        scale = self.scale if self.selects_are_guarded else where(self.selected, self.scale, 0)
        return scale * self.wide


def _times(gradient: Expr, slope: Expr) -> Expr:
    """A slope of 1 / x divides, as in autograd. The reciprocal of a tiny x would overflow."""
    is_reciprocal = slope.fn is Fn.DIV and slope.args[0] is ONE
    return gradient / slope.args[1] if is_reciprocal else gradient * slope


Sends = Callable[[Term], Iterable[Term]]


@dataclass(eq=False)
class Traced:
    expr: Expr
    is_wide: bool
    sources: list[tuple["Traced", Sends]] = field(default_factory=list)
    is_input: bool = False  # and needs a gradient
    # Elsewhere a select keeps every gradient from the inputs, even one that is inf or NaN.
    passes_gradient: Expr = TRUE
    serial: int = field(default_factory=lambda: next(_serials))

    def __post_init__(self) -> None:
        self.sources = [pair for pair in self.sources if pair[0].is_differentiable]
        self.is_differentiable: bool = self.is_input or bool(self.sources)
        if not self.is_differentiable:
            self.passes_gradient = FALSE
        # Whether a gradient that arrives here has yet to be summed along the row.
        self.meets_a_sum: bool = any(
            source.meets_a_sum or source.is_wide != self.is_wide for source, _ in self.sources
        )

    def detached(self) -> "Traced":
        return Traced(self.expr, self.is_wide)

    def as_number(self) -> "Traced":
        return Traced(ex.as_number(self.expr), self.is_wide) if self.expr.is_boolean else self

    def __add__(self, other: "Traced") -> "Traced":
        return pointwise(self.expr + other.expr, (self, ONE), (other, ONE))

    def __sub__(self, other: "Traced") -> "Traced":
        return pointwise(self.expr - other.expr, (self, ONE), (other, -ONE))

    def __neg__(self) -> "Traced":
        return pointwise(-self.expr, (self, -ONE))

    def __mul__(self, other: "Traced") -> "Traced":
        return pointwise(self.expr * other.expr, (self, other.expr), (other, self.expr))

    def __truediv__(self, other: "Traced") -> "Traced":
        ratio, reciprocal = self.expr / other.expr, ONE / other.expr
        return _combined(
            ratio,
            (self, lambda term: [term.times(reciprocal)]),
            (other, lambda term: [term.times(-ratio).times(reciprocal)]),
        )


def constant(x: ex.Operand) -> Traced:
    return Traced(ex.const(x), ex.const(x).is_wide)


def _combined(result: Expr, *sources: tuple[Traced, Sends], is_wide: bool = False) -> Traced:
    """A per-row operand of a wide result gets the sum of its copies' gradients."""
    is_wide = is_wide or result.is_wide or any(operand.is_wide for operand, _ in sources)

    def spread(operand: Traced, sends: Sends) -> tuple[Traced, Sends]:
        if operand.is_wide or not is_wide:
            return operand, sends
        return operand, lambda term: [each.summed(guards=False) for each in sends(term)]

    passes = ex.some(operand.passes_gradient for operand, _ in sources)
    return Traced(result, is_wide, [spread(*source) for source in sources], passes_gradient=passes)


def along_the_row(x: Traced) -> Traced:
    """A value such as t ** 0 folds to a constant, and still counts once for each column."""
    return x if x.is_wide else _combined(x.expr, (x, lambda term: [term]), is_wide=True)


def pointwise(result: Expr, *slopes: tuple[Traced, Expr], live: Expr = TRUE) -> Traced:
    def times(slope: Expr) -> Sends:
        return lambda term: [term.times(slope, live)]

    return _combined(result, *((operand, times(slope)) for operand, slope in slopes))


def vanishing(result: Expr, logarithm: Traced, weights: list[Expr], live: Expr) -> Traced:
    """A logarithm that sends no gradient back where it is not `live`, because a weight is 0.
    That 0 does not stop a NaN or an infinity that another factor of the gradient brings.
    """

    def other_factors(x: Expr) -> list[Expr]:
        if x in weights or x.fn not in (Fn.MUL, Fn.DIV, Fn.NEG):
            return [] if x in weights else [x]
        if x.fn is Fn.DIV:
            return [*other_factors(x.args[0]), ONE / x.args[1]]
        return [factor for arg in x.args for factor in other_factors(arg)]

    def sends(term: Term) -> list[Term]:
        finite = (ex.is_finite(x) for x in other_factors(term.wide) if not is_of_ordinary_size(x))
        return [term.times(ONE, live | ~ex.every(finite))]

    return _combined(result, (logarithm, sends))


def selective(result: Expr, *slopes: tuple[Traced, Expr, Expr], live: Expr) -> Traced:
    """As `pointwise`, with a condition for each operand outside which autograd sends it a 0."""

    def times(slope: Expr, condition: Expr) -> Sends:
        return lambda term: [term.where(condition, guards=False).times(slope, live)]

    return _combined(result, *((x, times(slope, condition)) for x, slope, condition in slopes))


def choice(result: Expr, *slopes: tuple[Traced, Expr], guards: bool) -> Traced:
    """A clamp or a maximum: an operand whose slope is 0 is not chosen. A clamp sends a 0 back to
    a NaN too, but that is no guard: as in eager, it meets the slopes behind it.
    """

    def times(slope: Expr) -> Sends:
        has_a_slope = ex.as_boolean(slope)
        is_live = has_a_slope | ex.is_nan(result) if guards else TRUE
        return lambda term: [term.where(has_a_slope, False).where(is_live, True).times(slope)]

    return _combined(result, *((operand, times(slope)) for operand, slope in slopes))


def select(condition: Expr, a: Traced, b: Traced, guards: bool) -> Traced:
    condition = ex.as_boolean(condition)
    result = _combined(
        where(condition, a.expr, b.expr),
        (a, lambda term: [term.where(condition, guards)]),
        (b, lambda term: [term.where(~condition, guards)]),
        is_wide=condition.is_wide,
    )
    if a.passes_gradient is not b.passes_gradient:
        result.passes_gradient = (condition & a.passes_gradient) | (~condition & b.passes_gradient)
    return result


def kept_live(x: Traced) -> Traced:
    """What the operator of that name does to a tangent."""

    def sends(term: Term) -> list[Term]:
        is_marked = ~ex.is_finite(x.expr) & equal(term.scale, 0)
        return [replace(term, scale=where(is_marked, LIVE_ZERO, term.scale))]

    return _combined(x.expr, (x, sends))


def rounded(x: Traced, rounding: Expr) -> Traced:
    """`rounding` is x in a narrower dtype. Its gradient stays in float32."""
    return x if rounding is x.expr else pointwise(rounding, (x, ONE))


def total(x: Traced) -> Traced:
    passes = anywhere(x.passes_gradient)
    return Traced(row_sum(x.expr), False, [(x, lambda term: [term])], passes_gradient=passes)


def pick(x: Traced, label: Expr, guards: bool) -> Traced:
    is_label, passes = node(Fn.IS_LABEL, label), ex.at(x.passes_gradient, label)
    sources: list[tuple[Traced, Sends]] = [(x, lambda term: [term.where(is_label, guards)])]
    return Traced(ex.at(x.expr, label), False, sources, passes_gradient=passes)


def largest(x: Traced, guards: bool) -> Traced:
    """As amax: NaN if any element is, and ties share the gradient."""
    maximum = where(anywhere(ex.is_nan(x.expr)), math.nan, node(Fn.MAX, x.expr))
    is_maximum = equal(x.expr, maximum)
    live = is_maximum | ex.is_nan(maximum) if guards else TRUE

    def sends(term: Term) -> list[Term]:
        return [term.times(ONE / row_sum(is_maximum)).times(is_maximum, live)]

    return Traced(maximum, False, [(x, sends)])


class Softmax:
    """A softmax and its relatives, which share one exponential for each element.

    With `guards`, a logit of -inf is absent: it sends no gradient back, whatever slope it meets.
    """

    def __init__(self, x: Traced, guards: bool) -> None:
        self.exponential = e = call(Fn.EXP, shifted(x.expr))
        normaliser = row_sum(e)
        finite = where(normaliser < math.inf, normaliser, math.nan)  # +inf spoils the whole row
        p = e * (ONE / finite)
        present = is_present(e) if guards else TRUE
        counted = ~equal(x.expr, -math.inf) if guards and has_slopes(x) else TRUE

        def through_normaliser(term: Term, present: Expr = TRUE) -> Term:
            return term.summed(guards, present).times(-p, counted)

        def of_probabilities(term: Term) -> list[Term]:
            return [term.times(p, present), through_normaliser(term.times(p), present)]

        # A row of -inf has no softmax, and its logsumexp a gradient of 0.
        share = e * where(equal(normaliser, 0) if guards else FALSE, 0, ONE / normaliser)
        self.probabilities = Traced(p, True, [(x, of_probabilities)])
        logs = shifted(x.expr) - call(Fn.LOG, finite)
        self.logs = Traced(logs, True, [(x, lambda term: [term, through_normaliser(term)])])
        self.probabilities.meets_a_sum = self.logs.meets_a_sum = x.is_differentiable
        log_total = node(Fn.SHIFT_MAX, x.expr) + call(Fn.LOG, normaliser)
        self.log_total = Traced(log_total, False, [(x, lambda term: [term.times(share, counted)])])


def has_slopes(x: Traced) -> bool:
    """Whether x is more than a constant multiple of an input."""
    return x.is_differentiable and split_scale(x.expr)[1].fn is not Fn.LOAD or x.meets_a_sum


def log(x: Traced) -> Traced:
    return pointwise(call(Fn.LOG, x.expr), (x, ONE / x.expr))


def log_add_exp(a: Traced, b: Traced, guards: bool) -> Traced:
    difference = where(equal(a.expr, b.expr), 0, a.expr - b.expr)
    small = call(Fn.EXP, -call(Fn.ABS, difference))
    result = where(difference < 0, b.expr, a.expr) + call(Fn.LOG1P, small)
    larger = ONE / (small + 1)
    if not guards:
        larger = where(equal(a.expr, b.expr), larger + (a.expr - b.expr), larger)  # inf - inf
    shares = [where(difference < 0, *pair) * larger for pair in ((small, ONE), (ONE, small))]
    present = ~equal(result, -math.inf) if guards else TRUE
    return pointwise(result, (a, shares[0]), (b, shares[1]), live=present)


def gradients(results: list[Traced], guards: bool) -> dict[Traced, Expr]:
    """For each input that the results send a gradient to. With `guards`, a result whose tangent is
    0 counts as discarded further on.
    """
    pending: dict[Traced, list[Term]] = {}
    for index, result in enumerate(results):
        if result.is_differentiable:
            tangent = node(Fn.TANGENT, slot=index)
            is_mark = ~ex.is_finite(result.expr) & (call(Fn.ABS, tangent) < 64 * LIVE_ZERO)
            first = Term(tangent)
            if guards:
                first = Term(
                    where(is_mark, 0, tangent),
                    live=ex.as_boolean(tangent),
                    comes_from_nan=ex.is_nan(result.expr),
                )
            pending.setdefault(result, []).append(first)
    found = {}
    while pending:
        value = max(pending, key=lambda each: each.serial)
        terms = _gathered(pending.pop(value))
        terms = terms if value.meets_a_sum else _collapsed(terms)
        if value.is_input:
            found[value] = sum((where(t.live, t.elements, 0) for t in terms), ZERO)
        for source, sends in value.sources:
            pending.setdefault(source, []).extend(new for term in terms for new in sends(term))
    return found


def _gathered(terms: list[Term]) -> list[Term]:
    """Terms that differ only in their per-row factor, as one."""
    scales: dict[Term, Expr] = {}
    for term in terms:
        key = replace(term, scale=ONE)
        scales[key] = scales.get(key, ZERO) + term.scale
    if len(scales) > _MOST_TERMS:
        raise Refusal("its gradient has too many terms for one kernel")
    return [replace(key, scale=scale) for key, scale in scales.items()]


def _collapsed(terms: list[Term]) -> list[Term]:
    """No sum lies ahead, so the tangents can go inside: one term for each condition."""
    sums: dict[Expr, Expr] = {}
    for term in terms:
        sums[term.live] = sums.get(term.live, ZERO) + term.elements
    return [
        Term(ONE, each, live) if each.is_wide else Term(each, live=live)
        for live, each in sums.items()
    ]
