"""Works back from one NaN or inf in a result to the operation whose own operands were sound.

Which operand made an element bad is found by experiment: the operation runs again with some of its
bad operands replaced by ordinary numbers. So it needs no rule for any operation.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fusepass._torch import autograd
from fusepass.nonfinite.tape import Held, Record, Tape, is_spoiled, outcome, stored

Index = tuple[int, ...]
_ORDINARY = (0.5, 1.5)  # one of them is in the domain of every operation


@dataclass(frozen=True)
class Element:
    """One that an operation wrote."""

    record: Record
    slot: int
    index: Index

    @property
    def number(self) -> float:
        return number_in(self.record.results[self.slot].elements, self.index)


@dataclass(frozen=True)
class Arrival:
    """One that was bad before the recording began. `reader` is the first to have used it."""

    held: Held
    index: Index
    reader: Element | None


Birth = Element | Arrival


def number_in(tensor: Tensor, index: Index) -> float:
    return float((tensor.abs() if tensor.is_complex() else tensor)[index])


def first(mask: Tensor) -> Index | None:
    found = mask.flatten().to(torch.uint8).argmax() if mask.any() else None
    return None if found is None else _unravel(int(found), mask.shape)


def _unravel(position: int, shape: Any) -> Index:
    return tuple(position // math.prod(shape[d + 1 :]) % n for d, n in enumerate(shape))


def birth_of(tape: Tape, result: Tensor, is_a_loss: bool = False) -> Birth | None:
    """None if the result is finite but for infinities that were written on purpose."""
    if not is_spoiled(result):
        return None
    result = stored(result)
    held, search = Held.of(result), _Search(tape)
    with torch.no_grad():
        for kind in (result.isnan(), result.isinf() & (result.real > 0), result.isinf()):
            last = first(kind.flatten().flip(0))
            ends = [first(kind), last and _unravel(kind.numel() - 1 - last[0], kind.shape)]
            for index in dict.fromkeys(index for index in ends if index is not None):
                birth, is_intended = search.back_from(held, index, len(tape.records), None)
                if is_a_loss or not is_intended:
                    return birth
    return None


class _Search:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    def back_from(
        self, held: Held, index: Index, time: int, reader: Element | None
    ) -> tuple[Birth, bool]:
        """(the birth, whether the element is an infinity as somebody meant it)"""
        chain: list[Element] = []
        end: Birth
        while True:
            found = self.tape.writer(held.address(index), time)
            if found is None:
                end = Arrival(held, index, chain[-1] if chain else reader)
                number = number_in(held.elements, index)
                is_intended = number == -math.inf  # an additive mask
                break
            chain.append(end := Element(*found))
            causes = list(_causes(end))
            if not causes:
                number = end.number
                is_intended = math.isinf(number) and _writes_on_purpose(end.record)
                break
            time = end.record.time
            if causes[1:]:  # of two infinities that meet, one may be intended
                birth, is_intended = self.back_from(*causes[1], time, end)
                if not is_intended:
                    return birth, False
            held, index = causes[0]
        # An intended infinity is harmless until an operation makes NaN of it, or an infinite loss.
        nans = [link for link in chain if math.isnan(link.number)]
        flipped = [link for link in chain if link.number != number]
        if is_intended and nans:
            return nans[-1], False
        return flipped[-1] if is_intended and flipped else end, is_intended


def _writes_on_purpose(record: Record) -> bool:
    numbers = [x for x in tree_leaves(record.arguments) if isinstance(x, float)]
    if record.name == "log":  # of a mask
        x = record.operands[0].elements
        return bool(((x == 0) | (x == 1)).all() and x.any())
    return "lift_fresh" in record.name or any(map(math.isinf, numbers))


def _causes(element: Element) -> Iterator[tuple[Held, Index]]:
    """The bad operands that it needs to be bad: one NaN, or up to two of its infinities."""
    record = element.record
    spoiled = [held for held in record.operands if is_spoiled(held.elements)]
    if not spoiled or "lift_fresh" in record.name:
        return
    trial = _Trial(element, spoiled)
    if not trial.can_repeat:
        yield spoiled[0], first(~spoiled[0].elements.isfinite()) or ()
    elif trial.is_bad({}):
        return
    elif trial.is_bad(nans := {h: x.isnan() for h, x in trial.operands.items()}):
        yield trial.last_needed(nans)
    else:
        bad = {held: ~x.isfinite() for held, x in trial.operands.items()}
        orders = [bad, dict(reversed(bad.items()))][: len(bad)]
        yield from dict.fromkeys(map(trial.last_needed, orders))


class _Trial:
    """Runs an operation again. A pointwise one is run on the one element."""

    def __init__(self, element: Element, spoiled: list[Held]) -> None:
        self.element, operator = element, element.record.operator
        self.is_pointwise = torch.Tag.pointwise in getattr(operator, "tags", ())
        self.operands = {held: self._part(held) for held in spoiled}
        # A collective would wait for the other ranks.
        self.can_repeat = getattr(operator, "namespace", None) in ("aten", "fusepass")
        self.can_repeat &= self.can_repeat and self.is_bad(
            {h: torch.ones_like(x, dtype=torch.bool) for h, x in self.operands.items()}
        )

    def _own_index(self, held: Held) -> Index:
        index, shape = self.element.index, held.elements.shape
        return tuple(i % n for i, n in zip(index[len(index) - len(shape) :], shape, strict=True))

    def _part(self, held: Held) -> Tensor:
        x = held.elements
        return x[self._own_index(held)].reshape([1] * x.ndim) if self.is_pointwise else x

    def is_bad(self, kept: dict[Held, Tensor]) -> bool:
        """With only these of its bad operands."""
        return all(self._run(kept, ordinary) for ordinary in _ORDINARY)

    def _run(self, kept: dict[Held, Tensor], ordinary: float) -> bool:
        record = self.element.record
        written = tree_leaves(autograd.written_by(record.operator, *record.arguments))

        def operand(held: Held) -> Tensor:
            x = self._part(held)
            if held in self.operands:
                return torch.where(x.isfinite() | kept.get(held, False), x, ordinary)
            return x.clone() if held in written else x

        args, kwargs = tree_map_only(Held, operand, record.arguments)
        results = outcome(record.operator, args, kwargs, record.operator(*args, **kwargs))
        result = results[self.element.slot]
        return not result[... if self.is_pointwise else self.element.index].isfinite().all()

    def last_needed(self, masks: dict[Held, Tensor]) -> tuple[Held, Index]:
        """The element that completes the shortest run of them with which it is bad."""
        places = {held: mask.flatten().nonzero()[:, 0] for held, mask in masks.items()}

        def run_of(count: int) -> Iterator[tuple[Held, Tensor]]:
            for held, own in places.items():
                if count > 0 and len(own):
                    yield held, own[:count]
                count -= len(own)

        def is_enough(count: int) -> bool:
            kept = {
                held: masks[held]
                .new_zeros(masks[held].numel())
                .index_fill_(0, own, True)
                .view(masks[held].shape)
                for held, own in run_of(count)
            }
            return self.is_bad(kept)

        total = sum(map(len, places.values()))
        count = (
            1 if total == 1 or is_enough(1) else bisect_left(range(total), True, 2, key=is_enough)
        )
        *_, (held, own) = run_of(count)
        return held, self._own_index(held) if self.is_pointwise else _unravel(
            int(own[-1]), masks[held].shape
        )
