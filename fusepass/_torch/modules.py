"""Walking and copying FX modules."""

import copy

from torch.fx import GraphModule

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
