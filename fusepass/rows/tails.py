"""The small maths between a row program and a scalar loss, and what it makes of each row's tangent.

A gradient can be taken in the forward if each row's tangent is known there, up to the loss's own.
That holds where the tail first works on each row alone, and is linear from there on. The first
part goes into the program's gradients. The second gives each row a weight before any row is read.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.calls import Call, parse
from fusepass.graph.editor import ORIGIN
from fusepass.graph.names import example_of, op_of, tensor_of
from fusepass.graph.table import Op
from fusepass.graph.view import View
from fusepass.rows import calculus, pointwise
from fusepass.rows import expressions as ex
from fusepass.rows.calculus import Traced
from fusepass.rows.expressions import Expr, Fn
from fusepass.rows.program import Input, RowProgram, Shape

_LONGEST = 256  # operations
_LINEAR = {Op.ADD, Op.SUB, Op.NEG, Op.CAST, Op.SUM, Op.MEAN, Op.CUMSUM, Op.FLIP, Op.TUPLE}
_LINEAR |= table.REARRANGEMENTS | table.JOINS


@dataclass(frozen=True)
class Tail:
    loss: Node
    program: RowProgram  # for a tangent of 1 at the loss
    inputs: list[Node]  # that the program has gained


class _Coupled(Exception):
    """A row's tangent depends on the results of other rows."""


def tail_of(view: View, call: Node, program: RowProgram, guards: bool) -> Tail | None:
    try:
        return _Analysis(view, call, program, guards).tail()
    except _Coupled:
        return None


class _Analysis:
    def __init__(self, view: View, call: Node, program: RowProgram, guards: bool) -> None:
        self.view, self.call, self.program, self.guards = view, call, program, guards
        self.follows, self.carries = {call}, {call}  # the results' values, and their gradients
        self.local: dict[Node, Traced] = {}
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
        return Tail(loss, self._with_tangents_inside(), self._emit(steps))

    def _loss(self) -> Node:
        """The first scalar that every gradient of the results comes through."""
        view, call = self.view, self.call
        later = [node for node in view.graph.nodes if node > call]
        for node in later:
            sources = set() if op_of(node) in (Op.QUERY, Op.CONST) else set(node.all_input_nodes)
            if sources & self.follows:
                self.follows.add(node)
            escapes = node.op == "output" or node in view.effects.writers
            if sources & self.carries and (escapes or view[node].differentiable):
                self.carries.add(node)
        for node in reversed(later[:-1]):
            if node not in view.effects.writers and self.carries.isdisjoint(node.users):
                self.carries.discard(node)
        unread = {call: self.carries & set(call.users)}
        for node in filter(self.carries.__contains__, later[:-1]):
            unread = {n: rest for n, users in unread.items() if (rest := users - {node})}
            if not unread and (x := tensor_of(node)) is not None and fakes.known(x.numel() == 1):
                return node
            unread[node] = self.carries & set(node.users) or {later[-1]}
        raise _Coupled

    def _steps(self, loss: Node) -> list[Node]:
        """What the loss is made from after the call. It will be repeated before it."""
        effects, steps = self.view.effects, [loss]
        for node in steps:
            is_size = isinstance(example_of(node), (*fakes.SYMBOLIC, torch.Size, int))
            is_pure = parse(node) is not None or is_size or self.call in node.all_input_nodes
            is_ours = bool(node.meta.get(ORIGIN)) and tensor_of(node) is not None
            is_pure |= is_ours and node not in self.follows
            if not is_pure or node in effects.watched or len(steps) > _LONGEST:
                raise _Coupled
            for source in node.all_input_nodes:
                since = effects.position[max(source, self.call)] + 1
                then = effects.version_before(source, effects.position[node])
                if then != effects.version_before(source, since):
                    raise _Coupled
                steps += [source] * (source > self.call and source not in steps)
        return sorted(steps)

    def _lift(self, node: Node) -> bool:
        """Whether the node works on each row alone."""
        if self.call in node.all_input_nodes:
            index: Any = node.args[1]
            self.local[node] = Traced(
                self.program.results[index], False, is_input=node in self.carries
            )
            self.positions[node] = None
            return True
        call, inside = parse(node), [n for n in node.all_input_nodes if n in self.follows]
        if call is None or not all(n in self.local for n in inside):
            return False
        x, positions = self.local[inside[0]], {self.positions[n] for n in inside}
        if call.op is Op.INDEX and node.meta.get(ORIGIN) and self.call in inside[0].all_input_nodes:
            positions = {node.all_input_nodes[1]}  # the rows of a slice of the logits
        elif len(positions) > 1 or not all(_is_as_large(n, node) for n in inside):
            return False
        elif call.op not in (Op.RESHAPE, Op.DETACH) and not _is_a_float_cast(node, call):
            found = self._pointwise(node, call) if call.op in table.POINTWISE else None
            if found is None:
                return False
            x = found
        self.local[node] = x if node in self.carries else x.detached()
        self.positions[node] = positions.pop()
        return True

    def _pointwise(self, node: Node, call: Call) -> Traced | None:
        given: dict[Node, Traced] = {}
        for source in node.all_input_nodes:
            if (tensor := tensor_of(source)) is None or tensor.dtype == torch.float64:
                return None
            if source not in self.local:
                row = self._row_input(len(self.operands))
                self.operands.append((source, node))
                given[source] = calculus.constant(
                    ex.as_boolean(row) if tensor.dtype == torch.bool else row
                )
            else:
                given[source] = self.local[source]
        if call.op is Op.WHERE:
            mask, a, b = (given[n] if n in given else calculus.constant(n) for n in call.operands)
            return calculus.select(mask.expr, a, b, self.guards)
        wanted = [n for n, x in given.items() if x.is_differentiable and node in self.carries]
        try:
            result, slopes = pointwise.differentiated(
                node, {n: x.expr for n, x in given.items()}, wanted
            )
        except pointwise.Unsupported as error:
            raise _Coupled from error
        return calculus.pointwise(result, *zip((given[n] for n in wanted), slopes, strict=True))

    def _row_input(self, index: int) -> Expr:
        return ex.node(Fn.ROW, value=len(self.program.inputs) + index)

    def _check_linear(self, node: Node) -> None:
        call = parse(node)
        assert call is not None
        first = [n for n in call.operands if n in self.follows][:1]
        linear = {Op.MUL: first, Op.DIV: call.operands[:1], Op.WHERE: call.operands[1:]}.get(
            call.op,
            node.all_input_nodes if "item" in call.params else call.operands * (call.op in _LINEAR),
        )
        is_square = call.op in (Op.MUL, Op.DIV) and call.operands[0] is call.operands[1]
        if is_square or any(n in self.follows and n not in linear for n in node.all_input_nodes):
            raise _Coupled
        self.ends |= dict.fromkeys(n for n in linear if n in self.local and n in self.carries)

    def _with_tangents_inside(self) -> RowProgram:
        weights = [self._row_input(len(self.operands) + i) for i in range(len(self.ends))]
        found = calculus.gradients([self.local[node] for node in self.ends])
        tangents: dict[Any, Expr] = {}
        for node in self.call.users:
            (own,) = ex.substituted(
                [found.get(self.local.get(node), ex.ZERO)],  # type: ignore[arg-type]
                lambda x: weights[int(x.value)] if x.fn is Fn.TANGENT else _kept(x),
            )
            tangents[node.args[1]] = tangents.get(node.args[1], ex.ZERO) + own

        def inside(x: Expr) -> Expr | None:
            return tangents.get(x.value, ex.ZERO) if x.fn is Fn.TANGENT else _kept(x)

        added = len(self.operands) + len(self.ends)
        gradients = tuple(x and ex.substituted([x], inside)[0] for x in self.program.gradients)
        inputs = self.program.inputs + (Input(Shape.ROW, torch.float32),) * added
        return replace(self.program, inputs=inputs, gradients=gradients + (None,) * added)

    def _emit(self, steps: list[Node]) -> list[Node]:
        """The new per-row inputs. The tail is run on zeros, of which none is left."""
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
                function: Any = node.target
                if node in self.carries and _is_a_float_cast(node, parse(node)):
                    values[node] = args[0]
                elif node.op == "call_method":
                    values[node] = getattr(args[0], function)(*args[1:], **kwargs)
                else:
                    values[node] = function(*args, **kwargs)
                if node in self.ends:
                    leaves[node] = torch.zeros_like(
                        values[node], dtype=torch.float32
                    ).requires_grad_()

            def flat(x: Tensor, node: Node) -> Tensor:
                x, positions = x.to(zeros).expand_as(values[node]).flatten(), self.positions[node]
                return x if positions is None else zeros.scatter(0, values[positions], x)

            found = torch.autograd.grad(values[steps[-1]], list(leaves.values()))
            own = [flat(x, node) for x, node in zip(found, leaves, strict=True)]
            return [*(flat(values[n], user) for n, user in self.operands), *own]

        graph = fakes.traced_on(weights, [example_of(n) for n in sources])
        if graph.find_nodes(op="get_attr"):
            raise _Coupled
        detached = [n if tensor_of(n) is None else self.view.insert("detach", n) for n in sources]
        copies = dict(zip(graph.find_nodes(op="placeholder"), detached, strict=True))
        for node in graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.op == "call_function":
                with fakes.mode_of(example_of(sources[0])):
                    copies[node] = self.view.insert(node.target, *args, **kwargs)
        return list(args[0])


def _kept(x: Expr) -> Expr | None:
    """A reduction has no tangent inside, and must stay the one that the forward computes."""
    return x if x.fn in ex.REDUCTIONS else None


def _is_as_large(a: Node, b: Node) -> bool:
    return fakes.known(example_of(a).numel() == example_of(b).numel())


def _is_a_float_cast(node: Node, call: Call | None) -> bool:
    tensors = [example_of(n) for n in (node, *call.operands)] if call and call.op is Op.CAST else []
    return bool(tensors) and all(x.is_floating_point() for x in tensors)
