"""Computes recorded tensors again. The user's tensors are left as they were. Of their Python, only
hooks and autograd.Functions run.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusepass._torch import autograd, dtensors, dynamo, ranks, storages
from fusepass.diagnostics import state
from fusepass.graph.walking import walk
from fusepass.nonfinite.lockstep import CannotReplay, Lockstep
from fusepass.nonfinite.relay import why_it_failed
from fusepass.nonfinite.tape import Site, Tape, has_nan_or_inf, is_readable
from fusepass.nonfinite.team import Team
from fusepass.reporting.findings import Rewrite
from fusepass.watching import graphs
from fusepass.watching.entries import Entry, Given, Made, Operand, places_of
from fusepass.watching.functions import found_in, replaced_in
from fusepass.watching.history import is_small

Key = tuple[Entry, int]  # of one result
# Gives the entries, of those that are replayed, which are to be rewritten as one graph each.
Grouping = Callable[[list[Entry]], list[list[Entry]]]


class _Guard(autograd.DispatchMode):
    """Undoes a replay's writes to the user's tensors."""

    supports_higher_order_operators = True

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self.undo = undo
        self.own: set[int] = set()  # the storages that the replay has made

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in filter(is_readable, tree_leaves(autograd.written_by(func, args, kwargs or {}))):
            if storages.address(x) not in self.own:
                self.undo.enter_context(dynamo.version_preserved(x))
                self.undo.callback(storages.plain_alias(x).copy_, x.detach().clone())
        result = func(*args, **kwargs or {})
        given = set(map(storages.address, found_in((args, kwargs))))
        self.own |= set(map(storages.address, found_in(result))) - given
        return result


class Replay:
    def __init__(self, undo: ExitStack, team: Team | None) -> None:
        self.tape, self.guard = Tape(), _Guard(undo)
        self.lockstep = Lockstep(self.tape, team)
        self.entries: list[Entry] = []
        self.rewrites: list[Rewrite] = []
        self.givens: dict[Given, Tensor] = {}
        self.leaves: dict[int, list[Tensor]] = defaultdict(list)  # by the id of the user's tensor
        self._results: dict[Key, Tensor] = {}
        self._failures: dict[Entry, Exception] = {}

    def _value_of_given(self, given: Given) -> Tensor:
        kept = _kept_values(given)
        found = self._through_its_source(given, kept)
        if found is not None and not given.is_leaf:
            return found
        if found is None:
            if kept is None:
                raise CannotReplay("it reads a tensor subclass")
            found = kept.detach()
            is_copied = kept is given.copy or is_small(kept) or kept.is_inference()
            if is_copied and not dtensors.is_dtensor(kept):  # Any call on one may be a collective.
                found = found.clone()
                self.guard.own.add(storages.address(found))
        leaf = found.detach().requires_grad_(given.requires_grad)
        self.leaves[given.identity[0]].append(leaf)
        with self.lockstep:
            return leaf if given.is_leaf else leaf.clone()

    def _through_its_source(self, given: Given, kept: Tensor | None) -> Tensor | None:
        """A source may have read weights that have moved since, so its values are checked."""
        source = given.source
        found = self._results.get((source.entry, source.index)) if source else None
        if found is None or kept is None:
            return found
        new, old = ranks.local_of(found), ranks.local_of(kept)
        is_alike = new.shape == old.shape and new.dtype == old.dtype
        with torch.no_grad():
            is_equal = is_alike and torch.allclose(new, old, 1e-2, 1e-4, equal_nan=True)
        return found if is_equal and (given.is_leaf or found.requires_grad) else None

    def value(self, operand: Operand) -> Tensor:
        if isinstance(operand, Given):
            if operand not in self.givens:
                with autograd.without_dispatch_modes(), torch.enable_grad():
                    self.givens[operand] = self._value_of_given(operand)
            return self.givens[operand]
        for entry in (operand.entry, operand.last_write):
            if entry in self._failures:
                raise self._failures[entry]
        return self._results[operand.entry, operand.index]

    def run(self, wanted: Sequence[Operand], grouping: Grouping | None) -> None:
        self.entries = entries_behind(wanted)
        groups = {group[0]: group for group in (grouping(self.entries) if grouping else ())}
        grouped = {entry for group in groups.values() for entry in group}
        for entry in self.entries:
            try:
                if entry in groups:
                    self._run_rewritten(groups[entry], wanted)
                elif entry not in grouped:
                    self._run_entry(entry)
            except Exception as error:
                why = CannotReplay(why_it_failed(error))
                self._failures |= dict.fromkeys(groups.get(entry, [entry]), why)

    def _run_entry(self, entry: Entry) -> None:
        args, kwargs = replaced_in((entry.args, entry.kwargs), (Made, Given), self.value)
        name, function = entry.facts.name, entry.function
        with _as_recorded(entry, kwargs):
            if isinstance(function, graphs.Compiled):
                result = function.replayed(self.tape, places_of(entry.stack), args)
            else:
                with self.tape.at(Site(name.strip("_"), places_of(entry.stack))):
                    result = function(*args, **kwargs)
        if "empty" in name:  # What filled it may not have been recorded.
            result.detach().zero_()
        results = [*found_in(result), *map(self.value, entry.written)]
        self._results |= {(entry, i): x for i, x in enumerate(results)}

    def _run_rewritten(self, group: list[Entry], wanted: Sequence[Operand]) -> None:
        inside = set(group)
        others = [x for entry in self.entries if entry not in inside for x in entry.operands]
        read = [x.source if isinstance(x, Given) else x for x in (*others, *wanted)]
        outputs = list({(x.entry, x.index): None for x in read if x and x.entry in inside})
        random = next((entry for entry in group if entry.random), group[0])
        any_order = graphs.holds_a_gradient(self.entries)
        with _as_recorded(random, {}):
            values, rewrites = graphs.run_rewritten(
                group, outputs, self.value, self.tape, any_order
            )
        self._results.update(zip(outputs, values, strict=True))
        self.rewrites += rewrites


@contextmanager
def replayed(
    wanted: Sequence[Operand],
    grouping: Grouping | None = None,
    is_searched: bool = True,
    team: Team | None = None,
) -> Iterator[Replay]:
    """If it `is_searched`, its tape records each NaN, until the block ends. It may make collectives
    only if all ranks of a `team` replay the step now.
    """
    with autograd.inside_an_operator(), state.random_state_preserved(), ExitStack() as undo:
        replay = Replay(undo, team)
        with replay.guard, ExitStack() as stack:
            if is_searched:
                stack.enter_context(replay.tape)
            stack.enter_context(replay.lockstep)
            replay.run(wanted, grouping)
            for operand in wanted:
                replay.value(operand)
        yield replay


def entries_behind(wanted: Sequence[Operand]) -> list[Entry]:
    found = walk([e for x in wanted for e in _entries_for(x)], _sources_of, None)
    return sorted(found, key=lambda entry: entry.serial)


def gradients(
    replay: Replay, roots: list[Tensor], tangents: list[Tensor], leaves: list[Tensor], tape: Any
) -> list[Tensor]:
    pairs = [(x, t) for x, t in zip(roots, tangents, strict=True) if x.requires_grad]
    leaves = [x for x in leaves if x.requires_grad]
    if not (pairs and leaves):
        return []
    outputs, weights = zip(*pairs, strict=True)
    with replay.guard, tape, replay.lockstep:
        found = torch.autograd.grad(outputs, leaves, weights, allow_unused=True)
    return [gradient for gradient in found if gradient is not None]


def _kept_values(given: Given) -> Tensor | None:
    """None for a subclass whose elements cannot be read."""
    x = given.get()
    if given.copy is not None:
        return given.copy
    if x is None:
        raise CannotReplay("an input has been freed since")
    if given.version != autograd.version_of(x) or not given.has_its_sample(x):
        raise CannotReplay("an input has been overwritten since")
    own = ranks.local_of(x)
    if not storages.has_no_dispatch(own):
        return None
    if storages.has_lost_its_memory(own):
        raise CannotReplay(
            "a parameter's memory has been freed since, as FullyShardedDataParallel does"
        )
    return x


def _entries_for(operand: Operand) -> list[Entry]:
    """A given tensor is computed again only if a NaN or a gradient may lead into its source."""
    made = operand if isinstance(operand, Made) else operand.source
    if isinstance(operand, Given) and made is not None and operand.is_leaf:
        x = operand.get() if operand.copy is None else operand.copy
        x = ranks.local_of(x)
        is_finite = x is None or (storages.has_no_dispatch(x) and not has_nan_or_inf(x.detach()))
        made = None if is_finite else made
    return [] if made is None else [e for e in (made.entry, made.last_write) if e is not None]


def _sources_of(entry: Entry) -> list[Entry]:
    return [source for operand in entry.operands for source in _entries_for(operand)]


@contextmanager
def _as_recorded(entry: Entry, kwargs: dict[str, Any]) -> Iterator[None]:
    for source, saved in (entry.random or {}).items():
        if isinstance(source, torch.Generator):
            kwargs["generator"] = torch.Generator(source.device).set_state(saved)
        elif source < 0:
            torch.set_rng_state(saved)
        else:
            torch.cuda.set_rng_state(saved, source)
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(entry.grad_enabled))
        stack.enter_context(ranks.settings_restored(entry.settings))
        for device, dtype in entry.autocast.items():
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield
