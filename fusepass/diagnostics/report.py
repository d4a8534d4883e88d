"""The report of a compile, and its JSON form."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from fusepass.findings import Miss, Rewrite, Step
from fusepass.kernels import without_header

FORMAT_VERSION = 1
Entry = TypeVar("Entry", Rewrite, Miss)
_KERNEL = re.compile(r"^(\w+) = async_compile\.(cpp_pybinding|triton)\(.*?'''(.*?)'''", re.M | re.S)
# From torch 2.16 a Triton kernel is plain code under its comment, not a string.
_INLINE_KERNEL = re.compile(
    r"(?m)^# kernel path.*\n(?:#.*\n|\n)*((?:import|from) (?s:.*?)^def (\w+)\(.*\n(?: .*\n|\n)*)"
)
_CPP_WRAPPER_KERNEL = re.compile(r'^extern "C" +void +(cpp_\w+)\(.*?^}', re.M | re.S)


@dataclass(frozen=True)
class Kernel:
    name: str
    language: str  # "cpp" or "triton"
    phase: str  # "forward" or "backward"
    source: str = field(repr=False)


@dataclass(frozen=True)
class GraphBreak:
    file: str
    line: int
    reason: str


@dataclass(frozen=True)
class Report:
    """Rewrites and misses have one entry per rule and line."""

    rewrites: list[Rewrite] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    graphs: int = 0

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1)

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
                [Miss(**entry) for entry in data["misses"]],
                [Kernel(**entry) for entry in data["kernels"]],
                [GraphBreak(**entry) for entry in data["graph_breaks"]],
                data["graphs"],
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"the report is incomplete or damaged: {error!r}") from error

    def __str__(self) -> str:
        from fusepass.diagnostics import text

        return text.render(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        from fusepass.diagnostics import page

        return page.fragment(self)


def _rewrite(**entry: Any) -> Rewrite:
    for key in ("before_graph", "after_graph"):
        entry[key] = tuple(Step(s["name"], s["op"], tuple(s["inputs"])) for s in entry[key])
    return Rewrite(**entry)


def merged(entries: Iterable[Entry]) -> list[Entry]:
    """One entry per rule and line, with a count, in source order."""
    groups: dict[tuple[str, int, str], Entry] = {}
    for entry in entries:
        key = (entry.file, entry.line, entry.rule)
        first = groups.get(key)
        groups[key] = replace(first, count=first.count + entry.count) if first else entry
    return sorted(groups.values(), key=lambda entry: (entry.file, entry.line))


def kernels_in(module_source: str, phase: str) -> list[Kernel]:
    """The kernels in a module that Inductor generated."""
    source = without_header(module_source)
    kernels = [
        Kernel(name, "triton" if kind == "triton" else "cpp", phase, body.strip())
        for name, kind, body in _KERNEL.findall(source)
    ]
    kernels += [
        Kernel(name, "triton", phase, body.strip()) for body, name in _INLINE_KERNEL.findall(source)
    ]
    return kernels or [
        Kernel(m[1], "cpp", phase, m[0]) for m in _CPP_WRAPPER_KERNEL.finditer(source)
    ]
