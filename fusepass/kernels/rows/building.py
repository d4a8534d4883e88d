"""Turns a schedule into a compiled kernel, using Inductor's caches."""

import ctypes
from collections.abc import Callable
from typing import Any

from fusepass._torch import inductor
from fusepass.kernels.rows import cpp, triton
from fusepass.rows.program import Schedule


def source_of(schedule: Schedule, phase: str, is_on_cpu: bool) -> str:
    emitter = cpp if is_on_cpu else triton
    return emitter.forward(schedule) if phase == "forward" else emitter.backward(schedule)


def start_cpp_library(schedule: Schedule) -> Callable[[], ctypes.CDLL]:
    """The result waits for the build. Both phases share one, as most of it goes on the headers."""
    forward = cpp.forward(schedule) if schedule.program.results else ""
    return inductor.build_cpp(forward + (cpp.backward(schedule) if schedule.wanted else ""))


def triton_kernel(schedule: Schedule, phase: str) -> Any:
    module = inductor.load_python(source_of(schedule, phase, is_on_cpu=False))
    return getattr(module, f"row_{phase}")
