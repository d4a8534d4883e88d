"""Runs the user's code and then puts their tensors, gradients and random state back."""

import functools
import inspect
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fusepass._torch import dynamo

_MOST_OBJECTS = 200_000
_LIBRARIES = ("torch", "numpy", "fusepass", "transformers", "_pytest", *sys.stdlib_module_names)


def reachable(roots: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Objects with a name for each: attributes, items, and what the user's functions refer to."""
    seen: dict[int, Any] = {}
    queue = deque(roots.items())
    while queue and len(seen) < _MOST_OBJECTS:
        name, item = queue.popleft()
        if id(item) not in seen and not isinstance(item, (str, int, float, type(None))):
            seen[id(item)] = item
            yield name, item
            queue.extend(_children(name, item))


def named_arguments(fn: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        return dict(signature.bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


def _is_users(item: Any) -> bool:
    return str(getattr(item, "__module__", "")).partition(".")[0] not in _LIBRARIES


def _children(name: str, item: Any) -> Iterator[tuple[str, Any]]:
    prefix = f"{name}." if name else ""
    if isinstance(item, dict):
        yield from (
            (f"{name}[{k!r}]" if isinstance(k, (str, int)) else name, v) for k, v in item.items()
        )
    elif isinstance(item, (list, tuple)):
        yield from ((f"{name}[{i}]", value) for i, value in enumerate(item))
    elif isinstance(item, types.MethodType):
        yield from ((name, item.__self__), (name, item.__func__))
    elif isinstance(item, functools.partial):
        yield from ((name, part) for part in (item.func, item.args, item.keywords))
    elif isinstance(item, types.FunctionType):
        yield from _referenced(item)
    elif isinstance(item, torch.nn.Module):
        members = (item._parameters.items(), item._buffers.items(), item.named_children())
        yield from ((prefix + key, value) for member in members for key, value in member)
    if isinstance(item, (type, types.ModuleType, Tensor)):
        return
    if _is_users(type(item)) or isinstance(
        item, (torch.nn.Module, torch.optim.Optimizer, types.SimpleNamespace)
    ):
        yield from ((prefix + key, value) for key, value in getattr(item, "__dict__", {}).items())
        if _is_users(type(item)):
            methods = vars(type(item)).values()
            yield from ((name, m) for m in methods if isinstance(m, types.FunctionType))


def _referenced(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    if _is_users(function):
        yield "default", function.__defaults__
        codes = [function.__code__]
        for code in codes:
            codes += [c for c in code.co_consts if isinstance(c, types.CodeType)]
            yield from (
                (n, function.__globals__[n]) for n in code.co_names if n in function.__globals__
            )


@contextmanager
def random_state_preserved() -> Iterator[None]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=list(devices)), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield


@contextmanager
def preserved(function: Any, args: Any, kwargs: Any) -> Iterator[dict[str, Tensor]]:
    """Yields the leaf tensors that the function can reach and that need a gradient, by name.

    Inside, their `.grad` starts as None.
    """
    with ExitStack() as undo:
        undo.enter_context(random_state_preserved())
        leaves = {}
        for name, item in list(reachable({"": function, "args": args, "kwargs": kwargs})):
            if isinstance(item, Tensor):
                undo.enter_context(_tensor_preserved(item))
                if item.is_leaf and item.requires_grad:
                    leaves[name] = item
            elif isinstance(item, torch.Generator):
                undo.callback(item.set_state, item.get_state())
            elif isinstance(item, torch.nn.Module):
                for table in (vars(item), item._buffers, item._parameters):
                    undo.callback(_refill, table, dict(table))
            elif isinstance(item, torch.optim.Optimizer):
                for entries in (item.state, *item.state.values(), *item.param_groups):
                    undo.callback(_refill, entries, dict(entries))
        yield leaves


def _refill(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    table.clear()
    table.update(contents)


@contextmanager
def _tensor_preserved(tensor: Tensor) -> Iterator[None]:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        yield
        return
    saved, gradient = _local(tensor).clone(), tensor.grad if tensor.is_leaf else None
    if tensor.is_leaf:
        tensor.grad = None
    try:
        with dynamo.version_preserved(tensor):
            yield
    finally:
        if tensor.layout == torch.strided and not _is_same(_local(tensor), saved):
            with torch.inference_mode(tensor.is_inference()):
                _local(tensor).data.copy_(saved)
        if tensor.is_leaf:
            tensor.grad = gradient


def _local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, so that saving it needs no other rank."""
    detached = tensor.detach()
    return detached.to_local() if hasattr(detached, "to_local") else detached


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape != b.shape or bool(((a == b) | ((a != a) & (b != b))).all())


def detached_arguments(args: Any, kwargs: Any) -> tuple[Any, Any, dict[int, Tensor]]:
    """Cuts arguments off from the user's autograd graph. Also gives each one's new leaf, by id."""
    leaves: dict[int, Tensor] = {}
    replacements: dict[int, Tensor] = {}

    def cut(tensor: Tensor) -> Tensor:
        if tensor.is_leaf:
            return tensor
        if id(tensor) not in leaves:
            leaves[id(tensor)] = tensor.detach().requires_grad_()
            replacements[id(tensor)] = leaves[id(tensor)].clone()  # may be changed in place
        return replacements[id(tensor)]

    args, kwargs = tree_map_only(Tensor, cut, (args, kwargs))
    return args, kwargs, leaves
