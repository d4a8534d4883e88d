"""Runs any graph that works on each row alone over chunks of logits, for what no head can hold."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusepass._torch import storages
from fusepass.deferred.layers import logits_in_blocks
from fusepass.kernels.rows import matmuls
from fusepass.rows.plan import slices

_PIECES = 8  # of each chunk


@dataclass(frozen=True)
class Loop:
    """The graphs take a chunk of each layer's logits in the place of its hidden states."""

    for_values: Callable[..., Any]
    for_gradients: list[Callable[..., Any]]  # The first that gives finite ones is used.
    layers: list[list[int]]  # where each one's hidden states, weight and any bias are
    block_rows: list[int]
    by_row: list[bool]
    is_a_total: bool  # the results of the chunks are added

    def run(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _Recomputing.apply(self, *tensors)

    def _chunks(self, tensors: Sequence[Tensor]) -> Iterator[tuple[slice, list[Tensor]]]:
        count = len(tensors[self.layers[0][0]])
        for rows in _parts(count, min(self.block_rows)):
            pairs = zip(tensors, self.by_row, strict=True)
            inputs = [(x[rows] if by_row else x).detach() for x, by_row in pairs]
            for layer, block_rows in zip(self.layers, self.block_rows, strict=True):
                inputs[layer[0]] = logits_in_blocks(block_rows, *(inputs[i] for i in layer))
            yield rows, inputs
            inputs.clear()  # so that two chunks never exist at once

    def _pieces(self, rows: slice, inputs: list[Tensor]) -> Iterator[tuple[slice, list[Tensor]]]:
        """A graph keeps several temporaries as large as its input, so it gets part of a chunk."""
        step = math.ceil(min(self.block_rows) / _PIECES)
        for own in _parts(rows.stop - rows.start, max(step, 3)):
            pairs = zip(inputs, self.by_row, strict=True)
            piece = [(x[own] if by_row else x).detach() for x, by_row in pairs]
            yield slice(rows.start + own.start, rows.start + own.stop), piece
            piece.clear()

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        count, results = len(tensors[self.layers[0][0]]), list[Tensor]()
        for chunk in self._chunks(tensors):
            for rows, inputs in self._pieces(*chunk):
                parts = self.for_values(*inputs)
                if not results:
                    height = 1 if self.is_a_total else count
                    results = [x.new_zeros(height, x.size(1)) for x in parts]
                for result, part in zip(results, parts, strict=True):
                    result.add_(part) if self.is_a_total else result[rows].copy_(part)
        return results

    def backward(
        self, tensors: Sequence[Tensor], needed: list[int], tangents: Sequence[Tensor | None]
    ) -> dict[int, Tensor]:
        wide = {i: torch.promote_types(tensors[i].dtype, torch.float32) for i in needed}
        totals = {
            i: torch.zeros_like(tensors[i], dtype=None if self.by_row[i] else wide[i])
            for i in needed
        }
        layers = {layer[0]: layer for layer in self.layers if not totals.keys().isdisjoint(layer)}
        direct = [i for i in needed if not any(i in layer for layer in self.layers)]
        for chunk, whole in self._chunks(tensors):
            for rows, inputs in self._pieces(chunk, whole):
                given = [t if t is None or self.is_a_total else t[rows] for t in tangents]
                for i, gradient in self._gradients(inputs, [*layers, *direct], given).items():
                    if i in layers:  # The gradient of the logits is written over them.
                        inputs[i].detach().copy_(gradient)
                    else:
                        totals[i][rows if self.by_row[i] else ...] += gradient
            for i, layer in layers.items():
                _add_layers_gradients(totals, tensors, layer, chunk, whole[i])
        return {i: totals.pop(i).to(tensors[i].dtype) for i in needed}

    def _gradients(
        self, inputs: list[Tensor], wanted: list[int], tangents: list[Tensor | None]
    ) -> dict[int, Tensor]:
        leaves = [inputs[i].requires_grad_() for i in wanted]
        for graph in self.for_gradients:
            with torch.enable_grad():
                pairs = zip(graph(*inputs), tangents, strict=True)
                roots, given = zip(*((x, t) for x, t in pairs if t is not None), strict=True)
            found = torch.autograd.grad(roots, leaves, given, materialize_grads=True)
            if graph is self.for_gradients[-1] or all(x.isfinite().all() for x in found):
                break
        return dict(zip(wanted, found, strict=True))


def _parts(count: int, most: int) -> list[slice]:
    """No row is left alone, since ATen reduces a single one differently: the deviation of a
    constant row is then not exactly 0.
    """
    *parts, last = slices(count, most) or [slice(0, 0)]
    if parts and last.start == count - 1:
        return [*parts[:-1], slice(parts[-1].start, count - 2), slice(count - 2, count)]
    return [*parts, last]


def _add_layers_gradients(
    totals: dict[int, Tensor],
    tensors: Sequence[Tensor],
    layer: list[int],
    rows: slice,
    gradient: Tensor,
) -> None:
    hidden, weight, *bias = layer
    if hidden in totals:
        totals[hidden][rows] = matmuls.hidden_gradient(gradient, tensors[weight])
    if weight in totals:
        matmuls.add_weight_gradient(totals[weight], gradient, tensors[hidden][rows])
    for i in totals.keys() & bias:
        matmuls.add_bias_gradient(totals[i], gradient)


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.loop = loop
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return tuple(loop.forward(tensors))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = [i for i, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        with storages.without_autocast():
            found = ctx.loop.backward(ctx.saved_tensors, needed, tangents)
        return None, *map(found.get, range(len(ctx.saved_tensors)))
