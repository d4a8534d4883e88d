"""Walking and copying FX modules, and stepping into the calls of ordinary ones."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from fusepass._torch import dynamo

_TABLES = ("_modules", "_parameters", "_buffers")
_HOOKS = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks")
_APPLY = inspect.getattr_static(torch.autograd.Function, "apply")
_interceptors: list[Callable[..., Any]] = []
_entered = Counter[Callable[..., Any]]()


def graph_modules(module: GraphModule) -> list[GraphModule]:
    return [m for m in module.modules() if isinstance(m, GraphModule)]


def copy_graphs(module: GraphModule) -> GraphModule:
    """A module with copies of the graph and all sub-graphs. Tensors and layers are shared."""
    result = GraphModule(module, copy.deepcopy(module.graph))
    result.meta, result.training = dict(module.meta), module.training
    for name in (*_TABLES, *_HOOKS):
        setattr(result, name, copy.copy(getattr(module, name)))
    for name, child in module.named_children():
        if isinstance(child, GraphModule):
            result._modules[name] = copy_graphs(child)
    return result


def copy_of_graph(module: GraphModule) -> Graph:
    original, graph = module.graph, Graph(owning_module=module)
    graph.set_codegen(original._codegen)
    copies: dict[Node, Node] = {}
    for node in original.nodes:
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        # Dynamo hangs attributes of its own on placeholders.
        vars(copy).update({k: v for k, v in vars(node).items() if k not in vars(copy)})
    return graph


@dynamo.never_compiled
def _intercepted_call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo runs this frame as it is, but would compile any that it calls."""
    call = module._call_impl
    if not (torch.compiler.is_compiling() or dynamo.frame_callback()):
        for interceptor in _interceptors:
            call = partial(interceptor, call, module)
    return call(*args, **kwargs)


def intercept_calls(interceptor: Callable[..., Any]) -> None:
    """Has `interceptor(call, module, *args, **kwargs)` run for each uncompiled call of a module."""
    if interceptor not in _interceptors:
        _interceptors.append(interceptor)
    torch.nn.Module._compiled_call_impl = _intercepted_call


@contextmanager
def calls_intercepted(interceptor: Callable[..., Any]) -> Iterator[None]:
    """A second thread that enters this shares the first one's interceptor."""
    _entered[interceptor] += 1
    intercept_calls(interceptor)
    try:
        yield
    finally:
        _entered[interceptor] -= 1
        if not _entered[interceptor]:
            _interceptors.remove(interceptor)
        if not _interceptors:
            torch.nn.Module._compiled_call_impl = None


@contextmanager
def functions_intercepted(interceptor: Callable[..., Any]) -> Iterator[None]:
    """Has `interceptor(apply, function, *args, **kwargs)` run for each autograd.Function."""

    @dynamo.never_compiled
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return cls.apply(*args, **kwargs)  # Dynamo knows this spelling.
        return interceptor(_APPLY.__get__(None, cls), cls, *args, **kwargs)

    _entered[interceptor] += 1
    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment]
    try:
        yield
    finally:
        _entered[interceptor] -= 1
        if not _entered[interceptor]:
            torch.autograd.Function.apply = _APPLY  # type: ignore[method-assign]


def _replace_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@contextmanager
def beneath_other_modes(mode: Any) -> Iterator[None]:
    """Others may then be left in any order. Only a default device stays lower, as it must."""
    modes = _get_current_function_mode_stack()
    lowest = [each for each in modes[:1] if isinstance(each, DeviceContext)]
    _replace_function_modes([*lowest, mode, *modes[len(lowest) :]])
    try:
        yield
    finally:
        _replace_function_modes([m for m in _get_current_function_mode_stack() if m is not mode])


@contextmanager
def mode_set_aside(mode: Any) -> Iterator[None]:
    modes = _get_current_function_mode_stack()
    _replace_function_modes([each for each in modes if each is not mode])
    try:
        yield
    finally:
        _replace_function_modes(modes)


def innermost_function_mode() -> Any:
    count = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(count - 1) if count else None


@contextmanager
def function_mode_replaced(kind: type, mode: Any) -> Iterator[None]:
    """Sets the innermost mode aside if it is of that kind, and enters `mode` if there is one."""
    is_replaced = isinstance(innermost_function_mode(), kind)
    outer = torch._C._pop_torch_function_stack() if is_replaced else None
    try:
        with mode or nullcontext():
            yield
    finally:
        if outer is not None:
            torch._C._push_on_torch_function_stack(outer)
