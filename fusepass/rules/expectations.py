"""Reads sums over softmaxes as expectations, and emits them from per-row sums.

With a = t - max(t), b = s - max(s), Za = sum(exp(a)) and Zb = sum(exp(b)):

    sum(softmax(t) * (u * log_softmax(t) + v * log_softmax(s)))
        = sum(exp(a) * (u * a + v * b)) / Za - u * log(Za) - v * log(Zb)

All three sums share one pass. Autograd's backward of this form has no reduction: it is one
pointwise pass from the saved per-row scalars.
"""

import operator
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial, reduce

from fusepass._torch import fakes
from fusepass.graph.editor import HALVES
from fusepass.graph.maths import detach, eq, log, total, where
from fusepass.graph.values import Value
from fusepass.rules import formulas
from fusepass.rules.formulas import Shift
from fusepass.rules.xlogy import reduced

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


def _logits(value: Value, op: str) -> Logits | None:
    inner = value.behind("detach")
    if op == "softmax" and inner.op == "exp":
        inner, op = inner.args[0].behind("detach"), "log_softmax"
    if inner.op != op or inner.shape is None or not formulas.has_elements(inner):
        return None
    like = inner.params.get("like", Shift.SOFTMAX)
    return Logits(inner.args[0].behind("detach"), not value.differentiable, inner.dims, like)


def _term(value: Value) -> Logits | None:
    return _logits(value, "log_softmax")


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
        if (
            logits.source.bounds.hides_a_pole
            or logits.dims != weights.dims
            or not fakes.same_sizes(*shapes)
        ):
            return None
    return Expectation(weights, plain)


@dataclass(frozen=True)
class RowSum:
    """A value that is linear in an expectation. `finish` makes it from the expectation's rows."""

    expectation: Expectation
    finish: Callable[[Value], Value]
    scale: Hashable  # equal for two values only if they weight their rows alike


def scale_of(product: Value, depth: int = 8) -> Hashable:
    """The signs and constants of a product."""
    value = product.core
    if value.op in ("const", "scalar") or not depth:
        return value.number or value
    if value.op not in ("mul", "neg", "div"):
        return None
    divisor = value.args[1].number or value.args[1] if value.op == "div" else None
    factors = value.args[: 2 if value.op == "mul" else 1]
    return value.op, divisor, frozenset(Counter(scale_of(f, depth - 1) for f in factors).items())


def as_written(value: Value) -> Value:
    """The value as the user wrote it, before the rules for single elements got to it."""
    return value.view.replaced.get(value.core, value.core)


def _of_kl_div(loss: Value) -> Expectation | None:
    lq, target = loss.args
    teacher = _logits(
        target, "log_softmax" if loss.params["options"].get("log_target") else "softmax"
    )
    return _expectation(teacher, [(1, teacher), (-1, _term(lq))])


def _log_ratio(value: Value) -> list[tuple[int, Logits | None]]:
    """The terms of a sum of logarithms, or of log(p / q)."""
    ratio = value.args[0].core if value.op == "log" else value
    if ratio is value or ratio.op != "div":
        return [(sign, _term(term)) for sign, term in value.terms()]
    p, q = ratio.args
    return [(1, _logits(p, "softmax")), (-1, _logits(q, "softmax"))]


def of_elements(summand: Value) -> RowSum | None:
    """An unreduced kl_div, or a product with no other factors but constants."""
    written = as_written(summand)
    if written.op == "kl_div":
        found = _of_kl_div(written)
        return RowSum(found, lambda rows: rows, "kl_div") if found else None
    factors = [f for f in written.factors() if f.op not in ("const", "scalar")]
    if len(factors) != 2 or not has_scalar_divisors(written):
        return None
    for p, logs in (factors, factors[::-1]):
        if found := _expectation(_logits(p, "softmax"), _log_ratio(_written_ratio(logs))):
            return RowSum(found, partial(_with_rows, written, p, logs), scale_of(written))
    return None


def _with_rows(product: Value, p: Value, logs: Value, rows: Value) -> Value:
    return product.rebuilt({p: rows, logs: product.view.read(1, product.view.cursor)})


def _written_ratio(value: Value) -> Value:
    written = as_written(value)
    return written if written.op == "log" and written.args[0].core.op == "div" else value


def has_scalar_divisors(product: Value) -> bool:
    value = product.core
    if value.op == "div" and value.args[1].example is not None and value.args[1].shape != ():
        return False
    if value.op == "const":
        return not value.shape
    operands = value.args[: {"mul": 2, "neg": 1, "div": 1}.get(value.op, 0)]
    return all(map(has_scalar_divisors, operands))


def reduced_rows(reduction: Value, rows: Value, like: Logits) -> Value:
    """The sum or mean over elements, given their sums along each row."""
    dims, keepdim = list(reduction.dims), reduction.params["keepdim"]
    result = reduction.apply(reduction.op, rows, dims, keepdim=keepdim)
    if reduction.op == "sum":
        return result
    return result / reduce(operator.mul, (rows.apply("size", like.source, d) for d in like.dims))


def row_sum_of(root: Value) -> RowSum | None:
    """A sum, a mean or a built-in loss as a RowSum."""
    if root.op == "loss":
        return _of_loss(root)
    inner = of_elements(root.args[0]) if root.op in ("sum", "mean") else None
    if not inner or not set(inner.expectation.weights.dims) <= set(root.dims):
        return None
    weights, scale = (
        inner.expectation.weights,
        (root.op, root.dims, root.params["keepdim"], inner.scale),
    )
    return RowSum(
        inner.expectation, lambda rows: reduced_rows(root, inner.finish(rows), weights), scale
    )


def _of_loss(root: Value) -> RowSum | None:
    scale = (root.params["name"], root.params["reduction"])
    if root.params["name"] == "kl_div":
        found = _of_kl_div(root)
        finish = partial(reduced, root, elements=root.args[0])
        return RowSum(found, finish, scale) if found else None
    logits, options = root.args[0], root.params["options"]
    is_plain = len(root.args) == 2 and not options.get("label_smoothing")
    if root.params["name"] != "cross_entropy" or not is_plain or len(logits.shape or ()) != 2:
        return None
    student = Logits(logits.behind("detach"), not logits.differentiable, (-1,))
    found = _expectation(_logits(root.args[1], "softmax"), [(-1, student)])
    if found is None:
        return None
    return RowSum(found, lambda rows: reduced(root, root.apply("squeeze", rows, -1)), scale)
