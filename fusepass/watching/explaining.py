"""Finds a suspect's origin by replaying it, and describes that in the user's own names."""

import inspect
import traceback
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, ranks, storages
from fusepass.diagnostics import state
from fusepass.graph import source
from fusepass.log import logger
from fusepass.nonfinite import wording
from fusepass.nonfinite.lockstep import CannotReplay, Lockstep
from fusepass.nonfinite.relay import Answer, Describe, Relay, why_it_failed
from fusepass.nonfinite.search import BadInput, Cause, Element
from fusepass.nonfinite.tape import Site, is_readable
from fusepass.nonfinite.team import Team
from fusepass.reporting.findings import Origin
from fusepass.reporting.places import in_library, short
from fusepass.watching import graphs, repairing, replaying
from fusepass.watching.entries import Entry, Given, Stack, places_of
from fusepass.watching.functions import MOVES
from fusepass.watching.history import History
from fusepass.watching.replaying import Replay
from fusepass.watching.suspects import BadBackward, Suspect

OTHER_RANK = "this rank's own step is finite, so it came from another rank"
_DIFFERS = "the same calls now give finite numbers"
_DYNAMO_S_NAMES = ("tmp_", "___", "graph_out_")
_SHARED_FLAGS = ("is_from_nothing", "is_a_mean_of_nothing", "is_of_a_weight")
_USE_LOCATE = "call fusepass.locate on the step"
_USE_THE_OPTION = (
    "set FUSEPASS_WATCH=raise too, so that compiled graphs draw eager's random numbers"
)


def names_in_scope() -> dict[str, Tensor]:
    """The tensors that the running code can reach, the user's innermost variables first."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    frames = [frame for frame in frames if not source.is_machinery(frame.f_code.co_filename)]
    frames.sort(key=lambda frame: bool(in_library(frame.f_code.co_filename)))
    roots: dict[str, Any] = {}
    for frame in frames:
        roots |= {name: x for name, x in frame.f_locals.items() if name not in roots}
    roots = {name: x for name, x in roots.items() if not name.startswith(_DYNAMO_S_NAMES)}
    return {name: x for name, x in state.reachable(roots) if isinstance(x, Tensor)}


def name_of(tensor: Tensor | None, otherwise: str) -> str:
    return next((name for name, x in names_in_scope().items() if x is tensor), otherwise)


def text_of(stack: Stack) -> str:
    file, line = source.innermost(places_of(stack))
    return f"{short(file)}:{line}"


class Finding:
    """What a replay of the suspect shows. `origin` is None if its infinities were intended."""

    def __init__(self, suspect: Suspect, history: History) -> None:
        self.suspect, self.history = suspect, history
        self.given: Given | None = None  # if the cause was bad before the recording
        self.is_from_nothing = False  # as torch.full makes it
        self.is_a_mean_of_nothing = False
        self.is_of_a_weight = False  # or of a gradient, that was bad before the recording
        self.dump: Any = None
        self.entries: list[Entry] = []
        try:
            self.origin = self._search_with(suspect.team) if suspect.team else self._search()
        except Exception as error:
            logger.debug("a replay failed", exc_info=True)
            self.origin = self._unknown(why_it_failed(error))

    def _search(self) -> Origin | None:
        # Deferred logits ran with repairs. Repairing all the calls between them may go too far.
        for grouping in (repairing.around_deferred_logits, None):
            with replaying.replayed(self.suspect.wanted, grouping) as replay:
                self.entries = replay.entries
                cause, is_repeated = self.suspect.cause(replay)
                if is_repeated:
                    origin = self._described(cause, replay) if cause else None
                    is_harmless = self.is_a_mean_of_nothing and bool(self.suspect.tensors)
                    if is_harmless and self._is_from_another_rank():
                        break
                    return origin
            if not replay.rewrites:
                break
        raise CannotReplay(_DIFFERS)

    def _is_from_another_rank(self) -> bool:
        """Under DDP, for a step whose replay gives finite gradients."""
        suspect = self.suspect
        if not isinstance(suspect, BadBackward) or suspect.team or not wording.has_other_ranks():
            return False
        return suspect.is_from_elsewhere or not suspect.tensors

    def _search_with(self, team: Team) -> Origin | None:
        is_repeated = False

        def described(replay: Replay, cause: Cause) -> Answer:
            origin = self._described(cause, replay)
            if self.given and (self.given.source or not self.given.is_leaf):
                origin = replace(origin, ranks=())  # What computed it may hold a collective.
            flags = {name: getattr(self, name) for name in _SHARED_FLAGS}
            return Answer(origin, flags, may_be_harmless=self.is_a_mean_of_nothing)

        def own_search() -> tuple[Lockstep, Cause | None, Describe]:
            nonlocal is_repeated
            grouping = repairing.around_deferred_logits
            replay = stack.enter_context(
                replaying.replayed(self.suspect.wanted, grouping, team=team)
            )
            self.entries = replay.entries
            cause, is_repeated = self.suspect.cause(replay)
            return replay.lockstep, cause, partial(described, replay)

        with ExitStack() as stack:
            answer = Relay(team).answer(own_search)
        if answer is None:
            if not team.anyone("a repeated NaN", is_repeated):
                raise CannotReplay(_DIFFERS)
            return None
        if answer.is_intended and not isinstance(self.suspect, BadBackward):
            return None
        vars(self).update(answer.flags)
        self.dump = None  # One rank's inputs would not repeat it.
        return answer.origin

    def _described(self, cause: Cause, replay: Replay) -> Origin:
        self.is_a_mean_of_nothing = False  # A rank of a team may describe several causes.
        if isinstance(cause, BadInput):
            return self._of_an_input(cause, replay)
        self.is_from_nothing = not cause.record.operands
        origin = wording.origin_of(cause, {}, Site("", []))
        is_empty = any(not x.elements.numel() for x in cause.record.operands)
        self.is_a_mean_of_nothing = is_empty or wording.NO_LABELS in origin.reason
        for entry in replay.entries:
            graph = entry.function
            if isinstance(graph, graphs.Compiled) and graph.holds((origin.file, origin.line)):
                self.dump = graph.latest
        return origin

    def _of_an_input(self, cause: BadInput, replay: Replay) -> Origin:
        memory = autograd.memory_of(cause.saved.view)
        parts = ((given, ranks.local_of(x)) for given, x in replay.givens.items())
        pairs = ((given, x) for given, x in parts if storages.address(x) == memory)
        self.given, values = next(pairs, (None, cause.saved.elements))
        tensor = self.given.get() if self.given else None
        if given := self.given:
            self.is_of_a_weight = given.requires_grad or given.identity[0] in self.history.gradients
        if isinstance(tensor, torch.nn.Parameter):
            values = torch.nn.Parameter(values.detach(), requires_grad=False)
        # A batch is often picked from the data first, and what matters is where it is then used.
        reader = next((x for x in cause.readers if x.record.name not in MOVES), cause.reader)
        used_at = Site("input", places_of(self.suspect.stack))
        is_a_gradient = id(tensor) in self.history.gradients
        otherwise = "a gradient" if is_a_gradient else _as_an_argument(self.given)
        names = {name_of(tensor, otherwise): values}
        origin = wording.origin_of(replace(cause, reader=reader), names, used_at)
        notes = [origin.reason, _how_it_was_moved(cause, reader)]
        hint = origin.hint
        if tensor is not None and (writer := self.history.last_writer(tensor)):
            notes.append(f"{writer[0]} at {text_of(writer[1])} was the last to write to any of it")
            hint = "check the data, and each write to it"
            if tensor.requires_grad or reader is None:  # as in an update by hand
                reason = (
                    f"{next(iter(names))} holds {wording.bad_elements(values)} after this, its "
                    "last write. That cannot be replayed, so an earlier write may have made it"
                )
                site = Site("the update", places_of(writer[1]))
                origin = wording.origin_at(site, "optimizer", reason, "check each write to it")
                is_after_a_step = isinstance(self.suspect, BadBackward)
                return replace(origin, step=self.suspect.step - (1 if is_after_a_step else 0))
        elif self.given and not self.given.is_leaf and not self.given.source:
            notes.append("it was computed by code that is not recorded, such as TorchScript")
        elif self.given and self.given.source:
            place = text_of(self.given.source.entry.stack)
            notes.append(f"the last recorded call that gave it is at {place}")
        if isinstance(tensor, torch.nn.Parameter):
            hint = "check how it was loaded, each write to it, and whether it held an infinity, "
            hint += "of which weight decay makes NaN"
        caller = origin.caller or (reader and _outermost_call(reader.record.site, origin)) or ""
        return replace(origin, reason="; ".join(filter(None, notes)), hint=hint, caller=caller)

    def _unknown(self, why: str) -> Origin:
        suspect, hint = self.suspect, _USE_LOCATE
        known = f"{suspect.what} is not finite at {text_of(suspect.stack)}"
        if suspect.team:
            known = f"{suspect.what} is not finite on some rank at {text_of(suspect.stack)}"
        elif isinstance(suspect, BadBackward) and suspect.bad_leaves:
            first = name_of(suspect.bad_leaves[0][0], "a tensor")
            count = len(suspect.bad_leaves)
            known += f" ({first} is one of {count} with such a gradient)" if count > 1 else ""
            known += f" (that of {first})" if count == 1 else ""
        reason = f"{known}, and the step cannot be replayed: {why}"
        compiled = (e.function for e in self.entries if isinstance(e.function, graphs.Compiled))
        if why == _DIFFERS and any(graph.program.is_random for graph in compiled):
            hint = _USE_THE_OPTION
        elif why == _DIFFERS and isinstance(suspect, BadBackward):
            if self._is_from_another_rank():
                reason, hint = f"{known}, but {OTHER_RANK}", "see that rank's message"
            else:
                reason += ", so it was born in code that is not recorded"
        return wording.unknown_origin(Site("the step", []), suspect.phase, reason, hint)

    def with_advice(self) -> Origin | None:
        """Says that fusepass repairs it only if that has been tried on this step."""
        if self.origin and self.origin.line and self.given is None and not self.suspect.team:
            hint = repairing.advice(self.suspect, self.origin, self.entries)
            return replace(self.origin, hint=hint or self.origin.hint)
        return self.origin


def _as_an_argument(given: Given | None) -> str:
    """For data whose variable is gone by now."""
    if given is None or given.argument is None:
        return "an input"
    model, key = given.argument
    names = list(inspect.signature(model.forward).parameters)[1:]  # type: ignore[attr-defined]
    name = names[key] if isinstance(key, int) and key < len(names) else key
    return f"the argument {name!r} of {model.__name__}"


def _how_it_was_moved(cause: BadInput, reader: Element | None) -> str:
    for move, user in pairwise(cause.readers):
        if user is reader and is_readable(move.record.results[move.slot].view):
            file, line = source.innermost(move.record.site.stack)
            return f"{move.record.site.op} at {short(file)}:{line} put it at {list(move.index)}"
    return ""


def _outermost_call(site: Site, origin: Origin) -> str:
    """Bad data is best looked for where the model is called."""
    calls = (a for a, b in pairwise(site.stack) if b[0] == inspect.getfile(torch.nn.Module))
    place = next((each for each in calls if not source.is_machinery(each[0])), None)
    return "{}:{}".format(*place) if place and place != (origin.file, origin.line) else ""
