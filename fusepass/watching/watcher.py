"""Looks for NaN and inf at a few points of a step, and decides when one is a failure.

A script may test for NaN and skip its batch, and a GradScaler does so by design. So what is found
is first only a suspect. It is replayed, and reported, when it is about to do harm.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fusepass._torch import autograd, dtensors, storages
from fusepass.diagnostics.evidence import is_sampled
from fusepass.nonfinite import checks, optimizers, refusals
from fusepass.nonfinite.tape import Site
from fusepass.nonfinite.team import anyone
from fusepass.watching import explaining, suspects
from fusepass.watching.entries import current_stack, places_of
from fusepass.watching.explaining import Finding
from fusepass.watching.functions import NAN_TESTS, Facts, found_in, written_by
from fusepass.watching.history import History, is_small
from fusepass.watching.outputs import Outputs
from fusepass.watching.statistics import Statistics
from fusepass.watching.suspects import BadBackward, Suspect
from fusepass.watching.verdicts import Verdicts

_SMALL_MODEL = 4 << 20  # bytes. Its weights are copied, so that a step can be replayed after it.
_MOST_TEACHERS = 32  # calls without gradients that may come between a forward and its backward
_WAS_BAD = -1  # in the place of a gradient's version
_SCALER_CHECK = "_amp_foreach_non_finite_check_and_unscale_"


@dataclass
class _Progress:
    """Of one optimizer."""

    known: set[int] = field(default_factory=set)  # its parameters, by id
    # Those that it has not spoiled itself, such as a CRF's with a -inf.
    already_bad: set[int] = field(default_factory=set)
    steps: int = 0


class Watcher:
    """Call its methods with torch functions off."""

    def __init__(self, mode: str, history: History) -> None:
        self.history, self.verdicts = history, Verdicts(mode, history, self._step)
        self.outputs, self._statistics = Outputs(self.verdicts), Statistics(self.verdicts)
        self.backward: BadBackward | None = None
        self._backwards = self.scaler_steps = 0
        self._optimizers = weakref.WeakKeyDictionary[Any, _Progress]()

    def _step(self, optimizer: torch.optim.Optimizer | None = None) -> int:
        """The one that is under way, from 1. A GradScaler also counts those that it skips."""
        steps = [x.steps for key, x in self._optimizers.items() if optimizer in (None, key)]
        if self.scaler_steps or steps:
            return (self.scaler_steps or max(steps)) + 1
        return self._backwards or self.outputs.calls or 1

    def _fail(self, suspect: Suspect, is_harmless: Callable[[Finding], bool] | None = None) -> bool:
        self.backward = None
        return self.verdicts.fail(suspect, is_harmless)

    def after_backward(
        self, roots: list[Tensor], tangents: Any, leaves: list[Tensor], returned: Any = None
    ) -> None:
        """`returned` are the gradients, if autograd.grad gave them."""
        self.outputs.settle()
        self._backwards += 1
        gradients = [x.grad for x in leaves] if returned is None else list(returned)
        found = suspects.after_backward(roots, tangents, leaves, gradients, self.history)
        self.history.gradients = {
            id(x): _WAS_BAD if found else autograd.version_of(x) for x in gradients if x is not None
        }
        earlier = self.backward
        if (
            earlier
            and found
            and not earlier.is_scaled
            and anyone(found.team, "bad weights", checks.not_finite(leaves))
        ):
            self._fail(earlier)  # It was applied, unseen.
        elif earlier and earlier.returned is None and earlier.has_bad_gradients():
            # Gradients accumulate, so the first NaN is still there.
            if found and found.has_a_nan_loss and not found.reads_the_gradients_of(earlier):
                earlier.later = earlier.later or found
        elif found:
            found.step = self._step()
            found.returned = None if returned is None else checks.not_finite(gradients)
            self.backward = found
        else:
            self.backward = None
            self._end_period()

    def before_step(self, optimizer: torch.optim.Optimizer, has_moved: bool = False) -> None:
        """An optimizer that runs its closure several times `has_moved` after the first."""
        self.outputs.settle()
        parameters = optimizers.parameters_of(optimizer)
        self._optimizers.setdefault(optimizer, _Progress())
        if (found_inf := getattr(optimizer, "found_inf", None)) is not None and found_inf:
            return  # A fused optimizer skips the step itself.
        self._check_weights(optimizer, has_moved)
        finite, has_changed = self.history.gradients, self.history.has_changed
        bad = checks.not_finite(
            x
            for x in (parameter.grad for parameter in parameters)
            if x is not None and (finite.get(id(x)) != autograd.version_of(x) or has_changed(x))
        )
        suspect = self.backward
        if suspect:
            suspect.step = self._step(optimizer)
        is_bad = anyone(suspect.team if suspect else None, "a step", bad)
        if is_bad and optimizers.looks_for_nan(optimizer):
            # It may skip the step, so the weights will tell.
            if suspect and suspect.can_be_replayed_unnoticed():
                suspect.origin = Finding(suspect, self.history).with_advice()
            bad = []
        elif suspect and is_bad:
            self._fail(suspect)
        elif suspect and not suspect.bad_leaves:
            self._judge_a_loss_alone(suspect)
        elif bad and not (self.verdicts.failures and _WAS_BAD in map(finite.get, map(id, bad))):
            self._fail(
                Suspect.of("a gradient that was finite after the backward", bad, self.history)
            )
        elif suspect and suspect.origin is None and self._waits_for_another(suspect):
            if suspect.can_be_replayed_unnoticed():  # before weights move
                suspect.origin = Finding(suspect, self.history).with_advice()
        if self.verdicts.failures:
            self._optimizers[optimizer].already_bad |= {id(x) for x in parameters if bad}
        self.history.forget_writers(parameters)
        is_a_small_model = sum(x.numel() * x.element_size() for x in parameters) <= _SMALL_MODEL
        # A DTensor is not copied, and its version may not count the step.
        for x in parameters if is_a_small_model else filter(dtensors.is_dtensor, parameters):
            self.history.preserve(x)

    def _check_weights(self, optimizer: torch.optim.Optimizer, has_moved: bool) -> None:
        """Those that were written since its last step, so that the step is not blamed for them."""
        progress = self._optimizers[optimizer]
        weights = [
            x for x in optimizers.parameters_of(optimizer) if id(x) not in progress.already_bad
        ]
        if has_moved:
            self._check_what_it_wrote(optimizer, weights, self._step(optimizer))
            return
        written = {id(x) for x in weights if self.history.last_writer(x)}
        bad = checks.not_finite(
            x for x in weights if id(x) in written or id(x) not in progress.known
        )
        progress.known.update(map(id, weights))
        progress.already_bad.update(map(id, bad))
        # An infinity in a weight may be an open bound, or a forbidden transition.
        if spoiled := [x for x in bad if id(x) in written and x.isnan().any()]:
            suspect, backward = Suspect.of("a weight", spoiled[:1], self.history), self.backward
            suspect.step = self._step()
            self._fail(suspect, lambda finding: finding.is_from_nothing)
            self.backward = backward

    def _check_what_it_wrote(self, optimizer: Any, weights: list[Tensor], step: int) -> None:
        if bad := checks.not_finite(weights):
            self._optimizers[optimizer].already_bad.update(map(id, bad))
            if self.backward and self.backward.origin:
                self._fail(self.backward)
                return
            site = Site("step", places_of(current_stack()))
            name = explaining.name_of(bad[0], "a parameter")
            origin = optimizers.origin_in(optimizer, bad[0], name, site)
            self.verdicts.report(replace(origin, step=step))

    def _waits_for_another(self, suspect: BadBackward) -> bool:
        """Whether another optimizer may yet apply its gradients. If not, it is dropped."""
        is_a_weight = any(isinstance(x, nn.Parameter) for x, _ in suspect.bad_leaves)
        if not (is_a_weight and suspect.has_bad_gradients()):
            self.backward = None
        return self.backward is not None

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Finite gradients rarely spoil a float32 weight, so large ones are seldom read."""
        progress = self._optimizers.setdefault(optimizer, _Progress())
        step, progress.steps = self._step(optimizer), progress.steps + 1
        trained = [x for x in optimizers.parameters_of(optimizer) if x.grad is not None]
        weights = [x for x in trained if id(x) not in progress.already_bad]
        if not is_sampled(progress.steps):
            weights = [x for x in weights if x.itemsize < 4 or is_small(x)] or weights[:1]
        self._check_what_it_wrote(optimizer, weights, step)
        if self.backward and optimizers.looks_for_nan(optimizer):
            self.backward = None
        self._end_period()

    def before_call(self, facts: Facts, args: Any, kwargs: Any) -> None:
        """For every call while there is a suspect."""
        suspect, name = self.backward, facts.name
        self.outputs.before_call(facts, args, kwargs)
        if suspect is None:
            return
        if name in NAN_TESTS:
            # A model's own test of its activations says nothing of the step.
            tested = found_in((args, kwargs))
            suspect.is_tested |= any(
                x.numel() == 1 or id(x) in self.history.gradients for x in tested
            )
        elif name == _SCALER_CHECK:
            self._under_a_scaler(suspect, args[2])
        elif name in ("zero_", "_foreach_zero_") or (name == "grad" and args[1:] == (None,)):
            suspect.is_cleared = True
        elif not suspect.is_scaled and self._updates_a_weight(suspect, facts, args, kwargs):
            if anyone(suspect.team, "an update", checks.not_finite(found_in((args, kwargs)))):
                self._fail(suspect)
            elif not suspect.bad_leaves:
                self._judge_a_loss_alone(suspect)

    def _judge_a_loss_alone(self, suspect: BadBackward) -> None:
        """Its gradients are finite. A batch with no targets gives that, and is no failure."""
        self.backward = None
        if suspect.has_a_bad_loss and suspect.can_be_replayed_unnoticed():
            self._fail(suspect, lambda finding: finding.is_a_mean_of_nothing)

    def before_overwriting(self, written: list[Tensor]) -> None:
        """For a compiled graph, which may hold an optimizer's step."""
        if (suspect := self.backward) and suspect.has_bad_gradients():
            if any(x is leaf for x in written for leaf, _ in suspect.bad_leaves):
                self._fail(suspect)

    def _updates_a_weight(self, suspect: BadBackward, facts: Facts, args: Any, kwargs: Any) -> bool:
        """As a loop with no optimizer does: in place, through `.data`, or by making a new leaf."""
        if facts.name == "requires_grad_":
            return not suspect.team and bool(checks.not_finite(args[:1]))
        is_an_assignment = facts.name == "data" and len(args) == 2
        written = found_in(args[:1] if is_an_assignment else written_by(facts, args, kwargs))
        weights = {storages.address(x) for x in suspect.leaves} if written else set()
        return any(storages.address(x) in weights for x in written)

    def _under_a_scaler(self, suspect: BadBackward, inverse_scale: Tensor) -> None:
        """The scaler skips this step, so it is a failure only if no scale would help."""
        self.backward = None
        is_worth_a_look = anyone(suspect.team, "a replay", self.verdicts.is_worth_a_replay)
        for each in filter(None, (suspect, suspect.later)):
            each.step = self.scaler_steps + 1
            if not each.bad_leaves:
                if each.has_a_nan_loss:
                    self._judge_a_loss_alone(each)
            elif inverse_scale > 1 or (
                is_worth_a_look and not suspect.is_tested and each.needs_no_smaller_scale()
            ):
                if self._fail(each, lambda finding: finding.is_a_mean_of_nothing):
                    break
        self._end_period()

    def _end_period(self) -> None:
        if self.backward is None or self.backward.origin:
            self._statistics.check()
            self.outputs.calls_in_this_period = 0
            self.history.cut()

    def before_model(self) -> None:
        """Inference has no steps, so a period runs from one call of a model to the next."""
        self.outputs.settle()
        has_gradients = self.history.now.has_gradients
        if self.outputs.calls_in_this_period > (_MOST_TEACHERS if has_gradients else 0):
            self._end_period()

    def after_model(self, model: nn.Module, result: Any) -> None:
        """For an outermost module. One with no weights is a loss or a metric."""
        if next(model.parameters(), None) is not None:
            self._statistics.note(model)
            fields = vars(result) if is_dataclass(result) and hasattr(result, "__dict__") else None
            self.outputs.check(
                type(model), fields or result, model.parameters(), not model.training
            )

    def at_the_end(self) -> None:
        self.outputs.settle()
        suspect = self.backward
        # With an optimizer, a gradient that was never applied is a batch that was skipped.
        if suspect and not suspect.is_tested and not self._optimizers:
            if suspect.has_bad_gradients():
                self._fail(suspect)
            elif not suspect.bad_leaves:
                self._judge_a_loss_alone(suspect)
        self.backward = None
        self._statistics.check()

    def after_an_error(self, error: BaseException) -> None:
        """A library may refuse a NaN before we have seen it."""
        if not refusals.may_be_about_nan(error):
            return
        if self.backward:  # The other ranks may not have raised.
            self.backward.team = None
        if bad := refusals.refused_tensors(error):
            suspect = Suspect.of(
                f"the tensor behind this {type(error).__name__}", bad, self.history
            )
            suspect.stack = refusals.stack_of(error)
            self._fail(self.backward or suspect)
        elif self.backward and self.backward.is_live():
            self._fail(self.backward)
