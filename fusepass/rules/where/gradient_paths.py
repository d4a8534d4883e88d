"""What a gradient of 0 may meet on its way back from each node."""

from dataclasses import dataclass, field

from torch.fx import Node

from fusepass.graph import table
from fusepass.graph.calls import Call, parse
from fusepass.graph.dims import reads_of
from fusepass.graph.hazards import Risk
from fusepass.graph.liveness import Outcome
from fusepass.graph.names import op_of, tensor_of
from fusepass.graph.origins import is_ours
from fusepass.graph.table import Op, Reads
from fusepass.graph.values import Value
from fusepass.graph.view import View

MOST_SHIELDS = 8
# Torch gives these a finite slope at the zero vector, and a second derivative of NaN.
LENGTHS = (Op.NORM, Op.STD, Op.NORMALIZE)


@dataclass
class Path:
    """About one node that carries a gradient."""

    value: Value
    call: Call | None  # None if a mask cannot be carried through the node
    # The operands that get a gradient, by index. Each has a path unless it has been overwritten.
    sources: dict[int, "Path | None"] = field(default_factory=dict)
    own_risk: Risk = Risk.NONE
    worst_risk: Risk = Risk.NONE  # at or behind the node
    # The selects that every gradient behind the node goes through: the user's own guards.
    shielded_by: frozenset[Outcome] = frozenset()


def gradient_paths(view: View) -> dict[Node, Path]:
    paths: dict[Node, Path] = {}
    for node in view.graph.nodes:
        if view[node].differentiable:
            paths[node] = _path(view, node, paths)
    return paths


def outcome_of(view: View, select: Node, call: Call, index: int) -> Outcome:
    """The one for which a select or a gate takes its operand at `index`."""
    condition = view.read(call.operands[0], select)
    is_negated = condition.op is Op.NOT
    return condition.args[0] if is_negated else condition, (index == 1) != is_negated


def _path(view: View, node: Node, paths: dict[Node, Path]) -> Path:
    call, value = parse(node), view[node]
    is_plain = value.op is not Op.OPAQUE and node not in view.effects.watched
    if call is None or not is_plain or not _can_carry_a_mask(node, call):
        # A singular operation is followed into the obstacle, so that it can be reported. Layers,
        # losses and boolean selections are ordinary ends of a branch.
        is_an_end = op_of(node) in table.LAYERS or (call and call.op in (Op.LOSS, Op.COMPACT))
        inputs = [paths[n] for n in node.all_input_nodes if n in paths and not is_an_end]
        is_singular = value.is_singular or any(p.worst_risk is Risk.SINGULAR for p in inputs)
        return Path(value, None, worst_risk=Risk.SINGULAR if is_singular else Risk.NONE)
    path = Path(value, call)
    if call.op is Op.LOSS and value.args[0].may_be_nonfinite:
        path.own_risk = Risk.NAN_OPERAND
    elif view.any_order and call.op in LENGTHS:
        path.own_risk = Risk.SINGULAR
    elif value.hazards.risk is not Risk.NONE and view.computes(node):
        path.own_risk = value.hazards.risk
    path.worst_risk, shields = path.own_risk, []
    for index, operand in enumerate(call.operands):
        if isinstance(operand, Node) and view.read(operand, node).differentiable:
            behind = paths.get(operand) if view.effects.is_intact(operand, node) else None
            path.sources[index] = behind
            path.worst_risk = max(path.worst_risk, behind.worst_risk if behind else Risk.NONE)
            own = {outcome_of(view, node, call, index)} if call.op in table.SELECTS else set()
            shields.append((behind.shielded_by if behind else frozenset()) | own)
    if shields and call.op in table.POINTWISE:
        common = frozenset.intersection(*shields)
        path.shielded_by = common if len(common) <= MOST_SHIELDS else frozenset()
    return path


def _can_carry_a_mask(node: Node, call: Call) -> bool:
    if reads_of(node) is Reads.ALL or (call.op is Op.LOSS and call.params["reduction"] != "none"):
        return False
    if tensor_of(node) is not None or call.op in table.POINTWISE or call.op is Op.RESHAPE:
        return True
    # The shapes are unknown, as in TorchScript. An expand of ours only restores such a shape.
    if call.op in table.REDUCTIONS or call.op in table.ROWWISE:
        return call.params["dims"] is not None
    return call.op is Op.EXPAND and is_ours(node)
