"""What `fusepass.watch()` adds to uncompiled training steps, beside torch's anomaly mode.

python benchmarks/watching.py [NAME ...]   distilgpt2 is downloaded
"""

import ctypes
import statistics
import sys
import time
import warnings
from contextlib import nullcontext

import measure
import torch
import torch.nn.functional as F
from networks import resnet18
from torch import nn

import fusepass

WAYS = {"plain": nullcontext, "watch": fusepass.watch, "anomaly": torch.autograd.detect_anomaly}
MOST, ROUNDS = 1.05, 14
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # glibc's


def distilgpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False).train()

    def loss():
        ids = torch.randint(50257, (2, 128))
        return model(input_ids=ids, labels=ids).loss

    return model, loss


def classifier(model, shape, classes):
    def loss():
        batch = torch.from_numpy(torch.randn(shape).numpy())  # as data comes, from outside torch
        return F.cross_entropy(model(batch), torch.randint(classes, shape[:1]))

    return model, loss


def mlp():
    hidden = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return classifier(nn.Sequential(*hidden, nn.Linear(256, 10)), (64, 784), 10)


MODELS = {"distilgpt2": distilgpt2, "mlp": mlp}
MODELS["resnet18"] = lambda: classifier(resnet18(), (16, 3, 224, 224), 1000)


def measured(name):
    """Each turn is a few steps in one block. The first, which sets the watch up, is dropped."""
    model, loss = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def turn(way, count):
        with WAYS[way]():
            ends = [(step(), time.perf_counter())[1] for _ in range(count)]
        return [b - a for a, b in zip(ends, ends[1:], strict=False)]

    times = {way: [] for way in WAYS}
    for number in range(ROUNDS):
        for way in list(WAYS)[:: -1 if number % 2 else 1]:
            times[way] += turn(way, 50 if name == "mlp" else 2 if way == "anomaly" else 3)
    optimizer.zero_grad()
    held = sum(x.nbytes for x in model.parameters()) * 3 / 2**20  # with Adam's two moments
    peaks = {
        way: held + measure.peak_megabytes(lambda w=way: (turn(w, 3), optimizer.zero_grad()), "cpu")
        for way in WAYS
    }
    return {way: (statistics.median(times[way]), peaks[way]) for way in WAYS}


if __name__ == "__main__":
    if sys.platform == "linux":  # Page faults would vary a step by 15%, so freed memory is kept.
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    warnings.filterwarnings("ignore", "Anomaly")
    too_costly = []
    for name in sys.argv[1:] or MODELS:
        (seconds, peak), *others = measured(name).values()
        ratios = [(t / seconds, memory / peak) for t, memory in others]
        texts = (
            f"{way} {t:.3f}x and {m:.3f}x" for way, (t, m) in zip([*WAYS][1:], ratios, strict=True)
        )
        print(f"{name}: {seconds * 1e3:.1f} ms and {peak:.0f} MB;", ", ".join(texts), flush=True)
        too_costly += [name] if name != "mlp" and max(ratios[0]) > MOST else []
    sys.exit(f"The watch costs over 5% for {', '.join(too_costly)}." if too_costly else None)
