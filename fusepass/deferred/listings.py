"""A recipe as a flat list of calls on matrices, with every choice of rows moved to its inputs.

So slices, masks and reshapes leave no trace in it, and a new number of rows gives the same listing.
"""

import copy
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._pytree import tree_leaves

from fusepass._torch import fakes, schemas
from fusepass.deferred.layers import Layer
from fusepass.deferred.recipes import Expr, Operand, Selection
from fusepass.graph.editor import function_of
from fusepass.graph.names import example_of
from fusepass.graph.source import Place
from fusepass.graph.walking import walk

_ARITHMETIC = ("add", "sub", "mul", "div")  # a tensor with no dims can stand for their number


@dataclass(frozen=True)
class Input:
    name: str
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]  # without the rows
    by_row: bool
    requires_grad: bool


@dataclass(frozen=True)
class Ref:
    """The input or the call at this position."""

    is_input: bool
    position: int


@dataclass(frozen=True)
class Call:
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: Place
    dtype: torch.dtype | None = None

    @property
    def has_a_number(self) -> bool:
        """Whether it is arithmetic on a matrix and a Python number."""
        is_aten = isinstance(self.target, schemas.OPERATORS)
        is_arithmetic = is_aten and schemas.qualified_name(self.target)[1] in _ARITHMETIC
        is_binary = len(self.args) == 2 and not self.kwargs
        return is_arithmetic and is_binary and type(self.args[1]) in (int, float)


class Listing:
    def __init__(self, expr: Expr, items: list[int | None], is_a_total: bool) -> None:
        self.inputs: list[Input] = []
        self.tensors: list[Tensor] = []
        self.calls: list[Call] = []
        self.layer_inputs: list[list[int]] = []  # hidden states, weight and any bias
        self.block_rows: list[int] = []
        self.is_a_total, self.rows = is_a_total, expr.rows
        self._known: dict[object, Ref] = {}
        # Autograd must not be led to a tensor that is only used detached.
        roots: list[Expr | Operand] = [expr] if torch.is_grad_enabled() else []
        self._trained = set(walk(roots, _passes_gradient_to, None))
        result = self._listed(expr, None)
        if is_a_total:
            result = self._call("sum", (result, 0), {"keepdim": True}, expr.place)
        self.results = [
            result if i is None else self._call(operator.getitem, (result, i), {}, expr.place)
            for i in items
        ]

    def _call(
        self, target: Any, args: Any, kwargs: Any, place: Place, dtype: torch.dtype | None = None
    ) -> Ref:
        """Equal calls are one, so that a softmax which was written twice is computed once."""
        if target == "detach" and not self._trained:
            return args[0]
        key = repr((target, args, kwargs))
        if key not in self._known:
            self._known[key] = Ref(False, len(self.calls))
            self.calls.append(Call(target, args, kwargs, place, dtype))
        return self._known[key]

    def _input(self, name: str, x: Tensor, by_row: bool) -> Ref:
        shape = tuple(x.shape[1:] if by_row else x.shape)
        self.inputs.append(Input(name, x.dtype, x.device, shape, by_row, x.requires_grad))
        self.tensors.append(x)
        return Ref(True, len(self.inputs) - 1)

    def _listed(self, x: Any, index: Tensor | None) -> Any:
        """`index` has the rows of x that are wanted."""
        if not isinstance(x, (Expr, Operand)):
            return x
        key = (x, None if index is None else tuple(index.tolist()))
        if key not in self._known:
            found = self._expr(x, index) if isinstance(x, Expr) else self._operand(x, index)
            self._known[key] = found
        return self._known[key]

    def _operand(self, x: Operand, index: Tensor | None) -> Ref:
        x = x if x in self._trained else replace(x, tensor=x.tensor.detach())
        by_row = x.rows is not None
        return self._input("operand", _at_rows(x.by_row(), index if by_row else None), by_row)

    def _expr(self, x: Expr, index: Tensor | None) -> Ref:
        if isinstance(x.target, Selection):
            inner = x.target.index if index is None else x.target.index[index]
            return self._listed(x.sources[0], inner)
        if isinstance(x.target, Layer):
            return self._layer(x.target, index, x in self._trained)
        args, kwargs = map_aggregate((x.args, x.kwargs), lambda each: self._listed(each, index))
        return self._call(x.target, tuple(args), dict(kwargs), x.place, x.dtype)

    def _layer(self, layer: Layer, index: Tensor | None, is_trained: bool) -> Ref:
        hidden, *others = (x if is_trained else x.detach() for x in layer.operands)
        operands = [self._input("hidden", _at_rows(hidden, index), by_row=True)]
        for name, x in zip(("weight", "bias"), others, strict=False):
            operands.append(self._input(name, x, by_row=False))
        self.layer_inputs.append([each.position for each in operands])
        self.block_rows.append(layer.block_rows)
        layer.computed_rows += max(self.rows, layer.block_rows)
        return self._call(F.linear, tuple(operands), {}, layer.place)

    @property
    def places(self) -> tuple[Place, ...]:
        return tuple(call.place for call in self.calls)

    @property
    def numbers(self) -> dict[int, str]:
        return {i: repr(call.args[-1]) for i, call in enumerate(self.calls) if call.has_a_number}

    @property
    def outline(self) -> str:
        """All that its graph depends on, but for the `numbers`."""
        calls = [replace(c, args=c.args[:-1]) if c.has_a_number else c for c in self.calls]
        return repr((self.inputs, calls, self.results))

    def with_inputs_for(self, positions: list[int]) -> "Listing":
        """With the numbers of these calls as inputs."""
        new = copy.copy(self)
        new.inputs, new.tensors, new.calls = list(self.inputs), list(self.tensors), list(self.calls)
        for i in positions:
            call = new.calls[i]
            dtype = torch.promote_types(call.dtype or torch.float32, torch.float32)
            number = torch.full(
                (), call.args[-1], dtype=dtype, device=self.tensors[self.layer_inputs[0][0]].device
            )
            target = schemas.aten_operator(schemas.qualified_name(call.target)[1]).Tensor
            args = (call.args[0], new._input("number", number, False))
            new.calls[i] = replace(call, target=target, args=args)
        return new

    def graph(self, from_logits: bool = False) -> GraphModule:
        """As Dynamo would give it, with any number of rows. With `from_logits`, each layer's
        result takes the place of its hidden states, and its other operands are unused.
        """
        graph, inputs = Graph(), list(self.inputs)
        for hidden, *others in self.layer_inputs if from_logits else ():
            is_trained = any(inputs[i].requires_grad for i in (hidden, *others))
            words = inputs[others[0]].shape[:1]
            inputs[hidden] = replace(
                inputs[hidden], name="logits", shape=words, requires_grad=is_trained
            )
        nodes: dict[Ref, Node] = {}
        with fakes.with_any_size(max(self.rows, 2)) as rows, torch.enable_grad():
            for i, each in enumerate(inputs):
                node = nodes[Ref(True, i)] = graph.placeholder(f"{each.name}{i}")
                shape = (rows, *each.shape) if each.by_row else each.shape
                example = torch.empty(shape, dtype=each.dtype, device=each.device)
                node.meta["example_value"] = example.requires_grad_(each.requires_grad)
            for i, call in enumerate(self.calls):
                args, kwargs = map_aggregate(
                    (call.args, call.kwargs), lambda x: nodes[x] if isinstance(x, Ref) else x
                )
                is_given = from_logits and call.target is F.linear
                nodes[Ref(False, i)] = args[0] if is_given else _node(graph, call, args, kwargs)
        graph.output(tuple(nodes[each] for each in self.results))
        return GraphModule({}, graph)


def _passes_gradient_to(x: Any) -> list[Expr | Operand]:
    if not isinstance(x, Expr) or x.target == "detach":
        return []
    return [each for each in tree_leaves((x.args, x.kwargs)) if isinstance(each, (Expr, Operand))]


def _node(graph: Graph, call: Call, args: Any, kwargs: Any) -> Node:
    kind = "call_method" if isinstance(call.target, str) else "call_function"
    node = graph.create_node(kind, call.target, tuple(args), dict(kwargs))
    args, kwargs = map_arg((args, kwargs), example_of)
    node.meta["example_value"] = function_of(call.target)(*args, **kwargs)
    node.meta["stack_trace"] = '  File "{}", line {}, in deferred\n'.format(*call.place)
    return node


def _at_rows(matrix: Tensor, index: Tensor | None) -> Tensor:
    if index is None:
        return matrix
    first = int(index[0]) if len(index) else 0
    if index.equal(torch.arange(first, first + len(index), device="cpu")):
        return matrix[first : first + len(index)]
    return matrix.index_select(0, index.to(matrix.device))
