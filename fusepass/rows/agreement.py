"""Keeps a row program's copy of a value from being compared with the graph's own copy of it.

In u >= u.topk(k).values[:, -1:], the k-th element passes because it is compared with itself. A
kernel that computes u again rounds it in its own way, and then that element may fail.
"""

from collections.abc import Container, Iterable
from itertools import permutations

from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.origins import is_ours
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.graph.walking import walk

# Each element of these results is an element of an operand, or exactly its negation.
_EXACT = {Op.OPAQUE, Op.CONST, Op.SCALAR, Op.DETACH, Op.NEG, Op.ABS, Op.WHERE, Op.AMAX, Op.AMIN}
_EXACT |= {Op.GATE, Op.CLAMP, Op.MAXIMUM, Op.MINIMUM, Op.RELU}
_EXACT |= table.REARRANGEMENTS | table.PREDICATES
PICKS = {Op.AMAX, Op.AMIN, Op.RANKED, Op.GATHER, Op.INDEX}


def held_parts(value: Value) -> list[Value]:
    """The value, or its operands if it has no node, as the `==` that is read into a `!=` has."""
    return [x for x in walk([value], lambda x: () if x.holders else x.args, None) if x.holders]


def rounded_inside(values: Iterable[Value], inputs: Container[Value]) -> set[Node]:
    """The nodes that a kernel computes again, with roundings of its own, to get these values."""
    parts = (part for value in values for part in value.cone(lambda x: x not in inputs))
    rounded = (part for part in parts if part not in inputs and _rounds(part))
    return {node for part in rounded for node in part.holders}


def _rounds(value: Value) -> bool:
    is_of_a_mask = value.op is Op.CAST and value.bounds.is_mask
    return value.op not in _EXACT and not is_of_a_mask


def compares_two_copies(comparison: Value, inputs: Container[Value]) -> bool:
    """Whether an input of the comparison was made, outside, from a value that is rounded inside."""
    inside = rounded_inside(comparison.args, inputs)
    if not inside:
        return False
    sides = permutations(comparison.args, 2) if _is_the_users_test(comparison) else ()
    if any(_is_rounded_again(a, b, inputs) for a, b in sides):
        return True
    given = (x for x in comparison.cone(lambda x: x not in inputs) if x in inputs)
    held = (part for value in given for part in held_parts(value))
    first, inputs_nodes = min(inside), (node for part in held for node in part.holders)
    sources = walk(inputs_nodes, lambda node: [n for n in node.all_input_nodes if n >= first], None)
    return not inside.isdisjoint(sources)


def meets_a_repeated_formula(
    view: View, pick: Node, elements: Value, inputs: Container[Value], respelled: dict[Node, Node]
) -> bool:
    """Whether a pick from a kernel's elements is compared with the same formula of another pick,
    as in `cap(z).amax(1) <= cap(z.gather(1, y))`. `respelled` gives the stand-ins of nodes.
    """

    def onward(node: Node) -> list[Node]:
        originals = [old for old, new in respelled.items() if new is node]
        return originals + (list(node.users) if node is pick or _keeps_ties(view[node]) else [])

    tests = filter(_is_the_users_test, (view[node] for node in walk([pick], onward, None)))
    return any(_is_rounded_again(elements, side, inputs) for test in tests for side in test.args)


def _is_the_users_test(value: Value) -> bool:
    """Those that the rules write are against thresholds, and do not rely on a tie."""
    return value.op in table.COMPARISONS and not (value.node and is_ours(value.node))


def _keeps_ties(value: Value) -> bool:
    """Whether a later test can still tell that two operands were equal, as `a - b >= 0` can."""
    is_a_move = value.op in (*table.JOINS, *PICKS, Op.CAST)
    return is_a_move or value.op in (Op.SUB, Op.ADD) or not _rounds(value)


def _is_rounded_again(inside: Value, other: Value, inputs: Container[Value]) -> bool:
    """Whether `other` applies the pointwise operations of `inside` to a pick from its inputs."""
    cone = set(inside.cone(lambda x: x not in inputs))
    steps = {x.op for x in cone if x not in inputs and x.op in table.POINTWISE and _rounds(x)}

    def inward(state: tuple[Value, bool, bool]) -> list[tuple[Value, bool, bool]]:
        x, is_rounded, is_picked = state
        if x.op in PICKS or x.op is Op.SLICE:
            is_own = x.args[0].core is inside.core  # The kernel gives this pick too.
            return [] if is_own else [(x.args[0], is_rounded, is_rounded)]
        passes = x.op in steps or _keeps_ties(x)
        return [(arg, is_rounded or x.op in steps, is_picked) for arg in x.args if passes]

    behind = walk([(other, False, False)], inward, None)
    return any(is_picked and x in cone and x.number is None for x, _, is_picked in behind)
