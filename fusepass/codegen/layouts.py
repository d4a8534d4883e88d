"""Keeps the strides of returned slices, once the graph has been split into forward and backward."""

import torch
from torch.fx import Graph, Node

from fusepass._torch import schemas
from fusepass.codegen.nodes import call_like
from fusepass.graph.origins import is_rewritten


def keep_gaps(graph: Graph) -> None:
    """Inductor may lay a pointwise result out as it likes, and then copy a returned slice of it,
    which closes the slice's gaps. A rewrite can make a result pointwise, so this pins its layout.
    """
    for result in filter(_has_gaps, graph.output_node().all_input_nodes):
        base = result
        while schemas.may_return_a_view(base.target) and base.all_input_nodes:
            base = base.all_input_nodes[0]
        pin = torch.ops.prims.inductor_force_stride_order.default
        may_be_laid_out_anew = base.target is not pin and is_rewritten(base)
        if base is not result and may_be_laid_out_anew and _is_static(base):
            example = base.meta["val"]
            with graph.inserting_after(base):
                pinned = call_like(base, pin, base, list(example.stride()))
            pinned.meta["val"] = example
            base.replace_all_uses_with(pinned)
            pinned.update_arg(0, base)


def _is_static(node: Node) -> bool:
    example = node.meta.get("val")
    return isinstance(example, torch.Tensor) and all(
        isinstance(n, int) for n in (*example.shape, *example.stride())
    )


def _has_gaps(node: Node) -> bool:
    if not _is_static(node):
        return False
    example = node.meta["val"]
    extent = 1 + sum(
        (n - 1) * step for n, step in zip(example.shape, example.stride(), strict=True)
    )
    return extent > example.numel() > 0
