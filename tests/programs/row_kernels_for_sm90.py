"""Prints, for each loss and phase, what its Triton kernel does with 128,256 bfloat16 logits."""

import json
import re

import torch
from helpers import evaluate, rewritten, unfused
from row_losses import LOSSES, inputs
from simulated_cuda import device, rows

from fusepass.kernels.rows import launching

device.describe_device()
found = {}


def inspect(schedule, phase, is_on_cpu):
    binary, spills = rows.compiled(schedule, phase, 128256)
    found[loss.__name__][phase] = {
        "sweeps": list(rows.sweeps(schedule, phase).values()),
        "exponentials": len(re.findall(r"math\.exp2 .*tensor<", binary.asm["ttir"])),
        "spills": spills,
        "is_vectorised": "ld.global.v4" in binary.asm["ptx"],
    }
    return unfused(schedule, phase, is_on_cpu)


launching.built = inspect
for loss in LOSSES:
    found[loss.__name__] = {}
    fn, _ = rewritten(lambda z, t, y, a, loss=loss: loss(z.float(), t.detach().float(), y, a))
    evaluate(fn, inputs(dtype=torch.bfloat16))
print(json.dumps(found))
