"""Asks Linux for huge pages under a large buffer. Faulting it in 4 KB at a time can take several
times as long as the kernel that fills it. Generated wrappers import this module by name.
"""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

# glibc maps buffers of this size afresh each time. Smaller ones share the heap, where huge pages
# slowed a whole model's training step.
SMALLEST_BUFFER = 32 << 20
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@cache
def _madvise() -> Callable[[int, int, int], int] | None:
    """None unless the system hands out huge pages on request."""
    try:
        if not hasattr(mmap, "MADV_HUGEPAGE") or "[madvise]" not in _SETTING.read_text():
            return None
        function = ctypes.CDLL(None).madvise
    except (OSError, AttributeError):
        return None
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def is_available() -> bool:
    return _madvise() is not None


def advise(buffer: torch.Tensor) -> torch.Tensor:
    size, madvise = buffer.nbytes, _madvise()
    if madvise and size >= SMALLEST_BUFFER:
        # Only pages that lie wholly inside the buffer. Failure is harmless.
        skipped = -buffer.data_ptr() % mmap.PAGESIZE
        length = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        madvise(buffer.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)
    return buffer
