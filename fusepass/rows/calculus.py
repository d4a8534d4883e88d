"""Values of a row program, and their gradients.

A gradient is kept as terms, each a result's tangent times something that needs no tangent. So
where the backward would sum along the row, that sum is taken in the forward and saved, and what is
left of the backward is pointwise. A term also keeps its condition outside every slope that it
meets, which is why nothing that was discarded can turn it into NaN.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from fusepass.rows import expressions as ex
from fusepass.rows.expressions import ONE, TRUE, ZERO, Expr, Fn, call, equal, node, where
from fusepass.rows.sums import is_present, row_sum, scaled, shifted

_MOST_TERMS = 24
_serials = itertools.count()


@dataclass(frozen=True)
class Term:
    """tangent * scale * wide where it is live, and 0 elsewhere."""

    tangent: Expr
    scale: Expr = ONE
    wide: Expr = ONE
    live: Expr = TRUE

    def times(self, slope: Expr, live: Expr = TRUE) -> "Term":
        scale, wide = scaled(slope)
        return Term(self.tangent, self.scale * scale, self.wide * wide, self.live & live)

    def summed(self) -> "Term":
        conditions = ex.parts(Fn.AND, self.live)
        total = row_sum(where(ex.every(c for c in conditions if c.is_wide), self.wide, 0))
        return Term(
            self.tangent, self.scale * total, ONE, ex.every(c for c in conditions if not c.is_wide)
        )


Sends = Callable[[Term], Iterable[Term]]


@dataclass(eq=False)
class Traced:
    expr: Expr
    is_wide: bool
    sources: list[tuple["Traced", Sends]] = field(default_factory=list)
    is_input: bool = False  # and needs a gradient
    serial: int = field(default_factory=lambda: next(_serials))

    def __post_init__(self) -> None:
        self.sources = [pair for pair in self.sources if pair[0].is_differentiable]
        self.is_differentiable: bool = self.is_input or bool(self.sources)
        # Whether a gradient that arrives here has yet to be summed along the row.
        self.meets_a_sum: bool = any(
            source.meets_a_sum or source.is_wide != self.is_wide for source, _ in self.sources
        )

    def detached(self) -> "Traced":
        return Traced(self.expr, self.is_wide)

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
        return pointwise(ratio, (self, reciprocal), (other, -ratio * reciprocal))


def constant(x: ex.Operand) -> Traced:
    return Traced(ex.const(x), ex.const(x).is_wide)


def _spread(operand: Traced, is_wide: bool, sends: Sends) -> tuple[Traced, Sends]:
    """A per-row operand of a wide result gets the sum of its copies' gradients."""
    if operand.is_wide or not is_wide:
        return operand, sends
    return operand, lambda term: [each.summed() for each in sends(term)]


def pointwise(result: Expr, *slopes: tuple[Traced, Expr], live: Expr = TRUE) -> Traced:
    def times(slope: Expr) -> Sends:
        return lambda term: [term.times(ex.as_number(slope), live)]

    is_wide = result.is_wide or any(operand.is_wide for operand, _ in slopes)
    return Traced(result, is_wide, [_spread(x, is_wide, times(slope)) for x, slope in slopes])


def select(condition: Expr, a: Traced, b: Traced, guards: bool) -> Traced:
    """Unless it guards, it sends a gradient of 0 where it does not choose, as autograd does."""

    def chosen(live: Expr) -> Sends:
        def sends(term: Term) -> list[Term]:
            if guards:
                return [term.times(ONE, live)]
            tangent = term.tangent if live.is_wide else where(live, term.tangent, 0)
            return [Term(tangent, live=term.live).times(where(live, term.scale * term.wide, 0))]

        return sends

    condition = ex.as_boolean(condition)
    is_wide = condition.is_wide or a.is_wide or b.is_wide
    sources = [_spread(a, is_wide, chosen(condition)), _spread(b, is_wide, chosen(~condition))]
    return Traced(where(condition, a.expr, b.expr), is_wide, sources)


def total(x: Traced) -> Traced:
    return Traced(row_sum(x.expr), False, [(x, lambda term: [term])])


def pick(x: Traced, label: Expr, guards: bool) -> Traced:
    is_label = node(Fn.IS_LABEL, label)
    slope = (ONE, is_label) if guards else (ex.as_number(is_label), TRUE)
    return Traced(ex.at(x.expr, label), False, [(x, lambda term: [term.times(*slope)])])


def largest(x: Traced) -> Traced:
    """As amax: NaN if any element is, and ties share the gradient."""
    top = where(row_sum(ex.as_number(~equal(x.expr, x.expr))) > 0, math.nan, node(Fn.MAX, x.expr))
    ties = ex.as_number(equal(x.expr, top))
    return Traced(top, False, [(x, lambda term: [term.times(ties / row_sum(ties))])])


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
        counted = ~equal(x.expr, -math.inf) if guards and _has_slopes(x) else TRUE

        def through_normaliser(term: Term) -> Term:
            return term.summed().times(-p, counted)

        def of_probabilities(term: Term) -> list[Term]:
            own = term.times(p, present)
            return [own, through_normaliser(own)]

        # A row of -inf has no softmax, and its logsumexp a gradient of 0.
        share = e * where(equal(normaliser, 0), 0, ONE / normaliser) if guards else e / normaliser
        self.probabilities = Traced(p, True, [(x, of_probabilities)])
        logs = shifted(x.expr) - call(Fn.LOG, finite)
        self.logs = Traced(logs, True, [(x, lambda term: [term, through_normaliser(term)])])
        self.probabilities.meets_a_sum = self.logs.meets_a_sum = x.is_differentiable
        log_total = node(Fn.TOP, x.expr) + call(Fn.LOG, normaliser)
        self.log_total = Traced(log_total, False, [(x, lambda term: [term.times(share, counted)])])


def _has_slopes(x: Traced) -> bool:
    """Whether x is more than a constant multiple of an input."""
    return x.is_differentiable and scaled(x.expr)[1].fn is not Fn.LOAD or x.meets_a_sum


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


def gradients(results: list[Traced]) -> dict[Traced, Expr]:
    """For each input that the results send a gradient to."""
    pending: dict[Traced, list[Term]] = {}
    for index, result in enumerate(results):
        if result.is_differentiable:
            pending.setdefault(result, []).append(Term(node(Fn.TANGENT, value=index)))
    found = {}
    while pending:
        value = max(pending, key=lambda each: each.serial)
        terms = pending.pop(value)
        terms = _gathered(terms) if value.meets_a_sum else _collapsed(terms)
        if value.is_input:
            found[value] = sum(
                (where(t.live, t.tangent * t.scale * t.wide, 0) for t in terms), ZERO
            )
        for source, sends in value.sources:
            pending.setdefault(source, []).extend(new for term in terms for new in sends(term))
    return found


def _gathered(terms: list[Term]) -> list[Term]:
    """Like terms as one. Unlike ones too if there are many, or paths would multiply."""
    is_crowded = len(terms) > _MOST_TERMS
    gathered: dict[Term, Expr] = {}
    for term in terms:
        key = replace(term, scale=ONE, wide=ONE if is_crowded else term.wide)
        gathered[key] = gathered.get(key, ZERO) + term.scale * (term.wide if is_crowded else ONE)
    return [key.times(rest) for key, rest in gathered.items()]


def _collapsed(terms: list[Term]) -> list[Term]:
    """No sum lies ahead, so the tangents can go inside: one term for each condition."""
    scales: dict[tuple[Expr, Expr], Expr] = {}
    for term in terms:
        key = (term.live, term.wide)
        scales[key] = scales.get(key, ZERO) + term.tangent * term.scale
    sums: dict[Expr, Expr] = {}
    for (live, wide), scale in scales.items():
        sums[live] = sums.get(live, ZERO) + scale * wide
    return [Term(ONE, live=live).times(each) for live, each in sums.items()]
