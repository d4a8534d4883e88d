"""Finds idioms that a graph break cuts in two, by following tensors from one graph to the next."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from fusepass.graph import source, table
from fusepass.graph.calls import parse
from fusepass.graph.names import name_of
from fusepass.graph.table import Op
from fusepass.reporting.findings import GraphBreak, Miss

# The rule that a result of the first operation would match if the second consumed it.
_RULE_FOR_PAIR = {
    **{(op, Op.WHERE): "where.branch" for op in table.SINGULAR},
    **{(op, Op.MUL): "xlogy.bare" for op in (*table.LOGS, Op.LOG1P)},
    **{(Op.EXP, op): "softmax.unshifted" for op in (Op.SUM, Op.DIV)},
    **{(Op.SOFTMAX, op): "softmax.log_of_softmax" for op in table.LOGS},
    **{(Op.SIGMOID, op): "logexp.log_sigmoid" for op in table.LOGS},
    (Op.LOG_SOFTMAX, Op.MUL): "xlogy.log_space",
}


@dataclass(frozen=True)
class Boundary:
    """The operation behind each output of a graph, and the consumers of each input."""

    producers: list[Op]
    consumers: list[list[tuple[Op, str, int]]]
    graph_break: GraphBreak | None

    @classmethod
    def of(cls, module: GraphModule, graph_break: GraphBreak | None) -> "Boundary":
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


def _operation(node: Node) -> Op:
    is_masked_write = name_of(node) in ("setitem", "masked_fill_")
    return Op.WHERE if is_masked_write else call.op if (call := parse(node)) else Op.OPAQUE


def _producer(node: object) -> Op:
    if not isinstance(node, Node):
        return Op.OPAQUE
    has_log = any(_operation(n) in table.LOGS for n in node.all_input_nodes)
    return Op.XLOGY if has_log and _operation(node) is Op.MUL else _operation(node)


class SplitFinder:
    def __init__(self, report: Callable[[Miss], None]) -> None:
        self._report = report
        self._origins = WeakIdKeyDictionary()

    def watch(self, boundary: Boundary, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a compiled graph so that its first call is observed."""
        pending = [boundary]

        def run(*args: Any) -> Any:
            outputs = compiled(*args)
            if pending:
                self._observe(pending.pop(), args, outputs)
            return outputs

        return run

    def _observe(self, boundary: Boundary, inputs: Any, outputs: Any) -> None:
        for tensor, consumers in zip(inputs, boundary.consumers, strict=False):
            if isinstance(tensor, torch.Tensor) and tensor in self._origins:
                producer, cut = self._origins[tensor]
                for consumer, file, line in consumers:
                    if rule := _RULE_FOR_PAIR.get((producer, consumer)):
                        self._report(_miss(rule, file, line, producer, cut))
        for tensor, producer in zip(outputs, boundary.producers, strict=False):
            if isinstance(tensor, torch.Tensor) and boundary.graph_break:
                self._origins[tensor] = (producer, boundary.graph_break)


def _miss(rule: str, file: str, line: int, producer: Op, cut: GraphBreak) -> Miss:
    reason = f"the graph break at line {cut.line} ({cut.reason}) separates this from its {producer}"
    hint = "move what breaks the graph before or after the whole expression"
    return Miss(rule, rule.partition(".")[0], file, line, reason, hint)
