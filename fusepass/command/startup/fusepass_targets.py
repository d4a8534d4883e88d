"""Compiles the functions that `--compile` names, once the program itself has defined them."""

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

_MAIN = ("__main__", "__mp_main__", "<run_path>")
_RUNNERS = {"runpy", "run_path", "run_module", "runctx"}


@dataclass(frozen=True)
class Target:
    index: int
    module: str
    name: str

    def note(self, event: str) -> None:
        """Records the event at once as an empty file, in case the process is killed later."""
        with suppress(OSError):
            open(os.path.join(os.environ["FUSEPASS_JOB"], f"{self.index}.{event}"), "w").close()

    def patch(self, module: Any) -> bool:
        *parents, attribute = self.name.split(".")
        try:
            owner = functools.reduce(getattr, parents, module)
            found = getattr(owner, attribute)
        except AttributeError:
            return False
        if isinstance(found, type):
            owner, attribute = found, "forward"
        if not callable(getattr(owner, attribute, None)):
            return False
        function = inspect.getattr_static(owner, attribute, found)
        is_module = isinstance(function, getattr(sys.modules.get("torch.nn"), "Module", ()))
        if is_module:  # an instance must keep its parameters and methods
            owner, attribute, function = function, "forward", function.forward
        replacement = self._compiled(function)
        setattr(owner, attribute, replacement)
        # A package may hand out a function that its own modules have already imported.
        for name, other in list(sys.modules.items()) if not parents and not is_module else ():
            if name.partition(".")[0] == self.module.partition(".")[0] and other is not None:
                vars(other).update(
                    {k: replacement for k, v in vars(other).items() if v is function}
                )
        self.note("found")
        return True

    def _compiled(self, function: Any) -> Any:
        if isinstance(function, (staticmethod, classmethod)):
            return type(function)(self._compiled(function.__func__))
        compiled: list[Callable[..., Any]] = []

        def note_call() -> bool:
            self.note("called")
            return True

        vars(note_call)["_dynamo_marked_constant"] = True  # a compiled caller runs it as it traces

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            import torch

            if torch.compiler.is_compiling():
                return note_call() and function(*args, **kwargs)
            if not compiled:
                note_call()
                compiled.append(torch.compile(function))
            return compiled[0](*args, **kwargs)

        with suppress(TypeError, ValueError):  # getfullargspec does not look behind a wrapper
            vars(call)["__signature__"] = inspect.signature(function)
        return call

    def is_in(self, main: dict[str, Any]) -> bool:
        path, spec = os.path.abspath(main["__file__"]), main.get("__spec__")
        dotted = os.path.splitext(path)[0].replace(os.sep, ".")
        names = ("__main__", getattr(spec, "name", None))
        is_path = os.path.abspath(self.module) == path
        return self.module in names or is_path or dotted.endswith(f".{self.module}")


def arrange(after_import: Callable[[str, Callable[[ModuleType], None]], None]) -> None:
    given = json.loads(os.environ["FUSEPASS_JOB_TARGETS"])
    targets = [Target(i, *text.rsplit(":", 1)) for i, text in enumerate(given)]
    unseen = set(targets)
    for target in targets:

        def patch(module: ModuleType, target: Target = target) -> None:
            unseen.discard(target)
            target.note("imported")
            target.patch(module)

        after_import(target.module, patch)
    command = " ".join(sys.orig_argv)
    is_spawned = "--multiprocessing-fork" in sys.orig_argv or "forkserver" in command
    may_run_a_file = is_spawned or "-c" not in sys.orig_argv[1:2] or "runpy" in command
    if sys.gettrace() is None and may_run_a_file:
        sys.settrace(functools.partial(_await_main, targets, unseen))


class _Namespace:
    """A script's globals as attributes. Under a profiler they belong to no module."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def _names_in(code: CodeType) -> set[str]:
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, nested))


def _runs_another_script(code: CodeType) -> bool:
    """Whether it is a launcher, such as cProfile, `torchrun --run-path` or the user's own."""
    is_torchrun = not {"--run-path", "--run_path"}.isdisjoint(sys.argv)
    return is_torchrun or not _RUNNERS.isdisjoint(_names_in(code))


def _await_main(
    targets: list[Target], unseen: set[Target], frame: FrameType, event: str, _: Any
) -> Any:
    """The launched script is never imported. So its top-level lines are traced, until it has
    defined its targets.
    """
    main, code = frame.f_globals, frame.f_code
    if not unseen:
        sys.settrace(None)
    if code.co_name != "<module>" or main.get("__name__") not in _MAIN or "__file__" not in main:
        return None
    is_stdlib = getattr(main.get("__spec__"), "name", None) in sys.stdlib_module_names
    own = [] if is_stdlib else [target for target in targets if target.is_in(main)]
    for target in own:
        target.note("imported")
    pending = [t for t in own if t.name.partition(".")[0] in code.co_names]
    if not pending and _runs_another_script(code):
        return None

    def after_a_line(frame: FrameType, event: str, _: Any) -> Any:
        pending[:] = [target for target in pending if not target.patch(_Namespace(main))]
        if not pending:
            sys.settrace(None)
            frame.f_trace = None
        return after_a_line if pending else None

    sys.settrace(lambda *_: None)
    return after_a_line(frame, event, None)
