"""Records the operations that read or write a NaN or inf, forward and backward.

Elements are known by their place in memory, so views and in-place writes need no rules.
"""

import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fusepass._torch import autograd
from fusepass.graph.source import Place

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


@dataclass(frozen=True)
class Site:
    """An operation as the user wrote it, with its stack, outermost frame first."""

    op: str
    stack: list[Place]


@dataclass(eq=False)
class Held:
    """A tensor where it lay, and its elements as they were."""

    view: Tensor
    elements: Tensor

    @staticmethod
    def of(tensor: Tensor) -> "Held":
        return Held(tensor.detach(), tensor.detach())

    def address(self, index: tuple[int, ...]) -> tuple[int, int]:
        steps = sum(i * stride for i, stride in zip(index, self.view.stride(), strict=True))
        return autograd.memory_of(self.view), int(self.view.storage_offset()) + steps

    def index(self, address: tuple[int, int]) -> tuple[int, ...] | None:
        """Of the element at that address. Nothing writes to a tensor that overlaps itself."""
        rest, index = address[1] - int(self.view.storage_offset()), [0] * self.view.ndim
        for dim in sorted(range(self.view.ndim), key=self.view.stride, reverse=True):
            if self.view.size(dim) > 1 and self.view.stride(dim) and rest > 0:
                index[dim] = min(rest // self.view.stride(dim), self.view.size(dim) - 1)
                rest -= index[dim] * self.view.stride(dim)
        return tuple(index) if rest == 0 and self.view.numel() else None


@dataclass(eq=False)
class Record:
    time: int
    operator: Any
    arguments: Any  # (args, kwargs), with each tensor held
    results: list[Held]
    site: Site
    is_backward: bool

    @property
    def name(self) -> str:
        return str(getattr(self.operator, "__name__", self.operator)).partition(".")[0]

    @property
    def operands(self) -> list[Held]:
        return [x for x in tree_leaves(self.arguments) if isinstance(x, Held)]


def is_readable(x: object) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and isinstance(x, Tensor)
    return is_plain and x.layout == torch.strided and not x.is_meta and not x.is_nested  # type: ignore[attr-defined]


def stored(x: Any) -> Any:
    """The elements that a sparse tensor stores. Anything else is returned as it is."""
    if not isinstance(x, Tensor) or x.layout not in _SPARSE:
        return x
    return x._values() if x.layout == torch.sparse_coo else x.detach().values()


def is_spoiled(x: Any) -> bool:
    x = stored(x)
    if not is_readable(x) or not (x.is_floating_point() or x.is_complex()) or not x.numel():
        return False
    return x.element_size() > 1 and not x.sum().isfinite() and not x.isfinite().all()


def outcome(operator: Any, args: Any, kwargs: Any, result: Any) -> list[Tensor]:
    """What an operation has written, in a fixed order."""
    found = tree_leaves((autograd.written_by(operator, args, kwargs), result))
    return list(filter(is_readable, map(stored, found)))


class Tape(autograd.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.site: Site | None = None
        self.spelling: str | None = None
        self.records: list[Record] = []
        self._writers: dict[int, list[Record]] = defaultdict(list)
        self._unchanged: dict[int, list[Held]] = defaultdict(list)
        self._forward_sites: dict[int, Site] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _Spellings(self), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, running = kwargs or {}, autograd.running_node()
        # A checkpoint runs its forward again within the backward.
        is_backward = running is not None and not torch.is_grad_enabled()
        site = self._forward_sites.get(running or -1) if is_backward else None
        site = site or self._here(func)
        if not is_backward:
            self._forward_sites.setdefault(autograd.latest_node(), site)
        written = outcome(func, args, kwargs, None)
        arguments = tree_map_only(Tensor, self._hold, (args, kwargs))
        given = [x for x in tree_leaves(arguments) if isinstance(x, Held)]
        for memory in map(autograd.memory_of, written):
            for held in self._unchanged.pop(memory, []) + given:
                if autograd.memory_of(held.view) == memory:
                    held.elements = held.elements.clone()
        result = func(*args, **kwargs)
        seen = {autograd.memory_of(held.view) for held in given}
        results = outcome(func, args, kwargs, result)
        is_a_view = not written and all(autograd.memory_of(x) in seen for x in results)
        if (not is_a_view or "lift_fresh" in str(func)) and any(map(is_spoiled, results)):
            is_sparse = any(stored(x) is not x for x in tree_leaves((args, kwargs, result)))
            # The operator cannot run again on stored elements alone, so only its name is kept.
            operator = str(getattr(func, "__name__", func)) if is_sparse else func
            record = Record(
                len(self.records),
                operator,
                arguments,
                list(map(Held.of, results)),
                site,
                is_backward,
            )
            self.records.append(record)
            for held in record.results:
                self._writers[autograd.memory_of(held.view)].append(record)
            for held in given + record.results:
                self._unchanged[autograd.memory_of(held.view)].append(held)
        return result

    @staticmethod
    def _hold(tensor: Tensor) -> Held | Tensor:
        elements = stored(tensor)
        return Held.of(elements) if is_readable(elements) else tensor

    def _here(self, func: Any) -> Site:
        op = self.spelling or str(getattr(func, "__name__", func)).partition(".")[0]
        if self.site:
            return Site(self.site.op or op, self.site.stack)
        return Site(op, current_stack())

    @contextmanager
    def at(self, site: Site) -> Iterator[None]:
        """For a caller who knows the line better than Python's stack does."""
        self.site, first = site, autograd.latest_node() + 1
        yield
        for number in range(first, autograd.latest_node() + 1):  # those of an autograd.Function
            self._forward_sites.setdefault(number, site)
        self.site = Site("", [])

    def writer(self, address: tuple[int, int], before: int) -> tuple[Record, int, Any] | None:
        """(the operation that last wrote there, which of its results, the index in that)"""
        for record in reversed(self._writers[address[0]]):
            for slot, held in enumerate(record.results if record.time < before else ()):
                is_there = autograd.memory_of(held.view) == address[0]
                if is_there and (index := held.index(address)) is not None:
                    return record, slot, index
        return None


def current_stack() -> list[Place]:
    frames = traceback.walk_stack(sys._getframe())
    return [(frame.f_code.co_filename, line) for frame, line in frames][::-1]


class _Spellings(TorchFunctionMode):
    """So that an origin is in cross_entropy, and not in nll_loss_forward."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = str(getattr(func, "__name__", "")).partition(".")[0].strip("_")
        self.tape.spelling = None if name in ("backward", "grad", "get") else name
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.tape.spelling = None
