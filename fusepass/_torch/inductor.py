"""Calling Inductor the way stock torch.compile does."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch._inductor import codecache, compile_fx, config, cpp_builder, custom_graph_pass, lowering
from torch._inductor.async_compile import AsyncCompile, get_compile_threads
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.utils import get_donated_idxs
from torch._inductor.virtualized import V
from torch._library.utils import get_layout_constraint_tag
from torch.fx import GraphModule, Node

from fusepass._torch import dtensors, fakes, schemas
from fusepass._torch.modules import copy_graphs, graph_modules

# From torch 2.13, a pass of this class is told whether the graph is for inference.
InferenceAwarePass: Any = getattr(
    custom_graph_pass, "CustomInferenceAwareGraphPass", custom_graph_pass.CustomGraphPass
)


def may_use_fma(example: torch.Tensor) -> bool:
    """Whether the kernel that computes this tensor may fuse a product and a sum into an FMA."""
    flag = config.cpp.enable_floating_point_contract_flag
    return not fakes.is_on_cpu(example) or flag not in ("off", False)


def forward_write(source: Node) -> tuple[Node, int] | None:
    """The node of a joint graph that takes an input's new elements, and their position in it.

    That is a call in place, such as copy_ or what `x.data = y` becomes. It is the output if
    autograd must see the write, and so applies it afterwards.
    """
    for user in source.users:
        is_write = schemas.is_in_place(user.target) and user.args[0] is source
        if is_write and user.meta.get("partitioner_tag") != "must_be_in_backward":
            return user, 1
    output = source.graph.output_node()
    for index, description in enumerate(output.meta.get("desc") or ()):
        written = getattr(description, "mutated_input", None)
        if written is not None and written == source.meta.get("desc"):
            return output, index
    return None


def donated_inputs() -> list[int]:
    """The inputs that the backward of the graph being compiled may write over."""
    return list(get_donated_idxs() or ())


def checked_options(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Expand the mode and validate the options with torch's own code, for the same errors."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def uses_cuda_graphs(patches: dict[str, Any]) -> bool:
    return bool(patches.get("triton.cudagraphs", config.triton.cudagraphs))


def can_call_list_operators(patches: dict[str, Any]) -> bool:
    """Before torch 2.14, the C++ wrapper crashes on an operator that returns a list of one."""
    return torch.__version__ >= "2.14.0a0" or not patches.get("cpp_wrapper", config.cpp_wrapper)


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def lower_as_call(operator: Any, on_lowering: Callable[[Node], None]) -> None:
    """The generated wrapper calls the operator, with the strides that a custom operator gets."""
    constraint = lowering.tag_to_layout_constraint(get_layout_constraint_tag(operator))
    lowering.make_fallback(operator, constraint, warn=False)
    as_call = lowering.lowerings[operator]

    @wraps(as_call)
    def lower(*args: Any, **kwargs: Any) -> Any:
        on_lowering(V.graph.current_node)
        return as_call(*args, **kwargs)

    lowering.lowerings[operator] = lower


def cpp_compiler() -> str | None:
    try:
        return str(cpp_builder.get_cpp_compiler())
    except (RuntimeError, OSError):
        return None


def lacks_compiler_for(gm: GraphModule, patches: dict[str, Any]) -> bool:
    """Whether Inductor would write C++ for this graph, and could not build it. Beside tensors on an
    accelerator, a scalar on the CPU needs none.
    """
    if cpp_compiler():
        return False
    calls = (n for m in graph_modules(gm) for n in m.graph.nodes if n.op.startswith("call"))
    examples = (node.meta.get("example_value") for node in calls)
    tensors = [x for x in examples if isinstance(x, torch.Tensor)]
    on_cpu = [x for x in tensors if fakes.is_on_cpu(x)]
    has_loops = len(on_cpu) == len(tensors) or any(x.ndim for x in on_cpu)
    is_in_cpp = patches.get("cpu_backend", config.cpu_backend) == "cpp"
    return (has_loops and is_in_cpp) or bool(patches.get("cpp_wrapper", config.cpp_wrapper))


def build_cpp(source: str) -> Callable[[], Any]:
    """Starts to build a ctypes library for this CPU's vector width, in Inductor's pool and cache.
    The result waits for it.
    """
    # Without a pool, submit would run the build at once, under a lock that the build takes too.
    submit = AsyncCompile.submit if get_compile_threads() > 1 else None
    as_written = ("-ffp-contract=off", "-fno-unsafe-math-optimizations")
    return codecache.CppCodeCache.load_async(
        source, device_type="cpu", submit_fn=submit, extra_flags=as_written
    )


def _note_path(key: str) -> Path:
    return Path(cache_dir(), "fusepass", codecache.code_hash(key))


def read_note(key: str) -> str | None:
    """What `write_note` left in Inductor's cache, in this process or another."""
    with suppress(OSError, UnicodeError):
        return None if config.force_disable_caches else _note_path(key).read_text("utf-8")
    return None


def write_note(key: str, text: str) -> None:
    with suppress(OSError):
        if not config.force_disable_caches:
            codecache.write_atomic(str(_note_path(key)), text, make_dirs=True)


def load_python(source: str) -> Any:
    return codecache.PyCodeCache.load(source)


def package(program: Any, path: str | None, patches: dict[str, Any]) -> str:
    build = torch._inductor.aoti_compile_and_package
    return str(build(program, package_path=path, inductor_configs=patches))


def traced_only(gm: GraphModule, inputs: Sequence[Any]) -> Any:
    """The forward and the backward that Inductor would be given, run operator by operator."""
    return torch._dynamo.lookup_backend("aot_eager")(gm, list(inputs))


def compile_graph(
    gm: GraphModule,
    inputs: Sequence[Any],
    patches: dict[str, Any],
    on_code: Callable[[str, GraphModule, str], None] | None = None,
    on_backward_error: Callable[[Exception], dict[str, Any]] | None = None,
) -> Any:
    """`on_code(phase, graph, source)` gets the forward and the backward, with the code for each.

    The backward is compiled when it first runs, too late for the caller to recover. If that fails,
    it is compiled again under the options that `on_backward_error` returns.
    """

    def inner(graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
        is_backward = kwargs.get("is_backward")
        spare = copy_graphs(graph) if is_backward and on_backward_error else None
        try:
            output = compile_fx.compile_fx_inner(graph, *args, **kwargs)
        except Exception as error:
            if spare is None or on_backward_error is None:
                raise
            with config.patch(on_backward_error(error)):
                output = compile_fx.compile_fx_inner(spare, *args, **kwargs)
        if on_code:
            phase = "backward" if is_backward else "forward"
            on_code(phase, graph, getattr(output, "source_code", None) or "")
        return output

    # A hit in AOTAutograd's cache would skip `inner`. Inductor's own cache still serves it.
    eager_lowering = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
    settings = eager_lowering if on_code else {}
    # That cache would also give one rank the graph of another, with the other's offsets in it.
    if dtensors.found_in([node.meta.get("example_value") for node in gm.graph.nodes]):
        settings["enable_autograd_cache"] = False
    with torch._functorch.config.patch(settings):
        return compile_fx.compile_fx(gm, inputs, inner_compile=inner, config_patches=patches)
