"""Adds prefetches to the vector loops that stream through memory.

The hardware's own stop at every page, and idle while a pass works on a row that is already cached.
So a row's costliest pass asks for what the others need next. A prefetch changes no result.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

from fusepass.codegen.loops import innermost_loops

_AHEAD = 1024  # elements
_FITS_IN_L1, _FITS_IN_L2 = 2048, 65536
_ACCESS = re.compile(
    r"(?:loadu|load_mask<\S+|store)\((\w+_ptr\d+) \+ static_cast<int64_t>\(([\w*+ ]+)\)"
)
_COSTLY = re.compile(r"fusepass::(exp|log|sigmoid)")
Stream = tuple[str, str]  # a pointer and its index


@dataclass(frozen=True)
class _Pass:
    start: int
    length: str
    cost: int
    streams: list[Stream]


def with_prefetches(source: str) -> str:
    lines = source.split("\n")
    additions: dict[int, list[str]] = defaultdict(list)
    for passes in _passes_by_row(lines):
        host = max(passes, key=lambda each: each.cost)
        if len(passes) > 1 and host.cost and 0 < _static(host.length) <= _FITS_IN_L2:
            additions[host.start] += _for_row(passes, host)
            continue
        seen: set[Stream] = set()
        for each in passes:
            additions[each.start] += [_prefetch(*s, _AHEAD) for s in each.streams if s not in seen]
            seen |= set(each.streams)
    for start, statements in additions.items():
        indent = lines[start + 1].removesuffix("{") + "    "
        lines[start + 1] += "".join(f"\n{indent}{statement}" for statement in statements)
    return "\n".join(lines)


def _for_row(passes: list[_Pass], host: _Pass) -> list[str]:
    length = _static(host.length)
    ahead: dict[Stream, int] = {}
    for each in passes:
        for stream in each.streams:
            is_next_row = each.start < host.start or length < _AHEAD
            distance = max(length, _AHEAD) if is_next_row else _AHEAD if each is host else 0
            ahead.setdefault(stream, distance)
    return [_prefetch(*stream, n, length <= _FITS_IN_L1) for stream, n in ahead.items()]


def _static(length: str) -> int:
    """0 if the length is not known until run time."""
    return int(length.rstrip("L")) if length.rstrip("L").isdigit() else 0


def _prefetch(pointer: str, index: str, ahead: int, to_l1: bool = True) -> str:
    return f"fusepass::prefetch<{3 if to_l1 else 2}>({pointer}, {index} + {ahead});"


def _passes_by_row(lines: list[str]) -> list[list[_Pass]]:
    """The innermost loops, grouped by the loop around them and by their variable and length."""
    groups: dict[tuple[int, str, str], list[_Pass]] = defaultdict(list)
    for loop in innermost_loops(lines):
        if streams := _streams(loop.body, loop.variable, loop.length, loop.parent is not None):
            key = ((loop.parent or loop).start, loop.variable, loop.length)
            cost = len(_COSTLY.findall(loop.body))
            groups[key].append(_Pass(loop.start, loop.length, cost, streams))
    return list(groups.values())


def _streams(body: str, variable: str, length: str, is_nested: bool) -> list[Stream]:
    """Only accesses whose next row follows on directly, so that nothing unused is fetched."""
    dense = rf"{variable} \+ {re.escape(length)}\*x\d+( \+ \w+\*x\d+)*" if is_nested else variable
    if not is_nested and 0 < _static(length) < 8 * _AHEAD:
        return []
    return [s for s in dict.fromkeys(_ACCESS.findall(body)) if re.fullmatch(dense, s[1])]
