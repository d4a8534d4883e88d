"""Looks at a few of a job's losses, so that its report does not pass over a run that went NaN."""

import atexit
from collections import Counter
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusepass._torch import autograd
from fusepass.diagnostics.evidence import is_sampled
from fusepass.diagnostics.recording import Recorder
from fusepass.graph import source
from fusepass.graph.source import Place
from fusepass.listeners import Compiled
from fusepass.nonfinite.tape import current_stack, is_bad_result, is_readable
from fusepass.reporting.findings import Miss
from fusepass.reporting.text import NOT_FINITE

_HINT = "fusepass run --watch names the line where it is born"


class Results:
    """Each look waits for the device. So at each line it takes calls 1, 2, 4... and the last."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.calls = recorder, Counter[object]()
        self.latest: dict[object, tuple[Place, list[Tensor]]] = {}
        atexit.register(self._look_at_the_last)

    def around(self, compiled: Compiled) -> Compiled:
        def run(*inputs: Any) -> Any:
            result = compiled(*inputs)
            self.note(compiled, tree_leaves(result))
            return result

        return run

    def note(self, key: object, results: list[Any]) -> None:
        if not autograd.runs_for_real():
            return
        self.calls[key] += 1
        tensors = [x.detach() for x in results if is_readable(x) and x.is_floating_point()]
        place = self.latest[key][0] if key in self.latest else source.innermost(current_stack())
        self.latest[key] = (place, [x for x in tensors if x.numel() == 1])
        if is_sampled(self.calls[key]):
            self._look(place, tensors)

    def _look(self, place: Place, tensors: list[Tensor]) -> None:
        if any(map(is_bad_result, tensors)):
            reason = "a result at this line was NaN or inf"
            self.recorder.add_miss(Miss(NOT_FINITE, "loss", *place, reason, _HINT))

    def _look_at_the_last(self) -> None:
        for place, tensors in self.latest.values():
            with suppress(RuntimeError):  # A CUDA graph may have taken its memory back.
                self._look(place, tensors)
