"""Works back from one NaN or inf in a result to the operation whose own operands were finite.

"Bad" means NaN or inf. To find which operand made an element bad, the operation runs again with
some bad operands replaced by ordinary numbers. So the search needs no rule for any operation.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fusepass._torch import autograd, ranks
from fusepass.nonfinite.tape import (
    Record,
    Snapshot,
    Tape,
    has_nan_or_inf,
    stored_values,
    written_tensors,
)

Index = tuple[int, ...]
_LAYERS, _BIASED = ("mm", "bmm", "mv", "dot", "convolution"), ("addmm", "baddbmm", "addmv")
_COPIES = ("_to_copy", "clone", "index", "index_select", "embedding", "cat", "stack")
_ORDINARY = (0.5, 1.5)  # one of them is in the domain of every operation


@dataclass(frozen=True)
class Element:
    """One element of the result number `slot` of a recorded operation."""

    record: Record
    slot: int
    index: Index

    @property
    def number(self) -> float:
        return number_in(self.record.results[self.slot].elements, self.index)


@dataclass(frozen=True)
class BadInput:
    """An element that was bad before the recording began. `reader` is the first to use it."""

    saved: Snapshot
    index: Index
    reader: Element | None
    readers: tuple[Element, ...] = ()  # that one and those that it led to, in order


Cause = Element | BadInput


def number_in(tensor: Tensor, index: Index) -> float:
    return float((tensor.abs() if tensor.is_complex() else tensor)[index])


def first(mask: Tensor) -> Index | None:
    found = mask.flatten().to(torch.uint8).argmax() if mask.any() else None
    return None if found is None else unravel(int(found), mask.shape)


def unravel(position: int, shape: Any) -> Index:
    return tuple(position // math.prod(shape[d + 1 :]) % n for d, n in enumerate(shape))


def find_cause(tape: Tape, result: Tensor, is_a_loss: bool = False) -> Cause | None:
    """None if the result is finite but for infinities that were written on purpose."""
    if not has_nan_or_inf(result):
        return None
    result = stored_values(ranks.local_of(result))
    saved = Snapshot.of(result)
    with torch.no_grad():
        for kind in (result.isnan(), result.isinf() & (result.real > 0), result.isinf()):
            last = first(kind.flatten().flip(0))
            ends = [first(kind), last and unravel(kind.numel() - 1 - last[0], kind.shape)]
            for index in dict.fromkeys(index for index in ends if index is not None):
                cause, is_intended = back_from(tape, saved, index, len(tape.records), None)
                if is_a_loss or not is_intended:
                    return cause
    return None


def back_from(
    tape: Tape, saved: Snapshot, index: Index, time: int, reader: Element | None
) -> tuple[Cause, bool]:
    """The element's cause, and whether it is an infinity that was written on purpose."""
    chain: list[Element] = []
    end: Cause
    while True:
        found = tape.writer(saved.address(index), time)
        if found is None:
            end = BadInput(saved, index, chain[-1] if chain else reader, tuple(chain[::-1]))
            number = number_in(saved.elements, index)
            is_intended = number == -math.inf and not _is_a_factor(chain)  # as a mask is
            if autograd.memory_of(saved.view) in tape.received:  # Only its sender can tell.
                is_intended &= all(link.number == number for link in chain)
            break
        chain.append(end := Element(*found))
        needed = list(_needed_operands(end))
        if not needed:
            number = end.number
            is_intended = math.isinf(number) and _writes_on_purpose(end.record)
            break
        time = end.record.time
        if len(needed) > 1:  # of two infinities that meet, one may be intended
            cause, is_intended = back_from(tape, *needed[1], time, end)
            if not is_intended:
                return cause, False
        saved, index = needed[0]
    # An intended infinity is harmless until an operation makes NaN of it, or an infinite loss.
    nans = [link for link in chain if math.isnan(link.number)]
    flipped = [link for link in chain if link.number != number]
    if is_intended and nans:
        return nans[-1], False
    return flipped[-1] if is_intended and flipped else end, is_intended


def _is_a_factor(chain: list[Element]) -> bool:
    """Whether a layer is the first to compute with it, and not as its bias."""
    for record in (link.record for link in reversed(chain)):
        if record.name in _BIASED:
            bias = record.operands[0].elements
            # A layer's own bias is a mask only for as long as its -inf stays that.
            is_spoiled = bias.ndim == 1 and chain[0].number != -math.inf
            return is_spoiled or not has_nan_or_inf(bias)
        if record.name not in _COPIES:
            return record.name in _LAYERS or "norm" in record.name
    return False


def _writes_on_purpose(record: Record) -> bool:
    numbers = [x for x in tree_leaves(record.arguments) if isinstance(x, float)]
    if record.name == "log":  # of a mask
        x = record.operands[0].elements
        return bool(((x == 0) | (x == 1)).all() and x.any())
    return "lift_fresh" in record.name or any(map(math.isinf, numbers))


def _needed_operands(element: Element) -> Iterator[tuple[Snapshot, Index]]:
    """The operands without which the element would be finite: one NaN, or up to two infs."""
    record = element.record
    bad_operands = [saved for saved in record.operands if has_nan_or_inf(saved.elements)]
    if not bad_operands or "lift_fresh" in record.name:
        return
    rerun = _Rerun(element, bad_operands)
    if not rerun.can_repeat:
        yield bad_operands[0], first(~bad_operands[0].elements.isfinite()) or ()
    elif rerun.is_bad({}):
        return
    elif rerun.is_bad(nans := {h: x.isnan() for h, x in rerun.operands.items()}):
        yield rerun.last_needed(nans)
    else:
        bad = {saved: ~x.isfinite() for saved, x in rerun.operands.items()}
        orders = [bad, dict(reversed(bad.items()))] if len(bad) > 1 else [bad]
        yield from dict.fromkeys(map(rerun.last_needed, orders))


class _Rerun:
    """Runs an operation again. A pointwise one is run on the one element."""

    def __init__(self, element: Element, bad_operands: list[Snapshot]) -> None:
        self.element, operator = element, element.record.operator
        self.is_pointwise = torch.Tag.pointwise in getattr(operator, "tags", ())
        self.operands = {saved: self._part(saved) for saved in bad_operands}
        # Any other operator may be a collective, which would wait for the other ranks.
        is_local = getattr(operator, "namespace", None) in ("aten", "fusepass")
        self.can_repeat = is_local and self.is_bad(
            {h: torch.ones_like(x, dtype=torch.bool) for h, x in self.operands.items()}
        )

    def _own_index(self, saved: Snapshot) -> Index:
        index, shape = self.element.index, saved.elements.shape
        return tuple(i % n for i, n in zip(index[len(index) - len(shape) :], shape, strict=True))

    def _part(self, saved: Snapshot) -> Tensor:
        x = saved.elements
        return x[self._own_index(saved)].reshape([1] * x.ndim) if self.is_pointwise else x

    def is_bad(self, kept: dict[Snapshot, Tensor]) -> bool:
        """Whether the element is still bad when only the `kept` operands stay bad."""
        return all(self._run(kept, ordinary) for ordinary in _ORDINARY)

    def _run(self, kept: dict[Snapshot, Tensor], ordinary: float) -> bool:
        record = self.element.record
        written = tree_leaves(autograd.written_by(record.operator, *record.arguments))

        def operand(saved: Snapshot) -> Tensor:
            x = self._part(saved)
            if saved in self.operands:
                return torch.where(x.isfinite() | kept.get(saved, False), x, ordinary)
            return x.clone() if saved in written else x

        args, kwargs = tree_map_only(Snapshot, operand, record.arguments)
        returned = record.operator(*args, **kwargs)
        result = written_tensors(record.operator, args, kwargs, returned)[self.element.slot]
        return not result[... if self.is_pointwise else self.element.index].isfinite().all()

    def last_needed(self, masks: dict[Snapshot, Tensor]) -> tuple[Snapshot, Index]:
        """Bisects for the fewest masked elements that make the result bad, and gives the last."""
        places = {saved: mask.flatten().nonzero()[:, 0] for saved, mask in masks.items()}

        def first_places(count: int) -> Iterator[tuple[Snapshot, Tensor]]:
            for saved, own in places.items():
                if count > 0 and len(own):
                    yield saved, own[:count]
                count -= len(own)

        def is_enough(count: int) -> bool:
            kept = {}
            for saved, own in first_places(count):
                flat = masks[saved].new_zeros(masks[saved].numel())
                kept[saved] = flat.index_fill_(0, own, True).view(masks[saved].shape)
            return self.is_bad(kept)

        total, count = sum(map(len, places.values())), 1
        if total != 1 and not is_enough(1):
            count = bisect_left(range(total), True, 2, key=is_enough)
        *_, (saved, own) = first_places(count)
        if self.is_pointwise:
            return saved, self._own_index(saved)
        return saved, unravel(int(own[-1]), masks[saved].shape)
