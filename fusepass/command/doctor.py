"""What this machine offers Inductor, for `fusepass doctor`."""

import platform
import subprocess
from importlib import metadata

import torch
from torch._inductor import cpp_builder, cpu_vec_isa

from fusepass.compiler import PATCHES
from fusepass.kernels import huge_pages


def cpp_compiler() -> str | None:
    try:
        return str(cpp_builder.get_cpp_compiler())
    except (RuntimeError, OSError):
        return None


def _compiler_version(compiler: str) -> str:
    said = subprocess.run([compiler, "--version"], capture_output=True, text=True)
    return (said.stdout or said.stderr).partition("\n")[0]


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
        "C++ compiler": _compiler_version(compiler) if compiler else "not found",
        "vector ISA": str(isa) if isa else "none",
        "Triton": _version("triton"),
        "CUDA device": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        **features,
    }
