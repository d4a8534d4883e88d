"""The operators that stand for a row program in a graph. `kernels` implements the two halves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusepass.rows.calculus import LIVE_ZERO
from fusepass.rows.program import Schedule, Shape, scheduled

library = torch.library.Library("fusepass", "FRAGMENT")
library.define("_row_program(str program, Tensor[] inputs) -> Tensor[]")
# The results, and then what the backward needs: a few floats for each row.
library.define("_row_forward(str program, int[] wanted, Tensor[] inputs) -> Tensor[]")
library.define(
    "_row_backward(str program, int[] wanted, Tensor[] inputs, Tensor saved, Tensor[] tangents)"
    " -> Tensor[]"
)
library.define("_keep_live(Tensor x) -> Tensor")
ROW_PROGRAM = torch.ops.fusepass._row_program.default
KEEP_LIVE = torch.ops.fusepass._keep_live.default


def empty_results(schedule: Schedule, logits: Tensor) -> list[Tensor]:
    rows = logits.numel() // logits.size(-1)
    shapes = [(rows,)] * len(schedule.program.results) + [(rows, len(schedule.stored))]
    return [logits.new_empty(shape, dtype=torch.float32) for shape in shapes]


def empty_gradients(schedule: Schedule, inputs: Sequence[Tensor]) -> list[Tensor]:
    """That of a per-column input is a sum over rows, and so is float32."""
    shapes = [schedule.program.inputs[i].shape for i in schedule.wanted]
    return [
        inputs[i].new_empty(inputs[i].shape, dtype=None if shape is Shape.WIDE else torch.float32)
        for i, shape in zip(schedule.wanted, shapes, strict=True)
    ]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: str, wanted: list[int], *inputs: Tensor) -> tuple[Tensor, ...]:
        *results, saved = torch.ops.fusepass._row_forward.default(program, wanted, inputs)
        ctx.program, ctx.wanted = program, wanted
        ctx.save_for_backward(saved, *inputs)
        used = scheduled(program, tuple(wanted)).tangents
        ctx.mark_non_differentiable(*(x for i, x in enumerate(results) if i not in used))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        saved, *inputs = ctx.saved_tensors
        used = [tangents[i] for i in scheduled(ctx.program, tuple(ctx.wanted)).tangents]
        found = torch.ops.fusepass._row_backward.default(
            ctx.program, ctx.wanted, inputs, saved, used
        )
        gradients = {i: g.to(inputs[i].dtype) for i, g in zip(ctx.wanted, found, strict=True)}
        return None, None, *map(gradients.get, range(len(inputs)))


def _row_program(program: str, inputs: list[Tensor]) -> list[Tensor]:
    possible = scheduled(program, ()).program.gradients
    wanted = [i for i, x in enumerate(inputs) if x.requires_grad and possible[i]]
    if wanted and torch.is_grad_enabled():
        return list(_Differentiable.apply(program, wanted, *inputs))
    return torch.ops.fusepass._row_forward.default(program, [], [x.detach() for x in inputs])[:-1]


class _KeepLive(torch.autograd.Function):
    """The identity, on a row program's result.

    A program takes a tangent of 0 to mean that its result was discarded. A float weight of 0 gives
    that tangent too, but leaves a NaN in the loss, which must reach the gradient as it does in
    eager. So here the 0 becomes a mark where the result is not finite. A select that really does
    discard the row puts a gate before this call, as before any at risk, which clears the mark.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Tensor:
        return torch.where(ctx.saved_tensors[0].isfinite() | (tangent != 0), tangent, LIVE_ZERO)


library.impl("_keep_live", lambda x: _KeepLive.apply(x), "CompositeImplicitAutograd")
library.impl("_row_program", _row_program, "CompositeImplicitAutograd")
torch.library.register_fake(
    "fusepass::_row_forward",
    lambda text, wanted, inputs: empty_results(scheduled(text, tuple(wanted)), inputs[0]),
    lib=library,
)
torch.library.register_fake(
    "fusepass::_row_backward",
    lambda text, wanted, inputs, *_: empty_gradients(scheduled(text, tuple(wanted)), inputs),
    lib=library,
)
