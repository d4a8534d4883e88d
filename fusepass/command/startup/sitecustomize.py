"""Python runs this when it starts. It installs fusepass when the program first needs it.

Importing fusepass imports Dynamo and Inductor, which read their variables once. A program may set
those after `import torch`, so until then a few of torch's functions have stand-ins.
"""

import functools
import importlib
import importlib.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_SHORTEST_ROW = 256  # as in rules/rows.py, which cannot be imported yet
_FIRST_USES = (
    ("torch", "compile"),
    ("torch.autograd", "backward"),  # its loss may not be compiled, which the report must say
    ("torch.autograd", "grad"),
    ("torch._dynamo", "lookup_backend"),
    ("torch._dynamo.eval_frame", "get_compiler_fn"),
)


class AfterImport:
    """A finder that calls back once a module has run."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}

    def add(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self.callbacks.setdefault(name, []).append(callback)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.callbacks:
            return None
        others = (
            f for f in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(f, "find_spec")
        )
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is None or spec.loader is None:
            return spec
        run = spec.loader.exec_module

        def run_and_call_back(module: ModuleType) -> None:
            run(module)
            for callback in self.callbacks.get(module.__name__, ()):
                callback(sys.modules.get(module.__name__, module))

        spec.loader.exec_module = run_and_call_back  # type: ignore[method-assign]
        return spec


class Loader:
    """Imports fusepass at the first call of any function that it stands in for."""

    def __init__(self) -> None:
        self.lock, self.is_tried = threading.RLock(), False
        self.module_class: Any = None  # nn.Module, while its calls have a stand-in
        self.originals: dict[tuple[ModuleType, str], tuple[Any, Any]] = {}  # with their stand-ins
        self.targets: dict[tuple[ModuleType, str], Any] = {}  # where each stand-in now forwards

    def stand_in_for(self, name: str, module: ModuleType) -> None:
        original = getattr(module, name, None)
        if "fusepass" in sys.modules or original is None:  # fusepass may be what imports torch
            return

        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            self.load()
            return self.targets.get((module, name), original)(*args, **kwargs)

        self.originals[module, name] = (original, stand_in)
        setattr(module, name, stand_in)

    def stand_in_for_calls(self, module: ModuleType) -> None:
        """A job defers the logits of models that are not compiled. Modules with no wide matrix,
        such as the transforms in a data loader's workers, do not make it load fusepass.
        """
        if "fusepass" in sys.modules or not os.environ.get("FUSEPASS_JOB"):
            return
        narrow: weakref.WeakSet[Any] = weakref.WeakSet()

        def is_wide(parameter: Any) -> bool:
            is_lazy = hasattr(parameter, "materialize")
            return not is_lazy and parameter.ndim == 2 and max(parameter.shape) >= _SHORTEST_ROW

        def call(instance: Any, *args: Any, **kwargs: Any) -> Any:
            if instance in narrow or not any(map(is_wide, instance.parameters())):
                narrow.add(instance)
                return instance._call_impl(*args, **kwargs)
            self._stop_standing_in_for_calls()
            self.load()
            return instance._wrapped_call_impl(*args, **kwargs)

        self.module_class = module.Module
        module.Module._compiled_call_impl = call

    def _stop_standing_in_for_calls(self) -> None:
        if self.module_class:
            self.module_class._compiled_call_impl, self.module_class = None, None

    def load(self) -> None:
        with self.lock:
            if self.is_tried or "fusepass" in sys.modules:
                return
            self.is_tried = True
            try:
                # The copy that started the job, which this Python need not have installed.
                path = f"{_PACKAGE}/__init__.py"
                spec: Any = importlib.util.spec_from_file_location("fusepass", path)
                module = sys.modules["fusepass"] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
                self.install(module)
            except Exception as error:
                sys.modules.pop("fusepass", None)
                warning = f"fusepass: warning: {sys.executable} runs without it: {error!r}"
                print(warning, file=sys.stderr)

    def install(self, fusepass: ModuleType) -> None:
        """Removes the stand-ins, except any that other code has wrapped, and installs fusepass."""
        self._stop_standing_in_for_calls()
        restored = []
        for (module, name), (original, stand_in) in self.originals.items():
            if getattr(module, name) is stand_in:
                setattr(module, name, original)
                restored.append((module, name))
        fusepass.install()
        self.targets |= {place: getattr(*place) for place in restored}


def _start() -> None:
    finder, loader = AfterImport(), Loader()
    for module, name in _FIRST_USES:
        finder.add(module, functools.partial(loader.stand_in_for, name))
    finder.add("torch.nn.modules.module", loader.stand_in_for_calls)
    finder.add("fusepass", loader.install)
    if os.environ.get("FUSEPASS_JOB_WATCH"):  # The watch must see the first step from its start.
        finder.add("torch", lambda _: loader.load())
    sys.meta_path.insert(0, finder)
    if os.environ.get("FUSEPASS_JOB_TARGETS"):
        importlib.import_module("fusepass_targets").arrange(finder.add)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()
