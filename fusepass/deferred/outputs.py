"""Takes the logits that a graph returns out of it, so that they can be deferred.

The graph returns the layer's operands instead. The layer, and the few steps after it, then run
uncompiled. A loss inside the graph keeps its own copy of them, which becomes a head.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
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
from fusepass.graph.editor import Editor, function_of
from fusepass.graph.effects import Effects, written_by
from fusepass.graph.functional import remove_private_mutation, skip_identities
from fusepass.graph.names import (
    callee_text,
    example_of,
    has_as_many_elements,
    op_of,
    spelled_name,
    tensor_of,
)
from fusepass.graph.origins import Origin
from fusepass.graph.table import POINTWISE, Op
from fusepass.graph.walking import walk
from fusepass.options import Options
from fusepass.reporting.findings import Miss
from fusepass.rows.layers import Layer, layer_of
from fusepass.rules.rows import DEFER

# No rule would repair these after a layer, so they lose nothing by running uncompiled.
_VIEWS = {Op.CAST, Op.DETACH, Op.RESHAPE, Op.PERMUTE, Op.SLICE, Op.NEG, Op.TANH}
_REARRANGES = _VIEWS - {Op.TANH}
_PICKS = {Op.GATHER, Op.INDEX, Op.NLL_LOSS}
_MASKINGS = {Op.MUL, Op.WHERE}
_SOFTMAXES = {Op.SOFTMAX, Op.LOG_SOFTMAX}
_BY_ELEMENT = {*POINTWISE, *_VIEWS, *_SOFTMAXES}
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

    def __init__(self, editor: Editor, moved: list[Node], layers: list[Node]) -> None:
        graph, effects = editor.graph, editor.effects
        self.graph, self._layer_names = graph, {n.name for n in moved if n in layers}
        output, inputs, after = graph.output_node(), graph.find_nodes(op="placeholder"), Graph()
        copies = {node: after.placeholder(node.name) for node in inputs}
        results: list[Node] = []
        self._steps: dict[Node, _Step] = {}

        def returned(node: Node) -> Node:
            results.append(node)
            with after.inserting_after(after.find_nodes(op="placeholder")[-1]):
                return after.placeholder(f"result{len(results)}")

        def repeated(node: Node) -> Node:
            args, kwargs = map_arg((node.args, node.kwargs), partial(operand, node))
            copy = after.create_node(node.op, node.target, args, kwargs)
            copy.meta = {"stack_trace": node.meta.get("stack_trace")}
            example, is_a_layer = example_of(node), node in layers
            dtype = example.dtype if is_a_layer or parsed_op(node) in _SOFTMAXES else None
            words = fakes.size_hint(example.size(-1)) if is_a_layer else None
            self._steps[copy] = _Step(effects.mode[node].grad_enabled, dtype, words)
            return copy

        def operand(reader: Node, node: Node) -> Node:
            """No alias becomes a result: AOTAutograd rebuilds those, some of them wrongly."""
            if node in copies:
                return copies[node]
            if _is_a_view_of_an_input(node, effects) or isinstance(
                example_of(node), torch.SymFloat
            ):
                return copies.setdefault(node, repeated(node))
            is_shared = effects.storage(node) in map(effects.storage, output.all_input_nodes)
            if tensor_of(node) is None or (effects.base_of(node) is node and not is_shared):
                return copies.setdefault(node, returned(node))
            editor.cursor = reader
            return returned(editor.insert("clone", node))

        for node in moved:
            copies[node] = repeated(node)
        given: Any = output.args[0]
        outputs = [copies[x] if x in moved or x in inputs else returned(x) for x in given]
        after.output(tuple(outputs))
        self._after, output.args = GraphModule({}, after), (tuple(results),)
        for node in reversed(moved):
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


def _is_a_view_of_an_input(node: Node, effects: Effects) -> bool:
    """Such as a weight's transpose, which should not be copied."""
    tensors = [n for n in node.all_input_nodes if tensor_of(n) is not None]
    if parsed_op(node) not in _VIEWS or tensor_of(node) is None or len(tensors) != 1:
        return False
    is_of_an_input = tensors[0].op == "placeholder" or _is_a_view_of_an_input(tensors[0], effects)
    is_steady = not effects.is_ever_written(node) and not effects.mode[node].is_inference
    return effects.is_an_alias(node) and is_of_an_input and is_steady


def _large_layers(graph: Graph, options: Options) -> list[Node]:
    """Of the graph's widest layers, those whose result is worth deferring."""
    # Torch 2.11 assigns to `.data` with set_, which also moves the aliases that a graph returns.
    if any(spelled_name(node) == "set_" for node in graph.nodes):
        return []
    layers = {n: layer for n in graph.nodes if tensor_of(n) is not None and (layer := layer_of(n))}
    widths = {node: fakes.size_hint(example_of(node).size(-1)) for node in layers}
    widest = max(widths.values(), default=0)

    def is_large(node: Node, layer: Layer) -> bool:
        logits, weight = example_of(node), example_of(layer.weight)
        rows = math.prod(map(fakes.size_hint, logits.shape[:-1]))
        shape = weight.shape[::-1] if layer.is_transposed else weight.shape
        is_plain = all(fakes.is_plain(example_of(n)) for n in (node, layer.hidden, layer.weight))
        return is_plain and sites.lowers_the_peak(rows, shape, weight, logits.dtype, options)

    return [n for n, layer in layers.items() if widths[n] == widest and is_large(n, layer)]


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


def _can_run_last(node: Node, effects: Effects) -> bool:
    """Whether it gives the same result after the whole graph has run, and no hook is passed by."""

    def behind_a_float(n: Node) -> list[Node]:
        return n.all_input_nodes if isinstance(example_of(n), torch.SymFloat) else []

    # A float is computed again too, perhaps from the item of a tensor.
    tensors = (node, *node.all_input_nodes)
    is_written = any(effects.is_written_after(n, node) or effects.obstacle(n) for n in tensors)
    items = set(walk(node.all_input_nodes, behind_a_float, None)).difference(tensors)
    is_written |= any(tensor_of(n) is not None and effects.is_ever_written(n) for n in items)
    is_watched = effects.storage(node) in map(effects.storage, effects.watched)
    operands = map(example_of, node.all_input_nodes)
    is_simple = all(isinstance(x, (Tensor, int, *fakes.SYMBOLIC)) for x in operands)
    return is_simple and not (is_written or is_watched or effects.mode[node].is_inference)


def _picks_elements(node: Node) -> bool:
    """By label, or by a mask such as a one-hot label, whose row is then summed and returned."""
    if op_of(node) in _MASKINGS:
        later = walk([node], lambda n: n.users, None)
        results = (example_of(n) for n in later if node.graph.output_node() in n.users)
        return any(isinstance(x, Tensor) and x.ndim and x.is_floating_point() for x in results)
    is_a_total = op_of(node) is Op.NLL_LOSS and example_of(node).ndim == 0
    return op_of(node) in _PICKS and parsed_op(node) not in _REARRANGES and not is_a_total


def split_of(module: GraphModule, options: Options) -> Split | None:
    """None if the graph returns no large logits. The module is left as it is."""
    if not sites.is_allowed(options) or not _large_layers(module.graph, options):
        return None
    graph, grad_enabled = copy_of_graph(module), torch.is_grad_enabled()
    skip_identities(graph)
    remove_private_mutation(graph, grad_enabled)
    editor, layers = Editor(graph, grad_enabled, Origin.USER), _large_layers(graph, options)
    effects, inside = editor.effects, set[Node]()
    for node in graph.nodes:
        is_logits = node in layers or (inside and _can_follow(node, inside))
        if is_logits and _can_run_last(node, effects):
            inside.add(node)
    outputs = graph.output_node().all_input_nodes
    returned = [node for node in outputs if node in inside]
    moved = sorted(walk(returned, lambda n: inside.intersection(n.all_input_nodes), None))
    # Another result that shares memory with the logits must go on sharing it.
    shared = set(map(effects.storage, moved))
    if not moved or any(n not in inside and effects.storage(n) in shared for n in outputs):
        return None
    # An element that the graph picks from its own copy might not equal the one that is returned.
    aliases = walk(moved, lambda n: [u for u in n.users if parsed_op(u) in _REARRANGES], None)
    derived = walk(moved, lambda n: [u for u in n.users if parsed_op(u) in _BY_ELEMENT], None)
    if any(op_of(user) in (Op.AMAX, Op.AMIN) for node in derived for user in node.users):
        return None
    if any(_picks_elements(user) for node in aliases for user in node.users if user not in inside):
        return None
    return Split(editor, moved, layers)
