"""Losses over a vocabulary, forward and backward, under fusepass and under stock Inductor.

python benchmarks/losses.py logits   from the logits
python benchmarks/losses.py head     from hidden states, so with the output layer
python benchmarks/losses.py memory   the same at 1x, 4x and 10x the tokens
python benchmarks/losses.py chunks   the same for several values of fusepass.chunk_mb
python benchmarks/losses.py plain    layer and cross-entropy with no padding, at two widths, beside
                                     F.linear_cross_entropy and three times the fastest product

Names of losses may follow the first two. It uses a GPU if there is one, in bfloat16, and otherwise
one thread in float32. `plain` may be followed by `bfloat16` and `all-threads`.
"""

import statistics
import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import measure
import row_losses
import torch
import torch.nn.functional as F

from fusepass.kernels.rows import matmuls, tiled

IS_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if IS_GPU else ("cpu", torch.float32)
WORDS, WIDTH = (128256, 2048) if IS_GPU else (50257, 128)
TOKENS = {"logits": 4096 if IS_GPU else 32, "head": 8192 if IS_GPU else 1024}
PLAIN_SIZES = [(8192, 768), (8192, 2048)] if IS_GPU else [(1024, 128), (2048, 768)]
ALL_THREADS = torch.get_num_threads()


def step(loss, tokens, has_head, **settings):
    torch.manual_seed(0)
    y, a = (x.to(DEVICE) for x in row_losses.inputs(2, tokens // 2)[2:])
    shapes = [(2, tokens // 2, WIDTH), (WORDS, WIDTH)] if has_head else [(2, tokens // 2, WORDS)]
    student, teacher = (
        [
            torch.randn(s, device=DEVICE, dtype=DTYPE) / (WIDTH**0.25 if has_head else 0.5)
            for s in shapes
        ]
        for _ in range(2)
    )

    def work(student, teacher):
        z, t = (F.linear(*given) if has_head else given[0] for given in (student, teacher))
        result = loss(z.float(), t.float(), y, a)
        return (
            result[0] + sum(x.sum() * 1e-9 for x in result[1:])
            if isinstance(result, tuple)
            else result
        )

    leaves = [x.requires_grad_() for x in student]
    compiled = torch.compile(measure.fresh(work), dynamic=False, **settings)
    return lambda: torch.autograd.grad(compiled(leaves, teacher), leaves)


def race(steps, unchecked=None):
    """{name: (ms, MB)}, once each of `steps` agrees with the first."""
    first, *others = (run() for run in steps.values())
    for ours, theirs in (pair for other in others for pair in zip(other, first, strict=True)):
        assert (ours - theirs).norm() <= (2e-2 if ours.itemsize == 2 else 1e-4) * theirs.norm()
    steps = steps | (unchecked or {})
    times = measure.interleaved_medians(steps, DEVICE, seconds=2)
    return {name: (times[name], measure.peak_megabytes(run, DEVICE)) for name, run in steps.items()}


def table(kind):
    print("| Loss | Inductor, ms | fusepass, ms | Speed-up | Peak MB |\n|---|---|---|---|---|")
    ratios = []
    for loss in (x for x in row_losses.LOSSES if x.__name__ in sys.argv[2:] or not sys.argv[2:]):
        torch.compiler.reset()
        backends = ("inductor", "fusepass")
        steps = {b: step(loss, TOKENS[kind], kind == "head", backend=b) for b in backends}
        (stock, stock_mb), (ours, mb) = race(steps).values()
        ratios.append(stock / ours)
        cells = f"{stock:.4g} | {ours:.4g} | **{stock / ours:.2f}x** | {stock_mb:.0f} / {mb:.0f}"
        print(f"| {loss.__name__.replace('_', ' ')} | {cells} |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x.")


def memory():
    print("| Tokens | Inductor, MB | fusepass, MB |\n|---|---|---|")
    for tokens in (TOKENS["head"] // 2, 2 * TOKENS["head"], 5 * TOKENS["head"]):
        steps = [step(row_losses.causal, tokens, True, backend=b) for b in ("inductor", "fusepass")]
        stock, ours = (run() and measure.peak_megabytes(run, DEVICE) for run in steps)
        print(f"| {tokens} | {stock:.0f} | {ours:.0f} |", flush=True)


def chunks():
    sizes = [mb * (8 if IS_GPU else 1) for mb in (4, 16, 32, 64, 128)]
    options = {mb: {"fusepass.chunk_mb": mb} for mb in sizes}
    steps = {
        mb: step(row_losses.causal, TOKENS["head"], True, backend="fusepass", options=options[mb])
        for mb in sizes
    }
    for mb, (ms, peak) in race(steps).items():
        print(f"chunk_mb {mb}: {ms:.4g} ms, {peak:.0f} MB")


def fastest_product(hidden, weight):
    """The fastest way that we know to do as many multiplications as the layer. It may be any of the
    three products by any library, whole or as repeats of one block that stays in the cache.
    """

    def onednn(x, w):
        return torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], "")

    def ways(h, w):
        z, total = matmuls.logits_buffer(w, len(h)).normal_(), torch.zeros_like(w)
        for module in [matmuls] if IS_GPU else [matmuls, tiled]:
            yield partial(module.write_logits, z, h, w, None)
            yield partial(module.hidden_gradient, z, w)
            yield partial(module.add_weight_gradient, total, z, h)
        if not IS_GPU and torch.backends.mkldnn.is_available():
            yield partial(onednn, h, w)
            yield partial(onednn, z.contiguous(), w.t().contiguous())

    def best_time(run):
        return min(measure.milliseconds(run, DEVICE) for _ in range(3))

    def repeated(run, count):
        for _ in range(count):
            run()

    # 50,257 is 29 times 1,733.
    blocks = [(hidden, weight)] + [(hidden[:512], weight[: WORDS // 29])] * (not IS_GPU)
    timed = []
    for h, w in blocks:
        count = len(hidden) * len(weight) // (len(h) * len(w))
        timed += [(count * best_time(run), partial(repeated, run, count)) for run in ways(h, w)]
    return min(timed, key=lambda pair: pair[0])[1]


def plain_steps(hidden, weight, labels):
    def work(h, w):
        return F.cross_entropy(F.linear(h, w).float(), labels)

    def chunked(h, w):
        return F.linear_cross_entropy(h, w, labels, options=torch.nn.LinearCrossEntropyOptions())

    losses = {
        name: torch.compile(measure.fresh(work), dynamic=False, backend=name.lower())
        for name in ("Inductor", "fusepass")
    }
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        losses["chunked"] = chunked
    leaves = [x.detach().requires_grad_() for x in (hidden, weight)]
    return {
        name: lambda loss=loss: torch.autograd.grad(loss(*leaves), leaves)
        for name, loss in losses.items()
    }


def plain():
    dtype = torch.bfloat16 if "bfloat16" in sys.argv else DTYPE
    torch.set_num_threads(ALL_THREADS if "all-threads" in sys.argv else 1)
    print(
        "| Tokens x width | Inductor, ms / MB | `F.linear_cross_entropy`, chunked | fusepass "
        "| Speed-up | Three fastest products, ms | fusepass over those |\n" + "|---" * 7 + "|"
    )
    for tokens, width in PLAIN_SIZES:
        torch.manual_seed(0)
        hidden, weight = (
            torch.randn(n, width, device=DEVICE, dtype=dtype) / width**0.25 for n in (tokens, WORDS)
        )
        steps = plain_steps(hidden, weight, torch.randint(WORDS, (tokens,), device=DEVICE))
        found = race(steps, {"product": fastest_product(hidden, weight)})
        stock, ours, floor = found["Inductor"][0], found["fusepass"][0], 3 * found["product"][0]
        cells = [
            "{:,.0f} / {:,.0f}".format(*found[name]) if name in found else "not in this torch"
            for name in ("Inductor", "chunked", "fusepass")
        ]
        cells += [f"**{stock / ours:.2f}x**", f"{floor:,.0f}", f"{ours / floor:.2f}"]
        print(f"| {tokens:,} x {width:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    commands = {"memory": memory, "chunks": chunks, "plain": plain}
    commands |= {k: lambda k=k: table(k) for k in TOKENS}
    commands.get("".join(sys.argv[1:2]), lambda: sys.exit(__doc__))()
