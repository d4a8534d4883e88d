"""Runs an unedited program as `python` would, with some of its functions compiled."""

import ast
import importlib
import importlib.util
import inspect
import os
import runpy
import sys
import traceback
import types
from pathlib import Path
from typing import Any

import torch

from fusepass._torch.patching import Original, Patch
from fusepass.compiler import backend


class UsageError(Exception):
    """Shown as one line."""


def compiled(function: Any) -> Any:
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(compiled(function.__func__))
    if isinstance(function, type) and issubclass(function, torch.nn.Module):
        function.forward = compiled(function.forward)
        return function
    return torch.compile(function, backend=backend)


def _redirected(original: Original, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("backend") in (None, "inductor"):
        kwargs["backend"] = backend
    return original(*args, **kwargs)


# Module.compile and torch.compiler.compile both look torch.compile up when called.
REDIRECT = Patch("redirected torch.compile", {"torch:compile": _redirected})


class Program:
    def __init__(self, name: str, is_module: bool) -> None:
        self._name, self._spec = name, _find_main(name) if is_module else None
        self._path = str(self._spec.origin) if self._spec else name
        self._tree: ast.Module | None = None

    def compile(self, target: str) -> None:
        module, _, name = target.partition(":")
        if not module or not name:
            raise UsageError(f"--compile takes MODULE:FUNCTION, got {target!r}")
        own_name = self._spec.name if self._spec else Path(self._name).stem
        if module in ("__main__", own_name, self._name):
            self._decorate(name, target)
            return
        *parents, attribute = name.split(".")
        try:
            owner: Any = importlib.import_module(module)
            for parent in parents:
                owner = getattr(owner, parent)
            function = inspect.getattr_static(owner, attribute)
            if not callable(getattr(owner, attribute)):
                raise UsageError(f"--compile {target}: it is not a function")
        except (ImportError, AttributeError) as error:
            raise UsageError(f"--compile {target}: not found: {error}") from error
        replacement = compiled(function)
        setattr(owner, attribute, replacement)
        # Importing it may have run `from module import function` in its own package.
        for name, other in list(sys.modules.items()):
            if name.partition(".")[0] == module.partition(".")[0]:
                vars(other).update(
                    {k: replacement for k, v in vars(other).items() if v is function}
                )

    def _decorate(self, name: str, target: str) -> None:
        """A function of the program itself does not exist until the program runs."""
        try:
            self._tree = self._tree or ast.parse(Path(self._path).read_bytes(), self._path)
        except (OSError, SyntaxError) as error:
            raise UsageError(f"--compile {target}: cannot read the program: {error}") from error
        found: list[Any] = [self._tree]
        for part in name.split("."):
            definitions = (node for scope in found for node in _definitions(scope))
            found = [node for node in definitions if node.name == part]
        if not found:
            raise UsageError(f"--compile {target}: {self._path} defines no {name}")
        for definition in found:
            decorator = ast.copy_location(ast.Name("__fusepass_compiled__", ast.Load()), definition)
            definition.decorator_list.insert(0, decorator)

    def run(self) -> int:
        """The exit code. SystemExit passes through."""
        try:
            if self._tree is not None:
                self._run_tree(self._tree)
            elif self._spec:
                runpy.run_module(self._name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(self._name, run_name="__main__")
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames)
            return 1
        return 0

    def _run_tree(self, tree: ast.Module) -> None:
        main = types.ModuleType("__main__")
        vars(main).update(
            __file__=os.path.abspath(self._path),
            __spec__=self._spec,
            __package__=self._spec and self._spec.parent,
            __fusepass_compiled__=compiled,
        )
        sys.modules["__main__"], sys.argv[0] = main, self._path
        exec(compile(tree, main.__file__ or self._path, "exec"), vars(main))


def _definitions(scope: ast.AST) -> list[ast.FunctionDef | ast.ClassDef]:
    """Those made directly in the scope, also under `if` or `with`."""
    found = []
    for child in ast.iter_child_nodes(scope):
        found += (
            [child] if isinstance(child, (ast.FunctionDef, ast.ClassDef)) else _definitions(child)
        )
    return found


def _find_main(name: str) -> Any:
    try:
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        raise UsageError(f"no such module: {name}")
    return spec
