"""Entropy, cross-entropy and KL divergence of softmaxes, from per-row sums.

With a = t - max(t), b = s - max(s), Za = sum(exp(a)) and Zb = sum(exp(b)):

    sum(softmax(t) * (u * log_softmax(t) + v * log_softmax(s)))
        = sum(exp(a) * (u * a + v * b)) / Za - u * log(Za) - v * log(Zb)

All three sums share one pass. Autograd's backward of this form has no reduction: it is one
pointwise pass from the saved per-row scalars.
"""

import operator
from dataclasses import dataclass
from functools import reduce

from fusepass._torch import fakes
from fusepass.graph.maths import detach, eq, log, total, where
from fusepass.graph.values import Value
from fusepass.patterns import REPAIR, Pattern, any_of, rule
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
        return detach(self.source) if self.frozen else self.source


def _logits(value: Value, op: str) -> Logits | None:
    inner = value.behind("detach")
    if op == "softmax" and inner.op == "exp":
        inner, op = inner.args[0].behind("detach"), "log_softmax"
    if inner.op != op or inner.shape is None or not formulas.has_elements(inner):
        return None
    like = inner.params.get("like", Shift.SOFTMAX)
    return Logits(inner.args[0].behind("detach"), not value.differentiable, inner.dims, like)


@dataclass(frozen=True)
class Expectation:
    """The sum along each row of softmax(weights) times a signed sum of log_softmaxes."""

    weights: Logits
    terms: list[tuple[int, Logits]]

    def rows(self) -> Value:
        dims = self.weights.dims
        shifted, exponentials, normalisers = {}, {}, {}
        for logits in dict.fromkeys([self.weights, *(logits for _, logits in self.terms)]):
            x = logits.value()
            shift, exponentials[logits], normalisers[logits] = formulas.shifted_exponentials(
                x, dims, logits.like
            )
            shifted[logits] = x - shift
        e = exponentials[self.weights]
        inside = _signed_sum([(sign, shifted[logits]) for sign, logits in self.terms])
        weighted = total(e * where(eq(e, 0), 0.0, inside), list(dims), keepdim=True)
        offset = _signed_sum([(sign, log(normalisers[logits])) for sign, logits in self.terms])
        return weighted / normalisers[self.weights] - offset


def _signed_sum(terms: list[tuple[int, Value]]) -> Value:
    return reduce(operator.add, (term if sign > 0 else -term for sign, term in terms))


def _expectation(
    weights: Logits | None, terms: list[tuple[int, Logits | None]]
) -> Expectation | None:
    known = [(sign, logits) for sign, logits in terms if logits]
    if weights is None or len(known) < len(terms) or len(known) > 2:
        return None
    for _, logits in known:
        shapes = (logits.source.shape or (), weights.source.shape or ())
        if logits.dims != weights.dims or not fakes.same_sizes(*shapes):
            return None
    return Expectation(weights, known)


def _of_kl_div(loss: Value) -> Expectation | None:
    lq, target = loss.args
    teacher = _logits(
        target, "log_softmax" if loss.params["options"].get("log_target") else "softmax"
    )
    return _expectation(teacher, [(1, teacher), (-1, _logits(lq, "log_softmax"))])


def _of_product(product: Value) -> tuple[Expectation, Value, Value] | None:
    """The expectation and its two factors, if the product has no others but constants."""
    factors = [f for f in product.factors() if f.op not in ("const", "scalar")]
    if len(factors) != 2 or not _has_scalar_divisors(product):
        return None
    for p, logs in (factors, factors[::-1]):
        terms = [(sign, _logits(term, "log_softmax")) for sign, term in logs.terms()]
        if found := _expectation(_logits(p, "softmax"), terms):
            return found, p, logs
    return None


def _has_scalar_divisors(product: Value) -> bool:
    value = product.core
    if value.op == "div" and value.args[1].example is not None and value.args[1].shape != ():
        return False
    if value.op == "const":
        return not value.shape
    operands = value.args[: {"mul": 2, "neg": 1, "div": 1}.get(value.op, 0)]
    return all(map(_has_scalar_divisors, operands))


@rule("xlogy.row_sum", REPAIR, *any_of("sum", "mean"))
def row_sum(root: Value) -> Value | None:
    """An entropy or divergence of softmaxes takes one pass after the row maxima and one pass
    backward, with no full-size temporary. Logits of -inf add 0.
    """
    summand = root.args[0].core
    written = root.view.replaced.get(summand, summand)
    product = _of_product(written)
    found = _of_kl_div(written) if written.op == "kl_div" else product and product[0]
    if not found or not set(found.weights.dims) <= set(root.dims):
        return None
    rows = found.rows()
    if product:
        rows = written.rebuilt({product[1]: rows, product[2]: root.view.read(1, root.view.cursor)})
    result = root.apply(root.op, rows, list(root.dims), keepdim=root.params["keepdim"])
    if root.op == "sum":
        return result
    source = found.weights.source
    return result / reduce(
        operator.mul, (root.apply("size", source, d) for d in found.weights.dims)
    )


@rule("xlogy.row_loss", REPAIR, Pattern("loss"))
def row_loss(root: Value) -> Value | None:
    """kl_div or cross_entropy of softmaxes takes one pass after the row maxima and one pass
    backward, with no full-size temporary. Logits of -inf add 0.
    """
    if root.params["name"] == "kl_div":
        found = _of_kl_div(root)
        return reduced(root, found.rows(), elements=found.weights.source) if found else None
    logits, options = root.args[0], root.params["options"]
    is_plain = len(root.args) == 2 and not options.get("label_smoothing")
    if root.params["name"] != "cross_entropy" or not is_plain or len(logits.shape or ()) != 2:
        return None
    student = Logits(logits.behind("detach"), not logits.differentiable, (-1,))
    found = _expectation(_logits(root.args[1], "softmax"), [(-1, student)])
    return reduced(root, root.apply("squeeze", found.rows(), -1)) if found else None


RULES = (row_sum, row_loss)
