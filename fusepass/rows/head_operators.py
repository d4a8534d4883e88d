"""The operators that stand for a row program together with the layers that give its logits.

`tensors` are the program's inputs, with hidden states in the place of each head's logits, and then
the weights and biases. `heads` holds three positions in it for each head: hidden states, weight,
and bias or -1. `wanted` are the program's inputs that get a gradient, and `needed` the tensors.

A program with early tangents takes its gradients in the forward, and has one more result: a scalar
-0.0 that is added to the loss. It changes no value, and its incoming gradient scales those saved.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusepass.rows.operators import empty_results, library
from fusepass.rows.program import RowProgram, Schedule, Shape, scheduled

_COMMON = "str program, int[] wanted, int[] needed, int[] heads, int chunk_bytes, Tensor[] tensors"
library.define(
    "_head_program(str program, int[] heads, int chunk_bytes, Tensor[] tensors) -> Tensor[]"
)
library.define(f"_head_forward({_COMMON}) -> Tensor[]")
library.define(f"_head_backward({_COMMON}, Tensor stored, Tensor[] tangents) -> Tensor[]")
library.define(f"_head_both({_COMMON}) -> Tensor[]")
library.define(
    f"_head_settle({_COMMON}, Tensor stored, Tensor[] tangents, Tensor scale, Tensor[] gradients)"
    " -> Tensor"
)
HEAD_PROGRAM = torch.ops.fusepass._head_program.default


class Head(NamedTuple):
    hidden: int
    weight: int
    bias: int


def heads_in(positions: Sequence[int]) -> dict[int, Head]:
    return {positions[i]: Head(*positions[i : i + 3]) for i in range(0, len(positions), 3)}


def chunks_lower_the_peak(logit_bytes: float, half_weight_bytes: float, chunk_bytes: float) -> bool:
    """Across chunks, the gradient of a half weight is summed in float32, which takes twice its
    bytes. That exists first beside a chunk, and then beside the half that it is rounded to.
    """
    chunked = 2 * half_weight_bytes + max(half_weight_bytes, chunk_bytes)
    return chunked < half_weight_bytes + logit_bytes


def empty_gradient(
    schedule: Schedule, position: int, x: Tensor, in_float32: bool = False
) -> Tensor:
    """A weight's gradient has the weight's layout."""
    dtype = torch.float32 if in_float32 else x.dtype
    is_a_weight = position >= len(schedule.program.inputs)
    return torch.empty_like(x, dtype=dtype) if is_a_weight else x.new_empty(x.shape, dtype=dtype)


def empty_gradients(
    schedule: Schedule, needed: Sequence[int], tensors: list[Tensor]
) -> list[Tensor]:
    return [empty_gradient(schedule, i, tensors[i]) for i in needed]


class _Call(NamedTuple):
    """The arguments that the operators share, but for the tensors."""

    program: str
    wanted: list[int]
    needed: list[int]
    heads: list[int]
    chunk_bytes: int

    @property
    def schedule(self) -> Schedule:
        return scheduled(self.program, tuple(self.wanted))


def _remember(ctx: Any, call: _Call, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    ctx.call, ctx.count = call, len(tensors)
    unused = (x for i, x in enumerate(results) if i not in call.schedule.tangents)
    ctx.mark_non_differentiable(*unused)


def _by_position(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    return None, *map(dict(zip(ctx.call.needed, gradients, strict=True)).get, range(ctx.count))


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        *results, stored = torch.ops.fusepass._head_forward.default(*call, tensors)
        _remember(ctx, call, tensors, results)
        ctx.save_for_backward(stored, *tensors)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        stored, *tensors = ctx.saved_tensors
        used = [tangents[i] for i in ctx.call.schedule.tangents]
        found = torch.ops.fusepass._head_backward.default(*ctx.call, tensors, stored, used)
        return _by_position(ctx, found)


class _Early(torch.autograd.Function):
    """The graph's own backward still brings each result's tangent. That shows which rows the loss
    has reached, and lets the first call check the tangents that were assumed.
    """

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        found, count = torch.ops.fusepass._head_both.default(*call, tensors), len(call.needed)
        (*results, stored), gradients = found[:-count], found[-count:]
        _remember(ctx, call, tensors, results)
        is_checked = call.schedule.program.settings.is_checked
        ctx.save_for_backward(stored, *gradients, *(tensors if is_checked else ()))
        return *results, results[0].new_full((), -0.0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        call, (stored, *saved), scale = ctx.call, ctx.saved_tensors, tangents[-1]
        schedule, count = call.schedule, len(call.needed)
        gradients, tensors = saved[:count], saved[count:]
        used = [tangents[i] for i in schedule.tangents]
        # A mean over no labels has a tangent of inf, which must not turn a gradient of 0 to NaN.
        is_reached = ((torch.stack(used, 1) != 0) & schedule.passes_gradient(stored)).any(1)
        scales = torch.where(is_reached, scale, 0), torch.where(is_reached.any(), scale, 0)
        if tensors:
            # After a mismatch this writes the right gradients over the early ones. A schema that
            # said so would have Inductor copy them in every step. Nothing reads them before.
            settle = torch.ops.fusepass._head_settle.default
            is_rewritten = settle(*call, tensors, stored, used, scale, gradients)
            scales = (
                torch.where(is_rewritten, 1, scales[0]),
                torch.where(is_rewritten, 1, scales[1]),
            )
        shapes = {i: kind.shape for i, kind in enumerate(schedule.program.inputs)}
        by_position = zip(call.needed, gradients, strict=True)
        return _by_position(ctx, [_scaled(x, shapes.get(i), *scales) for i, x in by_position])


def _scaled(gradient: Tensor, shape: Shape | None, by_row: Tensor, overall: Tensor) -> Tensor:
    if shape is Shape.WIDE:
        by_row = by_row.reshape(*gradient.shape[:-1], 1)
    factor = by_row if shape in (Shape.WIDE, Shape.ROW) else overall
    return (gradient.float() * factor).to(gradient.dtype)


@torch.library.impl("fusepass::_head_program", "CompositeImplicitAutograd", lib=library)
def _head_program(
    text: str, heads: list[int], chunk_bytes: int, tensors: list[Tensor]
) -> list[Tensor]:
    program, layers = RowProgram.from_text(text), heads_in(heads)
    wanted, needed, is_early = list[int](), list[int](), bool(program.early_tangents)
    for i, gradient in enumerate(program.gradients):
        own = [j for j in layers.get(i, [i]) if j >= 0 and tensors[j].requires_grad]
        if gradient and own and torch.is_grad_enabled():
            wanted, needed = [*wanted, i], needed + own
    call = _Call(text, wanted, needed, heads, chunk_bytes)
    if wanted:
        return list((_Early if is_early else _Recomputing).apply(call, *tensors))
    results = torch.ops.fusepass._head_forward.default(*call, [x.detach() for x in tensors])[:-1]
    return [*results, results[0].new_full((), -0.0)] if is_early else results


def _fake(has_results: bool, has_gradients: bool) -> Any:
    def fake(text: str, wanted: Any, needed: Any, _: Any, __: int, tensors: Any, *rest: Any) -> Any:
        schedule = scheduled(text, tuple(wanted))
        results = empty_results(schedule, tensors[0]) if has_results else []
        return results + (empty_gradients(schedule, needed, tensors) if has_gradients else [])

    return fake


torch.library.register_fake("fusepass::_head_forward", _fake(True, False), lib=library)
torch.library.register_fake("fusepass::_head_backward", _fake(False, True), lib=library)
torch.library.register_fake("fusepass::_head_both", _fake(True, True), lib=library)
torch.library.register_fake(
    "fusepass::_head_settle",
    lambda *arguments: arguments[-2].new_empty((), dtype=torch.bool),
    lib=library,
)
