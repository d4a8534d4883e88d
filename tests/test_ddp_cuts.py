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
    assert not list(filter(None, (cuts.breach(seed, counts) for seed in [*range(8), 25, 116])))
    assert counts["pieces"] > 30


def test_a_view_keeps_its_gradient_over_a_cut_inside_no_grad(graphs):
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
    assert len(graphs) == 2
