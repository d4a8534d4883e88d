"""A row program as data, and the schedule that its kernels are generated from."""

import json
import operator
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property, reduce

import torch

from fusepass.rows import expressions as ex
from fusepass.rows.expressions import FALSE, REDUCTIONS, TRUE, ZERO, Expr, Fn


class Shape(Enum):
    WIDE = "wide"  # rows x n
    COLUMN = "column"  # n
    ROW = "row"  # a float for each row
    LABEL = "label"  # an int64 for each row, in [0, n)


@dataclass(frozen=True)
class Input:
    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class RowProgram:
    inputs: tuple[Input, ...]  # the first is wide
    results: tuple[Expr, ...]  # a float32 for each row
    gradients: tuple[Expr | None, ...]  # for each input, in terms of the results' tangents
    live: Expr = TRUE  # any other row is not read, and its results and gradients are 0
    huge_pages: bool = True

    def to_text(self) -> str:
        """As the argument of our operators. It is in Inductor's caches, and in no saved program."""
        nodes = ex.ordered(filter(None, [*self.results, *self.gradients, self.live]))
        index = {x: i for i, x in enumerate(nodes)}
        fields = [
            [[each.shape.value, str(each.dtype).removeprefix("torch.")] for each in self.inputs],
            [[x.fn.name, x.value, *(index[arg] for arg in x.args)] for x in nodes],
            *([x and index[x] for x in roots] for roots in (self.results, self.gradients)),
            index[self.live],
            self.huge_pages,
        ]
        # Inductor's C++ wrapper pastes the text between quotes, and escapes nothing.
        return json.dumps(fields, separators=(",", ":")).replace('"', "`")

    @staticmethod
    @cache
    def from_text(text: str) -> "RowProgram":
        inputs, steps, results, gradients, live, huge_pages = json.loads(text.replace("`", '"'))
        nodes: list[Expr] = []
        for name, value, *args in steps:
            nodes.append(ex.node(Fn[name], *(nodes[i] for i in args), value=value))
        return RowProgram(
            tuple(Input(Shape(shape), getattr(torch, dtype)) for shape, dtype in inputs),
            tuple(nodes[i] for i in results),
            tuple(None if i is None else nodes[i] for i in gradients),
            nodes[live],
            huge_pages,
        )


def support(result: Expr) -> Expr:
    """A condition on the per-row inputs alone, outside which the result is 0."""
    conditions = ex.parts(Fn.AND, ex.selected(result)[0])
    found = ex.every(c for c in conditions if not c.stage and not _reads_the_row(c))
    if found is not TRUE:
        return found
    if result.fn in (Fn.ADD, Fn.SUB):
        return reduce(operator.or_, map(support, result.args), FALSE)
    scales_by_a_number = result.fn is Fn.MUL and any(arg.fn is Fn.CONST for arg in result.args)
    return (
        ex.every(map(support, result.args)) if result.fn is Fn.NEG or scales_by_a_number else TRUE
    )


def _reads_the_row(x: Expr) -> bool:
    return any(part.fn is Fn.AT for part in ex.ordered([x]))


@dataclass(frozen=True, eq=False)
class Schedule:
    """The forward's passes, what it saves, and a backward that is pointwise."""

    program: RowProgram
    wanted: tuple[int, ...]  # the inputs that get a gradient

    @cached_property
    def gradients(self) -> dict[int, Expr]:
        return {i: self.program.gradients[i] or ZERO for i in self.wanted}

    @cached_property
    def saved(self) -> list[Expr]:
        """Picks by label too, since a gradient may be written over the logits."""
        return [x for x in ex.ordered(self.gradients.values(), _is_saved) if _is_saved(x)]

    @cached_property
    def passes(self) -> list[list[Expr]]:
        needed = _reductions(ex.ordered([*self.program.results, *self.saved]))
        return [[x for x in needed if x.stage == s] for s in sorted({x.stage for x in needed})]

    @cached_property
    def tangents(self) -> list[int]:
        """The results that the backward needs a tangent for."""
        parts = ex.ordered(self.gradients.values(), lambda x: x.fn in REDUCTIONS)
        return sorted(int(x.value) for x in parts if x.fn is Fn.TANGENT)


def _is_saved(x: Expr) -> bool:
    return x.fn in (*REDUCTIONS, Fn.AT)


def _reductions(parts: list[Expr]) -> list[Expr]:
    return [x for x in parts if x.fn in REDUCTIONS]


@cache
def scheduled(text: str, wanted: tuple[int, ...]) -> Schedule:
    return Schedule(RowProgram.from_text(text), wanted)


def corrected(running: Expr) -> Expr:
    """A running sum once the tops have risen, given it and its partner as they were."""
    _, decay, shift, partner = running.args
    kept = running * decay
    if running.value:
        is_absorbed = ex.equal(decay, 0) & ex.equal(ex.call(Fn.ABS, running), float("inf"))
        kept = ex.where(is_absorbed, 0, kept)
    if partner is ZERO:
        return kept
    return kept + ex.where(ex.equal(partner * decay, 0), 0, partner * decay * shift)
