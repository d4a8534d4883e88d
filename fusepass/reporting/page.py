"""Reports as HTML with no script and no network. Everything from the user is escaped."""

import difflib
import os
from html import escape
from pathlib import Path

from fusepass.reporting import text
from fusepass.reporting.drawing import draw
from fusepass.reporting.findings import Contents, GraphRecord, Kernel, Miss, Origin, Rewrite

_LONGEST_LISTING = 400  # lines; the whole text is in the file beside the page
_MOST_LINKS = 4
_EXTENSIONS = {"cpp": "cpp", "triton": "py"}


def kernel_file(stem: str, index: int, kernel: Kernel) -> str:
    return f"{stem}_{kernel.phase}_{index}.{_EXTENSIONS[kernel.language]}"


def diff(record: GraphRecord) -> str:
    """Leaves out FX's `; x = None` bookkeeping, which changes with every edit."""
    before, after = (
        [line.partition(";  ")[0] + "\n" for line in code.splitlines() if line.strip()]
        for code in (record.before, record.after)
    )
    return "".join(difflib.unified_diff(before, after, "before", "after", n=2))


def _framed(body: str) -> str:
    style = Path(__file__).with_name("page.css").read_text("utf-8")
    return f'<style>{style}</style><div class="fusepass">{body}</div>'


def _headlines(report: Contents) -> str:
    rows = (f"<tr><td><b>{t}</b></td><td>{escape(x)}</td></tr>" for t, x in text.headlines(report))
    return f"<table>{''.join(rows)}</table>"


def _folded(cards: dict[text.Entry, str]) -> list[str]:
    shown = [card for entry, card in cards.items() if text.is_prominent(entry)]
    if hidden := [card for entry, card in cards.items() if not text.is_prominent(entry)]:
        title = f"<summary>{len(hidden)} more inside libraries</summary>"
        shown.append(f"<details>{title}{''.join(hidden)}</details>")
    return shown


def fragment(report: Contents) -> str:
    """For a notebook."""
    cards = _folded({x: _card(x, report, "", "", expanded=False) for x in text.entries(report)})
    kernels = [_listing(f"{k.phase}: {k.name}", k.source) for k in report.kernels]
    return _framed("".join([_headlines(report), *cards, f"<p>{text.totals(report)}</p>", *kernels]))


def document(report: Contents, records: dict[str, GraphRecord]) -> str:
    """For a dump folder. `records` is keyed by the stem of each graph's files."""
    entries = text.entries(report)
    rows = [
        f'<tr><td><a href="#entry{i}">{escape(os.path.basename(text.place(entry)))}</a></td>'
        f"<td>{_tag(entry)}</td><td><code>{escape(text.source_line(entry)[:110])}</code></td></tr>"
        for i, entry in enumerate(entries)
        if text.is_prominent(entry)
    ]
    cards = _folded(
        {
            entry: _card(
                entry, report, f"entry{i}", _links(entry, records), expanded=len(entries) <= 6
            )
            for i, entry in enumerate(entries)
        }
    )
    body = [
        f'<h1>fusepass report</h1><p class="quiet">{text.totals(report)}</p>',
        _headlines(report),
        f"<h2>Every line</h2><table>{''.join(rows)}</table>",
        *(["<h2>What changed, and what did not</h2>", *cards] if cards else []),
        *(_graph(stem, record, entries) for stem, record in records.items()),
    ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += "<title>fusepass report</title>"
    return f'<!doctype html><html lang="en">{head}{_framed("".join(body))}</html>'


def _tag(entry: text.Entry) -> str:
    verdict = text.verdict(entry)
    tag = f'<span class="tag {verdict.split()[0]}">{verdict}</span>'
    return f"{tag} {escape(text.label(entry))}"


def _card(entry: text.Entry, report: Contents, anchor: str, links: str, expanded: bool) -> str:
    parts = [f"<p><b>{escape(text.place(entry))}</b> {_tag(entry)}</p>"]
    if line := text.source_line(entry):
        parts.append(f"<pre>{escape(line)}</pre>")
    parts.append(f"<p>{escape(text.explanation(entry))}</p>")
    if isinstance(entry, Origin) and entry.caller:
        parts.append(f"<p>Called from {escape(entry.caller)}</p>")
    if isinstance(entry, (Miss, Origin)) and entry.hint:
        parts.append(f"<p><b>Help:</b> {escape(entry.hint)}</p>")
    if isinstance(entry, Rewrite) and (fix := text.fix_by_hand(entry, report)):
        parts.append(f"<p><b>By hand:</b></p><pre>{escape(fix)}</pre>")
    if isinstance(entry, Rewrite) and entry.after:
        sides = (
            f'<div><span class="quiet">{title}</span><pre>{escape(code)}</pre>{draw(graph)}</div>'
            for title, code, graph in (
                ("before", entry.before, entry.before_graph),
                ("after", entry.after, entry.after_graph),
            )
        )
        parts.append(
            f"<details{' open' if expanded else ''}><summary>Before and after</summary>"
            f'<div class="sides">{"".join(sides)}</div></details>'
        )
    identity = f' id="{anchor}"' if anchor else ""
    return f"<article{identity}>{''.join(parts)}{links}</article>"


def _is_in(entry: text.Entry, record: GraphRecord) -> bool:
    key = (getattr(entry, "rule", None), entry.file, entry.line)
    return any((r.rule, r.file, r.line) == key for r in record.findings.rewrites)


def _links(entry: text.Entry, records: dict[str, GraphRecord]) -> str:
    """Inductor names a kernel after its operations, so the closest names are linked."""
    if not isinstance(entry, Rewrite):
        return ""
    ops = {word for step in entry.after_graph for word in step.op.replace(".", "_").split("_")}
    links = []
    for stem, record in records.items():
        if not _is_in(entry, record):
            continue
        links.append(f'<a href="#{stem}">graph {escape(stem)}</a>')
        for phase in ("forward", "backward"):
            scores = {
                i: len(ops & set(kernel.name.split("_")))
                for i, kernel in enumerate(record.kernels)
                if kernel.phase == phase
            }
            best = [i for i, score in scores.items() if score == max(scores.values())]
            links += [f'<a href="#{stem}-{i}">{phase} kernel {i}</a>' for i in best[:_MOST_LINKS]]
    return f'<p class="quiet">{" &middot; ".join(links)}</p>'


def _graph(stem: str, record: GraphRecord, entries: list[text.Entry]) -> str:
    files = [f"{stem}_before.py", f"{stem}_after.py", f"{stem}.diff", f"{stem}.json"]
    links = [f'<a href="{name}">{name}</a>' for name in files]
    links += [
        f'<a href="#entry{i}">{escape(os.path.basename(text.place(entry)))}</a>'
        for i, entry in enumerate(entries)
        if _is_in(entry, record)
    ]
    parts = [f'<h2 id="{stem}">Graph {stem}</h2><p class="quiet">{" &middot; ".join(links)}</p>']
    if changes := diff(record):
        parts.append(_listing("what changed in the graph", changes, is_diff=True))
    kernels = [
        _listing(
            f"{k.phase} kernel {i}: {k.name}", k.source, f"{stem}-{i}", kernel_file(stem, i, k)
        )
        for i, k in enumerate(record.kernels)
    ]
    return "".join([*parts, *kernels])


def _listing(title: str, code: str, anchor: str = "", file: str = "", is_diff: bool = False) -> str:
    lines = code.splitlines()
    shown = [escape(line) for line in lines[:_LONGEST_LISTING]]
    if is_diff:
        classes = {"+": "added", "-": "removed"}
        shown = [f'<span class="{classes.get(line[:1], "")}">{line}</span>' for line in shown]
    if len(lines) > len(shown):
        shown.append(f"... and {len(lines) - len(shown)} more lines")
    link = f' <a href="{file}">{file}</a>' if file else ""
    # The anchor is inside, so that following a link opens the <details>.
    identity = f' id="{anchor}"' if anchor else ""
    body = "\n".join(shown)
    summary = f"<summary>{escape(title[:110])}{link}</summary>"
    return f"<details>{summary}<pre{identity}>{body}</pre></details>"
