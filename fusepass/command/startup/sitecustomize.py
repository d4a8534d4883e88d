"""Python runs this when it starts. It waits for torch, and then installs fusepass."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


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


def _import_fusepass(_: ModuleType) -> None:
    if "fusepass" in sys.modules:  # it is what imports torch
        return
    try:
        # The copy that started the job, which this Python need not have installed.
        spec: Any = importlib.util.spec_from_file_location("fusepass", f"{_PACKAGE}/__init__.py")
        module = sys.modules["fusepass"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.install()
    except Exception as error:
        sys.modules.pop("fusepass", None)
        print(f"fusepass: warning: {sys.executable} runs without it: {error!r}", file=sys.stderr)


def _start() -> None:
    finder = AfterImport()
    finder.add("torch", _import_fusepass)
    finder.add("fusepass", lambda module: module.install())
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
