"""What happens when an ATen operator meets a deferred tensor, below autograd.

A view shares the hollow storage. While a `Recording` is open, an operator that has a recipe is put
off. Anything else runs at once, on the few rows that it reads or on whole logits.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fusepass._torch import autograd, schemas, storages
from fusepass._torch.storages import Layout
from fusepass.deferred import evaluating, extending, selecting
from fusepass.deferred.layers import GRADIENT_IS_SEEN, Layer
from fusepass.deferred.memory import FewRows, Memory, Read
from fusepass.deferred.recipes import NeedsWhole, Recipe
from fusepass.deferred.states import (
    JUST_RECORDED,
    State,
    has_gradient_as_recorded,
    hollow_state,
    make_whole,
    recipe_for_use,
    state_of,
)
from fusepass.rows.precision import FLOATS

aten = torch.ops.aten
Wrap = Callable[[Tensor, State], Tensor]  # makes a deferred tensor on a plain one's storage
_FEW = 8  # A few rows have this many times fewer elements than the logits.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_READS_NO_ELEMENTS = {
    *"empty_like zeros_like ones_like full_like rand_like randn_like randint_like".split(),
    *"new_empty new_empty_strided new_zeros new_ones new_full is_same_size".split(),
}
_open = threading.local()


@dataclass
class Recording:
    """One call of a torch function."""

    touched: list[Tensor] = field(default_factory=list)  # the deferred tensors that it gave
    created: set[Memory] = field(default_factory=set)
    private: list[Tensor] = field(default_factory=list)  # results that nobody else can write to
    _copies: dict[int, tuple[Tensor, int, Tensor]] = field(default_factory=dict)

    def own(self, x: Tensor) -> Tensor:
        """A copy that nobody can write to, and through which a gradient reaches the original.
        Version counters would not do, since they miss writes through `.data`.
        """
        if any(autograd.memory_of(x) == autograd.memory_of(each) for each in self.private):
            return x
        version = autograd.version_of(x)
        if id(x) not in self._copies or self._copies[id(x)][1] != version:
            distinct = x
            for dim in range(x.ndim):
                if x.stride(dim) == 0 and x.size(dim) > 1 and not x.requires_grad:
                    distinct = distinct.narrow(dim, 0, 1)
            self._copies[id(x)] = (x, version, distinct.clone())
        return self._copies[id(x)][2]

    def note(self, x: Tensor, recipe: Recipe | None, has_gradient: bool) -> None:
        state = state_of(x)
        assert state is not None
        state.set_recipe(recipe)
        state.onlookers |= {layer.onlookers for layer in (recipe.expr.layers if recipe else ())}
        state.node = JUST_RECORDED if has_gradient and torch.is_grad_enabled() else None
        self.touched.append(x)


@contextmanager
def recording() -> Iterator[Recording]:
    outer, _open.call = getattr(_open, "call", None), (call := Recording())
    try:
        yield call
    finally:
        _open.call = outer
        with storages.without_subclass_functions():
            for x in {id(x): x for x in call.touched}.values():
                state_of(x).note_recorded(x)  # type: ignore[union-attr]


def new_tensor(like: Tensor, device: torch.device, wrap: Wrap) -> Tensor:
    memory = Memory(storages.hollow(like, device))
    _open.call.created.add(memory)
    return wrap(memory.plain, State(memory, frozenset()))


def few_rows(x: Any) -> Callable[[], Tensor] | None:
    """If a deferred tensor is a small part of the logits, a function that computes only that."""
    state = hollow_state(x)
    if state is None or state.recipe is None:
        return None
    sizes = (len(layer.hidden) * len(layer.weight) for layer in state.recipe.expr.layers)
    if x.numel() * _FEW > min(sizes):
        return None
    try:
        recipe = recipe_for_use(x, needs_gradient=False)
    except NeedsWhole:
        return None
    return partial(evaluating.values_of, recipe, storages.hollow(x, x.device))


def dispatch(operator: Any, args: Any, kwargs: Any, wrap: Wrap) -> Any:
    namespace, name = schemas.qualified_name(operator)
    hollow = [x for x in tree_leaves((args, kwargs)) if hollow_state(x)]
    if operator is aten.detach.default:  # torch expects the same class back
        return _views(operator, args, kwargs, wrap)
    if not hollow or (name in _READS_NO_ELEMENTS and "out" not in kwargs):
        return _run_on_storage(operator, args, kwargs)
    if (result := storages.decomposed(operator, args, kwargs)) is not NotImplemented:
        return result
    is_a_view, reason = operator.is_view or name in _UNDECLARED_VIEWS, f"{name} needs them whole"
    try:
        if namespace == "aten" and is_a_view:
            return _views(operator, args, kwargs, wrap)
        if namespace == "aten" and getattr(_open, "call", None):
            return _put_off(operator, args, kwargs, wrap)
        if autograd.running_node() is not None:
            reason = GRADIENT_IS_SEEN
    except NeedsWhole as why:
        reason = f"{name} needs them whole: {why}" if str(why) else reason
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
        pass  # Eager raises its own error below, if there is one.
    reads_only = namespace == "aten" and not is_a_view and not schemas.is_in_place(operator)
    copies = {id(x): few_rows(x) for x in hollow} if reads_only and "strided" not in name else {}
    if copies and all(copies.values()):
        found = {key: compute() for key, compute in copies.items() if compute}
        args, kwargs = tree_map(lambda x: found.get(id(x), x), (args, kwargs))
    else:
        for x in hollow:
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


def _on_meta(x: Tensor) -> Tensor:
    state = hollow_state(x)
    count = state.memory.plain.numel() if state else x.untyped_storage().nbytes() // x.itemsize
    return torch.empty(count, dtype=x.dtype, device="meta").as_strided(*Layout.of(x))


def _views(operator: Any, args: Any, kwargs: Any, wrap: Wrap) -> Any:
    x, state = args[0], state_of(args[0])
    if state is None or any(isinstance(each, Tensor) for each in args[1:]):
        raise NeedsWhole
    is_detached = operator is aten.detach.default
    found = x if is_detached else operator(_on_meta(x), *args[1:], **kwargs)
    if not is_detached and any(
        view.dtype != x.dtype or view.is_neg() or view.is_conj() for view in tree_leaves(found)
    ):
        raise NeedsWhole
    recipe, call = state.recipe, getattr(_open, "call", None)
    has_gradient = call is not None and not is_detached and has_gradient_as_recorded(x, state)

    def view_of(like: Tensor) -> Tensor:
        with nullcontext() if is_detached else torch.inference_mode(x.is_inference()):
            view = wrap(Layout.of(like).over(x), State(state.memory, state.onlookers))
        is_plain = recipe is not None and recipe.finish is None and recipe.item is None
        own = selecting.of_view(x, recipe, like) if recipe and is_plain else None
        if call is None:
            state_of(view).set_recipe(own)  # type: ignore[union-attr]
        else:
            call.note(view, own, has_gradient)
        return view

    return tree_map_only(Tensor, view_of, found)


def _check_as_eager_would(operator: Any, args: Any, kwargs: Any) -> None:
    """Meta kernels let wrong dtypes and devices pass, so the real one runs on single elements."""

    def one_element(x: Tensor) -> Tensor:
        return torch.ones([1] * x.ndim, dtype=x.dtype, device=x.device)

    args, kwargs = tree_map_only(Tensor, one_element, (args, kwargs))
    operator(*args, **kwargs)


def _put_off(operator: Any, args: Any, kwargs: Any, wrap: Wrap) -> Any:
    call: Recording = _open.call
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    hollow = [x for x in tensors if hollow_state(x)]
    if not all(state_of(x) or storages.has_no_dispatch(x) for x in tensors):
        raise NeedsWhole
    if any(x.layout != torch.strided or x.is_nested or x.is_complex() for x in tensors):
        raise NeedsWhole
    if operator is aten.index_select.default and args[2].ndim == 1 and not (args[2] < 0).any():
        operator, args = aten.index.Tensor, (args[0], [*[None] * (args[1] % args[0].ndim), args[2]])
    if operator is aten.index.Tensor and hollow == [args[0]]:
        args = (args[0], selecting.as_positions(args[0], args[1]))
    pure = schemas.out_of_place(operator) if schemas.is_in_place(operator) else operator
    if pure is None or (pure is not operator and not _can_overwrite(args[0], hollow)):
        raise NeedsWhole
    with autograd.recording_again():
        found, recipes = _recipes(operator, pure, args, kwargs, call)
    results, device = tree_leaves(found), hollow[0].device
    layers = frozenset[Layer]().union(*(recipe.expr.layers for recipe in recipes))

    def operand(x: Tensor) -> Any:
        if (state := hollow_state(x)) is None:
            return call.own(x).detach().expand(x.shape)
        compute = None if x is args[0] and pure is not operator else few_rows(x)
        return FewRows(compute) if compute else Read(state.memory.step, Layout.of(x))

    kept = tree_map_only(Tensor, operand, (args, kwargs))
    for layer in layers:
        layer.copied_bytes += sum(call.own(x).nbytes for x in tensors if not hollow_state(x))
    made = [args[0]] if pure is not operator else [new_tensor(x, device, wrap) for x in results]
    for i, (x, recipe) in enumerate(zip(made, recipes, strict=True)):
        state = state_of(x)
        assert state is not None
        state.memory.write(operator, *kept, item=i if len(made) > 1 else None)
        call.note(x, recipe, has_gradient=True)
    return made[0] if isinstance(found, Tensor) else tuple(made)


def _can_overwrite(x: Tensor, hollow: list[Tensor]) -> bool:
    """Eager refuses some writes to memory that overlaps, and the result of others is undefined."""
    state = hollow_state(x)
    shares = (y for y in hollow if y is not x and state and state_of(y).memory is state.memory)  # type: ignore[union-attr]
    return (
        state is not None and not storages.may_overlap_itself(x) and not any(True for _ in shares)
    )


def _recipes(
    operator: Any, pure: Any, args: Any, kwargs: Any, call: Recording
) -> tuple[Any, list[Recipe]]:
    """The operator's results on the meta device, and their recipes."""
    name, x = schemas.qualified_name(pure)[1], args[0]
    is_pointwise = extending.is_pointwise(pure, args, kwargs)
    if not (
        is_pointwise or name in (*extending.SOFTMAXES, *extending.REDUCTIONS, "index", "gather")
    ):
        raise NeedsWhole
    if name == "_to_copy" and (
        kwargs.get("device") not in (None, x.device) or kwargs.get("pin_memory")
    ):
        raise NeedsWhole
    if name not in ("index", "gather", "topk", "kthvalue", "var", "std", "var_mean", "std_mean"):
        _check_as_eager_would(operator, args, kwargs)
    meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
    found = operator(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    if is_pointwise:
        # Integers are left out, as dividing them may raise when it is too late.
        if found.dtype not in (*FLOATS, torch.float64, torch.bool):
            raise NeedsWhole
        recipe = extending.of_pointwise(pure, args, kwargs, found, call.own)
        if pure is not operator:
            dtype = pure(*meta_args, **meta_kwargs).dtype
            recipe = replace(recipe, expr=extending.cast(recipe.expr, dtype, x.dtype))
        return found, [recipe]
    if sum(hollow_state(each) is not None for each in tree_leaves((args, kwargs))) > 1:
        raise NeedsWhole
    if name in extending.SOFTMAXES:
        return found, [extending.of_softmax(name, x, args[1], found)]
    if name == "index":
        return found, [selecting.of_index(x, recipe_for_use(x), args[1], found)]
    if name == "gather" and not kwargs.get("sparse_grad") and args[2].device == x.device:
        labels = call.own(args[2]).expand(args[2].shape)
        return found, [selecting.of_gather(x, recipe_for_use(x), args[1], labels)]
    if name not in extending.REDUCTIONS:
        raise NeedsWhole
    return found, extending.of_reduction(operator, args, kwargs, tree_leaves(found))
