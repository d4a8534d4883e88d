"""How Inductor lowers the row and head operators.

Each becomes a call from the generated wrapper into `kernels/rows/`, which has kernels of its own.
The public operators need no lowering: they are composites, so Inductor lowers their ATen
definitions and fuses those with their neighbours.
"""

from contextlib import suppress
from functools import cache
from typing import Any

from torch.fx import GraphModule, Node

from fusepass._torch import fakes, inductor
from fusepass.kernels import without_header
from fusepass.kernels.rows import building
from fusepass.reporting.findings import Kernel
from fusepass.rows.operators import PHASES
from fusepass.rows.plan import planned
from fusepass.rows.program import Schedule
from fusepass.rows.shards import kernel_schedules


@cache
def register() -> None:
    for operator in PHASES:
        inductor.lower_as_call(operator, on_lowering=_start_build)


def _schedule_and_device(call: Any) -> tuple[Schedule, bool]:
    """The schedule that a call runs, and whether it does so on a CPU."""
    text, needed, tensors = call.args[:3]
    return planned(text, tuple(needed)).schedule, fakes.is_on_cpu(tensors[0].meta["val"])


def _start_build(call: Node) -> None:
    """Has the C++ compiler work on a row program while Inductor compiles the rest of the graph."""
    with suppress(Exception):  # the first launch meets the same error, and warns
        schedule, is_on_cpu = _schedule_and_device(call)
        if is_on_cpu and "forward" in PHASES[call.target]:
            phases = ("forward", "backward") if schedule.wanted else ("forward",)
            for each in dict.fromkeys(s for p in phases for s in kernel_schedules(schedule, p)):
                building.start_cpp_library(each)


def row_kernels_in(module: GraphModule, phase: str) -> list[Kernel]:
    """For the report. They are read off the graph, as a hit in Inductor's cache lowers nothing."""
    kernels = []
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    for call in (node for graph in graphs for node in graph.nodes if node.target in PHASES):
        schedule, is_on_cpu = _schedule_and_device(call)
        for own_phase in PHASES[call.target]:
            for each in kernel_schedules(schedule, own_phase):
                source = without_header(building.source_of(each, own_phase, is_on_cpu))
                language = "cpp" if is_on_cpu else "triton"
                kernels.append(Kernel(f"row_{own_phase}", language, phase, source))
    return kernels
