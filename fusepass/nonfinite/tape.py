"""Records the operations that read or write a NaN or inf, forward and backward.

Elements are identified by their address in memory, so views and in-place writes need no rules.
"""

import inspect
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves, tree_map_only

from fusepass._torch import autograd, ranks
from fusepass.graph import source
from fusepass.graph.source import Place
from fusepass.nonfinite.lineage import Lineage, Step

_CHECKPOINT = checkpoint.__file__
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


@dataclass(frozen=True)
class Site:
    """An operation as the user wrote it, with its stack, outermost frame first."""

    op: str
    stack: list[Place]
    is_in_a_backward: bool = False  # The line is that of a custom backward or a hook.


@dataclass(eq=False)
class Snapshot:
    """`view` locates a tensor in memory. `elements` keeps its values, even once overwritten."""

    view: Tensor
    elements: Tensor

    @staticmethod
    def of(tensor: Tensor) -> "Snapshot":
        return Snapshot(tensor.detach(), tensor.detach())

    def address(self, index: tuple[int, ...]) -> tuple[int, int]:
        steps = sum(i * stride for i, stride in zip(index, self.view.stride(), strict=True))
        return autograd.memory_of(self.view), int(self.view.storage_offset()) + steps

    def index(self, address: tuple[int, int]) -> tuple[int, ...] | None:
        """The index of the element at an address. Tensors that are written never self-overlap."""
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
    arguments: Any  # (args, kwargs), with each tensor as a Snapshot
    results: list[Snapshot]
    site: Site
    is_backward: bool
    step: Step
    forward: Step | None  # the operation whose gradient this one helps to compute

    @property
    def name(self) -> str:
        return op_name(self.operator)

    @property
    def operands(self) -> list[Snapshot]:
        return [x for x in tree_leaves(self.arguments) if isinstance(x, Snapshot)]


def op_name(func: Any) -> str:
    """The name without its overload, such as "add" for aten.add.Tensor."""
    return str(getattr(func, "__name__", func)).partition(".")[0]


def is_readable(x: object) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and isinstance(x, Tensor)
    return is_plain and x.layout == torch.strided and not x.is_meta and not x.is_nested  # type: ignore[attr-defined]


def stored_values(x: Any) -> Any:
    """The elements that a sparse tensor stores. Anything else is returned as it is."""
    if not isinstance(x, Tensor) or x.layout not in _SPARSE:
        return x
    return x._values() if x.layout == torch.sparse_coo else x.detach().values()


def has_nan_or_inf(x: Any) -> bool:
    """Of a DTensor, it reads this rank's part."""
    x = stored_values(ranks.local_of(x))
    if not is_readable(x) or not (x.is_floating_point() or x.is_complex()) or not x.numel():
        return False
    return x.element_size() > 1 and not x.sum().isfinite() and not x.isfinite().all()


def is_bad_result(x: Any) -> bool:
    """An infinity among many elements may be a mask, but one that stands alone is a loss."""
    return has_nan_or_inf(x) and (x.numel() == 1 or bool(x.isnan().any()))


def written_tensors(operator: Any, args: Any, kwargs: Any, result: Any) -> list[Tensor]:
    """What an operation has written, in a fixed order."""
    found = tree_leaves((autograd.written_by(operator, args, kwargs), result))
    return list(filter(is_readable, map(stored_values, found)))


class Tape(autograd.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.site: Site | None = None
        self._replaying_frame: FrameType | None = None
        self.called_function: str | None = None
        self.records: list[Record] = []
        self.received: set[int] = set()  # the memory in which collectives have left a NaN or inf
        self._writers: dict[int, list[Record]] = defaultdict(list)
        self._not_yet_copied: dict[int, list[Snapshot]] = defaultdict(list)
        self._forward_sites: dict[int, Site] = {}
        self._lineage = Lineage()
        self._forward_steps: dict[int, Step] = {}
        self.holds_a_gradient = False  # whether a backward has run with create_graph=True

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _CalledFunctions(self), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, running = kwargs or {}, autograd.running_node()
        inner = self._inner_frames() if running is not None or self.site else []
        # A checkpoint runs its forward again within the backward.
        is_backward = running is not None and not any(file == _CHECKPOINT for file, _ in inner)
        own = [p for p in inner if not (source.is_machinery(p[0]) or p[0].startswith("<"))]
        site = self._forward_sites.get(running or -1) if is_backward else None
        if is_backward and own:
            site = Site(op_name(func), [*(site.stack if site else ()), *own], True)
        site = site or self._current_site(func, own)
        node = autograd.latest_node()
        has_a_new_node = node not in self._forward_sites
        if not is_backward or torch.is_grad_enabled():  # A gradient may be differentiated too.
            self._forward_sites.setdefault(node, site)
        written = written_tensors(func, args, kwargs, None)
        arguments = tree_map_only(Tensor, self._snapshot, (args, kwargs))
        given = [x for x in tree_leaves(arguments) if isinstance(x, Snapshot)]
        for memory in map(autograd.memory_of, written):  # copy what is about to be overwritten
            for saved in self._not_yet_copied.pop(memory, []) + given:
                if autograd.memory_of(saved.view) == memory:
                    saved.elements = saved.elements.clone()
        result = func(*args, **kwargs)
        seen = {autograd.memory_of(saved.view) for saved in given}
        results = written_tensors(func, args, kwargs, result)
        is_a_view = not written and all(autograd.memory_of(x) in seen for x in results)
        self.holds_a_gradient |= is_backward and torch.is_grad_enabled()
        if not results or (is_a_view and "lift_fresh" not in str(func)):
            return result
        operands = [saved.view for saved in given]
        step = self._lineage.add(op_name(func), args, operands, results, site.stack, is_backward)
        if not is_backward and has_a_new_node:
            self._forward_steps[node] = step
        if any(map(has_nan_or_inf, results)):
            is_sparse = any(stored_values(x) is not x for x in tree_leaves((args, kwargs, result)))
            # The operator cannot run again on stored elements alone, so only its name is kept.
            operator = op_name(func) if is_sparse else func
            snapshots = list(map(Snapshot.of, results))
            forward = self._forward_steps.get(running or 0) if is_backward else None
            record = Record(
                len(self.records), operator, arguments, snapshots, site, is_backward, step, forward
            )
            self.records.append(record)
            for saved in record.results:
                self._writers[autograd.memory_of(saved.view)].append(record)
            for saved in given + record.results:
                self._not_yet_copied[autograd.memory_of(saved.view)].append(saved)
        return result

    @staticmethod
    def _snapshot(tensor: Tensor) -> Snapshot | Tensor:
        elements = stored_values(tensor)
        return Snapshot.of(elements) if is_readable(elements) else tensor

    def _inner_frames(self) -> list[Place]:
        """Of the Python that autograd's engine, or a replay, has called. Outermost first."""
        found = []
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame.f_code is autograd.ENGINE_CODE or frame is self._replaying_frame:
                break
            found.append((frame.f_code.co_filename, line))
        return found[::-1]

    def _current_site(self, func: Any, inner: list[Place]) -> Site:
        op = self.called_function or op_name(func)
        if self.site:
            is_inside = bool(inner) and (self._replaying_frame or autograd.running_node())
            stack = [*self.site.stack, *inner] if is_inside else self.site.stack
            return Site(op if is_inside else self.site.op or op, stack)
        return Site(op, current_stack())

    @contextmanager
    def at(self, site: Site) -> Iterator[None]:
        """Attributes operations to `site`, for a replay, where Python's stack is no help."""
        self.site, first = site, autograd.latest_node() + 1
        self._replaying_frame = sys._getframe(2)  # The frame between is contextlib's.
        try:
            yield
        finally:
            self._replaying_frame = None
        for number in range(first, autograd.latest_node() + 1):  # those of an autograd.Function
            self._forward_sites.setdefault(number, site)
        self.site = Site("", [])

    def last_writer(self, x: Tensor) -> Record | None:
        """The last operation that left a NaN or inf in the tensor's memory."""
        return next(reversed(self._writers[autograd.memory_of(x)]), None)

    def writer(self, address: tuple[int, int], before: int) -> tuple[Record, int, Any] | None:
        """The operation that last wrote there, which of its results, and the index in that."""
        for record in reversed(self._writers[address[0]]):
            for slot, saved in enumerate(record.results if record.time < before else ()):
                is_there = autograd.memory_of(saved.view) == address[0]
                if is_there and (index := saved.index(address)) is not None:
                    return record, slot, index
        return None


def function_site(op: str, fn: Any) -> Site:
    """The first line of a function, or of a module's forward."""
    code = getattr(inspect.unwrap(getattr(fn, "forward", fn)), "__code__", None)
    return Site(op, [(code.co_filename, code.co_firstlineno)] if code else [])


def current_stack() -> list[Place]:
    frames = traceback.walk_stack(sys._getframe())
    return [(frame.f_code.co_filename, line) for frame, line in frames][::-1]


class _CalledFunctions(TorchFunctionMode):
    """Notes the function that the user called, such as cross_entropy for nll_loss_forward."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op_name(func).strip("_")
        self.tape.called_function = None if name in ("backward", "grad", "get") else name
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.tape.called_function = None
