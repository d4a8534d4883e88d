"""What the Triton kernels of a row program move, and what they cost an H100's registers."""

import re
import subprocess
import tempfile

import triton

from fusepass.kernels.rows import building, launching
from fusepass.rows.program import Shape


def sweeps(schedule, phase):
    """How often the kernel's text reads or writes each wide input or its gradient, in full."""
    source = building.source_of(schedule, phase, is_on_cpu=False)
    wide = [i for i, x in enumerate(schedule.program.inputs) if x.shape is Shape.WIDE]
    return {i: len(re.findall(rf"tl\.(load\(in|store\(gradient){i} \+ i,", source)) for i in wide}


def compiled(schedule, phase, tensors):
    """The sm_90 kernel that a launch on these tensors would use, as Triton specialises it."""
    kernel = building.triton_kernel(schedule, phase)
    settings = launching.triton_settings(schedule, phase, tensors[0].size(-1))
    arguments = launching.triton_arguments(schedule, phase, tensors)
    return kernel.run(*arguments, grid=(1,), warmup=True, **settings)


def usage(binary):
    """(the registers of each thread, the bytes that it spills)"""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        text = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return tuple(int(re.search(rf"{name}:(\d+)", text)[1]) for name in ("REG", "STACK"))
