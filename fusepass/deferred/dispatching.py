"""What happens when an ATen operator meets a deferred tensor, below autograd.

A view shares the hollow storage. While a `Recording` is open, an operator that has a recipe is put
off. Anything else runs at once, on the few rows that it reads or on whole logits.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fusepass._torch import autograd, schemas, storages
from fusepass._torch.storages import Layout
from fusepass.deferred import selecting
from fusepass.deferred.evaluating import few_rows
from fusepass.deferred.layers import GRADIENT_IS_SEEN
from fusepass.deferred.lines import users_line
from fusepass.deferred.postponing import put_off
from fusepass.deferred.recipes import REFUSALS, NeedsWhole
from fusepass.deferred.recording import Wrap, open_recording
from fusepass.deferred.states import (
    State,
    has_gradient_as_recorded,
    hollow_state,
    make_whole,
    on_meta,
    state_of,
)
from fusepass.log import warn_once

_DETACH = torch.ops.aten.detach.default
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_READS_NO_ELEMENTS = {
    *"empty_like zeros_like ones_like full_like rand_like randn_like randint_like".split(),
    *"new_empty new_empty_strided new_zeros new_ones new_full is_same_size".split(),
}
# Operators with these in their name read beyond their operand's elements, or keep its memory.
_NEEDS_THE_STORAGE = ("as_strided_", "sparse", "nested", "set_")


def dispatch(operator: Any, args: Any, kwargs: Any, wrap: Wrap) -> Any:
    namespace, name = schemas.qualified_name(operator)
    hollow = [x for x in tree_leaves((args, kwargs)) if hollow_state(x)]
    if torch.Tag.inplace_view in operator.tags and name != "detach_":
        _check_its_views_survive(name, args[0])
    if name == "as_strided":
        _check_it_stays_inside(args[0], operator(on_meta(args[0]), *args[1:], **kwargs))
    is_a_view = namespace == "aten" and (operator.is_view or name in _UNDECLARED_VIEWS)
    # The views of a whole tensor keep its class. Torch expects that of detach.
    if not (hollow or is_a_view) or (name in _READS_NO_ELEMENTS and "out" not in kwargs):
        return _run_on_storage(operator, args, kwargs)
    reason = GRADIENT_IS_SEEN if autograd.running_node() else f"{name} needs them whole"
    if namespace != "aten" or any(word in name for word in _NEEDS_THE_STORAGE):
        return _run_on_whole(operator, args, kwargs, reason)
    result = NotImplemented if operator is _DETACH else storages.decomposed(operator, args, kwargs)
    if result is not NotImplemented:
        return result
    try:
        if is_a_view:
            return _views(operator, args, kwargs, wrap)
        if call := open_recording():
            return put_off(operator, args, kwargs, call, wrap)
    except REFUSALS as why:
        reason += f": {why}" if isinstance(why, NeedsWhole) and str(why) else ""
    written = tree_leaves(schemas.may_write_to(operator, args, kwargs))
    copies = {id(x): compute for x in hollow if (compute := few_rows(x))}
    if is_a_view or any(map(hollow_state, written)) or any(id(x) not in copies for x in hollow):
        return _run_on_whole(operator, args, kwargs, reason)
    found = {key: compute() for key, compute in copies.items()}
    return _run_on_storage(operator, *tree_map(lambda x: found.get(id(x), x), (args, kwargs)))


def _check_its_views_survive(name: str, x: Tensor) -> None:
    """For a subclass, autograd finds a view again by repeating the calls that made it. So after a
    change of shape in place, it may send a view's gradient to the wrong elements.
    """
    state = state_of(x)
    if state is None or not state.memory.views or not (x.requires_grad or torch.is_grad_enabled()):
        return
    problem = (
        "{}:{}: ".format(*users_line())
        + f"{name} changes the shape of deferred logits that share their memory with a view, after "
        f"which autograd may give that view a wrong gradient. Use {name.removesuffix('_')}, or set "
        "FUSEPASS_DEFER=0"
    )
    if x.requires_grad and state not in state.memory.views:
        raise RuntimeError(f"fusepass: {problem}")
    warn_once("reshaped logits", problem)  # The gradient is right unless they are written to later.


def _check_it_stays_inside(x: Tensor, view: Tensor) -> None:
    """Autograd repeats the call that made x, whose backward drops whatever lies outside it."""
    state = state_of(x)
    if state is None or state not in state.memory.views or not x.requires_grad:
        return
    last = storages.last_position
    is_inside = x.storage_offset() <= view.storage_offset() and last(view) <= last(x)
    if view.numel() and not (is_inside and x.is_contiguous()):
        problem = (
            "{}:{}: as_strided may reach outside this view of deferred logits. If they are then "
            "written to, the elements outside lose their gradient. Call it on the logits "
            "themselves, or set FUSEPASS_DEFER=0"
        )
        warn_once("strided logits", problem.format(*users_line()))


def _run_on_whole(operator: Any, args: Any, kwargs: Any, reason: str) -> Any:
    for x in tree_leaves((args, kwargs)):
        make_whole(x, reason)
    return _run_on_storage(operator, args, kwargs)


def _run_on_storage(operator: Any, args: Any, kwargs: Any) -> Any:
    """A deferred tensor that is whole has its elements in its own storage, as any tensor has."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if all(state_of(x) or storages.has_no_dispatch(x) for x in tensors):
        with storages.without_subclass_dispatch():
            return operator(*args, **kwargs)
    args, kwargs = tree_map(lambda x: storages.plain_alias(x) if state_of(x) else x, (args, kwargs))
    return operator(*args, **kwargs)


def _views(operator: Any, args: Any, kwargs: Any, wrap: Wrap) -> Any:
    x, state, is_detached = args[0], state_of(args[0]), operator is _DETACH
    if state is None or any(isinstance(each, Tensor) for each in args[1:]):
        raise NeedsWhole
    found = x if is_detached else operator(on_meta(x), *args[1:], **kwargs)
    for like in () if is_detached else tree_leaves(found):
        if like.dtype != x.dtype or like.is_neg() or like.is_conj():
            raise NeedsWhole
        # The meta kernel of as_strided does not check this.
        if like.numel() and storages.last_position(like) >= state.memory.plain.numel():
            raise NeedsWhole
    recipe, call = state.recipe, open_recording()
    has_gradient = call is not None and not is_detached and has_gradient_as_recorded(x, state)

    def view_of(like: Tensor) -> Tensor:
        own = State(state.memory, state.onlookers)
        with nullcontext() if is_detached else torch.inference_mode(x.is_inference()):
            view = wrap(Layout.of(like).over(x), own)
        if not is_detached and operator.is_view:
            state.memory.views.add(own)
        rows = selecting.of_view(x, recipe, like) if recipe and recipe.is_a_matrix else None
        if call is None:
            own.set_recipe(rows)
        else:
            call.note(view, own, rows, has_gradient)
        return view

    return tree_map_only(Tensor, view_of, found)
