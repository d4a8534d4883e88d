"""Gives the backward a copy of each input that the forward overwrites.

The joint graph is functional: every node reads an input as it arrived, and the writes come last.
The partitioner forgets those writes. It may save such an input and recompute from it in the
backward, which then reads the new elements. A clone() in the program is no protection, since
Inductor has dropped it by now.

A copy that the backward turns out not to need is dropped again when the forward is lowered.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from fusepass._torch import fakes, inductor, schemas
from fusepass.codegen.nodes import aten, call_like, is_view


def snapshot_overwritten_inputs(graph: Graph) -> None:
    inputs = graph.find_nodes(op="placeholder")
    if not any("tangents" in str(node.target) for node in inputs):
        return
    for source in inputs:
        example = source.meta.get("val")
        is_dense = isinstance(example, torch.Tensor) and example.layout == torch.strided
        if is_dense and (write := inductor.forward_write(source)):
            copy = _snapshot(source, after=inputs[-1])
            # Other writes, such as set_, may give the input their operand's own memory.
            if write[0].op == "output" or write[0].target is aten.copy_.default:
                _require_in_forward(copy, *write)


def _snapshot(source: Node, after: Node) -> Node:
    with source.graph.inserting_after(after):
        copy = call_like(source, aten.clone.default, source)
    _keep_in_forward(copy)
    _move_readers(source, copy)
    return copy


def _keep_in_forward(node: Node) -> None:
    tags = {"recompute": CheckpointPolicy.MUST_SAVE, "partitioner_tag": "is_forward"}
    node.meta = {"val": node.meta["val"], **tags}


def _move_readers(old: Node, new: Node) -> None:
    """Makes every reader of `old` read `new`, opaque operators included. The graph's results and
    its writes keep `old`, and so do the views that lead to them.
    """
    for user in list(old.users):
        if user is new or user.op == "output" or schemas.is_in_place(user.target):
            continue
        if "as_strided" in str(user.target) and user.args[0] is old:
            # It addresses the storage, which the copy lays out in its own way.
            if is_view(user):
                _snapshot(user, after=user)
            else:
                user.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif is_view(user) and user.args[0] is old:
            args, kwargs = map_arg((user.args, user.kwargs), lambda n: new if n is old else n)
            with old.graph.inserting_after(user):
                of_copy = call_like(user, user.target, *args, **kwargs)
            _move_readers(user, of_copy)
            for view in (user, of_copy):
                if not view.users:
                    old.graph.erase_node(view)
        else:
            user.replace_input_with(old, new)


def _require_in_forward(copy: Node, writer: Node, index: int) -> None:
    """The partitioner honours MUST_SAVE only on a node that the forward needs, and a mask may be
    read by the backward alone. So the write is made to name the copy, which changes no value.
    """
    given: Any = writer.args[0] if writer.op == "output" else writer.args
    operands = list(given)
    value = operands[index]
    if not copy.users or not fakes.same_sizes(value.meta["val"].shape, copy.meta["val"].shape):
        return
    with copy.graph.inserting_after(max(value, copy)):
        operands[index] = call_like(copy, aten.copy.default, copy, value)
    _keep_in_forward(operands[index])
    writer.args = (operands,) if writer.op == "output" else tuple(operands)
