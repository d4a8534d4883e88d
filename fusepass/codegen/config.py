"""The Inductor options that run our passes and switch on our code generation for one compile.

The passes are also how our sources and options enter Inductor's cache key.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph
from torch.utils._pytree import tree_leaves

from fusepass._torch import inductor
from fusepass.codegen import (
    bounds_checks,
    broadcasts,
    collectives,
    cpp,
    donation,
    joint,
    layouts,
    ordering,
    row_fusion,
)
from fusepass.options import Options

PATCHES = [cpp.VECTOR_MATHS, cpp.HUGE_PAGES, row_fusion.ROW_FUSION, donation.SAFE_DONATION]
PATCHES += [
    ordering.GATHERED_CALLS,
    collectives.ORDERED_EXCHANGES,
    bounds_checks.FUSED_BOUNDS_CHECKS,
    broadcasts.STORED_BROADCASTS,
]
_PASSES = {
    "joint_custom_post_pass": joint.simplify,
    "post_grad_custom_post_pass": layouts.keep_gaps,  # its presence also switches our C++ on
}


def inductor_config(options: Options, patches: dict[str, Any]) -> dict[str, Any]:
    """The user's Inductor options, with our passes chained to any of their own."""
    if options.disable:
        return patches
    for patch in PATCHES:
        patch.install()
    theirs = stock_config(patches)
    chained = {hook: _ChainedPass(options, ours, theirs[hook]) for hook, ours in _PASSES.items()}
    return patches | chained


def stock_config(patches: dict[str, Any]) -> dict[str, Any]:
    """The user's Inductor options, with their own passes alone where ours would go."""
    return {hook: getattr(config, hook) for hook in _PASSES} | patches


class _ChainedPass(inductor.InferenceAwarePass):
    def __init__(self, options: Options, ours: Callable[[Graph], None], theirs: Any) -> None:
        self.fusepass_options, self.ours = options, ours
        self.theirs = [graph_pass for graph_pass in tree_leaves(theirs) if graph_pass]

    def __call__(self, graph: Graph, **phase: bool) -> None:
        """The user's pass goes first, and sees the graph that it would see under stock."""
        for graph_pass in self.theirs:
            takes_phase = isinstance(graph_pass, inductor.InferenceAwarePass)
            graph_pass(graph, **(phase if takes_phase else {}))
        self.ours(graph)

    def uuid(self) -> Any:
        """None, which turns caching off, if one of the user's passes cannot be identified."""
        theirs = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.theirs]
        options = self.fusepass_options
        ours = (_source_digest(), options.numerics, options.exclude, options.huge_pages)
        # Inductor's key omits the vector width, and would serve AVX-512 loops to an AVX2 build.
        isa = torch.backends.cpu.get_cpu_capability()
        # It also omits which inputs are donated, which two equal backward graphs need not share.
        donated = inductor.donated_inputs()
        return None if None in theirs else repr((ours, isa, donated, theirs))


@cache
def _source_digest() -> str:
    """Operators are cached by name alone, so an edited definition must change the key."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*")):
        if path.suffix in (".py", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
