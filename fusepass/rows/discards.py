"""Finds the mask that discards a per-row result further on, so that those rows need not be read."""

import operator

import torch
from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.calls import parse, parsed_op
from fusepass.graph.dims import operands_of
from fusepass.graph.discards import Masking, masking_of
from fusepass.graph.hoisting import Hoister
from fusepass.graph.names import has_as_many_elements, op_of, tensor_of
from fusepass.graph.origins import Origin, with_origin
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.graph.view import View
from fusepass.graph.walking import walk

_MAY_BE_A_RESULT = (*table.REDUCTIONS, *table.LOSSES, Op.GATHER, Op.INDEX)


def hoister_for(view: View, result: Node) -> Hoister:
    """For masks that are needed at the cursor, where the result's program is called."""
    return Hoister(view, lambda n: n < view.cursor and not view.effects.is_written_after(n, result))


def maskings_of(
    view: View, result: Node, live: set[Node], read_by_programs: set[Node]
) -> list[Masking]:
    """Nothing, unless every use of the result ends at the same mask. A call that a row program has
    taken in is no longer live, and yet the program reads its operands.
    """
    found: list[Masking] = []
    escapes: list[Node] = []

    def unmasked_users(node: Node) -> list[Node]:
        onward = []
        for user in (user for user in node.users if user in live and op_of(user) is not Op.QUERY):
            masking = masking_of(view, user, node)
            if not has_as_many_elements(user, result) or not _keeps_rows_apart(user):
                escapes.append(user)
            elif masking and _can_skip_rows(view, masking, result, live):
                found.append(masking)
            else:
                onward.append(user)
        return onward

    unmasked = list(walk([result], unmasked_users, "the per-row maths before this loss's mask"))
    is_observed = any(n in view.effects.watched or view.effects.writes_to(n) for n in unmasked)
    if escapes or is_observed or not read_by_programs.isdisjoint(unmasked):
        return []
    masks = {(_zeros_of(view.read(each.mask, each.user)), each.keeps_nonzero) for each in found}
    return found if len(masks) == 1 else []


def _keeps_rows_apart(node: Node) -> bool:
    """binary_cross_entropy does too, but it raises on what a row that is not read may give."""
    op = parsed_op(node)
    return op is Op.RESHAPE or (op in table.POINTWISE and op is not Op.BINARY_CROSS_ENTROPY)


def _can_skip_rows(view: View, masking: Masking, result: Node, live: set[Node]) -> bool:
    def may_be_a_result(node: Node) -> bool:
        first = tensor_of(operands_of(node)[0]) if op_of(node) in _MAY_BE_A_RESULT else None
        return first is not None and first.is_floating_point()

    # The sign of a zero product depends on the row, so only a sum can do without it.
    is_summed = all(op_of(n) in (Op.SUM, Op.MEAN) for n in masking.user.users if n in live)
    if (masking.is_product and not is_summed) or not has_as_many_elements(masking.mask, result):
        return False
    mask, hoister = masking.mask, hoister_for(view, result)
    sources = walk([mask], lambda n: n.all_input_nodes if parse(n) else (), "this loss's mask")
    return not any(map(may_be_a_result, sources)) and hoister.is_data(mask)


def _zeros_of(mask: Value) -> Value:
    """What has its zeros in the same places. A narrowing cast may have more: 256 is 0 in uint8."""
    while mask.op in (Op.RESHAPE, Op.CAST):
        source, dtype = mask.args[0], mask.dtype
        is_discrete = source.dtype is not None and not source.dtype.is_floating_point
        is_wider = is_discrete and dtype and (dtype.is_floating_point or dtype.itemsize == 8)
        if mask.op is Op.CAST and not (source.bounds.is_mask or is_wider):
            break
        mask = source
    return mask


def select_after(view: View, masking: Masking) -> None:
    """A row that was not read gives a result of 0, from which later maths may make inf or NaN."""
    if masking.is_product:
        users, view.cursor = list(masking.user.users), masking.user.next
        kept = view.insert(operator.ne, masking.mask, 0)
        select = with_origin(Origin.USER, view.insert(torch.where, kept, masking.user, 0.0))
        view.redirect(masking.user, select, users)
