"""Reading and editing an ATen graph.

Buffer donation reads aliasing off the fake values, and the backward writes over what it believes
nobody else holds. So every edit here leaves each node's fake value on the right storage.
"""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass._torch import fakes, inference, schemas

aten = torch.ops.aten


def _example(like: Node, target: Any, args: Any, kwargs: Any) -> Any:
    examples = map_arg((args, kwargs), lambda node: node.meta["val"])
    return inference.dispatch(fakes.mode_of(like.meta["val"]), target, *examples, grad=False)


def call_like(like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = like.graph.call_function(target, args, kwargs)
    node.meta = like.meta | {"val": _example(like, target, args, kwargs)}
    node.meta.pop("tensor_meta", None)
    return node


def replace(old: Node, new: Node) -> None:
    """`new` is a fresh tensor. It takes over the fake value that the views of `old` refer to."""
    new.meta["val"] = old.meta["val"]
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def is_view(node: Node) -> bool:
    return node.target is operator.getitem or schemas.may_return_a_view(node.target)


def _only_reads(user: Node) -> bool:
    """Whether the user, and every view that it hands on, is only read by ATen's own operators."""
    if is_view(user):
        return all(map(_only_reads, user.users))
    is_aten = getattr(user.target, "namespace", None) in ("aten", "prims")
    return is_aten and not schemas.written_arguments(user.target)


def redirect_readers(old: Node, new: Node) -> None:
    """Let `new`, which has the same elements and strides in other memory, stand in for `old`
    wherever nobody could tell. Results, writes and unknown operators keep `old`.
    """
    views = old.replace_all_uses_with(new, lambda user: user is not new and _only_reads(user))
    for view in views:
        if is_view(view):
            view.meta["val"] = _example(old, view.target, view.args, view.kwargs)
            views += view.users


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets


def behind_aliases(node: Any) -> Any:
    while is_call(node, aten.alias.default, aten.detach.default):
        node = node.args[0]
    return node
