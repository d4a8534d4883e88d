"""Where each row program came from, so that a failure at run time is reported at the user's line.

An operator gets only the program's text, which names its site. The graph is rewritten in every
process, even when Inductor's cache serves the code, so the site is always there to be found.
"""

import hashlib
import weakref
from dataclasses import dataclass, field
from typing import Protocol

from torch.fx import Graph

from fusepass.graph.source import Place
from fusepass.log import warn_once
from fusepass.reporting.findings import Miss
from fusepass.rules.rows import PROGRAM

_SEND_US = (
    "this is a fault in fusepass. Please send us the output of `fusepass doctor`, and the folder "
    "that the same run writes with FUSEPASS_DUMP_DIR set"
)


class Listener(Protocol):
    def add_miss(self, miss: Miss) -> None: ...


@dataclass(eq=False)
class Site:
    """Equal programs share one, wherever they are in the source."""

    name: str
    twin: Graph | None  # None if the program is not checked
    place: Place
    failures: list[str] = field(default_factory=list)
    listeners: weakref.WeakKeyDictionary[Listener, set[Place]] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    def report_to(self, listener: Listener, place: Place) -> None:
        """The listener hears of earlier failures too, as a program that failed is not retried."""
        self.listeners.setdefault(listener, set()).add(place)
        for reason in self.failures:
            listener.add_miss(_miss(place, reason))

    def fail(self, topic: str, reason: str) -> None:
        self.failures.append(reason)
        for listener, places in list(self.listeners.items()):
            for place in places:
                listener.add_miss(_miss(place, reason))
        self.warn(topic, f"{reason}; {_SEND_US}")

    def warn(self, topic: str, message: str) -> None:
        warn_once(topic, "{}:{}: ".format(*self.place) + message)


def _miss(place: Place, reason: str) -> Miss:
    return Miss(PROGRAM.name, PROGRAM.family, *place, reason, _SEND_US)


SITES: dict[str, Site] = {}


def site_for(program_text: str, twin: Graph | None, place: Place) -> Site:
    """The name is the same in every process, as it is part of Inductor's cache key."""
    steps = [f"{node.format_node()} {node.meta}" for node in twin.nodes] if twin else []
    name = hashlib.sha256("\n".join([program_text, *steps]).encode()).hexdigest()[:16]
    site = SITES.setdefault(name, Site(name, twin, place))
    site.place = place
    return site
