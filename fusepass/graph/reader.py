"""Lifts the nodes of a graph to values, and forgets a value when an edit makes it stale."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusepass._torch import fakes
from fusepass.graph import bounds, hazards, table
from fusepass.graph.calls import Call, Params, is_number, is_symbolic_number, parse, reader_of
from fusepass.graph.editor import Editor, inverse
from fusepass.graph.effects import Version
from fusepass.graph.names import example_of, first_argument, name_of, tensor_of
from fusepass.graph.origins import Origin, origin_of
from fusepass.graph.rounding import rounded_to
from fusepass.graph.table import HALVES, Op
from fusepass.graph.values import Value
from fusepass.graph.walking import walk

WRAPS_AROUND = {Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS}  # on integers
_PASS_VALUES_ON = (Op.CAST, Op.RESHAPE, Op.EXPAND, Op.DETACH)
_DTYPES = {*HALVES, torch.float32, torch.float64, torch.bool, torch.uint8}
_DTYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}
_TRANSFORM_ENTRIES = {"_enter_dual_level", "_jvp_increment_nesting", "_grad_increment_nesting"}
Values = tuple[Value, ...]


class Reader(Editor):
    """Equal computations lift to the same Value object. A node is lifted when it is asked for."""

    def __init__(self, graph: Graph, grad_enabled: bool, assume_gradients: bool) -> None:
        super().__init__(graph, grad_enabled)
        names = {getattr(node.target, "__name__", None) for node in graph.nodes}
        self._assume_gradients = assume_gradients or not names.isdisjoint(_TRANSFORM_ENTRIES)
        self._values: dict[Node, Value] = {}
        self._interned: dict[Hashable, Value] = {}
        self._opaques: dict[Node, dict[tuple[Version, bool], Value]] = defaultdict(dict)
        self._held_by: dict[Node, list[Value]] = defaultdict(list)
        self._postponed: list[Node] | None = None

    def __getitem__(self, node: Node) -> Value:
        """The node's value when it was created."""
        pending = [node]
        while node not in self._values:
            if inputs := [n for n in pending[-1].all_input_nodes if n not in self._values]:
                assert max(inputs) < pending[-1], "an edit has broken the order of the graph"
                pending += inputs
            elif (ready := pending.pop()) not in self._values:
                self._assign(ready, self._lift(ready))
        return self._values[node]

    def _assign(self, node: Node, value: Value) -> None:
        self._values[node] = value
        self._held_by[node].append(value)
        if value.op not in (Op.OPAQUE, Op.SCALAR):
            value.node = min(value.node or node, node)
            if node not in self.effects.watched and node not in self.effects.exposed:
                value.holders[node] = self.effects.version_created(node)

    def _invalidate(self, node: Node) -> None:
        if self._postponed is not None:
            self._postponed.append(node)
        elif node in self._values:
            self._forget([node])

    def erase(self, node: Node) -> None:
        if written := self.effects.writers.get(node):  # their readers may now see something else
            self._forget([self.effects.base_of(target) for target in written])
        if node in self._values:
            self._forget([node])
        super().erase(node)

    def _forget(self, nodes: list[Node]) -> None:
        """Nothing downstream of a node that is not lifted is lifted, so the walk stops there."""
        for node in list(walk(nodes, lambda n: n.users if n in self._values else (), None)):
            self._values.pop(node, None)
            self._opaques.pop(node, None)
            for value in self._held_by.pop(node, ()):
                value.holders.pop(node, None)
                if value.node is node:
                    value.node = min(value.holders, default=None)

    @contextmanager
    def keeping_values(self) -> Iterator[None]:
        """For edits that change no value, while values from before them are still in use."""
        self._postponed = []
        try:
            yield
        finally:
            stale, self._postponed = self._postponed, None
            self._forget(stale)

    def assume_equal(self, new: Node, old: Node) -> None:
        """Until `keeping_values` ends, a replacement holds the value of what it replaced."""
        self[new]  # this lifts its inputs, which `_forget` relies on
        self._assign(new, self[old])
        if self[old].op is Op.OPAQUE and new not in self.effects.watched | self.effects.exposed:
            self[old].holders[new] = self.effects.version_created(new)
        self._invalidate(new)

    def computes(self, node: Node) -> bool:
        """False for a node that only passes a value on, as clone() does."""
        call = parse(node)
        only_restores = origin_of(node) is Origin.RESTORES_METADATA
        if call is None or call.op in _PASS_VALUES_ON or only_restores:
            return False
        if call.op not in (Op.NEG, Op.MUL):
            return True
        is_new = all(self[node] is not self.read(operand, node) for operand in call.operands)
        return self[node].op is call.op and is_new

    def read(self, argument: Node | float | None, reader: Node) -> Value:
        """What `reader` sees of one of its arguments."""
        if not isinstance(argument, Node):
            return self._intern(Op.CONST, (), {"number": argument}, None, False)
        effects, value = self.effects, self[argument]
        version = effects.version_before(argument, reader)
        if version is not effects.version_created(argument) or argument in effects.watched:
            return self._opaque(argument, version)
        if argument in effects.exposed:
            return self._opaque(argument, version, is_exposed=True)
        if effects.mode[argument].grad_enabled or not effects.mode[reader].grad_enabled:
            return value
        if value.op in (Op.CONST, Op.SCALAR, Op.OPAQUE) or value.dtype == torch.bool:
            return value
        if value.example is not None and example_of(argument).requires_grad:
            return self._opaque(argument, version)  # under no_grad, a cast may return its input
        detached = self._intern(Op.DETACH, (value,), {}, value.example, False)
        detached.holders[argument] = version
        self._held_by[argument].append(detached)
        return detached

    def _opaque(
        self, node: Node, version: Version, is_a_number: bool = False, is_exposed: bool = False
    ) -> Value:
        if (version, is_exposed) not in self._opaques[node]:
            tensor, effects = tensor_of(node), self.effects
            op = Op.SCALAR if is_a_number or is_symbolic_number(node) else Op.OPAQUE
            differentiable = op is Op.OPAQUE and self._may_need_gradient(tensor)
            value = self._new(op, (), {}, tensor, differentiable)
            value.node, value.holders = node, {node: version}
            is_overwritten = version is not effects.version_created(node)
            value.is_altered = is_overwritten or is_exposed or node in effects.watched
            self._opaques[node][version, is_exposed] = _analysed(value)
        return self._opaques[node][version, is_exposed]

    def _new(self, *fields: Any) -> Value:
        return Value(cast(Any, self), *fields)  # the only subclass is View

    def _may_need_gradient(self, tensor: torch.Tensor | None) -> bool:
        if tensor is None:
            return True
        assumed = self._assume_gradients or fakes.is_transformed(tensor)
        return tensor.requires_grad or (assumed and tensor.is_floating_point())

    def _lift(self, node: Node) -> Value:
        call = parse(node)
        if call is None or call.op is Op.SCALAR or not self._can_model(node, call):
            is_a_number = call is not None and call.op is Op.SCALAR
            return self._opaque(node, self.effects.version_created(node), is_a_number)
        reader, tensor = reader_of(node), tensor_of(node)
        args = tuple(self.read(operand, reader) for operand in call.operands)
        if tensor is None:
            args = self._with_unknown_shapes_hidden(call, args, reader)
        params: Any = call.params
        params = params and dict(map_arg(params, lambda n: cast(Any, self.read(n, reader))))
        if "composite" in params:
            return self._intern(call.op, args, params, tensor, self.effects.mode[node].grad_enabled)
        if origin_of(node) is Origin.RESTORES_METADATA and (found := self._restored(node, args[0])):
            return found
        if call.op in WRAPS_AROUND and tensor is not None and not tensor.is_floating_point():
            return self._intern(Op.PIECEWISE, args, {"written": call.op}, tensor, False)
        if call.op in table.POINTWISE and tensor is not None:
            args = self._with_broadcasts_shown(args, tensor)
        return self._canonical(call.op, args, params, node)

    def _can_model(self, node: Node, call: Call) -> bool:
        if tensor_of(node) is None and example_of(node) is not None and call.op is not Op.TUPLE:
            return False
        if node.type in (int, float, bool) or self.effects.obstacle(node):
            return False
        return all(x is None or x.dtype in _DTYPES for x in map(tensor_of, (node, *call.operands)))

    def _restored(self, node: Node, source: Value) -> Value | None:
        """Later rules see a replacement through the nodes that only give it the old metadata."""
        tensor, call = tensor_of(node), parse(node)
        if tensor is None or call is None:
            return source
        if call.op is Op.PERMUTE and source.op is Op.PERMUTE:
            is_undone = list(call.params["order"]) == inverse(source.params["order"])
            return source.args[0] if is_undone else None
        if call.op is not Op.CAST or source.dtype == tensor.dtype:
            return None
        params: Params = {"dtype": tensor.dtype, "is_transparent": True}
        grad_enabled = self.effects.mode[node].grad_enabled
        return self._intern(Op.CAST, (source,), params, tensor, grad_enabled)

    def _with_broadcasts_shown(self, args: Values, result: torch.Tensor) -> Values:
        """Rules take a constant for a plain number, so one that enlarges the result is hidden."""
        if not any(a.op is Op.CONST and a.shape for a in args):
            return args
        shapes = [a.shape or () for a in args if a.op is not Op.CONST]
        is_spanned = all(
            fakes.known(size == 1)
            or any(len(s) >= -d and fakes.known(s[d] == size) for s in shapes)
            for d, size in enumerate(result.shape, -result.ndim)
        )
        if not shapes or (is_spanned and max(map(len, shapes)) == result.ndim):
            return args

        def shown(constant: Value) -> Value:
            value = self._intern(Op.EXPAND, (constant,), {}, constant.example, False)
            value.holders, value.node = constant.holders, constant.node
            return value

        return tuple(shown(a) if a.op is Op.CONST and a.shape else a for a in args)

    def _with_unknown_shapes_hidden(self, call: Call, args: Values, reader: Node) -> Values:
        """Without shapes, a constant is a plain number only if it cannot enlarge the result."""

        def is_spanned(constant: Node) -> bool:
            name, like = name_of(constant) or "", first_argument(constant)
            if name.endswith("tensor"):  # It was made from one number.
                return is_number(constant.args[-1] if constant.args else None)
            if call.op not in table.POINTWISE or not name.endswith("_like"):
                return False
            behind = walk(args, lambda v: v.args if v.op in table.POINTWISE else (), None)
            return any(value is self[like] and value.op is not Op.CONST for value in behind)

        def shown(x: Any, value: Value) -> Value:
            may_be_large = value.op is Op.CONST and isinstance(x, Node) and value.example is None
            if may_be_large and not is_spanned(x):
                return self._opaque(x, self.effects.version_before(x, reader))
            return value

        return tuple(map(shown, call.operands, args))

    def _canonical(self, op: Op, args: Values, params: Params, node: Node) -> Value:
        """Only identities that are exact in floating point, NaN and gradients included."""
        tensor, grad_enabled = tensor_of(node), self.effects.mode[node].grad_enabled
        a, b = (args[0], args[-1]) if args else (None, None)

        def make(op: Op, *args: Value, **params: Any) -> Value:
            return self._intern(op, args, cast(Params, params), tensor, grad_enabled)

        def keeps_metadata(value: Value) -> bool:
            ours = value.example
            if tensor is None or ours is None:
                return tensor is None and params.get("dtype", "same") == "same"
            same_place = ours.dtype == tensor.dtype and ours.device == tensor.device
            return same_place and fakes.same_sizes(ours.shape, tensor.shape)

        if a is None or b is None:
            return make(op, number=_stored_as(params["number"], tensor))
        if op in _PASS_VALUES_ON:
            is_identity = keeps_metadata(a) and (tensor is not None or op in (Op.CAST, Op.DETACH))
            if is_identity and not (a.differentiable and (op is Op.DETACH or not grad_enabled)):
                return a
            if is_identity and op is Op.CAST and _returns_its_operand(node):
                return a
            if is_identity:
                return make(Op.DETACH, a)
            keeps_number = is_exact(a.number) or (op is not Op.CAST and tensor is not None)
            if a.op is Op.CONST and keeps_number:
                return make(Op.CONST, number=_stored_as(a.number, tensor))
        if op is Op.CAST and params.get("dtype") == torch.bool and a.dtype != torch.bool:
            return make(Op.NOT, make(Op.EQ, a, self.read(0, node)))
        if op is Op.CAST and a.example is not None and tensor is not None:
            if a.example.device != tensor.device:
                return self._opaque(node, self.effects.version_created(node))
        if op is Op.NE:
            return make(Op.NOT, make(Op.EQ, *args))
        if op in (Op.LT, Op.LE):
            return make(Op.GT if op is Op.LT else Op.GE, b, a)
        if op is Op.GE and all(map(_cannot_be_nan, args)):
            return make(Op.NOT, make(Op.GT, b, a))
        if op is Op.WHERE and a.op is Op.NOT:
            return make(Op.WHERE, a.args[0], args[2], args[1])
        if op is a.op and (op is Op.NOT or (op is Op.NEG and _can_see_through(a, grad_enabled))):
            return a.args[0]
        if op is Op.NEG and a.op is Op.CONST and a.number:
            return make(Op.CONST, number=-a.number)
        if op in (Op.ADD, Op.MUL):
            for x, y in ((a, b), (b, a)):
                if op is Op.MUL and y.number == 1 and keeps_metadata(x):
                    if grad_enabled or not x.differentiable:
                        return x
                if op is Op.MUL and y.number == -1 and keeps_metadata(x):
                    return make(Op.NEG, x)
                if op is Op.ADD and y.op is Op.NEG and _can_see_through(y, grad_enabled):
                    return make(Op.SUB, x, y.args[0])
                if op is Op.ADD and not y.shape and y.number == -1:
                    return make(Op.SUB, x, self.read(1, node))
        return self._intern(op, args, params, tensor, grad_enabled)

    def _intern(
        self, op: Op, args: Values, params: Params, tensor: torch.Tensor | None, grad_enabled: bool
    ) -> Value:
        # A pointwise result's shape says all that a constant's would. A sum's or a join's does not.
        operands = map(_operand_key, args) if op in table.POINTWISE else args
        is_discrete = op in table.PREDICATES if tensor is None else not tensor.is_floating_point()
        passes_gradient = grad_enabled and op is not Op.DETACH and not is_discrete
        differentiable = passes_gradient and any(arg.differentiable for arg in args)
        key = (
            op,
            frozenset(operands) if op in table.COMMUTATIVE else tuple(operands),
            repr(params) if params else "",  # a value in them prints as its address
            None if tensor is None else (tensor.dtype, fakes.shape_key(tensor), tensor.device),
            differentiable,
        )
        if key not in self._interned:
            self._interned[key] = _analysed(self._new(op, args, params, tensor, differentiable))
        return self._interned[key]


def _analysed(value: Value) -> Value:
    value.bounds = bounds.infer(value)
    value.hazards = found = hazards.infer(value)
    value.may_be_nonfinite = found.finiteness is not hazards.Finiteness.ASSUMED_FINITE
    value.is_singular = found.risk is hazards.Risk.SINGULAR
    return value


def _returns_its_operand(cast: Node) -> bool:
    """Such a result keeps its gradient, even under no_grad."""
    call, tensor = parse(cast), tensor_of(cast)
    return call is not None and tensor is not None and tensor is example_of(call.operands[0])


def is_exact(number: float | None) -> bool:
    """Whether every floating dtype holds the number exactly."""
    return number is not None and (math.isinf(number) or (abs(number) <= 256 and number % 1 == 0))


def _stored_as(number: float, tensor: torch.Tensor | None) -> float:
    if tensor is not None and tensor.dtype in HALVES:
        return rounded_to(tensor.dtype, number)
    if tensor is None or tensor.is_floating_point() or not math.isfinite(number):
        return number
    if tensor.dtype == torch.bool:
        return bool(number)
    limits = torch.iinfo(tensor.dtype)
    return (int(number) - limits.min) % (limits.max - limits.min + 1) + limits.min


def _cannot_be_nan(value: Value) -> bool:
    if value.op is Op.CONST:
        return not math.isnan(value.number)
    return value.dtype is not None and not value.dtype.is_floating_point


def _can_see_through(value: Value, grad_enabled: bool) -> bool:
    """Whether a one-operand value may be seen through without changing a gradient."""
    operand = value.args[0]
    is_signed = value.dtype is None or value.dtype.is_floating_point
    return is_signed and operand.differentiable == (value.differentiable and grad_enabled)


def _operand_key(value: Value) -> Hashable:
    if value.op is Op.CONST and is_exact(value.number):
        return repr(float(value.number))
    return value
