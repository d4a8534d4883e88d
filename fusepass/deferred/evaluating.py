"""Computes a recipe: the small result of a reduction, or a few rows of the logits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, storages
from fusepass.deferred.agreement import can_be_repeated, needs_of
from fusepass.deferred.gradients import with_both_ways
from fusepass.deferred.listings import Listing
from fusepass.deferred.programs import program_for
from fusepass.deferred.recipes import NeedsWhole, Recipe
from fusepass.deferred.states import recipe_for_use

_FEW = 8  # A few rows have this many times fewer elements than the logits.


def _sums_in_the_graph(recipe: Recipe) -> bool:
    """A head that sees the total takes its gradients in the forward, and holds one as large as the
    weight until the backward. So of several, as in a loop over sequences, only the first does.
    """
    if not recipe.is_a_total or recipe.expr.columns > 1 or not torch.is_grad_enabled():
        return recipe.is_a_total
    is_first = not any(layer.has_early_gradient for layer in recipe.expr.layers)
    for layer in recipe.expr.layers:
        layer.has_early_gradient = True
    return is_first


def _laid_out(values: Tensor, like: Tensor) -> Tensor:
    """On a storage of its own, with the strides that eager would give."""
    return values.new_empty_strided(like.shape, like.stride(), dtype=like.dtype).copy_(values)


def computed(recipes: Sequence[Recipe], recorded: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Ordinary tensors for the results of one expression, which autograd has `recorded`."""
    expr = recipes[0].expr
    layers = sorted(expr.layers, key=lambda layer: (not layer.is_training, layer.serial))
    has_gradient = any(x.requires_grad for x in recorded)
    likes = [torch.empty_like(x, device="meta") for x in map(storages.plain_alias, recorded)]
    with storages.without_autocast(), torch.set_grad_enabled(has_gradient):
        listing = Listing(expr, [each.item for each in recipes], _sums_in_the_graph(recipes[0]))
        needs = needs_of(recipes[0], likes[0].dtype)
        program, listing = program_for(listing, needs, layers[0].site)

        def run(*inputs: Tensor) -> tuple[Tensor, ...]:
            found = zip(recipes, program(listing)(*inputs), likes, strict=True)
            return tuple(_laid_out(recipe.shaped(x, like), like) for recipe, x, like in found)

        onlookers = (layer.onlookers for layer in layers)
        results = with_both_ways(run, listing.tensors, recorded, onlookers)
    for layer in layers:
        layer.gave_elements |= needs.gives_elements
        layer.site.gave_elements |= layer.gave_elements
    return results


def few_rows(x: Any) -> Callable[[], Tensor] | None:
    """If a deferred tensor is a small part of the logits, a function that computes only that."""
    try:
        recipe = recipe_for_use(x, needs_gradient=False)
    except NeedsWhole:
        return None
    if any(x.numel() * _FEW > len(each.hidden) * len(each.weight) for each in recipe.expr.layers):
        return None
    is_exact = can_be_repeated(recipe) or not x.is_floating_point()
    return partial(values_of, recipe, storages.hollow(x, x.device)) if is_exact else None


def values_of(recipe: Recipe, like: Tensor) -> Tensor:
    """This may be called from within an operator."""
    with autograd.inside_an_operator(), torch.no_grad():
        return computed([recipe], [like])[0]


def as_given_out(recipe: Recipe, like: Tensor) -> Tensor | None:
    """Once elements have been given out, whole logits must be computed just as those were."""
    is_needed = recipe.is_a_matrix and any(layer.gave_elements for layer in recipe.expr.layers)
    return values_of(recipe, like) if is_needed else None
