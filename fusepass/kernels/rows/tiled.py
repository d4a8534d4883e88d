"""The products of `matmuls.py` by our own kernel for a CPU, which is in `products.h`."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from fusepass import kernels
from fusepass._torch import inductor

ELEMENTS = {torch.float32: "float", torch.bfloat16: "BFloat16", torch.float16: "Half"}
_WORK_OF_A_THREAD = 1 << 20  # multiplications: fewer do not pay for waking it
_WORDS_OF_A_LAYER = 8  # times the width, so that the layers are small beside the chunk


def source(dtype: torch.dtype) -> str:
    return kernels.product_source(ELEMENTS[dtype])


@cache
def library(dtype: torch.dtype) -> ctypes.CDLL:
    built = inductor.build_cpp(source(dtype))()
    built.product_scratch.restype, built.product.restype = ctypes.c_int64, None
    return built


def has_runs(x: Tensor) -> bool:
    """Whether a matrix can be read where it is."""
    return 1 in x.stride() and not x.is_neg()


def write_logits(logits: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """A logit's bits depend neither on the other rows nor on the number of threads."""
    _multiply(logits[None], hidden, weight.t(), bias)


def hidden_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    """The result is small, so the threads share the words, and each sums a layer of its own."""
    words, width = weight.shape
    threads, most = _threads(gradient, weight), max(1, words // (_WORDS_OF_A_LAYER * width))
    count = max(n for n in range(1, min(threads, most) + 1) if threads % n == 0)
    layers = gradient.new_empty(count, len(gradient), width, dtype=torch.float32)
    _multiply(layers, gradient, weight)
    return (layers.sum(0) if count > 1 else layers[0]).to(gradient.dtype)


def add_weight_gradient(total: Tensor, gradient: Tensor, hidden: Tensor) -> None:
    if total.stride(1) == 1:
        _multiply(total[None], gradient.t(), hidden, adds=True)
    else:
        _multiply(total.t()[None], hidden.t(), gradient, adds=True)


def _threads(a: Tensor, b: Tensor) -> int:
    return max(1, min(torch.get_num_threads(), len(a) * b.numel() // _WORK_OF_A_THREAD))


def _multiply(
    layers: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, adds: bool = False
) -> None:
    """Writes or adds `a @ b + bias` to layers whose sum is the result."""
    (rows, depth), columns = a.shape, b.size(1)
    # The kernel would read or write outside a tensor that is not as it expects.
    fits = layers.shape[1:] == (rows, columns) and len(b) == depth > 0 and columns > 0
    fits &= layers.stride(2) == 1 or columns == 1
    fits &= a.dtype == b.dtype and layers.dtype in (a.dtype, torch.float32)
    if not fits or (bias is not None and (bias.shape, bias.dtype) != ((columns,), a.dtype)):
        raise ValueError("the operands of a tiled product do not fit each other")
    a, b = (x if has_runs(x) else x.clone(memory_format=torch.contiguous_format) for x in (a, b))
    bias = None if bias is None else bias.resolve_neg().contiguous()
    built, threads = library(a.dtype), _threads(a, b)
    numbers = [rows, columns, depth, a.data_ptr(), *a.stride(), b.data_ptr(), *b.stride()]
    numbers += (layers.data_ptr(), layers.stride(1), layers.dtype == torch.float32, adds)
    numbers += (0 if bias is None else bias.data_ptr(), len(layers), threads, 0)
    product = (ctypes.c_int64 * len(numbers))(*numbers)
    scratch = a.new_empty(threads, built.product_scratch(product), dtype=torch.float32)
    product[-1] = scratch.data_ptr()
    built.product(product)
