"""Adds prefetches to the vector loops that stream through memory.

The hardware's prefetcher stops at every page, and is idle while a loop works on a cached row. So
the costliest loop over a row fetches what the other loops need next. A prefetch changes no result.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

from fusepass.codegen.loops import innermost_loops

_AHEAD = 1024  # elements
_FITS_IN_L1, _FITS_IN_L2 = 2048, 65536  # the longest rows that do, in elements
_ACCESS = re.compile(
    r"(?:loadu|load_mask<\S+|store)\((\w+_ptr\d+) \+ static_cast<int64_t>\(([\w*+ ]+)\)"
)
_COSTLY = re.compile(r"fusepass::(exp|log|sigmoid)")
Stream = tuple[str, str]  # a pointer and its index


@dataclass(frozen=True)
class _RowLoop:
    start: int  # the line of its `for`
    length: str
    cost: int  # how many logarithms and exponentials it takes
    streams: list[Stream]


def with_prefetches(source: str) -> str:
    lines = source.split("\n")
    additions: dict[int, list[str]] = defaultdict(list)
    for loops in _loops_by_row(lines):
        costliest = max(loops, key=lambda each: each.cost)
        row_stays_cached = 0 < _static_length(costliest.length) <= _FITS_IN_L2
        if len(loops) > 1 and costliest.cost and row_stays_cached:
            additions[costliest.start] += _prefetches_for_row(loops, costliest)
            continue
        seen: set[Stream] = set()
        for each in loops:
            additions[each.start] += [_prefetch(*s, _AHEAD) for s in each.streams if s not in seen]
            seen |= set(each.streams)
    for start, statements in additions.items():
        indent = lines[start + 1].removesuffix("{") + "    "
        lines[start + 1] += "".join(f"\n{indent}{statement}" for statement in statements)
    return "\n".join(lines)


def _prefetches_for_row(loops: list[_RowLoop], costliest: _RowLoop) -> list[str]:
    length = _static_length(costliest.length)
    ahead: dict[Stream, int] = {}
    for each in loops:
        for stream in each.streams:
            if each.start < costliest.start or length < _AHEAD:  # it is next read in a later row
                ahead.setdefault(stream, max(length, _AHEAD))
            else:
                ahead.setdefault(stream, _AHEAD if each is costliest else 0)
    return [_prefetch(*stream, n, length <= _FITS_IN_L1) for stream, n in ahead.items()]


def _static_length(length: str) -> int:
    """0 if the length is not known until run time."""
    return int(length.rstrip("L")) if length.rstrip("L").isdigit() else 0


def _prefetch(pointer: str, index: str, ahead: int, to_l1: bool = True) -> str:
    return f"fusepass::prefetch<{3 if to_l1 else 2}>({pointer}, {index} + {ahead});"


def _loops_by_row(lines: list[str]) -> list[list[_RowLoop]]:
    """The innermost loops, grouped by the loop around them and by their variable and length."""
    groups: dict[tuple[int, str, str], list[_RowLoop]] = defaultdict(list)
    for loop in innermost_loops(lines):
        if streams := _streams(loop.body, loop.variable, loop.length, loop.parent is not None):
            key = ((loop.parent or loop).start, loop.variable, loop.length)
            cost = len(_COSTLY.findall(loop.body))
            groups[key].append(_RowLoop(loop.start, loop.length, cost, streams))
    return list(groups.values())


def _streams(body: str, variable: str, length: str, is_nested: bool) -> list[Stream]:
    """Only accesses whose next row follows on directly, so that nothing unused is fetched."""
    dense = rf"{variable} \+ {re.escape(length)}\*x\d+( \+ \w+\*x\d+)*" if is_nested else variable
    if not is_nested and 0 < _static_length(length) < 8 * _AHEAD:
        return []
    return [s for s in dict.fromkeys(_ACCESS.findall(body)) if re.fullmatch(dense, s[1])]
