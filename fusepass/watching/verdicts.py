"""Replays a suspect that is about to do harm, and raises or warns."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fusepass.engine.settings import split_options
from fusepass.listeners import listeners_for
from fusepass.log import warn_once
from fusepass.nonfinite import wording
from fusepass.nonfinite.team import anyone
from fusepass.nonfinite.watch import NonFiniteError, is_worth_replaying
from fusepass.reporting.findings import Origin
from fusepass.watching import explaining
from fusepass.watching.explaining import Finding
from fusepass.watching.history import History
from fusepass.watching.suspects import Suspect

_WAIT_FOR_THE_RANK = 10  # seconds


class Verdicts:
    def __init__(self, mode: str, history: History, step: Callable[[], int]) -> None:
        self.mode, self.history, self.step = mode, history, step
        self.failures = 0

    @property
    def is_worth_a_replay(self) -> bool:
        return self.mode == "raise" or is_worth_replaying(self.failures)

    def report(self, origin: Origin, dump: Any = None) -> None:
        origin = replace(origin, step=origin.step or self.step())
        self.failures += 1
        if wording.is_ours_to_report(origin):
            for listener in listeners_for(split_options(None)[0], None):
                listener.add_origin(origin, *dump or (None, {}))
        if self.mode == "warn":
            warn_once(f"origin {origin.file}:{origin.line}", str(NonFiniteError(origin)))
            return
        if explaining.OTHER_RANK in origin.reason:  # A launcher kills all ranks once one has ended.
            time.sleep(_WAIT_FOR_THE_RANK)
        raise NonFiniteError(origin)

    def fail(self, suspect: Suspect, is_harmless: Callable[[Finding], bool] | None = None) -> bool:
        """False if the replay clears it, as it does an infinity that was written on purpose."""
        if suspect.origin:
            self.report(replace(suspect.origin, step=suspect.step))
        elif not anyone(suspect.team, "a replay", self.is_worth_a_replay):
            self.failures += 1
        else:
            finding = Finding(suspect, self.history)
            if finding.origin is None or (is_harmless and is_harmless(finding)):
                return False
            if self.mode == "warn" and self.failures and finding.is_of_a_weight:
                self.failures += 1  # An earlier failure will have spoiled it.
            elif origin := finding.with_advice():
                self.report(replace(origin, step=origin.step or suspect.step), finding.dump)
        return True
