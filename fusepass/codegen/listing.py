"""Finds the kernels in a module that Inductor generated."""

import re

from fusepass.kernels import without_header
from fusepass.reporting.findings import Kernel

_KERNEL = re.compile(r"^(\w+) = async_compile\.(cpp_pybinding|triton)\(.*?'''(.*?)'''", re.M | re.S)
# From torch 2.16 a Triton kernel is plain code under its comment, not a string.
_INLINE_KERNEL = re.compile(
    r"(?m)^# kernel path.*\n(?:#.*\n|\n)*((?:import|from) (?s:.*?)^def (\w+)\(.*\n(?: .*\n|\n)*)"
)
_CPP_WRAPPER_KERNEL = re.compile(r'^extern "C" +void +(cpp_\w+)\(.*?^}', re.M | re.S)


def kernels_in(module_source: str, phase: str) -> list[Kernel]:
    source = without_header(module_source)
    kernels = [
        Kernel(name, "triton" if kind == "triton" else "cpp", phase, body.strip())
        for name, kind, body in _KERNEL.findall(source)
    ]
    kernels += [
        Kernel(name, "triton", phase, body.strip()) for body, name in _INLINE_KERNEL.findall(source)
    ]
    return kernels or [
        Kernel(m[1], "cpp", phase, m[0]) for m in _CPP_WRAPPER_KERNEL.finditer(source)
    ]
