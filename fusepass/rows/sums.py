"""Sums along a row, in the earliest pass that their maths allows.

A summand that needs a softmax would have to wait for the row's maximum and normaliser. One kind can
run beside the maxima instead, as in an online softmax: a single product of probabilities and at
most one other factor, which may be a sum of log-probabilities. When a maximum rises by d, such a
sum s becomes (s - d * w) * exp(-d), where w is the sum of the probabilities alone.

Every other summand is added up as it is written, in a pass of its own. a * (b + c) never becomes
a * b + a * c, which could cancel badly or give inf - inf.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from fusepass.rows import expressions as ex
from fusepass.rows.expressions import FALSE, LENGTH, ONE, TRUE, ZERO, Expr, Fn, call, node, where

# A running sum is not yet divided by the normaliser, and would overflow on logits of finfo.min. So
# it has a second copy that is this much smaller, which is read only if the first has overflowed.
_HEADROOM = 2.0**20


class _NeedsAnotherPass(Exception):
    pass


@dataclass(frozen=True)
class _Logs:
    """A sum of log-probabilities and of values that are already known: `wide + offset`."""

    wide: Expr = ZERO
    offset: Expr = ZERO  # per-row, such as the logarithm of a normaliser
    shift: Expr = ZERO  # what a rise of the maxima adds to `wide`
    terms: tuple[Expr, ...] = ()  # of both, without their signs and constant factors

    def __add__(self, other: "_Logs") -> "_Logs":
        sums = (self.wide + other.wide, self.offset + other.offset, self.shift + other.shift)
        return _Logs(*sums, self.terms + other.terms)

    def each(self, linear: Callable[[Expr], Expr]) -> "_Logs":
        fields = (self.wide, self.offset, self.shift)
        wide, offset, shift = (ZERO if x is ZERO else linear(x) for x in fields)
        return _Logs(wide, offset, shift, self.terms)


@dataclass(frozen=True)
class _Product:
    """scale * wide. The other fields say what the wide part is made of."""

    scale: Expr = ONE
    wide: Expr = ONE  # keeps its factors and selects in the order in which they were written
    exponentials: tuple[Expr, ...] = ()
    known: tuple[Expr, ...] = ()  # factors known from an earlier pass, other than masks of 0 and 1
    logs: tuple[tuple[Expr, _Logs], ...] = ()
    tested: tuple[Expr, ...] = ()  # the exponentials that a select tests for being other than 0
    selects_logs: Expr = TRUE  # the elements in which the selects keep `logs`

    def __mul__(self, other: "_Product") -> "_Product":
        # The exponentials go first, so that p * x and x * p are one Expr, which is summed once.
        wide = other.wide * self.wide if other.exponentials else self.wide * other.wide
        return _Product(
            self.scale * other.scale,
            wide,
            self.exponentials + other.exponentials,
            self.known + other.known,
            self.logs + other.logs,
            self.tested + other.tested,
            self.selects_logs & other.selects_logs,
        )

    def where(self, conditions: list[Expr]) -> "_Product":
        tested = tuple(c.args[0].args[0] for c in conditions if _tests_for_nonzero(c))
        others = ex.every(c for c in conditions if not _tests_for_nonzero(c))
        wide = self.wide
        for condition in (*map(is_present, tested), others):
            wide = where(condition, wide, 0)
        # If nothing is selected the sum must be 0, so 1 then replaces a scale that may be NaN.
        is_a_number = self.scale.number is not None and math.isfinite(self.scale.number)
        return replace(
            self,
            scale=self.scale if is_a_number else where(anywhere(others), self.scale, 1),
            wide=wide,
            tested=self.tested + tested,
            selects_logs=self.selects_logs & others if self.logs else TRUE,
        )

    def with_factors(self, substitutes: dict[Expr, Expr]) -> Expr:
        def substitute(x: Expr) -> Expr | None:
            return substitutes.get(x, None if x.fn in (Fn.MUL, Fn.WHERE) else x)

        return ex.substituted([self.wide], substitute)[0]


def shifted(x: Expr) -> Expr:
    return node(Fn.SHIFTED, x, node(Fn.SHIFT_MAX, x))


def is_exponential(x: Expr) -> bool:
    return x.fn is Fn.EXP and x.args[0].fn is Fn.SHIFTED


def is_present(exponential: Expr) -> Expr:
    return ~ex.equal(exponential, 0)


def is_of_ordinary_size(x: Expr) -> bool:
    """Whether a per-row value is made of constants, the row's length and softmax normalisers. Such
    factors can be multiplied in any order without overflow or underflow.
    """
    if x.fn is Fn.RUNNING:
        return is_exponential(x.args[0])
    if x.number is not None:
        return x.number == 0 or math.isnan(x.number) or 1e-12 < abs(x.number) < 1e12
    operands = x.args[1:] if x.fn is Fn.WHERE else x.args
    is_made_of_them = x.fn in (Fn.LENGTH, Fn.WHERE, Fn.NEG, Fn.MUL, Fn.DIV)
    return is_made_of_them and all(map(is_of_ordinary_size, operands))


def split_scale(x: Expr) -> tuple[Expr, Expr]:
    """Splits a product into its per-row factors of ordinary size, and the rest."""
    if not x.is_wide:
        return (x, ONE) if is_of_ordinary_size(x) else (ONE, x)
    if x.fn is Fn.NEG:
        scale, rest = split_scale(x.args[0])
        return -scale, rest
    if x.fn is Fn.MUL:
        (a, left), (b, right) = map(split_scale, x.args)
        return a * b, left * right
    if x.fn is Fn.DIV and not x.args[1].is_wide and is_of_ordinary_size(x.args[1]):
        scale, rest = split_scale(x.args[0])
        return scale / x.args[1], rest
    return ONE, x


def row_sum(x: Expr) -> Expr:
    x = ex.as_number(x)
    condition, inner = ex.selected(x)
    conditions = ex.parts(Fn.AND, condition)
    whole_rows = ex.every(c for c in conditions if not c.is_wide)
    if whole_rows is not TRUE:
        return where(
            whole_rows, row_sum(where(ex.every(c for c in conditions if c.is_wide), inner, 0)), 0
        )
    if label := next((c.args[0] for c in conditions if c.fn is Fn.IS_LABEL), None):
        return ex.at(x, label)
    if not x.is_wide:
        return x * LENGTH
    try:
        return _running_sum(_product(x, x.stage)) if x.stage else node(Fn.SUM, x)
    except _NeedsAnotherPass:
        return node(Fn.SUM, x)


def anywhere(condition: Expr) -> Expr:
    """Whether the condition holds for some element of the row."""
    return row_sum(condition) > 0 if condition.is_wide else condition


def _can_leave_the_sum(x: Expr) -> bool:
    """Most factors computed from the row must stay in: one may be huge to offset tiny terms."""
    return not x.is_wide and (x.stage == 0 or is_of_ordinary_size(x))


def _is_a_fixed_divisor(x: Expr) -> bool:
    return x.fn is Fn.LENGTH or (bool(x.number) and is_of_ordinary_size(x))


def _product(x: Expr, stage: int) -> _Product:
    """x as scale * wide, where wide can be computed while the maxima are still being found."""
    if _can_leave_the_sum(x):
        return _Product(x)
    if x.stage < stage:
        is_mask = x.fn is Fn.WHERE and set(x.args[1:]) == {ONE, ZERO}
        return _Product(wide=x, known=() if is_mask else (x,))
    if is_exponential(x):
        return _Product(wide=x, exponentials=(x,))
    if x.fn is Fn.NEG:
        return _Product(-ONE) * _product(x.args[0], stage)
    if x.fn is Fn.MUL:
        return _product(x.args[0], stage) * _product(x.args[1], stage)
    if x.fn is Fn.DIV and _is_a_fixed_divisor(x.args[1]):
        return _product(x.args[0], stage) * _Product(ONE / x.args[1])
    condition, inner = ex.selected(x)
    conditions = ex.parts(Fn.AND, condition)
    if inner is not x and all(c.stage < stage or _tests_for_nonzero(c) for c in conditions):
        return _product(inner, stage).where(conditions)
    logs = _logs(x, stage)
    # Eager rounds a log-probability to the size of its normaliser's logarithm, so summing the
    # offset separately loses nothing. z - z.amax() has no such rounding, so there it would.
    if logs.shift is ZERO:
        raise _NeedsAnotherPass
    return _Product(wide=x, logs=((x, logs),))


def _logs(x: Expr, stage: int) -> _Logs:
    if not x.is_wide:
        return _Logs(offset=x, terms=(x,))
    if x.stage < stage:
        return _Logs(x, terms=(x,))
    a, b = x.args[0], x.args[-1]
    if x.fn is Fn.SHIFTED:
        return _Logs(x, shift=node(Fn.MAX_DELTA, b), terms=(x,))
    if x.fn is Fn.NEG:
        return _logs(a, stage).each(Expr.__neg__)
    if x.fn in (Fn.ADD, Fn.SUB):
        return _logs(a, stage) + _logs(b if x.fn is Fn.ADD else -b, stage)
    if x.fn is Fn.MUL and a.fn is Fn.CONST:
        a, b = b, a
    if x.fn in (Fn.MUL, Fn.DIV) and b.number and is_of_ordinary_size(b):
        return _logs(a, stage).each(lambda part: call(x.fn, part, b))
    raise _NeedsAnotherPass


def _tests_for_nonzero(condition: Expr) -> bool:
    test = condition.args[0] if condition.fn is Fn.NOT else ONE
    return test.fn is Fn.EQ and test.args[1] is ZERO and is_exponential(test.args[0])


def _is_moderate(x: Expr) -> bool:
    """A finite logarithm is, whatever its operand."""
    if x.fn in (Fn.WHERE, Fn.NEG, Fn.ADD, Fn.SUB):
        return all(map(_is_moderate, x.args[1:] if x.fn is Fn.WHERE else x.args))
    return x.fn in (Fn.LOG, Fn.LOG1P) or (x.number is not None and abs(x.number) < 1e3)


def _fills_may_cancel(term: _Product, logs: _Logs) -> bool:
    """A fill such as finfo.min absorbs its normaliser. Where two such terms cancel, eager has 0,
    and so must not get the offset. That is harmless if the term's own exponential weighs it.
    """
    factors = (*term.exponentials, *(ex.selected(x)[1] for x in term.known))
    weighed = {x.args[0] for x in factors if x.fn is Fn.EXP}
    return sum(x not in weighed and not _is_moderate(x) for x in logs.terms) > 1


def _running_sum(term: _Product) -> Expr:
    if not set(term.tested) <= set(term.exponentials):
        # An exponential that ends up as 0 need not be 0 yet while the maximum is still rising.
        raise _NeedsAnotherPass
    # While only masked logits have been seen their exponential is 1, so a product of two factors
    # near finfo.min would overflow. One such factor is allowed.
    others = [*term.logs, *((x, _Logs(x)) for x in term.known if term.exponentials)]
    if len(others) > 1 or not (term.logs or term.exponentials):
        raise _NeedsAnotherPass
    decay = ex.product(
        call(Fn.EXP, node(Fn.MAX_DELTA, e.args[0].args[1])) for e in term.exponentials
    )
    # Where an exponential is 0 so is the product, so a sum of weights can drop the test for it.
    untested = {ex.equal(e, 0): FALSE for e in term.tested}
    if not others:
        return term.scale * node(Fn.RUNNING, term.with_factors(untested), decay, ZERO, ZERO)
    factor, logs = others[0]
    if _fills_may_cancel(term, logs):
        raise _NeedsAnotherPass
    # A running sum is in the pass of its operands. With no exponential, the shift is passed only to
    # put this sum in that of the maxima: its weight is 0, so it adds nothing.
    weights, shift = term.with_factors(untested | {factor: ONE}), logs.shift
    total_weight = node(Fn.RUNNING, weights, decay, ZERO if term.exponentials else shift, ZERO)
    offset = where(anywhere(term.selects_logs), logs.offset, 0)

    def total(multiplier: float) -> Expr:
        summand = term.with_factors({factor: logs.wide * multiplier})
        correction = (ZERO, ZERO) if shift is ZERO else (shift * multiplier, total_weight)
        found = node(Fn.RUNNING, summand, decay, *correction, absorbs_infinity=bool(term.tested))
        return found if offset is ZERO else found + total_weight * (offset * multiplier)

    rescued = term.scale * total(1 / _HEADROOM) * _HEADROOM
    return where(ex.is_finite(total(1)), term.scale * total(1), rescued)
