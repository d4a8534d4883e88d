"""A row program as data, and the schedule that its kernels are generated from."""

import json
import math
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fusepass.rows import expressions as ex
from fusepass.rows.expressions import REDUCTIONS, TRUE, ZERO, Expr, Fn


class Shape(Enum):
    WIDE = "wide"  # rows x n
    COLUMN = "column"  # n
    ROW = "row"  # a float for each row
    LABEL = "label"  # an int64 for each row, in [0, n)


@dataclass(frozen=True)
class Input:
    shape: Shape
    dtype: torch.dtype

    @property
    def has_columns(self) -> bool:
        return self.shape in (Shape.WIDE, Shape.COLUMN)


class Head(NamedTuple):
    """An output layer that a program has taken in, as positions among the operator's tensors."""

    hidden: int  # the hidden states stand in the place of the input that the layer gives
    weight: int
    bias: int | None


class ColumnShard(NamedTuple):
    """This rank's part of rows whose columns are spread over several."""

    group: str  # the name of their process group
    ranks: int
    first: int  # this rank's first column
    length: int  # of a whole row

    @property
    def widest(self) -> int:
        return math.ceil(self.length / self.ranks)


class Settings(NamedTuple):
    site: str = ""  # its name in `sites`
    is_checked: bool = False  # its first call is compared with the calls that it replaced
    guards: bool = False  # what is discarded sends no gradient back, even from a NaN
    huge_pages: bool = True
    chunk_bytes: int = 0  # the most that a head's logits may take at a time
    tail_weights: int = 0  # this many of the last inputs are the rows' weights in the loss
    has_half_tail: bool = False  # the graph computes its tangents in 16 bits, unlike the early ones


@dataclass(frozen=True)
class RowProgram:
    inputs: tuple[Input, ...]  # the first is wide
    results: tuple[Expr, ...]  # a float32 for each row
    gradients: tuple[Expr | None, ...]  # for each input, in terms of the results' tangents
    # For each result, the rows in which it sends any gradient back.
    passes_gradient: tuple[Expr, ...]
    live: Expr = TRUE  # any other row is not read, and its results and gradients are 0
    # If the gradients are taken in the forward: each result's tangent when the loss's own is 1.
    early_tangents: tuple[Expr, ...] = ()
    settings: Settings = Settings()
    heads: tuple[Head, ...] = ()
    shard: ColumnShard | None = None

    def sources_of(self, position: int) -> list[int]:
        """The tensors that an input is computed from: those of its head, or the input itself."""
        head = next((head for head in self.heads if head.hidden == position), None)
        return [i for i in head if i is not None] if head else [position]

    def to_text(self) -> str:
        """The first argument of our operators. No saved program holds it, so it may change."""
        groups = (self.results, self.gradients, self.passes_gradient, self.early_tangents)
        nodes = ex.ordered([*(x for roots in groups for x in roots if x), self.live])
        index = {x: i for i, x in enumerate(nodes)}
        fields = [
            [[each.shape.value, str(each.dtype).removeprefix("torch.")] for each in self.inputs],
            [
                [x.fn.name, x.number, x.slot, x.absorbs_infinity, *map(index.get, x.args)]
                for x in nodes
            ],
            [[x and index[x] for x in roots] for roots in groups],
            index[self.live],
            self.settings,
            self.heads,
            self.shard,
        ]
        # Inductor's C++ wrapper pastes the text between quotes, and escapes nothing.
        return json.dumps(fields, separators=(",", ":")).replace('"', "`")

    @staticmethod
    @cache
    def from_text(text: str) -> "RowProgram":
        inputs, steps, groups, live, settings, heads, shard = json.loads(text.replace("`", '"'))
        results, gradients, passes_gradient, early_tangents = groups
        nodes: list[Expr] = []
        for name, number, slot, absorbs, *positions in steps:
            args = (nodes[i] for i in positions)
            nodes.append(
                ex.node(Fn[name], *args, number=number, slot=slot, absorbs_infinity=absorbs)
            )
        return RowProgram(
            tuple(Input(Shape(shape), getattr(torch, dtype)) for shape, dtype in inputs),
            tuple(nodes[i] for i in results),
            tuple(None if i is None else nodes[i] for i in gradients),
            tuple(nodes[i] for i in passes_gradient),
            nodes[live],
            tuple(nodes[i] for i in early_tangents),
            Settings(*settings),
            tuple(Head(*head) for head in heads),
            shard and ColumnShard(*shard),
        )


def support(result: Expr) -> Expr:
    """A condition on the per-row inputs alone, outside which the result is 0."""
    conditions = ex.parts(Fn.AND, ex.selected(result)[0])
    found = ex.every(c for c in conditions if not c.stage and not _reads_the_row(c))
    if found is not TRUE:
        return found
    if result.fn in (Fn.ADD, Fn.SUB):
        return ex.some(map(support, result.args))
    if result.fn is Fn.NEG or result.fn in ex.ROUNDINGS.values():
        return support(result.args[0])
    if result.fn is Fn.DIV and _is_an_ordinary_number(result.args[1]):
        return support(result.args[0])
    if result.fn is Fn.MUL and any(map(_is_an_ordinary_number, result.args)):
        return ex.every(map(support, result.args))
    return TRUE


def _is_an_ordinary_number(x: Expr) -> bool:
    return x.fn is Fn.LENGTH or bool(x.number and math.isfinite(x.number))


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
        """The reductions that the backward reads. An element picked by label is saved too, since
        a gradient may be written over the logits.
        """
        return [x for x in ex.ordered(self.gradients.values(), _is_saved) if _is_saved(x)]

    @cached_property
    def stored(self) -> list[Expr]:
        """What the forward writes for each row besides its results. After the saved values, a head
        stores whether each result passes a gradient, and then any early tangents.
        """
        program = self.program
        used = self.tangents if program.heads else []
        passes = (ex.as_number(program.passes_gradient[i]) for i in used)
        early = (program.early_tangents[i] for i in used if program.early_tangents)
        return [*self.saved, *passes, *early]

    def empty_results(self, first_input: Tensor) -> list[Tensor]:
        """What the forward writes to: the results, and then the matrix of what is stored."""
        rows = first_input.numel() // first_input.size(-1)
        shapes: list[tuple[int, ...]] = [(rows,) for _ in self.program.results]
        shapes.append((rows, len(self.stored)))
        return [first_input.new_empty(shape, dtype=torch.float32) for shape in shapes]

    def reached_rows(self, stored: Tensor, tangents: list[Tensor]) -> Tensor:
        """Whether each row gets a tangent that is not 0 for a result that passes it on."""
        return ((torch.stack(tangents, 1) != 0) & self.passes_gradient(stored)).any(1)

    def passes_gradient(self, stored: Tensor) -> Tensor:
        """For each row and each tangent, whether that result sends any gradient back."""
        return stored[:, len(self.saved) :][:, : len(self.tangents)] != 0

    def early_tangents(self, stored: Tensor) -> Tensor:
        return stored[:, len(self.saved) + len(self.tangents) :]

    @cached_property
    def passes(self) -> list[list[Expr]]:
        needed = [
            x for x in ex.ordered([*self.program.results, *self.stored]) if x.fn in REDUCTIONS
        ]
        return [[x for x in needed if x.stage == s] for s in sorted({x.stage for x in needed})]

    @cached_property
    def tangents(self) -> list[int]:
        """The results that the backward needs a tangent for."""
        parts = ex.ordered(self.gradients.values(), lambda x: x.fn in REDUCTIONS)
        return sorted(x.slot for x in parts if x.fn is Fn.TANGENT)


def _is_saved(x: Expr) -> bool:
    return x.fn in (*REDUCTIONS, Fn.AT)


def corrected(running: Expr) -> Expr:
    """A running sum after the maxima have risen, in terms of the sums as they were before."""
    _, decay, shift, weight = running.args
    kept = running * decay
    if running.absorbs_infinity:
        is_absorbed = ex.equal(decay, 0) & ex.equal(ex.call(Fn.ABS, running), float("inf"))
        kept = ex.where(is_absorbed, 0, kept)
    if weight is ZERO:
        return kept
    return kept + ex.where(ex.equal(weight * decay, 0), 0, weight * decay * shift)
