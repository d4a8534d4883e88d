"""What diagnostics need from Dynamo: facts about a frame, and a compile that leaves no trace."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import CodeType
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import exc, pgo, utils
from torch._dynamo.backends import registry
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalStateSource, TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import ExactWeakKeyDictionary
from torch._guards import Guard, TracingContext

from fusepass._torch import dtensors, fakes
from fusepass._torch.patching import Patch

Function = TypeVar("Function", bound=Callable[..., Any])
# For each side compile under way, how many cache entries each frame had before it.
_entries_before: list[dict[int, tuple[CodeType, int]]] = []
# Entries that side compiles left beside the user's own. Dynamo cannot remove single entries.
_leftovers = ExactWeakKeyDictionary()
_STAND_IN = "fusepass.stand_in"  # a key of node.meta


def current_translator() -> Any:
    """None when the backend is called by something other than Dynamo."""
    try:
        return InstructionTranslator.current_tx()
    except AttributeError:
        return None


def frame_name() -> str:
    translator = current_translator()
    return str(translator.f_code.co_name) if translator else "graph"


def frame_identity() -> tuple[str, int, str] | None:
    """Identifies a frame, and stays the same when it is compiled again."""
    code = getattr(current_translator(), "f_code", None)
    return (code.co_filename, code.co_firstlineno, code.co_name) if code else None


def graph_break(holder: Any) -> tuple[str, int, str] | None:
    """The file, line and reason of the break that ended a graph, if one did."""
    reason = getattr(holder, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    return _located(reason.user_stack, reason.reason)


def skipped_frame(error: Exception) -> tuple[str, int, str] | None:
    """As `graph_break`, for a break that makes Dynamo skip the frame, as one in a loop does."""
    return _located(getattr(error, "real_stack", None), str(error))


def _located(stack: Any, reason: str) -> tuple[str, int, str] | None:
    if not stack:
        return None
    return stack[-1].filename, stack[-1].lineno or 0, reason.strip().partition("\n")[0]


def may_break_graph(translator: Any) -> bool:
    """Not under fullgraph=True, nor in the body of a higher-order operator that must be whole."""
    is_an_error = translator.one_graph or utils._get_error_on_graph_break()
    return not is_an_error and translator.output.is_root_tracer()


def traces_autograd() -> bool:
    return bool(torch._dynamo.config.trace_autograd_ops)


def break_graph(reason: str) -> None:
    exc.unimplemented(gb_type=f"fusepass: {reason}", context="", explanation=reason, hints=[])


def checkpoint_context(body: Any) -> Any:
    """The `context_fn` that the user gave to the checkpoint with this body, if any."""
    return body.meta.get("_checkpoint_context_fn")


def register_as(name: str, backend: Any) -> None:
    """For callers that look a backend up by name, without torch.compile."""
    registry.lookup_backend(name)
    registry._COMPILER_FNS[name] = backend


def uncompiled(fn: Any) -> Any:
    return fn._orig_mod if isinstance(fn, torch._dynamo.OptimizedModule) else fn


def is_compiled_module(module: torch.nn.Module) -> bool:
    is_wrapper = isinstance(module, torch._dynamo.OptimizedModule)
    return is_wrapper or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


def is_a_piece_for_ddp(module: Any) -> bool:
    """A backend that wraps ours is given DDP's pieces, whose tensors pass without Dynamo."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return reason is not None and reason.reason.startswith("DDPOptimizer")


def forget_pieces() -> None:
    """DDP keeps notes on each piece that it has compiled, for their backward."""
    if context := TracingContext.try_get():
        context.ddp_optimizer_ctx = None


def is_in_forward_mode(graph: torch.fx.Graph) -> bool:
    """Whether a tensor in it may carry a tangent."""
    names = (getattr(node.target, "__name__", None) for node in graph.nodes)
    return torch.autograd.forward_ad._current_level >= 0 or "_enter_dual_level" in names


def guard_whole_sizes_of_dtensors() -> None:
    """Dynamo guards a constant size only on this rank's part, which other whole sizes share. Call
    this last, since compiling may turn a dynamic size into a constant.
    """
    translator = current_translator()
    for argument in translator.output.graphargs if translator else ():
        example = argument.fake_tensor
        if argument.source is None or not dtensors.is_dtensor(example):
            continue
        for dim in {p.dim % example.ndim for p in example.placements if hasattr(p, "dim")}:
            if fakes.static(example.size(dim)) is not None:
                size = TensorPropertySource(argument.source, TensorProperty.SIZE, dim)
                install_guard(size.make_guard(GuardBuilder.EQUALS_MATCH))


def compile_again_for_forward_mode() -> None:
    """Dynamo would otherwise hand a dual tensor to a graph that it traced with a plain one."""
    if current_translator():
        install_guard(Guard(GlobalStateSource(), GuardBuilder.DUAL_LEVEL))  # type: ignore[arg-type]


def never_compiled(function: Function) -> Function:
    """Dynamo may trace into it, but never starts a graph at it."""
    skip_code(function.__code__)
    return function


untraced = torch._dynamo.disable
frame_callback = eval_frame.get_eval_frame_callback  # True-ish while Dynamo looks for frames


def variable_through(builder: Any, value: torch.Tensor, attribute: str) -> Any:
    """Has Dynamo trace and guard a plain tensor, an attribute of the value, in the value's place.
    The graph is still called with the value itself.
    """
    source, stand_in = builder.source, getattr(value, attribute)
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    variable = type(builder)(builder.tx, AttrSource(source, attribute)).wrap_tensor(stand_in)
    meta = variable.as_proxy().node.meta
    meta["grapharg"] = dataclasses.replace(meta["grapharg"], source=source, _example=value)
    meta[_STAND_IN], variable.source = stand_in, source
    return variable


def traced_inputs(module: Any, inputs: Sequence[Any]) -> list[Any]:
    """With each stand-in of `variable_through` in the place of its value."""
    pairs = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    return [node.meta.pop(_STAND_IN, x) for node, x in pairs]


def version_preserved(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Keeps a backward that the user has yet to run from seeing a write that is undone."""
    if tensor.is_inference():
        return nullcontext()
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def is_side_compile() -> bool:
    return bool(_entries_before)


def _entry_count(code: CodeType) -> int:
    return len(eval_frame._debug_get_cache_entry_list(code))


def _cache_size(original: Callable[..., Any], frame: Any, *args: Any, **kwargs: Any) -> Any:
    """Leftovers do not count towards the user's recompile limit."""
    size, code = original(frame, *args, **kwargs), frame.f_code
    if _entries_before:
        _entries_before[-1].setdefault(id(code), (code, _entry_count(code)))
    if code not in _leftovers:
        return size
    if _entry_count(code) <= _leftovers[code]:  # the cache has been reset since they were left
        _leftovers[code] = 0
    ours = _leftovers[code]
    return type(size)(*(max(0, count - ours) for count in dataclasses.astuple(size)))


SIDE_COMPILES = Patch(
    "isolated diagnostics", {"torch._dynamo.convert_frame:compute_cache_size": _cache_size}
)


@contextmanager
def side_compile() -> Iterator[None]:
    """Frames compiled inside use up no recompile budget and teach Dynamo no dynamic shapes."""
    SIDE_COMPILES.install()
    unlimited = dict.fromkeys(["recompile_limit", "accumulated_recompile_limit"], 1 << 20)
    with ExitStack() as stack:
        stack.enter_context(torch._dynamo.config.patch(unlimited))
        if hasattr(pgo, "_CODE_STATE"):
            stack.callback(setattr, pgo, "_CODE_STATE", pgo._CODE_STATE)
            pgo._CODE_STATE = defaultdict(pgo.CodeState)
        _entries_before.append({})
        stack.callback(_forget_entries)
        yield


def _forget_entries() -> None:
    for code, before in _entries_before.pop().values():
        if before:
            _leftovers[code] = _leftovers.get(code, 0) + _entry_count(code) - before
        else:
            eval_frame.reset_code(code)
