"""Works out where the tensors of a rewritten graph lie, and objects to what cannot be placed.

The calls that the rules have added or given other operands run once on fake DTensors. Any call that
the rules do not understand, and the graph's caller, still get the placements that they were traced
with. Nothing here depends on the rank, so all ranks of a mesh come to the same graph.
"""

import math
import operator
from collections import Counter
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass._torch import dtensors, fakes, inference
from fusepass.graph import source
from fusepass.graph.calls import call_of, parse, parsed_op
from fusepass.graph.editor import function_of
from fusepass.graph.effects import PURE, nodes_in
from fusepass.graph.names import callee_text, example_of, name_of, op_of, tensor_of
from fusepass.graph.origins import is_ours, rule_of
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import POINTWISE, Op
from fusepass.graph.walking import walk
from fusepass.log import headline, logger
from fusepass.rows.operators import HEAD_PROGRAM, KEEP_LIVE, ROW_PROGRAM
from fusepass.rows.program import RowProgram, Shape
from fusepass.rules.context import Context, EditKey
from fusepass.sharding import calls
from fusepass.sharding.wholes import Traced, Wholes

_PROGRAMS = (ROW_PROGRAM, HEAD_PROGRAM)
# A partial sum passes through these as it is. Before any other call of ours, it is summed.
_KEEP_PARTIAL = (Op.CAST, Op.DETACH, Op.RESHAPE, Op.PERMUTE, Op.SUM, Op.NEG, Op.QUERY, Op.CONST)
_CHANGED_BY_LOSS_PARALLEL = (Op.LOG_SOFTMAX, Op.NLL_LOSS, Op.CROSS_ENTROPY)
_NOT_PLACED = "an operand is a DTensor, and "


class Misplaced(Exception):
    """An edit must be left out. `key` is None if none can be blamed."""

    def __init__(self, key: EditKey | None, refusal: Refusal) -> None:
        self.key, self.refusal = key, refusal


def place(context: Context, wholes: Wholes) -> bool:
    """Gives the nodes their DTensors back. Returns whether any work on those has changed."""
    placing = _Placing(context, wholes)
    for node in list(context.graph.nodes):
        try:
            placing.visit(node)
        except Exception as error:
            logger.debug("%s cannot be placed", node.name, exc_info=True)
            unsupported = f"torch cannot run {callee_text(node)} on it here: {headline(error)}"
            reason = error.reason if isinstance(error, Refusal) else unsupported
            raise Misplaced(placing.blamed.get(node), Refusal(_NOT_PLACED + reason)) from None
    placing.check_gathers()
    if context.surroundings.shows_shares:
        placing.check_shares()
    _check_nll_losses(context, wholes)
    for node, example in placing.examples.items():
        node.meta["example_value"] = example
    return bool(placing.blamed)


def _check_nll_losses(context: Context, wholes: Wholes) -> None:
    """Under loss_parallel, nll_loss has the backward of both itself and its log_softmax, which has
    none. So the two must stay together, with nothing of ours between them, or go together.
    """
    alive = set(context.graph.nodes)
    for loss, log_softmax in wholes.nll_losses.items() if dtensors.is_loss_parallel() else ():
        is_parted = (loss in alive) != (log_softmax is None or log_softmax in alive)
        if is_parted or (loss in alive and _has_a_gate_behind(loss, log_softmax)):
            reason = "loss_parallel ties the backward of nll_loss to that of its log_softmax"
            raise Misplaced(None, Refusal(_NOT_PLACED + reason))


def _has_a_gate_behind(loss: Node, log_softmax: Node | None) -> bool:
    def inward(node: Node) -> list[Node]:
        return [] if node is log_softmax else node.all_input_nodes[:1]

    return any(map(is_ours, walk([loss], inward, None)))


def _layout(example: Any) -> list[Any]:
    return [(x.device_mesh, x.placements) for x in dtensors.found_in(example)]


def _is_sharded(example: Any) -> bool:
    return any(p.is_shard() for p in example.placements)


def _leaves_a_rank_empty(example: Any) -> bool:
    """Torch cuts a dim into equal parts, of which the last ones may be short."""
    fewest = list(map(fakes.size_hint, example.shape))
    for ranks, placement in zip(example.device_mesh.shape, example.placements, strict=True):
        if placement.is_shard():
            fewest[placement.dim] -= math.ceil(fewest[placement.dim] / ranks) * (ranks - 1)
    return any(size <= 0 for size in fewest)


def _is_a_pointwise_loss(node: Node) -> bool:
    call = parse(node)
    return call is not None and call.op is Op.LOSS and call.params["loss"] in POINTWISE


def _size(operands: list[Any]) -> int:
    return max((fakes.size_hint(x.numel()) for x in dtensors.found_in(operands)), default=0)


class _Placing:
    def __init__(self, context: Context, wholes: Wholes) -> None:
        self.graph, self.effects, self.wholes = context.graph, context.view.effects, wholes
        self.runs_on_autograd = not context.options.kernels
        self.examples: dict[Node, Any] = {}  # of the nodes that give DTensors
        # Each node that is not as it was traced, with the edit that is the cause of that.
        self.blamed: dict[Node, EditKey | None] = {}
        self._gathers: list[tuple[Node, str, int]] = []  # each with its group, and its elements
        self._conversions: dict[Any, Node] = {}
        context.view.erase_unused(self.graph.nodes)
        for call in (n for target in _PROGRAMS for n in self._calls_of(target)):
            self._keep_dims_of_rows(call)
        context.view.erase_unused(self.graph.nodes)

    def _calls_of(self, target: Any) -> list[Node]:
        return list(self.graph.find_nodes(op="call_function", target=target))

    def _keep_dims_of_rows(self, call: Node) -> None:
        """Sharded rows cannot always be flattened, so a program does that to its own parts."""
        text, given = call.args
        assert isinstance(text, str) and isinstance(given, list)
        tensors: list[Any] = list(given)
        for i, kind in enumerate(RowProgram.from_text(text).inputs):
            while kind.shape in (Shape.ROW, Shape.LABEL) and _only_reshapes(tensors[i]):
                tensors[i] = tensors[i].all_input_nodes[0]
        call.args = (text, tensors)

    def _example(self, node: Node) -> Any:
        return self.examples.get(node, example_of(node))

    def visit(self, node: Node) -> None:
        operands, traced = nodes_in((node.args, node.kwargs)), self.wholes.traced.get(node)
        if traced and (traced.target != node.target or len(traced.operands) != len(operands)):
            traced = None
        moved = [
            n
            for n, before in zip(operands, traced.operands if traced else (), strict=False)
            if _layout(self._example(n)) != _layout(before)
        ]
        if moved:
            self.blamed[node] = self.blamed.get(moved[0]) or _key_of(moved[0])
        if traced and moved and not self._follows_its_operands(node):
            self._restore_operands(node, traced)
        elif moved or (traced is None and any(n in self.examples for n in operands)):
            self.blamed.setdefault(node, _key_of(node))
            self._place_anew(node, traced)
            return
        if traced and dtensors.found_in(traced.result):
            self.examples[node] = traced.result
        if node in self.wholes.redistributed:
            self._redistribute_again(node)

    def _follows_its_operands(self, node: Node) -> bool:
        """Whether it means the same wherever they lie, and nobody else looks at them.

        Torch gets some calls wrong on shards, such as mse_loss and gather, so few qualify.
        """
        is_an_item = node.target is operator.getitem and tensor_of(node.args[0]) is None
        if is_an_item or op_of(node) is Op.QUERY:
            return True
        # A view across shards is a gathered copy, and no longer shares its operand's memory.
        is_fresh = self.effects.is_pure(node) and not self.effects.is_an_alias(node)
        is_a_total = parsed_op(node) in (Op.SUM, Op.MEAN) and example_of(node).is_floating_point()
        is_right = is_a_total or parsed_op(node) in (*POINTWISE, Op.CONST)
        return is_fresh and is_right and not self.effects.is_ever_written(node)

    def _restore_operands(self, node: Node, traced: Traced) -> None:
        wanted = iter(traced.operands)

        def restored(operand: Node) -> Node:
            before = next(wanted)
            if _layout(self._example(operand)) == _layout(before):
                return operand
            if self.effects.is_ever_written(operand) or operand in self.effects.watched:
                raise Refusal("a result that is written to or has a hook would lie elsewhere")
            if not dtensors.is_dtensor(before):
                raise Refusal("a plain tensor would become one too")
            if _has_other_dims(operand, self._example(operand)):
                raise Refusal("its result would have another shape")
            if operand not in self.examples:
                raise Refusal("its result would be a plain tensor")
            if self.examples[operand].device_mesh != before.device_mesh:
                raise Refusal("its result would be on another mesh")
            return self._converted(
                node, calls.placed_as, operand, calls.described(before.placements)
            )

        node.args, node.kwargs = map_arg((node.args, node.kwargs), restored)

    def _place_anew(self, node: Node, traced: Traced | None) -> None:
        placed = [n for n in node.all_input_nodes if dtensors.is_dtensor(self._example(n))]
        if traced and not dtensors.found_in(traced.operands):
            raise Refusal("a plain tensor would become one too")
        if op_of(node) in _CHANGED_BY_LOSS_PARALLEL and dtensors.is_loss_parallel():
            raise Refusal(f"loss_parallel gives {callee_text(node)} another backward")
        if _is_a_pointwise_loss(node) and any(_is_sharded(self._example(n)) for n in placed):
            raise Refusal(f"torch's {callee_text(node)} is not right on shards")
        # A call may fail on an empty part alone, and that rank would come to another graph.
        if any(_leaves_a_rank_empty(self._example(n)) for n in placed):
            raise Refusal("a rank holds none of its elements")
        if node in self.effects.writers:
            self._check_it_writes_in_place(node)

        def operand(n: Node) -> Node:
            example = self._example(n)
            if n not in self.examples and tensor_of(n) is not None and placed:
                return self._converted(node, calls.replicated_beside, n, placed[0])
            if _has_other_dims(n, example) and not _takes_any_dims(node, n):
                return self._converted(node, torch.flatten, n)
            return self._summed(node, n) if dtensors.is_partial(example) and traced is None else n

        node.args, node.kwargs = map_arg((node.args, node.kwargs), operand)
        if node.target in _PROGRAMS:
            node.target, node.meta[PURE] = calls.program_on_parts, True
        elif is_ours(node) and name_of(node) == "any":
            node.op, node.target = "call_function", calls.is_any
        elif is_ours(node) and parsed_op(node) is Op.LOG_SOFTMAX and self.runs_on_autograd:
            call = call_of(node)
            node.op, node.target, node.kwargs = "call_function", calls.log_softmax, {}
            node.args = (*call.operands, call.params["dims"], call.params["dtype"])
        grad_enabled = self.effects.mode[node].grad_enabled
        try:
            self._run(node, grad_enabled)
        except NotImplementedError:
            if not self._can_run_on_parts(node):
                raise
            node.op, node.target = "call_function", calls.on_parts(node.target)
            self._run(node, grad_enabled)

    def _can_run_on_parts(self, node: Node) -> bool:
        """For a call for which torch knows no placements."""
        operands = dtensors.found_in(list(map(self._example, node.all_input_nodes)))
        is_alike = len({(x.device_mesh, x.placements) for x in operands}) == 1
        is_by_element = parsed_op(node) in POINTWISE and len(operands) == 1
        is_whole = all(p.is_replicate() for p in operands[0].placements)
        is_pure = node not in self.effects.writers and tensor_of(node) is not None
        return (
            is_alike
            and is_pure
            and not dtensors.is_partial(operands[0])
            and (is_by_element or is_whole)
        )

    def _check_it_writes_in_place(self, node: Node) -> None:
        """A view across shards is a gathered copy, and an assignment to an index takes one."""
        storage = self.effects.storage
        for target in self.effects.writers[node]:
            aliases = [x for n, x in self.examples.items() if storage(n) == storage(target)]
            parts = {fakes.storage(dtensors.local_part(x)) for x in aliases}
            is_in_place = {target, self.effects.base_of(target)} <= self.examples.keys()
            is_in_place &= len(parts) == 1
            if not is_in_place or (name_of(node) == "setitem" and any(map(_is_sharded, aliases))):
                raise Refusal("it would write across shards")

    def _summed(self, reader: Node, partial: Node) -> Node:
        is_plain_sum = all(
            type(p) is dtensors.api().Partial
            for p in self.examples[partial].placements
            if p.is_partial()
        )
        if op_of(reader) in (Op.QUERY, Op.CONST) or (
            is_plain_sum and parsed_op(reader) in _KEEP_PARTIAL
        ):
            return partial
        if partial not in self.blamed and not fakes.known(self.examples[partial].numel() == 1):
            raise Refusal("it is a partial sum, which the ranks would first have to add up")
        return self._converted(reader, calls.reduced, partial)

    def _redistribute_again(self, layer: Node) -> None:
        users = list(layer.users)
        with suppress(Refusal):
            wanted = calls.described(self.examples[layer].placements)
            again = self._inserted(layer.next, layer, calls.placed_as, (layer, wanted))
            self.examples[again] = self.examples[layer]
            for user in users:
                user.replace_input_with(layer, again)

    def _inserted(self, cursor: Node, like: Node, function: Any, args: tuple[Any, ...]) -> Node:
        with self.graph.inserting_before(cursor):
            new = self.graph.call_function(function, args)
        new.meta = {key: like.meta[key] for key in ("stack_trace",) if key in like.meta}
        new.meta["example_value"], new.meta[PURE] = example_of(args[0]), True
        self.effects.add(new, self.effects.mode[like])
        self.effects.inherit(new, args[0])
        return new

    def _converted(self, reader: Node, function: Any, operand: Node, *args: Any) -> Node:
        mode = self.effects.mode[reader]
        key = (function, operand, repr(args), mode, self.effects.version_before(operand, reader))
        if key not in self._conversions:
            new = self._conversions[key] = self._inserted(
                reader, reader, function, (operand, *args)
            )
            self.blamed[new] = self.blamed.get(reader)
            self._run(new, mode.grad_enabled)
        return self._conversions[key]

    def _run(self, node: Node, grad_enabled: bool) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self._example)
        result, groups = _result_and_gathers(node.target, args, kwargs, grad_enabled)
        self._gathers += ((node, group, _size([args, kwargs])) for group in groups)
        if dtensors.found_in(result):
            self.examples[node] = result
        if groups and is_ours(node) and name_of(node) == "scatter":
            # Inductor gives the gathered mask a buffer of the index's dtype.
            raise Refusal("a mask would be scattered across shards")
        if _has_other_dims(node, result) and node.target not in (operator.getitem, KEEP_LIVE):
            raise Refusal(f"{callee_text(node)} would give another shape")
        if node.target is torch.flatten and dtensors.is_dtensor(result):
            calls.described(result.placements)  # Torch cannot trace the backward of other kinds.

    def check_shares(self) -> None:
        """A partial result of ours has eager's total, and need not have its shares."""
        for node, key in self.blamed.items():
            if dtensors.is_partial(self._example(node)):
                reason = "to_local takes a rank's share of a sum, which might then be another"
                raise Misplaced(key, Refusal(_NOT_PLACED + reason))

    def check_gathers(self) -> None:
        """The new graph may gather no more, in any group, than the calls that it has replaced."""
        if not self._gathers:
            return
        left, alive = Counter[str](), set(self.graph.nodes).difference(self.blamed)
        for traced in (each for node, each in self.wholes.traced.items() if node not in alive):
            if _size(traced.operands) and not any(
                map(dtensors.is_partial, (*traced.operands, traced.result))
            ):
                with suppress(Exception):
                    groups = _result_and_gathers(traced.target, *traced.arguments, False)[1]
                    left.update(dict.fromkeys(groups, _size(traced.operands)))
        for node, group, size in sorted(self._gathers, key=lambda gather: gather[2]):
            left[group] -= size
            if left[group] < 0:
                reason = f"{callee_text(node)} would gather {size} elements from the other ranks"
                raise Misplaced(self.blamed[node], Refusal(_NOT_PLACED + reason))


def _result_and_gathers(target: Any, args: Any, kwargs: Any, grad: bool) -> tuple[Any, set[str]]:
    groups: set[str] = set()

    def run() -> Any:
        with dtensors.noting_gathers() as found:
            result = function_of(target)(*args, **kwargs)
        groups.update(found)
        return result

    first = dtensors.found_in((args, kwargs))
    mode = fakes.mode_of(dtensors.local_part(first[0]) if first else args)
    return inference.dispatch(mode, run, (), {}, grad), groups


def _has_other_dims(node: Node, placed: Any) -> bool:
    """A program's results keep the dims of sharded rows, where the rules expect them flat."""
    whole = tensor_of(node)
    return whole is not None and dtensors.is_dtensor(placed) and whole.ndim != placed.ndim


def _takes_any_dims(reader: Node, operand: Node) -> bool:
    is_named_so = name_of(reader) in ("reshape", "view", "reshape_as", "view_as")
    return (is_named_so or reader.target is KEEP_LIVE) and reader.args[0] is operand


def _only_reshapes(node: Node) -> bool:
    return is_ours(node) and parsed_op(node) is Op.RESHAPE


def _key_of(node: Node) -> EditKey | None:
    return (rule_of(node), source.location(node)) if is_ours(node) or rule_of(node) else None
