"""What a deferred tensor carries, and whether its recipe may stand in for it."""

import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, wrappers
from fusepass._torch.storages import Layout
from fusepass.deferred.layers import Onlookers
from fusepass.deferred.memory import Memory
from fusepass.deferred.recipes import NeedsWhole, Recipe

SLOT = "_fusepass_state"
JUST_RECORDED = "just recorded"


@dataclass(eq=False)
class State:
    memory: Memory
    onlookers: frozenset[Onlookers]  # of the layers behind it, even once it is whole
    # The autograd node whose gradient the recipe repeats. An autograd.Function may put its own in
    # that one's place. None if the recipe has no gradient to offer.
    node: object = None
    stand_in: tuple[object, Tensor] | None = None  # for Dynamo, with the description that it has
    # For a copy that was made with gradients off: its recipe had they been on.
    with_gradient: Recipe | None = None

    @property
    def recipe(self) -> Recipe | None:
        return self.memory.recipes.get(self)

    def set_recipe(self, recipe: Recipe | None) -> None:
        if recipe is not None:
            self.memory.recipes[self] = recipe
            self.onlookers |= {layer.onlookers for layer in recipe.expr.layers}

    def note_recorded(self, x: Tensor) -> None:
        """Autograd gives a result its node only after we have returned it."""
        self.node = autograd.identity(x.grad_fn) if self.node == JUST_RECORDED else None
        for each in self.onlookers if self.node else ():
            each.tensors[:] = [*(ref for ref in each.tensors if ref() is not None), weakref.ref(x)]


def state_of(x: Any) -> State | None:
    return getattr(x, SLOT, None) if isinstance(x, Tensor) else None


def hollow_state(x: Any) -> State | None:
    """None unless it is a deferred tensor that has not been made whole."""
    state = state_of(x)
    return state if state and state.memory.step else None


def make_whole(x: Any, reason: str) -> None:
    if state := state_of(x):
        state.memory.make_whole(reason)


def on_meta(x: Tensor) -> Tensor:
    """With the tensor's layout, on a storage of the size that its own has or will have."""
    state = hollow_state(x)
    count = state.memory.plain.numel() if state else x.untyped_storage().nbytes() // x.itemsize
    return torch.empty(count, dtype=x.dtype, device="meta").as_strided(*Layout.of(x))


def has_gradient_as_recorded(x: Tensor, state: State) -> bool:
    return state.node is not None and state.node in (JUST_RECORDED, autograd.identity(x.grad_fn))


def follow_through_ddp(x: Any) -> None:
    """DDP may copy a model's outputs in an autograd.Function, whose node stands for that copy."""
    state = state_of(x)
    if state is None or state.with_gradient is None:
        return
    recipe, state.with_gradient = state.with_gradient, None
    if state.recipe is not None and wrappers.is_ddp_sink(x.grad_fn):
        state.set_recipe(recipe)
        state.node = JUST_RECORDED
        state.note_recorded(x)


def recipe_for_use(x: Tensor, needs_gradient: bool = True) -> Recipe:
    """One that has the tensor's values, and sends a gradient back if and as the tensor would."""
    state = hollow_state(x)
    recipe = state.recipe if state else None
    if state is None or recipe is None or not recipe.is_a_matrix:
        raise NeedsWhole("it is not a plain choice of rows, or an alias of it was written to")
    if recipe.expr.is_too_deep or not all(each.is_worth_deferring for each in recipe.expr.layers):
        raise NeedsWhole("keeping them deferred would cost more than it saves")
    if not (needs_gradient and x.requires_grad and torch.is_grad_enabled()):
        return replace(recipe, expr=recipe.expr.detached())
    if not has_gradient_as_recorded(x, state):
        raise NeedsWhole("their gradient passes through an autograd.Function, or ends at a leaf")
    if any(layer.site.options.strict for layer in recipe.expr.layers) and recipe.expr.drops_rows:
        raise NeedsWhole("under strict numerics, rows that are left out take part in the backward")
    return recipe
