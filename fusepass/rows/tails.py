"""The small maths between a row program and a scalar loss, and what it makes of each row's tangent.

A head can take its gradients in the forward if each row's tangent is known there, apart from one
scalar factor: the gradient that will arrive at the loss. That holds where the tail first works on
each row alone, and is linear from there on. The first part goes into the program's forward. The
second gives each row a weight before any row is read. In (nll.square() * mask).sum() / n, the
square and the mask work on each row alone, and the weight is 1 / n.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass._torch import fakes, tracing
from fusepass.graph import table
from fusepass.graph.calls import Call, parse
from fusepass.graph.downstream import elements_read_by
from fusepass.graph.editor import function_of
from fusepass.graph.effects import nodes_in
from fusepass.graph.names import example_of, has_as_many_elements, name_of, tensor_of
from fusepass.graph.origins import is_ours
from fusepass.graph.refusals import LimitReached
from fusepass.graph.table import HALVES, Op
from fusepass.graph.view import View
from fusepass.graph.walking import BUDGET, walk
from fusepass.rows import calculus, pointwise
from fusepass.rows import expressions as ex
from fusepass.rows.calculus import Traced
from fusepass.rows.expressions import Expr, Fn
from fusepass.rows.program import Input, RowProgram, Shape

# The linear operations, each with the operands in which it is linear when the others are fixed.
# A tail with any other operation on the results of several rows is not linear.
_ALL, _FIRST, _BRANCHES = slice(None), slice(1), slice(1, None)
_LINEAR = {
    **dict.fromkeys([Op.ADD, Op.SUB, Op.NEG, Op.CAST, Op.SUM, Op.MEAN, Op.CUMSUM, Op.FLIP], _ALL),
    **dict.fromkeys([Op.RESHAPE, Op.PERMUTE, Op.EXPAND, Op.SLICE, Op.GATHER, Op.INDEX], _ALL),
    **dict.fromkeys([Op.CAT, Op.STACK, Op.ROLL], _ALL),
    Op.MUL: _ALL,  # in one at a time
    Op.DIV: _FIRST,
    Op.WHERE: _BRANCHES,
    Op.GATE: _BRANCHES,
}
# Of the calls that give a tuple, those that only cut a tensor up.
_SPLITS = ("unbind", "chunk", "split", "split_with_sizes", "tensor_split")


@dataclass(frozen=True)
class Tail:
    loss: Node
    program: RowProgram  # with early tangents: those of its results if that of the loss is 1
    inputs: list[Node]  # its new per-row inputs: the operands from outside, then the weights


class _NotKnownEarly(Exception):
    """A row's tangent depends on other rows, or on a call that cannot be repeated earlier."""


def tail_of(view: View, call: Node, program: RowProgram, no_gradient: set[Node]) -> Tail | None:
    """None if the tangents are not known in the forward, so that the backward must recompute."""
    try:
        return _Analysis(view, call, program, no_gradient).tail()
    except (_NotKnownEarly, LimitReached):
        return None


class _Analysis:
    def __init__(self, view: View, call: Node, program: RowProgram, no_gradient: set[Node]) -> None:
        self.view, self.call, self.program, self.no_gradient = view, call, program, no_gradient
        self.reads_results, self.on_gradient_path = {call}, {call}
        self.local: dict[Node, Traced] = {}  # those that work on each row alone
        # For each local node, an index of the rows that it holds. None is all of them, in order.
        self.positions: dict[Node, Node | None] = {}
        self.outside_operands: list[tuple[Node, Node]] = []  # each with its local user
        self.linear_inputs: dict[Node, None] = {}  # the local nodes that the linear part reads

    def tail(self) -> Tail:
        loss, effects = self._loss(), self.view.effects
        # The loss is to be replaced by a sum with a carrier, which would not share its memory.
        if effects.is_ever_written(loss) or effects.base_of(loss) is not loss:
            raise _NotKnownEarly
        if self._may_get_an_extreme_tangent(loss):
            raise _NotKnownEarly
        steps = self._steps(loss)
        for node in steps:
            if (
                node in self.reads_results
                and not self._try_lift(node)
                and node in self.on_gradient_path
            ):
                self._check_linear(node)
        if loss in self.local or not self.linear_inputs:
            raise _NotKnownEarly
        return Tail(loss, self._with_early_tangents(steps), self._emit(steps))

    def _loss(self) -> Node:
        """The first scalar that every gradient of the results comes through."""
        view, pending = self.view, [self.call]
        open_paths = {self.call}  # if only one is left, every gradient comes through it
        while pending and len(self.reads_results) < BUDGET:
            node = heapq.heappop(pending)  # in graph order
            if node in open_paths:
                open_paths.remove(node)
                if node.op == "output" or node in view.effects.writers:
                    break
                example = tensor_of(node)
                if not open_paths and example is not None and fakes.known(example.numel() == 1):
                    return node
            for user in (user for user in node.users if node in elements_read_by(user)):
                if user not in self.reads_results:
                    self.reads_results.add(user)
                    heapq.heappush(pending, user)
                escapes = user.op == "output" or user in view.effects.writers
                gets_a_gradient = escapes or view[user].differentiable
                if (
                    node in self.on_gradient_path
                    and gets_a_gradient
                    and user not in self.no_gradient
                ):
                    self.on_gradient_path.add(user)
                    open_paths.add(user)
        raise _NotKnownEarly

    def _may_get_an_extreme_tangent(self, loss: Node) -> bool:
        """As a tiny sum does from its logarithm. Gradients for a tangent of 1 may not fit."""

        def users(node: Node) -> list[Node]:
            return [
                n for n in node.users if n not in self.no_gradient and node in elements_read_by(n)
            ]

        later = set(walk([loss], users, "the maths after this loss"))
        calls = list(filter(None, map(parse, later - {loss})))
        factors = (x for call in calls if call.op in (Op.MUL, Op.DIV) for x in call.operands)
        if any(isinstance(x, (int, float)) and x and not 1e-12 < abs(x) < 1e12 for x in factors):
            return True
        steep = (call for call in calls if call.op in table.SINGULAR - set(table.OVERFLOWING))
        return any(call.op is not Op.DIV or call.operands[-1] in later for call in steep)

    def _steps(self, loss: Node) -> list[Node]:
        """The nodes between the call and the loss. `_emit` repeats them before the call."""
        effects = self.view.effects

        def needs(node: Node) -> Iterator[Node]:
            is_size = isinstance(example_of(node), (*fakes.SYMBOLIC, torch.Size, int))
            can_repeat = parse(node) is not None or is_size or self.call in node.all_input_nodes
            can_repeat |= (
                is_ours(node) and tensor_of(node) is not None and node not in self.reads_results
            )
            if not (can_repeat or self._fills_a_mask(node)) or node in effects.watched:
                raise _NotKnownEarly
            for source in node.all_input_nodes:
                is_written = effects.is_written_between(source, max(source, self.call).next, node)
                needed = [source, *self._writers_of(source)] if is_written else [source]
                yield from (n for n in needed if n > self.call)

        return sorted(walk([loss], needs, "the maths after this loss's rows"))

    def _fills_a_mask(self, node: Node) -> bool:
        """Whether it is a guard's write to a mask, the only kind of write that we repeat."""
        is_a_fill = name_of(node) in ("fill_", "copy_") and node not in self.reads_results
        return is_a_fill and example_of(node).dtype == torch.bool

    def _writers_of(self, mask: Node) -> list[Node]:
        writers = list(self.view.effects.writes_to(mask))
        if self.view.effects.base_of(mask) < self.call or not all(map(self._fills_a_mask, writers)):
            raise _NotKnownEarly
        return writers

    def _try_lift(self, node: Node) -> bool:
        """Records the node in `local`, if it works on each row alone."""
        if self.call in node.all_input_nodes:  # it is call[index]
            index: Any = node.args[1]
            result = self.program.results[index]
            self.local[node] = Traced(result, is_wide=False, is_input=node in self.on_gradient_path)
            self.positions[node] = None
            return True
        call, inside = parse(node), [n for n in elements_read_by(node) if n in self.reads_results]
        if call is None or not all(n in self.local for n in inside):
            return False
        x, positions = self.local[inside[0]], {self.positions[n] for n in inside}
        if call.op is Op.INDEX and is_ours(node) and self.call in inside[0].all_input_nodes:
            positions = {node.all_input_nodes[1]}  # the lookup of `RowLayout.gathered`
        elif len(positions) > 1 or not all(has_as_many_elements(n, node) for n in inside):
            return False
        elif _is_a_float_cast(node, call):
            x = calculus.rounded(x, ex.rounded(x.expr, example_of(node).dtype))
        elif call.op not in (Op.RESHAPE, Op.EXPAND, Op.DETACH):
            found = self._pointwise(node, call) if call.op in table.POINTWISE else None
            if found is None:
                return False
            x = found
        self.local[node] = x if node in self.on_gradient_path else x.detached()
        self.positions[node] = positions.pop()
        return True

    def _pointwise(self, node: Node, call: Call) -> Traced | None:
        dtype = example_of(node).dtype
        is_logical = dtype == torch.bool and call.op in table.PREDICATES
        if not (dtype.is_floating_point or is_logical):  # float32 cannot do integer arithmetic
            return None
        if any(x is None or x.dtype == torch.float64 for x in map(tensor_of, node.all_input_nodes)):
            return None
        given: dict[Node, Traced] = {}
        for source in node.all_input_nodes:
            if source not in self.local:
                given[source] = calculus.constant(self._row_input(len(self.outside_operands)))
                self.outside_operands.append((source, node))
            else:
                given[source] = self.local[source]
        if call.op is Op.KEEP_LIVE:
            return calculus.kept_live(given[call.operands[0]])
        # The guards are in the graph by now, so this differentiates it as autograd does.
        if call.op is Op.GATE:
            mask, x = (given[n] for n in call.operands)
            return calculus.select(mask.expr, x, x.detached(), guards=False)
        if call.op is Op.WHERE:
            mask, a, b = (given[n] if n in given else calculus.constant(n) for n in call.operands)
            return calculus.select(mask.expr, a, b, guards=False)
        if call.op in pointwise.KEEP_ZERO_TANGENTS and node in self.on_gradient_path:
            raise _NotKnownEarly
        try:
            return pointwise.applied(node, given, node in self.on_gradient_path, guards=False)
        except pointwise.Unsupported as error:
            raise _NotKnownEarly from error

    def _row_input(self, index: int) -> Expr:
        return ex.node(Fn.ROW, slot=len(self.program.inputs) + index)

    def _check_linear(self, node: Node) -> None:
        call = parse(node)
        assert call is not None
        if name_of(node) in _SPLITS or (call.op is Op.SLICE and "item" in call.params):
            linear = node.all_input_nodes[:1]
        elif call.op in _LINEAR:
            linear = list(call.operands[_LINEAR[call.op]])
        else:
            raise _NotKnownEarly
        uses = [n for n in elements_read_by(node) if n in self.reads_results]
        is_a_product = call.op in (Op.MUL, Op.DIV) and len(uses) > 1
        if is_a_product or any(n not in linear for n in uses):
            raise _NotKnownEarly
        self.linear_inputs |= dict.fromkeys(
            n for n in uses if n in self.local and n in self.on_gradient_path
        )

    def _with_early_tangents(self, steps: list[Node]) -> RowProgram:
        weights = [
            self._row_input(len(self.outside_operands) + i) for i in range(len(self.linear_inputs))
        ]
        found = calculus.gradients([self.local[node] for node in self.linear_inputs], guards=False)
        tangents = [ex.ZERO] * len(self.program.results)
        for node in (node for node in self.call.users if node in self.local):
            index: Any = node.args[1]
            tangents[index] += ex.substituted(
                [found.get(self.local[node], ex.ZERO)],
                lambda x: weights[x.slot] if x.fn is Fn.TANGENT else _stop_at_reductions(x),
            )[0]
        added = len(self.outside_operands) + len(self.linear_inputs)
        has_halves = any(getattr(tensor_of(n), "dtype", None) in HALVES for n in steps)
        return replace(
            self.program,
            inputs=self.program.inputs + (Input(Shape.ROW, torch.float32),) * added,
            gradients=self.program.gradients + (None,) * added,
            early_tangents=tuple(tangents),
            settings=self.program.settings._replace(
                tail_weights=len(self.linear_inputs), has_half_tail=has_halves
            ),
        )

    def _emit(self, steps: list[Node]) -> list[Node]:
        """The new per-row inputs. A linear function has one gradient everywhere, so zeros stand in
        for the results while the linear part is differentiated to get each row's weight.
        """
        inputs: Any = self.call.args[1]
        outside = [n for node in steps for n in node.all_input_nodes if n < self.call]
        sources = list(dict.fromkeys([inputs[0], *outside]))

        def weights(*given: Any) -> list[Tensor]:
            values: dict[Node, Any] = dict(zip(sources, given, strict=True))
            rows = given[0].numel() // given[0].size(-1)
            zeros = given[0].new_zeros(rows, dtype=torch.float32)
            values[self.call], leaves = [zeros] * len(self.program.results), dict[Node, Any]()
            for node in steps:
                # The linear part reads fresh leaves, so that autograd stops where it begins.
                known = values if node in self.local else values | leaves
                args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
                if node in self.on_gradient_path and _is_a_float_cast(node, parse(node)):
                    values[node] = args[0]  # the weights stay in float32
                else:
                    values[node] = function_of(node.target)(*args, **kwargs)
                if node not in self.on_gradient_path and isinstance(values[node], Tensor):
                    values[node] = values[node].detach()  # it may be under no_grad
                if node in self.linear_inputs:
                    leaf = torch.zeros_like(values[node], dtype=torch.float32)
                    leaves[node] = leaf.requires_grad_()

            def flat(x: Tensor, node: Node) -> Tensor:
                x, positions = x.to(zeros).expand_as(values[node]).flatten(), self.positions[node]
                return x if positions is None else zeros.scatter(0, values[positions], x)

            found = torch.autograd.grad(
                values[steps[-1]], [leaves[end] for end in self.linear_inputs]
            )
            own = [flat(x, node) for x, node in zip(found, self.linear_inputs, strict=True)]
            return [*(flat(values[n], user) for n, user in self.outside_operands), *own]

        graph = tracing.traced_on(weights, [example_of(n) for n in sources])
        if graph.find_nodes(op="get_attr"):  # a tensor constant, which cannot be copied over
            raise _NotKnownEarly
        steady = map(self.view.clone_if_overwritten_later, sources)  # The check saves some.
        detached = [n if tensor_of(n) is None else self.view.insert("detach", n) for n in steady]
        copies = dict(zip(graph.find_nodes(op="placeholder"), detached, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self.view.insert(node.target, *args, **kwargs)
        return [copies[node] for node in nodes_in(graph.output_node().args)]


def _stop_at_reductions(x: Expr) -> Expr | None:
    """Substituting also simplifies, which would make a second reduction that differs."""
    return x if x.fn in ex.REDUCTIONS else None


def _is_a_float_cast(node: Node, call: Call | None) -> bool:
    tensors = [example_of(n) for n in (node, *call.operands)] if call and call.op is Op.CAST else []
    return bool(tensors) and all(x.is_floating_point() for x in tensors)
