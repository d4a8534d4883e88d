"""Points Inductor's C++ code generation at our kernels.

Every hook asks `settings()`, which is None unless our pass is in Inductor's config. That pass is
also in the cache key, and the source of every other compile stays byte-identical.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.virtualized import V

from fusepass import kernels
from fusepass._torch import patching
from fusepass.kernels import huge_pages, loops
from fusepass.options import Options

_CPP = "torch._inductor.codegen.cpp"
_PREFIX = re.compile(r"#include .*cpp_prefix\.h.*\n")
Original = Callable[..., Any]


def settings() -> Options | None:
    return getattr(config.post_grad_custom_post_pass, "fusepass_options", None)


def _vector_function(name: str) -> Original:
    def spell(original: Original, x: Any) -> Any:
        options = settings()
        if options is None:
            return original(x)
        if name == "sigmoid" and options.strict:
            # Ours is subnormal, not 0, just below -88.7, which would move the -inf of its log.
            return f"decltype({x})(1) / (decltype({x})(1) + fusepass::exp({x}.neg()))"
        return f"fusepass::{name}({x})"

    return spell


def _is_float32(*operands: Any) -> bool:
    return settings() is not None and all(x.dtype == torch.float32 for x in operands)


def _comparison(name: str) -> Original:
    def spell(original: Original, x: Any, y: Any) -> Any:
        if not _is_float32(x, y):
            return original(x, y)
        return f"{V.kernel._get_mask_type(x.dtype)}(fusepass::{name}({x}, {y}))"

    return spell


def _extremum(name: str) -> Original:
    return lambda original, a, b: (
        f"fusepass::{name}({a}, {b})" if _is_float32(a, b) else original(a, b)
    )


def _where(original: Original, mask: Any, a: Any, b: Any) -> Any:
    if not _is_float32(a, b):
        return original(mask, a, b)
    return f"fusepass::where({V.kernel._get_mask_cast(mask, a.dtype)}, {a}, {b})"


def _isnan(original: Original, x: Any) -> Any:
    if settings() is None or not x.dtype.is_floating_point:
        return original(x)
    return f"{V.kernel._get_mask_type(x.dtype)}(fusepass::ne({x}, {x}))"


def _isinf(original: Original, x: Any) -> Any:
    if settings() is None or x.dtype not in (torch.float32, torch.float64):
        return original(x)
    return f"{V.kernel._get_mask_type(x.dtype)}({x}.abs() == decltype({x})(INFINITY))"


def _define_kernel(
    original: Original, scheduling: Any, source: str, *args: Any, **kwargs: Any
) -> Any:
    if settings() is not None and "at::vec::" in source:
        source = loops.tune(source)
        if "fusepass::" in source:
            prefix = _PREFIX.search(source)
            at = prefix.end() if prefix else 0
            source = source[:at] + kernels.header() + source[at:]
    return original(scheduling, source, *args, **kwargs)


def _make_allocation(
    original: Original,
    wrapper: Any,
    name: str,
    device: Any,
    dtype: Any,
    shape: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    line = original(wrapper, name, device, dtype, shape, *args, **kwargs)
    options = settings()
    if options is None or not options.huge_pages or " = empty_strided_cpu(" not in line:
        return line
    size = dtype.itemsize
    for length in shape:
        size *= length
    if getattr(size, "is_number", True) and size < huge_pages.SMALLEST_BUFFER:
        return line
    wrapper.add_import_once("from fusepass.kernels.huge_pages import advise as advise_huge_pages")
    return f"{line}; advise_huge_pages({name})"


def install() -> None:
    spellings: dict[str, Original] = {
        **{name: _vector_function(name) for name in kernels.FUNCTIONS},
        **{name: _comparison(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
        **{name: _extremum(name) for name in ("maximum", "minimum")},
        "where": _where,
        "isnan": _isnan,
        "isinf": _isinf,
    }
    patching.install(
        "vector maths",
        {
            **{f"{_CPP}:CppVecOverrides.{name}": spell for name, spell in spellings.items()},
            f"{_CPP}:CppScheduling.define_kernel": _define_kernel,
        },
    )
    allocation = "torch._inductor.codegen.wrapper:PythonWrapperCodegen.make_allocation"
    patching.install("huge pages", {allocation: _make_allocation})
