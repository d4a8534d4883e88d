"""The report of a compile, and its JSON form."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import asdict, replace
from typing import Any, TypeVar

from fusepass.reporting import findings, page, text
from fusepass.reporting.findings import Contents, GraphBreak, GraphRecord, Miss, Origin, Rewrite

FORMAT_VERSION = 1
Entry = TypeVar("Entry", Rewrite, Miss)


class Report(Contents):
    """Renders as text in a terminal, and as HTML in a notebook."""

    def to_json(self) -> str:
        """Ranks and origins are written only if there are any, so version 1 reads as it did."""
        empty: list[object] = [("ranks", ()), ("origins", [])]
        fields = asdict(self, dict_factory=lambda pairs: dict(p for p in pairs if p not in empty))
        return json.dumps({"version": FORMAT_VERSION, **fields}, indent=1)

    @classmethod
    def from_json(cls, text: str) -> "Report":
        data = json.loads(text)
        version = data.get("version") if isinstance(data, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"not a report that this fusepass can read: its version is {version!r}, "
                f"and the accepted version is {FORMAT_VERSION}"
            )
        try:
            return cls(
                [_rewrite(**entry) for entry in data["rewrites"]],
                [Miss(**_ranked(entry)) for entry in data["misses"]],
                [findings.Kernel(**entry) for entry in data["kernels"]],
                [GraphBreak(**_ranked(entry)) for entry in data["graph_breaks"]],
                data["graphs"],
                [Origin(**_ranked(entry)) for entry in data.get("origins", ())],
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"the report is incomplete or damaged: {error!r}") from error

    def to_text(self, verbose: bool = False) -> str:
        """`verbose` also lists what is inside libraries, and folds nothing."""
        return text.render(self, verbose=verbose)

    def __str__(self) -> str:
        return text.render(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return page.fragment(self)


def _rewrite(**entry: Any) -> Rewrite:
    for key in ("before_graph", "after_graph"):
        entry[key] = tuple(
            findings.Step(s["name"], s["op"], tuple(s["inputs"])) for s in entry[key]
        )
    return Rewrite(**_ranked(entry))


def _ranked(entry: dict[str, Any]) -> dict[str, Any]:
    return entry | {"ranks": tuple(entry.get("ranks", ()))}


def merged(entries: Iterable[Entry]) -> list[Entry]:
    """One entry per rule and line, with a count, in source order."""
    groups: dict[tuple[str, int, str], Entry] = {}
    for entry in entries:
        key = (entry.file, entry.line, entry.rule)
        first = groups.get(key)
        groups[key] = replace(first, count=first.count + entry.count) if first else entry
    return sorted(groups.values(), key=lambda entry: (entry.file, entry.line))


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


def of_job(reports: list[tuple[int | None, Report]]) -> Report:
    """One report from those of several processes, each with its rank. Processes that run the same
    code find the same things, so counts are not added.
    """
    everyone = {rank for rank, _ in reports if rank is not None}

    def gathered(field: str) -> list[Any]:
        best: dict[Hashable, Any] = {}
        ranks: dict[Hashable, set[int]] = defaultdict(set)
        for rank, entry in ((rank, x) for rank, report in reports for x in getattr(report, field)):
            key = (entry.file, entry.line, getattr(entry, "rule", ""))
            best[key] = max(best.get(key, entry), entry, key=lambda x: getattr(x, "count", 1))
            ranks[key] |= set() if rank is None else {rank}
        return [
            replace(x, ranks=tuple(sorted(ranks[key])) * (ranks[key] != everyone))
            for key, x in best.items()
        ]

    graphs = max((report.graphs for _, report in reports), default=0)
    rewrites, misses, breaks = map(gathered, ("rewrites", "misses", "graph_breaks"))
    return Report(rewrites, misses, [], breaks, graphs, gathered("origins"))


def findings_report(found: findings.Findings) -> Report:
    return report_of([GraphRecord(findings=found)], [], [])
