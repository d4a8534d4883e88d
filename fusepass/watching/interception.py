"""Puts the watch between the user's code and torch, for one thread."""

import inspect
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.optim import optimizer as optimizer_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from fusepass._torch import autograd, dynamo, fakes, modules, storages
from fusepass._torch.patching import Original, Patch
from fusepass.engine.mask_capture import our_backend
from fusepass.engine.settings import split_options
from fusepass.watching import graphs, suspects
from fusepass.watching.functions import OPAQUE, Facts, Role, facts_about, found_in
from fusepass.watching.recording import NEVER_FATAL, Recorder
from fusepass.watching.watcher import Watcher

# These leave their fast path, and so round differently, when they see a torch function mode.
_HAVE_A_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
# Their backward talks to the wrapper of the real model.
_PASSED_BY = ("_DDPSink", "RegisterPostBackwardFunction", "BackwardHookFunction")
_sessions: dict[int, "Session"] = {}  # by thread


class Session(TorchFunctionMode):
    def __init__(self, mode: str) -> None:
        super().__init__()
        self.recorder = Recorder()
        self.watcher = Watcher(mode, self.recorder.history)
        self.is_paused = False
        self._depth = 0  # of module calls
        self._stepping: torch.optim.Optimizer | None = None
        self._stepping_frame: FrameType | None = None

    @staticmethod
    def current() -> "Session | None":
        return _sessions.get(threading.get_ident())

    @contextmanager
    def running(self) -> Iterator[None]:
        HOOKS.install()
        with ExitStack() as undo:
            _sessions[threading.get_ident()] = self
            undo.callback(self.recorder.history.clear)
            undo.callback(_sessions.pop, threading.get_ident())
            undo.enter_context(modules.beneath_other_modes(self))
            undo.enter_context(modules.calls_intercepted(_module_call))
            undo.enter_context(modules.functions_intercepted(_function_call))
            undo.enter_context(optimizer_hooks.register_optimizer_step_pre_hook(_before_step))
            undo.enter_context(optimizer_hooks.register_optimizer_step_post_hook(_after_step))
            yield

    def _paused(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_paused, self.is_paused = self.is_paused, True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_paused = was_paused

    def unseen(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with modules.mode_set_aside(self):
            return self._paused(function, *args, **kwargs)

    def look(self, method: Callable[..., None], *args: Any) -> None:
        """Calls one of the watcher's methods."""
        if autograd.runs_for_real():
            with storages.without_functions(), NEVER_FATAL:
                self._paused(method, *args)

    @dynamo.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or self.is_paused:
            return func(*args, **kwargs or {})
        if dynamo.frame_callback():
            return _untraced(self._call, func, args, kwargs or {})
        return self._call(func, args, kwargs or {})

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        facts, watcher = facts_about(function), self.watcher
        if facts.name == "_set_grad_enabled":
            self.recorder.note_grad_mode()
        elif facts.name == "_amp_update_scale_":
            watcher.scaler_steps += 1
        if facts.role is Role.IGNORED:
            return function(*args, **kwargs)
        if watcher.backward or watcher.outputs.suspect:
            self.look(watcher.before_call, facts, args, kwargs)
        if facts.role is Role.COMPUTES:
            result = self.recorder.call(function, facts, args, kwargs)
            if watcher.outputs.suspect:
                self.look(watcher.outputs.after_call, args, result)
            return result
        if facts.role is Role.DIFFERENTIATES:
            return self._differentiate(function, facts, args, kwargs)
        if facts.role is Role.RELEASES:
            self.look(self.recorder.release, facts, args, kwargs)
        else:
            self.recorder.breaks += 1
        return function(*args, **kwargs)

    def _differentiate(self, function: Any, facts: Facts, args: Any, kwargs: Any) -> Any:
        """Torch passes all but the roots and the inputs by keyword."""
        roots, watcher = found_in(args[0]), self.watcher
        if facts.name == "grad":
            result = self._paused(self.recorder.call, function, facts, args, kwargs)
            leaves = found_in(args[1])
            is_plain = not (kwargs.get("create_graph") or kwargs.get("is_grads_batched"))
            if is_plain and len(leaves) == len(result) == len(args[1]):
                self.look(watcher.after_backward, roots, kwargs.get("grad_outputs"), leaves, result)
            return result
        leaves = []
        with storages.without_functions(), NEVER_FATAL:
            given = found_in(kwargs.get("inputs")) or suspects.leaves_behind(roots, watcher.history)
            leaves = suspects.as_trained([x for x in given if x.is_leaf])
        self._paused(function, *args, **kwargs)
        tangents = kwargs.get("gradient", kwargs.get("grad_tensors"))
        self.look(watcher.after_backward, roots, tangents, leaves)
        return None

    def opaque(
        self, replayed: Any, run: Any, args: Any, kwargs: Any, overwrites: Any = None
    ) -> Any:
        """Records one entry for code whose own calls cannot be replayed."""
        if self.watcher.outputs.suspect:
            self.look(self.watcher.before_call, OPAQUE, args, kwargs)
        unseen = partial(self.unseen, run)
        return self.recorder.call(replayed, OPAQUE, args, kwargs, unseen, overwrites)

    def module_call(self, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        is_outermost, history = self._depth == 0, self.recorder.history
        if is_outermost:
            self.look(self.watcher.before_model)
            given: Any = (*enumerate(args), *kwargs.items())
            history.arguments = {id(x): (type(module), k) for k, v in given for x in found_in(v)}
        self._depth += 1
        try:
            if isinstance(module, _HAVE_A_FAST_PATH) and _may_take_its_fast_path(module):
                result = self.opaque(module.forward, call, args, kwargs)
            else:
                result = call(*args, **kwargs)
        finally:
            self._depth -= 1
            history.arguments = {} if is_outermost else history.arguments
        if is_outermost:
            self.look(self.watcher.after_model, module, result)
        return result

    def function_call(self, function: Any, apply: Any, args: Any, kwargs: Any) -> Any:
        if function is CheckpointFunction:
            recorder, outer = self.recorder, self.recorder.grad_blocks
            recorder.grad_blocks = 0 if recorder.is_grad_enabled else None
            try:
                return apply(*args, **kwargs)
            finally:
                recorder.grad_blocks = outer
        if function.__module__.startswith("fusepass."):
            return self.unseen(apply, *args, **kwargs)
        if function.__name__ in _PASSED_BY:
            unseen = partial(self.unseen, apply)
            return self.recorder.call(_views_of, Facts(""), args, kwargs, unseen)
        if function.__module__.startswith("torch.distributed.tensor"):  # as `to_local` is
            if self.watcher.outputs.suspect:
                self.look(self.watcher.before_call, OPAQUE, args, kwargs)
            return self.recorder.call(apply, Facts(""), args, kwargs, partial(self.unseen, apply))
        return self.opaque(apply, apply, args, kwargs)

    def graph_call(self, graph: graphs.Compiled, run: Any, is_last: bool, *inputs: Any) -> Any:
        # After a graph break, later code may mask the results.
        is_a_model = is_last and not self._depth and any(type(x) is nn.Parameter for x in inputs)
        if is_a_model:
            self.look(self.watcher.before_model)
        overwrites = [inputs[i] for i in graph.program.to_copy(inputs)]
        if self.watcher.backward:
            self.look(self.watcher.before_overwriting, overwrites + graph.written_attributes)
        result = self.opaque(graph, run, inputs, {}, overwrites)
        if is_a_model:
            self.look(self.watcher.outputs.check, graph, result, inputs)
        return result

    def before_step(
        self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any, step: FrameType
    ) -> Any:
        """The gradients of a step with a closure exist only once that has run."""
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)

        calls = itertools.count()

        def watched_closure(*args: Any, **kwargs: Any) -> Any:
            self.is_paused, self._stepping = False, None
            loss = closure(*args, **kwargs)
            self.look(self.watcher.before_step, optimizer, next(calls) > 0)
            self.is_paused, self._stepping = True, optimizer
            return loss

        if not callable(closure):
            self.look(self.watcher.before_step, optimizer)
        elif "closure" in kwargs:
            kwargs = kwargs | {"closure": watched_closure}
        else:
            args = (args[0], watched_closure, *args[2:])
        self.is_paused, self._stepping, self._stepping_frame = True, optimizer, step
        return args, kwargs

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is self._stepping:
            self.is_paused, self._stepping, self._stepping_frame = False, None, None
            self.look(self.watcher.after_step, optimizer)

    def recover(self) -> None:
        """An optimizer's step that raised has never ended."""
        if self._stepping is not None and autograd.running_node() is None:
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            if not any(frame is self._stepping_frame for frame in frames):
                self.is_paused, self._stepping = False, None


def _active() -> Session | None:
    session = Session.current()
    return None if session is None or session.is_paused or fakes.is_tracing() else session


def _recovered() -> Session | None:
    if session := Session.current():
        session.recover()
    return _active()


@dynamo.untraced
def _untraced(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _views_of(*args: Any) -> tuple[Tensor, ...]:
    return tuple(x.view_as(x) for x in found_in(args))


def _may_take_its_fast_path(module: nn.Module) -> bool:
    is_trained = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
    return not (module.training or is_trained)


def _module_call(call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    session = _recovered()
    return session.module_call(module, call, args, kwargs) if session else call(*args, **kwargs)


@dynamo.untraced
def _function_call(apply: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    session = _active()
    return (
        session.function_call(function, apply, args, kwargs) if session else apply(*args, **kwargs)
    )


@dynamo.never_compiled
def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or dynamo.frame_callback():
        return None
    session = _recovered()
    return session.before_step(optimizer, args, kwargs, sys._getframe(1)) if session else None


@dynamo.never_compiled
def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not (torch.compiler.is_compiling() or dynamo.frame_callback()):
        if session := Session.current():
            session.after_step(optimizer)


def _loading(original: Original, self: Any) -> Any:
    """A batch is data, however it was made. Workers are forked in here, and stay unwatched."""
    session = None if torch.compiler.is_compiling() else _active()
    return session.unseen(original, self) if session else original(self)


def _swap_tensors(original: Original, t1: Tensor, t2: Tensor) -> None:
    """Torch refuses to swap a tensor that has a weak reference."""
    if session := Session.current():
        session.recorder.history.clear()
    original(t1, t2)


def _call_user_compiler(
    original: Original, self: Any, gm: GraphModule, example_inputs: Sequence[Any]
) -> Any:
    """Dynamo guards on the modes that are active, so whatever runs watched is compiled watched."""
    session, graph = Session.current(), None
    if session is None:
        return original(self, gm, example_inputs)
    backend, given = our_backend(self)
    with suppress(Exception):  # The backend says what is wrong with its options.
        graph = graphs.Compiled(gm, split_options(given)[0] if backend else None)
    is_last = dynamo.graph_break(gm) is None
    run = session.unseen(original, self, gm, example_inputs)
    if graph is None:
        return run

    def watched(*inputs: Any) -> Any:
        session = _active()
        return session.graph_call(graph, run, is_last, *inputs) if session else run(*inputs)

    return watched


HOOKS = Patch(
    "the watch",
    {
        "torch._dynamo.output_graph:OutputGraph._call_user_compiler": _call_user_compiler,
        "torch.utils:swap_tensors": _swap_tensors,
        "torch.utils.data.dataloader:DataLoader.__iter__": _loading,
        "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__": _loading,
    },
)
