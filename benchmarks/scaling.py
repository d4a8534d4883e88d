"""How the time to rewrite, and the rewritten graph, grow with the graph. Nothing is compiled."""

import time

import torch
import torch.nn.functional as F

from fusepass.engine.rewriting import rewrite_module
from fusepass.options import Options
from fusepass.rules.context import Surroundings


def idioms(x, repeats):
    """Ten nodes a repeat."""
    for _ in range(repeats):
        e = x.exp()
        p = e / e.sum(-1, keepdim=True)
        x = (p * p.log()).sigmoid().log() * 2 + x.sin()
    return x


def guards(x, repeats):
    for _ in range(repeats):
        x = torch.where(x > 0, x.sqrt(), x * 0.5)
    return x


def heads(x, repeats):
    """A loss with that many chunked output layers."""
    weight, labels = x.repeat(75, 1), torch.arange(16)
    return sum(
        F.cross_entropy(F.linear(x.repeat(4, 1) + i, weight), labels) for i in range(repeats)
    )


def measure(program, repeats):
    """(nodes before, nodes after, seconds)"""
    found = []

    def backend(gm, inputs):
        before, start = len(gm.graph.nodes), time.process_time()
        rewrite_module(gm, Options(chunk_mb=0.005), Surroundings(runs_kernels=True))
        found.extend([before, len(gm.graph.nodes), time.process_time() - start])
        return lambda *_: inputs[:1]

    torch.compiler.reset()
    x = torch.randn(4, 4, requires_grad=True)
    torch.compile(program, backend=backend, fullgraph=True)(x, repeats)
    return tuple(found)


if __name__ == "__main__":
    measure(idioms, 1)
    print("| Graph | Nodes before | Nodes after | Seconds |\n|---|---|---|---|")
    for program, counts in (idioms, (100, 1000)), (guards, (100, 1000)), (heads, (8, 32, 128)):
        for repeats in counts:
            before, after, seconds = measure(program, repeats)
            print(f"| {repeats} x {program.__name__} | {before} | {after} | {seconds:.1f} |")
