"""Runs a row program's kernels: lays out their arguments, and chooses their launch settings."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import fakes
from fusepass.kernels import huge_pages
from fusepass.kernels.rows import building, triton
from fusepass.rows.expressions import ordered
from fusepass.rows.program import Schedule, Shape

# Gets the inputs, then the other tensors. Returns 0, or 1 plus a row whose label is out of range.
Launch = Callable[[Sequence[Tensor], Sequence[Tensor]], int]
# The same, with the phase first.
Launcher = Callable[[str, Sequence[Tensor], Sequence[Tensor]], int]
_VECTOR_BYTES = 16
_MOST_STEPS_FOR_A_LARGE_BLOCK = 40
_COLUMN_COPIES = 16  # of a column's gradient, so that fewer of a GPU's atomic additions collide


class LabelError(IndexError, RuntimeError):
    """Eager raises the first for cross_entropy and the second for gather."""


def _with_layout(x: Tensor, has_columns: bool) -> tuple[Tensor, int, int, int]:
    """The tensor, copied only if it must be, with (inner, outer, step) as the kernels take them."""
    if not has_columns:
        return x, len(x), 0, x.stride(0)
    if x.ndim == 1:
        return x.contiguous(), 1, 0, 0
    runs: list[tuple[int, int]] = []  # the size and stride of dims that can be flattened together
    for size, stride in zip(x.shape[-2::-1], x.stride()[-2::-1], strict=True):
        if runs and math.prod(runs[-1]) == stride:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, stride))
    if len(runs) > 2 or (x.stride(-1) != 1 and x.size(-1) > 1):
        return _with_layout(x.contiguous(), True)
    inner, step = runs[0] if runs else (1, 0)
    outer = runs[1][1] if len(runs) == 2 else 0
    return x, max(inner, 1), outer, step


def _cpp(schedule: Schedule, phase: str) -> Launch:
    library = building.start_cpp_library(schedule)()
    kernel = getattr(library, f"row_{phase}")
    kernel.restype = ctypes.c_int64
    have_columns = [kind.has_columns for kind in schedule.program.inputs]

    def launch(inputs: Sequence[Tensor], others: Sequence[Tensor]) -> int:
        n, is_one_row = inputs[0].size(-1), inputs[0].ndim == 1
        layouts = list(map(_with_layout, inputs, have_columns))  # keeps any copies alive
        layouts += (_with_layout(x, is_one_row or x.ndim > 1) for x in others)
        numbers = [inputs[0].numel() // n, n, torch.get_num_threads()]
        for tensor, *layout in layouts:
            numbers += (tensor.data_ptr(), *layout)
        return int(kernel((ctypes.c_int64 * len(numbers))(*numbers)))

    return launch


def triton_settings(schedule: Schedule, phase: str, n: int) -> dict[str, Any]:
    """The block is as large as it can be before threads run out of registers."""
    shapes = [kind.shape for kind in schedule.program.inputs]
    if phase == "forward":
        steps = ordered(x for reductions in schedule.passes for x in reductions)
    else:
        steps = ordered(schedule.gradients.values(), lambda x: not x.is_wide)
    wide_steps = [x for x in steps if x.is_wide]
    is_small = shapes.count(Shape.WIDE) <= 2 and len(wide_steps) <= _MOST_STEPS_FOR_A_LARGE_BLOCK
    block = min(4096 if is_small else 2048, 1 << (n - 1).bit_length())
    return {
        "BLOCK": block,
        "num_warps": max(1, min(8, block // 256)),
        # With this many, two blocks fit on a multiprocessor. A small program needs fewer anyway.
        "maxnreg": None if is_small else 128,
        "debug": phase == "forward" and Shape.LABEL in shapes,  # or the labels go unchecked
        "sanitize_overflow": False,
        "enable_fp_fusion": False,  # an FMA would let a huge logit differ from its own maximum
    }


def triton_arguments(
    schedule: Schedule, phase: str, tensors: Sequence[Tensor]
) -> list[Tensor | int]:
    """Each tensor with its layout, the unit of each that has columns, and the row's length."""
    arguments: list[Tensor | int] = []
    units, n = [], tensors[0].size(-1)
    for x, has_columns in zip(tensors, triton.tensors_of(schedule, phase).values(), strict=True):
        if not has_columns:
            arguments += (x, x.stride(0))
            continue
        x, inner, outer, step = _with_layout(x, True)
        unit = _VECTOR_BYTES // x.element_size()
        reach = math.ceil(n / unit) * unit  # how far into a row the kernel may read
        # The step of a single row means nothing, but says how the next call's rows may lie.
        strides = (outer, step, x.stride(-2) if x.ndim > 1 else n)
        is_aligned = x.data_ptr() % _VECTOR_BYTES == 0 and all(s % unit == 0 for s in strides)
        if not is_aligned or (reach > n and not _has_padding(x, reach)):
            unit, reach = 1, n
        arguments += (x, inner, outer // unit, step // unit, reach // unit)
        units.append(unit)
    return [*arguments, *units, n]


def _has_padding(x: Tensor, reach: int) -> bool:
    """Whether each row has memory of its own up to the reach, as in a chunk of logits."""
    if x.ndim != 2 or x.stride(0) < reach:
        return False
    end = int(x.storage_offset()) + (len(x) - 1) * x.stride(0) + reach
    return end * x.element_size() <= x.untyped_storage().nbytes()


def _triton(schedule: Schedule, phase: str) -> Launch:
    kernel = building.triton_kernel(schedule, phase)
    settings_for = cache(lambda n: triton_settings(schedule, phase, n))

    def launch(inputs: Sequence[Tensor], others: Sequence[Tensor]) -> int:
        n = inputs[0].size(-1)
        settings = settings_for(n)
        blocks = 1 if phase == "forward" else math.ceil(n / settings["BLOCK"])
        arguments = triton_arguments(schedule, phase, [*inputs, *others])
        with torch.cuda.device_of(inputs[0]):
            kernel[(inputs[0].numel() // n * blocks,)](*arguments, **settings)
        return 0

    return launch


@cache
def built(schedule: Schedule, phase: str, is_on_cpu: bool) -> Launch:
    return (_cpp if is_on_cpu else _triton)(schedule, phase)


def forward(launch: Launcher, schedule: Schedule, inputs: Sequence[Tensor]) -> list[Tensor]:
    shard, outputs = schedule.program.shard, schedule.empty_results(inputs[0])
    if failed := launch("forward", inputs, outputs):
        n = shard.length if shard else inputs[0].size(-1)
        given = (int(x[failed - 1]) for x in inputs if x.dtype == torch.int64)
        label = next(label for label in given if not 0 <= label < n)
        raise LabelError(f"Target {label} is out of bounds for {n} classes.")
    return outputs


def backward(
    launch: Launcher,
    schedule: Schedule,
    inputs: Sequence[Tensor],
    given: list[Tensor],
    gradients: list[Tensor],
) -> list[Tensor]:
    """`given` is what the forward stored, and then the tangents."""
    copies = torch.get_num_threads() if fakes.is_on_cpu(inputs[0]) else _COLUMN_COPIES
    targets = [
        x.new_zeros(copies, len(x)) if schedule.program.inputs[i].shape is Shape.COLUMN else x
        for i, x in zip(schedule.wanted, gradients, strict=True)
    ]
    launch("backward", inputs, [*given, *targets])
    return [
        x if target is x else target.sum(0) for x, target in zip(gradients, targets, strict=True)
    ]


def on_huge_pages(schedule: Schedule, fresh: Tensor) -> Tensor:
    wants = fakes.is_on_cpu(fresh) and schedule.program.settings.huge_pages
    return huge_pages.advise(fresh) if wants else fresh
