"""The one walk over nodes or values. Its budget keeps compiling linear in the size of the graph."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from fusepass.graph.refusals import LimitReached

T = TypeVar("T", bound=Hashable)
BUDGET = 256


def walk(
    start: Iterable[T], neighbours: Callable[[T], Iterable[T]], subject: str | None
) -> Iterator[T]:
    """Yields the start and all that it leads to, each once and the nearest first.

    Past the budget it raises LimitReached about `subject`, which the edit in progress reports as a
    miss. A walk with no subject has no budget.
    """
    found = list(dict.fromkeys(start))
    seen = set(found)
    for count, item in enumerate(found):
        if subject and count >= BUDGET:
            raise LimitReached(f"{subject} has more than {BUDGET} operations, too many to search")
        yield item
        for neighbour in neighbours(item):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
