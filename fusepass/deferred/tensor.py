"""The deferred tensor: a real tensor, with a place in autograd's graph, and no elements yet."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from fusepass._torch import autograd, dynamo, schemas, storages, wrappers
from fusepass._torch.storages import Layout
from fusepass.deferred import dispatching, evaluating, losses, recording
from fusepass.deferred.layers import Onlookers
from fusepass.deferred.recipes import REFUSALS, Expr, Recipe
from fusepass.deferred.states import (
    SLOT,
    State,
    follow_through_ddp,
    hollow_state,
    make_whole,
    state_of,
)
from fusepass.log import headline, logger, warn_once
from fusepass.nonfinite.watch import NonFiniteError

# These read nothing but a tensor's description.
_QUERIES = {
    *"size dim ndimension numel nelement stride storage_offset element_size get_device".split(),
    *"is_contiguous is_floating_point is_complex is_signed is_conj is_neg is_inference".split(),
    *"_is_view has_names result_type __len__ __hash__ __dir__".split(),
}
_ATTRIBUTES_THAT_DO_MORE = {
    *"T mT H mH data real grad_fn _grad_fn __cuda_array_interface__".split()
}
# These reach the elements through ATen alone, and do not have the name of one of its operators.
_SPELLINGS = {
    *"T mT H mH data real float double half bfloat16 bool long int type __getitem__".split(),
    *"new new_tensor".split(),
    *"__setitem__ __neg__ __pos__ __abs__ __invert__".split(),
    *(f"__{name}__" for name in "eq ne lt le gt ge".split()),
    *(
        f"__{prefix}{name}__"
        for name in "add sub mul div truediv floordiv mod pow and or xor matmul".split()
        for prefix in ("", "r", "i")
    ),
}
_PYTHON_OPERATORS = {"torch.nn.functional", "torch.functional"}
_PYTHON_OPERATORS |= {f"torch._C._{name}" for name in ("special", "linalg", "nn")}
# These refuse a subclass, would put its name in their result, or are called while dispatch is off,
# as by torch.tensor. The first only read the elements, and the others share them.
_READERS = {"tolist", "__repr__", "__format__", "__float__", "__int__", "__bool__", "__complex__"}
_SHARERS = {"numpy", "__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__"}
_SEE_GRADIENTS = {"register_hook", "retain_grad", "__set__"}
_SEE_STORAGE = {"is_set_to", "set_", "backward", "requires_grad_"}
_FAILED = "computing this in chunks failed"


class Deferred(Tensor):
    __slots__ = (SLOT,)

    @classmethod
    @dynamo.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_a_query = name in _QUERIES
        if name == "__get__":
            name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
            is_a_query = name not in _ATTRIBUTES_THAT_DO_MORE
        if not all(kind is Deferred or kind is Tensor for kind in types):
            return _beside_other_subclasses(func, name, args, kwargs or {})
        with storages.without_subclass_functions():
            if is_a_query:
                return func(*args, **kwargs or {})
            return _call(func, name, args, kwargs or {})

    @classmethod
    @dynamo.untraced
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with storages.without_subclass_functions():
            return dispatching.dispatch(func, args, kwargs or {}, wrap)

    def as_subclass(self, cls: Any) -> Any:
        """Torch tells a subclass nothing of this call."""
        return as_ordinary(self, "as_subclass needs them whole").as_subclass(cls)

    @property
    @dynamo.untraced
    def _stand_in(self) -> Tensor:
        """What Dynamo traces with in this tensor's place. Its guards compare tensors by identity,
        so this is the same one for as long as it fits.
        """
        state: State = getattr(self, SLOT)
        with storages.without_subclass_functions():
            facts = (Layout.of(self), self.dtype, self.requires_grad, self.is_leaf)
            description = (*facts, autograd.memory_of(self))
            if state.stand_in is None or state.stand_in[0] != description:
                plain = storages.described_like(self, storages.plain_alias(self))
                state.stand_in = (description, plain)
        return state.stand_in[1]


def wrap(plain: Tensor, state: State) -> Tensor:
    x = storages.as_subclass(Deferred, plain)
    setattr(x, SLOT, state)
    return x


def as_ordinary(x: Any, reason: str) -> Any:
    """For a deferred tensor, a plain view of all of it."""
    if state_of(x) is None:
        return x
    with storages.without_subclass_functions(), torch.enable_grad():
        make_whole(x, reason)
        with storages.without_subclass_dispatch():
            return x.view_as(x)


def _beside_other_subclasses(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    reason = f"{name} also has a tensor of another class"
    args, kwargs = tree_map(lambda x: as_ordinary(x, reason), (args, kwargs))
    return func(*args, **kwargs)


def _goes_through_aten(func: Any, name: str) -> bool:
    if isinstance(func, schemas.OPERATORS):
        return schemas.qualified_name(func)[0] == "aten"
    module = getattr(func, "__module__", None) or "torch"  # a method has none
    if name in _SEE_STORAGE or module.partition(".")[0] != "torch":
        return False
    is_named_so = module in ("torch", "torch._tensor") and schemas.aten_operator(name) is not None
    return is_named_so or name in _SPELLINGS or module in _PYTHON_OPERATORS


def _call(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    for x in tree_leaves((args, kwargs)):
        follow_through_ddp(x)
    if name == "register_hook" and wrappers.is_fsdp_hook(args[-1]):
        return func(*args, **kwargs)
    if name in _READERS or name in _SHARERS:
        return _on_a_plain_tensor(func, name, args, kwargs)
    if name in ("grad_fn", "_grad_fn"):
        for onlookers in _onlookers_of(args):
            onlookers.has_given_a_node = True
        return func(*args)
    # We would not hear what the user's own function does with them.
    calls_back = name != "register_hook" and any(map(_is_a_function, (*args, *kwargs.values())))
    if (
        calls_back
        or name in _SEE_GRADIENTS
        or func in (torch.autograd.grad, torch.autograd.backward)
    ):
        for onlookers in _onlookers_of((args, kwargs)):
            onlookers.is_certain = True
        if name != "__set__" and not calls_back:
            return func(*args, **kwargs)
    if calls_back or not _goes_through_aten(func, name) or storages.is_subclass_dispatch_off():
        for x in tree_leaves((args, kwargs)):
            make_whole(x, f"{name} needs them whole")
    elif storages.is_plain_eager() and any(map(hollow_state, tree_leaves((args, kwargs)))):
        result = _loss(func, args, kwargs) if func in losses.LOSSES else None
        return _recorded(func, args, kwargs) if result is None else result
    return func(*args, **kwargs)


def _is_a_function(x: object) -> bool:
    return callable(x) and not isinstance(x, type)


def _onlookers_of(arguments: Any) -> list[Onlookers]:
    states = filter(None, map(state_of, tree_leaves(arguments)))
    return [onlookers for state in states for onlookers in state.onlookers]


def _on_a_plain_tensor(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    x, *others = args
    if compute := name in _READERS and evaluating.few_rows(x):
        values = compute()
    else:
        make_whole(x, f"{name.strip('_')} needs them whole")
        values = storages.plain_alias(x)
    plain = storages.described_like(x, values)
    vars(plain).update(vars(x))
    if name == "__deepcopy__":  # The memo goes by id, so what it has seen must stay alive.
        others[0].setdefault(id(others[0]), []).append(plain)
    result = func(plain, *others, **kwargs)
    if isinstance(result, str) and x.grad_fn is not None:
        return result.replace(type(plain.grad_fn).__name__, type(x.grad_fn).__name__)
    return result


def _loss(func: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor | None:
    try:
        with recording.recording():
            given = losses.arguments_of(func, args, kwargs)
        if given is None:
            return None
        recipe, like = losses.recipe_of(func, given)
    except (*REFUSALS, AttributeError):
        return None  # The operators that it is composed of raise eager's error, if there is one.
    ordinary = [x for x in given.values() if isinstance(x, Tensor) and not state_of(x)]
    for layer in recipe.expr.layers:
        layer.onlookers.note_operands(ordinary)
    recorded = losses.recorded(func, given, like)

    def on_whole_logits() -> list[Tensor]:
        return [func(**{name: as_ordinary(x, _FAILED) for name, x in given.items()})]

    return _computed([recipe], [recorded], on_whole_logits)[0]


def _recorded(func: Any, args: Any, kwargs: Any) -> Any:
    """The call is put off, and then those of its results that are small are computed."""
    with recording.recording() as call:
        result = func(*args, **kwargs)
    small: dict[Expr, list[tuple[Recipe, Tensor]]] = defaultdict(list)
    for x in tree_leaves(result):
        state = hollow_state(x)
        if state and state.memory in call.created and state.recipe and state.recipe.is_small:
            if state.node is not None or not x.requires_grad:
                small[state.recipe.expr].append((state.recipe, x))
    found: dict[int, Tensor] = {}
    for pairs in small.values():
        recipes, recorded = zip(*pairs, strict=True)
        values = _computed(recipes, recorded, partial(_all_ordinary, recorded))
        found.update(zip(map(id, recorded), values, strict=True))
    return tree_map(lambda x: found.get(id(x), x), result) if found else result


def _all_ordinary(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [as_ordinary(x, _FAILED) for x in tensors]


def _computed(
    recipes: Sequence[Recipe],
    recorded: Sequence[Tensor],
    on_whole_logits: Callable[[], list[Tensor]],
) -> Sequence[Tensor]:
    """If chunks fail, whole logits give either eager's own error or the result."""
    try:
        return evaluating.computed(recipes, recorded)
    except (torch.OutOfMemoryError, NonFiniteError, Warning):
        raise
    except Exception as error:
        logger.debug("a deferred result failed", exc_info=True)
        problem = headline(error)
    results = on_whole_logits()
    warn_once("deferred", f"made deferred logits whole, as their chunks failed with {problem}")
    return results
