"""The view of a graph that rules work on. Arithmetic on its values emits nodes at the cursor."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from fusepass.graph import composites, table
from fusepass.graph.calls import parse
from fusepass.graph.composites import Composite
from fusepass.graph.editor import Target
from fusepass.graph.origins import Origin, with_origin
from fusepass.graph.reader import WRAPS_AROUND, Reader, is_exact
from fusepass.graph.refusals import Refusal, mutated_operand
from fusepass.graph.table import HALVES, Op, Slope
from fusepass.graph.values import Value

_OPERATORS = (Op.ADD, Op.SUB, Op.MUL, Op.NEG, *table.COMPARISONS)
# Whatever is not listed here is emitted as a tensor method, if it is one.
_FUNCTIONS: dict[Op | str, Callable[..., Any]] = {
    **{op: getattr(operator, str(op)) for op in _OPERATORS},
    **{op: getattr(torch, str(op)) for op in (Op.WHERE, Op.LOG, Op.EXP, Op.XLOGY, Op.MAXIMUM)},
    **{Op.AND: operator.and_, Op.OR: operator.or_, Op.NOT: operator.invert},
    **{Op.DIV: operator.truediv, Op.GATE: composites.gate},
}
_ROUNDS = {op for op in table.POINTWISE - table.PREDICATES if op.traits.slope is not Slope.CONSTANT}
_ROUNDS |= {*table.ROWWISE, *WRAPS_AROUND, Op.SUM, Op.MEAN}


class View(Reader):
    # What emitted arithmetic computes in. Halves and integers are widened to it.
    precision: torch.dtype | None = None
    any_order = False  # whether a gradient through what is emitted may be differentiated
    is_a_body = False  # of a call in another graph

    @cached_property
    def memos(self) -> defaultdict[Hashable, dict[Any, Any]]:
        """For what rules work out about values, which must not outlive the view."""
        return defaultdict(dict)

    def move_to(self, node: Node) -> None:
        """Emits before this node from now on, in float32 or the node's dtype if that is wider."""
        dtype = self[node].dtype
        self.cursor, self.precision = node, dtype and torch.promote_types(dtype, torch.float32)

    def holder(self, value: Value) -> Any:
        """A node or a number that has this value at the cursor."""
        cursor, is_computed = self.cursor, False
        observed = self.effects.watched, self.effects.exposed
        for node, version in reversed(value.holders.items()):
            # A replacement inherits its observers, who must not see a gradient from elsewhere.
            if value.op is not Op.OPAQUE and any(node in nodes for nodes in observed):
                continue
            if node < cursor and self.effects.version_before(node, cursor) is version:
                return node
            is_computed |= node <= cursor
        if value.op is Op.CONST and (not is_computed or is_exact(value.number)):
            return value.number
        if not is_computed:  # the view reads a != b as the negation of an a == b that no node holds
            grad_enabled = self.effects.mode[cursor].grad_enabled
            complement = self._intern(Op.NOT, (value,), {}, value.example, grad_enabled)
            if complement.holders:
                return self.insert(operator.invert, self.holder(complement))
        raise mutated_operand()

    def check_readable(self, value: Value) -> None:
        """Refuses now what a composite's body would be refused for when it reads this value."""
        node = self.holder(value)
        if isinstance(node, Node) and (obstacle := self.effects.obstacle(node)):
            raise Refusal(obstacle)

    def emit(
        self,
        op: Op | str | Composite[...],
        *args: Any,
        origin: Origin = Origin.RULE,
        line_of: Node | None = None,
        **kwargs: Any,
    ) -> Value:
        """Calls an operation of the table, a composite, or by name a method or one of our own."""
        rounds = op in _ROUNDS or op == "fusepass.logit" or isinstance(op, Composite)

        def parameter(item: Any) -> Any:
            is_value = isinstance(item, Value)
            return self.clone_if_overwritten_later(self.holder(item)) if is_value else item

        def operand(item: Any) -> Any:
            if not isinstance(item, Value):
                return item
            if op in (Op.LOGSIGMOID, Op.NEG, Op.SUB) and _may_be_an_integer(item):
                return self.insert(operator.mul, parameter(item), 1.0)
            return self._widened(parameter(item), item) if rounds else parameter(item)

        kwargs = {name: map_aggregate(item, parameter) for name, item in kwargs.items()}
        node = with_origin(origin, self.insert(_target(op), *map(operand, args), **kwargs))
        if line_of is not None and "stack_trace" in line_of.meta:
            node.meta["stack_trace"] = line_of.meta["stack_trace"]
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

    def expansion(self, node: Node) -> Value:
        """Emits the body of a composite just before its node."""
        assert isinstance(node.target, Composite)
        cursor, precision, value = self.cursor, self.precision, self[node]
        params: Any = value.params
        self.move_to(node)
        try:
            return node.target.body(*value.args, **{name: params[name] for name in node.kwargs})
        finally:
            self.cursor, self.precision = cursor, precision

    def substitute(self, old: Node, result: Value) -> Node:
        """Replaces a node by a value, in the node's own dtype and layout."""
        if self[old].differentiable and not result.differentiable:
            raise Refusal("the result would no longer require a gradient")
        node = self.holder(result)
        is_fresh = self._transaction.inserted[-1:] == [node]
        new = restoring = self.conform(node, old)
        while restoring is not node:
            restoring = with_origin(Origin.RESTORES_METADATA, restoring).all_input_nodes[0]
        if not is_fresh or self.effects.is_written_after(old, self.cursor):
            new = self.insert("clone", new)
        self.replace(old, new)
        return new


@cache
def _target(op: Op | str | Composite[...]) -> Target:
    if isinstance(op, Composite) or op in _FUNCTIONS:
        return op if isinstance(op, Composite) else _FUNCTIONS[op]
    name = str(op)
    if name.startswith("fusepass."):
        return getattr(torch.ops.fusepass, name.removeprefix("fusepass.")).default
    if hasattr(torch.Tensor, name):
        return name
    homes = (torch.nn.functional, torch.special, torch)
    return next(getattr(home, name) for home in homes if hasattr(home, name))


def _may_be_an_integer(value: Value) -> bool:
    """Where the dtype is unknown, as in TorchScript."""
    is_real = value.op in (*table.LOGS, Op.LOG1P, Op.EXP, Op.EXPM1, Op.DIV, Op.LOGSIGMOID, Op.CONST)
    return value.dtype is None and not is_real
