"""Implements the operators that `rows/operators.py` declares, by handing each to a supervisor."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import fakes, storages
from fusepass.kernels.rows.supervisor import Supervisor
from fusepass.rows.operators import library
from fusepass.rows.plan import Plan, planned


def register() -> None:
    methods: dict[str, Callable[..., Any]] = {
        "_row_forward": Supervisor.forward,
        "_row_backward": Supervisor.backward,
        "_head_both": Supervisor.both,
        "_head_settle": Supervisor.settle,
    }
    for name, method in methods.items():
        library.impl(name, partial(_run, method), "CompositeExplicitAutograd")


@cache
def supervisor_for(plan: Plan, device: torch.device, is_on_cpu: bool) -> Supervisor:
    """One for each device, since a kernel may be right on one and wrong on another."""
    return Supervisor(plan, is_on_cpu)


def _run(
    method: Callable[..., Any], text: str, needed: list[int], tensors: list[Tensor], *others: object
) -> Any:
    plan, first = planned(text, tuple(needed)), tensors[0]
    with storages.without_autocast():  # The plan has its dtypes, whatever the caller's region.
        return method(supervisor_for(plan, first.device, fakes.is_on_cpu(first)), tensors, *others)
