"""A schedule for rows of which this rank holds only some columns.

Each pass over the row becomes a program of its own, whose results are that pass's reductions over
this rank's columns. What concerns the whole row, such as its length or an earlier pass's totals,
is one more per-row input to it. So the kernels need to know nothing of ranks.
"""

from dataclasses import dataclass, replace
from functools import cache

import torch

from fusepass.rows import expressions as ex
from fusepass.rows.expressions import FALSE, LENGTH, REDUCTIONS, Expr, Fn, node
from fusepass.rows.program import Input, Schedule, Shape

FIRST_COLUMN = node(Fn.ROW, slot=-1)  # where this rank's columns begin in the whole row


@dataclass(frozen=True)
class Part:
    schedule: Schedule
    given: list[Expr]  # what the inputs that follow the program's own hold
    gives: list[Expr]  # the reductions and picks of which its results are this rank's share


class _OnOwnColumns:
    """Rewrites expressions without simplifying them, so that each sum keeps its form."""

    def __init__(self, schedule: Schedule, computed: list[Expr]) -> None:
        self.program, self.computed = schedule.program, computed
        self.given: list[Expr] = []
        self._new: dict[Expr, Expr] = {}

    def _is_given(self, x: Expr) -> bool:
        is_of_the_whole_row = x.fn in (*REDUCTIONS, Fn.AT, Fn.LABEL, Fn.LENGTH)
        return x is FIRST_COLUMN or (is_of_the_whole_row and x not in self.computed)

    def _holds(self, label: Expr) -> Expr:
        position = self[label] - self[FIRST_COLUMN]
        return ~(position < 0) & (position < LENGTH)

    def _one(self, x: Expr) -> Expr:
        if self._is_given(x):
            self.given.append(x)
            return node(Fn.ROW, slot=len(self.program.inputs) + len(self.given) - 1)
        if x.fn is Fn.COLUMN:
            return x + self[FIRST_COLUMN]
        # The kernel's own labels are positions among its columns, and any will do for the others.
        if x.fn is Fn.IS_LABEL:
            return x & self._holds(x.args[0])
        if x.fn is Fn.AT:
            return ex.where(self._holds(x.args[0]), x, -0.0)
        return x.with_args(self[arg] for arg in x.args)

    def __getitem__(self, root: Expr) -> Expr:
        for x in ex.ordered([root], lambda x: x in self._new or self._is_given(x)):
            if x not in self._new:
                self._new[x] = self._one(x)
        return self._new[root]

    def part(self, gradients: dict[int, Expr]) -> Part:
        results, live = tuple(self[x] for x in self.computed), self[self.program.live]
        own = {i: self[x] for i, x in gradients.items()}
        inputs = self.program.inputs + (Input(Shape.ROW, torch.float32),) * len(self.given)
        program = replace(
            self.program,
            inputs=inputs,
            results=results,
            gradients=tuple(map(own.get, range(len(inputs)))),
            passes_gradient=(FALSE,) * len(results),
            live=live,
            early_tangents=(),
            heads=(),
            shard=None,
        )
        return Part(Schedule(program, tuple(gradients)), self.given, self.computed)


@cache
def forward_parts(schedule: Schedule) -> list[Part]:
    """The ranks exchange their results after each. Picks by label travel with the first pass,
    unless it reads them.
    """
    needed = ex.ordered([*schedule.program.results, *schedule.stored])
    picks, passes = [x for x in needed if x.fn is Fn.AT], list(schedule.passes)
    if passes and set(picks).isdisjoint(ex.ordered(passes[0])):
        picks += passes.pop(0)
    return [_OnOwnColumns(schedule, each).part({}) for each in (picks, *passes) if each]


@cache
def backward_part(schedule: Schedule) -> Part:
    """It needs no exchange, since the forward has saved all that concerns the whole row."""
    return _OnOwnColumns(schedule, []).part(schedule.gradients)


def kernel_schedules(schedule: Schedule, phase: str) -> list[Schedule]:
    """Those whose kernels run in one phase of the schedule."""
    if schedule.program.shard is None:
        return [schedule]
    parts = forward_parts(schedule) if phase == "forward" else [backward_part(schedule)]
    return [part.schedule for part in parts]
