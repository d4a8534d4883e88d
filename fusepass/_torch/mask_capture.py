"""Keeps x[mask] in Dynamo's graph for our frames, and takes that back where it does not pay.

Dynamo breaks the graph at an operation whose output size depends on data. We allow just boolean
selections, one call at a time. If one survives rewriting, or tracing fails, its source position is
barred and the frame is traced again, which gives the graph break that stock Inductor would have.
"""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from torch._dynamo import exc
from torch.fx import GraphModule, Node

from fusepass._torch import dynamo, patching
from fusepass.graph.calls import parse
from fusepass.graph.names import name_of


@dataclasses.dataclass
class _Frame:
    """What is remembered across the attempts to trace one frame."""

    captured: set[str] = dataclasses.field(default_factory=set)
    barred: set[str] = dataclasses.field(default_factory=set)


# Dynamo keeps one speculation log for all attempts at a frame. It is not hashable.
_frames: dict[int, _Frame] = {}
Original = Callable[..., Any]


def _frame(translator: Any) -> _Frame:
    log = translator.speculation_log
    if id(log) not in _frames:
        _frames[id(log)] = _Frame()
        weakref.finalize(log, _frames.pop, id(log))
    return _frames[id(log)]


def _wants_masks(compiler: Any) -> bool:
    """Dynamo wraps the backend several times. torch.compile's own wrapper holds the options."""
    options = None
    for _ in range(8):
        if hasattr(type(compiler), "captures_masks"):
            return bool(compiler.captures_masks(options))
        attributes = getattr(compiler, "__dict__", {})
        options = (attributes.get("kwargs") or {}).get("options", options)
        compiler = attributes.get("compiler_fn") or attributes.get("_torchdynamo_orig_backend")
    return False


def _site(node: Node) -> str:
    return str(node.meta.get("stack_trace"))


def _is_selection(node: Node) -> bool:
    call = parse(node) if name_of(node) in ("getitem", "index", "masked_select") else None
    return call is not None and call.op == "compact"


def _run_node(original: Original, output: Any, node: Node, *args: Any, **kwargs: Any) -> Any:
    shape_env = getattr(output, "shape_env", None)
    compiler = getattr(output, "compiler_fn", None)
    if shape_env is None or shape_env.allow_dynamic_output_shape_ops or not _is_selection(node):
        return original(output, node, *args, **kwargs)
    if not _wants_masks(compiler) or _site(node) in _frame(output.root_tx).barred:
        return original(output, node, *args, **kwargs)
    _frame(output.root_tx).captured.add(_site(node))
    stock = shape_env.settings
    shape_env.settings = dataclasses.replace(stock, allow_dynamic_output_shape_ops=True)
    try:
        return original(output, node, *args, **kwargs)
    finally:
        shape_env.settings = stock


def _restart(translator: Any, sites: set[str]) -> BaseException:
    frame = _frame(translator)
    frame.barred |= sites
    frame.captured.clear()
    translator.speculation_log.clear()
    # The one kind of restart that Dynamo lets a backend raise.
    return exc.TensorifyScalarRestartAnalysis(restart_reason="fusepass: boolean mask left alone")


def _trace(original: Original, translator: Any) -> Any:
    try:
        return original(translator)
    except exc.RestartAnalysis:
        raise
    except Exception:
        frame = _frames.get(id(translator.speculation_log))
        if frame is None or not frame.captured:
            raise
        raise _restart(translator, set(frame.captured)) from None


def _selections(module: GraphModule) -> set[str]:
    graphs = [m.graph for m in module.modules() if isinstance(m, GraphModule)]
    calls = ((node, parse(node)) for graph in graphs for node in graph.nodes)
    return {_site(node) for node, call in calls if call and call.op == "compact"}


def release_leftovers(module: GraphModule) -> None:
    """Trace the frame again if a selection that we captured is still in its graph."""
    translator = dynamo.current_translator()
    frame = _frames.get(id(getattr(translator, "speculation_log", None)))
    if frame and (leftovers := _selections(module) & frame.captured):
        raise _restart(translator, leftovers)


def install() -> None:
    patching.install(
        "mask capture",
        {
            "torch._dynamo.utils:run_node": _run_node,
            "torch._dynamo.symbolic_convert:InstructionTranslator.run": _trace,
        },
    )
