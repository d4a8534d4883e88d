"""Reports for a terminal: a few lines that say how things stand, and then the user's own code."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

from fusepass.reporting.findings import Contents, GraphBreak, Miss, Origin, Rewrite, source_line
from fusepass.reporting.places import in_library, short

VERBS = {"repair": "repaired", "accuracy": "sharpened", "exact": "fused"}
UNCOMPILED_LOSS = "loss.not_compiled"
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
    return VERBS[entry.effect] if isinstance(entry, Rewrite) else "left alone"


def label(entry: Entry) -> str:
    """What follows the verdict."""
    words = []
    if isinstance(entry, Origin):
        words.append(f"{entry.op}, in the {entry.phase}")
    elif not isinstance(entry, GraphBreak):
        words.append(f"{entry.rule}  ({entry.count} times)" if entry.count > 1 else entry.rule)
    if entry.ranks:
        noun = "ranks" if len(entry.ranks) > 1 else "rank"
        words.append(f"(only {noun} {', '.join(map(str, entry.ranks))})")
    return "  ".join(words)


def is_urgent(entry: Entry) -> bool:
    return isinstance(entry, Origin) or getattr(entry, "rule", None) == UNCOMPILED_LOSS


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
        return "Made faster" if entry.effect == "exact" else "Repaired"
    if is_urgent(entry):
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
        "Repaired": "nothing",
        "Made faster": "nothing",
        "Still at risk": _places(report.origins) or unknown or "nothing found",
    }
    titles = ["NaN or inf born", "Loss not compiled", *always, "Could be faster"]
    return [(t, _places(groups[t]) or always[t]) for t in titles if groups[t] or t in always]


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
    blocks += [_entry(group, by_hand) for group in alike.values()]
    if hidden:
        packages = (short(x.file).replace("\\", "/").partition("/")[0] for x in hidden)
        libraries = ", ".join(dict.fromkeys(packages))
        more = counted(len(hidden), "more entry", "more entries")
        blocks.append(f"{more} inside {libraries}: see --verbose, or to_text(verbose=True)")
    return "\n\n".join([*blocks, totals(report)])


def _entry(group: list[Entry], by_hand: bool) -> str:
    entry, *others = group
    lines = [source_line(entry)] if source_line(entry) else []
    lines += textwrap.wrap(explanation(entry), 96)
    if isinstance(entry, Origin) and entry.caller:
        lines.append(f"called from {short(entry.caller)}")
    if isinstance(entry, (Miss, Origin)) and entry.hint:
        lines += _wrap_at_spaces(f"help: {entry.hint}", subsequent_indent=" " * 6)
    if isinstance(entry, Rewrite) and by_hand and entry.after:
        first, *rest = entry.after.split("\n")
        lines += [f"by hand: {first}", *(" " * 9 + line for line in rest)]
    if others:
        lines += _wrap_at_spaces(f"also at {', '.join(map(place, others))}")
    heading = f"{place(entry)}  {verdict(entry)}  {label(entry)}".rstrip()
    return "\n".join([heading, *("    " + line for line in lines)])
