"""What this machine offers Inductor, for `fusepass doctor`."""

import platform
import subprocess
import textwrap
from importlib import metadata

import torch
from torch._inductor import cpu_vec_isa

from fusepass._torch.inductor import cpp_compiler
from fusepass.command.installing import INSTALL
from fusepass.command.outside import LOSS_FINDER
from fusepass.compiler import PATCHES
from fusepass.kernels import huge_pages
from fusepass.watching.interception import HOOKS

_NO_COMPILER = "not found: graphs on the CPU are repaired, and run uncompiled"


def can_compile() -> bool:
    return cpp_compiler() is not None or torch.cuda.is_available()


def _compiler_version(compiler: str) -> str:
    run = subprocess.run([compiler, "--version"], capture_output=True, text=True)
    return (run.stdout or run.stderr).partition("\n")[0]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe() -> dict[str, str]:
    compiler = cpp_compiler()
    isa = cpu_vec_isa.pick_vec_isa() if compiler else None
    features = {
        patch.feature: "active" if patch.install() else f"off: {patch.problem}" for patch in PATCHES
    }
    if not isa:
        features["vector maths"] = "off: Inductor generates scalar code here"
    if not huge_pages.is_available():
        features["huge pages"] = "off: this system does not grant them on request"
    return {
        "fusepass": _version("fusepass"),
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "C++ compiler": _compiler_version(compiler) if compiler else _NO_COMPILER,
        "vector ISA": str(isa) if isa else "none",
        "Triton": _version("triton"),
        "CUDA device": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        **features,
    }


def report() -> str:
    lines = [f"{name:22}{value}" for name, value in describe().items()]
    lines.append("\nWhat each feature wraps in torch, when fusepass is first used:")
    for patch in (*PATCHES, INSTALL, LOSS_FINDER, HOOKS):
        hooks = ", ".join(path.partition(":")[2] for path in patch.wrappers)
        lines.append(textwrap.fill(f"{patch.feature:22}{hooks}", 100, subsequent_indent=" " * 22))
    return "\n".join(lines)
