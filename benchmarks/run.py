"""Time eager, stock Inductor, fusepass and, where installed, JAX or Liger-Kernel.

python benchmarks/run.py [GROUP ...] [--match TEXT] [--device cuda] [--out FOLDER]
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false")
os.environ.setdefault("NPROC", "1")  # the size of XLA's thread pool
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Stock Inductor's cache would serve the loops of one vector width to another.
os.environ.setdefault(
    "TORCHINDUCTOR_CACHE_DIR",
    os.path.abspath("build/cache" + os.environ.get("ATEN_CPU_CAPABILITY", "")),
)
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler measures memory, silently

import measure
import torch
from workloads import CPU_GROUPS, CUDA_GROUPS

try:
    from tqdm import tqdm
except ImportError:  # GPU machines may be offline

    def tqdm(items, **_):
        return items


THP = "THP_MEM_ALLOC_ENABLE"


def run_case(group, case, device, seconds, all_threads):
    torch.compiler.reset()
    torch.set_num_threads(all_threads if case.all_threads or device == "cuda" else 1)
    steps = measure.contenders(case, device)
    times = measure.interleaved_medians(steps, device, seconds)
    peaks = {name: measure.peak_megabytes(steps[name], device) for name in ("inductor", "fusepass")}
    speedup = min(times["eager"], times["inductor"]) / times["fusepass"]
    return {
        "group": group,
        "label": str(case),
        **asdict(case),
        "ms": times,
        "peak_mb": peaks,
        "speedup": speedup,
    }


def add_stock_with_huge_pages(rows, arguments):
    """Torch reads the variable once, so this takes a second process."""
    large = [row for row in rows if row["group"] == "large"]
    if not large or THP in os.environ:
        return
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "large", "--match", arguments.match, "--out", folder]
        subprocess.run(command, env=os.environ | {THP: "1"}, check=True, capture_output=True)
        others = json.loads(Path(folder, "results.json").read_text())["rows"]
    for row, other in zip(large, others, strict=True):
        row["ms"]["inductor, THP"] = other["ms"]["inductor"]


def table(rows):
    names = list(dict.fromkeys(name for row in rows for name in row["ms"]))
    header = [
        "Work",
        *names,
        "Speed-up",
        "Against Inductor",
        "Share of copy speed",
        "Peak MB, Inductor / fusepass",
    ]
    lines = [header, ["---"] * len(header)]
    for row in rows:
        ms, peak = row["ms"], row["peak_mb"]
        lines.append(
            [
                row["label"],
                *(f"{ms[name]:.3g}" if name in ms else "" for name in names),
                f"**{row['speedup']:.2f}x**",
                f"{ms['inductor'] / ms['fusepass']:.2f}x",
                f"{ms['copy'] / ms['fusepass']:.0%}",
                f"{peak['inductor']:.1f} / {peak['fusepass']:.1f}",
            ]
        )
    mean = statistics.geometric_mean(row["speedup"] for row in rows)
    return (
        "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\nGeometric mean: {mean:.2f}x."
    )


def chart(rows, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return
    figure = Figure(figsize=(9, 1 + 0.21 * len(rows)), layout="constrained")
    axes = figure.subplots()
    groups = list(dict.fromkeys(row["group"] for row in rows))
    colours = [f"C{groups.index(row['group'])}" for row in rows]
    bars = axes.barh(range(len(rows)), [row["speedup"] - 1 for row in rows], left=1, color=colours)
    axes.bar_label(bars, [f"{row['speedup']:.2f}x" for row in rows], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["label"] for row in rows], fontsize=8)
    axes.set(
        xscale="log", ylim=(len(rows), -1), xlabel="speed-up over the better of eager and Inductor"
    )
    axes.set_xlim(
        min(0.8, *(row["speedup"] * 0.6 for row in rows)), 2 * max(row["speedup"] for row in rows)
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(CPU_GROUPS)} (default: all)")
    parser.add_argument("--match", default="", help="only work whose name contains this")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=2, help="timing budget for each case")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"))
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("No CUDA device is available, so there is nothing to time.")
    groups = CUDA_GROUPS if arguments.device == "cuda" else CPU_GROUPS
    if unknown := set(arguments.groups) - set(groups):
        parser.error(f"unknown group {unknown.pop()}; choose from {', '.join(groups)}")
    chosen = arguments.groups or list(groups)
    cases = [
        (group, case) for group in chosen for case in groups[group] if arguments.match in case.name
    ]
    threads = torch.get_num_threads()
    rows = [
        run_case(group, case, arguments.device, arguments.seconds, threads)
        for group, case in tqdm(cases, unit="case", disable=None)
    ]
    add_stock_with_huge_pages(rows, arguments)
    machine = {
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name()
        if arguments.device == "cuda"
        else platform.machine(),
        "isa": torch.backends.cpu.get_cpu_capability(),
        "threads": threads,
    }
    sections = {group: [row for row in rows if row["group"] == group] for group in chosen}
    text = "\n\n".join(f"### {group}\n\n{table(rows)}" for group, rows in sections.items() if rows)
    print(f"{machine}\nTimes are medians in milliseconds.\n\n{text}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "results.json").write_text(
        json.dumps({"machine": machine, "rows": rows}, indent=1)
    )
    (arguments.out / "results.md").write_text(text + "\n")
    if rows:
        chart(rows, arguments.out / "chart.png")


if __name__ == "__main__":
    main()
