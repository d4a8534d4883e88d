"""How rewritten graphs reach Inductor's kernels.

The fusepass operators are composites, so Inductor lowers their ATen definitions and fuses them
with their neighbours. What is left to do here is to run our passes once autograd has, to switch on
our code generation for this compile alone, and to lower the online row sum for GPUs.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph
from torch.utils._pytree import tree_leaves

from fusepass._torch import inductor
from fusepass.codegen import cpp, joint, online, row_fusion, triton
from fusepass.options import Options

PATCHES = (cpp.VECTOR_MATHS, cpp.HUGE_PAGES, row_fusion.ROW_FUSION, triton.ONLINE_SUMS)


def inductor_config(options: Options, patches: dict[str, Any]) -> dict[str, Any]:
    """The user's Inductor options, with our passes chained to any of their own."""
    if options.disable:
        return patches
    for patch in PATCHES:
        patch.install()
    hooks = {
        "joint_custom_post_pass": joint.simplify,
        "post_grad_custom_pre_pass": _make_rows_online if triton.ONLINE_SUMS.install() else None,
        "post_grad_custom_post_pass": None,  # its presence is what switches our C++ on
    }
    theirs = stock_config(patches)
    return patches | {hook: _Pass(options, ours, theirs[hook]) for hook, ours in hooks.items()}


def stock_config(patches: dict[str, Any]) -> dict[str, Any]:
    """The user's Inductor options, with their own passes alone where ours would go."""
    hooks = ("joint_custom_post_pass", "post_grad_custom_pre_pass", "post_grad_custom_post_pass")
    return {hook: getattr(config, hook) for hook in hooks} | patches


class _Pass(inductor.InferenceAwarePass):
    def __init__(self, options: Options, ours: Callable[[Graph], None] | None, theirs: Any) -> None:
        self.fusepass_options, self.ours = options, ours
        self.theirs = [graph_pass for graph_pass in tree_leaves(theirs) if graph_pass]

    def __call__(self, graph: Graph, **phase: bool) -> None:
        """The user's pass goes first, and sees the graph that it would see under stock."""
        for graph_pass in self.theirs:
            graph_pass(
                graph, **(phase if isinstance(graph_pass, inductor.InferenceAwarePass) else {})
            )
        if self.ours:
            self.ours(graph)

    def uuid(self) -> Any:
        """None, which turns caching off, if one of the user's passes cannot be identified."""
        theirs = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.theirs]
        options = self.fusepass_options
        ours = (_source_digest(), options.numerics, options.exclude, options.huge_pages)
        # Inductor's key omits the vector width, and would serve AVX-512 loops to an AVX2 build.
        isa = torch.backends.cpu.get_cpu_capability()
        return None if None in theirs else repr((ours, isa, theirs))


@cache
def _source_digest() -> str:
    """Operators are cached by name alone, so an edited definition must change the key."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@lowering.register_lowering(online.ONLINE_SUM, type_promotion_kind=None)
def _online_sum(x: Any, y: Any, own: float, other: float) -> Any:
    """A reduction that needs no other, so Inductor puts all those of a row in one loop."""
    *rows, length = x.get_size()
    loaders = [operand.make_loader() for operand in (x, y) if operand is not None]
    result = ir.TensorBox.create(
        ir.Reduction(
            device=x.get_device(),
            dtype=x.get_dtype(),
            inner_fn=lambda row, column: tuple(load([*row[:-1], *column]) for load in loaders),
            ranges=[*rows, sympy.S.One],
            reduction_ranges=[length],
            reduction_type=triton.reduction_type(own, other),
            src_dtype=x.get_dtype(),
            reduction_hint=ir.ReductionHint.INNER,
        )
    )
    result.realize()
    return result


def _make_rows_online(graph: Graph) -> None:
    if triton.has_plain_reductions():
        online.replace_row_sums(graph, triton.fills_the_device)
