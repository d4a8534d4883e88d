"""The operators that stand for a row program together with the layers that give its logits.

`tensors` are the program's inputs, with hidden states in the place of each head's logits, and then
the weights and biases. `heads` holds three positions in it for each head: hidden states, weight,
and bias or -1. `wanted` are the program's inputs that get a gradient, and `needed` the tensors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusepass.rows.operators import empty_results, library
from fusepass.rows.program import Schedule, Shape, scheduled

_COMMON = "str program, int[] wanted, int[] needed, int[] heads, int chunk_bytes, Tensor[] tensors"
# If it is early, gradients are taken in the forward, and one more result carries them. It is -0,
# and the loss that it is added to passes its own tangent on to it.
library.define(
    "_head_program(str program, int[] heads, int chunk_bytes, Tensor[] tensors, bool is_early)"
    " -> Tensor[]"
)
library.define(f"_head_forward({_COMMON}) -> Tensor[]")
library.define(f"_head_backward({_COMMON}, Tensor saved, Tensor[] tangents) -> Tensor[]")
library.define(f"_head_both({_COMMON}) -> Tensor[]")
HEAD_PROGRAM = torch.ops.fusepass._head_program.default


class Head(NamedTuple):
    hidden: int
    weight: int
    bias: int


def heads_in(positions: Sequence[int]) -> dict[int, Head]:
    return {positions[i]: Head(*positions[i : i + 3]) for i in range(0, len(positions), 3)}


def empty_gradients(schedule: Schedule, needed: list[int], tensors: list[Tensor]) -> list[Tensor]:
    """Whatever is summed over rows is float32. A weight's gradient has the weight's layout."""
    shapes = {i: kind.shape for i, kind in enumerate(schedule.program.inputs)}
    return [
        tensors[i].new_empty(tensors[i].shape)
        if shapes.get(i) is Shape.WIDE
        else torch.empty_like(tensors[i], dtype=torch.float32)
        if i not in shapes
        else tensors[i].new_empty(tensors[i].shape, dtype=torch.float32)
        for i in needed
    ]


def _by_position(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    found = {i: g.to(ctx.dtypes[i]) for i, g in zip(ctx.call[2], gradients, strict=True)}
    return None, *map(found.get, range(len(ctx.dtypes)))


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        *results, saved = torch.ops.fusepass._head_forward.default(*call, tensors)
        ctx.call, ctx.dtypes = call, [x.dtype for x in tensors]
        ctx.save_for_backward(saved, *tensors)
        ctx.used = scheduled(call[0], tuple(call[1])).tangents
        ctx.mark_non_differentiable(*(x for i, x in enumerate(results) if i not in ctx.used))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        (saved, *tensors), used = ctx.saved_tensors, [tangents[i] for i in ctx.used]
        found = torch.ops.fusepass._head_backward.default(*ctx.call, tensors, saved, used)
        return _by_position(ctx, found)


class _Early(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        found = torch.ops.fusepass._head_both.default(*call, tensors)
        results, gradients = found[: -len(call[2])], found[-len(call[2]) :]
        ctx.call, ctx.dtypes = call, [x.dtype for x in tensors]
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(*results)
        return *results, results[0].new_full((), -0.0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        return _by_position(ctx, [x.float() * tangents[-1] for x in ctx.saved_tensors])


@torch.library.impl("fusepass::_head_program", "CompositeImplicitAutograd", lib=library)
def _head_program(
    program: str, heads: list[int], chunk_bytes: int, tensors: list[Tensor], is_early: bool
) -> list[Tensor]:
    layers, wanted, needed = heads_in(heads), list[int](), list[int]()
    for i, gradient in enumerate(scheduled(program, ()).program.gradients):
        own = [j for j in layers.get(i, [i]) if j >= 0 and tensors[j].requires_grad]
        if gradient and own and torch.is_grad_enabled():
            wanted, needed = [*wanted, i], needed + own
    call = (program, wanted, needed, heads, chunk_bytes)
    if wanted:
        return list((_Early if is_early else _Recomputing).apply(call, *tensors))
    results = torch.ops.fusepass._head_forward.default(*call, [x.detach() for x in tensors])[:-1]
    return [*results, results[0].new_full((), -0.0)] if is_early else results


def _fake(has_results: slice, has_gradients: bool) -> Any:
    def fake(text: str, wanted: Any, needed: Any, _: Any, __: int, tensors: Any, *rest: Any) -> Any:
        schedule = scheduled(text, tuple(wanted))
        gradients = empty_gradients(schedule, needed if has_gradients else [], tensors)
        return empty_results(schedule, tensors[0])[has_results] + gradients

    return fake


torch.library.register_fake("fusepass::_head_forward", _fake(slice(None), False), lib=library)
torch.library.register_fake("fusepass::_head_backward", _fake(slice(0), True), lib=library)
torch.library.register_fake("fusepass::_head_both", _fake(slice(-1), True), lib=library)
