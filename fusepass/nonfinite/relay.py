"""Follows a NaN or inf back from rank to rank, through the collectives of a replay that all ranks
have run. Each searches its own tape, and all end with the same answer.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from fusepass._torch import autograd
from fusepass.graph import source
from fusepass.log import headline, logger
from fusepass.nonfinite.lockstep import FOLLOWED, OUT_OF_STEP, CannotReplay, Lockstep
from fusepass.nonfinite.search import BadInput, Cause, back_from, number_in, unravel
from fusepass.nonfinite.team import Team
from fusepass.reporting.findings import Origin

_TOPIC = "a lead"
# The kinds of lead, from the one that says most.
_BORN, _RECEIVED, _CAME_IN, _MAY_BE_HARMLESS, _INTENDED, _FAILED, _FAILED_TOO = range(7)


@dataclass(frozen=True)
class Answer:
    origin: Origin
    flags: dict[str, bool] = field(default_factory=dict)  # whatever else all ranks must know
    is_intended: bool = False  # It is an infinity that another rank wrote on purpose.
    may_be_harmless: bool = False  # as a batch with no targets is, so another rank's NaN goes first


Describe = Callable[[Cause], Answer]


def why_it_failed(error: Exception) -> str:
    return str(error) if isinstance(error, CannotReplay) else f"that fails with {headline(error)}"


class Relay:
    """Every rank of the team must call `answer`, even if its own replay has failed."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self._lockstep: Lockstep | None = None
        self._describe: Describe | None = None

    def answer(
        self, search: Callable[[], tuple[Lockstep, Cause | Answer | None, Describe]]
    ) -> Answer | None:
        """`search` replays the step and gives this rank's cause. None if no rank has one."""

        def own_lead() -> Any:
            self._lockstep, cause, self._describe = search()
            return cause and self._lead(cause)

        lead, first_nan, reader = self._best(own_lead), None, dict[str, Any]()
        while lead and lead["kind"] == _RECEIVED:
            asked, first_nan, reader = (
                lead,
                lead["first_nan"] or first_nan,
                lead["reader"] or reader,
            )
            lead = self._best(partial(self._lead_from_what_was_sent, asked))
            if lead is None:
                raise CannotReplay(f"it first shows in the result of {asked['name']}")
            if lead["kind"] == _INTENDED and first_nan:
                lead = first_nan
        if lead and lead["kind"] >= _FAILED:
            raise CannotReplay(lead["why"])
        if lead is None:
            return None
        # An input that was sent as it came is named where it is first read.
        origin = Origin(**lead["origin"] | (reader if lead["is_unread"] else {}))
        origin = replace(origin, ranks=tuple(origin.ranks))
        return Answer(origin, lead["flags"], lead["kind"] == _INTENDED)

    def _best(self, find: Callable[[], Any]) -> Any:
        try:
            own = find()
        except Exception as error:
            logger.debug("a replay failed", exc_info=True)
            why = why_it_failed(error)
            kind = _FAILED_TOO if why == OUT_OF_STEP else _FAILED
            own = {"kind": kind, "why": f"on rank {self.team.rank}, {why}"}
        messages = self.team.meet(_TOPIC, own)
        # A rank that is still asking for a collective has now been refused, and will come too.
        if any(topic != _TOPIC for topic, _ in messages.values()):
            messages = self.team.meet(_TOPIC, own)
        if len(messages) < len(self.team.members) or {x for x, _ in messages.values()} != {_TOPIC}:
            if own and own["kind"] in (_BORN, _MAY_BE_HARMLESS):
                return own
            raise CannotReplay("not all ranks took part")
        leads = [lead for _, lead in messages.values() if lead]
        best = min(leads, key=_priority, default=None)
        if best and "origin" in best:
            alike = (
                x for x in leads if _priority(x) == _priority(best) and _place(x) == _place(best)
            )
            best["origin"]["ranks"] = [rank for x in alike for rank in x["origin"]["ranks"]]
        return best

    def _lead(self, cause: Cause | Answer, is_intended: bool = False) -> dict[str, Any]:
        assert self._lockstep and self._describe
        if isinstance(cause, BadInput):
            address = cause.saved.address(cause.index)
            for number, each in enumerate(self._lockstep.collectives):
                if each.received and autograd.memory_of(each.received.view) == address[0]:
                    return self._question(number, address, cause)
        answer = cause if isinstance(cause, Answer) else self._describe(cause)
        kind = _CAME_IN if isinstance(cause, BadInput | Answer) else _BORN
        kind = _MAY_BE_HARMLESS if answer.may_be_harmless else kind
        is_unread = isinstance(cause, BadInput) and cause.reader is None
        lead = {"kind": _INTENDED if is_intended else kind, "is_unread": is_unread}
        return lead | asdict(answer)

    def _question(self, number: int, address: tuple[int, int], cause: BadInput) -> dict[str, Any]:
        assert self._lockstep
        collective = self._lockstep.collectives[number]
        received = collective.received
        if collective.name not in FOLLOWED or not (received and received.view.is_contiguous()):
            raise CannotReplay(f"it came through {collective.name}, which cannot be followed")
        # If an infinity was sent on purpose, the origin is where that became NaN.
        is_infinite = math.isinf(number_in(cause.saved.elements, cause.index))
        nans = [x for x in cause.readers if is_infinite and math.isnan(x.number)]
        reader: dict[str, Any] = {}
        if cause.reader:
            file, line = source.innermost(cause.reader.record.site.stack)
            reader = {"file": file, "line": line, "op": cause.reader.record.site.op}
        return {
            "kind": _RECEIVED,
            "is_infinite": is_infinite and not nans,  # It may be harmless, so a NaN goes first.
            "received": str(number_in(cause.saved.elements, cause.index)),
            "reader": reader,
            "name": collective.name,
            "number": number,
            "receiver": self.team.rank,
            "position": address[1] - int(received.view.storage_offset()),
            "first_nan": self._lead(nans[0]) if nans else None,
        }

    def _lead_from_what_was_sent(self, question: dict[str, Any]) -> dict[str, Any] | None:
        if self._lockstep is None:
            raise CannotReplay("its replay stopped early")
        collective = self._lockstep.collectives[question["number"]]
        sent, receiver = collective.sent, question["receiver"]
        position = collective.position_sent(self.team.rank, receiver, question["position"])
        if sent is None or position is None:
            return None
        index = unravel(position, sent.view.shape)
        if math.isfinite(number := number_in(sent.elements, index)):
            return None
        lead = self._lead(*back_from(self._lockstep.tape, sent, index, collective.time, None))
        return lead | {"is_unlike": str(number) != question["received"]}


def _priority(lead: dict[str, Any]) -> tuple[bool, int, bool]:
    """A rank that sent the very number which was received goes first, since a reduction may have
    dropped the infinity of another.
    """
    return lead.get("is_unlike", False), lead["kind"], lead.get("is_infinite", False)


def _place(lead: dict[str, Any]) -> list[Any]:
    return [lead["origin"][key] for key in ("file", "line", "op", "phase")]
