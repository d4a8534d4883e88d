"""One backward node for all the gradients that a graph gives, as a compiled graph has by itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import dtensors
from fusepass.graph.effects import Effects
from fusepass.nonfinite.replay import Program
from fusepass.nonfinite.tape import is_readable


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients

    jvp = backward


class Junction:
    """An input that the graph writes to, hooks or returns a view of must stay the caller's own."""

    def __init__(self, program: Program) -> None:
        graph, effects = program.module.graph, Effects(program.module.graph)
        shared = set(map(effects.storage, [*graph.output_node().all_input_nodes, *effects.watched]))
        self._positions = [
            i
            for i, node in enumerate(graph.find_nodes(op="placeholder"))
            if effects.storage(node) not in shared and i not in program.overwritten
        ]

    def joined(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        """The inputs to call the graph with, and the node, or None if no gradient is recorded."""
        known = (
            i for i in self._positions if is_readable(inputs[i]) or dtensors.is_dtensor(inputs[i])
        )
        chosen = [i for i in known if inputs[i].requires_grad]
        if not chosen or not torch.is_grad_enabled():
            return inputs, None
        passed = dict(zip(chosen, _Identity.apply(*(inputs[i] for i in chosen)), strict=True))
        return [passed.get(i, x) for i, x in enumerate(inputs)], passed[chosen[0]].grad_fn
