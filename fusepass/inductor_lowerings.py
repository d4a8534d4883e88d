"""How rewritten graphs reach Inductor's kernels.

The fusepass operators are composites, so Inductor lowers their ATen definitions and fuses them
with their neighbours. What is left to do here is to simplify the ATen graph once autograd has run,
and to switch on our C++ for this compile alone.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fusepass._torch import cpp_codegen, fakes, row_fusion
from fusepass.graph.editor import is_transient
from fusepass.options import Options

aten = torch.ops.aten


def inductor_config(options: Options, patches: dict[str, Any]) -> dict[str, Any]:
    """The user's Inductor options, with our passes chained to any of their own."""
    cpp_codegen.install()
    row_fusion.install()
    hooks = {"joint_custom_pre_pass": simplify, "post_grad_custom_post_pass": None}
    passes = {
        hook: _Pass(options, ours, patches.get(hook, getattr(config, hook)))
        for hook, ours in hooks.items()
    }
    return patches | passes


class _Pass(CustomGraphPass):
    def __init__(self, options: Options, ours: Callable[[Graph], None] | None, theirs: Any) -> None:
        self.fusepass_options, self.ours = options, ours
        self.theirs = (
            list(theirs) if isinstance(theirs, (list, tuple)) else [theirs] if theirs else []
        )

    def __call__(self, graph: Graph) -> None:
        for graph_pass in filter(None, [self.ours, *self.theirs]):
            graph_pass(graph)

    def uuid(self) -> Any:
        """None, which turns caching off, if one of the user's passes cannot be identified."""
        theirs = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.theirs]
        options = self.fusepass_options
        ours = (_source_digest(), options.numerics, options.exclude, options.huge_pages)
        return None if None in theirs else repr((ours, theirs))


@cache
def _source_digest() -> str:
    """Operators are cached by name alone, so an edited definition must change the key."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def simplify(graph: Graph) -> None:
    """Runs on the joint graph, before the partitioner decides what the backward needs."""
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


def _call(like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = like.graph.call_function(target, args, kwargs)
    examples = [arg.meta["val"] if isinstance(arg, Node) else arg for arg in args]
    with like.meta["val"].fake_mode:
        node.meta = like.meta | {"val": fakes.run(target, examples, kwargs, grad_enabled=False)}
    node.meta.pop("tensor_meta", None)
    return node


def _is(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets


def _behind_aliases(node: Any) -> Any:
    while _is(node, aten.alias.default, aten.detach.default):
        node = node.args[0]
    return node


def _drop_gate(node: Node) -> Node | None:
    """where(live, v, v.detach()) has done its work in the backward, and is v in the forward."""
    value = _behind_aliases(node.args[1])
    is_output = any(user.op == "output" for user in node.users)
    if value is not _behind_aliases(node.args[2]) or is_output:
        return None
    have, want = value.meta["val"], node.meta["val"]
    if have.device != want.device:
        return None
    if fakes.same_sizes(have.shape, want.shape) and fakes.same_sizes(have.stride(), want.stride()):
        return value
    # Pointwise users accept any layout. Others may have been traced for this one.
    if all(torch.Tag.pointwise in getattr(user.target, "tags", ()) for user in node.users):
        if all(isinstance(size, int) for size in want.shape):
            return _call(node, aten.expand.default, value, list(want.shape))
    return None


def _float_choice(node: Any) -> Node | None:
    """logsigmoid's backward chooses between int64 constants, which is slow in vector code."""
    choices = node.args[1:]
    if node.meta["val"].dtype != torch.int64 or not all(
        _is(c, aten.scalar_tensor.default) for c in choices
    ):
        return None
    is_small = all(isinstance(c.args[0], int) and abs(c.args[0]) <= 256 for c in choices)
    if not is_small or not all(
        _is(user, aten.mul.Tensor, aten.sub.Tensor) and user.meta["val"].dtype == torch.float32
        for user in node.users
    ):
        return None
    floats = [
        _call(c, aten.scalar_tensor.default, c.args[0], **(c.kwargs | {"dtype": torch.float32}))
        for c in choices
    ]
    return _call(node, aten.where.self, node.args[0], *floats)


def _drop_sign(node: Any) -> None:
    """abs(-x) is abs(x), so logsigmoid(x) and logsigmoid(-x) share their exp and log1p."""
    if _is(node.args[0], aten.neg.default) and node.meta["val"].is_floating_point():
        node.update_arg(0, node.args[0].args[0])


def _one_reciprocal_a_row(node: Any) -> Node | None:
    """A softmax's sum lies between 1 and the row's length, so its reciprocal is safe."""
    e, total = node.args[:2]
    if (
        not _is(e, aten.exp.default)
        or not _is(total, aten.sum.dim_IntList)
        or total.args[0] is not e
    ):
        return None
    shifted = e.args[0]
    is_shifted = _is(shifted, aten.sub.Tensor) and _is(shifted.args[1], aten.amax.default)
    if not is_shifted or shifted.args[1].args != (shifted.args[0], *total.args[1:]):
        return None
    if node.meta["val"].device.type != "cpu":
        return None
    return _call(node, aten.mul.Tensor, e, _call(node, aten.reciprocal.default, total))


_STEPS: dict[Any, Callable[[Node], Node | None]] = {
    aten.where.self: lambda node: _drop_gate(node) or _float_choice(node),
    aten.abs.default: _drop_sign,
    aten.div.Tensor: _one_reciprocal_a_row,
}
