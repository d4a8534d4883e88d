"""Chooses who computes each product of a head: torch.mm, or on a CPU our own kernel."""

import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusepass._torch import fakes, inductor
from fusepass.kernels.rows import matmuls, tiled, trials
from fusepass.kernels.rows.trials import Product
from fusepass.log import headline, logger, warn_once

# Multiplications in one product over all rows. A smaller head would not win back the build.
SMALLEST_WORK = 1 << 28
_MOST_TIMED_ROWS = 256


class Products(NamedTuple):
    write_logits: Callable[[Tensor, Tensor, Tensor, Tensor | None], None]
    hidden_gradient: Callable[[Tensor, Tensor], Tensor]
    add_weight_gradient: Callable[[Tensor, Tensor, Tensor], None]


class _Case(NamedTuple):
    """What one choice is made for. The sizes are rounded up to powers of two."""

    product: Product
    dtype: torch.dtype
    result_dtype: torch.dtype
    is_transposed: bool
    words: int
    width: int


# Whether our kernel serves, for a case and the settings that it was chosen under.
_chosen: dict[tuple[object, ...], bool] = {}


def products_for(
    weight: Tensor, rows: int, chunk_rows: int, has_hidden: bool, total: torch.dtype | None
) -> Products:
    """`has_hidden` says whether the hidden states get a gradient, and `total` is the dtype in which
    the weight's is summed, if it gets one. A chunk has up to `chunk_rows` of the `rows`.
    """
    may_be_tiled = fakes.is_on_cpu(weight) and rows * weight.numel() >= SMALLEST_WORK
    may_be_tiled = may_be_tiled and weight.dtype in tiled.ELEMENTS and tiled.has_runs(weight)

    def fastest(product: Product, result_dtype: torch.dtype | None) -> Any:
        if not may_be_tiled or result_dtype is None:
            return product.by(matmuls)
        sizes = map(_bucket, weight.shape)
        case = _Case(product, weight.dtype, result_dtype, weight.stride(1) != 1, *sizes)
        is_tiled = _is_tiled(case, weight, min(chunk_rows, _MOST_TIMED_ROWS))
        return product.by(tiled if is_tiled else matmuls)

    return Products(
        fastest(Product.LOGITS, weight.dtype),
        fastest(Product.HIDDEN_GRADIENT, weight.dtype if has_hidden else None),
        fastest(Product.WEIGHT_GRADIENT, total),
    )


def _bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _is_tiled(case: _Case, weight: Tensor, rows: int) -> bool:
    mkldnn: Any = torch.backends.mkldnn
    settings = (
        _bucket(rows),
        torch.get_num_threads(),
        mkldnn.enabled,
        mkldnn.matmul.fp32_precision,
    )
    is_fixed = torch.are_deterministic_algorithms_enabled()
    # The logits keep their first choice, as a backward must recompute the bits of its forward
    # even if a setting has changed between them.
    key = (case,) if case.product is Product.LOGITS else (case, settings, is_fixed)
    if key not in _chosen:
        try:
            found = _choose(case, weight, rows, None if is_fixed else settings)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logger.debug("a head's own matmul failed", exc_info=True)
            _chosen.setdefault(key, False)
            warn_once("head matmul", f"heads use torch.mm, as ours failed with {headline(error)}")
        else:
            logger.debug("%s uses %s", case, "our kernel" if found else "torch.mm")
            _chosen.setdefault(key, found)
    return _chosen[key]


def _choose(case: _Case, weight: Tensor, rows: int, settings: object) -> bool:
    """Without settings, the choice must not depend on a timing."""
    # The processor's products of bfloat16 take subnormals as 0, which torch's do only in oneDNN.
    keeps_subnormals = case.dtype == torch.bfloat16 and not torch.backends.mkldnn.enabled
    if keeps_subnormals or not inductor.cpp_compiler():
        return False
    capability = torch.backends.cpu.get_cpu_capability()
    note = repr((case, settings, _processor(), capability, torch.__version__))
    note += tiled.source(case.dtype)
    if settings is None:
        verdict: str | None = str(case.dtype == torch.float32 and capability.startswith("AVX"))
    else:
        verdict = inductor.read_note(note)
    if verdict == "False":
        return False
    trials.compare(case.product, weight, case.result_dtype)
    if verdict != "True":
        verdict = str(trials.is_tiled_faster(case.product, weight, case.result_dtype, rows))
        inductor.write_note(note, verdict)
    return verdict == "True"


@cache
def _processor() -> str:
    """A cache may be shared by machines, and a virtual machine's name alone says little."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return repr([x for x in lines if x.startswith(("vendor", "cpu family", "model", "CPU "))])
    return platform.processor()
