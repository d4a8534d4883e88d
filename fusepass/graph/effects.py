"""What an FX graph's edges do not show: aliases, mutation, hooks, grad mode and autocast."""

import inspect
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fusepass._torch import fakes, schemas
from fusepass.graph import table
from fusepass.graph.calls import is_symbolic_number, parse
from fusepass.graph.names import example_of, first_argument, name_of, op_of, spelled_name, tensor_of
from fusepass.graph.table import Op

# Keys of node.meta, for front ends that know what an opaque call does.
PURE, TESTS_NAN = "fusepass.pure", "fusepass.tests_nan"
AUGMENTED = {
    f"i{name}": name
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()
}
# After these, a tensor's recorded metadata no longer describes its earlier uses.
_CHANGES_METADATA = {
    *"unsqueeze_ squeeze_ t_ transpose_ swapaxes_ swapdims_ as_strided_ set_".split(),
    *"resize_ resize_as_ detach_ setattr".split(),
}
_WATCHES_GRADIENT = {"register_hook", "retain_grad", "requires_grad_", "grad", "backward"}
# Dynamo's own helpers, none of which writes to a tensor.
_HARMLESS_MODULES = (*fakes.TRANSFORM_MODULES, "torch.amp", "math")
_ONLY_GIVE_A_RESULT = {
    *table.SUMS_OF_PRODUCTS,
    *"diag diag_embed cdist cosine_similarity eye tril triu scatter topk searchsorted".split(),
    *("arange", "one_hot"),
}
_MAY_ALIAS = table.REARRANGEMENTS | {Op.CAST, Op.DETACH, Op.TUPLE}


Version = Node | None  # of a storage's contents: the last node that has written to it


@dataclass(frozen=True)
class Mode:
    grad_enabled: bool
    autocast: tuple[Node, ...] = ()
    is_inference: bool = False


def nodes_in(argument: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(argument, lambda node: found.append(node))
    return found


def subgraphs(node: Node) -> Iterator[GraphModule]:
    """The bodies that a higher-order operator such as checkpoint or cond calls."""
    for argument in node.all_input_nodes:
        if argument.op == "get_attr":
            body = getattr(node.graph.owning_module, str(argument.target), None)
            if isinstance(body, GraphModule):
                yield body


def _argument(node: Node, name: str) -> Any:
    """What a function written in Python gets for one of its parameters."""
    names = _parameters(node.target) if inspect.isfunction(node.target) else ()
    return dict(zip(names, node.args, strict=False)).get(name, node.kwargs.get(name))


@lru_cache(maxsize=1024)
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def inplace_flag(node: Node) -> bool:
    return bool(_argument(node, "inplace"))


def written_by(node: Node) -> list[Node]:
    """The tensors that a node may overwrite: all it is given, unless its schema or our own list of
    operations says otherwise.
    """
    if node.op in ("placeholder", "get_attr", "output") or node.meta.get(PURE):
        return []
    name = spelled_name(node)
    if name is None:
        return [] if _is_harmless(node) else [*node.all_input_nodes, *_attributes_of(node)]
    return [n for n in _written_arguments(node, name) if not is_symbolic_number(n)]


def _written_arguments(node: Node, name: str) -> list[Node]:
    if node.kwargs.get("out") is not None:
        return nodes_in(node.kwargs["out"])
    op = op_of(node)
    if op in table.MODELLED:
        return [first_argument(node)] if inplace_flag(node) else []
    if op is not Op.OPAQUE and not op.traits.is_pure:
        state = nodes_in((node.args[1:], node.kwargs))
        return [n for n in state if not getattr(tensor_of(n), "requires_grad", False)]
    if _argument(node, "max_norm") is not None:
        return node.all_input_nodes
    bare = name.strip("_")
    is_underscored = name.endswith("_") and not name.endswith("__")
    is_underscored = is_underscored and name not in ("not_", "is_")
    written = []
    if is_underscored or bare in AUGMENTED or bare in ("setitem", "setattr") or inplace_flag(node):
        written = nodes_in(node.args[:1] or node.kwargs.get("input"))
    if operator := schemas.operator_for(node.target, name):
        for i, key in schemas.written_arguments(operator):
            written += nodes_in(node.args[i] if i < len(node.args) else node.kwargs.get(key))
    elif not written and op is Op.OPAQUE:
        return node.all_input_nodes
    return list(dict.fromkeys(written))


def _attributes_of(node: Node) -> list[Node]:
    """A module that is called may write to its own buffers, which the graph may also read."""
    if node.op != "call_module":
        return []
    attributes = node.graph.find_nodes(op="get_attr")
    return [a for a in attributes if str(a.target).startswith(f"{node.target}.")]


def _is_harmless(node: Node) -> bool:
    if PURE in node.meta:
        return bool(node.meta[PURE])
    if node.op == "call_module":
        module = node.graph.owning_module.get_submodule(str(node.target))  # type: ignore[union-attr]
        is_builtin = type(module).__module__.startswith("torch.nn.modules")
        flags = (getattr(module, flag, None) for flag in ("inplace", "max_norm"))
        return is_builtin and not any(flags) and not (module.training and list(module.buffers()))
    if isinstance(node.target, schemas.HigherOrderOperator):
        bodies = list(subgraphs(node))
        return bool(bodies) and not any(Effects(body.graph).writes_inputs for body in bodies)
    return str(getattr(node.target, "__module__", "")).startswith(_HARMLESS_MODULES)


class Effects:
    def __init__(self, graph: Graph, grad_enabled: bool = True) -> None:
        self.mode: dict[Node, Mode] = {}
        self.watched: set[Node] = set()  # by a gradient hook, or the like
        self.exposed: set[Node] = set()  # results in which the caller may differentiate others
        self.writers: dict[Node, list[Node]] = {}  # with the tensors that each may overwrite
        self._storage: dict[Node, Hashable] = {}
        self._merged: dict[Hashable, Hashable] = {}
        self._writes: dict[Hashable, list[Node]] = {}  # in graph order
        self._reshaped: set[Hashable] = set()
        mode = Mode(grad_enabled)
        for node in graph.nodes:
            self.add(node, mode)
            mode = _mode_after(node, self.mode)
        for node in graph.nodes:
            self.add_writes(node)
        inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
        self.external = set(map(self.storage, inputs))
        self.writes_inputs = any(map(self.is_ever_written, inputs))

    def add(self, node: Node, mode: Mode) -> None:
        self.mode[node] = mode
        if getattr(node.target, "__name__", node.target) in _WATCHES_GRADIENT:
            self.watched.update(node.all_input_nodes)
        if (tensor := tensor_of(node)) is not None:
            self._storage[node] = fakes.storage(tensor)
        else:
            # With no metadata, any two inputs may be the same tensor.
            is_input = node.op in ("placeholder", "get_attr") and example_of(node) is None
            self._storage[node] = "inputs" if is_input and node.type is not int else node
            if example_of(node) is None and op_of(node) not in {Op.QUERY, *table.LAYERS}:
                self._assume_aliases(node)

    def add_writes(self, node: Node) -> None:
        if written := written_by(node):
            self.writers[node] = written
        for storage in set(map(self.storage, written)):
            insort(self._writes.setdefault(storage, []), node)
            if spelled_name(node) in _CHANGES_METADATA:
                self._reshaped.add(storage)

    def remove(self, node: Node) -> None:
        if self.writers.pop(node, None):
            for writes in self._writes.values():
                writes[:] = [write for write in writes if write is not node]
        del self.mode[node]

    def _assume_aliases(self, node: Node) -> None:
        """With no metadata, anything but arithmetic may return a view of its arguments."""
        call = parse(node)
        if call is None and written_by(node):
            aliases = written_by(node)
        elif call is None:
            aliases = [] if node.op == "output" else node.all_input_nodes
        else:
            is_view = call.op in _MAY_ALIAS and name_of(node) != "clone"
            aliases = nodes_in(call.operands) if is_view else []
        for alias in aliases:
            is_query = op_of(alias) is Op.QUERY and name_of(alias) != "empty_like"
            if is_query or alias.type in (int, float, bool):
                continue
            if (ours := self.storage(node)) != (theirs := self.storage(alias)):
                self._merged[ours] = theirs
                self._writes[theirs] = sorted([*self._writes.pop(ours, ()), *self.writes_to(alias)])

    def storage(self, node: Node) -> Hashable:
        storage = self._storage[node]
        while storage in self._merged:
            storage = self._merged[storage]
        return storage

    def base_of(self, node: Node) -> Node:
        """The earliest input, however indirect, of which the node is an alias."""
        while aliases := [n for n in node.all_input_nodes if self.storage(n) == self.storage(node)]:
            node = min(aliases)
        return node

    def inherit(self, new: Node, old: Node) -> None:
        """Later writes and hooks on the old node now reach the new one."""
        self._storage[new] = self._storage[old]
        for observed in (self.watched, self.exposed):
            if old in observed:
                observed.add(new)

    def writes_to(self, node: Node) -> Sequence[Node]:
        """The nodes that write to this one or to an alias of it, in graph order."""
        return self._writes.get(self.storage(node), ()) if self._writes else ()

    def version_before(self, node: Node, reader: Node) -> Version:
        writes = self.writes_to(node)
        return writes[count - 1] if (count := bisect_left(writes, reader)) else None

    def version_created(self, node: Node) -> Version:
        writes = self.writes_to(node)
        return writes[count - 1] if (count := bisect_right(writes, node)) else None

    def is_intact(self, node: Node, reader: Node) -> bool:
        """Whether the reader sees what the node computed."""
        return self.version_before(node, reader) is self.version_created(node)

    def is_written_between(self, node: Node, one_reader: Node, another: Node) -> bool:
        return self.version_before(node, one_reader) is not self.version_before(node, another)

    def is_written_after(self, node: Node, reader: Node) -> bool:
        """The reader itself may be the one that writes."""
        return any(write >= reader for write in self.writes_to(node)[-1:])

    def is_an_alias(self, node: Node) -> bool:
        """Whether it may share memory with an operand, as a view or `detach` does."""
        return self.storage(node) in map(self.storage, node.all_input_nodes)

    def is_ever_written(self, node: Node) -> bool:
        return bool(self.writes_to(node))

    def is_pure(self, node: Node) -> bool:
        """Whether it only gives a result, so that it may be moved, or erased if that is unused."""
        return (parse(node) is not None or op_of(node) is Op.QUERY) and node not in self.writers

    def may_be_erased(self, node: Node) -> bool:
        """If it is unused. This adds the opaque calls that rules read through and replace."""
        is_known = op_of(node) is Op.SCATTER_ADD or name_of(node) in _ONLY_GIVE_A_RESULT
        if name_of(node) in ("getitem", "getattr") and isinstance(node.args[0], Node):
            is_known = name_of(node.args[0]) == "topk"
        return self.is_pure(node) or (is_known and node not in self.writers)

    def obstacle(self, node: Node) -> str | None:
        """Why no rewrite may read or replace this node, if none may."""
        if self._storage[node] is fakes.UNKNOWN_STORAGE:
            kind = type(example_of(node)).__name__.replace("FakeTensor", "sparse or nested tensor")
            return f"an operand is a {kind}, whose operations may follow other rules"
        if self.storage(node) in self._reshaped:
            return "an operand's shape or autograd state is changed in place"
        return None


def _mode_after(node: Node, modes: dict[Node, Mode]) -> Mode:
    mode = modes[node]
    name = getattr(node.target, "__name__", None)
    if name == "_set_grad_enabled":
        return replace(mode, grad_enabled=bool(node.args[0]) and not mode.is_inference)
    if name == "_enter_inference_mode":
        return Mode(not node.args[0], mode.autocast, bool(node.args[0]))
    if name == "_exit_inference_mode":
        return modes[node.all_input_nodes[0]]
    if name == "_enter_autocast":
        return replace(mode, autocast=(*mode.autocast, node))
    if name == "_exit_autocast":
        return replace(mode, autocast=mode.autocast[:-1])
    return mode
