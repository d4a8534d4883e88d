"""Checks what a compiled graph returns and the gradients that it gives, and replays a bad step."""

import gc
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from fusepass._torch import autograd, fakes, ranks
from fusepass._torch.modules import copy_graphs
from fusepass.engine.rewriting import rewrite_module
from fusepass.log import warn_once
from fusepass.nonfinite import checks, wording
from fusepass.nonfinite.junction import Junction
from fusepass.nonfinite.lockstep import CannotReplay, Lockstep
from fusepass.nonfinite.relay import Answer, Describe, Relay, why_it_failed
from fusepass.nonfinite.replay import Call, Program, Replay, Tangents, is_random
from fusepass.nonfinite.search import BadInput, Cause, Index, back_from, find_cause
from fusepass.nonfinite.tape import Site, Snapshot, has_nan_or_inf, is_readable, stored_values
from fusepass.nonfinite.team import Team, anyone
from fusepass.options import Options
from fusepass.reporting.findings import Origin
from fusepass.rules.context import Surroundings

OnOrigin = Callable[[Origin, Call | None, Tangents], None]
_ALWAYS_REPLAYED = 16  # After this many failures, only the 32nd, 64th... are replayed.
_UNSCALED = 2.0**-24  # Multiplying tangents by this undoes any GradScaler.
# For each tensor that crosses a graph break: the watch, the call and the output that it came from.
_crossed_a_break = WeakIdKeyDictionary()
# Only the latest calls are remembered, or a loop would keep each step alive through the next.
_latest: deque[list[weakref.ref[Tensor]]] = deque([[]])
_MOST_BREAKS = 16
_WHOLE_STEP = Site("the compiled step", [])
_DIFFERS = "uncompiled, the same inputs give finite numbers"
_OUTSIDE = "the gradient was not finite when it reached this graph, from code that comes after it"


class NonFiniteError(FloatingPointError):
    """A watched step gave a NaN or inf. `origin` says where it was born."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self.origin = origin

    def __str__(self) -> str:
        return f"a NaN or inf was born {'at ' if self.origin.line else ''}{self.origin}"


def is_worth_replaying(earlier_failures: int) -> bool:
    return earlier_failures <= _ALWAYS_REPLAYED or earlier_failures.bit_count() == 1


class Watch:
    """Watches one graph. Create it before the graph is rewritten, and call `set_program` after."""

    def __init__(
        self,
        traced: GraphModule,
        options: Options,
        ends_at_a_break: bool,
        report: Sequence[OnOrigin],
    ) -> None:
        self.traced, self.surroundings = copy_graphs(traced), Surroundings(torch.is_grad_enabled())
        self.options, self.ends_at_a_break, self.report = options, ends_at_a_break, report
        # A replay can repeat only the random numbers that eager would draw.
        self.inductor_options = {"fallback_random": True} if is_random(traced) else {}
        self.intended: dict[int, set[float]] = {}  # the infinities that an output holds on purpose
        self.failures = 0

    def set_program(self, rewritten: GraphModule) -> None:
        self.program = Program(rewritten)
        self.slices = list(map(checks.slices_to_check, self.program.inputs))
        self.junction = None if self.options.kernels else Junction(self.program)

    @cached_property
    def unfused(self) -> GraphModule:
        """The graph rewritten without row programs, so that each operation has its own line."""
        rewrite_module(self.traced, self.options, self.surroundings)
        return self.traced

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*inputs: Any) -> Any:
            if fakes.is_tracing():  # DDP runs each piece of a graph on fake tensors
                return compiled(*inputs)
            call = Call(self.program, inputs)
            passed, node = self.junction.joined(inputs) if self.junction else (inputs, None)
            result = compiled(*passed)
            outputs = tree_leaves(result)
            if not self._check_outputs(call, outputs):
                self._hook_backward(call, inputs, outputs, node)
            return result

        return watched

    def _check_outputs(self, call: Call, outputs: list[Any]) -> bool:
        """Whether one failed. Before a graph break only scalars count: later code may mask."""
        checked = {i: x for i, out in enumerate(outputs) if (x := checks.local(out)) is not None}
        if self.ends_at_a_break:
            self._remember_for_next_graph(
                call, {i: outputs[i] for i, x in checked.items() if x.numel() > 1}
            )
            checked = {i: x for i, x in checked.items() if x.numel() == 1}
        _forget_the_oldest_call()
        for i in self.intended.keys() & checked.keys():
            fills = [0 if x in self.intended[i] else x for x in (math.inf, -math.inf)]
            checked[i] = checked[i].nan_to_num(math.nan, *fills)
        may_be_bad = checks.may_have_nan_or_inf(list(checked.values()))
        bad = [i for i, x in checked.items() if may_be_bad and not x.isfinite().all()]
        if not anyone(Team.behind(call.tensors), "a graph's outputs", bad):
            return False
        if self._fail(call, {}, "forward", partial(self._in_outputs, bad)):
            return True
        for i in bad:
            self.intended.setdefault(i, set()).update(
                checked[i][checked[i].isinf()].unique().tolist()
            )
        return False

    def _remember_for_next_graph(self, call: Call, outputs: dict[int, Tensor]) -> None:
        for i, x in outputs.items():
            _crossed_a_break[x] = (self, call, i)
        _latest[-1] += map(weakref.ref, outputs.values())

    def _hook_backward(
        self, call: Call, inputs: Sequence[Any], outputs: list[Any], junction: Any
    ) -> None:
        roots = {i: x for i, x in enumerate(outputs) if isinstance(x, Tensor) and x.grad_fn}
        roots = {i: x for i, x in roots.items() if not any(x is given for given in inputs)}
        if node := junction if self.junction else _compiled_node(roots, inputs):
            tangents: Tangents = {}
            for i, x in roots.items():
                x.register_hook(partial(tangents.__setitem__, i))
            node.register_hook(partial(self._check_gradients, [call], tangents))

    def _check_gradients(self, held: list[Call], arrived: Tangents, gradients: Any, _: Any) -> None:
        """This hook lives as long as the loss, so it drops the inputs when autograd does."""
        tangents = {i: x for i, x in arrived.items() if x is not None}
        arrived.clear()
        if not held:
            return
        is_of_a_gradient = held[0].holds_a_gradient
        held[0].holds_a_gradient |= torch.is_grad_enabled()
        call = held[0] if autograd.keeps_graph() else held.pop()
        own = [s for s, x in zip(self.slices, call.inputs, strict=True) if isinstance(x, Tensor)]
        is_aligned = [
            g is None or g.shape == x.shape for g, x in zip(gradients, call.tensors, strict=False)
        ]
        # A junction has only some of the inputs, and autograd may have merged some.
        if self.junction or len(gradients) != len(own) or not all(is_aligned):
            own = [None] * len(gradients)
        found = [
            part
            for gradient, wanted in zip(gradients, own, strict=True)
            if (x := checks.local(gradient)) is not None
            for part in checks.sliced(x, wanted if is_readable(gradient) else None, call.inputs)
        ]
        is_bad = checks.may_have_nan_or_inf(found) and not all(x.isfinite().all() for x in found)
        if anyone(Team.behind(call.tensors), "a graph's gradients", is_bad):
            search = partial(self._in_gradients, tangents, is_bad)
            self._fail(call, tangents, "backward", _at_second_order if is_of_a_gradient else search)

    def _fail(
        self, call: Call, tangents: Tangents, phase: str, search: Callable[[Replay], Any]
    ) -> bool:
        """Reports a NaN or inf. Returns False if it was intended, or a GradScaler expects it."""
        team = Team.behind(call.tensors)
        is_wanted = self.options.watch != "warn" or is_worth_replaying(self.failures)
        if not anyone(team, "a replay", is_wanted):
            self.failures += 1
            return True
        try:
            origin = (
                self._find_together(team, call, phase, search)
                if team
                else self._find_origin(call, search)
            )
        except Exception as error:
            if phase == "backward" and _has_a_grad_scaler():
                return False
            what = "an output" if phase == "forward" else "a gradient"
            reason = (
                f"{what} is not finite, and the step cannot be replayed: {why_it_failed(error)}"
            )
            hint = "call fusepass.locate on the step"
            origin = wording.unknown_origin(_WHOLE_STEP, phase, reason, hint)
        if origin is None:
            return False
        self.failures += 1
        for report in self.report if wording.is_ours_to_report(origin) else ():
            # One rank's inputs would not repeat it.
            report(origin, None if team else call, tangents)
        if self.options.watch == "raise":
            raise NonFiniteError(origin)
        warn_once(f"origin {origin.file}:{origin.line}", str(NonFiniteError(origin)))
        return True

    def _find_origin(self, call: Call, search: Callable[[Replay], Any]) -> Origin | None:
        with call.replayed(self.program.module) as replay:
            cause: Cause | Origin | None = search(replay)
        element = cause.reader if isinstance(cause, BadInput) else cause
        if getattr(getattr(element, "record", None), "name", "").startswith(("_row_", "_head_")):
            with call.replayed(self.unfused) as unfused:
                cause, replay = search(unfused) or cause, unfused
        if cause is None or isinstance(cause, Origin):
            return cause
        return _described(cause, replay)

    def _find_together(
        self, team: Team, call: Call, phase: str, search: Callable[[Replay], Any]
    ) -> Origin | None:
        """A second replay would have to be agreed on, so the only one is without row programs."""

        def own_search() -> tuple[Lockstep, Cause | Answer | None, Describe]:
            module = self.unfused if self.options.kernels else self.program.module
            replay = stack.enter_context(call.replayed(module, team))
            losses.extend(x for x in replay.outputs if _is_a_loss(x))
            cause = search(replay)
            found = Answer(cause) if isinstance(cause, Origin) else cause
            return replay.lockstep, found, lambda cause: Answer(_described(cause, replay))

        losses: list[Tensor] = []
        with ExitStack() as stack:
            answer = Relay(team).answer(own_search)
        if answer is None or (answer.is_intended and phase == "forward" and not losses):
            return None
        return answer.origin if answer.origin.line else replace(answer.origin, ranks=())

    def _in_outputs(self, bad: list[int], replay: Replay) -> Cause | None:
        for i in bad:
            x = replay.outputs[i]
            if not has_nan_or_inf(x):
                raise CannotReplay(_DIFFERS)
            if cause := find_cause(replay.tape, x, _is_a_loss(x)):
                return cause
        return None

    def _in_gradients(
        self, tangents: Tangents, is_bad: bool, replay: Replay
    ) -> Cause | Origin | None:
        """An overflow that small tangents do not cause is a GradScaler's, and is no failure. A rank
        whose own gradients are fine only takes part in the collectives.
        """
        arrives_bad = any(map(has_nan_or_inf, tangents.values()))
        is_scaled = any(
            x.numel() == 1 and x.abs() >= 256 for x in map(ranks.local_of, tangents.values())
        )
        if _has_a_grad_scaler() or (is_scaled and _uses_float16(replay)):
            with replay.lockstep:
                small = {i: x.nan_to_num(0, 0, 0) * _UNSCALED for i, x in tangents.items()}
            if not replay.lockstep.anyone(any(map(has_nan_or_inf, replay.backward(small)))):
                return None
        for gradient in replay.backward(tangents):
            if gradient is not None and (
                cause := find_cause(replay.tape, gradient, is_a_loss=True)
            ):
                if arrives_bad and isinstance(cause, BadInput) and _is_among(cause, tangents):
                    hint = "compile the loss too, or call fusepass.locate on the whole step"
                    return wording.origin_at(_WHOLE_STEP, "backward", _OUTSIDE, hint)
                return cause
        if is_bad:
            raise CannotReplay(_DIFFERS)
        return None


def _forget_the_oldest_call() -> None:
    if _latest[-1]:
        _latest.append([])
    for old in _latest.popleft() if len(_latest) > _MOST_BREAKS + 1 else ():
        if (tensor := old()) is not None:
            _crossed_a_break.pop(tensor, None)


def _in_element(output: int, index: Index, replay: Replay) -> Cause | None:
    """Other elements of that output may hold NaNs that later code discards."""
    saved = Snapshot.of(stored_values(ranks.local_of(replay.outputs[output])))
    if saved.elements[index].isfinite():
        raise CannotReplay(_DIFFERS)
    with torch.no_grad():
        cause, is_intended = back_from(replay.tape, saved, index, len(replay.tape.records), None)
    return None if is_intended else cause


def _is_a_loss(x: Any) -> bool:
    return isinstance(x, Tensor) and x.numel() == 1 and x.requires_grad


def _described(cause: Cause, replay: Replay) -> Origin:
    earlier = _origin_before_break(cause, replay.call)
    return earlier or wording.origin_of(cause, replay.names, Site("input", []))


def _compiled_node(roots: dict[int, Tensor], inputs: Sequence[Any]) -> Any:
    earlier = {x.grad_fn for x in inputs if isinstance(x, Tensor)}
    nodes = [x.grad_fn for x in roots.values()]
    for node in nodes:  # an output may be a view of what the graph returned
        if node is not None and node not in earlier:
            if autograd.is_compiled(node):
                return node
            nodes += [source for source, _ in node.next_functions]
    return None


def _at_second_order(replay: Replay) -> None:
    raise CannotReplay("it is the gradient of a gradient, which spans more than this graph")


def _is_among(bad_input: BadInput, tensors: Tangents) -> bool:
    parts = map(ranks.local_of, tensors.values())
    return autograd.memory_of(bad_input.saved.view) in map(autograd.memory_of, parts)


def _origin_before_break(cause: Cause, call: Call) -> Origin | None:
    """If a bad input came over a graph break, looks for its origin in the earlier graph."""
    if not isinstance(cause, BadInput):
        return None
    for x in (x for x in call.tensors if x in _crossed_a_break and _is_among(cause, {0: x})):
        index = Snapshot.of(ranks.local_of(x)).index(cause.saved.address(cause.index))
        if index is not None:
            watch, earlier, output = _crossed_a_break[x]
            return watch._find_origin(earlier, partial(_in_element, output, index))
    return None


def _has_a_grad_scaler() -> bool:
    scalers = (x for x in gc.get_objects() if issubclass(type(x), torch.amp.GradScaler))
    return any(scaler.is_enabled() for scaler in scalers)


def _uses_float16(replay: Replay) -> bool:
    dtypes = [*replay.call.program.autocast.values(), *(x.dtype for x in replay.call.tensors)]
    return torch.float16 in dtypes
