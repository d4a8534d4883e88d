"""The products of an output layer and of its gradients, for one chunk of rows, by torch.mm."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fusepass._torch import autograd, fakes

# cuBLAS has its fast kernels only for sizes and row steps that are multiples of 16 bytes.
_ALIGNED_WORDS, _ALIGNED_STEP = 8, 64
_LINE_BYTES, _FEWEST_PADDED_WORDS = 64, 1024
_BLOCK_ELEMENTS = 1 << 18  # the most of a 16-bit gradient that is widened at once


def logits_buffer(weight: Tensor, rows: int) -> Tensor:
    """Its rows are padded, so that each starts at an aligned address. On a CPU they are an odd
    number of cache lines apart, or a column would fall into a few sets of the cache.
    """
    step = words = len(weight)
    if not fakes.is_on_cpu(weight):
        step = math.ceil(words / _ALIGNED_STEP) * _ALIGNED_STEP
    elif words >= _FEWEST_PADDED_WORDS:
        line = _LINE_BYTES // weight.element_size()
        step = (math.ceil(words / line) | 1) * line
    return weight.new_empty(rows, step)[:, :words]


def _parts(weight: Tensor) -> list[slice]:
    """On a GPU the last few words of an odd vocabulary get a small product of their own."""
    words = len(weight)
    aligned = words if fakes.is_on_cpu(weight) else words - words % _ALIGNED_WORDS
    return [part for part in (slice(0, aligned), slice(aligned, words)) if part.stop > part.start]


def write_logits(logits: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    for words in _parts(weight):
        if bias is None:
            torch.mm(hidden, weight[words].t(), out=logits[:, words])
        else:
            torch.addmm(bias[words], hidden, weight[words].t(), out=logits[:, words])


class Rounding(NamedTuple):
    """The settings that the last bits of torch.mm depend on."""

    precision: str
    threads: int
    uses_onednn: bool


def rounding_for(like: Tensor) -> Rounding:
    precision = str(autograd.matmul_settings(fakes.is_on_cpu(like)).fp32_precision)
    return Rounding(precision, torch.get_num_threads(), bool(torch.backends.mkldnn.enabled))


@contextmanager
def with_rounding(like: Tensor, rounding: Rounding) -> Iterator[None]:
    before = rounding_for(like)
    _change_rounding(like, before, rounding)
    try:
        yield
    finally:
        _change_rounding(like, rounding, before)


def _change_rounding(like: Tensor, old: Rounding, new: Rounding) -> None:
    if new.precision != old.precision:
        settings = autograd.matmul_settings(fakes.is_on_cpu(like))
        settings.fp32_precision = "none"  # It may be inherited, and must stay so.
        if settings.fp32_precision != new.precision:
            settings.fp32_precision = new.precision
    if new.threads != old.threads and fakes.is_on_cpu(like):
        torch.set_num_threads(new.threads)
    if new.uses_onednn != old.uses_onednn:
        torch.backends.mkldnn.set_flags(new.uses_onednn, _fp32_precision=None)


def hidden_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    first, *others = _parts(weight)
    total = gradient[:, first] @ weight[first]
    for words in others:
        total.addmm_(gradient[:, words], weight[words])
    return total


def add_weight_gradient(total: Tensor, gradient: Tensor, hidden: Tensor) -> None:
    for words in _parts(total):
        _add_product(total[words], gradient[:, words].t(), hidden)


def add_bias_gradient(total: Tensor, gradient: Tensor) -> None:
    if gradient.dtype == total.dtype or not fakes.is_on_cpu(total):
        total += gradient.sum(0, dtype=total.dtype)
        return
    # A CPU would first make a float32 copy of the whole chunk.
    for rows in gradient.split(max(1, 4 * _BLOCK_ELEMENTS // len(total))):
        total += rows.sum(0, dtype=total.dtype)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif total.is_contiguous() and sums_halves_in_float32(a.device, a.dtype):
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:  # Chunks may cancel each other, so none is rounded. Blocks keep the wide copies small.
        words = max(
            _ALIGNED_STEP, _BLOCK_ELEMENTS // max(len(b), 1) // _ALIGNED_STEP * _ALIGNED_STEP
        )
        b = b.to(total.dtype)
        words = words if fakes.is_on_cpu(total) else 16 * words
        for block, left in zip(total.split(words), a.split(words), strict=True):
            block.addmm_(left.to(total.dtype), b)


def sums_halves_in_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether addmm takes `out_dtype` there. Where it does not, it raises."""
    if device.type != "cuda":
        return False
    if dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(device) >= (8, 0)
