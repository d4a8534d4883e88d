"""What the Triton kernels of a row program move, and what they cost an H100's registers."""

import re
import subprocess
import tempfile

import triton

from fusepass._torch import inductor
from fusepass.kernels.rows import launching
from fusepass.kernels.rows import triton as emitter
from fusepass.rows.program import Shape
from simulated_cuda import device

_POINTERS = {"float32": "*fp32", "bfloat16": "*bf16", "int64": "*i64", "bool": "*u1"}


def sweeps(schedule, phase):
    """How often the kernel's text reads or writes each wide input or its gradient, in full."""
    source = getattr(emitter, phase)(schedule)
    wide = [i for i, x in enumerate(schedule.program.inputs) if x.shape is Shape.WIDE]
    return {i: len(re.findall(rf"tl\.(load\(in|store\(gradient){i} \+ i,", source)) for i in wide}


def compiled(schedule, phase, n):
    """(the kernel for sm_90, the bytes that each thread spills)"""
    kernel = getattr(inductor.load_python(getattr(emitter, phase)(schedule)), f"row_{phase}")
    settings = launching.triton_settings(schedule, phase, n)
    inputs, signature = schedule.program.inputs, {}
    for name in kernel.arg_names:
        slot = re.fullmatch(r"(?:in|gradient)(\d+)", name)
        is_number = name == "n" or "_" in name
        pointer = _POINTERS[str(inputs[int(slot[1])].dtype)[6:]] if slot else "*fp32"
        signature[name] = "constexpr" if name == "BLOCK" else "i32" if is_number else pointer
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(signature) - 1)}
    source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": settings.pop("BLOCK")}, aligned)
    binary = triton.compile(source, device.TARGET, settings)
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return binary, int(re.search(r"STACK:(\d+)", usage)[1])
