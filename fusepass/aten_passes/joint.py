"""Simplifies the joint graph, before the partitioner decides what the backward needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fusepass._torch import fakes
from fusepass.aten_passes.nodes import aten, behind_aliases, call_like, is_call
from fusepass.graph.editor import is_transient


def simplify(graph: Graph) -> None:
    for node in list(graph.nodes):
        step = _STEPS.get(node.target)
        with graph.inserting_before(node):
            replacement = step(node) if step else None
        if replacement is not None:
            node.replace_all_uses_with(replacement)
            graph.erase_node(node)
    for node in filter(_is_recomputed, graph.nodes):
        node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


def _is_recomputed(node: Node) -> bool:
    """Left to itself, the partitioner saves some of a row kernel's full-size intermediates."""
    is_forward = node.meta.get("partitioner_tag") == "is_forward"
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_transient(node) and is_forward and is_pointwise and "recompute" not in node.meta


def _drop_gate(node: Node) -> Node | None:
    """where(live, v, v.detach()) has done its work in the backward, and is v in the forward."""
    value = behind_aliases(node.args[1])
    is_output = any(user.op == "output" for user in node.users)
    if value is not behind_aliases(node.args[2]) or is_output:
        return None
    have, want = value.meta["val"], node.meta["val"]
    if have.device != want.device:
        return None
    if fakes.same_sizes(have.shape, want.shape) and fakes.same_sizes(have.stride(), want.stride()):
        return value
    # Pointwise users accept any layout. Others may have been traced for this one.
    if all(torch.Tag.pointwise in getattr(user.target, "tags", ()) for user in node.users):
        if all(isinstance(size, int) for size in want.shape):
            return call_like(node, aten.expand.default, value, list(want.shape))
    return None


def _float_choice(node: Any) -> Node | None:
    """logsigmoid's backward chooses between int64 constants, which is slow in vector code."""
    choices = node.args[1:]
    if node.meta["val"].dtype != torch.int64 or not all(
        is_call(c, aten.scalar_tensor.default) for c in choices
    ):
        return None
    is_small = all(isinstance(c.args[0], int) and abs(c.args[0]) <= 256 for c in choices)
    if not is_small or not all(
        is_call(user, aten.mul.Tensor, aten.sub.Tensor) and user.meta["val"].dtype == torch.float32
        for user in node.users
    ):
        return None
    floats = [
        call_like(c, aten.scalar_tensor.default, c.args[0], **(c.kwargs | {"dtype": torch.float32}))
        for c in choices
    ]
    return call_like(node, aten.where.self, node.args[0], *floats)


def _drop_sign(node: Any) -> None:
    """abs(-x) is abs(x), so logsigmoid(x) and logsigmoid(-x) share their exp and log1p."""
    if is_call(node.args[0], aten.neg.default) and node.meta["val"].is_floating_point():
        node.update_arg(0, node.args[0].args[0])


def _one_reciprocal_a_row(node: Any) -> Node | None:
    """A softmax's sum lies between 1 and the row's length, so its reciprocal is safe."""
    e, total = node.args[:2]
    if (
        not is_call(e, aten.exp.default)
        or not is_call(total, aten.sum.dim_IntList)
        or total.args[0] is not e
    ):
        return None
    shifted = e.args[0]
    is_shifted = is_call(shifted, aten.sub.Tensor) and is_call(shifted.args[1], aten.amax.default)
    if not is_shifted or shifted.args[1].args != (shifted.args[0], *total.args[1:]):
        return None
    if not fakes.is_on_cpu(node.meta["val"]):
        return None
    return call_like(node, aten.mul.Tensor, e, call_like(node, aten.reciprocal.default, total))


_STEPS: dict[Any, Callable[[Node], Node | None]] = {
    aten.where.self: lambda node: _drop_gate(node) or _float_choice(node),
    aten.abs.default: _drop_sign,
    aten.div.Tensor: _one_reciprocal_a_row,
}
