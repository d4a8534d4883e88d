"""What the last few steps computed, kept so that any part of it can be computed again.

A tensor keeps the entry that gave it alive, and an entry those of its operands. So what a script
drops is forgotten at once. History is cut into periods, such as steps. A tensor that is read in a
later period than its own is kept by its values, which lets old periods go.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, ranks, storages
from fusepass.watching.entries import Entry, Given, Made, Operand, Stack, current_stack
from fusepass.watching.functions import Facts

_PERIODS = 5  # A GAN's generator may be differentiated three periods after its forward.
_SMALL = 1 << 20  # bytes. A tensor up to this size is copied before it is overwritten.
_MOST_COPIED = 16 << 20  # bytes of those in one period
# A period ends by itself beyond these, for code that has no steps.
_MOST_ENTRIES, _MOST_KEPT, _MOST_KEPT_WITHOUT_GRADIENTS = 50_000, 1 << 30, 32 << 20


@dataclass(eq=False, slots=True)
class _Memory:
    """What a recorded result shares with its views."""

    version: int  # after the last write that was recorded
    is_borrowed: bool  # from a given tensor
    last_write: Entry | None = None
    is_released: bool = False  # It has had a write that no replay could repeat.


@dataclass(eq=False, slots=True)
class _Result:
    get: Callable[[], Tensor | None]
    entry: Entry
    index: int
    memory: _Memory
    is_kept: bool = False  # by its values, since the entry may no longer give them
    counts_writes: bool = True  # The result of `.data` has a version counter of its own.

    @property
    def operand(self) -> Made:
        return Made(self.entry, self.index, self.memory.last_write)


@dataclass(eq=False)
class Period:
    """Tensors are found by their id, and storages by their address."""

    results: dict[int, _Result] = field(default_factory=dict)
    givens: dict[int, weakref.ref[Given]] = field(default_factory=dict)
    on_storage: dict[int, list[weakref.ref[Given]]] = field(default_factory=dict)
    all_givens: list[weakref.ref[Given]] = field(default_factory=list)
    writers: dict[int, tuple[weakref.ref[Any], str, Stack]] = field(default_factory=dict)
    last_written: dict[int, Made] = field(default_factory=dict)  # through any alias, as `.data`
    gathers: dict[Given, Made] = field(default_factory=dict)  # of each of FSDP's shards
    entries: int = 0
    kept_bytes: int = 0
    copied_bytes: int = 0
    has_gradients: bool = False

    def live_givens(self) -> list[Given]:
        return [given for ref in self.all_givens if (given := ref()) is not None]


def is_small(x: Tensor) -> bool:
    return x.numel() * x.element_size() <= _SMALL


class History:
    """Call its methods with torch functions off."""

    def __init__(self) -> None:
        self.now = Period()
        self._periods = deque([self.now])  # the latest first
        # The parameters' gradients by id, with their versions when they were last found finite.
        self.gradients: dict[int, int] = {}
        self.arguments: dict[int, tuple[type, int | str]] = {}  # of the model that is running

    def cut(self) -> None:
        """Starts a new period. Earlier ones keep no large tensor alive."""
        if not self.now.entries:
            return
        for given in self.now.live_givens():
            if (tensor := given.get()) is not None and not is_small(tensor):
                given.hold_weakly()
        self.now = Period()
        self._periods.appendleft(self.now)
        if len(self._periods) > _PERIODS:
            oldest = self._periods.pop()
            for given in oldest.live_givens():
                given.source = None
            oldest.results.clear()
            oldest.last_written.clear()

    def clear(self) -> None:
        for period in self._periods:
            period.results.clear()
        self.now = Period()
        self._periods = deque([self.now])

    def operand(self, x: Tensor) -> Operand:
        result = self.now.results.get(id(x))
        if result is not None and _is_as_recorded(result, x):
            return result.operand
        if (shard := ranks.shard_behind(x)) is not None:
            return self._gathered(x, self._given(shard))
        return self._given(x)

    def _gathered(self, x: Tensor, shard: Given) -> Made:
        """FSDP frees a whole parameter after each use, so a replay gathers it from its shard."""
        if shard not in self.now.gathers:
            args = (shard, x.dtype, ranks.mesh_of(x))
            entry = Entry(ranks.gathered, Facts(""), args, {}, [], current_stack(), True, {}, 0)
            entry.returned, self.now.gathers[shard] = 1, Made(entry, 0, None)
        return self.now.gathers[shard]

    def _given(self, x: Tensor) -> Given:
        now, key = self.now, id(x)
        given = ref() if (ref := now.givens.get(key)) else None
        if given is not None and given.get() is x and given.version == autograd.version_of(x):
            return given
        address = storages.address(x)
        sources = [each.results[key].operand for each in self._periods if key in each.results]
        sources += filter(None, (each.last_written.get(address) for each in self._periods))
        given = Given(x, max(sources, key=lambda made: made.entry.serial, default=None))
        given.argument = self.arguments.get(key)
        now.givens[key] = ref = weakref.ref(given)
        is_data = not (x.requires_grad or isinstance(x, torch.nn.Parameter))
        if is_data and storages.is_shared_outside_torch(x):
            del now.givens[key]  # It may have changed by the time that it is read again.
            if is_small(x):
                given.copy = storages.unseen_copy(x)
            else:
                given.take_a_sample(x)
        now.all_givens.append(ref)
        now.on_storage.setdefault(address, []).append(ref)
        if key in self.gradients and not is_small(x):  # They must not outlive zero_grad.
            given.hold_weakly()
        elif is_data:
            now.kept_bytes += x.numel() * x.element_size()
        return given

    def before_writing(self, x: Tensor, is_needed: bool) -> Operand | None:
        """The operand for a tensor that is about to be overwritten. None if it is not recorded and
        is too large to copy, unless the write `is_needed` for a gradient.
        """
        result = self.now.results.get(id(x))
        is_recorded = result is not None and _is_as_recorded(result, x)
        if result is not None and is_recorded and not result.memory.is_borrowed:
            self.preserve(x)
            return result.operand
        given = self._given(x) if is_needed or is_small(x) else None
        self.preserve(x, given if is_needed else None)
        return given if given is not None and given.copy is not None else None

    def preserve(self, x: Tensor, at_any_size: Given | None = None) -> None:
        """Copies what earlier entries read of this tensor's storage, or notes that it is lost."""
        address = storages.address(x)
        for ref in [ref for each in self._periods for ref in each.on_storage.pop(address, ())]:
            given = ref()
            if given is None or (tensor := given.get()) is None:
                continue
            fits = is_small(tensor) and self.now.copied_bytes < _MOST_COPIED
            is_intact = given.copy is None and given.version == autograd.version_of(tensor)
            if is_intact and (fits or given is at_any_size):
                given.copy = storages.unseen_copy(tensor)
                self.now.copied_bytes += tensor.numel() * tensor.element_size()
            given.version = None

    def note_writer(self, x: Tensor, name: str, stack: Stack) -> None:
        if address := storages.address(x):
            self.now.writers[address] = (weakref.ref(x.untyped_storage()), name, stack)

    def forget_writers(self, tensors: list[Tensor]) -> None:
        """Before a write that is not recorded."""
        addresses = set(map(storages.address, tensors))
        ids = set(map(id, tensors))
        for period in self._periods:
            for key in ids.intersection(period.results):
                del period.results[key]
            for address in addresses.intersection(period.writers):
                del period.writers[address]
                period.last_written.pop(address, None)

    def last_writer(self, x: Tensor) -> tuple[str, Stack] | None:
        """The call that last overwrote a tensor which was kept by its values."""
        found = (period.writers.get(storages.address(x)) for period in self._periods)
        storage, name, stack = next(filter(None, found), (lambda: None, "", []))
        return (name, stack) if storage() is not None else None

    def has_changed(self, x: Tensor) -> bool:
        """Whether this period computed the tensor, or wrote to it."""
        return id(x) in self.now.results or storages.address(x) in self.now.writers

    def note_assigned(self, x: Tensor, value: Tensor) -> None:
        """For `x.data = value`."""
        if result := self.now.results.get(id(value)):
            self._hold(x, result.entry, result.index, result.memory).is_kept = True

    def release(self, x: Tensor) -> None:
        """From here on the tensor is kept by its values."""
        self.now.givens.pop(id(x), None)
        if result := self.now.results.get(id(x)):
            result.is_kept = True

    def release_aliases(self, x: Tensor) -> None:
        """Before such a write. All that shares the tensor's memory is then kept by its values."""
        self.preserve(x)
        if result := self.now.results.get(id(x)):
            result.memory.is_released = True

    def add(
        self, entry: Entry, operands: list[Tensor], returned: list[Tensor], written: list[Tensor]
    ) -> None:
        now = self.now
        for index, x in enumerate(returned):
            if not any(x is operand for operand in operands):
                self._add_returned(entry, index, x, operands)
        for index, (x, operand) in enumerate(zip(written, entry.written, strict=True)):
            if isinstance(operand, Given):
                memory = _Memory(autograd.version_of(x), is_borrowed=True)
                self._hold(x, entry, len(returned) + index, memory).is_kept = True
                now.givens.pop(id(x), None)
                if address := storages.address(x):
                    now.last_written[address] = Made(entry, len(returned) + index, None)
            elif result := now.results.get(id(x)):
                result.memory.last_write = entry
                if result.counts_writes:
                    result.memory.version = autograd.version_of(x)
        now.entries += 1
        most_kept = _MOST_KEPT if now.has_gradients else _MOST_KEPT_WITHOUT_GRADIENTS
        if now.entries > _MOST_ENTRIES or now.kept_bytes > most_kept:
            self.cut()

    def _add_returned(self, entry: Entry, index: int, x: Tensor, operands: list[Tensor]) -> None:
        address = storages.address(x)
        base = next((y for y in operands if address and storages.address(y) == address), None)
        of_base = None if base is None else self.now.results.get(id(base))
        self.now.has_gradients |= x.requires_grad
        if base is not None and of_base is not None and _is_as_recorded(of_base, base):
            counts = of_base.counts_writes and entry.facts.name != "data"
            self._hold(x, entry, index, of_base.memory).counts_writes = counts
        elif base is None or (entry.grad_enabled and base.requires_grad and _is_linked(entry)):
            self._hold(x, entry, index, _Memory(autograd.version_of(x), base is not None))
        elif any(id(base) in period.results for period in self._periods):
            # Any other view of a given tensor is given too. This one may lead to a NaN's origin.
            self._hold(x, entry, index, _Memory(0, is_borrowed=True)).is_kept = True

    def _hold(self, x: Tensor, entry: Entry, index: int, memory: _Memory) -> _Result:
        results, key = self.now.results, id(x)
        get = weakref.ref(x, lambda _: results.pop(key, None))
        result = results[key] = _Result(get, entry, index, memory)
        return result


def _is_as_recorded(result: _Result, x: Tensor) -> bool:
    is_unchanged = not result.counts_writes or result.memory.version == autograd.version_of(x)
    return is_unchanged and not result.is_kept and not result.memory.is_released


def _is_linked(entry: Entry) -> bool:
    return entry.facts.name not in ("detach", "data")
