"""Stores a small result of our repairs before a larger loop reads it.

Inductor inlines any arithmetic that has no exponential or logarithm. So the tests and roundings
that give each sum its shift would run again for every term of that sum.
"""

from typing import Any

import torch
from torch._inductor import ir
from torch.fx import Node

from fusepass._torch import fakes, schemas
from fusepass._torch.patching import Original, Patch
from fusepass.codegen.cpp import settings
from fusepass.graph.origins import is_rewritten

_FEWEST_READS = 4  # of each element
_FEWEST_OPERATIONS = 4


def _run_node(original: Original, self: Any, n: Node) -> Any:
    result = original(self, n)
    storage = getattr(result, "data", None)
    if settings() is None or not is_rewritten(n) or not isinstance(storage, ir.StorageBox):
        return result
    value = storage.data
    if isinstance(value, ir.Pointwise) and ir.is_cpu(value):
        is_costly = value.inner_fn_opcount().num_ops >= _FEWEST_OPERATIONS
        if is_costly and _largest_reader(n) >= _FEWEST_READS * _elements(n):
            storage.realize()
    return result


def _elements(node: Node) -> int:
    tensor = node.meta.get("val")
    return fakes.size_hint(tensor.numel()) if isinstance(tensor, torch.Tensor) else 0


def _largest_reader(node: Node) -> int:
    def size(user: Node) -> int:
        is_a_view = schemas.may_return_a_view(user.target)
        return max(_elements(user), _largest_reader(user) if is_a_view else 0)

    return max(map(size, node.users), default=0)


STORED_BROADCASTS = Patch(
    "stored broadcasts", {"torch._inductor.graph:GraphLowering.run_node": _run_node}
)
