"""One recorded call, and its operands. No entry holds a tensor that another entry computed."""

import itertools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, ranks, storages
from fusepass.graph.source import Place
from fusepass.watching.functions import Facts, found_in

# Innermost first, with the offset of each instruction. Finding its line would take far longer.
Stack = list[tuple[CodeType, int]]
_serials = itertools.count()
_SAMPLED = 256  # elements


def current_stack() -> Stack:
    stack = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack


def places_of(stack: Stack) -> list[Place]:
    """Outermost first."""

    def line(code: CodeType, offset: int) -> int:
        lines = (line for start, end, line in code.co_lines() if start <= offset < end)
        return next(lines, None) or code.co_firstlineno

    return [(code.co_filename, line(code, offset)) for code, offset in reversed(stack)]


@dataclass(eq=False, slots=True)
class Entry:
    """Its results are the tensors that the call returns, and then those that it overwrites."""

    function: Callable[..., Any]
    facts: Facts
    args: Any  # with an operand in the place of each tensor
    kwargs: dict[str, Any]
    written: list["Operand"]
    stack: Stack
    grad_enabled: bool
    autocast: dict[str, torch.dtype]
    breaks: int  # how often a value had been read into Python before it
    random: dict[Any, Tensor] | None = None  # states by GPU index or generator; -1 is the CPU
    settings: ranks.Settings | None = None  # of DTensor
    returned: int = 0  # tensors
    is_a_tuple: bool = False
    is_opaque: bool = False  # It is a whole module, a compiled graph or an autograd.Function.
    is_deferred: bool = False  # It gave or took deferred logits, and so ran with repairs.
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def runs_python(self) -> bool:
        return self.is_opaque or self.facts.name == "register_hook"

    @property
    def operands(self) -> list["Operand"]:
        return found_in((self.args, self.kwargs), (Made, Given))


@dataclass(frozen=True, slots=True)
class Made:
    """An operand that an earlier entry gave."""

    entry: Entry
    index: int
    last_write: Entry | None  # to its memory, through any view


class Given:
    """An operand whose values are kept, such as a parameter, a batch, or an earlier step's result.
    If it has a `source`, a replay may follow a NaN or a gradient into that.
    """

    __slots__ = (
        "argument copy get identity is_leaf requires_grad sample source version __weakref__".split()
    )

    def __init__(self, tensor: Tensor, source: Made | None) -> None:
        self.get: Callable[[], Tensor | None] = lambda: tensor
        self.copy: Tensor | None = None  # made before the tensor was overwritten
        self.argument: tuple[type, int | str] | None = None  # of a model: its class, and which
        self.sample: Tensor | None = None
        self.version: int | None = autograd.version_of(tensor)  # None once it is overwritten
        self.identity, self.source = (id(tensor), self.version), source
        self.requires_grad = tensor.requires_grad
        self.is_leaf = not tensor.requires_grad or _is_a_leaf(tensor)

    def hold_weakly(self) -> None:
        if (tensor := self.get()) is not None:
            self.get, self.copy = weakref.ref(tensor), None

    def take_a_sample(self, tensor: Tensor) -> None:
        """NumPy may write to memory that it shares, and no version counter tells of it."""
        self.sample = _sample_of(tensor)

    def has_its_sample(self, tensor: Tensor) -> bool:
        return self.sample is None or self.sample.equal(_sample_of(tensor))


def _is_a_leaf(x: Tensor) -> bool:
    """Autograd refuses to say for a view that was made under no_grad, once its base is written."""
    try:
        return x.is_leaf
    except RuntimeError:
        return True


def _sample_of(x: Tensor) -> Tensor:
    """Some of its bytes, from all over."""
    with storages.without_subclass_dispatch():
        flat = x.as_strided([storages.last_position(x) - x.storage_offset() + 1], [1])
        return flat[:: len(flat) // _SAMPLED + 1].clone().view(torch.uint8)


Operand = Made | Given
