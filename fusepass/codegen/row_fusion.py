"""Keeps the passes over a row in one loop, so that the row is read from memory once."""

import math
from types import SimpleNamespace
from typing import Any

from torch._inductor import ir
from torch._inductor.utils import parallel_num_threads
from torch._inductor.virtualized import V

from fusepass._torch.patching import Original, Patch
from fusepass.codegen.cpp import settings

_ROWS_PER_THREAD = 4
_LONG_ROW = 128


def _fuses_rows(
    original: Original, self: Any, cpp_kernel_proxy_list: list[Any], outer_loop_fusion_depth: int
) -> Any:
    """Inductor keeps the passes over long rows apart, so that threads can share a row. When every
    thread has several rows, it is better to finish each row while it is in the cache.
    """
    kernels, depth = cpp_kernel_proxy_list, outer_loop_fusion_depth
    if settings() is not None and _has_enough_rows(math.prod(kernels[0].ranges[:depth])):
        kernels = [SimpleNamespace(loop_nest=k.loop_nest, ranges=k.ranges[:depth]) for k in kernels]
    return original(self, kernels, depth)


def _has_enough_rows(rows: Any) -> bool:
    threads, is_static = parallel_num_threads(), getattr(rows, "is_number", True)
    return bool(is_static and (threads == 1 or rows >= _ROWS_PER_THREAD * threads))


def _realizes_on_reuse(original: Original, self: Any, users: int, *args: Any, **kwargs: Any) -> Any:
    """Inductor stores any log that is used twice, and a loop of its own for the log of each row's
    sum would keep the passes apart.
    """
    is_pointwise = settings() is not None and isinstance(self.data, ir.Pointwise)
    if is_pointwise and users >= _LONG_ROW and _is_row_scalar(self.data):
        return False
    return original(self, users, *args, **kwargs)


def _is_row_scalar(value: Any) -> bool:
    is_column = len(value.ranges) > 1 and value.ranges[-1] == 1
    if not is_column or not ir.is_cpu(value) or value.has_large_inner_fn():
        return False
    sources = [
        getattr(V.graph.try_get_buffer(name), "data", None) for name in value.get_read_names()
    ]
    return all(isinstance(source, ir.Reduction) for source in sources)


def _fusion_depth(original: Original, self: Any, node1: Any, node2: Any) -> Any:
    """Per-row arithmetic is vectorised across rows. Inductor notices too late that such a loop
    cannot join the passes before it, and then fuses none of them.
    """
    depth = original(self, node1, node2)
    if settings() is not None and depth and not hasattr(node2, "get_outer_nodes"):
        outer, reduced = node2.group[1]
        return depth if reduced or len(outer) > depth else 0
    return depth


_CPP = "torch._inductor.codegen.cpp"
ROW_FUSION = Patch(
    "row fusion",
    {
        f"{_CPP}:OuterLoopFusedSchedulerNode.check_outer_fusion_loop_level_attr": _fuses_rows,
        f"{_CPP}:CppScheduling._get_outer_loop_fusion_depth": _fusion_depth,
        "torch._inductor.ir:StorageBox.should_realize_on_reuse": _realizes_on_reuse,
    },
)
