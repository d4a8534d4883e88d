"""Reports for a terminal."""

import linecache
import os
import textwrap
from collections import Counter

from fusepass.reporting.findings import Contents, GraphBreak, Miss, Rewrite

VERBS = {"repair": "repaired", "accuracy": "sharpened", "exact": "fused"}
Entry = Rewrite | Miss | GraphBreak


def place(entry: Entry) -> str:
    inside = os.getcwd() + os.sep
    return f"{entry.file.removeprefix(inside)}:{entry.line}"


def source_line(entry: Entry) -> str:
    """Empty when the source is gone, as after exec()."""
    return linecache.getline(entry.file, entry.line).strip()


def verdict(entry: Entry) -> str:
    if isinstance(entry, GraphBreak):
        return "graph break"
    return VERBS[entry.effect] if isinstance(entry, Rewrite) else "left alone"


def entries(report: Contents) -> list[Entry]:
    everything: list[Entry] = [*report.rewrites, *report.misses, *report.graph_breaks]
    return sorted(everything, key=lambda entry: (entry.file, entry.line))


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count} {singular if count == 1 else plural or singular + 's'}"


def totals(report: Contents) -> str:
    if not report.graphs:
        return "nothing was compiled"
    parts = [
        counted(sum(rewrite.count for rewrite in report.rewrites), "rewrite"),
        f"{sum(miss.count for miss in report.misses)} left alone",
        counted(report.graphs, "graph"),
    ]
    kinds = Counter((kernel.phase, kernel.language) for kernel in report.kernels)
    parts += [counted(n, f"{phase} {language} kernel") for (phase, language), n in kinds.items()]
    return ", ".join(parts)


def render(report: Contents, by_hand: bool = True) -> str:
    return "\n\n".join([*(_entry(entry, by_hand) for entry in entries(report)), totals(report)])


def _entry(entry: Entry, by_hand: bool) -> str:
    heading = f"{place(entry)}  {verdict(entry)}"
    if not isinstance(entry, GraphBreak):
        heading += f"  {entry.rule}" + (f"  ({entry.count} times)" if entry.count > 1 else "")
    lines = [source_line(entry)] if source_line(entry) else []
    lines += textwrap.wrap(entry.summary if isinstance(entry, Rewrite) else entry.reason, 96)
    if isinstance(entry, Miss) and entry.hint:
        lines += textwrap.wrap(f"help: {entry.hint}", 96, subsequent_indent=" " * 6)
    if isinstance(entry, Rewrite) and by_hand and entry.after:
        first, *rest = entry.after.split("\n")
        lines += [f"by hand: {first}", *(" " * 9 + line for line in rest)]
    return "\n".join([heading, *("    " + line for line in lines)])
