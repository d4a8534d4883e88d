"""Turns in-place operations on private intermediates into values.

After `r[m] = 0`, later readers of `r` read a `where`. A write that an input, an alias or a hook
could observe stays as it is, and the view treats what it leaves behind as unknown.
"""

import inspect
import operator
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from itertools import takewhile
from typing import Any

import torch
from torch.fx import Graph, Node

from fusepass._torch import fakes
from fusepass.graph.calls import is_number, leading_mask, parse
from fusepass.graph.dims import items_of_index
from fusepass.graph.editor import Editor
from fusepass.graph.effects import AUGMENTED, inplace_flag, nodes_in, written_by
from fusepass.graph.names import example_of, is_modelled, op_of, spelled_name, tensor_of
from fusepass.graph.origins import Origin, with_origin
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import LAYERS, RANDOM, REARRANGEMENTS, Op, op_named

_MAY_BE_IDENTITIES = {Op.CAST, Op.OPAQUE, Op.PURE, *REARRANGEMENTS, *RANDOM}


def _tracks_gradient(tensor: torch.Tensor | None, assume_gradients: bool) -> bool:
    """An example does not say so under vmap, nor for the carry of a loop."""
    if tensor is None or tensor.requires_grad or fakes.is_transformed(tensor):
        return True
    return assume_gradients and tensor.is_floating_point()


def skip_identities(graph: Graph, assume_gradients: bool = False) -> None:
    """A call such as x.contiguous() may return x itself, with its hooks and its gradient, even
    under no_grad. Its users then read x, so that no analysis sees two tensors where there is one.
    """
    for node in graph.nodes:
        tensor, is_an_item = tensor_of(node), node.target is operator.getitem
        source = node.args[0] if is_an_item and tensor_of(node.args[0]) is None else node
        if tensor is None or not isinstance(source, Node):
            continue
        same = [n for n in source.all_input_nodes if tensor_of(n) is tensor]
        if same and _tracks_gradient(tensor, assume_gradients) and _may_return_an_operand(source):
            node.replace_all_uses_with(same[0])
            graph.erase_node(node)


def _may_return_an_operand(node: Node) -> bool:
    """Equal examples do not prove it. A custom operator's fake kernel may say what it likes, and
    the value that has replaced a write keeps the example of its target.
    """
    name = spelled_name(node)
    is_torch_s_own = name is not None and "." not in name and not written_by(node)
    return is_torch_s_own and (op_of(node) in _MAY_BE_IDENTITIES or name == "as_tensor")


def split_broadcasts(graph: Graph, grad_enabled: bool) -> None:
    """Each result of broadcast_tensors becomes the expand that it is, which reads no other."""
    calls = [node for node in graph.nodes if spelled_name(node) == "broadcast_tensors"]
    editor = Editor(graph, grad_enabled, Origin.USER) if calls else None
    for call in calls:
        assert editor is not None
        operands, items = nodes_in(call.args), list(call.users)
        is_plain = all(tensor_of(n) is not None for n in (*operands, *items)) and not call.kwargs
        if not is_plain or not all(item.target is operator.getitem for item in items):
            continue
        editor.cursor = call
        with suppress(Refusal), editor.transaction() as changes:
            for item in items:
                position: Any = item.args[1]
                expanded = editor.insert("expand", operands[position], editor.sizes(item))
                editor.replace(item, expanded)
            changes.is_committed = True
        for node in (*items, call) if changes.is_committed else ():
            editor.erase(node)


def remove_private_mutation(
    graph: Graph, grad_enabled: bool, assume_gradients: bool = False
) -> None:
    editor = Editor(graph, grad_enabled, Origin.USER)
    effects = editor.effects
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.index_put.default):
        _functional_assignment(editor, node)
    if not effects.writers:
        return
    # One Python object may stand under several nodes: `r += 1` returns r.
    identity: dict[Node, Hashable] = {}
    last_read: dict[Hashable, int] = defaultdict(int)
    nodes = list(graph.nodes)
    for position, node in enumerate(nodes):
        identity[node] = _identity(node, identity, effects.writers.get(node, []))
        for source in node.all_input_nodes:
            last_read[identity[source]] = position
    watched = {effects.storage(node) for node in effects.watched}
    aliases: dict[Hashable, set[Hashable]] = defaultdict(set)
    latest: dict[Hashable, Node] = {}

    def is_private(target: Node, position: int) -> bool:
        storage = effects.storage(target)
        aliases[storage] = {alias for alias in aliases[storage] if last_read[alias] > position}
        shared = storage in effects.external or storage in watched
        return not shared and aliases[storage] <= {identity[target]}

    for position, node in enumerate(nodes):
        for source in node.all_input_nodes:
            if identity[source] in latest:
                node.replace_input_with(source, latest[identity[source]])
        written = [latest.get(identity[n], n) for n in effects.writers.get(node, [])]
        # Under no_grad the tensor keeps its old history, which no pure operation expresses.
        keeps_history = not effects.mode[node].grad_enabled and any(
            _tracks_gradient(tensor_of(target), assume_gradients) for target in written
        )
        if len(written) == 1 and not keeps_history and is_private(written[0], position):
            editor.cursor = node
            if result := _as_value(editor, node, written[0]):
                effects.inherit(result, written[0])
                identity[result] = identity[written[0]]
                latest[identity[result]] = result
                node.replace_all_uses_with(result)
                editor.erase(node)
                continue
        aliases[effects.storage(node)].add(identity[node])
        if isinstance(parts := example_of(node), (tuple, list)):
            for part in parts:
                if isinstance(part, torch.Tensor):
                    aliases[fakes.storage(part)].add(identity[node])


def _functional_assignment(editor: Editor, node: Node) -> None:
    """A functionalised program writes r[m] = 0 as index_put."""
    editor.cursor = node
    target, index, value, *accumulate = node.args
    if isinstance(target, Node) and not any(accumulate) and not node.kwargs:
        with suppress(Refusal):
            if result := _assignment(editor, target, index, value):
                editor.replace(node, editor.conform(result, node))
                editor.erase(node)


def _identity(node: Node, known: dict[Node, Hashable], written: list[Node]) -> Hashable:
    if (tensor := tensor_of(node)) is not None:
        return id(tensor)
    returns_target = len(written) == 1 and spelled_name(node) is not None
    return known[written[0]] if returns_target and example_of(node) is None else node


def _as_value(editor: Editor, node: Node, target: Node) -> Node | None:
    tensor = tensor_of(target)
    with suppress(Refusal, RuntimeError, TypeError), editor.transaction() as changes:
        if result := _out_of_place(editor, node, target):
            if tensor is None:
                result = editor.cast_like(result, target)
            else:
                result = editor.conform(result, target)
                result.meta["example_value"] = tensor
            changes.is_committed = True
            return result
    return None


def _out_of_place(editor: Editor, node: Node, target: Node) -> Node | None:
    name = spelled_name(node) or ""
    args, kwargs = node.args, dict(node.kwargs)
    bare = name.strip("_")
    if bare == "setitem":
        return _assignment(editor, target, *args[1:]) or _overwrite(editor, node, target, *args[2:])
    if name == "fill_diagonal_" and is_number(args[-1]) and not kwargs:
        if len(args) == 2 and getattr(tensor_of(target), "ndim", None) == 2:
            return _with_diagonal(editor, target, args[-1])
        return _overwrite(editor, node, target, args[-1]) if len(args) == 2 else None
    if name == "index_put_" and not any(args[3:]) and not kwargs:
        return _assignment(editor, target, args[1], args[2])
    if bare in AUGMENTED:
        return editor.insert(getattr(operator, f"__{AUGMENTED[bare]}__"), *args)
    if kwargs.pop("out", None) is not None:
        result = editor.insert(node.target, *args, **kwargs) if is_modelled(name) else None
        have, want = (getattr(tensor_of(each), "dtype", None) for each in (result, target))
        return result if have and have == want else None  # a sum accumulates in the dtype of `out`
    if inplace_flag(node) and callable(node.target) and is_modelled(name):
        bound = inspect.signature(node.target).bind(*args, **kwargs)
        del bound.arguments["inplace"]
        return editor.insert(node.target, *bound.args, **bound.kwargs)
    tensor = tensor_of(target)
    if name in ("zero_", "fill_") and tensor is not None and not tensor.requires_grad:
        fill = args[1] if len(args) > 1 else kwargs.get("value", 0)
        return editor.insert(torch.full_like, target, fill) if is_number(fill) else None
    is_known = is_modelled(bare) or op_named(bare) in (Op.OVERWRITE, Op.SCATTER_ADD)
    if name.endswith("_") and args and hasattr(torch.Tensor, bare) and is_known:
        return editor.insert(bare, *args, **kwargs)
    return None


def _with_diagonal(editor: Editor, matrix: Node, number: object) -> Node:
    """Unlike a mask that is written to, torch.eye need never be stored."""
    kind = {"dtype": torch.bool, "device": example_of(matrix).device}
    lost = with_origin(Origin.RULE, editor.insert(torch.eye, *editor.sizes(matrix), **kind))
    return with_origin(
        Origin.STANDS_FOR_DISCARD, editor.insert("masked_fill", matrix, lost, number)
    )


def _overwrite(editor: Editor, node: Node, target: Node, value: object) -> Node | None:
    """A write into part of a computed tensor, with a select that shows what is lost."""
    source, tensor = target, tensor_of(target)
    while (call := parse(source)) and call.op in (Op.CAST, Op.RESHAPE):
        source = call.operands[0]
    is_computed = op_of(source) in LAYERS or (call is not None and call.op is not Op.CONST)
    if not is_computed or tensor is None or not tensor.requires_grad:
        return None
    index = node.args[1:-1]
    if target in (value, *nodes_in(index)):
        return None
    # The mask has size 1 along the dims that are written whole, so that it stays small.
    sizes = editor.sizes(target)
    items = items_of_index(index[0], tensor.ndim) if index else None
    for dim, item in enumerate(item for item in items or () if item is not None):
        sizes[dim] = 1 if item == slice(None) else sizes[dim]
    lost = editor.filled(target, sizes, False, torch.bool)
    with_origin(Origin.RULE, editor.insert(node.target, lost, *index, True))
    if is_number(value):
        result = editor.insert("masked_fill", target, lost, value)
    else:
        placed = editor.insert(torch.zeros_like, target)
        editor.insert(node.target, placed, *index, value)
        result = editor.insert(torch.where, lost, placed, target)
    return with_origin(Origin.STANDS_FOR_DISCARD, result)


def _assignment(editor: Editor, target: Node, index: object, value: object) -> Node | None:
    mask = leading_mask(index)
    if mask is None:
        return None
    tensor, selector, source = tensor_of(target), tensor_of(mask), tensor_of(value)
    if tensor is None or selector is None:
        constant = parse(value) if isinstance(value, Node) else None
        value = constant.params["number"] if constant and constant.op is Op.CONST else value
        if not is_number(value):
            return None
        # The ranks are unknown, so let indexing line the mask up with the leading dims.
        nowhere = editor.insert(torch.zeros_like, target, dtype=torch.bool)
        true = editor.insert("new_ones", nowhere, [])
        mask = editor.insert("index_put", nowhere, [mask], true)
        return editor.insert("masked_fill", target, mask, value)
    if selector.device != tensor.device or selector.ndim == 0:
        return None
    trailing = tensor.ndim - selector.ndim
    if source is not None:
        # Each dim before the trailing ones may stand for the selected rows.
        leading = source.shape[: max(source.ndim - trailing, 0)]
        ones = list(takewhile(lambda size: fakes.known(size == 1), leading))
        for _ in ones:
            value = editor.insert("squeeze", value, 0)
        if len(ones) < len(leading):
            return editor.insert("index_put", target, [mask], value)
        if source.dtype != tensor.dtype:
            value = editor.insert("to", value, tensor.dtype)
    for _ in range(trailing):
        mask = editor.insert("unsqueeze", mask, -1)
    if source is None:
        return editor.insert("masked_fill", target, mask, value)
    return editor.insert(torch.where, mask, value, target)
