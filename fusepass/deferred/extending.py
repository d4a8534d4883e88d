"""The recipes of ATen's pointwise operators, softmaxes and reductions on deferred tensors."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fusepass._torch import schemas
from fusepass.deferred.recipes import (
    Dim,
    Expr,
    NeedsWhole,
    Operand,
    Recipe,
    columns_last,
    row_numbers,
    row_shape,
)
from fusepass.deferred.states import hollow_state, recipe_for_use

Own = Callable[[Tensor], Tensor]  # gives the tensor that a recipe may keep for an ordinary operand

SOFTMAXES = {"_softmax": torch.softmax, "_log_softmax": torch.log_softmax}
REDUCTIONS = {
    *"sum mean nansum prod logsumexp var std var_mean std_mean linalg_vector_norm all any".split(),
    *"amax amin max min argmax argmin topk kthvalue median".split(),
}
# Without a gradient, these may reduce each row first and then the rows' results.
_IN_TWO_STAGES = {"max": "amax", "min": "amin"} | {n: n for n in "amax amin all any".split()}
_COPIES = ("clone", "_to_copy")
_UNTAGGED_POINTWISE = {*_COPIES, "masked_fill"}
_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"}


def is_pointwise(operator: Any, args: Any, kwargs: Any) -> bool:
    name = schemas.qualified_name(operator)[1]
    if name in _LOSSES:
        return schemas.by_name(operator, args, kwargs)["reduction"] == 0
    is_tagged = torch.Tag.pointwise in operator.tags and not schemas.is_seeded(operator)
    return (is_tagged and name not in ("equal", "frexp")) or name in _UNTAGGED_POINTWISE


def _as_operand(x: Tensor, shape: torch.Size, dim: Dim) -> Operand:
    """A tensor with no dims stays so, since it then has no say in the result's dtype."""
    if x.ndim == 0:
        return Operand(x)
    aligned = columns_last(x.reshape(*[1] * (len(shape) - x.ndim), *x.shape), dim)
    # A loss does not broadcast its target, so a single row stays a matrix.
    if math.prod(aligned.shape[:-1]) == 1 and math.prod(row_shape(shape, dim)) != 1:
        return Operand(aligned.flatten())
    return Operand(aligned, row_shape(shape, dim))


def pointwise(function: Any, args: Any, kwargs: Any, shape: torch.Size, own: Own) -> Recipe:
    """The same call on matrices. `shape` is that of its result."""
    hollow = [x for x in tree_leaves((args, kwargs)) if hollow_state(x)]
    recipes = {id(x): recipe_for_use(x) for x in hollow}
    dim, *others = {recipe.dim for recipe in recipes.values()}
    if others:
        raise NeedsWhole("its operands have the vocabulary along different dims")
    rows = row_shape(shape, dim)

    def argument(x: Tensor) -> Expr | Operand:
        if id(x) not in recipes:
            return _as_operand(own(x), shape, dim)
        if x.ndim == 0:
            raise NeedsWhole
        return recipes[id(x)].expr.at_rows(row_numbers(row_shape(x.shape, dim)).expand(rows))

    args, kwargs = tree_map_only(Tensor, argument, (tuple(args), dict(kwargs)))
    return Recipe(Expr(function, args, kwargs, math.prod(rows), shape[dim] if dim else 1), dim)


def of_pointwise(operator: Any, args: Any, kwargs: Any, result: Tensor, own: Own) -> Recipe:
    if schemas.qualified_name(operator)[1] in _COPIES:
        recipe = recipe_for_use(args[0])
        return Recipe(cast(recipe.expr, args[0].dtype, result.dtype), recipe.dim)
    recipe = pointwise(operator, args, kwargs, result.shape, own)
    return replace(recipe, expr=replace(recipe.expr, dtype=result.dtype))


def cast(expr: Expr, have: torch.dtype, want: torch.dtype) -> Expr:
    return expr if have == want else expr.then("to", want)


def of_softmax(name: str, x: Tensor, dim: int, result: Tensor) -> Recipe:
    recipe = recipe_for_use(x)
    if x.ndim == 0 or dim % x.ndim - x.ndim != recipe.dim:
        raise NeedsWhole("it does not run along the vocabulary")
    expr = cast(recipe.expr, x.dtype, result.dtype).then(SOFTMAXES[name], -1)
    return Recipe(replace(expr, is_respelled=recipe.dim != -1), recipe.dim)


def of_reduction(operator: Any, args: Any, kwargs: Any, results: list[Tensor]) -> list[Recipe]:
    name, given = schemas.qualified_name(operator)[1], schemas.by_name(operator, args, kwargs)
    x, along = given.pop("self"), given.get("dim")
    recipe, every_dim = recipe_for_use(x), set(range(-x.ndim, 0))
    if x.ndim == 0 or any(isinstance(each, Tensor) for each in given.values()):
        raise NeedsWhole
    listed = [along] if isinstance(along, int) else along or ()
    dims = {dim % x.ndim - x.ndim for dim in listed} or every_dim
    if along == [] and name in ("all", "any"):  # for these alone, no dims are none
        raise NeedsWhole
    if not listed or dims != {recipe.dim}:
        if len(results) > 1:
            raise NeedsWhole("it does not run along the vocabulary alone")
        return [_across_rows(name, x, recipe, dims, results[0])]
    keeps_dim = results[0].ndim == x.ndim
    given |= {"dim": -1 if isinstance(along, int) else [-1]}
    given |= {"keepdim": True} if "keepdim" in given else {}
    positional, keywords = schemas.as_arguments(operator, given)
    columns = results[0].size(recipe.dim or 0) if keeps_dim else 1
    expr = recipe.expr.then(operator, *positional, columns=columns, **keywords)
    if not expr.is_narrow:
        raise NeedsWhole
    items = range(len(results)) if len(results) > 1 else [None]
    return [Recipe(expr, recipe.dim if keeps_dim else None, item) for item in items]


def _across_rows(name: str, x: Tensor, recipe: Recipe, dims: set[int], result: Tensor) -> Recipe:
    """A reduction over the vocabulary and more, or a sum over all else."""
    expr, row_dims = recipe.expr, set(range(-x.ndim, 0)) - {recipe.dim}
    has_columns, has_all_rows = recipe.dim is None or recipe.dim in dims, dims >= row_dims
    shape = [1 if d == recipe.dim else size for d, size in enumerate(x.shape, -x.ndim)]
    if name in ("sum", "mean") and result.is_floating_point() and (has_columns or has_all_rows):
        count = math.prod(x.size(d) for d in dims) if name == "mean" else 1
        expr = cast(expr, x.dtype, result.dtype)
        expr = cast(expr, result.dtype, torch.promote_types(result.dtype, torch.float32))
        expr = expr.then("sum", -1, keepdim=True, columns=1) if has_columns else expr
        if has_all_rows:
            return Recipe(expr, None, finish=lambda rows: rows.sum(0) / count, is_a_total=True)
        return Recipe(expr, None, finish=lambda rows: rows.view(shape).sum(list(dims)) / count)
    method = (
        "sum"
        if name == "sum" and result.dtype == torch.int64 and x.dtype == torch.bool
        else _IN_TWO_STAGES.get(name)
    )
    is_differentiable = x.requires_grad and torch.is_grad_enabled() and result.is_floating_point()
    if not method or not has_columns or is_differentiable:
        raise NeedsWhole("it does not run along the vocabulary alone")
    expr = expr.then(method, -1, keepdim=True, columns=1)
    return Recipe(expr, None, finish=lambda rows: getattr(rows.view(shape), method)(list(dims)))
