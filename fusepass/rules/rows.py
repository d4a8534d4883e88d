"""Entropy, cross-entropy, KL and Jensen-Shannon divergence of softmaxes, as row kernels."""

from fusepass.graph.values import Value
from fusepass.patterns import REPAIR, A, B, Pattern, any_of, rule
from fusepass.rules.expectations import (
    RowSum,
    as_written,
    divergences_from_mixture,
    has_scalar_divisors,
    of_elements,
    reduced_rows,
    row_sum_of,
    scale_of,
)


def _emitted(root: Value) -> Value | None:
    found = row_sum_of(root)
    if found is None or found.expectation.mixture:
        return None
    return found.finish(found.expectation.rows())


@rule("xlogy.row_sum", REPAIR, *any_of("sum", "mean"), transient=True)
def row_sum(root: Value) -> Value | None:
    """An entropy or divergence of softmaxes takes one pass after the row maxima and one pass
    backward, with no full-size temporary. Logits of -inf add 0.
    """
    return _emitted(root)


@rule("xlogy.row_loss", REPAIR, Pattern("loss"), transient=True)
def row_loss(root: Value) -> Value | None:
    """kl_div or cross_entropy of softmaxes takes one pass after the row maxima and one pass
    backward, with no full-size temporary. Logits of -inf add 0.
    """
    return _emitted(root)


def _are_both_halves(a: RowSum, b: RowSum) -> bool:
    """Whether these are KL(p || m) and KL(q || m), equally weighted, with m = (p + q) / 2.

    That sum is least at this very m, so the gradient through m is 0 and need not be computed.
    """
    halves = [a.expectation, b.expectation]
    sources = {(half.weights.source, half.weights.like) for half in halves}
    return (
        a.scale == b.scale
        and len(sources) == 2
        and all(
            half.mixture is not None
            and half.terms == [(1, half.weights)]
            and {(part.source, part.like) for part in half.mixture.parts} == sources
            for half in halves
        )
    )


def _halves(a: RowSum, b: RowSum) -> tuple[Value, Value]:
    rows = divergences_from_mixture(a.expectation.weights, b.expectation.weights)
    return a.finish(rows[0]), b.finish(rows[1])


def _reduction_in(product: Value) -> Value:
    """The one tensor in a product with constants."""
    tensors = [f for f in product.factors() if f.op not in ("const", "scalar")]
    return tensors[0] if len(tensors) == 1 else product


@rule("xlogy.jensen_shannon", REPAIR, *any_of("sum", "mean"), A + B, transient=True)
def jensen_shannon(root: Value) -> Value | None:
    """The Jensen-Shannon divergence of two softmaxes takes one logarithm an element and one pass
    backward, with no full-size temporary. Logits of -inf add 0.
    """
    both = root if root.op == "add" else _reduction_in(root.args[0])
    if both.op != "add" or not root.view.is_differentiated_once:
        return None
    if both is not root:
        a, b = map(of_elements, both.args)
        if not (a and b and _are_both_halves(a, b)):
            return None
        weights = a.expectation.weights
        if not set(weights.dims) <= set(root.dims) or not has_scalar_divisors(root.args[0]):
            return None
        first, second = _halves(a, b)
        return reduced_rows(root, root.args[0].rebuilt({both: first + second}), weights)
    sides = [_reduction_in(arg) for arg in root.args]
    a, b = (row_sum_of(as_written(side)) for side in sides)
    if not (a and b and _are_both_halves(a, b)) or scale_of(root.args[0]) != scale_of(root.args[1]):
        return None
    first, second = _halves(a, b)
    return root.args[0].rebuilt({sides[0]: first}) + root.args[1].rebuilt({sides[1]: second})


RULES = (row_sum, row_loss, jensen_shannon)
