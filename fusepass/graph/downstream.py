"""Which nodes flow into operations that would notice a changed value."""

import math
from collections.abc import Callable, Hashable, Iterable

from torch.fx import Graph, Node

from fusepass.graph import kinds
from fusepass.graph.calls import parse
from fusepass.graph.effects import TESTS_NAN, Effects, subgraphs
from fusepass.graph.names import name_of, tensor_of

Test = Callable[[Node], Iterable[object]]


def tested_for_nan(node: Node) -> Iterable[object]:
    """The arguments whose NaN or inf this node looks for."""
    name = (name_of(node) or "").rstrip("_")
    if name in kinds.NAN_TESTS or "non_finite" in name or node.meta.get(TESTS_NAN):
        return node.all_input_nodes
    call = parse(node) if name in ("eq", "ne") else None
    if call:
        a, b = call.operands
        is_infinite = isinstance(b, float) and math.isinf(b)
        return call.operands if a is b or is_infinite else ()
    return ()


def near_a_pole(node: Node) -> Iterable[object]:
    """The arguments in which a change of one rounding error could make or remove a NaN or inf."""
    name = (name_of(node) or "").rstrip("_")
    call = parse(node) if name == "div" else None
    if call:
        return call.operands[1:]
    is_square = name == "pow" and node.args[1:] == (2,)
    is_singular = name in kinds.SINGULAR or name in ("reciprocal", "itruediv")
    return node.all_input_nodes if is_singular and not is_square else ()


def feeding(graph: Graph, effects: Effects, test: Test, outputs_too: bool) -> set[Node]:
    """The nodes whose elements can reach an argument that `test` picks."""
    found: set[Node] = set()
    storages: set[Hashable] = set()
    for node in reversed(graph.nodes):
        if any(effects.storage(target) in storages for target in effects.writers.get(node, ())):
            found.add(node)
        tensor = tensor_of(node)
        carries = tensor is None or tensor.is_floating_point() or tensor.is_complex()
        carries = carries and name_of(node) not in kinds.QUERIES and not _is_constant(node)
        in_body = any(_contains(body.graph, test) for body in subgraphs(node))
        if (node in found and carries) or in_body or (outputs_too and node.op == "output"):
            sources: Iterable[object] = node.all_input_nodes
        else:
            sources = test(node)
        for source in sources:
            if isinstance(source, Node):
                found.add(source)
                storages.add(effects.storage(source))
    return found


def _is_constant(node: Node) -> bool:
    return name_of(node) in ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones")


def _contains(graph: Graph, test: Test) -> bool:
    return any(
        any(True for _ in test(node)) or any(_contains(b.graph, test) for b in subgraphs(node))
        for node in graph.nodes
    )
