"""Looks at a few of a graph's calls, so that a report can tell a repair from a mere guard."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from fusepass._torch import fakes, schemas, storages
from fusepass._torch.modules import copy_graphs
from fusepass.engine.rewriting import rewrite_module
from fusepass.graph import source
from fusepass.graph.effects import Effects
from fusepass.graph.names import tensor_of
from fusepass.listeners import Compiled
from fusepass.nonfinite.replay import Call, Program
from fusepass.nonfinite.tape import Tape, has_nan_or_inf, is_bad_result
from fusepass.reporting.findings import GraphRecord
from fusepass.rules.context import Surroundings

MOST_BYTES = 64 << 20  # of all a graph's results, if it is to run uncompiled beside a real job


def is_sampled(number: int) -> bool:
    """Calls 1, 2, 4 and so on, whose cost vanishes in a long run."""
    return number.bit_count() == 1


class Evidence:
    """Runs a graph uncompiled, as written and as repaired. Create it before it is rewritten."""

    def __init__(self, traced: GraphModule, record: GraphRecord, most_bytes: float) -> None:
        self.record, self.calls = record, 0
        self.traced = copy_graphs(traced) if _bytes_of(traced) <= most_bytes else None

    def around(self, compiled: Compiled, on_news: Callable[[], None]) -> Compiled:
        guards = [each for each in self.record.findings.rewrites if each.effect != "exact"]
        if not guards or self.traced is None or _has_side_effects(self.traced):
            return compiled
        program = Program(self.traced)
        lines = {(each.file, each.line) for each in guards}

        def run(*inputs: Any) -> Any:
            self.calls += 1
            if is_sampled(self.calls) and lines - self.record.repaired and not fakes.is_tracing():
                with suppress(Exception):  # Without evidence, the report only claims less.
                    if seen := self._lines_repaired(Call(program, inputs)):
                        self.record.repaired |= seen & lines
                        on_news()
            return compiled(*inputs)

        return run

    def _lines_repaired(self, call: Call) -> set[Any]:
        if (
            not storages.is_plain_eager()
            or (tape := _tape_if_bad(call, call.program.module)) is None
        ):
            return set()
        repaired = copy_graphs(call.program.module)
        rewrite_module(repaired, self.record.options, Surroundings(call.program.grad_enabled))
        if _tape_if_bad(call, repaired):
            return set()
        born = (r for r in tape.records if not any(x.elements.isnan().any() for x in r.operands))
        return {source.innermost(record.site.stack) for record in born}


def _tape_if_bad(call: Call, module: GraphModule) -> Tape | None:
    """Of a run that gives a NaN, an infinite loss, or a gradient that is not finite."""
    with call.replayed(module) as replay:
        outputs = {i: x for i, x in enumerate(replay.outputs) if isinstance(x, Tensor)}
        roots = {i: x for i, x in outputs.items() if x.requires_grad}
        roots = {i: x for i, x in roots.items() if x.numel() == 1} or roots
        gradients = (
            replay.backward({i: torch.ones_like(x) for i, x in roots.items()}) if roots else []
        )
        is_bad = any(map(is_bad_result, outputs.values()))
        return replay.tape if is_bad or any(map(has_nan_or_inf, gradients)) else None


def _bytes_of(module: GraphModule) -> int:
    examples = tree_leaves([tensor_of(node) for node in module.graph.nodes])
    return sum(fakes.size_hint(x.numel()) * x.itemsize for x in examples if x is not None)


def _has_side_effects(module: GraphModule) -> bool:
    """Hooks, sub-graphs and other libraries' operators may have some, and must not run twice."""
    targets: Sequence[Any] = [
        node.target for node in module.graph.nodes if node.op == "call_function"
    ]
    operators = (schemas.qualified_name(x)[0] for x in targets if isinstance(x, schemas.OPERATORS))
    has_bodies = any(isinstance(x, schemas.HigherOrderOperator) for x in targets)
    is_foreign = any(namespace not in ("aten", "fusepass") for namespace in operators)
    return has_bodies or is_foreign or bool(Effects(module.graph).watched)
