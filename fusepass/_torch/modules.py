"""Walking and copying FX modules, and stepping into the calls of ordinary ones."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.fx import Graph, GraphModule, Node

_TABLES = ("_modules", "_parameters", "_buffers")
_HOOKS = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks")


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


def intercept_calls(call: Callable[..., Any]) -> None:
    """Has `call(module, *args, **kwargs)` run for each module that `Module.compile` has not."""
    skip_code(call.__code__)
    torch.nn.Module._compiled_call_impl = call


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
