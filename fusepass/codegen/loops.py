"""Finds the loops in the text of one of Inductor's C++ kernels."""

import re
from dataclasses import dataclass

_HEAD = re.compile(r"^(\s*)for\(int64_t (x\d+)=.*?; \2<(?:static_cast<int64_t>\((.*)\)|.*); \2\+=")


@dataclass(frozen=True)
class Loop:
    start: int  # the line of its `for`
    end: int  # the line of its closing brace
    indent: str
    variable: str
    length: str
    body: str
    parent: "Loop | None"


def innermost_loops(lines: list[str]) -> list[Loop]:
    found: list[Loop] = []
    for start, line in enumerate(lines):
        head = _HEAD.match(line)
        if head and lines[start + 1] == head[1] + "{":
            end = lines.index(head[1] + "}", start)
            parent = next((loop for loop in reversed(found) if loop.end > start), None)
            body = "\n".join(lines[start + 1 : end])
            found.append(Loop(start, end, head[1], head[2], head[3] or "", body, parent))
    return [loop for loop in found if "for(int64_t" not in loop.body]
