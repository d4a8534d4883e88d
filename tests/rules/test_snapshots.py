"""Rewritten graphs as text. EXPECTTEST_ACCEPT=1 updates them."""

import torch
from expecttest import assert_expected_inline
from helpers import rewritten

from fusepass.graph import printing


def graph_of(fn):
    compiled, record = rewritten(fn)
    compiled(*(torch.rand(2, 3, requires_grad=True) for _ in range(2)))
    return printing.as_python([n for n in record.graphs[0].graph.nodes if n.op.startswith("call")])


def test_guarded_xlogy():
    assert_expected_inline(
        graph_of(lambda x, y: x * torch.where(x == 0, 0, y.log())),
        """x * torch.log(torch.where(x == 0, 1.0, y))""",
    )


def test_clamped_logit():
    assert_expected_inline(
        graph_of(lambda x, _: ((p := x.clamp(0.25, 0.75)) / (1 - p)).log()),
        """fusepass.logit(x.clamp(0.25, 0.75))""",
    )


def test_sieve():
    assert_expected_inline(
        graph_of(lambda x, y: (x.where(y > 0, 0), x.masked_fill(y > 0, 0))),
        """\
sieve_default = fusepass.sieve(x, y > 0, 0)
sieve_default[0]
sieve_default[1]""",
    )


def test_where():
    assert_expected_inline(
        graph_of(lambda x, y: torch.where(x > 0, x.sqrt(), y)),
        """\
gt = x > 0
torch.where(gt, torch.where(gt, x, x.detach()).sqrt(), y)""",
    )


def test_masked_sum():
    assert_expected_inline(
        graph_of(lambda x, y: x[y > 0].sqrt().sum()),
        """\
flatten = (y > 0).flatten(0, 1)
flatten_1 = x.flatten(0, 1)
gate = torch.where(flatten, flatten_1, flatten_1.detach())
invert = ~(gate == 0)
where_1 = torch.where(invert, 0.0, (gate.detach() - gate) * invert.to(torch.float32))
where = torch.where(flatten, torch.where(invert, gate, gate.detach()).sqrt() - where_1, 0)
where.sum([-1], False, dtype=torch.float32)""",
    )
