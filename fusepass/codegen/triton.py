"""Adds a kind of reduction to Inductor's Triton kernels. Only our lowering asks for it."""

import math
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils._ordered_set import OrderedSet

from fusepass._torch import fakes
from fusepass._torch.patching import Original, Patch
from fusepass.kernels import online

_KIND = "fusepass_online"
_FITS_IN_REGISTERS = 1024


def reduction_type(own: float, other: float) -> Any:
    return f"{_KIND} {own} {other}"


def has_plain_reductions() -> bool:
    """Whether a row is reduced by one program, along one axis of its block."""
    exotic = ("cooperative_reductions", "force_cooperative_reductions", "tile_reductions")
    is_triton = config.cuda_backend == "triton"
    return is_triton and not any(getattr(config.triton, name, False) for name in exotic)


def fills_the_device(x: torch.Tensor) -> bool:
    """Inductor reads a short row once anyway, and does better to split a few long ones."""
    *rows, length = map(fakes.size_hint, x.shape)
    if x.device.type != "cuda" or length <= _FITS_IN_REGISTERS:
        return False
    return bool(math.prod(rows) >= 2 * DeviceProperties.create(x.device).multi_processor_count)


def _reduction(
    original: Original, self: Any, dtype: Any, src_dtype: Any, reduction_type: str, value: Any
) -> Any:
    if not reduction_type.startswith(_KIND):
        return original(self, dtype, src_dtype, reduction_type, value)
    kernel, kind = self, reduction_type
    masks = OrderedSet(f"{tree.prefix}mask" for tree in kernel.range_trees)
    kernel.filter_masks(masks)
    axis = kernel.triton_tensor_ndim() - 1
    block = online.Block(kernel.dense_size_str(), axis, " & ".join(sorted(masks)))
    is_looped = not kernel.persistent_reduction

    def write(code: online.Code) -> None:
        (kernel.body if is_looped else kernel.compute).writelines(code.before_loop)
        kernel.compute.writelines(code.in_loop)

    def exponentials(x: Any) -> str:
        if (_KIND, x) not in kernel.cse.reduction_cache:
            kernel.cse.reduction_cache[_KIND, x] = f"_{x}_row"
            write(online.exponentials(f"_{x}_row", str(x), block))
        return f"_{x}_row"

    names = [exponentials(x) for x in value]
    result = kernel.cse.newvar(dtype=dtype, shape=(*kernel.dense_size_list()[:-1], "1"))
    result.mask_vars = OrderedSet(mask for mask in masks if not mask.startswith("r"))
    terms = [pair for pair in zip(map(float, kind.split()[1:]), names, strict=False) if pair[0]]
    if terms:
        write(online.weighted(f"_{result}", names[0], terms, block))
    total = block.total(f"_{result}_sum" if terms else f"{names[0]}_sum")
    (kernel.post_loop_combine if is_looped else kernel.compute).writeline(f"{result} = {total}")
    kernel.outside_loop_vars.add(result)
    return result


ONLINE_SUMS = Patch(
    "online row sums", {"torch._inductor.codegen.triton:TritonKernel.reduction": _reduction}
)
