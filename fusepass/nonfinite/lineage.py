"""Which operation made each tensor, and which read it. No elements are kept, but for a spectrum."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from fusepass._torch import autograd
from fusepass.graph.source import Place
from fusepass.graph.walking import walk

# The position of the singular values or eigenvalues among each decomposition's results.
_SPECTRA = {"linalg_svd": 1, "linalg_eigh": 0, "linalg_eig": 0}


@dataclass(eq=False)
class Step:
    """A view has the step of its base. A tensor from before the recording has one with no name."""

    name: str = ""
    sources: Sequence["Step"] = ()  # of its tensor operands, in order
    numbers: Sequence[float] = ()
    dtype: torch.dtype | None = None
    stack: Sequence[Place] = ()
    spectrum: Tensor | None = None
    readers: list["Step"] = field(default_factory=list)  # in the forward

    def behind(self, is_transparent: Callable[["Step"], bool]) -> Iterator["Step"]:
        """This step, and those that reach it through transparent ones."""
        return walk([self], lambda step: step.sources if is_transparent(step) else (), None)

    def ahead(self, is_transparent: Callable[["Step"], bool]) -> Iterator["Step"]:
        """Its readers, with each transparent one replaced by its own."""
        found = walk(self.readers, lambda step: step.readers if is_transparent(step) else (), None)
        return (step for step in found if not is_transparent(step))


class Lineage:
    def __init__(self) -> None:
        # The weak reference keeps a storage's address from being given to another.
        self._steps: dict[int, tuple[Step, StorageWeakRef]] = {}

    def of(self, tensor: Tensor) -> Step:
        if autograd.memory_of(tensor) not in self._steps:
            self._set(tensor, Step())
        return self._steps[autograd.memory_of(tensor)][0]

    def add(
        self,
        name: str,
        arguments: Any,
        operands: list[Tensor],
        results: list[Tensor],
        stack: Sequence[Place],
        is_backward: bool,
    ) -> Step:
        numbers = [x for x in tree_leaves(arguments) if type(x) in (int, float)]
        name = name.strip("_").removeprefix("special_")
        step = Step(name, list(map(self.of, operands)), numbers, results[0].dtype, stack)
        if name in _SPECTRA:
            step.spectrum = results[_SPECTRA[name]].detach()
        for source in () if is_backward else step.sources:
            source.readers.append(step)
        for x in results:
            is_whole = x.numel() * x.element_size() >= x.untyped_storage().nbytes()
            self._set(x, step if is_whole else Step())
        return step

    def _set(self, tensor: Tensor, step: Step) -> None:
        self._steps[autograd.memory_of(tensor)] = step, StorageWeakRef(tensor.untyped_storage())
