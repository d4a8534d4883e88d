"""Finds the tensor behind an error by which a library refuses a NaN, as `Categorical` does."""

import linecache
import re
import traceback
from types import CodeType

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusepass.graph import source
from fusepass.nonfinite.tape import has_nan_or_inf, is_readable
from fusepass.reporting.places import in_library

_ERRORS = (ValueError, RuntimeError, AssertionError)
_ABOUT_NAN = re.compile(
    r"(?i)\bnans?\b|\binf\b|isnan|isinf|finite|between 0 and 1|positive.definite|converge|"
    r"invalid values"
)


def may_be_about_nan(error: BaseException) -> bool:
    """By its message, or by the test of a bare `assert`. Any other error is left as it is."""
    if not isinstance(error, _ERRORS) or isinstance(error, torch.OutOfMemoryError):
        return False
    frames = list(traceback.walk_tb(error.__traceback__))[-1:]
    lines = [linecache.getline(frame.f_code.co_filename, line) for frame, line in frames]
    return any(map(_ABOUT_NAN.search, [str(error), *(x for x in lines if "assert" in x)]))


def refused_tensors(error: BaseException) -> list[Tensor]:
    """Those of the innermost frame that has a bad one, as far out as the user's own code. NaNs come
    first, since an infinity may be a mask's.
    """
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        variables = tree_leaves(list(frame.f_locals.values()))
        if bad := [x for x in variables if is_readable(x) and has_nan_or_inf(x)]:
            return [x for x in bad if x.isnan().any()] or bad
        file = frame.f_code.co_filename
        if not (source.is_machinery(file) or in_library(file)):
            break
    return []


def stack_of(error: BaseException) -> list[tuple[CodeType, int]]:
    """Innermost first, with the offset of each frame's instruction."""
    stack, at = [], error.__traceback__
    while at is not None:
        stack.append((at.tb_frame.f_code, at.tb_lasti))
        at = at.tb_next
    return stack[::-1]
