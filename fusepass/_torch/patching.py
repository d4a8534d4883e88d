"""Wrapping a private attribute of torch, or leaving it alone if it is not what we expect."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from fusepass.log import warn_once

Original = Callable[..., Any]


@dataclass(eq=False)
class Patch:
    """One feature's hooks, each "module:attribute.path" with its wrapper.

    A wrapper gets the original first. Its other named parameters state the signature that it was
    written for, so they carry torch's names.
    """

    feature: str
    wrappers: dict[str, Callable[..., Any]]
    is_tried: bool = False
    problem: str | None = None

    def install(self) -> bool:
        """Installs all the hooks, or else none of them and warns once."""
        if not self.is_tried:
            self.is_tried = True
            try:
                found = [(*_resolve(path, w), w) for path, w in self.wrappers.items()]
            except (ImportError, AttributeError, TypeError) as error:
                self.problem = str(error)
                warn_once(self.feature, f"the feature '{self.feature}' is off: {error}")
            else:
                for owner, name, wrapper in found:
                    _wrap(owner, name, wrapper)
        return self.problem is None


def _resolve(path: str, wrapper: Callable[..., Any]) -> tuple[Any, str]:
    module, attributes = path.split(":")
    owner = importlib.import_module(module)
    *parents, name = attributes.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    have, has_more = _positional(getattr(owner, name))
    (_, *want), takes_more = _positional(wrapper)
    fits = have[: len(want)] == want and (takes_more or len(have) == len(want))
    if not fits and not (has_more and have == want[: len(have)]):
        raise TypeError(f"{attributes} takes ({', '.join(have)}), not ({', '.join(want)})")
    return owner, name


def _positional(function: Callable[..., Any]) -> tuple[list[str], bool]:
    """The names of the positional parameters, and whether *args follows them."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names, any(p.kind == p.VAR_POSITIONAL for p in parameters)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(patched) if is_static else patched)
