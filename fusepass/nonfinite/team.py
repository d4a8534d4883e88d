"""Lets the ranks that share a model's tensors tell each other what they have seen.

They meet in the process group's store. That adds no collective to the run, and a wait there can
end, so a rank that never comes does not hang the others.
"""

import json
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fusepass._torch import ranks
from fusepass.log import headline, warn_once

PATIENCE = timedelta(seconds=120)  # One rank may still be compiling.
_NOT_ALL_CAME = b"-"
_teams: dict[tuple[int, ...], "Team"] = {}

Message = tuple[str, Any]  # a topic, and anything that JSON can hold


class Team:
    def __init__(self, members: tuple[int, ...]) -> None:
        self.members, self.rank = members, dist.get_rank()
        self.has_split = False
        self._meetings = 0
        # A launcher's store outlives the workers that it restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._name = f"fusepass/{attempt}/{zlib.crc32(repr(members).encode())}"

    @staticmethod
    def behind(tensors: Iterable[Any]) -> "Team | None":
        """None if these tensors are this rank's alone, or the ranks have stopped meeting."""
        if not (dist.is_available() and dist.is_initialized()):
            return None
        members = ranks.ranks_behind(tensors)
        if len(members) < 2 or dist.get_rank() not in members or dist.get_backend() == "fake":
            return None
        if members not in _teams:
            _teams[members] = Team(members)
        return None if _teams[members].has_split else _teams[members]

    def meet(self, topic: str, value: Any) -> dict[int, Message]:
        """Each rank's message, or only this one's once the team has split."""
        if not self.has_split and dist.is_initialized():
            try:
                if (lines := self._all_lines(json.dumps([self.rank, topic, value]))) is not None:
                    return {rank: (about, x) for rank, about, x in sorted(map(json.loads, lines))}
                self._split("not all of them reached the same check")
            except RuntimeError as error:
                self._split(f"their store failed with {headline(error)}")
        return {self.rank: (topic, value)}

    def anyone(self, topic: str, is_so: object) -> bool:
        messages = self.meet(topic, bool(is_so)).values()
        if any(about != topic for about, _ in messages):
            self._split("they reached different checks")
            return bool(is_so)
        return any(value for _, value in messages)

    def _all_lines(self, line: str) -> list[bytes] | None:
        store, self._meetings = ranks.store(), self._meetings + 1
        lines, count, outcome = self._keys(self._meetings)
        store.append(lines, line + "\n")
        if store.add(count, 1) == len(self.members):
            for key in self._keys(self._meetings - 1):  # Everyone has read them by now.
                store.delete_key(key)
            proposed = store.get(lines)
        else:
            with suppress(RuntimeError):
                store.wait([outcome], PATIENCE)
            proposed = _NOT_ALL_CAME
        # The first proposal stands, so a rank that comes late learns that the others have left.
        found = store.compare_set(outcome, "", proposed)
        return None if found == _NOT_ALL_CAME else list(found.splitlines())

    def _keys(self, meeting: int) -> list[str]:
        return [f"{self._name}/{meeting}/{part}" for part in ("lines", "count", "outcome")]

    def _split(self, why: str) -> None:
        self.has_split = True
        warn_once("team", f"each rank is watched alone from here on, as {why}")


def anyone(team: Team | None, topic: str, is_so: object) -> bool:
    """Whether it is so on any rank. All of them must ask, and they then take the same branch."""
    return team.anyone(topic, is_so) if team else bool(is_so)
