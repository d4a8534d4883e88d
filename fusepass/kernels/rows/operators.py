"""Implements the operators of row programs and heads. Importing this module registers them."""

from functools import cache

import torch
from torch import Tensor

from fusepass._torch import fakes
from fusepass.kernels.rows.plan import Plan
from fusepass.kernels.rows.supervisor import Supervisor
from fusepass.rows.head_operators import heads_in
from fusepass.rows.operators import library
from fusepass.rows.program import scheduled

Positions = list[int]


@cache
def supervisor_for(
    text: str,
    wanted: tuple[int, ...],
    needed: tuple[int, ...],
    heads: tuple[int, ...],
    chunk_bytes: int,
    device: tuple[torch.device, bool],
) -> Supervisor:
    """One for each device, since a kernel may be right on one and wrong on another."""
    plan = Plan(scheduled(text, wanted), needed, heads_in(heads), chunk_bytes)
    return Supervisor(plan, is_on_cpu=device[1])


def _supervisor(
    text: str, wanted: Positions, needed: Positions, heads: Positions, chunk_bytes: int, x: Tensor
) -> Supervisor:
    device = (x.device, fakes.is_on_cpu(x))
    return supervisor_for(text, tuple(wanted), tuple(needed), tuple(heads), chunk_bytes, device)


def _row_forward(text: str, wanted: Positions, inputs: list[Tensor]) -> list[Tensor]:
    return _supervisor(text, wanted, wanted, [], 0, inputs[0]).forward(inputs)


def _row_backward(
    text: str, wanted: Positions, inputs: list[Tensor], stored: Tensor, tangents: list[Tensor]
) -> list[Tensor]:
    return _supervisor(text, wanted, wanted, [], 0, inputs[0]).backward(inputs, stored, tangents)


def _register_head(name: str) -> None:
    def run(
        text: str,
        wanted: Positions,
        needed: Positions,
        heads: Positions,
        chunk_bytes: int,
        tensors: list[Tensor],
        *others: object,
    ) -> object:
        supervisor = _supervisor(text, wanted, needed, heads, chunk_bytes, tensors[0])
        found = getattr(supervisor, name)(tensors, *others)
        return tensors[0].new_full((), found, dtype=torch.bool) if name == "settle" else found

    library.impl(f"_head_{name}", run, "CompositeExplicitAutograd")


library.impl("_row_forward", _row_forward, "CompositeExplicitAutograd")
library.impl("_row_backward", _row_backward, "CompositeExplicitAutograd")
for _name in ("forward", "backward", "both", "settle"):
    _register_head(_name)
