"""Checks what a model returns in inference, and follows a NaN in that to its first use."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fusepass.deferred.states import hollow_state
from fusepass.nonfinite import checks
from fusepass.nonfinite.team import Team
from fusepass.nonfinite.watch import is_worth_replaying
from fusepass.watching.explaining import Finding
from fusepass.watching.functions import KEEP_ROWS, NAN_TESTS, Facts, found_in
from fusepass.watching.suspects import Suspect
from fusepass.watching.verdicts import Verdicts


class Outputs:
    def __init__(self, verdicts: Verdicts) -> None:
        self.verdicts, self.history = verdicts, verdicts.history
        self.suspect: Suspect | None = None
        self.calls = self.calls_in_this_period = 0
        self._shared = 0  # suspects that all the ranks of a sharded model have heard of
        self._source: object = None  # of the suspect: a model's class, or a compiled graph
        self._intended: set[object] = set()  # the sources whose infinities are on purpose

    def check(
        self, source: object, result: Any, weights: Iterable[Any], is_evaluated: bool = False
    ) -> None:
        # A number with no dims is a loss or a metric, which may have nothing to count.
        outputs = [x for x in found_in(result) if x.ndim]
        if not outputs or (not is_evaluated and any(x.requires_grad for x in outputs)):
            return
        self.calls += 1
        bad = list(filter(_is_bad, outputs))
        if source in self._intended:
            bad = [x for x in bad if any(part.isnan().any() for part in _readable(x))]
        if bad:
            self.suspect = Suspect.of("an output of the model", bad, self.history)
            self.suspect.step, self._source = self.verdicts.step(), source
        if (team := Team.behind(weights)) and team.anyone("a model's outputs", bad):
            self._find_early(team, outputs, source)
        self.calls_in_this_period += 1

    def _find_early(self, team: Team, outputs: list[Tensor], source: object) -> None:
        """The other ranks will have moved on by the time that this one uses its NaN."""
        self._shared += 1
        shared = Suspect.of("an output of the model", outputs, self.history)
        shared.team = team
        if not team.anyone("a replay", is_worth_replaying(self._shared)):
            return
        if shared.can_be_replayed_unnoticed(is_a_forward=True):
            origin = Finding(shared, self.history).origin
            if origin is None:
                self.suspect = None
                self._intended.add(source)
            elif self.suspect:
                self.suspect.origin = origin

    def before_call(self, facts: Facts, args: Any, kwargs: Any) -> None:
        if (suspect := self.suspect) is None:
            return
        operands = found_in((args, kwargs))
        if any(x is bad for x in operands for bad in suspect.tensors):
            is_compared = facts.name in ("__eq__", "__ne__", "eq", "ne") and len(operands) == 2
            if facts.name in NAN_TESTS or (is_compared and operands[0] is operands[1]):
                self.suspect = None
            elif facts.name in KEEP_ROWS:
                suspect.is_being_moved = True
            else:
                self.settle()

    def after_call(self, args: Any, result: Any) -> None:
        """Follows outputs through views and masks, since the script may yet discard the NaN."""
        if (suspect := self.suspect) and suspect.is_being_moved:
            moved = found_in(result) or found_in(args[:1])
            bad = [x for x in moved if _is_bad(x)]
            suspect.is_being_moved, suspect.is_tested = False, not bad
            suspect.tensors += bad

    def settle(self) -> None:
        suspect, self.suspect = self.suspect, None
        if suspect and not suspect.is_tested and not self.verdicts.fail(suspect):
            self._intended.add(self._source)


def _is_bad(x: Tensor) -> bool:
    """A -inf among several elements is a mask's, or the logarithm of a probability of 0."""
    parts = (checks.local(each) for each in checks.not_finite(_readable(x)))
    return any(part is not None and not (x.ndim and part.max() < torch.inf) for part in parts)


def _readable(x: Tensor) -> Iterable[Tensor]:
    """Reading deferred logits would compute them. A NaN in them shows in their layer's input."""
    if (state := hollow_state(x)) is None:
        return [x]
    return [layer.hidden for layer in state.recipe.expr.layers] if state.recipe else []
