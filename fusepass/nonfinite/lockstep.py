"""Lets a replay make a collective only when every rank is about to make the same one."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusepass._torch import autograd, fakes, ranks
from fusepass.graph import source
from fusepass.nonfinite.tape import Snapshot, Tape, has_nan_or_inf, is_readable, op_name
from fusepass.nonfinite.team import Team

FOLLOWED = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
OUT_OF_STEP = "the ranks' replays do not make the same collectives"


class CannotReplay(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Collective:
    """Its tensors are kept only if they hold a NaN or inf."""

    name: str
    group: list[int]
    time: int  # on the tape
    sent: Snapshot | None
    received: Snapshot | None

    def position_sent(self, sender: int, receiver: int, position: int) -> int | None:
        """Which of the sender's elements went into that one of the receiver's, if any did."""
        if self.sent is None or receiver not in self.group:
            return None
        size = math.prod(self.sent.view.shape)
        if self.name == "all_gather_into_tensor":
            return position % size if self.group[position // size] == sender else None
        if self.name == "reduce_scatter_tensor":
            return self.group.index(receiver) * size // len(self.group) + position
        return position


class Lockstep(autograd.DispatchMode):
    """Enter it last. The modes beneath it then see the operators on this rank's part of a DTensor,
    and no collective.
    """

    supports_higher_order_operators = True

    def __init__(self, tape: Tape, team: Team | None) -> None:
        super().__init__()
        self.tape, self.team = tape, team
        self.collectives: list[Collective] = []  # in the same order on every rank
        self._refusal = "" if team else "it talks to other ranks, which are not replaying it"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(ranks.is_a_wrapper, types)):
            return NotImplemented
        # DTensor works out shapes on fake tensors.
        if not ranks.is_a_collective(func) or fakes.is_tracing():
            return func(*args, **kwargs or {})
        with autograd.without_dispatch_modes():
            name, sent, group = op_name(func), args[0], ranks.group_of(func, args)
            line = source.innermost(self.tape.site.stack if self.tape.site else [])[1]
            self._agree(name, group, sent, line)
            result = ranks.waited_for(func(*args, **kwargs or {}))
            assert group is not None
            time, received = len(self.tape.records), _if_bad(result)
            self.collectives.append(Collective(name, group, time, _if_bad(sent), received))
            if received:
                self.tape.received.add(autograd.memory_of(result))
        return result

    def anyone(self, is_so: bool) -> bool:
        """For a branch within a replay. Like a collective, it fails if a rank has dropped out."""
        if self.team is None:
            return is_so
        if not self._refusal:
            messages = self.team.meet("a branch", is_so).values()
            if not self.team.has_split and all(topic == "a branch" for topic, _ in messages):
                return any(value for _, value in messages)
            self._refusal = OUT_OF_STEP
        raise CannotReplay(self._refusal)

    def _agree(self, name: str, group: list[int] | None, sent: Any, line: int) -> None:
        """A rank that refuses once never asks again, so the others' next question fails too."""
        team = self.team
        if team and not self._refusal:
            if group is None or not is_readable(sent) or not set(group) <= set(team.members):
                self._refusal = f"it holds a collective that the watch cannot repeat, {name}"
        if team and group and not self._refusal:
            size = sent.numel() if name in FOLLOWED else None
            messages = team.meet(f"{name} at line {line}", [group, size, str(sent.dtype)])
            is_agreed = not team.has_split and all(
                topic == messages[team.rank][0] for topic, _ in messages.values()
            )
            # Each rank checks every group, so that all come to the same decision.
            if not is_agreed or any(
                messages.get(peer) != each for each in messages.values() for peer in each[1][0]
            ):
                self._refusal = OUT_OF_STEP
        if self._refusal:
            raise CannotReplay(self._refusal)


def _if_bad(x: Tensor) -> Snapshot | None:
    return Snapshot(x.detach(), x.detach().clone()) if has_nan_or_inf(x) else None
