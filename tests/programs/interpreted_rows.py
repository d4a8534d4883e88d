"""Runs the Triton kernels of row programs in the interpreter, against float64 and the oracle."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
from helpers import INF, assert_matches, evaluate, rewritten
from idioms import divergence
from oracle import rows, shards
from row_losses import LOSSES, distillation, inputs
from simulated_cuda import interpreter

from fusepass._torch import fakes
from fusepass.kernels.rows import launching

interpreter.complete()
fakes.is_on_cpu = lambda _: False
launching.aten = None  # so that a kernel which fails cannot fall back
launching.built = lambda schedule, phase, _: launching._triton(schedule, phase)

for loss in LOSSES:
    got = evaluate(rewritten(loss)[0], inputs())
    assert_matches(got, evaluate(loss, inputs(), torch.float64), atol=1e-5)

z, t, y, a = inputs(1, 3, 20011)
t[0, 0, :9000] = z[0, 0, :5000] = -INF
t[0, 1, :9000] = torch.finfo(t.dtype).min / 4
t[0, 2] += torch.linspace(0, 150, t.size(-1))
for dtype in (torch.float32, torch.bfloat16):
    given = [z.to(dtype), t.to(dtype), y, a]
    fn, _ = rewritten(lambda z, t, y, a: distillation(z.float(), t.float(), y, a))
    want = evaluate(lambda z, t, *_: divergence(t / 2, z / 2).sum(), given, torch.float64)
    assert_matches(evaluate(fn, given), want, max(2e-5, torch.finfo(dtype).eps), 1e-5)

for seed in range(200, 206):
    assert not (found := list(shards.as_graphs(rows.generate(seed)))), found[0]
