"""Points Inductor's C++ code generation at our kernels.

Each hook acts only while our pass is in Inductor's config, and so in its cache key. The source of
every other compile stays byte-identical.
"""

import math
import re
from functools import partial
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codegen.cpp_utils import CppCSEVariable as Variable
from torch._inductor.virtualized import V

from fusepass import kernels
from fusepass._torch.patching import Original, Patch
from fusepass.codegen import tuning
from fusepass.kernels import huge_pages
from fusepass.options import Options

_CPP = "torch._inductor.codegen.cpp"
_PREFIX = re.compile(r"#include .*cpp_prefix\.h.*\n")


def settings() -> Options | None:
    """The options of the compile under way, or None if it is not one of ours."""
    return getattr(config.post_grad_custom_post_pass, "fusepass_options", None)


def _vector_function(name: str, original: Original, x: Variable) -> str:
    options = settings()
    if options is None:
        return original(x)
    if name == "sigmoid" and options.strict:
        # Ours is subnormal, not 0, just below -88.7, which would move the -inf of its log.
        return f"decltype({x})(1) / (decltype({x})(1) + fusepass::exp({x}.neg()))"
    return f"fusepass::{name}({x})"


def _is_float32(*operands: Variable) -> bool:
    return settings() is not None and all(x.dtype == torch.float32 for x in operands)


def _comparison(name: str, original: Original, x: Variable, y: Variable) -> str:
    if not _is_float32(x, y):
        return original(x, y)
    return f"{V.kernel._get_mask_type(x.dtype)}(fusepass::{name}({x}, {y}))"


def _extremum(name: str, original: Original, a: Variable, b: Variable) -> str:
    return f"fusepass::{name}({a}, {b})" if _is_float32(a, b) else original(a, b)


def _where(original: Original, a: Variable, b: Variable, c: Variable) -> str:
    if not _is_float32(b, c):
        return original(a, b, c)
    return f"fusepass::where({V.kernel._get_mask_cast(a, b.dtype)}, {b}, {c})"


def _isnan(original: Original, x: Variable) -> str:
    if settings() is None or not (x.dtype and x.dtype.is_floating_point):
        return original(x)
    return f"{V.kernel._get_mask_type(x.dtype)}(fusepass::ne({x}, {x}))"


def _isinf(original: Original, x: Variable) -> str:
    if settings() is None or x.dtype not in (torch.float32, torch.float64):
        return original(x)
    return f"{V.kernel._get_mask_type(x.dtype)}({x}.abs() == decltype({x})(INFINITY))"


def _define_kernel(original: Original, self: Any, src_code: str, *args: Any, **kwargs: Any) -> Any:
    if settings() is not None and "at::vec::" in src_code:
        src_code = tuning.tune(src_code)
        if "fusepass::" in src_code:
            prefix = _PREFIX.search(src_code)
            at = prefix.end() if prefix else 0
            src_code = src_code[:at] + kernels.header() + src_code[at:]
    return original(self, src_code, *args, **kwargs)


def _make_allocation(
    original: Original, self: Any, name: str, device: Any, dtype: Any, shape: Any, *a: Any, **k: Any
) -> Any:
    line = original(self, name, device, dtype, shape, *a, **k)
    options = settings()
    if options is None or not options.huge_pages or " = empty_strided_cpu(" not in line:
        return line
    size = math.prod(shape) * dtype.itemsize
    if getattr(size, "is_number", True) and size < huge_pages.SMALLEST_BUFFER:
        return line
    self.add_import_once("from fusepass.kernels.huge_pages import advise as advise_huge_pages")
    return f"{line}; advise_huge_pages({name})"


_SPELLINGS: dict[str, Original] = {
    **{name: partial(_vector_function, name) for name in kernels.FUNCTIONS},
    **{name: partial(_comparison, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: partial(_extremum, name) for name in ("maximum", "minimum")},
    "where": _where,
    "isnan": _isnan,
    "isinf": _isinf,
}
VECTOR_MATHS = Patch(
    "vector maths",
    {
        **{f"{_CPP}:CppVecOverrides.{name}": spell for name, spell in _SPELLINGS.items()},
        f"{_CPP}:CppScheduling.define_kernel": _define_kernel,
    },
)
HUGE_PAGES = Patch(
    "huge pages",
    {"torch._inductor.codegen.wrapper:PythonWrapperCodegen.make_allocation": _make_allocation},
)
