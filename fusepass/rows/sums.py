"""Sums along a row, in the earliest pass that their maths allows.

A summand that needs a softmax would have to wait for the row's maximum and normaliser. If it is
made of terms exp(x - max) * (u * (x - max) + v * (y - max) + anything known), per-row values aside,
it can run beside the maxima instead, and be corrected each time that they rise.
"""

import operator
from collections import Counter
from dataclasses import dataclass, replace
from functools import reduce

from fusepass.rows.expressions import (
    LENGTH,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Fn,
    at,
    call,
    equal,
    every,
    node,
    parts,
    product,
    selected,
    where,
)

# A running sum is not yet divided by its normaliser, and would overflow on logits of finfo.min.
_HEADROOM = 2.0**20
_MOST_TERMS = 16


class _NeedsAnotherPass(Exception):
    pass


@dataclass(frozen=True)
class _Term:
    """scale * exponentials * known * (a sum of multiples of shifted logits), where all hold."""

    scale: Expr = ONE
    conditions: tuple[Expr, ...] = ()
    exponentials: tuple[Expr, ...] = ()
    known: tuple[Expr, ...] = ()
    linear: Expr | None = None
    shift: Expr = ZERO  # what a rise of the tops adds to `linear`

    def __mul__(self, other: "_Term") -> "_Term":
        if self.linear and other.linear:
            raise _NeedsAnotherPass
        return _Term(
            self.scale * other.scale,
            tuple(dict.fromkeys(self.conditions + other.conditions)),
            self.exponentials + other.exponentials,
            self.known + other.known,
            self.linear or other.linear,
            self.shift + other.shift,
        )


def shifted(x: Expr) -> Expr:
    return node(Fn.SHIFTED, x, node(Fn.TOP, x))


def is_exponential(x: Expr) -> bool:
    return x.fn is Fn.EXP and x.args[0].fn is Fn.SHIFTED


def is_present(exponential: Expr) -> Expr:
    return ~equal(exponential, 0)


def scaled(x: Expr) -> tuple[Expr, Expr]:
    """(the per-row factors of a product, the rest of it)"""
    if not x.is_wide:
        return x, ONE
    if x.fn is Fn.NEG:
        scale, rest = scaled(x.args[0])
        return -scale, rest
    if x.fn is Fn.MUL:
        (a, left), (b, right) = map(scaled, x.args)
        return a * b, left * right
    return ONE, x


def row_sum(x: Expr) -> Expr:
    condition, inner = selected(x)
    conditions = parts(Fn.AND, condition)
    whole_rows = every(c for c in conditions if not c.is_wide)
    if whole_rows is not TRUE:
        return where(
            whole_rows, row_sum(where(every(c for c in conditions if c.is_wide), inner, 0)), 0
        )
    if label := next((c.args[0] for c in conditions if c.fn is Fn.IS_LABEL), None):
        return at(x, label)
    if not x.is_wide:
        return x * LENGTH
    scale, rest = scaled(inner)
    if scale is not ONE and (scale.fn is Fn.CONST or (condition is TRUE and scale.stage == 0)):
        return scale * row_sum(where(condition, rest, 0))
    try:
        terms = _merged(_terms(x, x.stage)) if x.stage else []
    except _NeedsAnotherPass:
        terms = []
    return reduce(operator.add, map(_total, terms)) if terms else node(Fn.SUM, x)


def _terms(x: Expr, stage: int) -> list[_Term]:
    """x as terms in which only the scale waits for the pass before `stage` to end."""
    if not x.is_wide:
        return [_Term(x)]
    if x.stage < stage:
        return [_Term(known=(x,))]
    if is_exponential(x):
        return [_Term(exponentials=(x,))]
    if x.fn is Fn.SHIFTED:
        return [_Term(linear=x, shift=node(Fn.DROP, x.args[1]))]
    condition, inner = selected(x)
    if x.fn is Fn.NEG:
        found = [_Term(-ONE) * term for term in _terms(x.args[0], stage)]
    elif x.fn in (Fn.ADD, Fn.SUB):
        found = _terms(x.args[0], stage) + _terms(
            x.args[1] if x.fn is Fn.ADD else -x.args[1], stage
        )
    elif x.fn is Fn.MUL:
        found = [a * b for a in _terms(x.args[0], stage) for b in _terms(x.args[1], stage)]
    elif inner is not x and all(
        c.stage < stage or _tests_presence(c) for c in parts(Fn.AND, condition)
    ):
        guard = _Term(conditions=tuple(parts(Fn.AND, condition)))
        found = [guard * term for term in _terms(inner, stage)]
    else:
        raise _NeedsAnotherPass
    if len(found) > _MOST_TERMS:
        raise _NeedsAnotherPass
    return found


def _tests_presence(condition: Expr) -> bool:
    test = condition.args[0] if condition.fn is Fn.NOT else ONE
    return test.fn is Fn.EQ and test.args[1] is ZERO and is_exponential(test.args[0])


def _constant_part(scale: Expr) -> tuple[float, tuple[Expr, ...]]:
    if scale.fn is Fn.CONST:
        return scale.value, ()
    if scale.fn not in (Fn.NEG, Fn.MUL):
        return 1, (scale,)
    found = [_constant_part(arg) for arg in scale.args] + [(-1, ())] * (scale.fn is Fn.NEG)
    return found[0][0] * found[1][0], found[0][1] + found[1][1]


def _merged(terms: list[_Term]) -> list[_Term]:
    """p * a - p * b is summed as p * (a - b). Apart, the two sums would cancel."""
    alike: dict[tuple[_Term, object], list[tuple[_Term, float, tuple[Expr, ...]]]] = {}
    for term in terms:
        if not all(e in term.exponentials for e in _tested(term)):
            raise _NeedsAnotherPass  # what is absent from a block may be present in the row
        if term.linear is None and term.exponentials and term.known:
            term = replace(term, linear=term.known[-1], known=term.known[:-1])
        constant, factors = _constant_part(term.scale)
        weight = _Term(ONE, term.conditions, term.exponentials, term.known)
        alike.setdefault((weight, term.linear and factors), []).append((term, constant, factors))
    merged = []
    for (weight, _), found in alike.items():
        common = Counter(found[0][2])
        for _, _, factors in found:
            common &= Counter(factors)
        scale = product(common.elements())
        if found[0][0].linear is None:
            rests = (product((Counter(f) - common).elements()) * c for _, c, f in found)
            merged.append(replace(weight, scale=scale * sum(rests, ZERO)))
            continue
        linear = sum(((term.linear or ZERO) * c for term, c, _ in found), ZERO)
        shift = sum((term.shift * c for term, c, _ in found if term.shift is not ZERO), ZERO)
        merged.append(replace(weight, scale=scale, linear=linear, shift=shift))
    return merged


def _tested(term: _Term) -> list[Expr]:
    return [c.args[0].args[0] for c in term.conditions if _tests_presence(c)]


def _total(term: _Term) -> Expr:
    weight = product((*term.exponentials, *term.known))
    # An exponential is 0 where it is absent, so alone it needs no test.
    needed = [c for c in term.conditions if term.known or not _tests_presence(c)]
    weights = where(every(needed), weight, 0)
    if not term.exponentials and term.linear is None:
        return term.scale * row_sum(weights)
    decay = product(call(Fn.EXP, node(Fn.DROP, e.args[0].args[1])) for e in term.exponentials)
    if term.linear is None:
        return term.scale * node(Fn.RUNNING, weights, decay, ZERO, ZERO)
    headroom = _HEADROOM if term.exponentials else 1
    summand = where(every(term.conditions), weight * (term.linear * (1 / headroom)), 0)
    shift, partner = ZERO, ZERO
    if term.shift is not ZERO:
        shift = term.shift * (1 / headroom)
        # Naming the shift keeps the weights' sum in this pass, where it has no decay to do so.
        partner = node(Fn.RUNNING, weights, decay, ZERO if term.exponentials else shift, ZERO)
    absorbs = int(bool(_tested(term)))
    total = node(Fn.RUNNING, summand, decay, shift, partner, value=absorbs)
    return term.scale * total * headroom
