"""Builds the contenders for a case, checks their results, and times them in turn."""

import ctypes
import os
import statistics
import time
import types
from functools import partial

import torch
from torch.utils._pytree import tree_leaves
from workloads import WORK

import fusepass


def fresh(fn):
    """A copy with its own code object, so that contenders share no Dynamo cache."""
    return types.FunctionType(fn.__code__.replace(), fn.__globals__, None, None, fn.__closure__)


def torch_step(fn, inputs, train):
    if not train:
        return partial(fn, *inputs)
    leaves = [x for x in inputs if x.requires_grad]
    seed = []

    def step():
        out = fn(*inputs)
        seed[:] = seed or [
            torch.rand(out.shape, generator=torch.Generator().manual_seed(0)).to(out) + 0.5
        ]
        return out, torch.autograd.grad(out, leaves, seed)

    return step


def jax_step(work, inputs, case):
    """None if JAX is not installed or has no spelling of this work."""
    try:
        import jax
        import jax.scipy.special
    except ImportError:
        return None
    if work.jax is None or case.dtype != "float32":
        return None
    fn, arrays = work.jax(jax), [jax.numpy.asarray(x.detach().numpy()) for x in inputs]
    if case.train:
        shape = jax.eval_shape(fn, *arrays).shape
        arrays.append(
            jax.numpy.asarray(torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.5)
        )
        forward = fn

        def fn(*args):
            out, pullback = jax.vjp(forward, *args[:-1])
            return out, [pullback(args[-1])[i] for i in work.trained]

    jitted = jax.jit(fn)
    return lambda: jax.block_until_ready(jitted(*arrays))


def liger_step(case, inputs):
    """Liger-Kernel's version of the same loss, if it is installed."""
    try:
        from liger_kernel.transformers import LigerJSD, LigerKLDIVLoss, LigerSoftmax
    except ImportError:
        return None
    kl, jsd = LigerKLDIVLoss(reduction="batchmean"), LigerJSD(beta=0.5)
    fn = {
        "distillation": lambda s, t: kl((s / 2).log_softmax(-1), (t / 2).softmax(-1)) * 4,
        "Jensen-Shannon": lambda a, b: jsd(a.log_softmax(-1), b.log_softmax(-1)),
        "softmax": LigerSoftmax(),
    }.get(case.name)
    return fn and torch_step(fn, inputs, case.train)


def floor_step(inputs, results):
    """Moves as many bytes as the inputs and results hold, with no allocation."""
    moved = sum(t.nbytes for t in (*inputs, *results))
    source = torch.ones(max(moved // 8, 1), device=inputs[0].device)
    return partial(torch.empty_like(source).copy_, source)


def contenders(case, device):
    work, inputs = WORK[case.name], case.inputs(device)
    steps = {
        "eager": torch_step(work.fn, inputs, case.train),
        "inductor": torch_step(torch.compile(fresh(work.fn), dynamic=False), inputs, case.train),
        "fusepass": torch_step(
            torch.compile(fresh(work.fn), backend=fusepass.backend, dynamic=False),
            inputs,
            case.train,
        ),
    }
    # XLA's thread pool is fixed at start-up, and is given one thread.
    if device == "cpu" and not case.all_threads:
        steps["jax"] = jax_step(work, inputs, case)
    if device == "cuda":
        steps["liger"] = liger_step(case, inputs)
    steps = {name: step for name, step in steps.items() if step}
    results = check(case, work, inputs, steps)
    if case.name == "sieve" and device == "cpu" and case.dtype == "float32":
        steps["read once, write twice"] = sieve_loop(inputs[0])
    return steps | {"copy": floor_step(inputs, results)}


def sieve_loop(x):
    """The least that a sieve can do, as a C++ loop, with buffers allocated as fusepass does."""
    from torch._inductor.codecache import CppCodeCache

    from fusepass.kernels import huge_pages

    source = """extern "C" void loop(const float* __restrict x, float* __restrict a,
                                     float* __restrict b, long n) {
        _Pragma("omp simd") for (long i = 0; i < n; ++i) a[i] = x[i], b[i] = -x[i];
    }"""
    loop = CppCodeCache.load(source, device_type="cpu").loop
    loop.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long]

    def step():
        a, b = (huge_pages.advise(torch.empty_like(x)) for _ in range(2))
        loop(x.data_ptr(), a.data_ptr(), b.data_ptr(), x.numel())
        return a, b

    return step


def check(case, work, inputs, steps):
    """Every contender must agree with float64 before it is timed."""
    wide = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in inputs
    ]
    want = tree_leaves(torch_step(work.fn, wide, case.train)())
    tolerance = 2e-4 if case.dtype == "float32" else 5e-2
    for name, step in steps.items():
        results = [
            torch.from_dlpack(r) if name == "jax" else r.detach() for r in tree_leaves(step())
        ]
        for got, exact in zip(results, want, strict=True):
            error = (got - exact.detach()).abs().max() / exact.detach().abs().max()
            if not error <= tolerance:
                raise SystemExit(f"{name} is wrong on {case}: relative error {error:.1e}")
    return results


def milliseconds(step, device):
    if device == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)
    start = time.perf_counter()
    step()
    return (time.perf_counter() - start) * 1e3


def interleaved_medians(steps, device, seconds):
    """Each turn is a burst whose second half counts, when the cache holds its own data."""
    samples = {name: [] for name in steps}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, samples.values())) < 7:
        for name, step in steps.items():
            burst = [milliseconds(step, device)]
            while len(burst) < 12 and sum(burst) < 40:
                burst.append(milliseconds(step, device))
            samples[name] += burst[len(burst) // 2 :]
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_megabytes(step, device):
    """The most memory that torch's allocator holds during a step, beyond the inputs."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak / 2**20
