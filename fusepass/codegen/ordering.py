"""Brings the calls of row programs together in Inductor's schedule.

Inductor puts the kernels between two calls into a C++ file of their own, and each file takes most
of a second to compile.
"""

from typing import Any

from fusepass._torch.patching import Original, Patch
from fusepass.codegen.cpp import settings
from fusepass.rows.operators import PHASES


def _reordered(original: Original, nodes: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
    """A forward gives little and a backward much, so the first moves up and the second down."""
    order: list[Any] = original(nodes, *args, **kwargs)
    calls = [node for node in order if _phases(node)]
    if settings() is None or len(calls) < 2 or any(node.is_gpu() for node in order):
        return order
    for call in calls:
        if _phases(call) in (["forward"], ["backward"]):
            # Inductor has a node for each result of a call, which must come along.
            group = [call, *(node for node in order if _source(node) is call.node)]
            position = order.index(call)
            order = [node for node in order if node not in group]
            if _phases(call) == ["forward"]:
                while position > 0 and _can_swap([order[position - 1]], group):
                    position -= 1
            else:
                while position < len(order) and _can_swap(group, [order[position]]):
                    position += 1
            order[position:position] = group
    return order


def _phases(node: Any) -> list[str] | None:
    return PHASES.get(getattr(node.node, "op_overload", None))


def _source(node: Any) -> Any:
    """The call of which the node is one result, if it is."""
    return node.node.inputs[0] if type(node.node).__name__ == "MultiOutput" else None


def _can_swap(earlier: list[Any], later: list[Any]) -> bool:
    """Nothing moves past a matmul or the like, so what is alive around those stays the same."""
    for node in (*earlier, *later):
        call = _source(node) or node.node
        if node.is_extern() and getattr(call, "op_overload", None) not in PHASES:
            return False
    names = {name for node in earlier for name in node.get_operation_names()}
    return not any(name in node.ancestors for node in later for name in names)


GATHERED_CALLS = Patch(
    "gathered calls", {"torch._inductor.memory:reorder_for_peak_memory": _reordered}
)
