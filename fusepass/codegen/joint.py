"""Simplifies the joint graph, before the partitioner decides what the backward needs.

This runs after Inductor's own patterns, which look for the graph that autograd wrote.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from fusepass._torch import fakes, inductor, schemas
from fusepass.codegen import nodes
from fusepass.codegen.nodes import aten, behind_aliases, call_like, is_call, redirect_readers
from fusepass.codegen.saving import save_operands_of_row_programs
from fusepass.codegen.snapshots import snapshot_overwritten_inputs
from fusepass.graph.origins import is_rewritten


def simplify(graph: Graph) -> None:
    for node in list(graph.nodes):
        if step := _STEPS.get(node.target):
            with graph.inserting_before(node):
                step(node)
    save_operands_of_row_programs(graph)
    snapshot_overwritten_inputs(graph)


def _simplify_select(node: Any) -> None:
    value = behind_aliases(node.args[1])
    if value is behind_aliases(node.args[2]) and _same_type(value.meta["val"], node.meta["val"]):
        _drop_gate(node, value)
    else:
        _choose_between_floats(node)


def _same_type(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.device == b.device and a.dtype == b.dtype


def _drop_gate(node: Node, value: Node) -> None:
    """where(live, v, v.detach()) has done its work in the backward, and is v in the forward."""
    have, want = value.meta["val"], node.meta["val"]
    if fakes.same_sizes(have.shape, want.shape) and fakes.same_sizes(have.stride(), want.stride()):
        redirect_readers(node, value)
    # Pointwise users accept any layout. Others may have been traced for this one.
    elif all(torch.Tag.pointwise in getattr(user.target, "tags", ()) for user in node.users):
        if all(isinstance(size, int) for size in want.shape):
            redirect_readers(node, call_like(node, aten.expand.default, value, list(want.shape)))
    if not node.users:
        node.graph.erase_node(node)


def _choose_between_floats(node: Any) -> None:
    """logsigmoid's backward chooses between int64 constants, which is slow in vector code."""
    if node.meta["val"].dtype != torch.int64:
        return
    choices = [_small_integer(choice) for choice in node.args[1:]]
    if None in choices or not all(
        is_call(user, aten.mul.Tensor, aten.sub.Tensor) and user.meta["val"].dtype == torch.float32
        for user in node.users
    ):
        return
    kind = {"dtype": torch.float32, "device": node.meta["val"].device}
    floats = [call_like(node, aten.full.default, [], choice, **kind) for choice in choices]
    node.replace_all_uses_with(call_like(node, aten.where.self, node.args[0], *floats))
    node.graph.erase_node(node)


def _small_integer(node: Any) -> int | None:
    if not is_call(node, aten.scalar_tensor.default, aten.full.default) or node.meta["val"].ndim:
        return None
    return node.args[-1] if isinstance(node.args[-1], int) and abs(node.args[-1]) <= 256 else None


def _drop_sign(node: Any) -> None:
    """abs(-x) is abs(x), so logsigmoid(x) and logsigmoid(-x) share their exp and log1p."""
    if is_call(node.args[0], aten.neg.default) and node.meta["val"].is_floating_point():
        node.update_arg(0, node.args[0].args[0])


def _keep_nan(node: Any) -> None:
    """Eager gives smooth_l1_loss a slope of NaN at NaN. Its decomposition takes the sign, 0."""
    # By name, since torch has more than one object for this operator.
    if str(node.meta.get("original_aten")).startswith("aten.smooth_l1_loss_backward"):
        x = node.args[0]
        is_nan, sign = call_like(node, aten.ne.Tensor, x, x), call_like(node, aten.sign.default, x)
        nodes.replace(node, call_like(node, aten.where.self, is_nan, x, sign))


def _multiply_by_reciprocal(node: Any) -> None:
    """A softmax's sum lies between 1 and the row's length, so its reciprocal is safe."""
    e, total = node.args[:2]
    is_softmax = node.meta.get("original_aten") is aten._softmax.default
    is_share = is_call(e, aten.exp.default) and is_call(total, aten.sum.dim_IntList)
    if is_softmax and is_share and total.args[0] is e and fakes.is_on_cpu(node.meta["val"]):
        reciprocal = call_like(node, aten.reciprocal.default, total)
        nodes.replace(node, call_like(node, aten.mul.Tensor, e, reciprocal))


def _round_before_shifting(node: Any) -> None:
    """Fused into one FMA, a * b - max(a * b) leaves the product's rounding error at the maximum,
    and exp() of that can overflow. Inductor guards its own softmax; a select guards ours.
    """
    x, shift = node.args[:2]
    if not is_rewritten(node) or not isinstance(shift, Node) or not _may_be_a_product(x):
        return
    if inductor.may_use_fma(node.meta["val"]) and _is_a_maximum(shift):
        is_maximum = call_like(node, aten.eq.Tensor, x, shift)
        node.update_arg(0, call_like(node, aten.where.self, is_maximum, shift, x))


def _may_be_a_product(node: Any) -> bool:
    """Views, casts and signs do not keep a compiler from fusing the product into an FMA."""
    while isinstance(node, Node) and (
        schemas.may_return_a_view(node.target)
        or is_call(node, aten.neg.default, torch.ops.prims.convert_element_type.default)
    ):
        node = node.args[0]
    return is_call(node, aten.mul.Tensor, aten.div.Tensor)


def _is_a_maximum(shift: Node, depth: int = 6) -> bool:
    if is_call(shift, aten.amax.default, aten.maximum.default):
        return True
    return depth > 0 and any(_is_a_maximum(n, depth - 1) for n in shift.all_input_nodes)


_STEPS: dict[Any, Callable[[Node], None]] = {
    aten.where.self: _simplify_select,
    aten.abs.default: _drop_sign,
    aten.sign.default: _keep_nan,
    aten.div.Tensor: _multiply_by_reciprocal,
    aten.sub.Tensor: _round_before_shifting,
}
