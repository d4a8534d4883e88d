"""One call of a torch function on deferred tensors, during which its operators may be put off."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fusepass._torch import autograd, storages
from fusepass.deferred.memory import Memory
from fusepass.deferred.recipes import Recipe
from fusepass.deferred.states import JUST_RECORDED, State

Wrap = Callable[[Tensor, State], Tensor]  # makes a deferred tensor on a plain one's storage
_open = threading.local()


@dataclass
class Recording:
    touched: dict[State, Tensor] = field(default_factory=dict)  # the deferred tensors that it gave
    created: set[Memory] = field(default_factory=set)
    private: list[Tensor] = field(default_factory=list)  # results that nobody else can write to
    _copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def own(self, x: Tensor) -> Tensor:
        """A copy that nobody can write to, and through which a gradient reaches the original.
        Version counters would not do, since they miss writes through `.data`.
        """
        is_private = autograd.memory_of(x) in map(autograd.memory_of, self.private)
        if is_private and not x.is_inference():
            return x
        key = (id(x), autograd.version_of(x))
        if key not in self._copies:
            self._copies[key] = (x, _copy_of(x))  # Holding x keeps its id from being used again.
        return self._copies[key][1]

    def new_tensor(self, like: Tensor, device: torch.device, wrap: Wrap) -> tuple[Tensor, State]:
        state = State(Memory(storages.hollow(like, device)), frozenset())
        self.created.add(state.memory)
        return wrap(state.memory.plain, state), state

    def note(self, x: Tensor, state: State, recipe: Recipe | None, has_gradient: bool) -> None:
        state.set_recipe(recipe)
        state.node = JUST_RECORDED if has_gradient and torch.is_grad_enabled() else None
        self.touched[state] = x


def _copy_of(x: Tensor) -> Tensor:
    """Of a mask that was expanded, only its distinct elements. It is never an inference tensor,
    since a later loss may have to save it.
    """
    for dim in range(x.ndim):
        if x.stride(dim) == 0 and x.size(dim) > 1 and not x.requires_grad:
            x = x.narrow(dim, 0, 1)
    has_gradient = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradient):
        return x.clone()


def open_recording() -> Recording | None:
    return getattr(_open, "call", None)


@contextmanager
def recording() -> Iterator[Recording]:
    outer, call = open_recording(), Recording()
    _open.call = call
    try:
        yield call
    finally:
        _open.call = outer
        with storages.without_subclass_functions():
            for state, x in call.touched.items():
                state.note_recorded(x)
