"""The places that give logits: whether each should defer them, and what it reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import fakes
from fusepass.deferred.lines import users_line
from fusepass.graph.source import Place
from fusepass.listeners import Listener
from fusepass.log import logger
from fusepass.options import Options
from fusepass.reporting.findings import Miss, Rewrite
from fusepass.rows.layers import chunk_bytes
from fusepass.rules.rows import DEFER, HEAD, PROGRAM, SHORTEST_ROW

_FIRST_PAUSE = 16  # calls
_STAYS_LEAN = "take only sums, maxima and picks along the vocabulary, or a few rows"


def is_allowed(options: Options) -> bool:
    names = {DEFER.name, HEAD.name, PROGRAM.name, DEFER.family}
    is_on = options.defer and options.kernels and not options.disable and options.chunk_mb != 0
    return is_on and names.isdisjoint(options.exclude)


def lowers_the_peak(
    rows: int, shape: Sequence[fakes.Size], weight: Tensor, dtype: torch.dtype, options: Options
) -> bool:
    """Whether the logits outweigh a chunk, the weight's copy, and a half gradient's float32 sum.

    `shape` is the weight's, with the words first. A layer that does not widen its input at least
    twofold is no output layer.
    """
    words, width = map(fakes.size_hint, shape)
    if weight.device.type not in ("cpu", "cuda") or words < max(SHORTEST_ROW, 2 * width):
        return False
    is_summed_apart = dtype.itemsize == 2 and weight.requires_grad and torch.is_grad_enabled()
    weight_bytes = words * width * dtype.itemsize * (2 if is_summed_apart else 1)
    return rows * words * dtype.itemsize > chunk_bytes(options, weight.device) + weight_bytes


@dataclass
class _History:
    """How a site has fared in one grad mode, since training and evaluation count apart."""

    failures: int = 0  # calls in a row whose logits were made whole
    has_just_failed: bool = False
    pause: int = 0  # calls that are left before it defers again


@dataclass(eq=False)
class Site:
    options: Options
    listeners: list[Listener]
    gave_elements: bool = False  # in any call, since a later one may have the same inputs
    programs: dict[Any, Any] = field(default_factory=dict)
    # For each outline of a program, a few of the values that each of its numbers has had.
    numbers_seen: dict[str, dict[int, set[str]]] = field(default_factory=dict)
    _histories: dict[bool, _History] = field(default_factory=dict)
    _rewrite: Rewrite | None = None
    _calls_that_stayed: int = 0  # deferred

    def _history(self, is_training: bool) -> _History:
        return self._histories.setdefault(is_training, _History())

    def takes_its_turn(self, is_training: bool) -> bool:
        """Called once for each layer that could be deferred. False while the site pauses."""
        history = self._history(is_training)
        if history.pause:
            history.pause -= 1
            return False
        history.failures = history.failures if history.has_just_failed else 0
        history.has_just_failed = False
        return True

    def report_deferred(self, place: Place, logit_bytes: int, copied_bytes: int) -> None:
        summary = (
            f"{logit_bytes / 2**20:.1f} MB of logits are deferred, for a copy of "
            f"{copied_bytes / 2**20:.1f} MB of the layer's operands and one chunk at a time. The "
            "step's peak falls if it was at the loss, unless a line is reported to make them whole."
        )
        self._rewrite = Rewrite(DEFER.name, DEFER.family, DEFER.effect, *place, "", "", summary)
        self._calls_that_stayed += 1
        for listener in self.listeners:
            listener.add_rewrite(self._rewrite)

    def report_whole(self, is_training: bool, logit_bytes: int, reason: str) -> None:
        """From the second failure in a row, the site pauses, and for twice as long each time."""
        history, place = self._history(is_training), users_line()
        if not history.has_just_failed:
            self._calls_that_stayed -= 1
            history.failures, history.has_just_failed = history.failures + 1, True
            history.pause = _FIRST_PAUSE << history.failures - 2 if history.failures > 1 else 0
        reason = f"the deferred logits were made whole, because {reason}"
        logger.info("%s:%d: %.0f MB: %s", *place, logit_bytes / 2**20, reason)
        for listener in self.listeners:
            if self._rewrite and self._calls_that_stayed <= 0:  # Deferring has saved nothing.
                listener.remove_rewrite(self._rewrite)
            listener.add_miss(Miss(DEFER.name, DEFER.family, *place, reason, _STAYS_LEAN))
