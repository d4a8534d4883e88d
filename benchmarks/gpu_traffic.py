"""Kernels launched, bytes moved and bytes saved, read off the code generated for an H100.

It needs a CUDA build of torch but no GPU: python benchmarks/gpu_traffic.py [--json]
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tools"))

import torch
from measure import fresh
from simulated_cuda import traffic
from workloads import GPU_TRAFFIC_CASES, WORK


def untouched_inputs(case):
    """No kernel runs, so only masks need contents."""
    work, inputs = WORK[case.name], []
    for index, make in enumerate(work.inputs):
        if make(1).is_floating_point():
            tensor = torch.empty(case.shape, dtype=getattr(torch, case.dtype))
            inputs.append(tensor.requires_grad_(case.train and index in work.trained))
        else:
            inputs.append(make(case.shape))
    return inputs


def measure(case):
    inputs, row = untouched_inputs(case), {"work": str(case)}
    for backend in ("inductor", "fusepass"):
        torch.compiler.reset()
        # With fullgraph, stock's boolean indexing is in the generated code, where it is counted.
        fn = torch.compile(fresh(WORK[case.name].fn), backend=backend, fullgraph=True)
        row[backend] = asdict(traffic.measure(fn, inputs))
    return row


def main():
    torch.manual_seed(0)
    traffic.install()
    rows = [measure(case) for case in GPU_TRAFFIC_CASES]
    if "--json" in sys.argv:
        print(json.dumps(rows))
        return
    print("| Work | Kernels | MB moved | MB saved for the backward |\n|---|---|---|---|")
    for row in rows:
        stock, ours = row["inductor"], row["fusepass"]
        cells = [row["work"], f"{stock['kernels']} / {ours['kernels']}"]
        cells += [f"{stock['moved'] / 2**20:.0f} / {ours['moved'] / 2**20:.0f}"]
        cells += [f"{stock['saved'] / 2**20:.2f} / {ours['saved'] / 2**20:.2f}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
