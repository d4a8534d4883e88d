"""Joins a row program with the linear layers that give its logits, if nothing else needs them."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import dtensors, fakes
from fusepass.graph.calls import parse, parsed_op
from fusepass.graph.downstream import elements_read_by, without_gradient
from fusepass.graph.names import callee_text, example_of, has_as_many_elements, op_of
from fusepass.graph.origins import is_on_a_mesh, is_ours
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import COMPARISONS, HALVES, LAYERS, REARRANGEMENTS, Op
from fusepass.graph.view import View
from fusepass.graph.walking import walk
from fusepass.rows.layers import Layer, chunk_bytes, layer_of
from fusepass.rows.operators import HEAD_PROGRAM, ROW_PROGRAM
from fusepass.rows.plan import chunks_lower_the_peak
from fusepass.rows.program import Head, RowProgram, Schedule, Shape
from fusepass.rows.tails import tail_of
from fusepass.rules.context import Context, Edit
from fusepass.rules.rows import HEAD

_PASS_ON = (Op.CAST, Op.DETACH, *REARRANGEMENTS)
_ON_THE_MESH = "keep them sharded, as ColwiseParallel(use_local_output=False) does"
_ONLY_THE_LOSS = "keep the layer and the loss in one graph, and let nothing else in it read them"


def fuse_heads(context: Context) -> None:
    calls = context.graph.find_nodes(op="call_function", target=ROW_PROGRAM)
    trained = [call for call in calls if any(x.requires_grad for x in example_of(call))]
    if not calls or not context.allows(HEAD) or context.options.chunk_mb == 0:
        return
    context.view.erase_unused(context.graph.nodes)  # what has been replaced still reads the logits
    no_gradient = without_gradient(context.view)
    for call in calls:
        if call.users:
            with context.edit(HEAD, call) as edit:
                _fuse(edit, no_gradient, is_alone=len(trained) <= 1)


def _other_reader(view: View, logits: Node, call: Node) -> Node | None:
    """What else needs the logits' elements: the first call that does not only pass them on."""

    def readers(node: Node) -> list[Node]:
        """The call counts too if it gets, say, their maximum: chunks may round otherwise."""
        users = (user for user in node.users if user is not call or node is not logits)
        return [user for user in users if node in elements_read_by(user)]

    def is_pure(node: Node) -> bool:
        return node is logits or (parse(node) is not None and node not in view.effects.writers)

    first = None
    # A chain of pure calls counts only if it ends in one that is not, and not just in a size.
    for node in walk([logits], lambda n: readers(n) if is_pure(n) else (), "the logits' other use"):
        first = first or (None if has_as_many_elements(node, logits) else node)
        if not is_pure(node):
            return first or node
    return None


def _test_against_a_repeat(layer: Layer, logits: Node, call: Node) -> Node | None:
    """A comparison of the loss's results with those of another call of the same layer, which eager
    rounds alike and chunks do not.
    """

    def source(node: Node) -> Node:
        if is_ours(node) and op_of(node) is Op.WHERE:  # as cleans a padded row
            kept = node.args[1]
            return source(kept) if isinstance(kept, Node) else node
        return source(elements_read_by(node)[0]) if parsed_op(node) in _PASS_ON else node

    def onward(node: Node) -> list[Node]:
        return [user for user in node.users if node in elements_read_by(user)]

    hidden, weight = source(layer.hidden), source(layer.weight)
    readers = walk([weight], lambda n: onward(n) if source(n) is weight else (), None)
    others = (n for n in readers if op_of(n) in LAYERS and n is not logits and not is_ours(n))
    repeats = [node for node in others if hidden in map(source, elements_read_by(node))]
    after_repeats = set(walk(repeats, onward, None))
    shared = (
        node for node in walk([call] if repeats else [], onward, None) if node in after_repeats
    )
    return next((node for node in shared if op_of(node) in COMPARISONS and not is_ours(node)), None)


def _bytes(node: Node, dtype: torch.dtype) -> fakes.Size:
    return math.prod(example_of(node).shape) * dtype.itemsize


def _sizes(view: View, inputs: list[Any], layers: dict[int, Layer]) -> tuple[Any, Any, Any]:
    """The bytes of the logits, of the weights' gradients, and of those that are halves."""
    logits, weights, halves = list[fakes.Size](), list[fakes.Size](), list[fakes.Size]()
    for i, layer in layers.items():
        dtype = example_of(inputs[i]).dtype
        logits.append(_bytes(inputs[i], dtype))
        if view[layer.weight].differentiable and view[inputs[i]].differentiable:
            weights.append(_bytes(layer.weight, dtype))
            halves += weights[-1:] if dtype in HALVES else []
    return sum(logits), sum(weights), sum(halves)


def _fuse(edit: Edit, no_gradient: set[Node], is_alone: bool) -> None:
    context, view, call = edit.context, edit.context.view, edit.node
    text, inputs = call.args
    assert isinstance(text, str) and isinstance(inputs, list)
    program, logits = RowProgram.from_text(text), example_of(inputs[0])
    layers: dict[int, Layer] = {}
    limit = chunk_bytes(context.options, logits.device)
    for i, node in enumerate(inputs):
        size = _bytes(node, example_of(node).dtype)
        # Ranks must come to the same graph, so on a mesh the number of rows decides nothing.
        is_small = fakes.known(size <= limit) and not is_on_a_mesh(node)
        if program.inputs[i].shape is not Shape.WIDE or is_small:
            continue
        layer, hint = layer_of(node), fakes.size_hint(size) / 2**20
        reader = _other_reader(view, node, call) if layer else None
        reader = reader or (_test_against_a_repeat(layer, node, call) if layer else None)
        is_read_once = sum(each is node for each in inputs) == 1
        if layer and not reader and is_read_once and node not in view.effects.watched:
            layers[i] = layer
        elif hint > limit / 2**20 and _is_taken_off_a_mesh(node):
            whole = f"{hint:.0f} MB of logits exist whole, because they are taken out of a DTensor"
            context.missed(HEAD, call, Refusal(whole, _ON_THE_MESH))
        elif hint > limit / 2**20 and (reason := _obstacle(node, reader)):
            refusal = Refusal(
                f"{hint:.0f} MB of logits exist whole, because {reason}", _ONLY_THE_LOSS
            )
            context.missed(HEAD, call, refusal)
    wanted = tuple(i for i, gradient in enumerate(program.gradients) if gradient)
    has_only_flat_slopes = wanted and not Schedule(program, wanted).tangents  # as x ** 0 has
    if not layers or has_only_flat_slopes:
        return
    logit_nodes = [inputs[i] for i in layers]
    logit_bytes, weight_bytes, half_bytes = _sizes(view, inputs, layers)
    # Chunks need a float32 copy of a half gradient, and each of several losses holds its own.
    saves_nothing = fakes.known(logit_bytes <= (half_bytes if is_alone else weight_bytes))
    if saves_nothing and not any(map(is_on_a_mesh, logit_nodes)):
        raise Refusal(
            f"{fakes.size_hint(logit_bytes) / 2**20:.0f} MB of logits exist whole, because the "
            "weight's gradient is larger still, and chunks would need one more copy of it"
        )
    # A gradient in float16 would underflow before a GradScaler's factor had reached it.
    has_range = all(kind.dtype != torch.float16 for kind in program.inputs)
    tail = tail_of(view, call, program, no_gradient) if has_range else None
    program, tensors = (tail.program, inputs + tail.inputs) if tail else (program, inputs)
    new = _call(view, tensors, program, layers, limit)
    view.redirect(call, new, call.users)
    if tail:
        view.cursor, users = tail.loss.next, list(tail.loss.users)
        carrier = view.insert(operator.getitem, new, len(program.results))
        carrier = view.insert("to", carrier, example_of(tail.loss).dtype)
        loss = view.insert(operator.add, tail.loss, carrier)
        view.redirect(tail.loss, loss, users)
    summary = _summary(fakes.size_hint(logit_bytes), fakes.size_hint(half_bytes), limit)
    if any(x.requires_grad for x in example_of(new)):
        early, late = " Gradients are taken in the forward.", " The backward recomputes each chunk."
        summary += early if tail else late
    edit.report(rule=replace(HEAD, summary=summary))
    view.erase(call)
    view.erase_unused([*edit.changes.inserted, *(n for n in inputs if n not in logit_nodes)])
    for node in logit_nodes:
        view.erase_unused(node.users)
        if not node.users:
            view.erase(node)


def _summary(logit_bytes: int, weight_bytes: int, limit: int) -> str:
    size = f"{logit_bytes / 2**20:.1f} MB of logits"
    if logit_bytes > limit and chunks_lower_the_peak(logit_bytes, weight_bytes, limit):
        return (
            f"The output layer and its loss run in chunks of at most {limit / 2**20:.3g} MB, so "
            f"{size} never exist whole."
        )
    return (
        f"The output layer and its loss are one call. Its {size} are one chunk, over which their "
        "gradient is written, since smaller chunks would not lower the peak."
    )


def _is_taken_off_a_mesh(logits: Node) -> bool:
    return dtensors.conversion_name(logits) in ("to_local", "full_tensor")


def _obstacle(logits: Node, reader: Node | None) -> str | None:
    if reader:
        name = callee_text(reader)
        return "they are also returned" if reader.op == "output" else f"{name} needs them too"
    if logits.op == "placeholder" and not example_of(logits).is_leaf:
        return "their layer is outside this graph, before the compiled function or a graph break"
    return None


def _call(
    view: View, inputs: list[Any], program: RowProgram, layers: dict[int, Layer], limit: int
) -> Node:
    tensors, heads = list(inputs), []

    def operand(node: Node, logits: Node) -> Node:
        """As the layer saw it, under its autocast and its grad mode."""
        node = view.clone_if_overwritten_later(view.unchanged(node, logits))
        node = node if view.effects.mode[logits].grad_enabled else view.insert("detach", node)
        return view.insert("to", node, example_of(logits).dtype)

    for i, layer in layers.items():
        tensors[i], weight = (operand(n, inputs[i]) for n in (layer.hidden, layer.weight))
        heads.append(Head(i, len(tensors), len(tensors) + 1 if layer.bias else None))
        tensors.append(view.insert(torch.t, weight) if layer.is_transposed else weight)
        tensors += [operand(layer.bias, inputs[i])] if layer.bias else []
    settings = program.settings._replace(chunk_bytes=limit)
    text = replace(program, settings=settings, heads=tuple(heads)).to_text()
    return view.insert(HEAD_PROGRAM, text, tensors)
