"""Puts a gate in front of each call that leaves elements out, so that `branches.py` can guard what
lies behind it as it does for a select.
"""

from collections import Counter

from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph.calls import parse
from fusepass.graph.discards import Discard, discard_of
from fusepass.graph.hazards import Risk
from fusepass.graph.liveness import Liveness
from fusepass.graph.names import example_of, name_of, op_of, tensor_of
from fusepass.graph.origins import Origin, is_ours, origin_of
from fusepass.graph.refusals import LimitReached, Refusal
from fusepass.graph.table import Op
from fusepass.rules.context import Context
from fusepass.rules.where.branches import DISCARD
from fusepass.rules.where.gradient_paths import gradient_paths

_MOST_SLICES = 8  # each is guarded by a mask of its own


def gate_discards(context: Context) -> None:
    if not context.allows(DISCARD):
        return
    view, returned = context.view, context.graph.output_node().all_input_nodes
    liveness, paths, effects = Liveness(view), gradient_paths(view), view.effects
    returned_aliases = Counter(map(effects.storage, returned))
    found: list[tuple[Node, Node, Discard]] = []
    for node in paths:
        # Of the calls that rules wrote, only a division may discard an overflow.
        is_exempt = is_ours(node) and op_of(node) is not Op.DIV
        is_exempt |= origin_of(node) is Origin.DIVIDES_A_FACTOR
        if is_exempt or not node.users or not effects.mode[node].grad_enabled:
            continue
        for operand in filter(paths.__contains__, node.all_input_nodes):
            risk = paths[operand].worst_risk
            if risk is Risk.NONE and op_of(node) is not Op.CROSS_ENTROPY:
                continue
            # A gate is a new tensor, so a view of it would no longer be a view of the operand.
            is_shared = operand in returned or returned_aliases[effects.storage(operand)] > 1
            if is_shared or effects.is_written_after(operand, operand.next):
                continue
            try:
                discard = _discard(liveness, node, operand)
            except LimitReached as limit:
                if risk is Risk.SINGULAR:
                    context.missed(DISCARD, node, limit)
                continue
            if discard and risk >= discard.risk:
                found.append((node, operand, discard))
    for node, operand, discard in found:
        with context.edit(DISCARD, node) as edit:
            try:
                kept = liveness.emit(liveness.folded(discard.kept, operand))
                gate = view.gate(kept, operand, Origin.STANDS_FOR_DISCARD)
                view.redirect(operand, view.conform(gate, operand), [node])
            except Refusal:  # the gate was only a precaution
                continue
            if discard.risk is Risk.NONE:  # then it is itself the repair
                edit.report()
            edit.commit()


def _discard(liveness: Liveness, node: Node, operand: Node) -> Discard | None:
    call = parse(node)
    if call is None or call.op not in (Op.SLICE, Op.INDEX, Op.GATHER):
        return discard_of(liveness, node, operand)
    is_an_operand = operand in call.operands and tensor_of(operand) is not None
    if not is_an_operand or name_of(node) in ("repeat", "tile"):
        return None
    slices = [u for u in operand.users if (each := parse(u)) and each.op is Op.SLICE and u.users]
    read = sum(fakes.size_hint(example_of(user).numel()) for user in slices)
    if read >= max(1, fakes.size_hint(example_of(operand).numel())):
        return None  # between them, its slices may well read all of it
    if len(slices) > _MOST_SLICES:
        raise LimitReached(
            f"more than {_MOST_SLICES} slices of one tensor are taken, too many to guard each, so "
            "a NaN or an infinite slope in what they leave out still reaches the gradient",
            "take one slice first, and cut that into its parts",
        )
    kept = liveness.on_operand(None, node, 0)
    return Discard(kept, Risk.NAN_OPERAND) if kept else None
