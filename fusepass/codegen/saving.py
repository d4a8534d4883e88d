"""Gives a row program's backward the very operands that its forward had.

The backward compares elements with a stored maximum, and divides by a stored sum. Inductor rounds a
half only where it stores one, so operands that a checkpoint recomputes may differ from the first.
"""

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fusepass.codegen.nodes import is_view
from fusepass.rows.operators import PHASES

_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def save_operands_of_row_programs(graph: Graph) -> None:
    """A forward that is itself recomputed stores its numbers again, and needs nothing saved."""
    for call in reversed(graph.nodes):  # One program may give the operands of a later one.
        has_a_backward = "forward" in PHASES.get(call.target, ()) and call.args[1]
        if has_a_backward and call.meta.get("recompute") not in _RECOMPUTED:
            for operand in call.all_input_nodes:
                _save(operand)


def _save(node: Node) -> None:
    """The partitioner always recomputes a view, so the mark goes to what lies behind it too."""
    while node.op == "call_function":
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        if not is_view(node):
            return
        node = node.all_input_nodes[0]
