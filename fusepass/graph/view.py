"""The canonical view: lifts nodes to values, and emits nodes for arithmetic on values."""

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from fusepass._torch import fakes
from fusepass.graph import bounds, table
from fusepass.graph.calls import Call, Params, is_symbolic_number, parse
from fusepass.graph.editor import ABSORBING, HALVES, ORIGIN, Refusal, mutated_operand
from fusepass.graph.names import example_of, tensor_of
from fusepass.graph.rounding import rounded_to
from fusepass.graph.table import Op, Slope
from fusepass.graph.values import Bounds, Builder, Value

# Whatever is not listed here is emitted as a tensor method, if it is one.
_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    **{
        op: getattr(operator, str(op))
        for op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG, *table.COMPARISONS)
    },
    **{op: getattr(torch, str(op)) for op in (Op.WHERE, Op.LOG, Op.EXP, Op.XLOGY, Op.MAXIMUM)},
    **{
        Op.AND: operator.and_,
        Op.OR: operator.or_,
        Op.NOT: operator.invert,
        Op.DIV: operator.truediv,
    },
}
_WRAPS_AROUND = {Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS}  # on integers
_ROUNDS = {op for op in table.POINTWISE - table.PREDICATES if op.row.slope is not Slope.CONSTANT}
_ROUNDS |= {*table.ROWWISE, *_WRAPS_AROUND, Op.SUM, Op.MEAN}
_DTYPES = {*HALVES, torch.float32, torch.float64, torch.bool, torch.uint8}
_DTYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}
_TRANSFORM_ENTRIES = {"_enter_dual_level", "_jvp_increment_nesting", "_grad_increment_nesting"}
Values = tuple[Value, ...]


class View(Builder):
    """Nodes are lifted in graph order. Equal computations lift to the same Value object."""

    def __init__(self, graph: Graph, grad_enabled: bool, assume_gradients: bool) -> None:
        super().__init__(graph, grad_enabled)
        names = {getattr(node.target, "__name__", None) for node in graph.nodes}
        self._assume_gradients = assume_gradients or not names.isdisjoint(_TRANSFORM_ENTRIES)
        self._values: dict[Node, Value] = {}
        self._interned: dict[Hashable, Value] = {}
        # What emitted arithmetic computes in. Halves and integers are widened to it.
        self.precision: torch.dtype | None = None

    def __getitem__(self, node: Node) -> Value:
        """The node's value when it was created."""
        if node not in self._values:
            self._hold(node, self._lift(node))
        return self._values[node]

    def move_to(self, node: Node) -> None:
        """Emit before this node from now on, in float32 or the node's dtype if that is wider."""
        dtype = self[node].dtype
        self.cursor, self.precision = node, dtype and torch.promote_types(dtype, torch.float32)

    def computes(self, node: Node) -> bool:
        """False for a node that only passes a value on, as clone() does."""
        call = parse(node)
        if call is None or call.op in (Op.CAST, Op.RESHAPE, Op.EXPAND, Op.DETACH):
            return False
        is_new = all(self[node] is not self.read(operand, node) for operand in call.operands)
        return call.op not in (Op.NEG, Op.MUL) or (self[node].op is call.op and is_new)

    def read(self, argument: Node | float | None, reader: Node) -> Value:
        """What `reader` sees of one of its arguments."""
        if not isinstance(argument, Node):
            return self._intern(Op.CONST, (), {"number": argument}, None, False)
        effects = self.effects
        version = effects.version_before(argument, effects.position[reader])
        value = self[argument]
        if version != effects.version_created(argument) or argument in effects.watched:
            return self._opaque(argument, version)
        if effects.mode[argument].grad_enabled or not effects.mode[reader].grad_enabled:
            return value
        if value.op in (Op.CONST, Op.SCALAR, Op.OPAQUE) or value.dtype == torch.bool:
            return value
        if value.example is not None and example_of(argument).requires_grad:
            return self._opaque(argument, version)  # under no_grad, a cast may return its input
        detached = self._intern(Op.DETACH, (value,), {}, value.example, False)
        detached.holders.append((argument, version))
        return detached

    def _opaque(self, node: Node, version: int) -> Value:
        key = ("opaque", node, version)
        if key not in self._interned:
            tensor = tensor_of(node)
            is_scalar = is_symbolic_number(node)
            differentiable = not is_scalar and self._may_need_gradient(tensor)
            op = Op.SCALAR if is_scalar else Op.OPAQUE
            value = Value(self, op, (), {}, tensor, differentiable)
            value.node, value.holders = node, [(node, version)]
            is_written = version != self.effects.version_created(node)
            value.is_altered = is_written or node in self.effects.watched
            value.bounds = bounds.infer(value)
            self._interned[key] = value
        return self._interned[key]

    def _may_need_gradient(self, tensor: torch.Tensor | None) -> bool:
        if tensor is None:
            return True
        assumed = self._assume_gradients or fakes.is_transformed(tensor)
        return tensor.requires_grad or (assumed and tensor.is_floating_point())

    def _hold(self, node: Node, value: Value) -> None:
        self._values[node] = value
        value.node = value.node or node
        if node not in self.effects.watched and value.op not in (Op.OPAQUE, Op.SCALAR):
            value.holders.append((node, self.effects.version_created(node)))

    def _lift(self, node: Node) -> Value:
        call = parse(node)
        tensor = tensor_of(node)
        opaque = (
            call is None
            or (tensor is None and example_of(node) is not None and call.op is not Op.TUPLE)
            or any(
                t is not None and t.dtype not in _DTYPES
                for t in map(tensor_of, (node, *call.operands))
            )
            or node.type in (int, float, bool)
            or self.effects.obstacle(node)
        )
        if call is None or opaque or call.op is Op.SCALAR:
            value = self._opaque(node, self.effects.version_created(node))
            if call is not None and call.op is Op.SCALAR:
                value.op, value.differentiable, value.bounds = Op.SCALAR, False, Bounds()
            return value
        return self._lift_call(call, node)

    def _lift_call(self, call: Call, node: Node) -> Value:
        reader = node.all_input_nodes[0] if "item" in call.params else node
        args = tuple(self.read(operand, reader) for operand in call.operands)

        def lifted(item: Any) -> Any:
            return self.read(item, reader) if isinstance(item, Node) else item

        params: Any = {
            name: map_aggregate(p, lifted) if isinstance(p, (Node, tuple, list, dict)) else p
            for name, p in call.params.items()
        }
        tensor = tensor_of(node)
        if call.op in _WRAPS_AROUND and tensor is not None and not tensor.is_floating_point():
            return self._intern(Op.PIECEWISE, args, {"written": call.op}, tensor, False)
        if call.op in table.POINTWISE and tensor is not None:
            args = self._with_broadcasts_shown(args, tensor)
        return self._canonical(call.op, args, params, node)

    def _with_broadcasts_shown(self, args: Values, result: torch.Tensor) -> Values:
        """Rules take a constant for a plain number, so one that enlarges the result is hidden."""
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
        if op in (Op.CAST, Op.RESHAPE, Op.EXPAND, Op.DETACH):
            is_identity = keeps_metadata(a) and (tensor is not None or op in (Op.CAST, Op.DETACH))
            if is_identity and not (a.differentiable and (op is Op.DETACH or not grad_enabled)):
                return a
            if is_identity and op is Op.CAST and _returns_its_operand(node):
                return a
            if is_identity:
                return make(Op.DETACH, a)
            if a.op is Op.CONST and (
                _is_exact(a.number) or (op is not Op.CAST and tensor is not None)
            ):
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
        if op in (Op.NOT, Op.NEG) and a.op == op and (op is Op.NOT or _carries(a, grad_enabled)):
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
                if op is Op.ADD and y.op is Op.NEG and _carries(y, grad_enabled):
                    return make(Op.SUB, x, y.args[0])
                if op is Op.ADD and not y.shape and y.number == -1:
                    return make(Op.SUB, x, self.read(1, node))
        return self._intern(op, args, params, tensor, grad_enabled)

    def _intern(
        self, op: Op, args: Values, params: Params, tensor: torch.Tensor | None, grad_enabled: bool
    ) -> Value:
        operands = [_operand_key(arg) for arg in args]
        if op in (Op.ADD, Op.MUL, Op.EQ, Op.AND, Op.OR):
            operands.sort(key=str)
        inexact = tensor is None or tensor.is_floating_point()
        blocks = op is Op.DETACH or op in table.PREDICATES or not inexact
        differentiable = grad_enabled and not blocks and any(a.differentiable for a in args)
        metadata = None if tensor is None else (tensor.dtype, str(tensor.shape), tensor.device)
        key = (op, tuple(operands), _describe(params), metadata, differentiable)
        if key not in self._interned:
            value = Value(self, op, args, params, tensor, differentiable)
            value.bounds = bounds.infer(value)
            self._interned[key] = value
        return self._interned[key]

    def find(self, op: Op, *args: Value, like: Value) -> Value | None:
        """The value op(*args) with the metadata of `like`, if the graph has computed it yet."""
        grad_enabled = self.effects.mode[self.cursor].grad_enabled
        value = self._intern(op, args, {}, like.example, grad_enabled)
        return value if value.holders else None

    def holder(self, value: Value) -> Any:
        """A node or a number that has this value at the cursor."""
        position = self.position
        for node, version in reversed(value.holders):
            is_intact = self.effects.version_before(node, position) == version
            if self.effects.position[node] <= position and node is not self.cursor and is_intact:
                return node
        if value.op is Op.CONST and (not value.holders or _is_exact(value.number)):
            return value.number
        if not value.holders and (complement := self.find(Op.NOT, value, like=value)):
            return self.insert(operator.invert, self.holder(complement))
        raise mutated_operand()

    def stable(self, node: Any) -> Any:
        """A copy if the node is overwritten later, since autograd may save what we read."""
        if isinstance(node, Node) and self.effects.is_written_after(node, self.position):
            return self.insert("clone", node)
        return node

    def emit(self, op: Op | str, *args: Any, **kwargs: Any) -> Value:
        """Call an operation of the table, or a tensor method or one of our operators by name."""

        def argument(item: Any) -> Any:
            if not isinstance(item, Value):
                return item
            node = self.stable(self.holder(item))
            if op in (Op.LOGSIGMOID, Op.NEG, Op.SUB) and _may_be_an_integer(item):
                return self.insert(operator.mul, node, 1.0)
            return self._widened(node, item) if op in _ROUNDS or op == "fusepass.logit" else node

        args, kwargs = map_aggregate((args, kwargs), argument)
        return self[self.insert(_target(op), *args, **kwargs)]

    def gated(self, live: Value, value: Value, absorbs: bool) -> Value:
        node = self.gate(*(self.stable(self.holder(each)) for each in (live, value)))
        if absorbs:
            node.meta[ORIGIN] = ABSORBING
        return self[node]

    def _widened(self, node: Any, value: Value) -> Any:
        if not isinstance(node, Node) or self.precision is None or value.dtype is None:
            return node
        if value.dtype.is_floating_point and value.dtype not in (*HALVES, torch.float32):
            return node
        return node if value.dtype == self.precision else self.insert("to", node, self.precision)

    def repeated(self, value: Value, operand: Value) -> Value:
        """The rearrangement that gave `value`, applied to another operand."""
        call = parse(value.node) if value.node else None
        if value.node is None or call is None or call.op != value.op:
            raise Refusal("a rearrangement in the way cannot be repeated")
        return self[self.repeat(value.node, {call.operands[0]: self.holder(operand)})]

    def declare(self, result: Value, op: Op, *args: Value, **params: Any) -> Value:
        """Let later rules see the formula just emitted as the operation that it computes."""
        node = self.holder(result)
        grad_enabled = self.effects.mode[node].grad_enabled
        self._hold(node, self._intern(op, args, cast(Params, params), result.example, grad_enabled))
        return self[node]

    def alias(self, new: Node, old: Node) -> None:
        """A replacement that computes what the old node did."""
        self._values[new] = self[old]

    def substitute(self, old: Node, result: Value) -> Node:
        """Replace a node by a value, in the node's own dtype and layout."""
        if self[old].differentiable and not result.differentiable:
            raise Refusal("the result would no longer require a gradient")
        node = self.holder(result)
        is_fresh = self.inserted and node is self.inserted[-1]
        new = self.conform(node, old)
        if not is_fresh or self.effects.is_written_after(old, self.position):
            new = self.insert("clone", new)
        tensor = tensor_of(old)
        if tensor is not None and result.dtype != tensor.dtype:
            params: Params = {"dtype": tensor.dtype, "restores": True}
            grad_enabled = self.effects.mode[old].grad_enabled
            result = self._intern(Op.CAST, (result,), params, tensor, grad_enabled)
        self.replace(old, new)
        self._hold(new, result)
        return new


def _target(op: Op | str) -> Callable[..., Any] | str:
    name = str(op)
    if name.startswith("fusepass."):
        return getattr(torch.ops.fusepass, name.removeprefix("fusepass.")).default
    if op in _FUNCTIONS or hasattr(torch.Tensor, name):
        return _FUNCTIONS[op] if isinstance(op, Op) and op in _FUNCTIONS else name
    homes = (torch.nn.functional, torch.special, torch)
    return next(getattr(home, name) for home in homes if hasattr(home, name))


def _returns_its_operand(cast: Node) -> bool:
    """Such a result keeps its gradient, even under no_grad."""
    call, tensor = parse(cast), tensor_of(cast)
    return call is not None and tensor is not None and tensor is example_of(call.operands[0])


def _may_be_an_integer(value: Value) -> bool:
    """Where the dtype is unknown, as in TorchScript."""
    is_real = value.op in (*table.LOGS, Op.LOG1P, Op.EXP, Op.EXPM1, Op.DIV, Op.LOGSIGMOID, Op.CONST)
    return value.dtype is None and not is_real


def _is_exact(number: float | None) -> bool:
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


def _carries(value: Value, grad_enabled: bool) -> bool:
    """Whether a one-operand value may be seen through without changing a gradient."""
    operand = value.args[0]
    is_signed = value.dtype is None or value.dtype.is_floating_point
    return is_signed and operand.differentiable == (value.differentiable and grad_enabled)


def _operand_key(value: Value) -> Hashable:
    if value.op is Op.CONST and _is_exact(value.number):
        return repr(float(value.number))
    return id(value)


def _describe(params: Any) -> str:
    return repr(map_aggregate(params, lambda a: f"#{id(a)}" if isinstance(a, Value) else a))
