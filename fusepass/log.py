"""The logger, and warnings that are given once."""

import logging
import warnings

logger = logging.getLogger("fusepass")
_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"fusepass: {message}", RuntimeWarning, stacklevel=2)


def headline(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]
