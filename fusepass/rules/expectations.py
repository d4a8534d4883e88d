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
from fusepass.graph.maths import detach, eq, exp, log, total, where
from fusepass.graph.values import Value
from fusepass.rules import formulas
from fusepass.rules.formulas import Shift
from fusepass.rules.xlogy import reduced


@dataclass(frozen=True)
class Logits:
    """The input of a softmax or log_softmax. No gradient reaches it if it is frozen."""

    source: Value
    frozen: bool
    dims: formulas.Dims
    like: Shift = Shift.SOFTMAX

    def value(self) -> Value:
        x = detach(self.source) if self.frozen else self.source
        return x.apply("to", x, x.view.precision) if x.dtype in HALVES else x


def _logits(value: Value, op: str) -> Logits | None:
    inner = value.behind("detach")
    if op == "softmax" and inner.op == "exp":
        inner, op = inner.args[0].behind("detach"), "log_softmax"
    if inner.op != op or inner.shape is None or not formulas.has_elements(inner):
        return None
    like = inner.params.get("like", Shift.SOFTMAX)
    return Logits(inner.args[0].behind("detach"), not value.differentiable, inner.dims, like)


@dataclass(frozen=True)
class Mixture:
    """log((softmax(a) + softmax(b)) / 2)"""

    parts: tuple[Logits, Logits]


def _term(value: Value) -> Logits | Mixture | None:
    logarithm = value.behind("detach")
    return _mixture(logarithm.args[0]) if logarithm.op == "log" else _logits(value, "log_softmax")


def _halved(value: Value) -> Value | None:
    if value.op == "div" and value.args[1].number == 2:
        return value.args[0].core
    halves = (
        [a.core for a, b in (value.args, value.args[::-1]) if b.number == 0.5]
        if value.op == "mul"
        else []
    )
    return halves[0] if halves else None


def _mixture(value: Value) -> Mixture | None:
    both = _halved(value.core) or value.core
    parts = [a.core if both is not value.core else _halved(a.core) for a in both.args]
    found = [logits for part in parts if part and (logits := _logits(part, "softmax"))]
    return Mixture((found[0], found[1])) if both.op == "add" and len(found) == 2 else None


@dataclass(frozen=True)
class Expectation:
    """The sum along each row of softmax(weights) times a signed sum of log_softmaxes, minus the
    mixture if there is one. rows() is for those with none.
    """

    weights: Logits
    terms: list[tuple[int, Logits]]
    mixture: Mixture | None = None

    def rows(self) -> Value:
        everyone = dict.fromkeys([self.weights, *(logits for _, logits in self.terms)])
        rows = {logits: _Row.shifted(logits) for logits in everyone}
        inside = _signed_sum([(sign, rows[logits].exponent) for sign, logits in self.terms])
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

    def normalised(self) -> "_Row":
        """Shifted further, so that e is the softmax itself. The normaliser, now 1, stays for its
        gradient. Nothing of the earlier pass is reused, so nothing of it is stored.
        """
        exponent = self.exponent - log(detach(self.normaliser))
        e = exp(exponent)
        return _Row(exponent, e, total(e, self.dims, keepdim=True), self.dims)

    def mean_of(self, values: Value) -> Value:
        weighted = self.e * where(eq(self.e, 0), 0.0, values)
        return total(weighted, self.dims, keepdim=True) / self.normaliser


def divergences_from_mixture(a: Logits, b: Logits) -> list[Value]:
    """The rows of KL(p || m) and of KL(q || m) for m = (p + q) / 2, with no gradient through m."""
    p, q = (_Row.shifted(logits).normalised() for logits in (a, b))
    mixture = (detach(p.e) + detach(q.e)) * 0.5
    log_mixture = log(where(eq(mixture, 0), 1.0, mixture))
    return [row.mean_of(row.exponent - log_mixture) - log(row.normaliser) for row in (p, q)]


def _signed_sum(terms: list[tuple[int, Value]]) -> Value:
    return reduce(operator.add, (term if sign > 0 else -term for sign, term in terms))


def _expectation(
    weights: Logits | None, terms: list[tuple[int, Logits | Mixture | None]]
) -> Expectation | None:
    plain = [(sign, term) for sign, term in terms if isinstance(term, Logits)]
    mixtures = [term for sign, term in terms if isinstance(term, Mixture) and sign < 0]
    if weights is None or not plain or len(terms) > 2 or len(plain) + len(mixtures) < len(terms):
        return None
    for logits in [*(logits for _, logits in plain), *(p for m in mixtures for p in m.parts)]:
        shapes = (logits.source.shape or (), weights.source.shape or ())
        if logits.dims != weights.dims or not fakes.same_sizes(*shapes):
            return None
    return Expectation(weights, plain, *mixtures)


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


def _log_ratio(value: Value) -> list[tuple[int, Logits | Mixture | None]]:
    """The terms of a sum of logarithms, or of log(p / q)."""
    ratio = value.args[0].core if value.op == "log" else value
    if ratio is value or ratio.op != "div":
        return [(sign, _term(term)) for sign, term in value.terms()]
    p, q = ratio.args
    return [(1, _logits(p, "softmax")), (-1, _logits(q, "softmax") or _mixture(q))]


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
