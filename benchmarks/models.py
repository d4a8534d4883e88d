"""Whole models under fusepass and stock Inductor. All but the first and last download distilgpt2.

python benchmarks/models.py networks  the time of a step of attention, a decoder and a CNN
python benchmarks/models.py parity    outputs, gradients and graph breaks
python benchmarks/models.py step      the time of a training step
python benchmarks/models.py watch     the cost of fusepass.watch, and a NaN planted at step 50
python benchmarks/models.py compile   cold compile time, also of a graph full of idioms
python benchmarks/models.py check     what the first-call check adds to that graph's cold compile
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import measure
import torch
from networks import networks
from torch._dynamo.utils import counters
from workloads import FORWARD, LOSSES, WORK, Case

import fusepass
from fusepass.diagnostics.float64 import InFloat64

BACKENDS = ("inductor", "fusepass")
COLD_RUNS = 2


def distilgpt2(checkpointed=False):
    from transformers import AutoModelForCausalLM

    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **no_dropout).train()
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def training_step(model, backend, autocast=False, dynamic=False):
    tokens = torch.randint(50257, (2, 64), generator=torch.Generator().manual_seed(0))
    compiled = torch.compile(model, backend=backend, dynamic=dynamic) if backend else model

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            output = compiled(input_ids=tokens, labels=tokens, use_cache=False)
        return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))

    return step


def parity():
    """Both backends are compared with float64, so stock's own error shows what rounding is."""
    with InFloat64():
        exact = flattened(*training_step(distilgpt2().double(), None)())
    for variant in ("plain", "autocast", "checkpointed", "dynamic"):
        model, results, breaks = distilgpt2(variant == "checkpointed"), {}, {}
        for backend in BACKENDS:
            torch.compiler.reset()
            counters.clear()
            step = training_step(model, backend, variant == "autocast", variant == "dynamic")
            results[backend] = flattened(*step())
            breaks[backend] = sum(counters["graph_break"].values())
        for name, truth in exact.items():
            stock, ours = ((results[b][name] - truth).norm() / truth.norm() for b in BACKENDS)
            print(f"{variant:13}{name:10} relative error: stock {stock:.1e}, fusepass {ours:.1e}")
            assert ours <= 2 * stock
        print(f"{variant:13}graph breaks: {breaks}")
        assert breaks["fusepass"] <= breaks["inductor"]


def flattened(logits, gradients):
    return {"logits": logits.detach(), "gradients": torch.cat([g.flatten() for g in gradients])}


def step():
    model = distilgpt2()
    steps = {backend: training_step(model, backend) for backend in BACKENDS}
    for warm_up in steps.values():
        warm_up()
    report("training step, ms", measure.interleaved_medians(steps, "cpu", seconds=60))


def network_steps(device="cpu"):
    ratios = []
    for name, network in networks(device).items():
        torch.compiler.reset()
        steps = {backend: network.step(backend) for backend in BACKENDS}
        torch.testing.assert_close(*(step() for step in steps.values()), rtol=1e-3, atol=1e-4)
        times = measure.interleaved_medians(steps, device, seconds=10)
        report(f"{name}, ms", times)
        ratios.append(times["inductor"] / times["fusepass"])
    if min(ratios) < 0.97:
        sys.exit(f"A model runs at {min(ratios):.2f}x the speed of stock.")


def watching(gm, inputs):
    return fusepass.backend(gm, inputs, options={"fusepass.watch": "raise"})


class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("variance", torch.ones(768))

    def forward(self, hidden):
        return hidden * self.variance.sqrt()


def watch():
    model, gain = distilgpt2(), Gain()
    model.transformer.h[3].mlp = torch.nn.Sequential(model.transformer.h[3].mlp, gain)
    makers = {name: network.step for name, network in networks("cpu").items()}
    for name, make in (makers | {"distilgpt2": partial(training_step, model)}).items():
        torch.compiler.reset()
        steps = {"plain": make("fusepass"), "watched": make(watching)}
        for warm_up in steps.values():
            warm_up()
        times = measure.interleaved_medians(steps, "cpu", 90 if name == "distilgpt2" else 25)
        print(f"{name}: {times['plain']:.1f} ms, watched {times['watched'] / times['plain']:.3f}x")
    try:
        for number in range(1, 61):
            gain.variance[5] = -1 if number == 50 else 1
            steps["watched"]()
    except fusepass.NonFiniteError as error:
        print(f"Step {number}: {error}")
    else:
        sys.exit("The planted NaN was missed.")


def idioms_step(backend):
    names = [*FORWARD, *LOSSES]
    inputs = [Case(name, (64, 512), train=True).inputs() for name in names]
    functions = [WORK[name].fn for name in names]

    def everything(inputs):
        results = [fn(*args) for fn, args in zip(functions, inputs, strict=True)]
        return sum(result.square().sum() for result in results)

    return lambda: torch.compile(everything, backend=backend)(inputs).backward()


def cold(work, backend):
    """Runs in a process of its own, with an empty cache."""
    first = training_step(distilgpt2(), backend) if work == "distilgpt2" else idioms_step(backend)
    start = time.perf_counter()
    first()
    print(time.perf_counter() - start)


def cold_seconds(work, backend, **variables):
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | variables | {"TORCHINDUCTOR_CACHE_DIR": cache}
        output = subprocess.check_output([sys.executable, __file__, "cold", work, backend], env=env)
    return float(output.split()[-1])


def compile_times():
    for work in ("distilgpt2", "idioms"):
        runs = [{b: cold_seconds(work, b) for b in BACKENDS} for _ in range(COLD_RUNS)]
        report(
            f"cold compile of {work}, s",
            {b: statistics.median(r[b] for r in runs) for b in BACKENDS},
        )


def check_cost():
    runs = [
        [cold_seconds("idioms", "fusepass", FUSEPASS_CHECK=flag) for flag in "01"] for _ in range(3)
    ]
    without, checked = map(statistics.median, zip(*runs, strict=True))
    print(f"cold compile: {without:.1f} s, with the check {checked / without:.3f}x")


def report(title, times):
    stock, ours = times["inductor"], times["fusepass"]
    print(f"{title}: stock {stock:.1f}, fusepass {ours:.1f}, ratio {ours / stock:.2f}")


if __name__ == "__main__":
    commands = {
        "networks": network_steps,
        "parity": parity,
        "step": step,
        "watch": watch,
        "compile": compile_times,
        "check": check_cost,
        "cold": cold,
    }
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
