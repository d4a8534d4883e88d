"""Idioms and generated losses, in graphs that DDP's optimizer cuts at random places.

A layer may stand anywhere in a model's code, so a bucket may end before any call. The judges are
those of whole graphs.
"""

import operator
import random
from unittest import mock

import torch
from helpers import Rewriter, assert_matches, evaluate
from idioms import IDIOMS
from torch._dynamo.backends.distributed import DDPOptimizer

import fusepass
from fusepass._torch import inductor
from oracle import rows
from oracle.loss_judge import LossJudge
from oracle.losses import CHUNK_MB


class _CutsAnywhere(DDPOptimizer):
    def __init__(self, backend, draw):
        super().__init__(1, backend, first_bucket_cap=1)
        self.draw, self.chance = draw, draw.choice([0.1, 0.4])

    def add_param_args(self, bucket, node):
        """No layer stands between a tuple and its items, or a value and the detach that we add."""
        follows_at_once = node.target in (operator.getitem, "detach")
        bucket.size += not follows_at_once and self.draw.random() < self.chance


def _in_pieces(fn, draw, counts, options):
    def traced(piece, inputs, *_):
        counts["pieces"] += 1
        return inductor.traced_only(piece, inputs)

    def run(*inputs):
        with mock.patch.object(inductor, "compile_graph", traced):
            return compiled(*inputs)

    torch.compiler.reset()
    backend = torch._TorchCompileWrapper(fusepass.backend.prepared, None, options, None)
    compiled = torch.compile(fn, backend=_CutsAnywhere(backend, draw).compile_fn)
    return run


def breach(seed, counts):
    draw = random.Random(seed)
    if seed % 2 == 0:
        idiom = draw.choice(IDIOMS)
        got = evaluate(_in_pieces(idiom.fn, draw, counts, {}), idiom.inputs)
        want = evaluate(idiom.reference, idiom.inputs, torch.float64)
        try:
            return assert_matches(got, want, atol=idiom.atol)
        except AssertionError as error:
            return f"seed {seed}: {idiom}\n{error}"
    loss = rows.generate(seed)
    if "inference_mode" in str(loss):  # Torch cannot always cut such a graph.
        return None
    judge, record = LossJudge(loss), Rewriter()
    record.options |= {"fusepass.numerics": loss.numerics, "fusepass.chunk_mb": CHUNK_MB}
    # The whole graph tells which repairs are withheld.
    judge.run(torch.compile(judge.fn, backend=record.__call__), loss.arguments())
    got = judge.run(_in_pieces(judge.fn, draw, counts, record.options), loss.arguments())
    found = list(judge.breaches(got, loss.numerics == "strict", record.misses))
    return found and f"{loss}\n{found[0]} {sorted(record.rules)}"
