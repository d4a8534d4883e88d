"""The small maths between a row program and a scalar loss, and what it makes of each row's tangent.

A gradient can be taken in the forward if each row's tangent is known there, up to the loss's own.
That holds where the tail first works on each row alone, and is linear from there on. The first
part goes into the program's forward. The second gives each row a weight before any row is read.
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
    **dict.fromkeys([Op.CAT, Op.STACK], _ALL),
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
    program: RowProgram  # with early tangents
    inputs: list[Node]  # that the program has gained


class _Coupled(Exception):
    """A row's tangent depends on the results of other rows."""


def tail_of(view: View, call: Node, program: RowProgram, no_gradient: set[Node]) -> Tail | None:
    """None if the tangents are not known in the forward, so that the backward must recompute."""
    try:
        return _Analysis(view, call, program, no_gradient).tail()
    except (_Coupled, LimitReached):
        return None


class _Analysis:
    def __init__(self, view: View, call: Node, program: RowProgram, no_gradient: set[Node]) -> None:
        self.view, self.call, self.program, self.no_gradient = view, call, program, no_gradient
        # The nodes that depend on the results, and those through which they get a gradient.
        self.follows, self.carries = {call}, {call}
        self.local: dict[Node, Traced] = {}  # those that work on each row alone
        self.positions: dict[Node, Node | None] = {}  # of a local node's elements among the rows
        self.operands: list[tuple[Node, Node]] = []  # from outside, each with its local user
        self.ends: dict[Node, None] = {}  # local nodes that the linear part reads

    def tail(self) -> Tail:
        loss = self._loss()
        steps = self._steps(loss)
        for node in steps:
            if node in self.follows and not self._lift(node) and node in self.carries:
                self._check_linear(node)
        if loss in self.local or not self.ends:
            raise _Coupled
        return Tail(loss, self._with_early_tangents(steps), self._emit(steps))

    def _loss(self) -> Node:
        """The first scalar that every gradient of the results comes through."""
        view, pending = self.view, [self.call]
        unvisited = {self.call}  # the nodes that carry a gradient, and have yet to be reached
        while pending and len(self.follows) < BUDGET:
            node = heapq.heappop(pending)  # in graph order
            if node in unvisited:
                unvisited.remove(node)
                if node.op == "output" or node in view.effects.writers:
                    break
                example = tensor_of(node)
                if not unvisited and example is not None and fakes.known(example.numel() == 1):
                    return node
            for user in (user for user in node.users if node in elements_read_by(user)):
                if user not in self.follows:
                    self.follows.add(user)
                    heapq.heappush(pending, user)
                escapes = user.op == "output" or user in view.effects.writers
                gets_a_gradient = escapes or view[user].differentiable
                if node in self.carries and gets_a_gradient and user not in self.no_gradient:
                    self.carries.add(user)
                    unvisited.add(user)
        raise _Coupled

    def _steps(self, loss: Node) -> list[Node]:
        """What the loss is made from after the call. It will be repeated before it."""
        effects = self.view.effects

        def needs(node: Node) -> Iterator[Node]:
            is_size = isinstance(example_of(node), (*fakes.SYMBOLIC, torch.Size, int))
            is_pure = parse(node) is not None or is_size or self.call in node.all_input_nodes
            is_pure |= is_ours(node) and tensor_of(node) is not None and node not in self.follows
            if not (is_pure or self._fills_a_mask(node)) or node in effects.watched:
                raise _Coupled
            for source in node.all_input_nodes:
                is_written = effects.is_written_between(source, max(source, self.call).next, node)
                needed = [source, *self._writers_of(source)] if is_written else [source]
                yield from (n for n in needed if n > self.call)

        return sorted(walk([loss], needs, "the maths after this loss's rows"))

    def _fills_a_mask(self, node: Node) -> bool:
        """As the guards do, to say which elements a slice reads."""
        is_a_fill = name_of(node) in ("fill_", "copy_") and node not in self.follows
        return is_a_fill and example_of(node).dtype == torch.bool

    def _writers_of(self, mask: Node) -> list[Node]:
        writers = list(self.view.effects.writes_to(mask))
        if self.view.effects.base_of(mask) < self.call or not all(map(self._fills_a_mask, writers)):
            raise _Coupled
        return writers

    def _lift(self, node: Node) -> bool:
        """Whether the node works on each row alone."""
        if self.call in node.all_input_nodes:
            index: Any = node.args[1]
            result = self.program.results[index]
            self.local[node] = Traced(result, False, is_input=node in self.carries)
            self.positions[node] = None
            return True
        call, inside = parse(node), [n for n in elements_read_by(node) if n in self.follows]
        if call is None or not all(n in self.local for n in inside):
            return False
        x, positions = self.local[inside[0]], {self.positions[n] for n in inside}
        if call.op is Op.INDEX and is_ours(node) and self.call in inside[0].all_input_nodes:
            positions = {node.all_input_nodes[1]}  # the rows of a slice of the logits
        elif len(positions) > 1 or not all(has_as_many_elements(n, node) for n in inside):
            return False
        elif _is_a_float_cast(node, call):
            x = calculus.rounded(x, ex.rounded(x.expr, example_of(node).dtype))
        elif call.op not in (Op.RESHAPE, Op.EXPAND, Op.DETACH):
            found = self._pointwise(node, call) if call.op in table.POINTWISE else None
            if found is None:
                return False
            x = found
        self.local[node] = x if node in self.carries else x.detached()
        self.positions[node] = positions.pop()
        return True

    def _pointwise(self, node: Node, call: Call) -> Traced | None:
        dtype = example_of(node).dtype
        is_logical = dtype == torch.bool and call.op in table.PREDICATES
        if not (dtype.is_floating_point or is_logical):  # integers wrap, and have more digits
            return None
        given: dict[Node, Traced] = {}
        for source in node.all_input_nodes:
            if (tensor := tensor_of(source)) is None or tensor.dtype == torch.float64:
                return None
            if source not in self.local:
                given[source] = calculus.constant(self._row_input(len(self.operands)))
                self.operands.append((source, node))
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
        try:
            return pointwise.applied(node, given, node in self.carries, guards=False)
        except pointwise.Unsupported as error:
            raise _Coupled from error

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
            raise _Coupled
        uses = [n for n in elements_read_by(node) if n in self.follows]
        is_a_product = call.op in (Op.MUL, Op.DIV) and len(uses) > 1
        if is_a_product or any(n not in linear for n in uses):
            raise _Coupled
        self.ends |= dict.fromkeys(n for n in uses if n in self.local and n in self.carries)

    def _with_early_tangents(self, steps: list[Node]) -> RowProgram:
        weights = [self._row_input(len(self.operands) + i) for i in range(len(self.ends))]
        found = calculus.gradients([self.local[node] for node in self.ends], guards=False)
        tangents = [ex.ZERO] * len(self.program.results)
        for node in (node for node in self.call.users if node in self.local):
            index: Any = node.args[1]
            tangents[index] += ex.substituted(
                [found.get(self.local[node], ex.ZERO)],
                lambda x: weights[x.slot] if x.fn is Fn.TANGENT else _kept(x),
            )[0]
        added = len(self.operands) + len(self.ends)
        has_halves = any(getattr(tensor_of(n), "dtype", None) in HALVES for n in steps)
        return replace(
            self.program,
            inputs=self.program.inputs + (Input(Shape.ROW, torch.float32),) * added,
            gradients=self.program.gradients + (None,) * added,
            early_tangents=tuple(tangents),
            settings=self.program.settings._replace(
                tail_weights=len(self.ends), has_half_tail=has_halves
            ),
        )

    def _emit(self, steps: list[Node]) -> list[Node]:
        """The new per-row inputs. The linear part is differentiated at zero to get each row's
        weight, and dead-code removal then drops the zeros.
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
                known = values if node in self.local else values | leaves
                args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
                if node in self.carries and _is_a_float_cast(node, parse(node)):
                    values[node] = args[0]
                else:
                    values[node] = function_of(node.target)(*args, **kwargs)
                if node not in self.carries and isinstance(values[node], Tensor):
                    values[node] = values[node].detach()  # it may be under no_grad
                if node in self.ends:
                    leaf = torch.zeros_like(values[node], dtype=torch.float32)
                    leaves[node] = leaf.requires_grad_()

            def flat(x: Tensor, node: Node) -> Tensor:
                x, positions = x.to(zeros).expand_as(values[node]).flatten(), self.positions[node]
                return x if positions is None else zeros.scatter(0, values[positions], x)

            found = torch.autograd.grad(values[steps[-1]], [leaves[end] for end in self.ends])
            own = [flat(x, node) for x, node in zip(found, self.ends, strict=True)]
            return [*(flat(values[n], user) for n, user in self.operands), *own]

        graph = tracing.traced_on(weights, [example_of(n) for n in sources])
        if graph.find_nodes(op="get_attr"):
            raise _Coupled
        detached = [n if tensor_of(n) is None else self.view.insert("detach", n) for n in sources]
        copies = dict(zip(graph.find_nodes(op="placeholder"), detached, strict=True))
        for node in graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.op == "call_function":
                copies[node] = self.view.insert(node.target, *args, **kwargs)
        return list(args[0])


def _kept(x: Expr) -> Expr | None:
    """A reduction has no tangent inside, and must stay the one that the forward computes."""
    return x if x.fn in ex.REDUCTIONS else None


def _is_a_float_cast(node: Node, call: Call | None) -> bool:
    tensors = [example_of(n) for n in (node, *call.operands)] if call and call.op is Op.CAST else []
    return bool(tensors) and all(x.is_floating_point() for x in tensors)
