"""Finds the metadata of a call's result by running it on fake tensors."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from fusepass._torch import fakes


class MetadataInference:
    """A dispatch on fake tensors costs more than all else that a rewrite does for a node. So when
    a call gives a new tensor, its layout is kept, and later calls like it only allocate one.
    """

    def __init__(self, examples: Iterable[Any]) -> None:
        self._mode = next((x.fake_mode for x in examples if isinstance(x, FakeTensor)), None)
        self._layouts: dict[Hashable, tuple[Any, ...]] = {}

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, grad_enabled: bool) -> Any:
        try:
            key = function, _signature(args), _signature(tuple(kwargs.items())), grad_enabled
            layout = self._layouts.get(key)
        except TypeError:  # a symbolic size or a slice, which cannot be hashed
            return dispatch(self._mode, function, args, kwargs, grad_enabled)
        if layout is not None:
            return _allocate(self._mode, *layout)
        result = dispatch(self._mode, function, args, kwargs, grad_enabled)
        if _is_new_and_static(result, tree_leaves((args, kwargs))):
            self._mode, self._layouts[key] = result.fake_mode, _layout(result)
        return result


def dispatch(mode: Any, function: Callable[..., Any], args: Any, kwargs: Any, grad: bool) -> Any:
    """`mode` is the fake mode to use if no argument is a tensor."""
    tensors = [fakes.innermost(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    with (
        (fakes.mode_of(tensors) if tensors else mode) or nullcontext(),
        enable_python_dispatcher(),
        # The user's hooks, such as those of an enclosing checkpoint, must not see these tensors.
        _disable_saved_tensors_hooks_during_tracing(),
        torch.set_grad_enabled(grad),
    ):
        args, kwargs = tree_map_only(Tensor, _unwrapped, (args, kwargs))
        return function(*args, **kwargs)


def _layout(x: FakeTensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.fake_device, x.requires_grad


def _allocate(mode: Any, shape: Any, stride: Any, dtype: Any, device: Any, grad: bool) -> Tensor:
    with no_dispatch():
        meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta", requires_grad=grad)
    return FakeTensor(mode, meta, device)


def _signature(argument: Any) -> Any:
    if type(argument) is FakeTensor:
        return _layout(argument)
    if isinstance(argument, (tuple, list)):
        return isinstance(argument, list), *map(_signature, argument)
    if isinstance(argument, (Tensor, *fakes.SYMBOLIC)):
        raise TypeError
    return type(argument), argument


def _is_new_and_static(result: Any, arguments: list[Any]) -> bool:
    if type(result) is not FakeTensor or result.storage_offset() != 0:
        return False
    given = {fakes.storage(x) for x in arguments if isinstance(x, Tensor)}
    return all(isinstance(n, int) for n in result.shape) and fakes.storage(result) not in given


def _unwrapped(x: Tensor) -> Tensor:
    """Transforms such as vmap have ended by now, so their wrappers are replaced. A wrapper does
    not say whether it needs a gradient, so its replacement does need one.
    """
    if not fakes.is_transformed(x):
        return x
    plain = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    with torch.enable_grad():  # A leaf could not be written to.
        return plain.requires_grad_().clone() if plain.is_floating_point() else plain
