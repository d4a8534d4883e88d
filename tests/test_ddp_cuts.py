"""Graphs that are rewritten whole, and then cut as DDP cuts them. One process is enough."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches
from idioms import noise
from oracle import cuts
from torch._dynamo.backends.distributed import DDPOptimizer

import fusepass

pytestmark = pytest.mark.usefixtures("no_row_kernels")


def test_generated_programs_in_pieces():
    counts = Counter()
    assert not list(filter(None, (cuts.breach(seed, counts) for seed in [*range(8), 25, 116, 266])))
    assert counts["pieces"] > 30


def test_a_view_keeps_its_gradient_beside_a_parameter_that_is_read_under_no_grad(graphs):
    def loss(x, w, scale):
        whole = F.linear(x, w)
        part = whole[:, :-1]
        with torch.no_grad():
            factor = torch.mul(x.sum(), scale)
        return (part * factor).sum() + whole.exp().sum().log()

    def gradient(fn):
        w, scale = torch.nn.Parameter(noise(4, 3, seed=1)), torch.nn.Parameter(torch.ones(()))
        return torch.autograd.grad(fn(noise(2, 2, 3), w, scale), w)

    optimizer = DDPOptimizer(1, fusepass.backend.prepared, first_bucket_cap=1)
    assert_matches(gradient(torch.compile(loss, backend=optimizer.compile_fn)), gradient(loss))


def test_an_operand_of_a_loss_and_a_later_write_to_it_share_a_piece(graphs):
    def step(x, first, head, teacher, last):
        targets = F.linear(x, teacher).softmax(-1)
        each = F.cross_entropy(F.linear(F.linear(x, first), head), targets, reduction="none")
        other = F.linear(x, last).sum()
        teacher.mul_(0.5)
        return each.prod() + other

    first, head, last = (torch.nn.Parameter(noise(n, 8)) for n in (8, 300, 4))
    options = {"fusepass.chunk_mb": 0.004}
    backend = torch._TorchCompileWrapper(fusepass.backend.prepared, None, options, None)
    compiled = torch.compile(step, backend=DDPOptimizer(1, backend, first_bucket_cap=1).compile_fn)
    compiled(noise(12, 8), first, head, noise(300, 8, seed=1), last)
    (piece,) = (gm.code for gm in graphs if "_head_program" in gm.code)
    assert ".mul_(" in piece
