"""The line of the user's source that a node came from."""

import contextlib
import inspect
import os
import re
import traceback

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
        if node.op != "output" and not node.meta.get("stack_trace"):
            node.meta["stack_trace"] = f'  File "{file}", line {line}, in {frame[2]}\n'
