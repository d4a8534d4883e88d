"""The report of a compile, and its JSON form."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from fusepass.reporting import findings, page, text
from fusepass.reporting.findings import Contents, GraphBreak, GraphRecord, Miss, Origin, Rewrite

FORMAT_VERSION = 1


class Report(Contents):
    """Renders as text in a terminal, and as HTML in a notebook."""

    def to_json(self) -> str:
        """Later fields are written only if they are set, so version 1 is unchanged."""
        empty: list[object] = [("ranks", ()), ("origins", []), ("step", 0), ("was_needed", False)]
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


def _key(entry: text.Entry) -> Hashable:
    return entry.file, entry.line, getattr(entry, "rule", "")


def _merged(entries: Iterable[Any], combine: Callable[[Any, Any], Any]) -> list[Any]:
    """One entry for each rule and line."""
    found: dict[Hashable, Any] = {}
    for entry in entries:
        key = _key(entry)
        found[key] = combine(found[key], entry) if key in found else entry
    return list(found.values())


def _added(first: Any, second: Any) -> Any:
    return replace(first, count=first.count + second.count)


def _more_frequent(first: Any, second: Any) -> Any:
    return max(
        first, second, key=lambda x: (getattr(x, "was_needed", False), getattr(x, "count", 1))
    )


def report_of(records: list[GraphRecord], misses: list[Miss], breaks: list[GraphBreak]) -> Report:
    """Counts are added, except that recompiling a function, as for a new shape, adds nothing."""

    def counted(field: str, others: Sequence[Miss] = ()) -> list[Any]:
        frames: dict[Hashable, list[Any]] = defaultdict(list)
        for index, record in enumerate(records):
            frames[record.frame or index] += _merged(getattr(record.findings, field), _added)
        found = [x for entries in frames.values() for x in _merged(entries, _more_frequent)]
        return sorted(_merged([*others, *found], _added), key=lambda x: (x.file, x.line))

    kernels = [kernel for record in records for kernel in record.kernels]
    repaired = {place for record in records for place in record.repaired}
    rewrites = [
        replace(each, was_needed=each.effect != "exact" and (each.file, each.line) in repaired)
        for each in counted("rewrites")
    ]
    return Report(rewrites, counted("misses", misses), kernels, breaks, len(records))


def of_job(reports: list[tuple[int | None, Report]]) -> Report:
    """One report from those of several processes, each with its rank. Processes that run the same
    code find the same things, so counts are not added.
    """
    all_ranks = {rank for rank, _ in reports if rank is not None}

    def gathered(field: str) -> list[Any]:
        found = [(rank, entry) for rank, report in reports for entry in getattr(report, field)]
        ranks = defaultdict(set)
        for rank, entry in found:
            if rank is not None:
                ranks[_key(entry)].add(rank)
        named = {key: tuple(sorted(own)) for key, own in ranks.items() if own != all_ranks}
        entries = _merged((entry for _, entry in found), _more_frequent)
        return [replace(entry, ranks=named.get(_key(entry), ())) for entry in entries]

    graphs = max((report.graphs for _, report in reports), default=0)
    rewrites, misses, breaks = map(gathered, ("rewrites", "misses", "graph_breaks"))
    # A rank that only received a NaN from another knows no line.
    origins = gathered("origins")
    return Report(rewrites, misses, [], breaks, graphs, [x for x in origins if x.line] or origins)


def findings_report(found: findings.Findings) -> Report:
    return report_of([GraphRecord(findings=found)], [], [])
