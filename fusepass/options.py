"""Our own options, from `options=` and the environment, validated once."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Given = Mapping[str, Any] | None  # as passed to torch.compile
PREFIX = "fusepass."
_FLAGS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


@dataclass(frozen=True)
class Options:
    numerics: str = "stable"
    exclude: tuple[str, ...] = ()
    dump_dir: str | None = None
    huge_pages: bool = True
    disable: bool = False
    watch: str | None = None
    chunk_mb: float | None = None  # None leaves it to the device
    check: bool = True
    defer: bool = True
    kernels: bool = True

    @property
    def strict(self) -> bool:
        return self.numerics == "strict"


def parse_options(options: Given) -> tuple[Options, dict[str, Any]]:
    """Ours, and the rest for Inductor. A key in `options` overrides its environment variable."""
    if not isinstance(options, (Mapping, type(None))):
        raise TypeError(f"options must be a dict, got {type(options).__name__}")
    rest = dict(options or {})
    values: dict[str, Any] = {}
    for name, check in _CHECKS.items():
        variable = f"FUSEPASS_{name.upper()}"
        if PREFIX + name in rest:
            values[name] = check(rest.pop(PREFIX + name), PREFIX + name)
        elif os.environ.get(variable):
            values[name] = check(os.environ[variable], variable)
    for key in rest:
        if str(key).startswith("fusepass") or key in _CHECKS:
            accepted = ", ".join(PREFIX + name for name in _CHECKS)
            raise ValueError(f"unknown option {key!r}; fusepass accepts {accepted}")
    return Options(**values), rest


def is_disabled_by_environment() -> bool:
    return _FLAGS.get(os.environ.get("FUSEPASS_DISABLE", "").lower(), False)


def _numerics(value: object, label: str) -> object:
    if value not in ("stable", "strict"):
        raise ValueError(f"{label} must be 'stable' or 'strict', got {value!r}")
    return value


def _exclude(value: object, label: str) -> tuple[str, ...]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, (list, tuple, set, frozenset)):
        raise TypeError(f"{label} must be a list of families or rule names, got {value!r}")
    return tuple(sorted(set(map(str, names))))


def _dump_dir(value: object, label: str) -> str | None:
    if value is not None and not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{label} must be a path or None, got {value!r}")
    return os.fspath(value) if value else None


def _chunk_mb(value: Any, label: str) -> float:
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    raise ValueError(f"{label} must be a number of megabytes, or 0 for no chunks, got {value!r}")


def _watch(value: object, label: str) -> object:
    if value in ("raise", "warn"):
        return value
    if value is None or _FLAGS.get(str(value).lower()) is False:
        return None
    raise ValueError(f"{label} must be 'raise', 'warn' or 'off', got {value!r}")


def _flag(value: object, label: str) -> bool:
    if str(value).lower() not in _FLAGS:
        raise ValueError(f"{label} must be true or false (or 1 or 0), got {value!r}")
    return _FLAGS[str(value).lower()]


_CHECKS = {"numerics": _numerics, "exclude": _exclude, "dump_dir": _dump_dir, "huge_pages": _flag}
_CHECKS |= {"disable": _flag, "chunk_mb": _chunk_mb, "watch": _watch, "check": _flag}
_CHECKS |= {"defer": _flag, "kernels": _flag}
