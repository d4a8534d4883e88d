"""A schedule evaluated with ATen's operators, for when its kernel cannot be built."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusepass.kernels.rows.printing import LARGEST, as_float32
from fusepass.rows.expressions import ONE, Expr, Fn, ordered
from fusepass.rows.program import Schedule, Shape

_RENAMED = {Fn.SHIFTED: "sub", Fn.AND: "logical_and", Fn.OR: "logical_or", Fn.NOT: "logical_not"}


def _evaluated(
    schedule: Schedule, roots: list[Expr], inputs: Sequence[Tensor], known: dict[Expr, Tensor]
) -> list[Tensor]:
    """Each value is rows x n, rows x 1 or a scalar. Running sums run when their tops are final."""
    n, device = inputs[0].size(-1), inputs[0].device
    rows = inputs[0].numel() // n

    def flat(slot: float) -> Tensor:
        is_wide = schedule.program.inputs[int(slot)].shape in (Shape.WIDE, Shape.COLUMN)
        return inputs[int(slot)].reshape(-1, n if is_wide else 1)

    def largest(x: Tensor) -> Tensor:
        return x.masked_fill(x.isnan(), -torch.inf).expand(rows, n).amax(1, keepdim=True)

    def evaluate(x: Expr, *args: Tensor) -> Tensor:
        special: dict[Fn, Callable[[], Tensor]] = {
            Fn.CONST: lambda: torch.tensor(
                x.value if x.is_boolean else as_float32(x.value),
                dtype=None if x.is_boolean else torch.float32,
                device=device,
            ),
            Fn.LENGTH: lambda: torch.tensor(n, dtype=torch.float32, device=device),
            **dict.fromkeys([Fn.LOAD, Fn.ROW], lambda: flat(x.value).float()),
            Fn.LABEL: lambda: flat(x.value),
            Fn.AT: lambda: flat(x.value).expand(rows, n).gather(1, args[0]).float(),
            Fn.IS_LABEL: lambda: torch.arange(n, device=device) == args[0],
            Fn.TOP: lambda: largest(args[0]).clamp(-LARGEST, LARGEST),
            Fn.MAX: lambda: largest(args[0]),
            Fn.DROP: lambda: args[0],  # only a correction would read it
            **dict.fromkeys(
                [Fn.SUM, Fn.RUNNING], lambda: args[0].expand(rows, n).sum(1, keepdim=True)
            ),
        }
        return (
            special[x.fn]()
            if x.fn in special
            else getattr(torch, _RENAMED.get(x.fn, x.fn.name.lower()))(*args)
        )

    for x in ordered([*roots, schedule.program.live], known.__contains__):
        if x not in known:
            known[x] = evaluate(x, *(known[arg] for arg in x.args))
    live = known[schedule.program.live].expand(rows, 1)
    return [torch.where(live, known[root], 0) for root in roots]


def live_rows(schedule: Schedule, inputs: Sequence[Tensor]) -> Tensor:
    """It reads only the per-row inputs."""
    return _evaluated(schedule, [ONE], inputs, {})[0][:, 0] != 0


def forward(schedule: Schedule, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> int:
    for x, kind in zip(inputs, schedule.program.inputs, strict=True):
        if kind.shape is Shape.LABEL and (is_bad := (x < 0) | (x >= inputs[0].size(-1))).any():
            return int(is_bad.nonzero()[0]) + 1
    values = _evaluated(schedule, [*schedule.program.results, *schedule.saved], inputs, {})
    for target, value in zip([*outputs[:-1], *outputs[-1].unbind(1)], values, strict=True):
        target.copy_(value[:, 0])
    return 0


def backward(schedule: Schedule, inputs: Sequence[Tensor], others: Sequence[Tensor]) -> int:
    saved, *rest = others
    count, roots = len(schedule.tangents), list(schedule.gradients.values())
    known = {x: saved[:, i, None] for i, x in enumerate(schedule.saved)}
    tangents = dict(zip(schedule.tangents, rest, strict=False))
    known |= {x: tangents[int(x.value)][:, None] for x in ordered(roots) if x.fn is Fn.TANGENT}
    for i, target, value in zip(
        schedule.wanted, rest[count:], _evaluated(schedule, roots, inputs, known), strict=True
    ):
        shape = schedule.program.inputs[i].shape
        if shape is Shape.COLUMN:
            target[0] += value.sum(0)
        else:
            rows = target.view(len(value), -1)
            rows.copy_(value)
    return 0
