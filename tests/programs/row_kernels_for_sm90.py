"""Prints what the Triton kernels do with 128,256 bfloat16 logits, for each loss and phase, and how
many variants a head over 50,257 words compiles as its token count changes.
"""

import json
import re
from collections import defaultdict

import torch
import torch.nn.functional as F
from helpers import evaluate, rewritten, unfused
from row_losses import LOSSES, inputs
from simulated_cuda import device, rows

from fusepass._torch import fakes
from fusepass.kernels.rows import launching

device.describe_device()
fakes.is_on_cpu = lambda _: False
launches = defaultdict(dict)


def built(schedule, phase, is_on_cpu):
    def launch(given, others):
        binary = rows.compiled(schedule, phase, [*given, *others])
        launches[phase][binary.hash] = schedule, binary
        return unfused(schedule, phase, is_on_cpu)(given, others)

    return launch


def described(phase):
    variants = launches.pop(phase)
    schedule, binary = next(iter(variants.values()))
    registers, spills = rows.usage(binary)
    return {
        "variants": len(variants),
        "sweeps": list(rows.sweeps(schedule, phase).values()),
        "exponentials": len(re.findall(r"math\.exp2 .*tensor<", binary.asm["ttir"])),
        "registers": registers,
        "spills": spills,
        "vector loads": binary.asm["ptx"].count("ld.global.v4"),
        "vector stores": binary.asm["ptx"].count("st.global.v4"),
    }


launching.built = built
found = {}
for loss in LOSSES:
    fn, _ = rewritten(
        lambda z, t, y, a, loss=loss: loss(z.float(), t.detach().float(), y, a), check=False
    )
    evaluate(fn, inputs(2, 2, 128256, torch.bfloat16))
    found[loss.__name__] = {phase: described(phase) for phase in ("forward", "backward")}


def head(h, w, t, y):
    z = F.linear(h, w).float()
    return F.cross_entropy(z, y) + (t.detach().float().softmax(-1) * z).sum()


fn, _ = rewritten(head, dynamic=True, chunk_mb=0.5)
for tokens in (17, 2, 16, 11):
    h, w, t = (torch.randn(s).bfloat16() for s in [(tokens, 4), (50257, 4), (tokens, 50257)])
    evaluate(fn, [h, w, t, torch.arange(tokens)])
found["head"] = {phase: described(phase) for phase in ("forward", "backward")}
print(json.dumps(found))
