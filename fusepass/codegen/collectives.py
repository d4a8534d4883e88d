"""Keeps the calls that exchange numbers between ranks in the graph's order.

Inductor does that for the collectives that it knows. Without this, two ranks with different batch
sizes could order our calls differently, and each would wait for the other.
"""

from itertools import pairwise
from typing import Any

from torch._inductor.dependencies import WeakDep
from torch._inductor.utils import contains_collective

from fusepass._torch.patching import Original, Patch
from fusepass.rows.operators import PHASES
from fusepass.rows.program import RowProgram


def _is_sharded(node: Any) -> bool:
    if getattr(node.node, "op_overload", None) not in PHASES:
        return False
    return RowProgram.from_text(node.node.fx_node.args[0]).shard is not None


def _chained(original: Original, nodes: list[Any], *args: Any, **kwargs: Any) -> Any:
    exchanges = [node for node in nodes if _is_sharded(node) or contains_collective(node)]
    for earlier, later in pairwise(exchanges):
        if _is_sharded(earlier) or _is_sharded(later):
            for name in earlier.get_buffer_names():
                later.add_fake_dep(WeakDep(name, next(iter(later.get_buffer_names()))))
    return original(nodes, *args, **kwargs)


ORDERED_EXCHANGES = Patch(
    "ordered exchanges", {"torch._inductor.comms:decide_global_ordering_of_comms": _chained}
)
