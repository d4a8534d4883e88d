"""Collects what happens to each graph, for explain, dumps and the command line."""

from dataclasses import replace

from torch.fx import GraphModule

from fusepass.diagnostics import evidence
from fusepass.diagnostics.splits import Boundary, SplitFinder
from fusepass.listeners import Compiled, Finish
from fusepass.nonfinite.replay import Call, Tangents
from fusepass.reporting.findings import GraphBreak, GraphRecord, Miss, Origin, Rewrite
from fusepass.reporting.report import Report, report_of


class Recorder:
    """Receives each compiled graph, and the findings that belong to no single one."""

    def __init__(self, wants_code: bool, evidence_bytes: float = evidence.MOST_BYTES) -> None:
        self.wants_code, self.evidence_bytes = wants_code, evidence_bytes
        self.records: list[GraphRecord] = []
        self.rewrites: dict[tuple[str, str, int], Rewrite] = {}
        self.misses: list[Miss] = []
        self.graph_breaks: list[GraphBreak] = []
        self.origins: dict[tuple[str, int], Origin] = {}
        self._splits = SplitFinder(self.add_miss)

    def add_rewrite(self, rewrite: Rewrite) -> None:
        if (key := (rewrite.rule, rewrite.file, rewrite.line)) not in self.rewrites:
            self.rewrites[key] = rewrite
            self.changed()

    def remove_rewrite(self, rewrite: Rewrite) -> None:
        if self.rewrites.pop((rewrite.rule, rewrite.file, rewrite.line), None):
            self.changed()

    def add_miss(self, miss: Miss) -> None:
        if miss not in self.misses:
            self.misses.append(miss)
            self.changed()

    def add_graph_break(self, graph_break: GraphBreak) -> None:
        if graph_break not in self.graph_breaks:
            self.graph_breaks.append(graph_break)
            self.changed()

    def add_origin(self, origin: Origin, call: Call | None, tangents: Tangents) -> None:
        self.origins.setdefault((origin.file, origin.line), origin)
        self.changed()

    def changed(self) -> None:
        """A hook for subclasses that write each finding out as soon as it is made."""

    def begin(self, module: GraphModule, record: GraphRecord) -> Finish:
        boundary = Boundary.of(module, record.graph_break)
        seen = evidence.Evidence(module, record, self.evidence_bytes)
        return lambda compiled: self.add(record, boundary, seen.around(compiled, self.changed))

    def add(self, record: GraphRecord, boundary: Boundary, compiled: Compiled) -> Compiled:
        self.records.append(record)
        if record.graph_break:
            self.add_graph_break(record.graph_break)
        self.changed()
        return self._splits.watch(boundary, compiled)

    def report(self) -> Report:
        report = report_of(self.records, self.misses, list(self.graph_breaks))
        rewrites = sorted(
            [*report.rewrites, *self.rewrites.values()], key=lambda x: (x.file, x.line)
        )
        return replace(report, rewrites=rewrites, origins=list(self.origins.values()))
