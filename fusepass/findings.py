"""What rewriting found in a graph, as plain data."""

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
