"""Collects what happens to each graph, for explain, dumps and the command line."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from fusepass._torch import dynamo
from fusepass.diagnostics.report import GraphBreak, Kernel, Report, kernels_in, merged
from fusepass.diagnostics.splits import Ends, SplitFinder
from fusepass.findings import Findings, Miss


@dataclass
class GraphRecord:
    name: str = "graph"
    before: str = ""
    after: str = ""
    findings: Findings = field(default_factory=Findings)
    kernels: list[Kernel] = field(default_factory=list)
    graph_break: GraphBreak | None = None

    def add_code(self, phase: str, module_source: str) -> None:
        self.kernels += kernels_in(module_source, phase)

    def report(self) -> Report:
        return report_of([self], [])


def report_of(records: list[GraphRecord], misses: list[Miss]) -> Report:
    return Report(
        merged(rewrite for record in records for rewrite in record.findings.rewrites),
        merged([*misses, *(miss for record in records for miss in record.findings.misses)]),
        [kernel for record in records for kernel in record.kernels],
        list(dict.fromkeys(record.graph_break for record in records if record.graph_break)),
        len(records),
    )


def findings_report(findings: Findings) -> Report:
    return GraphRecord(findings=findings).report()


class Recorder:
    """Receives each compiled graph, and the misses that belong to no single one."""

    def __init__(self, wants_code: bool) -> None:
        self.wants_code = wants_code
        self.records: list[GraphRecord] = []
        self.misses: list[Miss] = []
        self._splits = SplitFinder(self.add_miss)

    def add_miss(self, miss: Miss) -> None:
        if miss not in self.misses:
            self.misses.append(miss)

    def add(
        self, record: GraphRecord, ends: Ends, compiled: Callable[..., Any]
    ) -> Callable[..., Any]:
        self.records.append(record)
        return self._splits.watch(ends, compiled)

    def report(self) -> Report:
        return report_of(self.records, self.misses)


# Recorders that hear of every compile by fusepass.backend. `fusepass run` adds one.
listeners: list[Recorder] = []


def describe(module: GraphModule) -> GraphRecord:
    graph_break = dynamo.graph_break(module)
    return GraphRecord(
        dynamo.frame_name(),
        as_text(module),
        graph_break=GraphBreak(*graph_break) if graph_break else None,
    )


def as_text(module: GraphModule) -> str:
    return str(module.print_readable(print_output=False))
