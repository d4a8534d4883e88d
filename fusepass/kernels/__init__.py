"""The C++ that is pasted into Inductor's CPU kernels, and the buffers that they write."""

import re
from functools import cache
from pathlib import Path

FUNCTIONS = ("log", "log2", "log10", "log1p", "exp", "expm1", "sigmoid")
_MATHS = ("lanes.h", "coefficients.h", "maths.h")


def _read(*names: str) -> str:
    text = "".join((Path(__file__).parent / name).read_text("utf-8") for name in names)
    return re.sub(r"(?m)^\s*//.*\n|^\s*\n", "", text)


def _guarded(text: str) -> str:
    return f"#ifndef FUSEPASS_HEADER\n#define FUSEPASS_HEADER\n{text}#endif  // FUSEPASS_HEADER\n"


@cache
def header() -> str:
    """All headers as one text, so that Inductor hashes it along with each kernel."""
    rest = _read("inductor.h", "masks.h", "sums.h")
    return _guarded(f"#if defined(__GNUC__)\n{_read(*_MATHS)}#endif\n{rest}")


@cache
def row_header() -> str:
    return _guarded(_read(*_MATHS, "rows.h"))


def product_source(element: str) -> str:
    """The matrix product for operands of this C++ type."""
    alias = f"namespace fusepass::lanes {{ using Element = {element}; }}\n"
    return row_header() + alias + _read("products.h")


def without_header(source: str) -> str:
    pasted = r"(?s)#ifndef FUSEPASS_HEADER\n.*?#endif  // FUSEPASS_HEADER\n"
    return re.sub(pasted, "// The headers in fusepass/kernels are pasted here.\n", source)
