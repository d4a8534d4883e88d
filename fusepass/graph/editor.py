"""Every change to a graph goes through an Editor, which keeps what is known about it current."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusepass._torch import fakes
from fusepass._torch.inference import MetadataInference
from fusepass.graph import composites
from fusepass.graph.calls import parse
from fusepass.graph.composites import Composite
from fusepass.graph.effects import Effects, nodes_in
from fusepass.graph.names import example_of, name_of, tensor_of
from fusepass.graph.origins import RULE, Origin, origin_of, with_origin
from fusepass.graph.refusals import Refusal, mutated_operand

Target = str | Callable[..., Any]  # a function, or the name of a method
_INHERITED_METADATA = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom", RULE)
_SIZE_ARITHMETIC = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
}
# A substitute may have other strides than the original, which view() would reject.
_WITHOUT_VIEW = {"view": "reshape", "_unsafe_view": "reshape", "view_as": "reshape_as"}


@dataclass
class Transaction:
    inserted: list[Node] = field(default_factory=list)
    earlier_arguments: list[tuple[Node, Any, Any]] = field(default_factory=list)
    is_committed: bool = False


class Editor:
    """Nodes are inserted just before the cursor, in its grad mode and at its source line."""

    def __init__(self, graph: Graph, grad_enabled: bool, origin: Origin = Origin.RULE) -> None:
        self.graph, self.effects = graph, Effects(graph, grad_enabled)
        self.cursor: Node = next(iter(graph.nodes))
        self._origin, self._transaction = origin, Transaction()
        self._inference = MetadataInference(map(example_of, graph.nodes))

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Undoes its insertions and redirections unless it is committed. Transactions may nest,
        and what an inner one has committed stays.
        """
        outer, changes = self._transaction, Transaction()
        self._transaction = changes
        try:
            yield changes
        finally:
            self._transaction = outer
            if not changes.is_committed:
                for user, args, kwargs in reversed(changes.earlier_arguments):
                    user.args, user.kwargs = args, kwargs
                    self._invalidate(user)
                for node in reversed(changes.inserted):
                    self.erase(node)

    def _invalidate(self, node: Node) -> None:
        """Called when a node has been given other inputs."""

    def insert(self, target: Target, /, *args: Any, **kwargs: Any) -> Node:
        sources = nodes_in((args, kwargs))
        for source in sources:
            if obstacle := self.effects.obstacle(source):
                raise Refusal(obstacle)
        example = None
        if all(example_of(source) is not None for source in sources):
            grad_enabled = self.effects.mode[self.cursor].grad_enabled
            examples = map_arg((args, kwargs), example_of)
            example = self._inference.run(function_of(target), *examples, grad_enabled)
        return self.insert_with_example(example, target, args, kwargs)

    def insert_with_example(self, example: Any, target: Target, args: Any, kwargs: Any) -> Node:
        with self.graph.inserting_before(self.cursor):
            kind = "call_method" if isinstance(target, str) else "call_function"
            node = self.graph.create_node(kind, target, args, kwargs)
        _inherit_metadata(node, self.cursor)
        if example is not None:
            node.meta["example_value"] = example
        self.effects.add(node, self.effects.mode[self.cursor])
        self.effects.add_writes(node)
        self._transaction.inserted.append(node)
        return with_origin(self._origin, node)

    def gate(self, live: Node, node: Node, origin: Origin = Origin.RULE) -> Node:
        return with_origin(origin, self.insert(composites.gate, live, node))

    def repeat(
        self, node: Node, substitutes: Mapping[Node, Any], crosses_autocast: bool = False
    ) -> Node:
        """Makes an earlier call again at the cursor, with some of its inputs substituted."""
        modes, call = self.effects.mode, parse(node)
        if modes[node].autocast != modes[self.cursor].autocast and not crosses_autocast:
            raise Refusal("the idiom crosses an autocast boundary")

        def argument(source: Node) -> Any:
            if source in substitutes:
                return substitutes[source]
            if call and "item" in call.params and source is node.args[0]:
                return self.repeat(source, substitutes, crosses_autocast)
            return self.unchanged(source, node)

        args, kwargs = map_arg((node.args, node.kwargs), argument)
        target = _WITHOUT_VIEW.get(name_of(node) or "", node.target)
        if target == "reshape" and "size" in kwargs:
            args, kwargs = (*args, kwargs["size"]), {}
        copy = self.insert(target, *args, **kwargs)
        _inherit_metadata(copy, node)
        return with_origin(origin_of(node), copy)

    def is_available(self, node: Node | None) -> bool:
        """Whether a node that another edit emitted is still there, and precedes the cursor."""
        return node is not None and node in self.effects.mode and node < self.cursor

    def unchanged(self, source: Node, reader: Node) -> Node:
        """The source, provided that the cursor sees in it what the reader saw."""
        if self.effects.is_written_between(source, reader, self.cursor):
            raise mutated_operand()
        return source

    def clone_if_overwritten_later(self, node: Any) -> Any:
        """Autograd may save what we read, and would then object to the write."""
        if isinstance(node, Node) and self.effects.is_written_after(node, self.cursor):
            return self.insert("clone", node)
        return node

    def cast_like(self, new: Node, old: Node) -> Node:
        have, want = tensor_of(new), tensor_of(old)
        if have is None or want is None:
            return self.insert("type_as", new, self._computed(old))
        # Autocast regions inside the graph are not in force while examples are computed.
        autocasts = bool(self.effects.mode[self.cursor].autocast)
        return self.insert("to", new, want.dtype) if have.dtype != want.dtype or autocasts else new

    def _computed(self, node: Node) -> Node:
        """With no metadata, only the original computation can tell the dtype and the shape."""
        return self.repeat(node, {}) if node is self.cursor else node

    def conform(self, new: Node, old: Node) -> Node:
        """A node with the elements of `new`, and the dtype, shape and strides of `old`."""
        if tensor_of(new) is None or tensor_of(old) is None:
            old = self._computed(old)
            return self.insert("expand_as", self.insert("type_as", new, old), old)
        new = self.cast_like(new, old)
        have, want = example_of(new), example_of(old)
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
        # Two formulas for the strides of one dense layout need not be provably equal.
        sizes = zip(example_of(new).stride(), want.stride(), want.shape, strict=True)
        hints = [tuple(map(fakes.size_hint, each)) for each in sizes]
        if all(size for *_, size in hints) and any(
            ours != theirs and size > 1 for ours, theirs, size in hints
        ):
            raise Refusal("the result has strides that a new tensor cannot have")
        return new

    def redirect(self, old: Node, new: Node, users: Iterable[Node]) -> None:
        """Has these users read `new` in place of `old`."""
        for user in list(users):
            self._transaction.earlier_arguments.append((user, user.args, user.kwargs))
            user.replace_input_with(old, new)
            self._invalidate(user)

    def replace(self, old: Node, new: Node, users: Iterable[Node] | None = None) -> None:
        """`new` must be a fresh tensor that conforms to `old`, whose writes and hooks it gets."""
        self.redirect(old, new, old.users if users is None else users)
        self.effects.inherit(new, old)
        if "example_value" in old.meta:
            new.meta["example_value"] = old.meta["example_value"]

    def erase(self, node: Node) -> None:
        self.effects.remove(node)
        self.graph.erase_node(node)

    def erase_unused(self, nodes: Iterable[Node]) -> None:
        """Erases those that are pure and unused, and then what only they needed. FX's own pass
        cannot see that a method writes to its tensor.
        """
        pending = list(nodes)
        while pending:
            node = pending.pop()
            is_unused = node in self.effects.mode and not node.users
            is_unused = is_unused and self.effects.may_be_erased(node)
            if is_unused and not fakes.data_dependent_symbols(example_of(node)):
                pending += node.all_input_nodes
                self.erase(node)

    def size(self, node: Node, dim: int) -> Node | int:
        """It may be that of a node which comes after the cursor."""
        tensor = tensor_of(node)
        if tensor is not None and (isinstance(tensor.size(dim), int) or node >= self.cursor):
            return self.size_from_inputs(tensor.size(dim))
        return self.insert("size", node, dim)

    def sizes(self, node: Node) -> list[Node | int]:
        return [self.size(node, dim) for dim in range(example_of(node).ndim)]

    def size_from_inputs(self, size: fakes.Size) -> Node | int:
        def symbol(name: object) -> Node | int:
            for node in self.graph.find_nodes(op="placeholder"):
                example = example_of(node)
                if isinstance(example, torch.SymInt) and fakes.formula(example) == name:
                    return node
                for dim, own in enumerate(getattr(tensor_of(node), "shape", ())):
                    if fakes.formula(own) == name and node < self.cursor:
                        return self.size(node, dim)
            raise Refusal("a size is not known in time")

        def emit(formula: Any) -> Any:
            if formula.is_Integer:
                return int(formula)
            combine = _SIZE_ARITHMETIC.get(type(formula).__name__)
            if combine is None:
                return symbol(formula)
            return reduce(lambda a, b: self.insert(combine, a, b), map(emit, formula.args))

        return size if isinstance(size, int) else emit(fakes.formula(size))

    def count(self, node: Node, dims: tuple[int, ...]) -> Any:
        """The product of the sizes along dims."""
        total: Any = 1
        for size in (self.size(node, dim) for dim in dims):
            is_static = isinstance(total, int) and isinstance(size, int)
            total = total * size if is_static else self.insert(operator.mul, total, size)
        return total

    def filled(self, like: Node, sizes: list[Node | int], number: float, dtype: Any) -> Node:
        """A new tensor on the device of `like`, which may come after the cursor."""
        if like < self.cursor:  # under vmap, only this form is batched
            return self.insert("new_full", like, sizes, number, dtype=dtype)
        return self.insert(torch.full, sizes, number, dtype=dtype, device=example_of(like).device)


def inverse(order: list[int] | tuple[int, ...]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def function_of(target: Target) -> Callable[..., Any]:
    """What a node with this target does to tensors."""
    if isinstance(target, str):
        return _method(target)
    return target.example if isinstance(target, Composite) else target


@cache
def _method(name: str) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)


def _inherit_metadata(node: Node, source: Node) -> None:
    node.meta.update({key: source.meta[key] for key in _INHERITED_METADATA if key in source.meta})


def _same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    if any(fakes.known(size == 0) for size in a.shape):
        return True
    return all(
        fakes.known(size == 1) or fakes.known(x == y)
        for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True)
    )
