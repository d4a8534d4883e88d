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
from fusepass.graph.calls import parsed_op
from fusepass.graph.downstream import elements_read_by
from fusepass.graph.effects import Effects
from fusepass.graph.names import tensor_of
from fusepass.graph.origins import is_rewritten
from fusepass.graph.table import Op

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
    def compile_piece(piece: GraphModule, examples: Sequence[Any]) -> Any:
        """Tracing a piece that ends inside `no_grad` leaves that mode on. Torch then runs it for
        the next piece's examples, and a view among them would lose its gradient.
        """
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            return compile_it(piece, examples)

    optimizer = copy.copy(optimizer)
    optimizer.backend_compile_fn = compile_piece
    dynamo.forget_pieces()  # An earlier attempt may have failed halfway.
    if any(map(is_rewritten, gm.graph.nodes)):
        _unpack_lists_at_once(gm.graph)
        _detach_what_gets_no_gradient(gm.graph)
        gm.recompile()
    return original(optimizer, gm, inputs)


def compile_in_pieces(gm: GraphModule, inputs: Sequence[Any], compile_it: Compile) -> Any:
    """Outside DDP, the graph is its one piece."""
    return _cutters[gm](inputs, compile_it) if gm in _cutters else compile_it(gm, inputs)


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
        op, tensor = parsed_op(node), tensor_of(node)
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
