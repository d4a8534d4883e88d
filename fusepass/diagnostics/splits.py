"""Finds idioms that a graph break cuts in two, by following tensors from one graph to the next."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from fusepass.diagnostics.report import GraphBreak
from fusepass.findings import Miss
from fusepass.graph import kinds, source
from fusepass.graph.calls import parse
from fusepass.graph.names import name_of

# The rule that a result of the first operation would match if the second consumed it.
_HALVES = {
    **{(op, "where"): "where.branch" for op in kinds.SINGULAR},
    **{(op, "mul"): "xlogy.bare" for op in (*kinds.LOGS, "log1p")},
    **{("exp", op): "softmax.unshifted" for op in ("sum", "div")},
    **{("softmax", op): "softmax.log_of_softmax" for op in kinds.LOGS},
    **{("sigmoid", op): "logexp.log_sigmoid" for op in kinds.LOGS},
    ("log_softmax", "mul"): "xlogy.log_space",
}


@dataclass(frozen=True)
class Ends:
    """The operation behind each output of a graph, and the consumers of each input."""

    producers: list[str | None]
    consumers: list[list[tuple[str, str, int]]]
    graph_break: GraphBreak | None

    @classmethod
    def of(cls, module: GraphModule, graph_break: GraphBreak | None) -> "Ends":
        nodes = list(module.graph.nodes)
        outputs = nodes[-1].args[0]
        return cls(
            [_producer(node) for node in outputs] if isinstance(outputs, (list, tuple)) else [],
            [
                [(_operation(user), *source.location(user)) for user in node.users]
                for node in nodes
                if node.op == "placeholder"
            ],
            graph_break,
        )


def _operation(node: Node) -> str:
    call = parse(node)
    return (
        call.op
        if call
        else {"setitem": "where", "masked_fill_": "where"}.get(name_of(node) or "", "")
    )


def _producer(node: Any) -> str | None:
    if not isinstance(node, Node):
        return None
    is_product = _operation(node) == "mul"
    has_log = is_product and any(_operation(n) in kinds.LOGS for n in node.all_input_nodes)
    return "xlogy" if has_log else _operation(node)


class SplitFinder:
    def __init__(self, report: Callable[[Miss], None]) -> None:
        self._report = report
        self._origins = WeakIdKeyDictionary()

    def watch(self, ends: Ends, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a compiled graph so that its first call is observed."""
        pending = [ends]

        def run(*args: Any) -> Any:
            outputs = compiled(*args)
            if pending:
                self._observe(pending.pop(), args, outputs)
            return outputs

        return run

    def _observe(self, ends: Ends, inputs: Any, outputs: Any) -> None:
        for tensor, consumers in zip(inputs, ends.consumers, strict=False):
            if isinstance(tensor, torch.Tensor) and tensor in self._origins:
                producer, cut = self._origins[tensor]
                for consumer, file, line in consumers:
                    if rule := _HALVES.get((producer, consumer)):
                        self._report(_miss(rule, file, line, producer, cut))
        for tensor, producer in zip(outputs, ends.producers, strict=False):
            if isinstance(tensor, torch.Tensor) and ends.graph_break:
                self._origins[tensor] = (producer, ends.graph_break)


def _miss(rule: str, file: str, line: int, producer: str, cut: GraphBreak) -> Miss:
    reason = f"the graph break at line {cut.line} ({cut.reason}) separates this from its {producer}"
    hint = "move what breaks the graph before or after the whole expression"
    return Miss(rule, rule.partition(".")[0], file, line, reason, hint)
