"""Checks the buffers that a step has written, such as a batch norm's running statistics."""

import weakref

from torch import nn

from fusepass.nonfinite import checks, wording
from fusepass.watching import explaining
from fusepass.watching.entries import places_of
from fusepass.watching.explaining import Finding
from fusepass.watching.suspects import Suspect
from fusepass.watching.verdicts import Verdicts


class Statistics:
    def __init__(self, verdicts: Verdicts) -> None:
        self.verdicts, self.history = verdicts, verdicts.history
        self._models: dict[int, weakref.ref[nn.Module]] = {}  # those called since the last check
        self._intended: set[object] = set()  # the buffers that are known not to be finite

    def note(self, model: nn.Module) -> None:
        self._models[id(model)] = weakref.ref(model)

    def check(self) -> None:
        models = [model for ref in self._models.values() if (model := ref()) is not None]
        self._models.clear()
        changed = {
            (id(model), name): x
            for model in models
            for name, x in model.named_buffers()
            if self.history.has_changed(x) and (id(model), name) not in self._intended
        }
        bad = set(map(id, checks.not_finite(changed.values())))
        for key, x in ((key, x) for key, x in changed.items() if id(x) in bad):
            self._intended.add(key)  # It stays so, and one report is enough.
            finding = Finding(Suspect.of(f"the buffer {key[1]}", [x], self.history), self.history)
            was_bad = finding.given is not None and finding.given.get() is x
            is_likely = finding.origin and (finding.origin.line or x.isnan().any())
            if finding.origin and is_likely and not (was_bad or finding.is_from_nothing):
                writer = self.history.last_writer(x)
                stack = writer[1] if writer else self.history.now.results[id(x)].entry.stack
                name = explaining.name_of(x, key[1])
                is_in_a_graph = writer is not None and not writer[0]
                origin = finding.origin
                places = [(origin.file, origin.line)] if is_in_a_graph else places_of(stack)
                self.verdicts.report(wording.of_a_statistic(origin, name, places))
