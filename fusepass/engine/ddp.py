"""Lets the rules see a graph before DDP cuts it into pieces.

Under DDP, Dynamo cuts a graph where a bucket of gradients ends, so that its all-reduce can overlap
the rest of the backward, and calls the backend on each piece. A piece does not show which of its
inputs were computed, or what is later masked or tested. So our backend gets the whole graph, and
torch cuts the rewritten one.
"""

import copy
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusepass._torch import dynamo
from fusepass._torch.patching import Original, Patch
from fusepass.engine.mask_capture import our_backend_in
from fusepass.graph import table
from fusepass.graph.calls import parsed_op
from fusepass.graph.downstream import elements_read_by
from fusepass.graph.effects import Effects
from fusepass.graph.names import op_of, tensor_of
from fusepass.graph.origins import is_rewritten
from fusepass.graph.table import Op
from fusepass.graph.walking import walk

Compile = Callable[[GraphModule, Sequence[Any]], Any]
# For each graph that is being compiled under DDP, what cuts it and compiles the pieces.
_cutters: dict[GraphModule, Callable[[Sequence[Any], Compile], Any]] = {}


def _compile_fn(
    original: Original, self: Any, gm: GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Any:
    if our_backend_in(self.backend_compile_fn)[0] is None:
        return original(self, gm, example_inputs, **settings)
    _cutters[gm] = partial(_cut, original, self, gm)
    try:
        return self.backend_compile_fn(gm, example_inputs, **settings)
    finally:
        del _cutters[gm]


def _cut(
    original: Original, optimizer: Any, gm: GraphModule, inputs: Sequence[Any], compile_it: Compile
) -> Any:
    own = copy.copy(optimizer)
    own.backend_compile_fn = compile_it
    dynamo.forget_pieces()  # An earlier attempt may have failed halfway.
    if any(map(is_rewritten, gm.graph.nodes)):
        _unpack_lists_at_once(gm.graph)
        _detach_what_gets_no_gradient(gm.graph)
        gm.recompile()
        joined = _joined_to_the_call_before(gm.graph)

        def count_parameters(bucket: Any, node: Node) -> None:
            """A piece starts at the call whose parameters fill its bucket."""
            if node not in joined:
                optimizer.add_param_args(bucket, node)

        own.add_param_args = count_parameters
    return original(own, gm, inputs)


def compile_in_pieces(gm: GraphModule, inputs: Sequence[Any], compile_it: Compile) -> Any:
    """Outside DDP, the graph is its one piece."""
    return _cutters[gm](inputs, compile_it) if gm in _cutters else compile_it(gm, inputs)


def _joined_to_the_call_before(graph: Graph) -> set[Node]:
    """The calls at which no piece may start.

    Torch may lose a gradient at a cut inside `no_grad`. And Inductor drops the clone by which we
    protect an operand from a later write, which `codegen/snapshots.py` mends within one piece only.
    """
    effects, joined = Effects(graph, torch.is_grad_enabled()), set[Node]()
    last_write: Node | None = None

    def copied(node: Node) -> list[Node]:
        is_a_copy = parsed_op(node) in (Op.CAST, Op.DETACH, *table.REARRANGEMENTS)
        return elements_read_by(node) if is_a_copy else []

    for node in graph.nodes:
        mode = effects.mode[node]
        if not mode.grad_enabled or mode.is_inference or (last_write and node <= last_write):
            joined.add(node)
        for source in walk(elements_read_by(node), copied, None) if is_rewritten(node) else ():
            writes = [*effects.writes_to(source)[-1:], last_write]
            last_write = max(filter(None, writes), default=None)
    return joined


def _unpack_lists_at_once(graph: Graph) -> None:
    """A list, such as a row program's results, cannot leave a piece."""
    for item in graph.find_nodes(op="call_function", target=operator.getitem):
        source, index = item.args
        is_a_call = isinstance(source, Node) and source.op.startswith("call")
        if is_a_call and tensor_of(source) is None and isinstance(index, int):
            source.append(item)


def _detach_what_gets_no_gradient(graph: Graph) -> None:
    """A repair may read a value that overflows for its shape alone, or detached. As the output of a
    piece, that would get a gradient of 0, and send back 0 * inf.
    """
    effects, reached = Effects(graph), set[Node]()
    for node in reversed(graph.nodes):
        op, tensor = op_of(node), tensor_of(node)
        if node in effects.writers or node in effects.watched or op is Op.OPAQUE:
            reached.update([node, *node.all_input_nodes])
        elif node in reached or effects.is_ever_written(node):
            passes = op is not Op.DETACH and (tensor is None or tensor.dtype != torch.bool)
            reached.update(elements_read_by(node) if passes else ())
        elif tensor is not None and tensor.requires_grad and node.users and "call" in node.op:
            with graph.inserting_after(node):
                detached = graph.call_method("detach", (node,))
            detached.meta = node.meta | {"example_value": tensor.detach()}
            node.replace_all_uses_with(detached, lambda user, own=detached: user is not own)


WHOLE_GRAPHS = Patch(
    "whole graphs under DDP",
    {"torch._dynamo.backends.distributed:DDPOptimizer.compile_fn": _compile_fn},
)
