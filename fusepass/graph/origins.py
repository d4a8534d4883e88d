"""Who wrote a node, and for what. This is all that a pass leaves on a node for later passes."""

from enum import Enum, auto

from torch.fx import Node

_ORIGIN, _REWRITTEN = "fusepass.origin", "fusepass.rewritten"


class Origin(Enum):
    USER = auto()  # the user's own call, or a copy of it
    RULE = auto()
    # A cast or a view that gives a replacement the dtype or the layout of what it replaces.
    RESTORES_METADATA = auto()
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
