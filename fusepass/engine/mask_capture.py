"""Keeps x[mask] in Dynamo's graph for our frames, and takes that back where it does not pay.

Dynamo breaks the graph at an operation whose output size depends on data. We allow just boolean
selections, one call at a time. If one survives rewriting, or tracing fails, its source position is
barred and the frame is traced again, which gives the graph break that stock Inductor would have.
"""

import dataclasses
import weakref
from typing import Any

from torch._dynamo import exc
from torch.fx import GraphModule, Node

from fusepass._torch import dynamo
from fusepass._torch.patching import Original, Patch
from fusepass.graph.calls import parse
from fusepass.graph.names import op_of
from fusepass.graph.table import Op


@dataclasses.dataclass
class _Frame:
    """What is remembered across the attempts to trace one frame."""

    captured: set[str] = dataclasses.field(default_factory=set)
    barred: set[str] = dataclasses.field(default_factory=set)


# Dynamo keeps one speculation log for all attempts at a frame. It is not hashable.
_frames: dict[int, _Frame] = {}
in_place_of_inductor: list[Any] = []  # our backend, once it is installed


def _frame(translator: Any) -> _Frame:
    log = translator.speculation_log
    if id(log) not in _frames:
        _frames[id(log)] = _Frame()
        weakref.finalize(log, _frames.pop, id(log))
    return _frames[id(log)]


def our_backend(output: Any) -> tuple[Any, Any]:
    """(the backend, its options), or two Nones for any other backend."""
    return our_backend_in(getattr(output, "compiler_fn", None))


def our_backend_in(compiler: Any) -> tuple[Any, Any]:
    """Dynamo wraps the backend several times, and once more under DDP. torch.compile's own wrapper
    holds the options.
    """
    options = None
    for _ in range(8):
        compiler = getattr(getattr(compiler, "__self__", None), "backend_compile_fn", compiler)
        if hasattr(type(compiler), "captures_masks"):
            return compiler, options
        if in_place_of_inductor and getattr(type(compiler), "compiler_name", None) == "inductor":
            return in_place_of_inductor[0], None
        attributes = getattr(compiler, "__dict__", {})
        options = (attributes.get("kwargs") or {}).get("options", options)
        compiler = attributes.get("compiler_fn") or attributes.get("_torchdynamo_orig_backend")
    return None, None


def _site(node: Node) -> str:
    return str(node.meta.get("stack_trace"))


def _is_selection(node: Node) -> bool:
    call = parse(node) if op_of(node) in (Op.INDEX, Op.COMPACT) else None
    return call is not None and call.op is Op.COMPACT


def _run_node(original: Original, tracer: Any, node: Node, *args: Any, **kwargs: Any) -> Any:
    backend, options = our_backend(tracer)
    shape_env = tracer.shape_env if backend else None
    if shape_env is None or shape_env.allow_dynamic_output_shape_ops or not _is_selection(node):
        return original(tracer, node, *args, **kwargs)
    if not backend.captures_masks(options) or _site(node) in _frame(tracer.root_tx).barred:
        return original(tracer, node, *args, **kwargs)
    _frame(tracer.root_tx).captured.add(_site(node))
    stock = shape_env.settings
    shape_env.settings = dataclasses.replace(stock, allow_dynamic_output_shape_ops=True)
    try:
        return original(tracer, node, *args, **kwargs)
    finally:
        shape_env.settings = stock


def _restart(translator: Any, sites: set[str]) -> BaseException:
    frame = _frame(translator)
    frame.barred |= sites
    frame.captured.clear()
    translator.speculation_log.clear()
    # The one kind of restart that Dynamo lets a backend raise.
    return exc.TensorifyScalarRestartAnalysis(restart_reason="fusepass: boolean mask left alone")


def _trace(original: Original, self: Any) -> Any:
    """Also tells the backend of each graph break, since some leave no graph to tell it."""
    backend, options = our_backend(self.output)
    if backend is None:
        return original(self)
    try:
        result = original(self)
    except exc.RestartAnalysis:
        raise
    except Exception as error:
        frame = _frames.get(id(self.speculation_log))
        if frame and frame.captured:
            raise _restart(self, set(frame.captured)) from None
        backend.note_graph_break(dynamo.skipped_frame(error), options)
        raise
    backend.note_graph_break(dynamo.graph_break(self.output), options)
    return result


def _selections(module: GraphModule) -> set[str]:
    graphs = [m.graph for m in module.modules() if isinstance(m, GraphModule)]
    calls = ((node, parse(node)) for graph in graphs for node in graph.nodes)
    return {_site(node) for node, call in calls if call and call.op is Op.COMPACT}


def release_leftovers(module: GraphModule) -> None:
    """Trace the frame again if a selection that we captured is still in its graph."""
    translator = dynamo.current_translator()
    frame = _frames.get(id(getattr(translator, "speculation_log", None)))
    if frame and (leftovers := _selections(module) & frame.captured):
        raise _restart(translator, leftovers)


MASK_CAPTURE = Patch(
    "mask capture",
    {
        "torch._dynamo.utils:run_node": _run_node,
        "torch._dynamo.symbolic_convert:InstructionTranslator.run": _trace,
    },
)
