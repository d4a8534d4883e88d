"""Idioms and generated losses on DTensors, with placements that are drawn at random.

The judges are those of plain tensors: a wrapper cuts the inputs up and puts the results together.
A case counts only if eager DTensors give what plain tensors give.
"""

import random
import warnings
from collections import Counter

import torch
import torch.distributed as dist
from helpers import Rewriter, assert_matches, evaluate
from idioms import IDIOMS
from ranks import whole
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.experimental import implicit_replication

from fusepass import log
from oracle import rows
from oracle.loss_judge import LossJudge
from oracle.losses import CHUNK_MB

_BY_COLUMN = {"x": -1, "y": -1, "allowed": -1, "soft": -1}
_BY_COLUMN |= dict.fromkeys(["w", "u", "b", "bias", "classes"], 0)
_HAS_NO_ROWS = {"w", "u", "b", "bias", "classes", "temperature"}


def on_a_mesh(fn, mesh, placements):
    """A function of plain tensors, which are the same on each rank."""

    def spread(x, wanted):
        x = DTensor.from_local(x.clone(), mesh, [Replicate()] * mesh.ndim, run_check=False)
        return x.redistribute(mesh, wanted)

    def call(*inputs):
        results = fn(*map(spread, inputs, placements))
        return list(map(whole, results if isinstance(results, (list, tuple)) else [results]))

    return call


def _any_placements(draw, mesh, inputs):
    """Most inputs are cut alike, as those of a real program are."""
    usual = [draw.choice([0, -1, -1, None]) for _ in range(mesh.ndim)]
    usual[1:] = [None if dim == usual[0] else dim for dim in usual[1:]]

    def placement(x, dim):
        dim = draw.choice([0, -1, None]) if draw.random() < 0.1 else dim
        return Replicate() if dim is None or not x.ndim or x.size(dim) < 2 else Shard(dim % x.ndim)

    return [[placement(x, dim) for dim in usual] for x in inputs]


def _loss_placements(draw, mesh, inputs):
    cuts = draw.choice([["columns"], ["columns"], ["rows"]]) + [None] * (mesh.ndim - 1)
    cuts = draw.choice([["rows", "columns"], cuts, cuts[::-1]]) if mesh.ndim == 2 else cuts

    def placement(name, x, cut):
        if cut == "columns" and name in _BY_COLUMN and draw.random() < 0.9:
            return Shard(_BY_COLUMN[name] % x.ndim)
        is_cut = cut == "rows" and name not in _HAS_NO_ROWS and x.ndim and len(x) > 1
        return Shard(0) if is_cut else Replicate()

    return [[placement(name, x, cut) for cut in cuts] for name, x in inputs.items()]


def _torch_agrees(run, fn, spread):
    """DTensor lacks some operators, and has wrong results for others."""
    try:
        assert_matches(run(spread(fn)), run(fn), rtol=2e-2, atol=1e-4)
        torch.compiler.reset()
        run(spread(torch.compile(fn, backend="eager")))
    except Exception:
        return False
    return True


def _idiom(draw, mesh, record, compiled):
    idiom = draw.choice(IDIOMS)
    placements = _any_placements(draw, mesh, idiom.inputs)

    def run(fn):
        return evaluate(fn, idiom.inputs)

    def spread(fn):
        return on_a_mesh(fn, mesh, placements)

    def objections():
        got, eager = run(spread(compiled(idiom.fn))), run(idiom.fn)
        want = evaluate(idiom.reference, idiom.inputs, torch.float64)
        if record.misses or not record.rules:  # Each element is then repaired or as it was.
            same = [
                g.isclose(e) | ~(g.isfinite() | e.isfinite())
                for g, e in zip(got, eager, strict=True)
            ]
            want = [
                w.double().where(~s, g.double()) for g, w, s in zip(got, want, same, strict=True)
            ]
        assert_matches(got, want, atol=idiom.atol)
        return []

    return f"{idiom} on {placements}", _torch_agrees(run, idiom.fn, spread) and objections


def _loss(draw, mesh, record, compiled):
    loss = rows.generate(draw.randrange(1 << 20))
    placements, judge = _loss_placements(draw, mesh, loss.inputs), LossJudge(loss)
    record.options |= {"fusepass.numerics": loss.numerics, "fusepass.chunk_mb": CHUNK_MB}

    def run(fn):
        found = judge.run(fn, loss.arguments())
        return [found[name].detach() for name in judge.eager]

    def spread(fn):
        return on_a_mesh(fn, mesh, placements)

    def objections():
        got = judge.run(spread(compiled(judge.fn)), loss.arguments())
        found = judge.breaches(got, loss.numerics == "strict", record.misses)
        is_refused = "DTensor" in record.reasons
        return [each for each in found if not (is_refused and "a repair is missing" in each)]

    return f"{loss}\non {placements}", _torch_agrees(run, judge.fn, spread) and objections


def breach(seed, mesh, counts, through_inductor=False):
    draw, record = random.Random(seed), Rewriter()

    def compiled(fn):
        torch.compiler.reset()
        ours = torch.compile(fn, backend=record.__call__)
        real = torch.compile(fn, backend="fusepass", options=record.options)
        # The run of the rewritten graph tells which repairs are withheld.
        return (lambda *x: (ours(*x), real(*x))[1]) if through_inductor else ours

    log._warned.clear()
    with implicit_replication(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "fusepass")
        case, objections = (_loss if seed % 2 else _idiom)(draw, mesh, record, compiled)
        try:
            found = objections() if objections else []
        except Exception as error:
            found = [f"raised {' '.join(repr(error).split()):.600}"]
    counts.update(record.rules & {"rows.program", "rows.head"})
    counts.update(judged=bool(objections), rewritten=bool(record.rules), failures=bool(found))
    counts.update(refused="DTensor" in record.reasons)
    return found and f"seed {seed}: {case}\n{found[0]} {sorted(record.rules)} {record.reasons}"


def judge(seeds, shape, through_inductor=False):
    """Each rank calls this. The first prints the objections, and then the counts."""
    mesh, counts = init_device_mesh("cpu", shape), Counter()
    for seed in seeds:
        found = breach(seed, mesh, counts, through_inductor)
        if found and dist.get_rank() == 0:
            print(found, end="\n\n", flush=True)
    if dist.get_rank() == 0:
        print(dict(counts), flush=True)
    assert not counts["failures"]
    return counts
