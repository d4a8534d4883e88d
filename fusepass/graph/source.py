"""The line of the user's source that a node came from."""

import ast
import contextlib
import inspect
import linecache
import os
import re
import sys
import traceback
from typing import Any

import torch
from torch.fx import Graph, Node

_FRAME = re.compile(r'File "([^\n]*)", line (\d+)')
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)

Place = tuple[str, int]


def places_in(stack_trace: str) -> list[Place]:
    return [(file, int(line)) for file, line in _FRAME.findall(stack_trace)]


def is_machinery(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def innermost(places: list[Place]) -> Place:
    """The innermost frame outside torch and fusepass: the user's own line."""
    return ([p for p in places if not is_machinery(p[0])] or places or [("<unknown>", 0)])[-1]


def location(node: Node) -> Place:
    return innermost(places_in(node.meta.get("stack_trace") or ""))


def attribute_to_caller(graph: Graph, frame: tuple[str, int, str] | None) -> None:
    """Dynamo records no frames inside torch.nn. If the compiled function is itself one of torch's
    modules, its work belongs to the line that is calling it.
    """
    if frame is None or not frame[0].startswith(_LIBRARIES):
        return
    skipped = (*_LIBRARIES, contextlib.__file__)
    callers = (f for f, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next((f for f in callers if not f.f_code.co_filename.startswith(skipped)), None)
    file, line = (caller.f_code.co_filename, caller.f_lineno) if caller else frame[:2]
    for node in graph.nodes:
        files = (file for file, _ in places_in(node.meta.get("stack_trace") or ""))
        if node.op != "output" and all(map(is_machinery, files)):
            node.meta["stack_trace"] = f'  File "{file}", line {line}, in {frame[2]}\n'


def function_at(place: Place) -> str | None:
    """Its name as --compile takes it. A nested function counts as the one around it."""
    file, line = place
    modules = (vars(m) for m in list(sys.modules.values()) if isinstance(m, type(sys)))
    module = next((m for m in modules if m.get("__file__") == file), None)
    if module is None or is_machinery(file):
        return None
    name = getattr(module.get("__spec__"), "name", os.path.splitext(os.path.basename(file))[0])
    scope: Any = ast.parse("".join(linecache.getlines(file)))
    path: list[str] = []
    while not isinstance(scope, ast.FunctionDef):
        inside = (n for n in ast.iter_child_nodes(scope) if _first_line(n, line + 1) <= line)
        scope = next((n for n in inside if line <= getattr(n, "end_lineno", 0)), None)
        if scope is None:
            return None
        if any("property" in ast.unparse(each) for each in getattr(scope, "decorator_list", ())):
            return None
        path += [scope.name] if isinstance(scope, (ast.ClassDef, ast.FunctionDef)) else []
    return f"{name}:{'.'.join(path)}"


def _first_line(node: ast.AST, otherwise: int) -> int:
    first = next(iter(getattr(node, "decorator_list", ())), node)
    return int(getattr(first, "lineno", otherwise))
