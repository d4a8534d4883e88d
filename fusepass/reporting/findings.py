"""What rewriting found in a graph, as plain data."""

import linecache
from collections.abc import Hashable
from dataclasses import dataclass, field

from fusepass.options import Options

# In a job's report, the ranks that an entry comes from. Empty if it comes from all.
Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Step:
    """One node of a matched subgraph, for drawing it."""

    name: str
    op: str
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class Rewrite:
    """`before` and `after` are plain PyTorch; `count` is how often the line was rewritten."""

    rule: str
    family: str
    effect: str
    file: str
    line: int
    before: str
    after: str
    summary: str = ""
    count: int = 1
    before_graph: tuple[Step, ...] = field(default=(), repr=False)
    after_graph: tuple[Step, ...] = field(default=(), repr=False)
    ranks: Ranks = ()
    was_needed: bool = False  # A call was seen in which eager is not finite here, and we are.


@dataclass(frozen=True)
class Miss:
    """Code that was left alone although it is close to an idiom, or is a hazard."""

    rule: str
    family: str
    file: str
    line: int
    reason: str
    hint: str = ""
    count: int = 1
    ranks: Ranks = ()


@dataclass
class Findings:
    rewrites: list[Rewrite] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)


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
    ranks: Ranks = ()


@dataclass(frozen=True)
class Origin:
    """Where a NaN or inf that reaches a result was born. The line is 0 if that is not known.

    In the "backward" phase, the line is that of the forward operation whose gradient it is.
    `caller` is the user's own "file:line", if the line is in a library.
    """

    file: str
    line: int
    op: str
    phase: str
    reason: str
    hint: str = ""
    caller: str = ""
    ranks: Ranks = ()
    step: int = 0  # counted from 1, or 0 if steps were not counted

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else "at an unknown line"
        rank = "".join(f" on rank {rank}" for rank in self.ranks)
        lines = [f"{place}  {self.when}{rank}", source_line(self), self.reason]
        lines += [self.caller and f"called from {self.caller}", self.hint and f"help: {self.hint}"]
        return "\n".join(filter(None, lines)).replace("\n", "\n    ")

    @property
    def when(self) -> str:
        return f"{self.op}, in the {self.phase}" + (f" of step {self.step}" if self.step else "")


def source_line(entry: Rewrite | Miss | GraphBreak | Origin) -> str:
    """Empty when the source is gone, as after exec()."""
    return linecache.getline(entry.file, entry.line).strip()


@dataclass(frozen=True)
class Contents:
    """Rewrites and misses have one entry per rule and line."""

    rewrites: list[Rewrite] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    graphs: int = 0
    origins: list[Origin] = field(default_factory=list)


@dataclass
class GraphRecord:
    """What happened to one graph."""

    name: str = "graph"
    frame: Hashable = None  # shared by the recompilations of one function
    graph_break: GraphBreak | None = None
    before: str = ""
    after: str = ""
    findings: Findings = field(default_factory=Findings)
    repaired: set[tuple[str, int]] = field(default_factory=set)  # lines whose guard was needed
    options: Options = field(default_factory=Options)
    kernels: list[Kernel] = field(default_factory=list)
