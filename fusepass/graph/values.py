"""A Value is one computation, however it was spelled. Arithmetic on values emits nodes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph.calls import Params
from fusepass.graph.editor import Editor
from fusepass.graph.maths import Expression
from fusepass.graph.table import Op


class Doubt(IntEnum):
    NONE = 0  # taken to be finite: constants, parameters, the outputs of layers
    FILLED = 1  # may hold an infinite constant, as masked attention scores do
    ANY = 2  # may hold NaN or inf: the graph's inputs, and singular operations


@dataclass(frozen=True)
class Bounds:
    """low and high bound the elements that are not NaN."""

    low: float = -math.inf
    high: float = math.inf
    doubt: Doubt = Doubt.NONE
    is_mask: bool = False  # provably cast from bool
    is_fragile: bool = False  # an infinity on the way here turns a zero gradient into NaN
    is_blown_up: bool = False  # this graph's own maths may have made it infinite
    is_veiled: bool = False  # a NaN may have come through an operation that no mask gets past
    hides_a_pole: bool = False  # a logarithm on the way here lies behind an unknown operation


class Builder(Editor, ABC):
    """What a value needs of the view that it belongs to. View documents each method."""

    precision: torch.dtype | None

    @abstractmethod
    def __getitem__(self, node: Node) -> "Value": ...
    @abstractmethod
    def read(self, argument: Node | float | None, reader: Node) -> "Value": ...
    @abstractmethod
    def holder(self, value: "Value") -> Any: ...
    @abstractmethod
    def stable(self, node: Any) -> Any: ...
    @abstractmethod
    def emit(self, op: Op | str, *args: Any, **kwargs: Any) -> "Value": ...
    @abstractmethod
    def repeated(self, value: "Value", operand: "Value") -> "Value": ...
    @abstractmethod
    def declare(self, result: "Value", op: Op, *args: "Value", **params: Any) -> "Value": ...


@dataclass(eq=False, repr=False)
class Value(Expression):
    """An absent operand, such as a clamp's missing bound, is the constant None."""

    view: Builder
    op: Op
    args: tuple["Value", ...] = ()
    params: Params = field(default_factory=lambda: Params())
    example: torch.Tensor | None = None
    differentiable: bool = False
    # The first node that computed it, and each node that holds it with its storage's version.
    node: Node | None = None
    holders: list[tuple[Node, int]] = field(default_factory=list)
    # True if it is what a later write or a gradient hook made of `node`'s result.
    is_altered: bool = False
    bounds: Bounds = field(init=False)

    def apply(self, op: Op | str, *args: Any, **kwargs: Any) -> "Value":
        return self.view.emit(op, *args, **kwargs)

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
        while value.op is Op.CAST and (value.params.get("restores") or _widens(value)):
            value = value.args[0]
        return value

    def behind(self, *ops: Op) -> "Value":
        """The value behind any run of the given one-operand operations."""
        value = self.core
        while value.op in ops:
            value = value.args[0].core
        return value

    def cone(self, opens: Callable[["Value"], bool]) -> Iterator["Value"]:
        """The value and what lies behind it, each once, as far as `opens` allows."""
        pending, seen = [self.core], {self.core}
        for value in pending:
            yield value
            for arg in value.args if opens(value) else ():
                if arg.core not in seen:
                    seen.add(arg.core)
                    pending.append(arg.core)

    def disguised_as(self, plain: "Value") -> "Value":
        """Let later rules see a value that differs only in a zero's sign or in its last digit."""
        return self.view.declare(self, Op.CAST, plain, dtype=self.dtype, restores=self.op)


def _widens(cast: Value) -> bool:
    source, target = cast.args[0].dtype, cast.dtype
    if source is None or target is None:
        return False
    return source.is_floating_point and torch.promote_types(source, target) == target
