"""A NaN or inf that has been seen. It is a failure only if the script goes on to use it."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, ranks
from fusepass.graph.walking import walk
from fusepass.nonfinite import checks
from fusepass.nonfinite.search import Cause, Element, find_cause
from fusepass.nonfinite.tape import has_nan_or_inf
from fusepass.nonfinite.team import Team, anyone
from fusepass.reporting.findings import Origin
from fusepass.watching import replaying
from fusepass.watching.entries import Given, Made, Operand, Stack, current_stack
from fusepass.watching.graphs import Compiled
from fusepass.watching.history import History
from fusepass.watching.replaying import Replay

_SCALER = torch.amp.grad_scaler.__file__
_UNSCALED = 2.0**-24  # Multiplying tangents by this undoes any GradScaler.


@dataclass(eq=False)
class Suspect:
    """Tensors that are not finite, such as a model's outputs."""

    what: str  # as in "the loss"
    tensors: list[Tensor]
    operands: list[Operand]
    stack: Stack
    is_tested: bool = False  # the script has looked for NaN since
    is_being_moved: bool = False  # by the call that is running, such as a view or a mask
    step: int = 0
    origin: Origin | None = None  # if it had to be found early
    team: Team | None = None  # All its ranks hold this suspect, even those that saw nothing.
    phase = "forward"

    @classmethod
    def of(cls, what: str, tensors: list[Tensor], history: History) -> "Suspect":
        return cls(what, tensors, list(map(history.operand, tensors)), current_stack())

    @property
    def wanted(self) -> list[Operand]:
        return self.operands

    def can_be_replayed_unnoticed(self, is_a_forward: bool = False) -> bool:
        """Whether none of the user's Python would run, as it must not in a healthy run. A compiled
        graph runs some only in its backward.
        """
        entries = replaying.entries_behind(self.wanted)
        entries = [x for x in entries if not (is_a_forward and isinstance(x.function, Compiled))]
        return not anyone(self.team, "Python in a replay", any(x.runs_python for x in entries))

    def results(self, replay: Replay, is_searched: bool) -> list[Tensor]:
        """The same tensors, as a replay gives them."""
        return list(map(replay.value, self.operands))

    def cause(self, replay: Replay) -> tuple[Cause | None, bool]:
        """The cause, which is None for an infinity written on purpose, and whether the replay
        gave a NaN or inf at all.
        """
        return self._cause_among(self.results(replay, is_searched=True), replay)

    def _cause_among(self, results: list[Tensor], replay: Replay) -> tuple[Cause | None, bool]:
        bad = list(filter(has_nan_or_inf, results))
        causes = (find_cause(replay.tape, x, self._is_a_loss(x)) for x in bad)
        return next(filter(None, causes), None), bool(bad)

    def _is_a_loss(self, x: Tensor) -> bool:
        return False


@dataclass(eq=False)
class BadBackward(Suspect):
    """A backward pass. `operands` are its roots, and `tensors` those of them that are bad."""

    tangents: list[Operand | None] = field(default_factory=list)
    leaves: list[Tensor] = field(default_factory=list)  # all that it gave a gradient
    bad_leaves: list[tuple[Tensor, Operand]] = field(default_factory=list)
    returned: list[Tensor] | None = None  # the bad results of autograd.grad
    is_cleared: bool = False  # the script has dropped its gradients since
    later: "BadBackward | None" = None  # the next that accumulates onto it and has a bad loss
    factor: float = 1  # of the tangents in a replay
    settings: ranks.Settings | None = None  # of DTensor
    is_from_elsewhere: bool = False  # A replay has its bad loss, and yet finite gradients.
    phase = "backward"

    @property
    def wanted(self) -> list[Operand]:
        made = (operand for _, operand in self.bad_leaves if isinstance(operand, Made))
        return [*self.operands, *filter(None, self.tangents), *made]

    @property
    def has_a_bad_loss(self) -> bool:
        is_bad = self.tensors and not (self.is_tested or self.is_cleared)
        return anyone(self.team, "a bad loss", is_bad)

    def is_live(self) -> bool:
        return self.has_a_bad_loss or self.has_bad_gradients()

    def has_bad_gradients(self) -> bool:
        leaves = [leaf for leaf, _ in self.bad_leaves]
        now = [x.grad for x in leaves] + ranks.unreduced_gradients(leaves)
        bad = checks.not_finite(now if self.returned is None else self.returned)
        return anyone(self.team, "bad gradients", bad)

    @property
    def is_scaled(self) -> bool:
        """Whether a GradScaler gave its root, and so will judge its gradients."""
        stacks = (x.entry.stack for x in self.operands if isinstance(x, Made))
        return any(code.co_filename == _SCALER for stack in stacks for code, _ in stack)

    def reads_the_gradients_of(self, earlier: "BadBackward") -> bool:
        """As adversarial training does. An overflow in those then makes this loss NaN."""
        theirs = {id(leaf.grad) for leaf, _ in earlier.bad_leaves}
        operands = (x for entry in replaying.entries_behind(self.wanted) for x in entry.operands)
        return any(isinstance(x, Given) and x.identity[0] in theirs for x in operands)

    @property
    def has_a_nan_loss(self) -> bool:
        return anyone(self.team, "a loss of NaN", self._own_loss_is_nan)

    @property
    def _own_loss_is_nan(self) -> bool:
        return any(ranks.local_of(x).isnan() for x in self.tensors)

    def results(self, replay: Replay, is_searched: bool) -> list[Tensor]:
        roots = super().results(replay, is_searched)
        return (
            roots if self._repeats_the_loss(roots) else self._gradients(replay, roots, is_searched)
        )

    def _repeats_the_loss(self, roots: list[Tensor]) -> bool:
        """An infinite one may be due to a GradScaler's factor."""
        counts = self._own_loss_is_nan or (bool(self.tensors) and self.factor == 1)
        return counts and any(map(has_nan_or_inf, roots))

    def cause(self, replay: Replay) -> tuple[Cause | None, bool]:
        """A loss may hold a harmless NaN beside the one that spoils its gradients."""
        roots = list(map(replay.value, self.operands))
        is_in_the_loss = self._repeats_the_loss(roots)
        # The backward may make collectives, so every rank of a team runs it.
        runs_first = self.team is not None or not is_in_the_loss
        gradients = self._gradients(replay, roots, True) if runs_first else []
        cause, is_repeated = self._cause_among(roots if is_in_the_loss else gradients, replay)
        if isinstance(cause, Element) and self.bad_leaves and is_in_the_loss:
            gradients = gradients if runs_first else self._gradients(replay, roots, True)
            causes = list(filter(None, (find_cause(replay.tape, x, True) for x in gradients[:8])))
            self.is_from_elsewhere = not any(map(has_nan_or_inf, gradients))
            lines = [x.record.site.stack if isinstance(x, Element) else None for x in causes]
            # With a team, a gradient's NaN may have come through a collective, from this cause.
            is_known = not self.team or None not in lines
            if causes and is_known and cause.record.site.stack not in lines:
                return causes[0], True
        return cause, is_repeated

    def _gradients(self, replay: Replay, roots: list[Tensor], is_searched: bool) -> list[Tensor]:
        with replay.lockstep:
            tangents = [
                torch.full_like(root, self.factor)
                if given is None
                else replay.value(given) * self.factor
                for root, given in zip(roots, self.tangents, strict=True)
            ]
        leaves = [
            x
            for leaf, operand in self.bad_leaves
            for x in (replay.leaves[id(leaf)] if isinstance(operand, Given) else ())
            or [replay.value(operand)]
        ]
        tape = replay.tape if is_searched else nullcontext()
        with ranks.settings_restored(self.settings):
            return replaying.gradients(replay, roots, tangents, leaves, tape)

    def _is_a_loss(self, x: Tensor) -> bool:
        return True

    def needs_no_smaller_scale(self) -> bool:
        """Whether we know that a GradScaler's backing off would not cure it."""
        entries = replaying.entries_behind(self.wanted)
        if any(entry.facts.name == "grad" for entry in entries):  # That gradient is scaled too.
            return False
        self.factor = _UNSCALED
        if self.has_a_nan_loss:
            return True
        if self.team or not self.can_be_replayed_unnoticed():
            return False
        with suppress(Exception), replaying.replayed(self.wanted, is_searched=False) as replay:
            return any(map(has_nan_or_inf, self.results(replay, False)))
        return False


def leaves_behind(roots: Sequence[Tensor], history: History) -> list[Tensor]:
    """A reentrant checkpoint hides its parameters from autograd's graph, but not from history."""
    starts: list[Any] = [x.grad_fn for x in roots if x.grad_fn is not None]
    nodes = walk(starts, lambda node: [n for n, _ in node.next_functions if n is not None], None)
    found = [node.variable for node in nodes if autograd.is_a_leaf(node)]
    givens = (each.get() for each in history.now.live_givens() if each.requires_grad)
    found += (x for x in givens if isinstance(x, torch.nn.Parameter))
    return list({id(x): x for x in found}.values())


def as_trained(leaves: list[Tensor]) -> list[Tensor]:
    """FSDP moves each gradient from the parameter that it gathered to the shard of that."""
    shards = (x if (shard := ranks.shard_behind(x)) is None else shard for x in leaves)
    return list({id(x): x for x in shards}.values())


def after_backward(
    roots: list[Tensor],
    tangents: Any,
    leaves: list[Tensor],
    gradients: Sequence[Tensor | None],
    history: History,
) -> BadBackward | None:
    losses = [x for x in roots if x.numel() == 1]
    bad = set(map(id, checks.not_finite([*losses, *gradients, *ranks.unreduced_gradients(leaves)])))
    team = Team.behind([*roots, *leaves])
    if not anyone(team, "a backward", bad):
        return None
    given = tangents if isinstance(tangents, (list, tuple)) else [tangents] * len(roots)
    bad_leaves = [x for x, gradient in zip(leaves, gradients, strict=True) if id(gradient) in bad]
    if team and team.anyone("a backward's gradients", bad - set(map(id, losses))):
        bad_leaves = leaves  # Every rank must replay the same backward.
    bad_losses = [x.detach() for x in losses if id(x) in bad]
    return BadBackward(
        "the loss" if bad_losses else "a gradient",
        bad_losses,
        list(map(history.operand, roots)),
        current_stack(),
        tangents=[None if x is None else history.operand(x) for x in given],
        leaves=leaves,
        bad_leaves=[(x, history.operand(x)) for x in bad_leaves],
        team=team,
        settings=ranks.settings() if team else None,
    )
