"""Keeps an element that is computed twice equal to itself.

In `z >= z.topk(k).values[..., -1:]` the logits are computed once for each side. Kernels and rules
round in their own ways, so both sides are left to the user's own calls. The lists here name what
is known to be harmless, so that an operation which nobody thought of takes the careful way.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fusepass._torch import schemas
from fusepass.deferred.recipes import Expr, NeedsWhole, Operand, Recipe

_SUMS = {"sum", "mean", "nansum", "logsumexp", "cross_entropy"}
_PICKS_BY_LABEL = {"gather", "nll_loss"}
_MOVES = {*_PICKS_BY_LABEL, *"to detach getitem index_select unsqueeze masked_fill where".split()}
_SHIFTS = {"add", "sub", "rsub"}
_SOFTMAXES = {"softmax", "log_softmax"}
# A rounding error in an operand of these changes neither their value nor their slope by much.
_SMOOTH = {
    *_SUMS - {"nansum"},
    *_MOVES,
    *_SHIFTS,
    *_SOFTMAXES,
    *"mul neg exp expm1 tanh sigmoid softplus gelu silu sin cos erf lerp addcmul".split(),
    *"mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits".split(),
}
# These have a pole. Most take a probability, whose repair is worth keeping.
_POLES = {*"div log log2 log10 log1p xlogy special_xlog1py special_entr logit kl_div".split()}
# ATen gives the same bits for these wherever an element lies. For `softplus`, say, the last few
# elements of a tensor go through a scalar loop, which rounds differently.
_ALIKE_EVERYWHERE = {
    *_MOVES,
    *_SHIFTS,
    *_SOFTMAXES,
    *"mul div neg abs exp log sqrt tanh clamp clamp_min clamp_max relu minimum maximum".split(),
    "nan_to_num",
}
_SPREADS = {"var", "std", "var_mean", "std_mean"}
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Needs:
    gives_elements: bool  # the user may go on to compare the result with an element
    plain_values: bool  # from the user's own calls
    plain_gradients: bool
    repairs: bool  # what is plain and not finite, as a label's log-probability may be


def _name_of(expr: Expr) -> str | None:
    """None for a layer or a choice of rows."""
    if isinstance(expr.target, schemas.OPERATORS):
        return schemas.qualified_name(expr.target)[1]
    if expr.target == "unsqueeze":  # It follows a loss by label.
        return _name_of(expr.sources[0])
    return expr.target if isinstance(expr.target, str) else getattr(expr.target, "__name__", None)


def _arguments(expr: Expr) -> list[Any]:
    return tree_leaves((expr.args, expr.kwargs))


def _gives_truths(expr: Expr) -> bool:
    return expr.dtype is torch.bool or any(x is torch.bool for x in expr.args)


def _may_single_out_a_column(expr: Expr) -> bool:
    """With a label or a mask, all the terms of a sum but one may be 0."""
    if expr.target == "unsqueeze":
        return False
    operands = (x for x in _arguments(expr) if isinstance(x, Operand))
    has_columns = (x.is_flat or x.tensor.shape[-1:].numel() > 1 for x in operands)
    return _gives_truths(expr) or any(has_columns) or any(x.is_narrow for x in expr.sources)


def _may_be_an_element(x: Any) -> bool:
    """A Python number may have come from `item()`, unless it is a round one."""
    if isinstance(x, Operand):
        return x.tensor.is_floating_point()
    return isinstance(x, float) and float(f"{x:.3g}") != x


def _meets_a_half_s_number(test: Expr) -> bool:
    """A half has so few digits that even a round number may be one of its elements."""
    dtypes = {layer.weight.dtype for layer in test.layers}
    dtypes |= {part.args[1] for part in test.parts() if part.target == "to"}
    near = (test, *(part for part in test.parts() if _name_of(part) in _SHIFTS))
    numbers = (x for part in near for x in _arguments(part) if isinstance(x, float) and x)
    return any(
        torch.tensor(x, dtype=half, device="cpu").item() == x
        for x in numbers
        for half in dtypes.intersection(_HALVES)
    )


def _may_test_an_element(expr: Expr) -> bool:
    name = _name_of(expr)
    is_a_square = name == "pow" and expr.args[1] == 2
    if name is None or is_a_square or (name in _SMOOTH and not _gives_truths(expr)):
        return False
    if name == "div" and not expr.kwargs and not isinstance(expr.args[1], Expr):
        return False
    behind = (x for part in expr.parts() for x in _arguments(part))
    if name in _POLES and "rounding_mode" not in expr.kwargs:
        by_row = (x for x in behind if isinstance(x, Operand) and x.rows is not None)
        return any(map(_may_be_an_element, by_row))
    return any(map(_may_be_an_element, behind)) or _meets_a_half_s_number(expr)


def _is_alike_everywhere(expr: Expr) -> bool:
    """A function of a few columns passes, since it is computed once and then kept."""
    name = _name_of(expr)
    if name is None or _gives_truths(expr) or expr.is_narrow:
        return True
    is_a_square = name == "pow" and expr.args[1] == 2
    # A sum with `alpha` is rounded once in vectors, and twice in the scalar loop.
    is_scaled = name in _SHIFTS and (len(expr.args) > 2 or bool(expr.kwargs))
    return is_a_square or (name in _ALIKE_EVERYWHERE and not is_scaled and not expr.is_respelled)


def can_be_repeated(recipe: Recipe) -> bool:
    """Whether its elements have the same bits in any choice of rows, and in the whole tensor."""
    return all(map(_is_alike_everywhere, recipe.expr.parts()))


def _is_a_sum(recipe: Recipe) -> bool:
    return recipe.is_a_total or _name_of(recipe.expr) in _SUMS


def _gives_elements(recipe: Recipe, dtype: torch.dtype) -> bool:
    expr = recipe.expr
    if not dtype.is_floating_point or _name_of(expr) in _SPREADS:
        return False
    if not _is_a_sum(recipe):
        return True
    keeps_the_rows = not recipe.is_a_total or expr.rows == 1
    return keeps_the_rows and any(map(_may_single_out_a_column, expr.parts()))


def check_it_can_be_given_out(recipe: Recipe, dtype: torch.dtype) -> None:
    """A sum passes, or no loss with a function such as `softplus` in it could stay in chunks."""
    if not _is_a_sum(recipe) and _gives_elements(recipe, dtype) and not can_be_repeated(recipe):
        raise NeedsWhole("an element of this function may not equal itself if it is computed again")


def _has_a_number_for_each_row(expr: Expr) -> bool:
    """As a maximum has. Any function may be steep enough to tell it from the element itself."""
    floats = (x.tensor for x in _arguments(expr) if isinstance(x, Operand))
    return any(
        x.is_floating_point() and (x.shape[-1:].numel() == 1 or x.stride(-1) == 0) for x in floats
    )


def needs_of(recipe: Recipe, dtype: torch.dtype) -> Needs:
    expr, gives_elements = recipe.expr, _gives_elements(recipe, dtype)
    has_given_some = any(layer.site.gave_elements for layer in expr.layers)
    is_a_loss = _is_a_sum(recipe) or _name_of(expr) in _PICKS_BY_LABEL
    if not is_a_loss or (has_given_some and any(map(_may_test_an_element, expr.parts()))):
        return Needs(gives_elements, plain_values=True, plain_gradients=True, repairs=False)
    meets_one = has_given_some and any(map(_has_a_number_for_each_row, expr.parts()))
    plain_values = meets_one or gives_elements
    return Needs(gives_elements, plain_values, plain_gradients=meets_one, repairs=True)
