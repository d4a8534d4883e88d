"""Collects what happens to each graph, for explain, dumps and the command line."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from fusepass._torch import dynamo
from fusepass.diagnostics.report import Entry, GraphBreak, Kernel, Report, kernels_in, merged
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
    frame: Hashable = None  # shared by the recompilations of one function

    def add_code(self, phase: str, module_source: str) -> None:
        self.kernels += kernels_in(module_source, phase)

    def report(self) -> Report:
        return report_of([self], [], [self.graph_break] if self.graph_break else [])


def report_of(records: list[GraphRecord], misses: list[Miss], breaks: list[GraphBreak]) -> Report:
    return Report(
        merged(_once_a_frame((r.frame, r.findings.rewrites) for r in records)),
        merged([*misses, *_once_a_frame((r.frame, r.findings.misses) for r in records)]),
        [kernel for record in records for kernel in record.kernels],
        breaks,
        len(records),
    )


def _once_a_frame(graphs: Iterable[tuple[Hashable, list[Entry]]]) -> list[Entry]:
    """A function that is compiled again, as for a new shape, has not gained any rewrites."""
    most: dict[Hashable, Entry] = {}
    for index, (frame, entries) in enumerate(graphs):
        for entry in merged(entries):
            key = (frame or index, entry.file, entry.line, entry.rule)
            most[key] = max(most.get(key, entry), entry, key=lambda each: each.count)
    return list(most.values())


def findings_report(findings: Findings) -> Report:
    return GraphRecord(findings=findings).report()


class Recorder:
    """Receives each compiled graph, and the misses that belong to no single one."""

    def __init__(self, wants_code: bool) -> None:
        self.wants_code = wants_code
        self.records: list[GraphRecord] = []
        self.misses: list[Miss] = []
        self.graph_breaks: list[GraphBreak] = []
        self._splits = SplitFinder(self.add_miss)

    def add_miss(self, miss: Miss) -> None:
        if miss not in self.misses:
            self.misses.append(miss)

    def add_graph_break(self, graph_break: GraphBreak) -> None:
        if graph_break not in self.graph_breaks:
            self.graph_breaks.append(graph_break)

    def add(
        self, record: GraphRecord, ends: Ends, compiled: Callable[..., Any]
    ) -> Callable[..., Any]:
        self.records.append(record)
        if record.graph_break:
            self.add_graph_break(record.graph_break)
        return self._splits.watch(ends, compiled)

    def report(self) -> Report:
        return report_of(self.records, self.misses, list(self.graph_breaks))


# Recorders that hear of every compile by fusepass.backend. `fusepass run` adds one.
listeners: list[Recorder] = []


def describe(module: GraphModule) -> GraphRecord:
    graph_break = dynamo.graph_break(module)
    return GraphRecord(
        dynamo.frame_name(),
        as_text(module),
        graph_break=GraphBreak(*graph_break) if graph_break else None,
        frame=dynamo.frame_identity(),
    )


def as_text(module: GraphModule) -> str:
    return str(module.print_readable(print_output=False))
