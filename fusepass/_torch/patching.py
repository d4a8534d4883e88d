"""Wrapping a private attribute of torch, and carrying on when it is not there."""

import importlib
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from fusepass.context import warn_once

# Whether each feature's hooks were found. `fusepass doctor` shows it.
features: dict[str, bool] = {}


def install(feature: str, wrappers: dict[str, Callable[..., Any]]) -> bool:
    """Route each "module:attribute.path" through its wrapper, which gets the original first.

    All or none: if this torch lacks one of them, the feature is off, with one warning.
    """
    if feature not in features:
        try:
            found = [(*_resolve(path), wrapper) for path, wrapper in wrappers.items()]
        except (ImportError, AttributeError) as error:
            features[feature] = False
            warn_once(
                feature, f"the feature '{feature}' is off, as this torch lacks a hook: {error}"
            )
        else:
            features[feature] = True
            for owner, name, wrapper in found:
                _wrap(owner, name, wrapper)
    return features[feature]


def _resolve(path: str) -> tuple[Any, str]:
    module, attributes = path.split(":")
    owner = importlib.import_module(module)
    *parents, name = attributes.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    getattr(owner, name)
    return owner, name


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(patched) if is_static else patched)
