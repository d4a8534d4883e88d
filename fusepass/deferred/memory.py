"""The storage behind deferred tensors, and how it is made whole.

Each operator that was put off is a step, with copies of its ordinary operands. To make a storage
whole, the very same operators run in their first order. So this path needs no knowledge of what
they mean. Only if the user already holds elements from chunks are the recipes used, to round alike.
"""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from fusepass._torch import autograd, storages
from fusepass._torch.storages import Layout
from fusepass.deferred.layers import Layer
from fusepass.graph.walking import walk

_serials = itertools.count()


@dataclass(eq=False, frozen=True)
class Read:
    """An operand that is a view of what an earlier step left in its storage."""

    step: "Step"
    layout: Layout


@dataclass(eq=False, frozen=True)
class FewRows:
    """An operand that is a small part of the logits, and is computed without the rest."""

    compute: Callable[[], Tensor]


@dataclass(eq=False)
class Step:
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    memory: "weakref.ref[Memory]"
    like: Tensor | None  # the result on the meta device. None if it overwrites its first operand
    # The result as chunks give it, or None if the function's own rounding will do.
    in_chunks: Callable[[], Tensor | None]
    item: int | None = None  # which of several results it is
    layer: Layer | None = None  # if it is that layer's product
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def sources(self) -> list["Step"]:
        return [x.step for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Read)]


@dataclass(eq=False)
class Memory:
    """A deferred tensor and its views share one."""

    plain: Tensor  # on the storage, with the layout of its first tensor
    step: Step | None = None  # the last that wrote to it. None once it is whole
    # What each tensor on it means as rows of logits, for as long as that still holds.
    recipes: weakref.WeakKeyDictionary[Any, Any] = field(default_factory=weakref.WeakKeyDictionary)
    views: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # their states

    def write(self, function: Callable[..., Any], args: Any, kwargs: Any, **more: Any) -> None:
        like = None if self.step else torch.empty_like(self.plain, device="meta")
        self.step = Step(function, args, kwargs, weakref.ref(self), like, **more)
        self.recipes.clear()

    def make_whole(self, reason: str) -> None:
        """What it was computed from becomes whole too, if anybody still holds that."""
        if self.step is None:
            return
        steps = sorted(walk([self.step], lambda s: s.sources, None), key=lambda s: s.serial)
        last_reader = {source: step for step in steps for source in step.sources}
        results: dict[Step, Tensor] = {}
        for layer in filter(None, (step.layer for step in steps)):
            layer.note_whole(reason)
        with autograd.inside_an_operator(), torch.no_grad():
            for step in steps:
                results[step] = _run(step, results)
                for source in step.sources:
                    if last_reader[source] is step:
                        results.pop(source, None)
                if (memory := step.memory()) is not None and memory.step is step:
                    results[step] = memory._take(results[step])

    def _take(self, result: Tensor) -> Tensor:
        storages.fill(self.plain, result)
        self.step = None
        self.recipes.clear()
        return self.plain


def _run(step: Step, results: dict[Step, Tensor]) -> Tensor:
    """A tensor on a storage of its own, which holds the step's result where its views expect it."""

    def operand(x: Any) -> Any:
        if isinstance(x, FewRows):
            return x.compute()
        return x.layout.over(results[x.step]) if isinstance(x, Read) else x

    args, kwargs = tree_map(operand, (step.args, step.kwargs))
    result = step.in_chunks()
    if step.like is None:
        step.function(*args, **kwargs) if result is None else args[0].copy_(result)
        return results[step.args[0].step]
    if result is None:
        result = step.function(*args, **kwargs)
        result = result if step.item is None else result[step.item]
    is_alike = (Layout.of(result), result.dtype) == (Layout.of(step.like), step.like.dtype)
    if is_alike and result.untyped_storage().nbytes() == result.nbytes:
        return result
    return torch.empty_like(step.like, device=result.device).copy_(result)
