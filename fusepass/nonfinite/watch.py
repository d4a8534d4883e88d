"""Checks what a compiled graph returns and the gradients that it gives, and replays a bad step."""

import gc
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from fusepass._torch import autograd, fakes
from fusepass.log import headline, warn_once
from fusepass.nonfinite import checks, wording
from fusepass.nonfinite.replay import Call, CannotReplay, Program, Replay
from fusepass.nonfinite.search import Arrival, Birth, birth_of
from fusepass.nonfinite.tape import Site, is_readable, is_spoiled
from fusepass.reporting.findings import Origin

Tangents = dict[int, Tensor]
Report = Callable[[Origin, Call, Tangents], None]
_ALWAYS_REPLAYED = 16  # failures of one graph. After these, each time that their number doubles.
_UNSCALED = 2.0**-24
# What a graph that ends in a break has handed on, with the watch and the call that made it.
_handed_on = WeakIdKeyDictionary()
# Those of the latest calls. A loop would otherwise keep every step alive through the next.
_latest: deque[list[weakref.ref[Tensor]]] = deque()
_MOST_BREAKS = 16


class NonFiniteError(FloatingPointError):
    """A compiled step gave a NaN or inf. `origin` says where it was born."""

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self.origin = origin

    def __str__(self) -> str:
        return f"a NaN or inf was born {'at ' * bool(self.origin.line)}{self.origin}"


class Watch:
    """`unfused` gives the same graph with no row programs, in which each operation has its line."""

    def __init__(
        self,
        module: GraphModule,
        unfused: Callable[[], GraphModule],
        mode: str,
        ends_in_a_break: bool,
        report: Report,
    ) -> None:
        self.program, self.unfused, self.mode = Program(module), unfused, mode
        self.ends_in_a_break, self.report = ends_in_a_break, report
        self.witnesses = list(map(checks.witnesses, self.program.inputs))
        self.intended: dict[int, set[float]] = {}  # the infinities that an output holds on purpose
        self.failures = 0

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*inputs: Any) -> Any:
            if fakes.is_tracing():  # DDP runs each piece of a graph on fake tensors
                return compiled(*inputs)
            call = Call(self.program, inputs)
            result = compiled(*inputs)
            outputs = tree_leaves(result)
            if not self._check_outputs(call, outputs):
                self._hook(call, inputs, outputs)
            return result

        return watched

    def _check_outputs(self, call: Call, outputs: list[Any]) -> bool:
        """Before a graph break, a tensor is a local variable, which later code may yet mask."""
        checked = {i: x for i, out in enumerate(outputs) if (x := checks.local(out)) is not None}
        if self.ends_in_a_break:
            self._hand_on(call, {i: outputs[i] for i, x in checked.items() if x.numel() > 1})
            checked = {i: x for i, x in checked.items() if x.numel() == 1}
        for i in self.intended.keys() & checked.keys():
            fills = [0 if x in self.intended[i] else x for x in (math.inf, -math.inf)]
            checked[i] = checked[i].nan_to_num(math.nan, *fills)
        if not checks.may_be_spoiled(list(checked.values())):
            return False
        bad = [i for i, x in checked.items() if not x.isfinite().all()]
        return bool(bad) and self._fail(call, {}, "forward", partial(self._in_outputs, bad))

    def _hand_on(self, call: Call, outputs: dict[int, Tensor]) -> None:
        for i, x in outputs.items():
            _handed_on[x] = (self, call, i)
        _latest.append(list(map(weakref.ref, outputs.values())))
        for old in _latest.popleft() if len(_latest) > _MOST_BREAKS else ():
            if (tensor := old()) is not None:
                _handed_on.pop(tensor, None)

    def _hook(self, call: Call, inputs: Sequence[Any], outputs: list[Any]) -> None:
        roots = {i: x for i, x in enumerate(outputs) if isinstance(x, Tensor) and x.grad_fn}
        roots = {i: x for i, x in roots.items() if not any(x is given for given in inputs)}
        earlier = {x.grad_fn for x in inputs if isinstance(x, Tensor)}
        nodes = [x.grad_fn for x in roots.values()]
        for node in nodes:  # an output may be a view of what the graph returned
            if node is None or node in earlier:
                continue
            if autograd.is_compiled(node):
                tangents: Tangents = {}
                for i, x in roots.items():
                    x.register_hook(partial(tangents.__setitem__, i))
                node.register_hook(partial(self._check_gradients, [call], tangents))
                return
            nodes += [source for source, _ in node.next_functions]

    def _check_gradients(self, held: list[Call], arrived: Tangents, gradients: Any, _: Any) -> None:
        """A hook lives as long as the loss, so it lets go of the inputs when autograd does."""
        tangents = {i: x for i, x in arrived.items() if x is not None}
        arrived.clear()
        if not held:
            return
        call = held[0] if autograd.keeps_graph() else held.pop()
        own = [w for w, x in zip(self.witnesses, call.inputs, strict=True) if isinstance(x, Tensor)]
        is_aligned = [
            g is None or g.shape == x.shape for g, x in zip(gradients, call.tensors, strict=False)
        ]
        if len(gradients) != len(own) or not all(is_aligned):  # autograd merged some inputs
            own = [None] * len(gradients)
        found = [
            part
            for gradient, wanted in zip(gradients, own, strict=True)
            if (x := checks.local(gradient)) is not None
            for part in checks.parts(x, wanted if is_readable(gradient) else None, call.inputs)
        ]
        if checks.may_be_spoiled(found) and not all(x.isfinite().all() for x in found):
            self._fail(call, tangents, "backward", partial(self._in_gradients, tangents))

    def _fail(
        self, call: Call, tangents: Tangents, phase: str, search: Callable[[Replay], Any]
    ) -> bool:
        """Whether it is a real failure."""
        if (
            self.mode == "warn"
            and self.failures >= _ALWAYS_REPLAYED
            and self.failures & (self.failures - 1)
        ):
            self.failures += 1
            return True
        try:
            origin = self._replayed(call, search)
        except Exception as error:
            if phase == "backward" and _has_a_grad_scaler():
                return False
            reason = (
                error if isinstance(error, CannotReplay) else f"that fails with {headline(error)}"
            )
            what = "an output" if phase == "forward" else "a gradient"
            origin = wording.origin_at(
                Site("the compiled step", []),
                phase,
                f"{what} is not finite, and the step cannot be replayed: {reason}",
                "call fusepass.locate on the step",
            )
        if origin is None:
            return False
        self.failures += 1
        self.report(origin, call, tangents)
        if self.mode == "raise":
            raise NonFiniteError(origin)
        warn_once(f"origin {origin.file}:{origin.line}", str(NonFiniteError(origin)))
        return True

    def _replayed(self, call: Call, search: Callable[[Replay], Any]) -> Origin | None:
        with call.replayed(self.program.module) as replay:
            birth: Birth | Origin | None = search(replay)
        element = birth.reader if isinstance(birth, Arrival) else birth
        if getattr(getattr(element, "record", None), "name", "").startswith(("_row_", "_head_")):
            with call.replayed(self.unfused()) as closer:
                birth, replay = search(closer) or birth, closer
        if birth is None or isinstance(birth, Origin):
            return birth
        return _earlier(birth, call) or wording.origin_of(birth, replay.names, Site("input", []))

    def _in_outputs(self, bad: list[int], replay: Replay) -> Birth | None:
        for i in bad:
            x = replay.outputs[i]
            if not is_spoiled(x):
                raise CannotReplay(_DIFFERS)
            if birth := birth_of(replay.tape, x, is_a_loss=x.numel() == 1 and x.requires_grad):
                return birth
            self.intended.setdefault(i, set()).update(x[x.isinf()].unique().tolist())
        return None

    def _in_gradients(self, tangents: Tangents, replay: Replay) -> Birth | Origin | None:
        """A GradScaler expects what goes away when the tangents are made small."""
        arrives_bad = any(map(is_spoiled, tangents.values()))
        is_scaled = any(x.numel() == 1 and x.abs() >= 256 for x in tangents.values())
        if _has_a_grad_scaler() or (is_scaled and _has_halves(replay)):
            small = {i: x.nan_to_num(0, 0, 0) * _UNSCALED for i, x in tangents.items()}
            if not any(map(is_spoiled, replay.backward(small))):
                return None
        for gradient in replay.backward(tangents):
            if gradient is not None and (birth := birth_of(replay.tape, gradient, is_a_loss=True)):
                if arrives_bad and isinstance(birth, Arrival) and _is_among(birth, tangents):
                    origin = wording.origin_at(
                        Site("the compiled step", []), "backward", _OUTSIDE, ""
                    )
                    return replace(
                        origin,
                        hint="compile the loss too, or call fusepass.locate on the whole step",
                    )
                return birth
        raise CannotReplay(_DIFFERS)


_DIFFERS = "uncompiled, the same inputs give finite numbers"
_OUTSIDE = "the gradient was not finite when it reached this graph, from code that comes after it"


def _is_among(arrival: Arrival, tensors: Tangents) -> bool:
    return autograd.memory_of(arrival.held.view) in map(autograd.memory_of, tensors.values())


def _earlier(birth: Birth, call: Call) -> Origin | None:
    """Follows an input back over a graph break."""
    for x in call.tensors if isinstance(birth, Arrival) else ():
        if x in _handed_on and _is_among(birth, {0: x}):  # type: ignore[arg-type]
            watch, earlier, index = _handed_on[x]
            return watch._replayed(earlier, partial(watch._in_outputs, [index]))
    return None


def _has_a_grad_scaler() -> bool:
    scalers = (x for x in gc.get_objects() if issubclass(type(x), torch.amp.GradScaler))
    return any(scaler.is_enabled() for scaler in scalers)


def _has_halves(replay: Replay) -> bool:
    dtypes = [*replay.call.program.autocast.values(), *(x.dtype for x in replay.call.tensors)]
    return torch.float16 in dtypes
