"""Finds where terms of a matrix of scores cancel exactly in eager, and would not in heads.

Eager adds up the gradients of each element before it does anything else with them. Heads round
those of each copy apart, and sum each term of an operand's gradient along the row by itself.
"""

from collections.abc import Container, Iterable

import torch
from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.calls import is_number, parse, parsed_op
from fusepass.graph.downstream import elements_read_by
from fusepass.graph.names import example_of, name_of, op_of, tensor_of
from fusepass.graph.origins import is_ours
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.graph.walking import walk
from fusepass.rows import pairs

_EXPONENTIALS = {Op.EXP, Op.EXP2, Op.EXPM1, Op.SINH, Op.COSH}
_CURVED = {Op.SOFTMAX, Op.SIGMOID, Op.SOFTPLUS, Op.POW}
_EXTREMES = {Op.AMAX, Op.AMIN}
_NEVER_CANCEL = {Op.MUL, Op.DIV, Op.WHERE}
_ADD_UP = {Op.ADD, *table.JOINS}
_KEEP_SIGNS = {*_NEVER_CANCEL, *_ADD_UP, *_EXTREMES, *table.REARRANGEMENTS, Op.SUM, Op.MEAN}
_KEEP_SIGNS |= {Op.CAST, Op.DETACH, Op.TUPLE}


def cancel_when_magnified(view: View, scores: Node, is_copied: bool) -> bool:
    """As in `k.sum() - k.diag().sum()`, where the diagonal may dwarf the rest."""
    own = set(walk([scores], pairs.readers, None))
    # Within one copy, terms meet before they reach the sets, but not before they reach a factor.
    is_apart = is_copied or any(_has_a_trained_factor(view, node, own) for node in own - {scores})
    unsigned = {scores} if name_of(scores) == "cdist" else set()
    magnified = set(unsigned) if is_copied else set()  # Its root magnifies a copy's rounding.
    exponential: set[Node] = set()  # A logarithm brings these back to the scores' own size.
    joined: set[Node] = set()  # The parts of a join may get their signs after it.
    for node in (n for n in view.graph.nodes if n in own and n is not scores and n.op != "output"):
        op, inputs = op_of(node), elements_read_by(node)
        if view[node].bounds.low >= 0 or _keeps_signs(view, node, unsigned):
            unsigned.add(node)
        large = magnified.intersection(inputs)
        is_pointwise = not is_apart and pairs.is_as_large(node, scores)
        is_safe = op in _NEVER_CANCEL or (parsed_op(node) in _ADD_UP and large <= unsigned)
        if len(large) > 1 and not (is_safe or is_pointwise or is_ours(node)):
            return True
        if (len(large) > 1 and op in table.JOINS) or not joined.isdisjoint(large):
            joined.add(node)
        if node in joined and op in (Op.SUM, Op.MEAN, *table.LAYERS) and node not in unsigned:
            return True
        if op in _EXPONENTIALS or (large and large <= exponential and op not in table.LOGS):
            exponential.add(node)
        if op in table.LOGS and large and large <= exponential:
            continue
        is_one_element = op in _EXTREMES or tensor_of(node) is None
        passes_on = pairs.is_floating(node) and (is_apart or not is_one_element)
        # In one copy, an element that is at most 1 rounds no worse than it does in eager's sum.
        is_small = not is_copied and op is Op.EXP and view[inputs[0]].bounds.high <= 0
        if (_magnifies(node, own) and not is_small) or (large and passes_on):
            magnified.add(node)
    return False


def loses_its_diagonal(scores: Node) -> bool:
    """As `p.sum() - p.diag().sum()` does. A bounded `p` magnifies nothing, but what is left of it
    may be tiny once the model is trained.
    """
    own = set(walk([scores], pairs.readers, None))

    def is_curved(node: Node) -> bool:
        is_a_square = op_of(node) is Op.MUL and all(x in own for x in node.args)
        return is_a_square or parsed_op(node) in _CURVED

    def meetings(starts: list[Node]) -> set[Node]:
        def onward(node: Node) -> list[Node]:
            is_linear = parsed_op(node) in (*_KEEP_SIGNS, Op.NEG)
            return pairs.readers(node) if node in starts or is_linear else []

        return {node for node in walk(starts, onward, None) if op_of(node) in (Op.SUB, Op.ADD)}

    def moved(node: Node) -> list[Node]:
        return [each for each in pairs.readers(node) if parsed_op(each) in table.REARRANGEMENTS]

    for matrix in walk(filter(is_curved, own), pairs.readers, None):
        views = (each for each in walk([matrix], moved, None) if pairs.is_as_large(each, scores))
        readers = [node for each in views for node in pairs.readers(each) if not is_ours(node)]
        diagonals = [node for node in readers if name_of(node) in ("diag", "diagonal", "trace")]
        sums = [node for node in readers if op_of(node) in (Op.SUM, Op.MEAN)]
        is_a_kernel = op_of(matrix) is Op.EXP  # `cancel_when_magnified` decides those.
        if not is_a_kernel and meetings(diagonals) & meetings(sums):
            return True
    return False


def _has_a_trained_factor(view: View, node: Node, own: set[Node]) -> bool:
    others = (x for x in elements_read_by(node) if x not in own and tensor_of(x) is not None)
    return op_of(node) in table.POINTWISE and any(view[x].differentiable for x in others)


def _magnifies(node: Node, own: set[Node]) -> bool:
    """Whether its value or its slope has no bound."""
    call = parse(node)
    if call is None or not pairs.is_floating(node):
        return False
    if call.op is Op.POW:
        return not (is_number(call.operands[1]) and call.operands[1] in (1, 2))
    if call.op is Op.DIV:
        return isinstance(call.operands[1], Node) and call.operands[1] in own
    return call.op in _EXPONENTIALS or call.op in table.SINGULAR


def _keeps_signs(view: View, node: Node, unsigned: set[Node]) -> bool:
    def is_unsigned(x: object) -> bool:
        if isinstance(x, Node):
            return x in unsigned or view[x].bounds.low >= 0
        return not (isinstance(x, int | float) and x < 0)

    if op_of(node) is Op.CROSS_ENTROPY:
        return True
    call = parse(node)
    if call is None:  # It may take the values from a minimum with indices.
        return name_of(node) in ("getitem", "getattr") and node.args[0] in unsigned
    return call.op in _KEEP_SIGNS and all(map(is_unsigned, call.operands))


def cancel_in_halves(scores: Node, splits_a_softmax: bool) -> bool:
    """A normaliser's gradient and a pick's must cancel within one copy, before they are rounded.
    That is sure only behind a softmax, and in a cross-entropy.
    """
    own = list(walk([scores], pairs.readers, None))
    if not any(_rounds_to_a_half(node, scores) for node in own if pairs.is_as_large(node, scores)):
        return False
    softmaxes = (n for n in own if op_of(n) in (Op.SOFTMAX, Op.LOG_SOFTMAX))
    normalised = set(walk(softmaxes, pairs.readers, None))
    return splits_a_softmax or any(
        node not in normalised and op_of(node) is not Op.CROSS_ENTROPY
        for node in pairs.readers_of_whole(scores)
        if pairs.is_floating(node) and not pairs.is_as_large(node, scores) and not is_ours(node)
    )


def _rounds_to_a_half(node: Node, scores: Node) -> bool:
    """In its own elements, or in the gradient of a factor."""
    operands = () if node is scores else map(tensor_of, elements_read_by(node))
    trained = (x for x in operands if x is not None and x.requires_grad)
    return any(x.dtype in table.HALVES for x in (example_of(node), *trained))


def is_picked_behind_a_half(
    values: Iterable[Value], inputs: Container[Value], trained: set[Node]
) -> bool:
    """Whether a trained call reads a few elements of a float32 value that a program computes from a
    trained half. That is one of the program's `inputs`, or a cast in it.
    """

    def parts(value: Value) -> Iterable[Value]:
        return walk([value], lambda x: () if x in inputs else x.args, None)

    def is_picked(node: Node) -> bool:
        readers = (n for n in pairs.readers(node) if n in trained and n.op != "output")
        return any(pairs.is_floating(n) and not pairs.is_as_large(n, node) for n in readers)

    wide = (x for value in values for x in parts(value) if x.dtype == torch.float32)
    picked = (x for x in wide if x not in inputs and any(map(is_picked, x.holders)))
    return any(x.differentiable and x.dtype in table.HALVES for y in picked for x in parts(y))
