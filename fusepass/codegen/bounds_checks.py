"""Lets Inductor fuse a loop that checks an index against a fixed size, as that of `roll` does.

Torch 2.11 records the size as a Python int, and then asserts that it is a sympy expression.
"""

from typing import Any

import sympy

from fusepass._torch.patching import Original, Patch
from fusepass.codegen.cpp import settings


def _check_bounds(
    original: Original, self: Any, index: Any, size: Any, lower: bool, upper: bool
) -> Any:
    return original(self, index, size if settings() is None else sympy.sympify(size), lower, upper)


FUSED_BOUNDS_CHECKS = Patch(
    "fused bounds checks", {"torch._inductor.loop_body:CaptureIndexing.check_bounds": _check_bounds}
)
