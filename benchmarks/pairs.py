"""Losses over all pairs, forward and backward, under fusepass and under stock Inductor.

python benchmarks/pairs.py time [WIDTH [LOSS ...]]   6,144 pairs on one thread, or 32,768 on a GPU
python benchmarks/pairs.py memory                    CLIP's peak at 8,192 to 32,768 pairs
"""

import statistics
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import measure
import pair_losses
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COUNT = 32768 if DEVICE == "cuda" else 6144
# These two join the sets, so their matrices have four times as many elements.
DOUBLED = (pair_losses.simclr, pair_losses.nt_xent_by_hand)


def step(loss, count, width, backend):
    *leaves, classes = pair_losses.inputs(count, width, DEVICE)
    leaves = [x.requires_grad_() for x in leaves]
    compiled = torch.compile(measure.fresh(loss), backend=backend, dynamic=False)
    return lambda: torch.autograd.grad(compiled(*leaves, classes), leaves)


def table(width="64", *names):
    print("| Loss | Inductor, ms | fusepass, ms | Speed-up | Peak MB |\n|---|---|---|---|---|")
    ratios = []
    for loss in (x for x in pair_losses.LOSSES if x.__name__ in names or not names):
        torch.compiler.reset()
        count = COUNT // 2 if loss in DOUBLED else COUNT
        steps = {name: step(loss, count, int(width), name) for name in ("inductor", "fusepass")}
        for theirs, ours in zip(*(run() for run in steps.values()), strict=True):
            assert (ours - theirs).norm() <= 1e-2 * theirs.norm()
        stock, ours = measure.interleaved_medians(steps, DEVICE, seconds=0).values()
        peaks = " / ".join(f"{measure.peak_megabytes(run, DEVICE):.0f}" for run in steps.values())
        ratios.append(stock / ours)
        name = loss.__name__.replace("_", " ")
        print(
            f"| {name} | {stock:.0f} | {ours:.0f} | **{stock / ours:.2f}x** | {peaks} |", flush=True
        )
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x.")


def memory():
    print("| Pairs | The matrix, MB | fusepass, MB |\n|---|---|---|")
    for count in (8192, 16384, 32768):
        run = step(pair_losses.clip, count, 64, "fusepass")
        peak = run() and measure.peak_megabytes(run, DEVICE)
        print(f"| {count} | {count * count * 4 / 2**20:.0f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    commands = {"time": table, "memory": memory}
    commands.get("".join(sys.argv[1:2]), lambda *_: sys.exit(__doc__))(*sys.argv[2:])
