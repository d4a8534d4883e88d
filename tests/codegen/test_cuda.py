"""What needs a real GPU. The rest of the suite runs there too, through the `device` fixture."""

import pytest
import torch
from helpers import INF, assert_matches, evaluate
from idioms import PQ, divergence, noise, scattered
from torch._dynamo.utils import counters

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_cuda_graphs_hold_masked_code():
    counters.clear()
    fn = torch.compile(scattered, backend="fusepass", mode="reduce-overhead")
    for scale in (1, 2, 3, 4):  # warm-up, recording and replays
        torch.compiler.cudagraph_mark_step_begin()
        inputs = [x * scale for x in PQ]
        assert_matches(evaluate(fn, inputs, device="cuda"), evaluate(scattered, inputs))
    assert not counters["inductor"]["cudagraph_skips"] and not counters["graph_break"]


def test_cuda_online_row_loss():
    def kl_div(t, s):
        return torch.nn.functional.kl_div(s.log_softmax(-1), t.softmax(-1), reduction="sum")

    teacher, student = noise(512, 20011, seed=1) * 3, noise(512, 20011, seed=2) * 3
    teacher[:, :9000] = student[:, :5000] = -INF
    got = evaluate(torch.compile(kl_div, backend="fusepass"), [teacher, student], device="cuda")
    want = evaluate(lambda t, s: divergence(t, s).sum(), [teacher, student], torch.float64, "cuda")
    assert_matches(got, want, atol=1e-5)
