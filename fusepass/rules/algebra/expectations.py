"""Reads sums over softmaxes as expectations, and emits them from per-row sums.

With a = t - max(t), b = s - max(s), Za = sum(exp(a)) and Zb = sum(exp(b)):

    sum(softmax(t) * (u * log_softmax(t) + v * log_softmax(s)))
        = sum(exp(a) * (u * a + v * b)) / Za - u * log(Za) - v * log(Zb)

All three sums share one pass. Autograd's backward of this form has no reduction: it is one
pointwise pass from the saved per-row scalars.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from fusepass._torch import fakes
from fusepass.graph.editor import HALVES
from fusepass.graph.maths import detach, eq, log, total, where
from fusepass.graph.normal import product, rebuilt, terms
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.rules.algebra import formulas
from fusepass.rules.algebra.formulas import Shift
from fusepass.rules.algebra.xlogy import reduced

# The sum is not yet divided by Za, and would overflow on logits filled with finfo.min.
_HEADROOM = 2.0**24


@dataclass(frozen=True)
class Logits:
    """The input of a softmax or log_softmax. No gradient reaches it if it is frozen."""

    source: Value
    frozen: bool
    dims: formulas.Dims
    like: Shift = Shift.SOFTMAX

    def value(self) -> Value:
        x = detach(self.source) if self.frozen else formulas.as_logits(self.source)
        return x.apply("to", x, x.view.precision) if x.dtype in HALVES else x


def _logits(value: Value, op: Op) -> Logits | None:
    inner = value.behind(Op.DETACH)
    if op is Op.SOFTMAX and inner.op is Op.EXP:
        inner, op = inner.args[0].behind(Op.DETACH), Op.LOG_SOFTMAX
    if inner.op != op or inner.shape is None or not formulas.has_elements(inner):
        return None
    like = Shift(inner.params.get("like", Shift.SOFTMAX))
    return Logits(inner.args[0].behind(Op.DETACH), not value.differentiable, inner.dims, like)


def _term(value: Value) -> Logits | None:
    return _logits(value, Op.LOG_SOFTMAX)


@dataclass(frozen=True)
class Expectation:
    """The sum along each row of softmax(weights) times a signed sum of log_softmaxes."""

    weights: Logits
    terms: list[tuple[int, Logits]]

    def rows(self) -> Value:
        everyone = dict.fromkeys([self.weights, *(logits for _, logits in self.terms)])
        rows = {logits: _Row.shifted(logits) for logits in everyone}
        inside = _signed_sum(
            [(sign, rows[logits].exponent * (1 / _HEADROOM)) for sign, logits in self.terms]
        )
        offset = _signed_sum([(sign, log(rows[logits].normaliser)) for sign, logits in self.terms])
        return rows[self.weights].mean_of(inside) - offset


@dataclass(frozen=True)
class _Row:
    exponent: Value
    e: Value
    normaliser: Value
    dims: list[int]

    @classmethod
    def shifted(cls, logits: Logits) -> "_Row":
        x = logits.value()
        shift, e, normaliser = formulas.shifted_exponentials(x, logits.dims, logits.like)
        return cls(x - shift, e, normaliser, list(logits.dims))

    def mean_of(self, values: Value) -> Value:
        weighted = self.e * where(eq(self.e, 0), 0.0, values)
        return total(weighted, self.dims, keepdim=True) / self.normaliser * _HEADROOM


def _signed_sum(terms: list[tuple[int, Value]]) -> Value:
    return reduce(operator.add, (term if sign > 0 else -term for sign, term in terms))


def _expectation(
    weights: Logits | None, terms: list[tuple[int, Logits | None]]
) -> Expectation | None:
    plain = [(sign, term) for sign, term in terms if isinstance(term, Logits)]
    if weights is None or not plain or len(terms) > 2 or len(plain) < len(terms):
        return None
    for _, logits in plain:
        shapes = (logits.source.shape or (), weights.source.shape or ())
        is_aligned = logits.dims == weights.dims and fakes.same_sizes(*shapes)
        if logits.source.bounds.hides_a_pole or not is_aligned:
            return None
    return Expectation(weights, plain)


@dataclass(frozen=True)
class RowSum:
    """A value that is linear in an expectation. `finish` makes it from the expectation's rows."""

    expectation: Expectation
    finish: Callable[[Value], Value]


def as_written(value: Value) -> Value:
    """The value as the user wrote it, before the rules for single elements got to it."""
    return value.view.replaced.get(value.core, value.core)


def _of_kl_div(loss: Value) -> Expectation | None:
    lq, target = loss.args
    teacher = _logits(
        target, Op.LOG_SOFTMAX if loss.params["options"].get("log_target") else Op.SOFTMAX
    )
    return _expectation(teacher, [(1, teacher), (-1, _term(lq))])


def _log_ratio(value: Value) -> list[tuple[int, Logits | None]]:
    """The terms of a sum of logarithms, or of log(p / q)."""
    ratio = value.args[0].core if value.op is Op.LOG else value
    if ratio is value or ratio.op is not Op.DIV:
        return [(sign, _term(term)) for sign, term in terms(value)]
    p, q = ratio.args
    return [(1, _logits(p, Op.SOFTMAX)), (-1, _logits(q, Op.SOFTMAX))]


def of_elements(summand: Value) -> RowSum | None:
    """An unreduced kl_div, or a product with no other factors but constants."""
    written = as_written(summand)
    if written.op is Op.KL_DIV:
        found = _of_kl_div(written)
        return RowSum(found, lambda rows: rows) if found else None
    factors = product(written).factors
    if len(factors) != 2 or not has_scalar_divisors(written):
        return None
    for p, logs in (factors, factors[::-1]):
        if found := _expectation(_logits(p, Op.SOFTMAX), _log_ratio(_written_ratio(logs))):
            return RowSum(found, partial(_with_rows, written, p, logs))
    return None


def _with_rows(whole: Value, p: Value, logs: Value, rows: Value) -> Value:
    return rebuilt(whole, {p: rows, logs: whole.view.read(1, whole.view.cursor)})


def _written_ratio(value: Value) -> Value:
    written = as_written(value)
    return written if written.op is Op.LOG and written.args[0].core.op is Op.DIV else value


def has_scalar_divisors(value: Value) -> bool:
    parts = product(value)
    return not any(each.shape for each in (*parts.constants, *parts.divisors))


def reduced_rows(reduction: Value, rows: Value, like: Logits) -> Value:
    """The sum or mean over elements, given their sums along each row."""
    dims, keepdim = list(reduction.dims), reduction.params["keepdim"]
    result = reduction.apply(reduction.op, rows, dims, keepdim=keepdim)
    if reduction.op is Op.SUM:
        return result
    return result / reduce(operator.mul, (rows.apply("size", like.source, d) for d in like.dims))


def row_sum_of(root: Value) -> RowSum | None:
    """A sum, a mean or a built-in loss as a RowSum."""
    if root.op is Op.LOSS:
        return _of_loss(root)
    inner = of_elements(root.args[0]) if root.op in (Op.SUM, Op.MEAN) else None
    if not inner or not set(inner.expectation.weights.dims) <= set(root.dims):
        return None
    weights = inner.expectation.weights
    return RowSum(inner.expectation, lambda rows: reduced_rows(root, inner.finish(rows), weights))


def _of_loss(root: Value) -> RowSum | None:
    if root.params["loss"] is Op.KL_DIV:
        found = _of_kl_div(root)
        finish = partial(reduced, root, elements=root.args[0])
        return RowSum(found, finish) if found else None
    logits, options = root.args[0], root.params["options"]
    is_plain = len(root.args) == 2 and not options.get("label_smoothing")
    if root.params["loss"] is not Op.CROSS_ENTROPY or not is_plain or len(logits.shape or ()) != 2:
        return None
    student = Logits(logits.behind(Op.DETACH), not logits.differentiable, (-1,))
    found = _expectation(_logits(root.args[1], Op.SOFTMAX), [(-1, student)])
    if found is None:
        return None
    return RowSum(found, lambda rows: reduced(root, root.apply("squeeze", rows, -1)))
