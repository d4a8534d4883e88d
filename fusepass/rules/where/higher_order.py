"""Makes gates hold for the gradient of a gradient.

A gate on an operand discards the NaN that 0 times an infinite slope makes in the backward. The
backward of that backward multiplies 0 by the same slope on its way to the *result's* gradient. With
a gate on the result too, every way in or out of the operation is a select, at any order.

`branches.py` gates the results in its own regions. This follows the gates that other rules wrote.
"""

import operator
from collections.abc import Sequence
from functools import partial

from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.calls import Call
from fusepass.graph.hazards import Risk
from fusepass.graph.liveness import Live, Liveness, long_dims
from fusepass.graph.origins import Origin, is_ours, origin_of
from fusepass.graph.refusals import Refusal
from fusepass.graph.table import Op
from fusepass.rules.context import Context
from fusepass.rules.where.branches import BRANCH
from fusepass.rules.where.gradient_paths import Path, gradient_paths


def gate_results(context: Context) -> None:
    """A node's mask says where it depends on anything that gets a gradient. Elsewhere a gate on it
    changes no finite number, since the gates behind it would stop that gradient anyway.
    """
    if not context.any_order or not context.findings.rewrites:
        return
    view, liveness = context.view, Liveness(context.view)
    view.erase_unused(context.graph.nodes)
    masks: dict[Node, Live] = {}
    risky: dict[Node, Live] = {}
    for node, path in gradient_paths(view).items():
        if path.call and (mask := _mask_of(liveness, node, path, masks)):
            if node not in view.effects.exposed:  # Its own gradient may be asked for.
                masks[node] = mask
            if path.own_risk is not Risk.NONE:
                risky[node] = mask
    for node, mask in risky.items():
        with context.edit(BRANCH, node) as edit:
            view.cursor, users = node.next, list(node.users)
            try:
                live = view.clone_if_overwritten_later(liveness.emit(mask))
                gated = view.conform(view.gate(live, node), node)
            except Refusal:  # Its NaN then shows in a second derivative, as it does in eager.
                continue
            view.replace(node, gated, users)
            edit.commit()


def _mask_of(liveness: Liveness, node: Node, path: Path, masks: dict[Node, Live]) -> Live | None:
    call = path.call
    assert call is not None
    behind = [masks.get(call.operands[i]) if own else None for i, own in path.sources.items()]
    if call.op is Op.GATE and origin_of(node) in (Origin.RULE, Origin.REMOVES_INFINITY):
        condition = call.operands[0]
        own = Live((), partial(liveness.read, condition, node), long_dims(condition))
        return liveness.both(own, behind[0] if behind else None)
    # Beyond the formula, a value that depends on nothing is finite and has ordinary slopes.
    if call.op in (Op.WHERE, Op.LOSS) and not is_ours(node):
        return None
    if not behind or None in behind:
        return None
    if call.op in table.POINTWISE:
        return liveness.either(behind)
    if call.op in table.REDUCTIONS or call.op in table.ROWWISE:
        return _along_dims(liveness, node, call, behind)
    return None


def _along_dims(
    liveness: Liveness, node: Node, call: Call, behind: Sequence[Live | None]
) -> Live | None:
    """A result that mixes elements depends on a gradient if any of them does."""
    (mask, *others), operand, insert = behind, call.operands[0], liveness.insert
    dims = call.params.get("dims")
    if mask is None or others or not dims or "item" in call.params:
        return None

    def build(live: Node) -> Node:
        live = insert("expand_as", live, operand)
        keeps = call.op in table.ROWWISE or call.params["keepdim"]
        return insert(operator.ne, insert("sum", live, list(dims), keepdim=keeps), 0)

    return Live((mask,), build, long_dims(node))
