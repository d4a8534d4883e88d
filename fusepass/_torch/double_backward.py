"""Adds a note to torch's errors about a double backward, for chosen graphs only.

AOTAutograd makes one autograd.Function for each graph, so changing that class affects no other.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import Function
from torch.utils._pytree import tree_leaves

_ABOUT_IT = ("support double backward", "create_graph=False")


@contextmanager
def noted(note: str) -> Iterator[None]:
    """The graphs that are compiled inside get the note."""
    earlier = set(Function.__subclasses__())
    yield
    for function in set(Function.__subclasses__()) - earlier:
        if function.__name__ == "CompiledFunction":
            _add_note(function, note, is_first=True)


def _add_note(function: Any, note: str, is_first: bool) -> None:
    original: Callable[..., Any] = function.backward

    def backward(*args: Any) -> Any:
        if is_first and not torch.is_grad_enabled():
            return original(*args)
        try:
            gradients = original(*args)
        except RuntimeError as error:
            if any(text in str(error) for text in _ABOUT_IT) and note not in str(error):
                error.args = (f"{error}\n{note}",)  # Python 3.10 has no add_note.
            raise
        # Each backward with create_graph=True makes one more class, whose own backward raises.
        nodes = (getattr(x, "grad_fn", None) for x in tree_leaves(gradients))
        for second in {getattr(node, "_forward_cls", None) for node in nodes}:
            if getattr(second, "__name__", None) == "CompiledFunctionBackward":
                _add_note(second, note, is_first=False)
        return gradients

    function.backward = staticmethod(backward)
