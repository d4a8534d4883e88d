"""Tries fusepass's repairs on a step that failed, to say which function should be compiled."""

import re
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from types import CodeType

from fusepass.graph import source
from fusepass.log import logger
from fusepass.nonfinite import wording
from fusepass.nonfinite.tape import has_nan_or_inf
from fusepass.patterns import REPAIR
from fusepass.reporting.findings import Origin, Rewrite
from fusepass.watching import graphs, replaying
from fusepass.watching.entries import Entry, places_of
from fusepass.watching.suspects import Suspect

_BREAK_GRAPHS = {*"print item tolist numpy debug info warning warn logging logger".split()}
_MOST_TRIALS = 4  # functions, from the innermost outwards


def _graphs_of(entries: list[Entry], is_inside: Callable[[Entry], bool]) -> list[list[Entry]]:
    """Runs of entries that Dynamo would have in one graph. A replay sets the random state once for
    a graph, so each random call begins a new one.
    """
    draws = 0

    def key(entry: Entry) -> object:
        nonlocal draws
        draws += entry.random is not None
        return is_inside(entry) and graphs.can_be_in_a_graph(entry) and (entry.breaks, draws)

    return [list(run) for is_a_graph, run in groupby(entries, key) if is_a_graph]


def around_deferred_logits(entries: list[Entry]) -> list[list[Entry]]:
    serials = [entry.serial for entry in entries if entry.is_deferred]
    return _graphs_of(entries, lambda e: bool(serials) and serials[0] <= e.serial <= serials[-1])


def advice(suspect: Suspect, origin: Origin, entries: list[Entry]) -> str | None:
    place = (origin.file, origin.line)
    entry = next((e for e in entries if source.innermost(places_of(e.stack)) == place), None)
    if entry is None:
        return None

    any_order = graphs.holds_a_gradient(entries)
    variable = "FUSEPASS_KERNELS=0 " if any_order else ""

    @cache
    def target_of(code: CodeType) -> str | None:
        """A nested function has no name for --compile. The one around it may not be running."""
        target = source.function_at((code.co_filename, code.co_firstlineno))
        return target if target and re.split("[:.]", target)[-1] == code.co_name else None

    # A function that was still running at the failure holds the loop, or the backward.
    running = {target_of(code) for code, _ in suspect.stack}
    targets = dict.fromkeys(target_of(code) for code, _ in entry.stack)
    for target in [each for each in targets if each and each not in running][:_MOST_TRIALS]:

        def is_inside(entry: Entry, target: str | None = target) -> bool:
            return any(target_of(code) == target for code, _ in entry.stack)

        if repairs := _tried(suspect, is_inside):
            inside = [entry for entry in entries if is_inside(entry)]
            how = f"{variable}fusepass run --compile {target}"
            return wording.advice(repairs, origin, _with_a_doubt(how, inside, suspect), any_order)
    if repairs := _tried(suspect, lambda _: True):
        how = (
            "moving the model's call and the loss into a function, and naming that with --compile,"
        )
        how += f" under {variable.strip()}," if any_order else ""
        return wording.advice(repairs, origin, _with_a_doubt(how, [entry], suspect), any_order)
    return None


def _with_a_doubt(how: str, entries: list[Entry], suspect: Suspect) -> str:
    """The trial knows only the calls of torch, and Dynamo may break a graph at any other."""
    codes = {code for entry in entries for code, _ in entry.stack}
    codes -= {code for code, _ in suspect.stack}
    names = {
        n for code in codes if not source.is_machinery(code.co_filename) for n in code.co_names
    }
    if found := sorted(names & _BREAK_GRAPHS):
        return f"once `{found[0]}` no longer breaks its graph, {how}"
    return how


def _tried(suspect: Suspect, is_inside: Callable[[Entry], bool]) -> list[Rewrite]:
    """The repairs that the rules make, provided that those make the step finite."""
    try:
        grouping = partial(_graphs_of, is_inside=is_inside)
        with replaying.replayed(suspect.wanted, grouping, is_searched=False) as replay:
            results = suspect.results(replay, is_searched=False)
            is_cured = results and not any(map(has_nan_or_inf, results))
    except Exception:
        logger.debug("a trial of the repairs failed", exc_info=True)
        return []
    return [each for each in replay.rewrites if is_cured and each.effect == REPAIR]
