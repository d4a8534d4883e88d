"""The operators that stand for a row program in a graph. `kernels/rows/` implements them.

A pass inserts `_row_program`, or `_head_program` if the program has taken in the layers that give
its logits. When autograd traces either, it becomes calls to the operators in `PHASES`. Those all
start with the program's text and `needed`, which together name a `Plan`, and the plan's tensors.

A program with early tangents takes its gradients in the forward, and has one more result: a scalar
-0.0 that is added to the loss. It changes no value, and its incoming gradient scales those saved.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusepass._torch import autograd
from fusepass.rows.calculus import LIVE_ZERO
from fusepass.rows.expressions import FALSE
from fusepass.rows.plan import Plan, planned
from fusepass.rows.program import RowProgram, Shape

library = torch.library.Library("fusepass", "FRAGMENT")


def _define(name: str, parameters: str, returns: str = "Tensor[]") -> Any:
    library.define(f"{name}({parameters}) -> {returns}")
    return getattr(torch.ops.fusepass, name).default


ROW_PROGRAM = _define("_row_program", "str program, Tensor[] tensors")
HEAD_PROGRAM = _define("_head_program", "str program, Tensor[] tensors")
KEEP_LIVE = _define("_keep_live", "Tensor x", "Tensor")

_GIVEN = "str program, int[] needed, Tensor[] tensors"
_GIVEN_LATER = f"{_GIVEN}, Tensor stored, Tensor[] tangents"
# Gives the results, and then what is stored for the backward: a few floats for each row.
_FORWARD = _define("_row_forward", _GIVEN)
_BACKWARD = _define("_row_backward", _GIVEN_LATER)
# Gives what the forward does, and then the gradients for the early tangents.
_BOTH = _define("_head_both", _GIVEN)
# Checks the early tangents, and gives whether it has had to write the gradients again.
_SETTLE = _define("_head_settle", f"{_GIVEN_LATER}, Tensor scale, Tensor[] gradients", "Tensor")
# The kernels that each operator launches when all goes well.
PHASES = {
    _FORWARD: ["forward"],
    _BACKWARD: ["backward"],
    _BOTH: ["forward", "backward"],
    _SETTLE: [],
}


def _run_program(text: str, tensors: list[Tensor]) -> list[Tensor]:
    program = RowProgram.from_text(text)
    sources = (program.sources_of(i) for i, gradient in enumerate(program.gradients) if gradient)
    needed = tuple(i for positions in sources for i in positions if tensors[i].requires_grad)
    if needed and torch.is_grad_enabled():
        function = _GradientsInForward if program.early_tangents else _GradientsInBackward
        # Autograd must not be led to a tensor that is only used detached, such as a teacher's.
        given = (x if i in needed else x.detach() for i, x in enumerate(tensors))
        savable = (x.clone() if x.is_inference() else x for x in given)
        return list(function.apply(text, needed, *savable))
    *results, _ = _FORWARD(text, [], [x.detach() for x in tensors])
    return [*results, results[0].new_full((), -0.0)] if program.early_tangents else results


def _remember(ctx: Any, text: str, needed: tuple[int, ...], results: list[Tensor]) -> None:
    ctx.text, ctx.plan = text, planned(text, needed)
    # A result with slopes of 0, as x ** 0 has, needs no tangent and still requires a gradient.
    pairs = zip(results, ctx.plan.program.passes_gradient, strict=True)
    unused = (
        x
        for i, (x, passes) in enumerate(pairs)
        if passes is FALSE and i not in ctx.plan.schedule.tangents
    )
    ctx.mark_non_differentiable(*unused)


def _for_each_argument(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """What a backward returns. The first two arguments are the text and `needed`."""
    by_argument = {2 + i: x for i, x in zip(ctx.plan.needed, gradients, strict=True)}
    return tuple(by_argument.get(i) for i in range(len(ctx.needs_input_grad)))


class _GradientsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, text: str, needed: tuple[int, ...], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        *results, stored = _FORWARD(text, needed, tensors)
        _remember(ctx, text, needed, results)
        ctx.save_for_backward(stored, *tensors)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        stored, *tensors = ctx.saved_tensors
        used = [tangents[i] for i in ctx.plan.schedule.tangents]
        return _for_each_argument(ctx, _BACKWARD(ctx.text, ctx.plan.needed, tensors, stored, used))


class _GradientsInForward(torch.autograd.Function):
    """The graph's own backward still brings each result's tangent. That shows which rows the loss
    has reached, and lets the first call check the tangents that were assumed.
    """

    @staticmethod
    def forward(
        ctx: Any, text: str, needed: tuple[int, ...], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        found = _BOTH(text, needed, tensors)
        (*results, stored), gradients = found[: -len(needed)], found[-len(needed) :]
        _remember(ctx, text, needed, results)
        is_checked = ctx.plan.program.settings.is_checked
        ctx.save_for_backward(stored, *gradients, *(tensors if is_checked else ()))
        return *results, results[0].new_full((), -0.0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        plan: Plan = ctx.plan
        stored, *saved = ctx.saved_tensors
        gradients, tensors = saved[: len(plan.needed)], saved[len(plan.needed) :]
        used, scale = [tangents[i] for i in plan.schedule.tangents], tangents[-1]
        # A mean over no labels has a tangent of inf, which must not turn a gradient of 0 to NaN.
        is_reached = plan.schedule.reached_rows(stored, used)
        scales = [torch.where(is_reached, scale, 0), torch.where(is_reached.any(), scale, 0)]
        if tensors:
            # After a mismatch this writes the right gradients over the early ones. A schema that
            # said so would have Inductor copy them in every step. Nothing reads them before.
            is_rewritten = _SETTLE(ctx.text, plan.needed, tensors, stored, used, scale, gradients)
            scales = [torch.where(is_rewritten, 1, each) for each in scales]
        pairs = zip(plan.needed, gradients, strict=True)
        return _for_each_argument(ctx, [_scaled(x, plan.shape(i), *scales) for i, x in pairs])


def _scaled(gradient: Tensor, shape: Shape, by_row: Tensor, overall: Tensor) -> Tensor:
    if shape is Shape.WIDE:
        by_row = by_row.reshape(*gradient.shape[:-1], 1)
    factor = overall if shape is Shape.COLUMN else by_row
    if type(gradient) is Tensor and gradient.dtype == factor.dtype and not autograd.keeps_graph():
        return gradient.mul_(factor)  # Uncompiled, nothing else would spare a copy of the weight.
    return (gradient.float() * factor).to(gradient.dtype)


class _KeepLive(torch.autograd.Function):
    """The identity, on a row program's result.

    A program takes a tangent of 0 to mean that its result was discarded. A float weight of 0 gives
    that tangent too, but leaves a NaN in the loss, which must reach the gradient as it does in
    eager. So where the result is not finite, the 0 becomes the tiny `LIVE_ZERO`. If a select
    really does discard the row, the gate that it puts before this call turns that back into 0.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Tensor:
        return torch.where(ctx.saved_tensors[0].isfinite() | (tangent != 0), tangent, LIVE_ZERO)


library.impl("_keep_live", lambda x: _KeepLive.apply(x), "CompositeImplicitAutograd")
library.impl("_row_program", _run_program, "CompositeImplicitAutograd")
library.impl("_head_program", _run_program, "CompositeImplicitAutograd")


@torch.library.register_fake(_FORWARD, lib=library)
def _fake_forward(text: str, needed: list[int], tensors: list[Tensor]) -> list[Tensor]:
    return planned(text, tuple(needed)).schedule.empty_results(tensors[0])


@torch.library.register_fake(_BACKWARD, lib=library)
def _fake_backward(text: str, needed: list[int], tensors: list[Tensor], *_: object) -> list[Tensor]:
    return planned(text, tuple(needed)).empty_gradients(tensors)


@torch.library.register_fake(_BOTH, lib=library)
def _fake_both(text: str, needed: list[int], tensors: list[Tensor]) -> list[Tensor]:
    return _fake_forward(text, needed, tensors) + _fake_backward(text, needed, tensors)


@torch.library.register_fake(_SETTLE, lib=library)
def _fake_settle(text: str, needed: list[int], tensors: list[Tensor], *_: object) -> Tensor:
    return tensors[0].new_empty((), dtype=torch.bool)
