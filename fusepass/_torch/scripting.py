"""TorchScript's hook for compiling a stand-in. Using it imports nothing of TorchScript."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def scripted_as(stand_in: Callable[..., Any]) -> Callable[[F], F]:
    def attach(function: F) -> F:
        function.__prepare_scriptable__ = lambda: stand_in  # type: ignore[attr-defined]
        return function

    return attach
