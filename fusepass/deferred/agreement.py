"""Keeps an element that is computed twice equal to itself.

In `z >= z.topk(k).values[..., -1:]` the logits are computed once for each side. Kernels and rules
round in their own ways, so both sides are left to the user's own calls. docs/deferred.md lists the
cases that this does not cover.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fusepass._torch import schemas
from fusepass.deferred.recipes import Expr, Operand, Recipe

_SUMS = {"sum", "mean", "logsumexp", "cross_entropy"}
_PICKS_BY_LABEL = {"gather", "nll_loss"}
# The value or the slope of these jumps at some point, or is undefined just beyond it.
_TESTS = {
    *"eq ne lt le gt ge sign sgn signbit heaviside logical_not logical_and logical_or abs".split(),
    *"relu leaky_relu threshold hardtanh clamp clamp_min clamp_max minimum maximum".split(),
    *"fmin fmax floor ceil trunc l1_loss sqrt rsqrt pow acos asin logical_xor".split(),
}
# These are undefined beyond a point too. Most take a probability, whose repair is worth keeping.
_LOGARITHMS = {*"log log2 log10 log1p xlogy special_xlog1py special_entr logit atanh acosh".split()}


@dataclass(frozen=True)
class Needs:
    plain_values: bool  # from the user's own calls
    plain_gradients: bool
    repairs_values: bool  # where plain ones are not finite, as a label's log-probability may be


def _name_of(expr: Expr) -> str | None:
    if isinstance(expr.target, schemas.OPERATORS):
        return schemas.qualified_name(expr.target)[1]
    if expr.target == "unsqueeze":  # It follows a loss by label.
        return _name_of(expr.sources[0])
    return expr.target if isinstance(expr.target, str) else getattr(expr.target, "__name__", None)


def gives_elements(recipe: Recipe) -> bool:
    return not recipe.is_a_total and _name_of(recipe.expr) not in _SUMS


def _may_be_an_element(x: Any) -> bool:
    """A Python number may have come from `item()`, unless it is a round one."""
    if isinstance(x, Operand):
        return x.tensor.is_floating_point()
    return isinstance(x, float) and float(f"{x:.3g}") != x


def _may_test_an_element(expr: Expr) -> bool:
    is_a_test = _name_of(expr) in _TESTS or any(x is torch.bool for x in expr.args)
    behind = (x for part in expr.parts() for x in tree_leaves((part.args, part.kwargs)))
    if _name_of(expr) in _LOGARITHMS:
        behind = (x for x in behind if isinstance(x, Operand) and x.rows is not None)
    return (is_a_test or _name_of(expr) in _LOGARITHMS) and any(map(_may_be_an_element, behind))


def needs_of(recipe: Recipe) -> Needs:
    expr = recipe.expr
    has_given_some = any(layer.site.gave_elements for layer in expr.layers)
    if has_given_some and any(map(_may_test_an_element, expr.parts())):
        return Needs(plain_values=True, plain_gradients=True, repairs_values=False)
    if not gives_elements(recipe):
        return Needs(plain_values=False, plain_gradients=False, repairs_values=False)
    is_by_label = _name_of(expr) in _PICKS_BY_LABEL
    return Needs(plain_values=True, plain_gradients=not is_by_label, repairs_values=is_by_label)
