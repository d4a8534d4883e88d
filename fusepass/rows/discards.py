"""Finds the mask that discards a per-row result further on, so that those rows need not be read."""

import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph import table
from fusepass.graph.bounds import is_mask
from fusepass.graph.calls import parse
from fusepass.graph.editor import Refusal
from fusepass.graph.names import op_of, tensor_of
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View

_FURTHEST = 64


@dataclass(frozen=True)
class Discard:
    """`user` keeps a row only where `mask` is nonzero, or only where it is zero."""

    user: Node
    mask: Node
    keeps_nonzero: bool


def discards_of(
    view: View, result: Node, live: set[Node], read_by_programs: set[Node]
) -> list[Discard]:
    """Nothing, unless every use of the result ends at the same mask. A call that a row program has
    taken in is no longer live, and yet the program reads its operands.
    """
    cone, found = [result], []
    for node in cone:
        for user in (user for user in node.users if user in live and op_of(user) is not Op.QUERY):
            call = parse(user)
            if call is None or len(cone) > _FURTHEST or not _is_as_large(user, result):
                return []
            if discard := _discard(view, user, node, live):
                found.append(discard)
            elif call.op not in table.POINTWISE and call.op is not Op.RESHAPE:
                return []
            elif call.op is Op.BINARY_CROSS_ENTROPY:  # it raises on what an unread row may give
                return []
            elif user not in cone:
                cone.append(user)
    sources = {(_zeros_of(view.read(d.mask, d.user)), d.keeps_nonzero) for d in found}
    is_observed = any(
        n in view.effects.watched or view.effects.is_written_after(n, 0) for n in cone
    )
    is_observed |= not read_by_programs.isdisjoint(cone)
    return found if len(sources) == 1 and not is_observed else []


def _zeros_of(mask: Value) -> Value:
    """What has its zeros in the same places. A narrowing cast may have more: 256 is 0 in uint8."""
    while mask.op in (Op.RESHAPE, Op.CAST):
        source, dtype = mask.args[0], mask.dtype
        is_discrete = source.dtype is not None and not source.dtype.is_floating_point
        is_wider = (
            is_discrete and dtype is not None and (dtype.is_floating_point or dtype.itemsize == 8)
        )
        if mask.op is Op.CAST and not (source.bounds.is_mask or is_wider):
            break
        mask = source
    return mask


def _is_as_large(a: Node, b: Node) -> bool:
    x, y = tensor_of(a), tensor_of(b)
    return x is not None and y is not None and fakes.known(x.numel() == y.numel())


def _discard(view: View, user: Node, node: Node, live: set[Node]) -> Discard | None:
    call = parse(user)
    if call is None or call.op not in (Op.WHERE, Op.MUL) or call.operands.count(node) != 1:
        return None
    mask = call.operands[0 if call.op is Op.WHERE else call.operands[0] is node]
    if mask is node or not isinstance(mask, Node) or not _is_as_large(mask, user):
        return None
    if not is_mask(view.read(mask, user)) or not _is_plain_data(view, mask):
        return None
    if call.op is Op.WHERE:
        return Discard(user, mask, call.operands[1] is node)
    # The sign of a zero product depends on the row, so only a sum can do without it.
    is_summed = all(op_of(n) in (Op.SUM, Op.MEAN) for n in user.users if n in live)
    return Discard(user, mask, True) if is_summed else None


def _is_plain_data(view: View, node: Node, depth: int = 8) -> bool:
    """Whether the node exists at the cursor, or can be computed there from labels and masks."""
    if view.effects.position[node] < view.position:
        return not view[node].differentiable and not _follows_floats(node)
    return (
        depth > 0
        and parse(node) is not None
        and all(_is_plain_data(view, source, depth - 1) for source in node.all_input_nodes)
    )


def _follows_floats(node: Node, depth: int = 8) -> bool:
    """A mask that is computed from floats here may be computed from the very result."""
    if parse(node) is None or not depth:
        return not depth
    return any(_follows_floats(source, depth - 1) for source in node.all_input_nodes) or (
        op_of(node) in (*table.REDUCTIONS, *table.LOSSES, Op.GATHER)
    )


def at_cursor(view: View, node: Node, reader: Node) -> Node:
    if view.effects.position[node] < view.position:
        return view.unchanged(node, reader)
    if view.effects.version_before(
        node, view.effects.position[reader]
    ) != view.effects.version_created(node):
        raise Refusal("its mask is changed in place")
    return view.repeat(
        node, {source: at_cursor(view, source, node) for source in node.all_input_nodes}
    )


def make_select(view: View, discard: Discard) -> None:
    """A row that was not read gives a result of 0, from which later maths may make inf or NaN."""
    if op_of(discard.user) is Op.MUL:
        users, view.cursor = list(discard.user.users), discard.user.next
        kept = view.insert(operator.ne, discard.mask, 0)
        select = view.insert(torch.where, kept, discard.user, 0.0)
        for user in users:
            user.replace_input_with(discard.user, select)
