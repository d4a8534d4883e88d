"""Runs a row program's twin: the calls that it replaced, with torch's own autograd."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusepass._torch import autograd
from fusepass.kernels.rows import aten
from fusepass.rows.plan import UNFUSED_CHUNK_ELEMENTS, Plan, row_count, slices
from fusepass.rows.program import Shape
from fusepass.rows.twin import COLUMNS, DTYPE, IS_POINTWISE, SLOT


@dataclass(frozen=True)
class Arithmetic:
    """How the twin is evaluated. By default it is as eager would."""

    in_float64: bool = False
    # Gets each step's node, its result, the dtype that it has in eager, and its arguments.
    adjust: Callable[[Node | None, Tensor, torch.dtype | None, Any], Tensor] = lambda _, x, *__: x
    # The rows that send a gradient back. If given, a gradient of 0 stays 0 even at a slope of NaN.
    used_rows: Tensor | None = None

    def typed(self, x: Tensor, dtype: torch.dtype | None) -> Tensor:
        if dtype is None:
            return x
        return x.to(torch.float64 if self.in_float64 and dtype.is_floating_point else dtype)


def evaluate(
    twin: Graph, plan: Plan, tensors: list[Tensor], tangents: list[Tensor], how: Arithmetic
) -> list[Tensor]:
    """The results, and if there are tangents the gradients. Wide tensors are rows x n."""
    with autograd.inside_an_operator():
        # A copy is an ordinary tensor even under inference mode.
        leaves = [x.detach().clone() if x.is_inference() else x.detach() for x in tensors]
        leaves = [how.typed(x, x.dtype) for x in leaves]
        needed = [leaves[i].requires_grad_() for i in plan.needed] if tangents else []
        results = _results(twin, _inputs(plan, tensors, leaves, how), how)
        roots = [(results[i], t) for i, t in zip(plan.schedule.tangents, tangents, strict=False)]
        total = sum((x * t).sum() for x, t in roots if x.requires_grad)
        if isinstance(total, Tensor):
            gradients = torch.autograd.grad(total, needed, materialize_grads=True)
        else:
            gradients = tuple(map(torch.zeros_like, needed))
        return [x.detach() for x in (*results, *gradients)]


def _inputs(
    plan: Plan, tensors: list[Tensor], leaves: list[Tensor], how: Arithmetic
) -> list[Tensor]:
    def gated(x: Tensor) -> Tensor:
        if how.used_rows is None or not x.requires_grad:
            return x
        return torch.where(how.used_rows[:, None], x, x.detach())

    inputs = []
    for i, kind in enumerate(plan.program.inputs):
        x = leaves[i][:, None] if kind.shape in (Shape.ROW, Shape.LABEL) else leaves[i]
        if head := plan.heads.get(i):
            x = x if how.used_rows is None else x.where(how.used_rows[:, None], 0)
            x = F.linear(x, leaves[head.weight], None if head.bias is None else leaves[head.bias])
            x = how.adjust(None, x, tensors[i].dtype, ())
        inputs.append(x if kind.shape is Shape.COLUMN else gated(x))
    return inputs


def _results(twin: Graph, inputs: list[Tensor], how: Arithmetic) -> list[Tensor]:
    rows, length = inputs[0].shape
    columns = torch.arange(length, device=inputs[0].device).expand(rows, length)
    values: dict[Node, Any] = {}
    for node in twin.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        dtype = node.meta.get(DTYPE)
        if node.op == "output":
            break
        if node.op == "placeholder":
            slot = node.meta[SLOT]
            x = columns if slot == COLUMNS else inputs[slot]
            values[node] = how.typed(x, dtype)
            continue
        function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        if how.used_rows is not None and node.meta.get(IS_POINTWISE):
            result = _call_with_guard(function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        values[node] = how.adjust(node, how.typed(result, dtype), dtype, args)
    widest = torch.float64 if how.in_float64 else torch.float32
    return [x.to(widest).expand(rows, 1)[:, 0] for x in args[0]]


def _call_with_guard(function: Any, args: Any, kwargs: Any) -> Tensor:
    """Where the result's gradient is 0, so are those of the operands."""
    shape = torch.broadcast_shapes(*(x.shape for x in args if isinstance(x, Tensor)))
    args = [x.expand(shape) if getattr(x, "requires_grad", False) else x for x in args]
    result = function(*args, **kwargs)
    arrived: list[Tensor] = []
    if result.requires_grad and result.shape == shape:
        result.register_hook(arrived.append)
        for x in (x for x in args if getattr(x, "requires_grad", False) and x is not result):
            x.register_hook(lambda g: g if g is None else g.masked_fill(arrived[0] == 0, 0))
    return result


def _chunks(plan: Plan, tensors: list[Tensor]) -> list[slice]:
    most = UNFUSED_CHUNK_ELEMENTS
    if plan.heads:
        most = min(most, plan.chunk_bytes // torch.float32.itemsize)
    return slices(row_count(tensors), max(1, most // plan.row_length(tensors)))


def forward(twin: Graph, plan: Plan, tensors: list[Tensor]) -> list[Tensor]:
    """Stands in for the kernels. A discarded row gives 0 in place of a NaN or an infinity."""
    outputs = [x.zero_() for x in plan.schedule.empty_results(tensors[0])]
    for rows in _chunks(plan, tensors):
        found = evaluate(twin, plan, plan.at_rows(tensors, rows), [], Arithmetic())
        for output, part in zip(outputs[:-1], found, strict=True):
            output[rows] = part
    live = aten.live_rows(plan.schedule, tensors)
    return [*(x.where(live | x.isfinite(), 0) for x in outputs[:-1]), outputs[-1]]


def backward(
    twin: Graph, plan: Plan, tensors: list[Tensor], tangents: list[Tensor]
) -> list[Tensor]:
    used = None
    if plan.program.settings.guards:
        used = aten.live_rows(plan.schedule, tensors) & (torch.stack(tangents) != 0).any(0)
    totals = [x.zero_() for x in plan.empty_gradients(tensors, sums_chunks=True)]
    for rows in _chunks(plan, tensors):
        how = Arithmetic(used_rows=None if used is None else used[rows])
        found = evaluate(twin, plan, plan.at_rows(tensors, rows), [t[rows] for t in tangents], how)
        for i, total, part in zip(plan.needed, totals, found[-len(totals) :], strict=True):
            plan.add_chunk(i, total, rows, part)
    return [total.to(tensors[i].dtype) for i, total in zip(plan.needed, totals, strict=True)]
