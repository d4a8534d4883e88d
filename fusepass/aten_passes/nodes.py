"""Reading and making nodes of an ATen graph."""

from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import fakes

aten = torch.ops.aten


def call_like(like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = like.graph.call_function(target, args, kwargs)
    examples = [arg.meta["val"] if isinstance(arg, Node) else arg for arg in args]
    with like.meta["val"].fake_mode:
        node.meta = like.meta | {"val": fakes.run(target, examples, kwargs, grad_enabled=False)}
    node.meta.pop("tensor_meta", None)
    return node


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets


def behind_aliases(node: Any) -> Any:
    while is_call(node, aten.alias.default, aten.detach.default):
        node = node.args[0]
    return node
