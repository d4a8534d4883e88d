"""How explain, dumps and the command line learn what happens in a compile."""

from collections.abc import Callable
from typing import Any, Protocol

from torch.fx import GraphModule

from fusepass.nonfinite.replay import Call, Tangents
from fusepass.options import Options
from fusepass.reporting.findings import GraphBreak, GraphRecord, Miss, Origin, Rewrite

Compiled = Callable[..., Any]
Finish = Callable[[Compiled], Compiled]


class Listener(Protocol):
    wants_code: bool

    def begin(self, module: GraphModule, record: GraphRecord) -> Finish:
        """Gets a graph as traced. What it returns is called once the record is filled in."""

    def add_rewrite(self, rewrite: Rewrite) -> None: ...
    def remove_rewrite(self, rewrite: Rewrite) -> None: ...
    def add_miss(self, miss: Miss) -> None: ...
    def add_graph_break(self, graph_break: GraphBreak) -> None: ...
    def add_origin(self, origin: Origin, call: Call | None, tangents: Tangents) -> None: ...


# For every graph, each of these gets the options and returns a listener, or None to pass.
subscriptions: list[Callable[[Options], Listener | None]] = []


def listeners_for(options: Options, own: Listener | None) -> list[Listener]:
    return list(filter(None, [own, *(ask(options) for ask in subscriptions)]))
