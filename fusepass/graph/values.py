"""A value: what a node computes, however it is spelled and however often."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph.maths import Expression

if TYPE_CHECKING:
    from fusepass.graph.bounds import Bounds
    from fusepass.graph.view import View


@dataclass(eq=False, repr=False)
class Value(Expression):
    """Besides the names in `kinds`, op may be "const", "scalar" (a number known only at run time)
    or "opaque". An absent operand, such as a clamp's missing bound, is the constant None.
    """

    view: "View"
    op: str
    args: tuple["Value", ...] = ()
    params: dict[str, Any] = field(default_factory=dict)
    example: torch.Tensor | None = None
    differentiable: bool = False
    # The first node that computed it, and each node that holds it with its storage's version.
    node: Node | None = None
    holders: list[tuple[Node, int]] = field(default_factory=list)
    bounds: "Bounds" = field(init=False)

    def apply(self, name: str, *args: Any, **kwargs: Any) -> "Value":
        return self.view.emit(name, *args, **kwargs)

    @property
    def number(self) -> Any:
        return self.params["number"] if self.op == "const" else None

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
        while value.op == "cast" and (value.params.get("restores") or _widens(value)):
            value = value.args[0]
        return value

    def behind(self, *ops: str) -> "Value":
        """The value behind any run of the given one-operand operations."""
        value = self.core
        while value.op in ops:
            value = value.args[0].core
        return value

    def factors(self, limit: int = 16) -> list["Value"]:
        """The multiplicands of a product in any order and grouping. Signs and divisors are left."""
        found: list[Value] = []
        pending = [self.core]
        while pending:
            value = pending.pop()
            limit -= value.op in ("mul", "neg", "div")
            if value.op not in ("mul", "neg", "div") or limit < 0:
                found.append(value)
            else:
                pending += [a.core for a in value.args[: 2 if value.op == "mul" else 1]]
        return found[::-1]

    def terms(self, sign: int = 1, depth: int = 4) -> Iterator[tuple[int, "Value"]]:
        """The signed terms of a sum."""
        value = self.core
        if depth and value.op in ("add", "sub", "neg"):
            signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[value.op]
            for own, arg in zip(signs, value.args, strict=True):
                yield from arg.terms(sign * own, depth - 1)
        else:
            yield sign, value

    def rebuilt(self, substitutes: dict["Value", "Value"], depth: int = 18) -> "Value":
        """The same arithmetic in the same order, with some operands substituted."""
        value = self.core
        if value in substitutes:
            return substitutes[value]
        if not depth or value.op not in ("mul", "neg", "div"):
            return self
        count = 2 if value.op == "mul" else 1
        args = [a.rebuilt(substitutes, depth - 1) for a in value.args[:count]]
        if args == list(value.args[:count]):
            return self
        return self.apply(value.op, *args, *value.args[count:])


def _widens(cast: Value) -> bool:
    source, target = cast.args[0].dtype, cast.dtype
    if source is None or target is None:
        return False
    return source.is_floating_point and torch.promote_types(source, target) == target
