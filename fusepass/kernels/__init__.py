"""The C++ that is pasted into Inductor's CPU kernels, and the buffers that they write."""

import re
from functools import cache
from pathlib import Path

FUNCTIONS = ("log", "log2", "log10", "log1p", "exp", "expm1", "sigmoid")


@cache
def header() -> str:
    """All headers as one text, so that Inductor hashes it along with each kernel."""

    def read(*names: str) -> str:
        text = "".join((Path(__file__).parent / name).read_text("utf-8") for name in names)
        return re.sub(r"(?m)^\s*//.*\n|^\s*\n", "", text)

    return (
        "#ifndef FUSEPASS_HEADER\n#define FUSEPASS_HEADER\n#if defined(__GNUC__)\n"
        + read("lanes.h", "coefficients.h", "maths.h")
        + "#endif\n"
        + read("inductor.h", "masks.h", "sums.h")
        + "#endif  // FUSEPASS_HEADER\n"
    )


def without_header(source: str) -> str:
    pasted = r"(?s)#ifndef FUSEPASS_HEADER\n.*?#endif  // FUSEPASS_HEADER\n"
    return re.sub(pasted, "// The headers in fusepass/kernels are pasted here.\n", source)
