"""The user's line that is running, for the report."""

import inspect
import sys
import traceback
from contextvars import ContextVar
from typing import Any

from torch.fx import Interpreter, Node

from fusepass.graph import source
from fusepass.graph.source import Place

_of_running_node: ContextVar[Place | None] = ContextVar("place", default=None)
_MACHINERY = {"torch", "fusepass", *sys.stdlib_module_names}


def users_line() -> Place:
    if place := _of_running_node.get():
        return place
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _MACHINERY and not source.is_machinery(frame.f_code.co_filename):
            return frame.f_code.co_filename, line
    return "<unknown>", 0


class AtTheirLines(Interpreter):
    """Runs a graph so that each node counts as the line that it was traced from."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.extra_traceback = False  # Errors keep eager's own message.

    def run_node(self, n: Node) -> Any:
        token = _of_running_node.set(source.location(n))
        try:
            return super().run_node(n)
        finally:
            _of_running_node.reset(token)
