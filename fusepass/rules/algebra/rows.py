"""Entropy, cross-entropy and KL divergence of softmaxes, as row kernels."""

from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.patterns import REPAIR, Pattern, any_of, rule
from fusepass.rules.algebra.expectations import row_sum_of


def _emitted(root: Value) -> Value | None:
    found = row_sum_of(root)
    if found is None:
        return None
    return found.finish(found.expectation.rows())


@rule("xlogy.row_sum", REPAIR, *any_of(Op.SUM, Op.MEAN), transient=True)
def row_sum(root: Value) -> Value | None:
    """An entropy or divergence of softmaxes takes one pass after the row maxima and one pass
    backward, with no full-size temporary. Logits of -inf add 0.
    """
    return _emitted(root)


@rule("xlogy.row_loss", REPAIR, Pattern(Op.LOSS), transient=True)
def row_loss(root: Value) -> Value | None:
    """kl_div or cross_entropy of softmaxes takes one pass after the row maxima and one pass
    backward, with no full-size temporary. Logits of -inf add 0.
    """
    return _emitted(root)
