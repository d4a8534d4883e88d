"""Inserts nodes with their metadata, and makes a replacement look like what it replaces."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusepass._torch import fakes
from fusepass.graph.calls import parse
from fusepass.graph.effects import Effects
from fusepass.graph.names import example_of, name_of, op_of, tensor_of
from fusepass.graph.table import Op

_INHERITED_METADATA = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")
HALVES = (torch.float16, torch.bfloat16)
# node.meta[ORIGIN] tells our nodes from the user's. A SEALED select's first branch is gated. An
# ABSORBING select discards an infinity, and so must keep gradients from whatever made it.
# A DISCARDING gate stands for some other way of leaving elements out, such as a slice.
ABSORBING, DISCARDING = "absorbing", "discarding"
ORIGIN, INSERTED, SEALED = "fusepass.origin", "inserted", "sealed"
_SIZE_ARITHMETIC = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
}
# A key of node.meta["custom"], which survives autograd: a rule wrote the node.
REWRITTEN = "fusepass.rewritten"


def is_rewritten(node: Node) -> bool:
    return REWRITTEN in node.meta.get("custom", ())


class Refusal(Exception):
    """The code is left alone, for a reason that the report shows."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.reason, self.hint = reason, hint


class LimitReached(Refusal):
    """The code is larger than a rule will search. It is reported even by a precaution."""


def mutated_operand() -> Refusal:
    return Refusal(
        "an operand is overwritten in place before the idiom ends",
        "use the out-of-place form of that operation, or move it after this line",
    )


class Editor:
    """Edits happen just before the cursor, in its grad mode and at its source line."""

    def __init__(self, graph: Graph, grad_enabled: bool) -> None:
        self.graph = graph
        self.effects = Effects(graph, grad_enabled)
        self.cursor: Node = next(iter(graph.nodes))
        self.inserted: list[Node] = []
        self._twins: dict[Node, Node] = {}

    @property
    def position(self) -> int:
        return self.effects.position[self.cursor]

    def insert(self, target: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
        """Call a function, or a method if given its name."""
        mode = self.effects.mode[self.cursor]
        unknown: list[Node] = []

        def example(node: Node) -> Any:
            if obstacle := self.effects.obstacle(node):
                raise Refusal(obstacle)
            if example_of(node) is None:
                unknown.append(node)
            return example_of(node)

        examples = map_arg((args, kwargs), example)
        is_method = isinstance(target, str)
        function = _method(target) if isinstance(target, str) else target
        result = None if unknown else fakes.run(function, *examples, mode.grad_enabled)
        with self.graph.inserting_before(self.cursor):
            kind = "call_method" if is_method else "call_function"
            node = self.graph.create_node(kind, target, args, kwargs)
        node.meta = {k: v for k, v in self.cursor.meta.items() if k in _INHERITED_METADATA}
        if result is not None:
            node.meta["example_value"] = result
        self.effects.add(node, self.position, mode)
        self.inserted.append(node)
        return node

    def repeat(
        self, node: Node, substitutes: Mapping[Node, Any], crosses_autocast: bool = False
    ) -> Node:
        """Make an earlier call again at the cursor, with some of its inputs substituted."""
        effects = self.effects
        if (
            effects.mode[node].autocast != effects.mode[self.cursor].autocast
            and not crosses_autocast
        ):
            raise Refusal("the idiom crosses an autocast boundary")
        call = parse(node)

        def argument(source: Node) -> Any:
            if source in substitutes:
                return substitutes[source]
            if call and "item" in call.params and source is node.args[0]:
                return self.repeat(source, substitutes)
            return self.unchanged(source, node)

        args, kwargs = map_arg((node.args, node.kwargs), argument)
        # A substitute may have other strides, which view() would reject.
        target = {"view": "reshape", "_unsafe_view": "reshape", "view_as": "reshape_as"}.get(
            name_of(node) or "", node.target
        )
        if target == "reshape" and "size" in kwargs:
            args, kwargs = (*args, kwargs["size"]), {}
        copy = self.insert(target, *args, **kwargs)
        copy.meta |= {k: v for k, v in node.meta.items() if k in _INHERITED_METADATA}
        copy.meta[ORIGIN] = node.meta.get(ORIGIN)
        return copy

    def gate(self, live: Node, node: Node) -> Node:
        """The node's elements, with a gradient only where they are live. The forward's select is
        removed once autograd has run.
        """
        return self.insert(torch.where, live, node, self.insert("detach", node))

    def unchanged(self, source: Node, reader: Node) -> Node:
        """The source, provided that the cursor sees in it what the reader saw."""
        then = self.effects.version_before(source, self.effects.position[reader])
        if then != self.effects.version_before(source, self.position):
            raise mutated_operand()
        return source

    def cast_like(self, new: Node, old: Node) -> Node:
        have, want = tensor_of(new), tensor_of(old)
        if have is None or want is None:
            return self.insert("type_as", new, self._reference(old))
        # Autocast regions inside the graph are not in force while examples are computed.
        autocasts = bool(self.effects.mode[self.cursor].autocast)
        return self.insert("to", new, want.dtype) if have.dtype != want.dtype or autocasts else new

    def _reference(self, node: Node) -> Node:
        """With no metadata, only the original computation can tell the dtype and the shape."""
        if node is not self.cursor:
            return node
        if node not in self._twins:
            self._twins[node] = self.repeat(node, {})
            self.inserted.remove(self._twins[node])
        return self._twins[node]

    def conform(self, new: Node, old: Node) -> Node:
        """A node with the elements of `new`, and the dtype, shape and strides of `old`."""
        new = self.cast_like(new, old)
        have, want = tensor_of(new), tensor_of(old)
        if have is None or want is None:
            return self.insert("expand_as", new, self._reference(old))
        if have.device != want.device or not fakes.same_sizes(have.shape, want.shape):
            raise Refusal("a constant broadcasts the result or moves it to another device")
        if fakes.is_transformed(want) or _same_layout(have, want):
            return new
        order = sorted(range(want.ndim), key=lambda d: -fakes.size_hint(want.stride()[d]))
        if order == sorted(order):
            new = self.insert("contiguous", new)
        else:
            new = self.insert("contiguous", self.insert("permute", new, order))
            new = self.insert("permute", new, inverse(order))
        if not _same_layout(example_of(new), want):
            raise Refusal("the result has strides that a new tensor cannot have")
        return new

    def replace(self, old: Node, new: Node, is_moved: Callable[[Node], bool] = bool) -> None:
        """`new` must be a fresh tensor that conforms to `old`."""
        old.replace_all_uses_with(new, is_moved)
        self.effects.inherit(new, old)
        if "example_value" in old.meta:
            new.meta["example_value"] = old.meta["example_value"]

    def size(self, node: Node, dim: int) -> Node | int:
        tensor = tensor_of(node)
        if tensor is not None and isinstance(tensor.size(dim), int):
            return tensor.size(dim)
        return self.insert("size", node, dim)

    def size_from_inputs(self, size: fakes.Size) -> Node | int:
        """For the size of a tensor that does not exist yet."""

        def symbol(name: object) -> Node:
            for node in self.graph.find_nodes(op="placeholder"):
                if (
                    isinstance(example_of(node), torch.SymInt)
                    and fakes.formula(example_of(node)) == name
                ):
                    return node
                for dim, own in enumerate(getattr(tensor_of(node), "shape", ())):
                    if fakes.formula(own) == name and node < self.cursor:
                        return self.size(node, dim)  # type: ignore[return-value]
            raise Refusal("a size is not known in time")

        def emit(formula: Any) -> Any:
            if formula.is_Integer:
                return int(formula)
            combine = _SIZE_ARITHMETIC.get(type(formula).__name__)
            if combine is None:
                return symbol(formula)
            return reduce(lambda a, b: self.insert(combine, a, b), map(emit, formula.args))

        return emit(fakes.formula(size))

    def count(self, node: Node, dims: tuple[int, ...]) -> Any:
        """The product of the sizes along dims."""
        total: Any = 1
        for size in (self.size(node, dim) for dim in dims):
            is_static = isinstance(total, int) and isinstance(size, int)
            total = total * size if is_static else self.insert(operator.mul, total, size)
        return total


def inverse(order: list[int] | tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def remove_dead_arithmetic(graph: Graph) -> None:
    """Erase unused pure nodes. FX's own pass cannot see that a method mutates its tensor."""
    writers = Effects(graph).writers
    for node in reversed(graph.nodes):
        is_pure = parse(node) is not None or op_of(node) is Op.QUERY
        binds_size = fakes.data_dependent_symbols(example_of(node)) if not node.users else None
        if not node.users and is_pure and node not in writers and not binds_size:
            graph.erase_node(node)


def _method(name: str) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)


def _same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    if any(fakes.known(size == 0) for size in a.shape):
        return True
    return all(
        fakes.known(size == 1) or fakes.known(x == y)
        for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True)
    )
