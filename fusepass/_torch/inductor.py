"""Calling Inductor the way stock torch.compile does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import compile_fx, config
from torch.fx import GraphModule


def checked_options(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Expand the mode and validate the options with torch's own code, for the same errors."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def uses_cuda_graphs(patches: dict[str, Any]) -> bool:
    return bool(patches.get("triton.cudagraphs", config.triton.cudagraphs))


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def package(program: Any, path: str | None, patches: dict[str, Any]) -> str:
    return str(
        torch._inductor.aoti_compile_and_package(
            program, package_path=path, inductor_configs=patches
        )
    )


def compile_graph(
    gm: GraphModule,
    inputs: Sequence[Any],
    patches: dict[str, Any],
    on_code: Callable[[str, str], None] | None,
) -> Any:
    """`on_code(phase, source)` gets the generated module of the forward and of the backward."""
    if on_code is None:
        return compile_fx.compile_fx(gm, inputs, config_patches=patches)

    def observed(*args: Any, **kwargs: Any) -> Any:
        output = compile_fx.compile_fx_inner(*args, **kwargs)
        phase = "backward" if kwargs.get("is_backward") else "forward"
        on_code(phase, getattr(output, "source_code", None) or "")
        return output

    # A hit in AOTAutograd's cache would skip `observed`. Inductor's own cache still serves it.
    with torch._functorch.config.patch(
        enable_autograd_cache=False, force_non_lazy_backward_lowering=True
    ):
        return compile_fx.compile_fx(gm, inputs, inner_compile=observed, config_patches=patches)
