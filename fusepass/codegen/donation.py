"""Keeps the backward from writing over a saved tensor that it still reads through another.

AOTAutograd donates a saved tensor to the backward, as scratch memory, if it aliases no input and no
output. It does not ask whether it aliases another saved tensor, and Inductor takes the inputs of a
graph to be distinct. So where a matrix and its diagonal, a row or a slice are both saved, stock
writes the gradient into the matrix while it reads the view.
"""

from collections import Counter
from typing import Any

import torch

from fusepass._torch import autograd
from fusepass._torch.patching import Original, Patch
from fusepass.codegen.cpp import settings


def _donated(
    original: Original, fw_ins: Any, user_fw_outs: Any, bw_outs: Any, saved_tensors: Any
) -> list[int]:
    offered: list[int] = original(fw_ins, user_fw_outs, bw_outs, saved_tensors)
    if settings() is None:
        return offered
    memories = {
        index: autograd.memory_of(tensor)
        for index, tensor in enumerate(saved_tensors)
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    }
    holders = Counter(memories.values())
    return [index for index in offered if index in memories and holders[memories[index]] == 1]


SAFE_DONATION = Patch(
    "safe donation",
    {"torch._functorch._aot_autograd.graph_compile:collect_fw_donated_buffer_idxs": _donated},
)
