"""A Value is one computation, however it was spelled. Arithmetic on values emits nodes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph.calls import Params
from fusepass.graph.effects import Version
from fusepass.graph.maths import Expression
from fusepass.graph.origins import Origin
from fusepass.graph.table import Op
from fusepass.graph.walking import walk

if TYPE_CHECKING:
    from fusepass.graph.bounds import Bounds
    from fusepass.graph.hazards import Hazards
    from fusepass.graph.view import View


@dataclass(eq=False, repr=False)
class Value(Expression):
    """An absent operand, such as a clamp's missing bound, is the constant None."""

    view: "View"
    op: Op
    args: tuple["Value", ...]
    params: Params
    example: torch.Tensor | None
    differentiable: bool
    # The first node that computes it, and each node that holds it with its storage's version.
    node: Node | None = None
    holders: dict[Node, Version] = field(default_factory=dict)
    # True if it is what a later write or a gradient hook made of `node`'s result.
    is_altered: bool = False
    bounds: "Bounds" = field(init=False)
    hazards: "Hazards" = field(init=False)
    may_be_nonfinite: bool = field(init=False)
    # At finite operands, its value or slope may not be finite.
    is_singular: bool = field(init=False)

    def apply(self, op: Op | str, *args: Any, **kwargs: Any) -> "Value":
        """If this repeats the value's own operation, a NaN that it makes is at the value's line."""
        return self.view.emit(op, *args, line_of=self.node if op is self.op else None, **kwargs)

    @property
    def number(self) -> Any:
        return self.params["number"] if self.op is Op.CONST else None

    @property
    def producer(self) -> Node | None:
        """The call whose result this is. Rules that go by a call's name must read it from here."""
        return None if self.is_altered else self.node

    @property
    def dtype(self) -> torch.dtype | None:
        if self.example is not None:
            return self.example.dtype
        dtype = self.params.get("dtype")
        return dtype if isinstance(dtype, torch.dtype) else None

    @property
    def shape(self) -> tuple[fakes.Size, ...] | None:
        return None if self.example is None else tuple(self.example.shape)

    @property
    def dims(self) -> tuple[int, ...]:
        """Empty when the operation covers all dims of a tensor whose rank is unknown."""
        return self.params["dims"] or ()

    @property
    def core(self) -> "Value":
        """The value behind casts that lose nothing, and behind those that rewrites add."""
        value = self
        while value.op is Op.CAST and (value.params.get("is_transparent") or _widens(value)):
            value = value.args[0]
        return value

    def behind(self, *ops: Op) -> "Value":
        """The value behind any run of the given one-operand operations."""
        value = self.core
        while value.op in ops:
            value = value.args[0].core
        return value

    def cone(self, opens: Callable[["Value"], bool]) -> Iterator["Value"]:
        """The value and what it is computed from, not looking behind those that `opens` rejects."""
        return walk([self.core], lambda x: [a.core for a in x.args] if opens(x) else (), None)


def _widens(cast: Value) -> bool:
    source, target = cast.args[0].dtype, cast.dtype
    if source is None or target is None:
        return False
    return source.is_floating_point and torch.promote_types(source, target) == target


def gate(live: Value, value: Value, origin: Origin = Origin.RULE) -> Value:
    """The value itself, whose gradient is selected by `live` instead of multiplied by it."""
    return value.view.emit(Op.GATE, live, value, origin=origin) if value.differentiable else value
