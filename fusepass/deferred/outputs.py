"""Takes the logits that a graph returns out of it, so that they can be deferred.

The graph returns the layer's operands instead. The layer, and the few steps after it, then run
uncompiled. A loss inside the graph keeps its own copy of them, which becomes a head.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map_only

from fusepass._torch import fakes, storages
from fusepass._torch.modules import copy_of_graph
from fusepass.deferred import sites
from fusepass.deferred.lines import AtTheirLines
from fusepass.deferred.products import with_deferred_product
from fusepass.deferred.sites import Site
from fusepass.graph import source
from fusepass.graph.calls import parse, parsed_op
from fusepass.graph.downstream import elements_read_by
from fusepass.graph.editor import function_of
from fusepass.graph.effects import Effects, nodes_in, written_by
from fusepass.graph.functional import remove_private_mutation, skip_identities
from fusepass.graph.names import callee_text, example_of, has_as_many_elements, tensor_of
from fusepass.graph.table import Op
from fusepass.graph.walking import walk
from fusepass.options import Options
from fusepass.reporting.findings import Miss
from fusepass.rows.heads import layer_of
from fusepass.rules.rows import DEFER

# No rule would repair these after a layer, so they lose nothing by running uncompiled.
_VIEWS = {Op.CAST, Op.DETACH, Op.RESHAPE, Op.PERMUTE, Op.SLICE, Op.NEG, Op.TANH}
_SOFTMAXES = {Op.SOFTMAX, Op.LOG_SOFTMAX}
_ARITHMETIC = {Op.ADD, Op.SUB, Op.MUL, Op.DIV}
_OUTSIDE = "compute that from the returned logits, outside the compiled function"


class NeededWhole(Exception):
    """The graph needs the logits whole itself, so that deferring them would save nothing."""

    def __init__(self, miss: Miss) -> None:
        self.miss = miss


@dataclass(frozen=True)
class _Step:
    grad_enabled: bool
    dtype: torch.dtype | None  # to which autocast would cast its operands
    words: int | None  # if it is a layer


class _Steps(AtTheirLines):
    """Runs what was taken out of a graph, in the modes that it had there."""

    def __init__(self, module: GraphModule, steps: dict[Node, _Step], site: Site) -> None:
        super().__init__(module)
        self.steps, self.site = steps, site

    def run_node(self, n: Node) -> Any:
        self.step = self.steps.get(n)
        return super().run_node(n)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        step = self.step
        assert step is not None

        def call() -> Any:
            given = (args, kwargs)
            if step.dtype:
                given = tree_map_only(Tensor, lambda x: x.to(step.dtype), given)
            return function_of(target)(*given[0], **given[1])

        with torch.set_grad_enabled(step.grad_enabled), storages.without_autocast():
            return with_deferred_product(call, self.site, {step.words}) if step.words else call()

    call_method = call_function


class Split:
    """`graph` is what is left to compile."""

    def __init__(self, graph: Graph, effects: Effects, steps: list[Node], layers: list[Node]):
        self.graph, self._layer_names = graph, {n.name for n in steps if n in layers}
        output, inputs, after = graph.output_node(), graph.find_nodes(op="placeholder"), Graph()
        needed = dict.fromkeys(n for node in (*steps, output) for n in node.all_input_nodes)
        results = [n for n in needed if n not in steps and n.op != "placeholder"]
        copies = {node: after.placeholder(f"x{i}") for i, node in enumerate([*inputs, *results])}
        self._steps: dict[Node, _Step] = {}
        for node in steps:
            copy = copies[node] = after.node_copy(node, copies.__getitem__)
            copy.meta = {"stack_trace": node.meta.get("stack_trace")}
            logits, is_a_layer = example_of(node), node in layers
            dtype = logits.dtype if is_a_layer or parsed_op(node) in _SOFTMAXES else None
            words = fakes.size_hint(logits.size(-1)) if is_a_layer else None
            self._steps[copy] = _Step(effects.mode[node].grad_enabled, dtype, words)
        after.output(tuple(map_arg(output.args[0], copies.__getitem__)))
        self._after, output.args = GraphModule({}, after), (tuple(results),)
        for node in reversed(steps):
            if not node.users:
                graph.erase_node(node)

    def check_it_saves(self, rewritten: Graph) -> None:
        def readers(node: Node) -> list[Node]:
            return [user for user in node.users if node in elements_read_by(user)]

        for layer in (node for node in rewritten.nodes if node.name in self._layer_names):
            uses = list(walk(readers(layer), readers, None))
            if any(node.op == "output" or written_by(node) for node in uses):
                first = next((n for n in uses if not has_as_many_elements(n, layer)), uses[-1])
                reason = (
                    f"the logits are not deferred, because {callee_text(first)} needs them whole"
                )
                place = source.location(layer if first.op == "output" else first)
                raise NeededWhole(Miss(DEFER.name, DEFER.family, *place, reason, _OUTSIDE))

    def around(self, compiled: Callable[..., Any], site: Site) -> Callable[..., Any]:
        after, steps = self._after, self._steps
        return lambda *inputs: _Steps(after, steps, site).run(*inputs, *compiled(*inputs))


def _large_layers(graph: Graph, options: Options) -> list[Node]:
    """Of the graph's widest layers, those whose result is worth deferring."""
    layers = {
        node: layer
        for node in graph.nodes
        if tensor_of(node) is not None and (layer := layer_of(node))
    }
    widths = {node: fakes.size_hint(example_of(node).size(-1)) for node in layers}
    found = []
    for node, layer in layers.items():
        logits, weight = example_of(node), example_of(layer.weight)
        rows = math.prod(map(fakes.size_hint, logits.shape[:-1]))
        shape = weight.shape[::-1] if layer.is_transposed else weight.shape
        is_plain = all(fakes.is_plain(example_of(n)) for n in (node, layer.hidden, layer.weight))
        if widths[node] == max(widths.values()) and is_plain:
            found += (
                [node] if sites.lowers_the_peak(rows, shape, weight, logits.dtype, options) else []
            )
    return found


def _can_follow(node: Node, inside: set[Node]) -> bool:
    """Whether it is a cast, a view, a scale, a shift, a soft cap or a softmax of logits."""
    call, example = parse(node), tensor_of(node)
    if call is None or example is None or not example.is_floating_point():
        return False
    if not inside.intersection(elements_read_by(node)):
        return False
    if call.op not in _ARITHMETIC:
        return call.op in _VIEWS or call.op in _SOFTMAXES
    others = [
        x for n in node.all_input_nodes if n not in inside and (x := tensor_of(n)) is not None
    ]
    divides_by_logits = call.op is Op.DIV and call.operands[-1] in inside
    return not divides_by_logits and all(
        x.is_floating_point() and fakes.known(math.prod(x.shape[:-1]) == 1) for x in others
    )


def split_of(module: GraphModule, options: Options) -> Split | None:
    """None if the graph returns no large logits. The module is left as it is."""
    if not sites.is_allowed(options) or not _large_layers(module.graph, options):
        return None
    graph, grad_enabled = copy_of_graph(module), torch.is_grad_enabled()
    skip_identities(graph)
    remove_private_mutation(graph, grad_enabled)
    effects, layers, inside = (
        Effects(graph, grad_enabled),
        _large_layers(graph, options),
        set[Node](),
    )
    watched = set(map(effects.storage, effects.watched))
    for node in graph.nodes:
        if node in layers or (inside and _can_follow(node, inside)):
            is_intact = not any(
                effects.is_written_after(n, node) for n in (node, *node.all_input_nodes)
            )
            is_watched = effects.storage(node) in watched or effects.mode[node].is_inference
            inside.update(
                [node] if is_intact and not is_watched and node not in effects.writers else []
            )
    outputs = list(graph.output_node().args[0])
    returned = [node for node in nodes_in(outputs) if node in inside]
    steps = sorted(walk(returned, lambda n: inside.intersection(n.all_input_nodes), None))
    # Another result that shares memory with the logits must go on sharing it.
    shared = set(map(effects.storage, steps))
    if not steps or any(
        n not in inside and effects.storage(n) in shared for n in nodes_in(outputs)
    ):
        return None
    operands = (example_of(n) for step in steps for n in step.all_input_nodes)
    if not all(isinstance(x, (Tensor, int, *fakes.SYMBOLIC)) for x in operands):
        return None
    return Split(graph, effects, steps, layers)
