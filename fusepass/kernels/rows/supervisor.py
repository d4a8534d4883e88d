"""Runs one fused loss, checks it on its first call, and turns to a slower way if it fails.

There are three ways, each of which trusts less of our code: the generated kernels, the same
schedule evaluated by ATen, and the twin, which is the user's own calls. In a distributed job each
process chooses between the first two alone, since both make the same exchanges. The twin needs
whole rows, so ranks that share them turn to it together.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor

from fusepass._torch import autograd, inductor
from fusepass.kernels.rows import aten, checking, chunks, launching, replaced, sharded
from fusepass.kernels.rows.checking import NothingToCompare
from fusepass.kernels.rows.overwrites import Overwrites
from fusepass.log import headline, logger, warn_once
from fusepass.rows.plan import Plan
from fusepass.rows.program import Schedule
from fusepass.rows.sites import SITES, Site

_MOST_ATTEMPTS = 8  # a check gives up after this many calls that have nothing to compare


class Way(Enum):
    KERNELS = auto()
    ATEN = auto()
    TWIN = auto()


class Supervisor:
    def __init__(self, plan: Plan, is_on_cpu: bool) -> None:
        self.plan, self.is_on_cpu = plan, is_on_cpu
        # Deferred logits get here without Inductor, and so perhaps without a compiler.
        self.way = Way.ATEN if is_on_cpu and not inductor.cpp_compiler() else Way.KERNELS
        settings = plan.program.settings
        self.site = SITES.get(settings.site) or Site(settings.site, None, ("<unknown>", 0))
        attempts = _MOST_ATTEMPTS if self.site.twin else 0
        self._attempts = {"rows": attempts, "tail": attempts}
        # Whether a head that was to take its gradients in the forward leaves them to the backward.
        self.recomputes = False
        self._overwrites = Overwrites(is_wanted=bool(self.site.twin and plan.needed))

    def _launch(
        self, schedule: Schedule, phase: str, inputs: Sequence[Tensor], others: Sequence[Tensor]
    ) -> int:
        if self.way is Way.KERNELS:
            try:
                return launching.built(schedule, phase, self.is_on_cpu)(inputs, others)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                logger.debug("a row kernel failed", exc_info=True)
                self.way = Way.ATEN
                reason = f"this loss runs unfused, as its kernel failed with {headline(error)}"
                self.site.fail("row kernel", reason)
        return aten.launch(schedule, phase, inputs, others)

    def _launcher(self, plan: Plan) -> launching.Launcher:
        if plan.program.shard:
            return partial(sharded.launch, plan, self._launch)
        return partial(self._launch, plan.schedule)

    def _forward(self, plan: Plan, tensors: list[Tensor]) -> list[Tensor]:
        if self.way is Way.TWIN and self.site.twin:
            return replaced.forward(self.site.twin, plan, sharded.with_whole_rows(plan, tensors))
        if plan.heads:
            return chunks.forward(plan, self._launcher(plan), tensors)
        return launching.forward(self._launcher(plan), plan.schedule, tensors)

    def _backward(self, plan: Plan, tensors: list[Tensor], given: list[Tensor]) -> list[Tensor]:
        if self.way is Way.TWIN and self.site.twin:
            whole = sharded.with_whole_rows(plan, tensors)
            gradients = replaced.backward(self.site.twin, plan, whole, given[1:])
            return sharded.own_gradients(plan, tensors, gradients)
        if plan.heads:
            return chunks.backward(plan, self._launcher(plan), tensors, given)
        targets = [launching.on_huge_pages(plan.schedule, x) for x in plan.empty_gradients(tensors)]
        return launching.backward(self._launcher(plan), plan.schedule, tensors, given, targets)

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        """The results, and then what is stored for the backward."""
        outputs = self._checked(tensors, lambda: self._forward(self.plan, tensors))
        if self._overwrites.is_due and checking.can_wait_for(tensors):
            self._overwrites.remember(tensors, outputs[-1])
        return outputs

    def backward(
        self, tensors: list[Tensor], stored: Tensor, tangents: list[Tensor]
    ) -> list[Tensor]:
        is_due = self._overwrites.is_due and checking.can_wait_for(tensors)
        if is_due and (changed := self._overwrites.first_changed(tensors, stored)) is not None:
            self.site.warn(
                "overwritten operand",
                f"a tensor of shape {tuple(changed.shape)} that this loss reads was overwritten "
                "between its forward and its backward, so its gradient is wrong. Write to that "
                "tensor after the backward, or exclude the rules `rows`",
            )
        return self._backward(self.plan, tensors, [stored, *tangents])

    def both(self, tensors: list[Tensor]) -> list[Tensor]:
        def run() -> list[Tensor]:
            if not self.recomputes:
                return chunks.both(self.plan, self._launcher(self.plan), tensors)
            # `settle` will fill in the gradients during the backward.
            return self._forward(self.plan, tensors) + self.plan.empty_gradients(tensors)

        return self._checked(tensors, run)

    def settle(
        self,
        tensors: list[Tensor],
        stored: Tensor,
        tangents: list[Tensor],
        scale: Tensor,
        gradients: list[Tensor],
    ) -> Tensor:
        """Checks the gradients that were taken early, and says whether it wrote them again."""
        problem = self._attempt(
            "tail",
            tensors,
            lambda: checking.tail_mismatch(self.plan, tensors, stored, tangents, scale),
        )
        if problem:
            self.recomputes = True
            self._report(problem, "takes its gradients in the backward")
        if self.recomputes:
            recomputed = self.backward(tensors, stored, tangents)
            for early, late in zip(gradients, recomputed, strict=True):
                early.data.copy_(late)
        return tensors[0].new_full((), self.recomputes, dtype=torch.bool)

    def _checked(self, tensors: list[Tensor], run: Callable[[], list[Tensor]]) -> list[Tensor]:
        outputs = run()
        if not self._is_due("rows", tensors):
            return outputs
        problem = self._attempt(
            "rows", tensors, lambda: self._check_and_fall_back(tensors, outputs)
        )
        is_wrong = self._agree_with_other_ranks(problem is not None, tensors[0])
        if problem or self.way is Way.TWIN:
            self._report(problem or "another rank's check found that", "runs unfused")
        if not is_wrong:
            return outputs
        del outputs[:]  # free them first, as a head's include a gradient as large as its weight
        return run()

    def _agree_with_other_ranks(self, is_wrong: bool, like: Tensor) -> bool:
        """Whether any rank's results were wrong. If one takes the twin or checks again, all do."""
        if self.plan.shard is None:
            return is_wrong
        own = [int(is_wrong), int(self.way is Way.TWIN), self._attempts["rows"]]
        wrong, needs_twin, self._attempts["rows"] = sharded.largest_of(own, self.plan.shard, like)
        if needs_twin:
            self._turn_to_twin()
        return bool(wrong)

    def _turn_to_twin(self) -> None:
        self.way, self.recomputes = Way.TWIN, True
        self._attempts = dict.fromkeys(self._attempts, 0)

    def _is_due(self, check: str, tensors: list[Tensor]) -> bool:
        return bool(self._attempts[check]) and checking.can_wait_for(tensors)

    def _attempt(
        self, check: str, tensors: list[Tensor], compare: Callable[[], str | None]
    ) -> str | None:
        if not self._is_due(check, tensors):
            return None
        remaining, self._attempts[check] = self._attempts[check] - 1, 0
        try:
            with autograd.inside_an_operator(), torch.no_grad():
                return compare()
        except (NothingToCompare, torch.OutOfMemoryError):
            self._attempts[check] = remaining
        except Warning:  # one of ours, which the user has made an error
            raise
        except Exception as error:
            logger.debug("a check failed", exc_info=True)
            warn_once("row check", f"cannot check a fused loss: {headline(error)}")
        return None

    def _check_and_fall_back(self, tensors: list[Tensor], outputs: list[Tensor]) -> str | None:
        """Moves on to the first way that agrees with the twin, and says what was wrong before."""
        assert self.site.twin is not None
        sample = checking.sample_of(self.site.twin, self.plan, tensors)
        # A head's sample has a narrower layer, which rounds the logits in its own way. A shard's
        # has shorter rows.
        whole = [] if self.plan.heads or self.plan.shard else outputs[:-1]
        problem = checking.mismatch(sample, self._run_sample, whole)
        if problem:
            was_generated, self.way = self.way is Way.KERNELS, Way.ATEN
            if not was_generated or checking.mismatch(sample, self._run_sample, []):
                self._turn_to_twin()
        return problem

    def _run_sample(
        self, plan: Plan, tensors: list[Tensor], tangents: list[Tensor]
    ) -> list[Tensor]:
        *results, stored = self._forward(plan, tensors)
        return results + (self._backward(plan, tensors, [stored, *tangents]) if tangents else [])

    def _report(self, problem: str, remedy: str) -> None:
        self.site.fail(
            "row mismatch",
            f"this loss {remedy}, as its fused form differed from the code that it replaced: "
            f"{problem}",
        )
