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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("chunk_mb", [0, 1 / 64])
def test_cuda_graphs_hold_row_programs_and_heads(chunk_mb, dtype):
    def loss(x, w, y):
        return torch.nn.functional.cross_entropy((x @ w.T).float(), y)

    counters.clear()
    options = {"fusepass.chunk_mb": chunk_mb, "triton.cudagraphs": True}
    fn = torch.compile(loss, backend="fusepass", options=options)
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        given = [noise(40, 16, seed=seed), noise(1000, 16) / 4, torch.arange(40) * 7 - 100]
        given[2].clamp_(min=0)[::5] = -100
        got, want = (evaluate(f, given, dtype, "cuda") for f in (fn, loss))
        assert_matches(got, want, *(2e-2, 1e-3) if dtype == torch.bfloat16 else ())
    assert not counters["inductor"]["cudagraph_skips"]


def test_cuda_online_row_loss():
    def kl_div(t, s):
        return torch.nn.functional.kl_div(s.log_softmax(-1), t.softmax(-1), reduction="sum")

    teacher, student = noise(512, 20011, seed=1) * 3, noise(512, 20011, seed=2) * 3
    teacher[:, :9000] = student[:, :5000] = -INF
    got = evaluate(torch.compile(kl_div, backend="fusepass"), [teacher, student], device="cuda")
    want = evaluate(lambda t, s: divergence(t, s).sum(), [teacher, student], torch.float64, "cuda")
    assert_matches(got, want, atol=1e-5)
