"""Tells the user's own files from those of libraries."""

import os
import re
import sysconfig

_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\](.*)")
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def in_library(file: str) -> str | None:
    """The file's path within its installed package, or None if it is the user's."""
    if found := _INSTALLED.search(file):
        return found[1]
    return file.removeprefix(_STANDARD) if file.startswith(_STANDARD) else None


def short(file: str) -> str:
    return in_library(file) or file.removeprefix(os.getcwd() + os.sep)
