"""Puts off one ATen operator: gives its results a step and a recipe in place of elements."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fusepass._torch import autograd, schemas, storages
from fusepass._torch.storages import Layout
from fusepass.deferred import agreement, extending, selecting
from fusepass.deferred.evaluating import as_given_out, few_rows
from fusepass.deferred.memory import FewRows, Read
from fusepass.deferred.recipes import NeedsWhole, Recipe
from fusepass.deferred.recording import Recording, Wrap
from fusepass.deferred.states import hollow_state, on_meta, recipe_for_use, state_of
from fusepass.rows.precision import FLOATS

aten = torch.ops.aten
_ALONG_THE_ROW = {*extending.SOFTMAXES, *extending.REDUCTIONS, "index", "gather"}
# A single element is no valid operand for these. They run at once, and so raise in time.
_NEED_LONGER_ROWS = {*"index gather topk kthvalue var std var_mean std_mean".split()}


def put_off(operator: Any, args: Any, kwargs: Any, call: Recording, wrap: Wrap) -> Any:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not all(map(_is_an_ordinary_array, tensors)):
        raise NeedsWhole
    hollow = [x for x in tensors if hollow_state(x)]
    operator, args = _with_positions(operator, args)
    is_in_place = schemas.is_in_place(operator)
    pure = schemas.out_of_place(operator) if is_in_place else operator
    if pure is None or (is_in_place and not _can_overwrite(args[0], hollow)):
        raise NeedsWhole

    def operand(x: Tensor) -> Any:
        state = state_of(x)
        if state is None or state.memory.step is None:
            return call.own(x).detach().expand(x.shape)
        compute = None if is_in_place and x is args[0] else few_rows(x)
        return FewRows(compute) if compute else Read(state.memory.step, Layout.of(x))

    with autograd.recording_again():
        found, recipes = _recipes(operator, pure, args, kwargs, call)
        if recipes[0].is_small:
            agreement.check_it_can_be_given_out(recipes[0], tree_leaves(found)[0].dtype)
        kept = tree_map_only(Tensor, operand, (args, kwargs))
        copied = sum(call.own(x).nbytes for x in tensors if not hollow_state(x))
    for layer in recipes[0].expr.layers:
        layer.copied_bytes += copied
        layer.onlookers.note_operands(x for x in tensors if not state_of(x))
    if is_in_place and (target := state_of(args[0])):
        made = [(args[0], target)]
    else:
        made = [call.new_tensor(like, hollow[0].device, wrap) for like in tree_leaves(found)]
    for i, ((x, state), recipe) in enumerate(zip(made, recipes, strict=True)):
        in_chunks = partial(as_given_out, recipe, storages.hollow(x, x.device))
        state.memory.write(operator, *kept, in_chunks=in_chunks, item=i if len(made) > 1 else None)
        call.note(x, state, recipe, has_gradient=True)
    if operator is aten.clone.default and args[0].requires_grad and not torch.is_grad_enabled():
        with suppress(NeedsWhole), autograd.recording_again(), torch.enable_grad():
            made[0][1].with_gradient = _recipes(operator, pure, args, kwargs, call)[1][0]
    return made[0][0] if isinstance(found, Tensor) else tuple(x for x, _ in made)


def _is_an_ordinary_array(x: Tensor) -> bool:
    is_dense = x.layout == torch.strided and not x.is_nested
    return is_dense and not x.is_complex() and bool(state_of(x) or storages.has_no_dispatch(x))


def _with_positions(operator: Any, args: Any) -> tuple[Any, Any]:
    """Indexing, in the one form whose result's shape is known without the elements of a mask."""
    if operator is aten.index_select.default:
        x, dim, index = args
        is_a_list = index.ndim == 1 and index.dtype in (torch.int64, torch.int32)
        if (
            is_a_list
            and -x.ndim <= dim < x.ndim
            and index.device == x.device
            and (index >= 0).all()
        ):
            operator, args = aten.index.Tensor, (x, [*[None] * (dim % x.ndim), index])
    if operator is aten.index.Tensor:
        if any(map(hollow_state, args[1])):
            raise NeedsWhole
        args = (args[0], selecting.as_positions(*args))
    return operator, args


def _can_overwrite(x: Tensor, hollow: list[Tensor]) -> bool:
    """Eager refuses some writes to memory that overlaps, and the result of others is undefined."""
    others = [state.memory for y in hollow if y is not x and (state := hollow_state(y))]
    own = hollow_state(x)
    return own is not None and own.memory not in others and not storages.may_overlap_itself(x)


def _check_as_eager_would(operator: Any, args: Any, kwargs: Any) -> None:
    """Meta kernels let wrong dtypes and devices pass, so the real one runs on single elements."""

    def one_element(x: Tensor) -> Tensor:
        return torch.ones([1] * x.ndim, dtype=x.dtype, device=x.device)

    args, kwargs = tree_map_only(Tensor, one_element, (args, kwargs))
    operator(*args, **kwargs)


def _results_on_meta(operator: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    return operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))


def _recipes(
    operator: Any, pure: Any, args: Any, kwargs: Any, call: Recording
) -> tuple[Any, list[Recipe]]:
    """The operator's results on the meta device, and their recipes."""
    name, x = schemas.qualified_name(pure)[1], args[0]
    is_pointwise = extending.is_pointwise(pure, args, kwargs)
    is_moved = "device" in kwargs and kwargs["device"] not in (None, x.device)
    if is_moved or kwargs.get("pin_memory") or not (is_pointwise or name in _ALONG_THE_ROW):
        raise NeedsWhole
    if name not in _NEED_LONGER_ROWS:
        _check_as_eager_would(operator, args, kwargs)
    found = _results_on_meta(operator, args, kwargs)
    if is_pointwise:
        result = found if pure is operator else _results_on_meta(pure, args, kwargs)
        # Integers are left out, as dividing them may raise when it is too late.
        if result.dtype not in (*FLOATS, torch.float64, torch.bool):
            raise NeedsWhole
        recipe = extending.of_pointwise(pure, args, kwargs, result, call.own)
        return found, [replace(recipe, expr=extending.cast(recipe.expr, result.dtype, found.dtype))]
    if any(map(hollow_state, tree_leaves((args[1:], kwargs)))):
        raise NeedsWhole
    if name in extending.SOFTMAXES:
        return found, [extending.of_softmax(name, x, args[1], found)]
    if name in extending.REDUCTIONS:
        return found, extending.of_reduction(operator, args, kwargs, tree_leaves(found))
    if name == "index":
        return found, [selecting.of_index(x, recipe_for_use(x), args[1], found)]
    if kwargs.get("sparse_grad") or args[2].device != x.device:
        raise NeedsWhole
    labels = call.own(args[2]).expand(args[2].shape)
    return found, [selecting.of_gather(x, recipe_for_use(x), args[1], labels)]
