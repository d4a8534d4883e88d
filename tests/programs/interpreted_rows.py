"""Runs the Triton kernels of row programs in the interpreter, against float64 and the oracle."""

import os
import warnings

os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, assert_matches, evaluate, rewritten
from idioms import divergence
from oracle import rows, shards
from row_losses import LOSSES, distillation, inputs
from simulated_cuda import interpreter

from fusepass._torch import fakes
from fusepass.kernels.rows import launching, operators, triton

interpreter.complete()
fakes.is_on_cpu = lambda _: False
warnings.filterwarnings("error", "fusepass")  # so that a kernel which fails cannot fall back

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


def head(h, w, b, y):
    """An odd vocabulary, so the chunk is padded. The comparison is made in bfloat16."""
    z = F.linear(h, w, b)
    is_high = (z.detach() / 3).bfloat16() > 0.1
    return F.cross_entropy(z, y) + (is_high * z.softmax(-1)).sum(-1).log2().mean()


torch.manual_seed(0)
given = [*map(torch.randn, [(7, 4), (301, 4), (301,)]), torch.tensor([3, -100] + [300] * 5)]
want = evaluate(head, given, torch.float64)
assert_matches(evaluate(rewritten(head, chunk_mb=0.004)[0], given), want, atol=1e-5)


def ranks(z):
    return z.logsumexp(-1) + z.max(-1).values, z.argmin(-1), *z.topk(2)


given = [torch.randn(3, 4500)]
assert_matches(evaluate(rewritten(ranks)[0], given), evaluate(ranks, given, torch.float64))

# A wrong constant in the emitter is caught on the first call, whose result is right all the same.
triton.LOG2_OF_E = 1.44
launching.built.cache_clear(), operators.supervisor_for.cache_clear()
with pytest.warns(RuntimeWarning, match="differed from the code that it replaced"):
    got = evaluate(rewritten(distillation)[0], inputs())
assert_matches(got, evaluate(distillation, inputs(), torch.float64), atol=1e-5)
