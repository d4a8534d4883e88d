"""What rewriting found in a graph, as plain data."""

from collections.abc import Hashable
from dataclasses import dataclass, field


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


@dataclass(frozen=True)
class Contents:
    """Rewrites and misses have one entry per rule and line."""

    rewrites: list[Rewrite] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    graphs: int = 0


@dataclass
class GraphRecord:
    """What happened to one graph."""

    name: str = "graph"
    frame: Hashable = None  # shared by the recompilations of one function
    graph_break: GraphBreak | None = None
    before: str = ""
    after: str = ""
    findings: Findings = field(default_factory=Findings)
    kernels: list[Kernel] = field(default_factory=list)
