"""What lies downstream of a node: a test for NaN, a singular operation, or a gradient."""

import math
from collections.abc import Callable, Hashable, Iterable

from torch.fx import Graph, Node

from fusepass.graph import table
from fusepass.graph.calls import parse
from fusepass.graph.effects import TESTS_NAN, Effects, nodes_in, subgraphs
from fusepass.graph.names import by_position, name_of, op_of, tensor_of
from fusepass.graph.table import Op, op_named
from fusepass.graph.view import View

_NO_ELEMENTS = (Op.QUERY, Op.CONST)
Test = Callable[[Node], Iterable[object]]


def tested_for_nan(node: Node) -> Iterable[object]:
    """The arguments whose NaN or inf this node looks for."""
    name = (name_of(node) or "").rstrip("_")
    op = op_named(name)
    if op.traits.tests_nan or "non_finite" in name or node.meta.get(TESTS_NAN):
        return node.all_input_nodes
    call = parse(node) if op in (*table.COMPARISONS, Op.OTHER_PREDICATE) else None
    if call is None or len(call.operands) < 2:
        given = (*node.args, *node.kwargs.values())
        is_test = name == "isin" and any(_is_infinite(_source(each)) for each in given)
        return node.all_input_nodes if is_test else ()
    a, b = (_source(operand) for operand in call.operands[:2])
    return call.operands if a is b or _is_infinite(a) or _is_infinite(b) else ()


def _source(operand: object) -> object:
    """What the operand is a copy, a view or the negation of."""
    call = parse(operand) if isinstance(operand, Node) else None
    if call and call.op in (Op.CAST, Op.DETACH, Op.NEG, Op.EXPAND, Op.RESHAPE):
        return _source(call.operands[0])
    return call.params["number"] if call and call.op is Op.CONST else operand


def _is_infinite(operand: object) -> bool:
    return isinstance(operand, float) and math.isinf(operand)


def near_a_pole(node: Node) -> Iterable[object]:
    """The arguments in which a change of one rounding error could make or remove a NaN or inf."""
    name = (name_of(node) or "").rstrip("_")
    op, call = op_named(name), parse(node)
    if call and op is Op.DIV:
        return call.operands[1:]
    is_square = name == "square" or (op is Op.POW and by_position(node)[0][1:] == (2,))
    is_singular = op in table.SINGULAR or name == "itruediv"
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
        carries &= (call.op if (call := parse(node)) else op_of(node)) not in _NO_ELEMENTS
        in_body = any(contains(body.graph.nodes, test) for body in subgraphs(node))
        if (node in found and carries) or in_body or (outputs_too and node.op == "output"):
            sources: Iterable[object] = node.all_input_nodes
        else:
            sources = test(node)
        for source in sources:
            if isinstance(source, Node):
                found.add(source)
                storages.add(effects.storage(source))
    return found


def elements_read_by(node: Node) -> list[Node]:
    """The arguments whose elements the node reads. x.type_as(y) reads none of y."""
    if op_of(node) in _NO_ELEMENTS:
        return []
    call = parse(node)
    has_one_operand = call is not None and call.op in (Op.CAST, Op.RESHAPE, Op.EXPAND)
    return nodes_in(call.operands if call and has_one_operand else (node.args, node.kwargs))


def without_gradient(view: View) -> set[Node]:
    """The nodes that no gradient reaches, since they are only used detached, or not at all."""
    reached: set[Node] = set()
    for node in reversed(view.graph.nodes):
        # A hook needs its tensor to require a gradient, even if none ever comes.
        escapes = (
            node.op == "output" or node in view.effects.writers or node in view.effects.watched
        )
        if escapes or (node in reached and view[node].differentiable):
            reached.update([node, *elements_read_by(node)])
    return set(view.graph.nodes) - reached


def contains(nodes: Iterable[Node], test: Test) -> bool:
    """Whether `test` picks an argument of one of them, or of a call in their bodies."""
    return any(
        any(True for _ in test(node)) or any(contains(b.graph.nodes, test) for b in subgraphs(node))
        for node in nodes
    )
