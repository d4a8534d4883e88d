"""Reports for a terminal: a few lines that say how things stand, and then the user's own code."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

from fusepass.reporting.by_hand import fix_for
from fusepass.reporting.findings import Contents, GraphBreak, Miss, Origin, Rewrite, source_line
from fusepass.reporting.places import in_library, short

VERBS = {"repair": "guarded", "accuracy": "sharpened", "exact": "fused"}
UNCOMPILED_LOSS, NOT_FINITE = "loss.not_compiled", "loss.not_finite"
Entry = Rewrite | Miss | GraphBreak | Origin
_SPEED_FAMILIES = ("rows", "mask")  # a miss of theirs costs time or memory, and risks no NaN
_LOSS_RULES = ("rows.program", "rows.head", "rows.defer")
_MOST_PLACES = 3
_wrap_at_spaces = partial(textwrap.wrap, width=96, break_on_hyphens=False, break_long_words=False)


def place(entry: Entry) -> str:
    return f"{short(entry.file)}:{entry.line}"


def verdict(entry: Entry) -> str:
    if isinstance(entry, (GraphBreak, Origin)):
        return "graph break" if isinstance(entry, GraphBreak) else "NaN or inf born"
    if isinstance(entry, Miss):
        return "NaN or inf seen" if entry.rule == NOT_FINITE else "left alone"
    return "repaired" if entry.was_needed else VERBS[entry.effect]


def label(entry: Entry) -> str:
    """What follows the verdict."""
    words = []
    if isinstance(entry, Origin):
        words.append(entry.when)
    elif not isinstance(entry, GraphBreak):
        words.append(f"{entry.rule}  ({entry.count} times)" if entry.count > 1 else entry.rule)
    if entry.ranks:
        noun = "ranks" if len(entry.ranks) > 1 else "rank"
        words.append(f"(only {noun} {', '.join(map(str, entry.ranks))})")
    return "  ".join(words)


def is_urgent(entry: Entry) -> bool:
    return isinstance(entry, Origin) or getattr(entry, "rule", "") in (UNCOMPILED_LOSS, NOT_FINITE)


def is_prominent(entry: Entry) -> bool:
    """Whether it is shown by default. Inside libraries, only losses and urgent entries are."""
    is_a_loss = isinstance(entry, (Rewrite, Miss)) and entry.rule in _LOSS_RULES
    return is_urgent(entry) or is_a_loss or not in_library(entry.file)


def entries(report: Contents) -> list[Entry]:
    found: list[Entry] = [*report.origins, *report.rewrites, *report.misses, *report.graph_breaks]
    return sorted(found, key=lambda x: (not is_urgent(x), bool(in_library(x.file)), x.file, x.line))


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count} {singular if count == 1 else plural or singular + 's'}"


def _places(found: Sequence[Entry]) -> str:
    names = list(dict.fromkeys(map(place, found)))
    more = f" and {len(names) - _MOST_PLACES} more" if len(names) > _MOST_PLACES else ""
    return ", ".join(names[:_MOST_PLACES]) + more


def _headline_for(entry: Entry) -> str | None:
    if isinstance(entry, Rewrite):
        is_a_guard = entry.effect != "exact"
        return "Repaired" if entry.was_needed else "Guarded" if is_a_guard else "Made faster"
    if is_urgent(entry) and getattr(entry, "rule", "") != NOT_FINITE:
        return "NaN or inf born" if isinstance(entry, Origin) else "Loss not compiled"
    is_a_note = getattr(entry, "rule", None) == "rows.defer" and not getattr(entry, "hint", "")
    if isinstance(entry, Miss) and not is_a_note:
        return "Could be faster" if entry.family in _SPEED_FAMILIES else "Still at risk"
    return None


def headlines(report: Contents) -> list[tuple[str, str]]:
    groups: dict[str | None, list[Entry]] = defaultdict(list)
    for entry in entries(report):
        groups[_headline_for(entry)].append(entry)
    unknown = "whatever is not compiled" if groups["Loss not compiled"] or not report.graphs else ""
    always = {
        "Guarded": "nothing else" if groups["Repaired"] else "nothing",
        "Made faster": "nothing",
        "Still at risk": _places(report.origins) or unknown or "nothing found",
    }
    titles = ["NaN or inf born", "Loss not compiled", "Repaired", *always, "Could be faster"]
    return [(t, _places(groups[t]) or always[t]) for t in titles if groups[t] or t in always]


def risks(report: Contents, verbose: bool) -> list[Entry]:
    """What may still give a NaN, or has. Inside libraries, only what `is_prominent` counts."""
    kinds = ("Still at risk", "Loss not compiled", "NaN or inf born")
    found = (entry for entry in entries(report) if _headline_for(entry) in kinds)
    return [entry for entry in found if verbose or is_prominent(entry)]


def fix_by_hand(entry: Rewrite, report: Contents) -> str:
    """It holds all the repairs on the entry's line."""
    place = (entry.file, entry.line)
    rules = {each.rule for each in report.rewrites if (each.file, each.line) == place}
    return "" if entry.effect == "exact" else fix_for(*place, rules)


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


def explanation(entry: Entry) -> str:
    return entry.summary if isinstance(entry, Rewrite) else entry.reason


def render(report: Contents, by_hand: bool = True, verbose: bool = False) -> str:
    alike: dict[Hashable, list[Entry]] = defaultdict(list)
    hidden: list[Entry] = []
    for entry in entries(report):
        stands_alone = verbose or is_urgent(entry)
        key = entry if stands_alone else (verdict(entry), explanation(entry), entry.ranks)
        (alike[key] if verbose or is_prominent(entry) else hidden).append(entry)
    blocks = ["\n".join(f"{title + ':':19}{places}" for title, places in headlines(report))]
    blocks += [_entry(group, report if by_hand else None) for group in alike.values()]
    if hidden:
        packages = (short(x.file).replace("\\", "/").partition("/")[0] for x in hidden)
        libraries = ", ".join(dict.fromkeys(packages))
        more = counted(len(hidden), "more entry", "more entries")
        blocks.append(f"{more} inside {libraries}: see --verbose, or to_text(verbose=True)")
    return "\n\n".join([*blocks, totals(report)])


def _entry(group: list[Entry], report: Contents | None) -> str:
    """With the report that it is from, it shows a fix by hand."""
    entry, *others = group
    lines = [source_line(entry)] if source_line(entry) else []
    lines += textwrap.wrap(explanation(entry), 96)
    if isinstance(entry, Origin) and entry.caller:
        lines.append(f"called from {short(entry.caller)}")
    if isinstance(entry, (Miss, Origin)) and entry.hint:
        advice, *fixes = entry.hint.split("\n")  # Code is not wrapped, so that it can be pasted.
        lines += [*_wrap_at_spaces(f"help: {advice}", subsequent_indent=" " * 6), *fixes]
    if isinstance(entry, Rewrite) and report and (fix := fix_by_hand(entry, report)):
        lines.append(f"by hand: {fix}")
    if others:
        lines += _wrap_at_spaces(f"also at {', '.join(map(place, others))}")
    heading = f"{place(entry)}  {verdict(entry)}  {label(entry)}".rstrip()
    return "\n".join([heading, *("    " + line for line in lines)])
