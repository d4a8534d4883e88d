"""How the time to rewrite, and the rewritten graph, grow with the graph. Nothing is compiled."""

import time

import torch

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


def measure(program, repeats):
    """(nodes before, nodes after, seconds)"""
    found = []

    def backend(gm, inputs):
        before, start = len(gm.graph.nodes), time.process_time()
        rewrite_module(gm, Options(), Surroundings())
        found.extend([before, len(gm.graph.nodes), time.process_time() - start])
        return gm.forward

    torch.compiler.reset()
    x = torch.randn(4, 4, requires_grad=True)
    torch.compile(program, backend=backend, fullgraph=True)(x, repeats)
    return tuple(found)


if __name__ == "__main__":
    measure(idioms, 1)
    print("| Graph | Nodes before | Nodes after | Seconds |\n|---|---|---|---|")
    for program in (idioms, guards):
        for repeats in (100, 1000):
            before, after, seconds = measure(program, repeats)
            print(f"| {repeats} x {program.__name__} | {before} | {after} | {seconds:.1f} |")
