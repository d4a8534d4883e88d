"""A schedule evaluated by ATen: its per-row maths, or all of it when its kernel has failed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusepass._torch import fakes
from fusepass.kernels.rows.printing import LARGEST
from fusepass.rows.expressions import ONE, Expr, Fn, ordered
from fusepass.rows.plan import UNFUSED_CHUNK_ELEMENTS, Plan, row_count, slices
from fusepass.rows.program import Schedule, Shape


def evaluated(
    schedule: Schedule, roots: list[Expr], inputs: Sequence[Tensor], known: dict[Expr, Tensor]
) -> list[Tensor]:
    """Each value is rows x n, rows x 1 or a scalar.

    The whole row is taken at once, so the maxima are final and no running sum is ever corrected.
    """
    n, device = inputs[0].size(-1), inputs[0].device
    rows = inputs[0].numel() // n

    def read(x: Expr) -> Tensor:
        return inputs[x.slot].reshape(-1, n if schedule.program.inputs[x.slot].has_columns else 1)

    def evaluate(x: Expr, *args: Tensor) -> Tensor:
        match x.fn:
            case Fn.CONST | Fn.LENGTH:
                # torch.tensor would copy from the host, which a CUDA graph cannot record.
                dtype = torch.bool if x.is_boolean else torch.float32
                return torch.full(
                    (), n if x.number is None else x.number, dtype=dtype, device=device
                )
            case Fn.LOAD | Fn.ROW:
                return read(x).float()
            case Fn.LABEL:
                return read(x)
            case Fn.AT:
                return read(x).expand(rows, n).gather(1, args[0]).float()
            case Fn.COLUMN:
                return torch.arange(n, device=device, dtype=torch.float32)
            case Fn.IS_LABEL:
                return torch.arange(n, device=device) == args[0]
            case Fn.MAX | Fn.SHIFT_MAX:
                numbers = args[0].masked_fill(args[0].isnan(), -torch.inf)
                largest = numbers.expand(rows, n).amax(1, keepdim=True)
                return largest if x.fn is Fn.MAX else largest.clamp(-LARGEST, LARGEST)
            case Fn.SUM | Fn.RUNNING:
                return args[0].expand(rows, n).sum(1, keepdim=True)
            case Fn.MAX_DELTA:
                return args[0]  # any value will do, as only a correction would read it
            case Fn.ROUND_BFLOAT16:
                return args[0].bfloat16().float()
            case Fn.ROUND_FLOAT16:
                return args[0].half().float()
        return getattr(torch, x.fn.value.aten)(*args)

    for x in ordered([*roots, schedule.program.live], known.__contains__):
        if x not in known:
            known[x] = evaluate(x, *(known[arg] for arg in x.args))
    live = known[schedule.program.live].expand(rows, 1)
    return [torch.where(live, known[root], 0) for root in roots]


def live_rows(schedule: Schedule, inputs: Sequence[Tensor]) -> Tensor:
    """Whether each row counts in the loss. This reads only the per-row inputs."""
    return evaluated(schedule, [ONE], inputs, {})[0][:, 0] != 0


def launch(
    schedule: Schedule, phase: str, inputs: Sequence[Tensor], others: Sequence[Tensor]
) -> int:
    """Does what a kernel does, a chunk of rows at a time."""
    plan, length, rows = Plan(schedule), inputs[0].size(-1), row_count(inputs)
    if fakes.is_on_cpu(inputs[0]):  # a GPU's gather asserts the range itself, without a wait
        for x, kind in zip(inputs, schedule.program.inputs, strict=True):
            if kind.shape is Shape.LABEL and (is_bad := (x < 0) | (x >= length)).any():
                return int(is_bad.nonzero()[0]) + 1
    # The gradients come last. All that comes before them has an entry for each row.
    shapes = [plan.shape(i) for i in schedule.wanted] if phase == "backward" else []
    shapes = [Shape.ROW] * (len(others) - len(shapes)) + shapes
    run = forward if phase == "forward" else backward
    for chunk in slices(rows, max(1, UNFUSED_CHUNK_ELEMENTS // length)):
        parts = [
            x if shape is Shape.COLUMN else (x.view(rows, -1) if shape is Shape.WIDE else x)[chunk]
            for x, shape in zip(others, shapes, strict=True)
        ]
        run(schedule, plan.at_rows(inputs, chunk), parts)
    return 0


def forward(
    schedule: Schedule,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    known: dict[Expr, Tensor] | None = None,
) -> int:
    roots = [*schedule.program.results, *schedule.stored]
    values = evaluated(schedule, roots, inputs, known or {})
    for target, value in zip([*outputs[:-1], *outputs[-1].unbind(1)], values, strict=True):
        target.copy_(value[:, 0])
    return 0


def backward(schedule: Schedule, inputs: Sequence[Tensor], others: Sequence[Tensor]) -> int:
    saved, *rest = others
    count, roots = len(schedule.tangents), list(schedule.gradients.values())
    known = {x: saved[:, i, None] for i, x in enumerate(schedule.saved)}
    tangents = dict(zip(schedule.tangents, rest, strict=False))
    known |= {x: tangents[x.slot][:, None] for x in ordered(roots) if x.fn is Fn.TANGENT}
    values = evaluated(schedule, roots, inputs, known)
    for i, target, value in zip(schedule.wanted, rest[count:], values, strict=True):
        if schedule.program.inputs[i].shape is Shape.COLUMN:
            target[0] += value.expand(-1, target.size(1)).sum(0)
        else:
            target.view(len(value), -1).copy_(value)
    return 0
