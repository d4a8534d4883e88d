"""Who wrote a node, and for what. This is all that a pass leaves on a node for later passes."""

from enum import Enum, auto
from typing import Any

from torch.fx import Node

_ORIGIN, _REWRITTEN, _PLACEMENTS = "fusepass.origin", "fusepass.rewritten", "fusepass.placements"
RULE = "fusepass.rule"  # the name of the rule whose edit inserted the node


class Origin(Enum):
    USER = auto()  # the user's own call, or a copy of it
    RULE = auto()
    # A cast or a view that gives a replacement the dtype or the layout of what it replaces.
    RESTORES_METADATA = auto()
    # A division by the user's divisor, of only one factor of the numerator. The others may be huge.
    DIVIDES_A_FACTOR = auto()
    # The other three are selects and gates, and say how much of what lies behind needs a guard.
    ALREADY_GUARDED = auto()  # nothing behind its first branch does
    REMOVES_INFINITY = auto()  # whatever may have made the infinity does
    STANDS_FOR_DISCARD = auto()  # it stands for a slice or the like, so all that may be NaN does


def origin_of(node: Node) -> Origin:
    return node.meta.get(_ORIGIN, Origin.USER)


def is_ours(node: Node) -> bool:
    return origin_of(node) is not Origin.USER


def with_origin(origin: Origin, node: Node) -> Node:
    node.meta[_ORIGIN] = origin
    return node


def mark_as_rewritten(node: Node) -> None:
    """Unlike an origin, this mark survives autograd, so the passes after that can read it."""
    node.meta["custom"] = node.meta.get("custom", {}) | {_REWRITTEN: True}


def is_rewritten(node: Node) -> bool:
    return _REWRITTEN in node.meta.get("custom", ())


def rule_of(node: Node) -> str | None:
    return node.meta.get(RULE)


def note_placements(node: Node, placements: tuple[Any, ...]) -> None:
    node.meta[_PLACEMENTS] = placements


def is_on_a_mesh(node: Node) -> bool:
    """Whether the user's call gave a DTensor, although the rules see a plain example."""
    return _PLACEMENTS in node.meta


def has_sharded_rows(node: Node, dim: int) -> bool:
    """`dim` runs along each row, and counts from the end."""
    sharded = (p.dim for p in node.meta.get(_PLACEMENTS, ()) if hasattr(p, "dim"))
    return any(each - node.meta["example_value"].ndim != dim for each in sharded)
