"""From tests/: python -m oracle [--rows KERNELS] [--inductor | a kind of program] FIRST N"""

import argparse
import gc
import math
import time
import warnings
from collections import Counter

import torch
from helpers import unfused
from ranks import on_ranks

from fusepass._torch import inductor
from fusepass.kernels.rows import launching
from oracle import (
    cuts,
    losses,
    meshes,
    pairs,
    rows,
    scripts,
    second_order,
    sequences,
    shards,
    stock,
)
from oracle.programs import generate, in_one_graph

BATCH = 25


def failures_of_losses(seeds, options, fired):
    for loss in map(rows.generate, seeds):
        rules = set()
        run = losses.through_inductor if options.inductor else losses.as_graph
        try:
            found = losses.through(loss, options.backend) if options.backend else run(loss, rules)
        except Exception as error:
            found = [f"the judge raised {error!r:.300}"]
        fired.update(rules)
        if found:
            yield f"{loss}\n{found[0]} {sorted(rules)}"


def failures_of_programs(seeds, options, fired):
    programs = list(map(in_one_graph if options.inductor else generate, seeds))
    for batch in [programs] if options.inductor else [[program] for program in programs]:
        try:
            if options.inductor:
                yield from shards.through_inductor(batch)
            else:
                yield from list(shards.as_graphs(*batch))[:1]
        except Exception as error:
            yield f"{batch[0]}\nthis program or its batch raised {error!r:.600}"


def failures_at_second_order(seeds, options, fired):
    for program in map(second_order.generate, seeds):
        rules = set()
        try:
            found = next(second_order.breaches(program, rules), None)
        except Exception as error:
            found = f"this program or its judge raised {error!r:.600}"
        if found:
            yield f"{program}\n{found} {sorted(rules)}"


def failures_of_sequences(seeds, options, fired):
    for sequence in map(sequences.generate, seeds):
        try:
            found = sequences.breach(sequence, fired)
        except Exception as error:
            found = f"the judge raised {error!r:.300}"
        if found:
            yield f"{sequence}\n{found}"


def failures_of_pairs(seeds, options, fired):
    for loss in map(pairs.generate, seeds):
        try:
            found = pairs.breach(loss, fired)
        except Exception as error:
            found = f"this loss or its judge raised {error!r:.600}"
        if found:
            yield f"{loss}\n{found}"


def failures_in_pieces(seeds, options, fired):
    for seed in seeds:
        try:
            found = cuts.breach(seed, fired)
        except Exception as error:
            found = f"seed {seed} or its judge raised {error!r:.600}"
        if found:
            yield found


def failures_of_scripts(seeds, options, fired):
    for script in map(scripts.generate, seeds):
        if found := scripts.breach(script):
            yield f"{script}\n{found}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--rows", choices=["cpp", "unfused"], help="whole losses, on these kernels")
    parser.add_argument("--inductor", action="store_true", help="through the real backend")
    parser.add_argument("--backend", help="with --rows: tests the judge on another backend")
    parser.add_argument("--deferred", action="store_true", help="sequences on deferred logits")
    parser.add_argument("--pairs", action="store_true", help="losses over all pairs of two sets")
    parser.add_argument("--watch", action="store_true", help="training scripts under the watch")
    parser.add_argument("--second-order", action="store_true", help="gradients of gradients")
    parser.add_argument("--cuts", action="store_true", help="in graphs that DDP cuts at random")
    parser.add_argument("--mesh", help="on DTensors, over ranks in a shape such as 2 or 2x2")
    options = parser.parse_args()
    has_losses = options.pairs or options.mesh or options.cuts
    if options.rows == "unfused" or (has_losses and options.rows != "cpp"):
        launching.built = unfused
    if options.deferred and options.rows != "cpp":  # as on a machine with no compiler
        inductor.cpp_compiler = lambda: None
    warnings.filterwarnings("error", "fusepass")
    torch.set_num_threads(1)
    gc.freeze()
    gc.set_threshold(50_000)

    if options.mesh:
        shape = tuple(map(int, options.mesh.split("x")))
        seeds = range(options.first, options.first + options.count)
        return on_ranks(math.prod(shape), meshes.judge, seeds, shape, options.inductor)
    find = failures_of_losses if options.rows else failures_of_programs
    find = failures_of_sequences if options.deferred else find
    find = failures_of_pairs if options.pairs else find
    find = failures_in_pieces if options.cuts else find
    find = failures_of_scripts if options.watch else find
    find = failures_at_second_order if options.second_order else find
    failures, fired, began = 0, Counter(), time.perf_counter()
    end = options.first + options.count
    for start in range(options.first, end, BATCH):
        torch.compiler.reset()
        for failure in find(range(start, min(start + BATCH, end)), options, fired):
            failures += 1
            print(f"{failure}\n", flush=True)
    for name, count in stock.counts.most_common():
        print(f"excused {count} times, as a known difference of stock Inductor: {name}")
    counted = fired if options.deferred else ("rows.program", "rows.head", "pieces")
    fused = "".join(f"{fired[name]} {name}, " for name in counted if fired[name])
    print(
        f"{options.count} programs from seed {options.first}, "
        f"{(time.perf_counter() - began) / options.count:.2f} s each: "
        f"{fused}{failures} failures"
    )
    return 1 if failures else 0


raise SystemExit(main())
