"""Output layers joined with their loss. The rows' kernels are tested elsewhere."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import NAN, assert_matches, evaluate, rewritten
from row_losses import LOSSES, causal, distillation, inputs, preference
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass.kernels.rows import chunks, launching

pytestmark = pytest.mark.usefixtures("no_row_kernels")
FOUR_ROWS = 4 * 301 * 4 / 2**20
OPTIONS = {"fusepass.chunk_mb": FOUR_ROWS}


def given(tokens=5):
    generator = torch.Generator().manual_seed(tokens)
    x, w, b = (torch.randn(s, generator=generator) for s in [(2, tokens, 8), (301, 8), (301,)])
    return [x, w / 2, b, *inputs(2, tokens)[1:]]


def headed(loss, layer=F.linear):
    return lambda x, w, b, t, y, a: loss(layer(x, w, b), t, y, a)


def summary(record):
    (found,) = (r.summary for r in record.rewrites if r.rule == "rows.head")
    return found


@pytest.mark.parametrize(
    "numerics, dynamic", [("stable", False), ("stable", True), ("strict", False)]
)
@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_is_right_and_recomputes_only_if_it_must(loss, numerics, dynamic, device):
    fn, record = rewritten(headed(loss), dynamic, numerics=numerics, chunk_mb=FOUR_ROWS)
    got = evaluate(fn, given(), device=device)
    assert_matches(got, evaluate(headed(loss), given(), torch.float64), atol=2e-5)
    assert ("recomputes" in summary(record)) == (loss is preference)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w, b: x @ w.T + b,
        lambda x, w, b: F.linear(x, weight=w.detach()) * 0.5,
        lambda x, w, b: F.linear(x.detach()[:, :, :4], w[:, 2:6], bias=b),
        lambda x, w, b: F.linear(x + w[:5], w),
        lambda x, w, b: torch.einsum("bth,vh->btv", x, w),
        lambda x, w, b: torch.einsum("hv, ...h -> ...v", w.t().contiguous(), x),
        lambda x, w, b: torch.addmm(b, x.view(-1, 8), w.t()).view(2, 5, -1),
    ],
)
def test_spellings_of_the_layer(layer):
    fn, record = rewritten(headed(causal, layer), chunk_mb=FOUR_ROWS)
    assert_matches(evaluate(fn, given()), evaluate(headed(causal, layer), given(), torch.float64))
    assert "in the forward" in summary(record)


def baseline(each):
    with torch.no_grad():
        return each.sum()


@pytest.mark.parametrize(
    "tail",
    [
        lambda each, a: each,
        lambda each, a: (each.mean(), each.square().mean()),
        lambda each, a: (each * each.detach().softmax(0)).sum(),
        lambda each, a: ((each - each.mean()) ** 2).sum(),
        lambda each, a: each.sum() / each.detach().sum() + each.mean(),
        lambda each, a: (each.view(2, 5) * a.softmax(1))[:, 1:].sum(1).mean().sqrt(),
        lambda each, a: each.topk(3).values.mean(),
        lambda each, a: (each[:, None] * each).mean(),
        lambda each, a: each.view(2, 5).sum(1).max(0).values,
        lambda each, a: each.view(5, 2).cumsum(1).min(dim=0)[0].sum(),
        lambda each, a: each.chunk(2)[0].mean() - 0.1 * each.split(5)[1].sum(),
        lambda each, a: (each * a.flatten().type_as(each).view_as(each)).sum(),
        lambda each, a: (each * a.flatten()).sum() + 3 * each.mean(),
        lambda each, a: (each * 2e-37).sum() * 1e35,
        lambda each, a: (each * ((each > 6).to(torch.uint8) - 1)).sum() / 255,
        lambda each, a: torch.where(each.bfloat16() >= each, each, 0).sum(),
        lambda each, a: each.sum() - 0.5 * baseline(each),
    ],
)
def test_any_tail_gets_the_right_gradient(tail):
    def loss(z, t, y, a):
        return tail(F.cross_entropy(z.flatten(0, 1), y.flatten(), reduction="none"), a)

    fn, record = rewritten(headed(loss), chunk_mb=FOUR_ROWS, check=False)
    assert_matches(evaluate(fn, given()), evaluate(headed(loss), given(), torch.float64), atol=2e-5)
    assert summary(record)


def test_token_losses_that_are_sliced_still_get_their_gradients_in_the_forward():
    def loss(z, t, y, a):
        return z.logsumexp(-1)[:, 2:].mean()

    fn, record = rewritten(headed(loss), chunk_mb=FOUR_ROWS)
    assert_matches(evaluate(fn, given()), evaluate(headed(loss), given(), torch.float64))
    assert "in the forward" in summary(record)


def mean_where(keep, x):
    return torch.where(keep, x, 0).sum() / keep.sum()


@pytest.mark.parametrize("numerics", ["stable", "strict"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda z, t, y, a: F.cross_entropy(z.flatten(0, 1), y.flatten() * 0 - 100),
        lambda z, t, y, a: mean_where(y > 999, z.logsumexp(-1)),
        lambda z, t, y, a: mean_where(t > 999, z.log_softmax(-1)),
        lambda z, t, y, a: (z.logsumexp(-1) * (w := a.detach() * 0)).sum() / w.sum(),
    ],
)
def test_a_mean_of_nothing_has_eagers_gradients(loss, numerics):
    fn, record = rewritten(headed(loss), chunk_mb=FOUR_ROWS, numerics=numerics)
    assert_matches(evaluate(fn, given()), evaluate(headed(loss), given()))
    assert "in the forward" in summary(record)


def test_a_nan_under_a_weight_of_zero_reaches_the_weights():
    def loss(z, t, y, a):
        return (z.logsumexp(-1) * a.detach()).sum()

    x, *rest, a = given()
    x[0, 1], a[0, 1] = NAN, 0
    got = evaluate(rewritten(headed(loss), chunk_mb=FOUR_ROWS)[0], [x, *rest, a])
    assert_matches(got, evaluate(headed(loss), [x, *rest, a]))


def peak_bytes(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = (e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize("tokens, words", [(48, "one chunk"), (160, "never exist whole")])
def test_a_half_weight_is_chunked_only_where_the_peak_falls(tokens, words, monkeypatch):
    def loss(h, w, y):
        return F.cross_entropy(F.linear(h, w), y)

    h, w = (torch.randn(n, 32).bfloat16().requires_grad_() for n in (tokens, 16384))
    (fn, record), y = rewritten(loss, chunk_mb=0.25), torch.arange(tokens)
    got, want = (evaluate(f, [h, w, y], d) for f, d in ((fn, None), (loss, torch.float64)))
    assert all((g - x).norm() < 2e-2 * x.norm() for g, x in zip(got, want, strict=True))
    # A real kernel allocates nothing, and the temporaries of ATen's evaluation would hide the peak.
    monkeypatch.setattr(launching, "built", lambda *_: lambda *_: 0)
    logits_and_gradient = (tokens + 32) * 16384 * 2
    # On a CPU with bfloat16 instructions, oneDNN adds a workspace of its own to each matmul.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        peak = peak_bytes(lambda: fn(h, w, y))
    assert peak < 1.02 * logits_and_gradient and words in summary(record)


def test_logits_that_are_smaller_than_a_half_weight_stay_whole():
    fn, record = rewritten(lambda h, w: F.linear(h, w).logsumexp(-1), chunk_mb=0.001)
    fn(torch.randn(4, 8).bfloat16(), torch.randn(300, 8).bfloat16().requires_grad_())
    assert "rows.head" not in record.rules and "gradient is larger still" in record.reasons


def test_a_loop_over_small_pieces_does_not_hold_a_weight_gradient_for_each():
    fn, record = rewritten(
        lambda h, w: sum(F.linear(x, w).logsumexp(-1).sum() for x in h.chunk(3)), chunk_mb=0.001
    )
    fn(torch.randn(12, 8), torch.randn(300, 8).requires_grad_())
    assert "rows.head" not in record.rules and "gradient is larger still" in record.reasons


def test_scores_that_another_loss_reads_are_not_said_to_be_returned():
    def loss(a, b):
        scores, partners = a @ b.T, torch.arange(len(a))
        return F.cross_entropy(scores, partners) + F.multi_margin_loss(scores.T, partners)

    fn, record = rewritten(loss, chunk_mb=0.1)
    fn(torch.randn(300, 4), torch.randn(300, 4))
    assert "multi_margin_loss needs them too" in record.reasons


def by_sequence(z, t, y, a):
    return z.logsumexp(-1).mean(-1).square().sum()


@pytest.mark.parametrize("loss, matmuls", [(distillation, 3), (by_sequence, 4), (None, 1)])
def test_the_matmuls_and_the_largest_tensor(loss, matmuls):
    x, w, b, t, y, a = given(40)
    fn, _ = rewritten(headed(loss or distillation), chunk_mb=FOUR_ROWS, exclude=["rows.discarded"])

    def step():
        with torch.set_grad_enabled(loss is not None):
            result = fn(x.requires_grad_(), w.requires_grad_(), b, t, y, a)
        if loss:
            result.backward()

    step()
    with torch.profiler.profile(with_flops=True, profile_memory=True) as profile:
        step()
    shapes = [e.input_shapes for e in profile.events() if "mm" in e.name]
    pairs = [[s for s in each if len(s) == 2] for each in shapes]
    work = sum(max(map(math.prod, p)) * min(n for s in p for n in s) for p in pairs)
    assert work == matmuls * 80 * 8 * 301
    assert max(e.self_cpu_memory_usage for e in profile.events()) <= w.nbytes


def test_a_new_token_count_does_not_recompile(graphs):
    fn = torch.compile(headed(causal), backend="fusepass", options=OPTIONS, dynamic=True)
    for tokens in (5, 11, 3):
        assert_matches(evaluate(fn, given(tokens)), evaluate(headed(causal), given(tokens)))
    assert len(graphs) == 1 and "_head_program" in graphs[0].code


@pytest.mark.parametrize("loss", [causal, preference])
def test_checkpointing_accumulation_and_a_retained_graph(loss, graphs):
    def step(*arguments):
        return checkpoint(headed(loss), *arguments, use_reentrant=False)

    found = []
    for fn in (torch.compile(step, backend="fusepass", options=OPTIONS), step):
        x, w, *rest = given()
        result = fn(x.requires_grad_(), w.requires_grad_(), *rest)
        result.backward(retain_graph=True)
        (result * 3).backward()
        found.append([result, x.grad, w.grad])
    assert_matches(*found, atol=1e-5)
    assert "_head_program" in graphs[0].print_readable(print_output=False)


def test_a_backward_gets_the_hidden_states_of_its_forward_from_a_checkpoint():
    def nearest(a, b, c, d, others):
        mixed = a * 0.9 + b * 0.7 + c * 0.3 + d * 1.1  # Inductor rounds it only for the backward.
        hidden = checkpoint(lambda x: (x.float() * 0.3).tanh(), mixed, use_reentrant=False)
        return (hidden @ others.T).amax(1).sum().square()

    *parts, others = torch.randn(5, 272, 16, generator=torch.Generator().manual_seed(0))
    operands = [*(x.bfloat16() for x in parts), others]
    fn = torch.compile(nearest, backend="fusepass", options={"fusepass.chunk_mb": 0.1})
    for ours, eager in zip(evaluate(fn, operands), evaluate(nearest, operands), strict=True):
        assert (ours - eager).norm() < 0.2 * eager.norm()  # A rounding may move a row's maximum.


def test_a_float16_gradient_waits_for_its_scale(graphs):
    def tiny(x, w, b, t, y, a):
        return (
            F.cross_entropy(F.linear(x, w).flatten(0, 1), y.flatten(), reduction="none") * 1e-6
        ).sum()

    def mixed(*arguments):
        with torch.autocast("cpu", torch.float16):
            return tiny(*arguments)

    compiled = torch.compile(mixed, backend="fusepass", options=OPTIONS)
    got = evaluate(lambda *arguments: compiled(*arguments) * 2**20, given())
    want = evaluate(lambda *arguments: tiny(*arguments) * 2**20, given(), torch.float64)
    assert "_head_program" in graphs[0].code
    for ours, exact in zip(got[:3], want, strict=False):
        assert (ours - exact).norm() <= 3e-3 * exact.norm()


@pytest.mark.parametrize("is_cpu", [True, False])
def test_a_nan_in_a_discarded_row_does_not_reach_the_weights(is_cpu, monkeypatch):
    monkeypatch.setattr(chunks.fakes, "is_on_cpu", lambda _: is_cpu)
    x, *rest = given()
    x[:, 0] = NAN
    got = evaluate(rewritten(headed(causal), chunk_mb=FOUR_ROWS)[0], [x, *rest])
    assert_matches(got, evaluate(headed(causal), [x.nan_to_num(), *rest]))


@pytest.mark.parametrize("tokens", [0, 5])
def test_no_tokens_and_no_labels(tokens):
    def loss(z, t, y, a):
        return F.cross_entropy(z.flatten(0, 1), y.flatten() * 0 - 100, reduction="sum")

    got = evaluate(rewritten(headed(loss), chunk_mb=FOUR_ROWS)[0], given(tokens))
    assert all((x == 0).all() for x in got)


def test_logits_that_are_returned_stay_whole_and_are_reported():
    def loss(z, t, y, a):
        return causal(z, t, y, a), z

    fn, record = rewritten(headed(loss), chunk_mb=1)
    assert_matches(evaluate(fn, given(900)), evaluate(headed(loss), given(900)), 1e-3, 1e-2)
    assert "rows.program" in record.rules and "rows.head" not in record.rules
    assert "2 MB of logits exist whole, because they are also returned" in record.reasons


@pytest.mark.parametrize("chunk_mb", [0, 1])
def test_small_logits_stay_whole_and_0_turns_it_off(chunk_mb):
    fn, record = rewritten(headed(causal), chunk_mb=chunk_mb)
    evaluate(fn, given(5 if chunk_mb else 900))
    assert "rows.program" in record.rules and "rows.head" not in record.rules and not record.misses


@pytest.mark.parametrize("value", [-1, "much", True, NAN, None])
def test_a_bad_chunk_size_is_a_clear_error(value):
    with pytest.raises(ValueError, match="chunk_mb must be a number of megabytes"):
        fusepass.explain(torch.sin, options={"fusepass.chunk_mb": value})(torch.ones(1))


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_keeps_the_head_and_stays_on():
    fn, record = rewritten(headed(distillation), chunk_mb=FOUR_ROWS)
    with torch.autograd.detect_anomaly():
        got = evaluate(fn, given())
        assert torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
    assert_matches(got, evaluate(headed(distillation), given(), torch.float64), atol=2e-5)
    assert "recomputes" not in summary(record) and not record.misses


def test_logits_that_are_compared_with_their_own_median_are_computed_once():
    def loss(z, t, y, a):
        return (z.softmax(-1) * (z == z.median(-1, keepdim=True).values)).sum(-1)

    fn, record = rewritten(headed(loss), chunk_mb=FOUR_ROWS)
    assert_matches(evaluate(fn, given()), evaluate(headed(loss), given(), torch.float64))
    assert "rows.head" not in record.rules and "median needs them too" in record.reasons


def written_through_the_loss(each):
    means = each.view(2, -1).mean(1)
    loss = means[0]
    loss *= 2
    return loss, means.detach().sum()


def written_behind_the_loss(each):
    sums = each.view(2, -1).sum(1)
    loss = sums[0]
    sums.detach().mul_(2)
    return loss * 2


def a_tiny_sum_under_a_root(each):
    return (-3 * each).exp().sum() ** (-1 / 3)


def a_tiny_sum_times_a_huge_number(each):
    return (-each - 30).exp().sum() * 1e16


def filled_in_float64(each):
    return torch.where(each > 6, each, torch.zeros((), dtype=torch.float64)).sum()


@pytest.mark.parametrize(
    "tail",
    [
        written_through_the_loss,
        written_behind_the_loss,
        a_tiny_sum_under_a_root,
        a_tiny_sum_times_a_huge_number,
        filled_in_float64,
    ],
)
def test_a_tail_that_cannot_be_repeated_early_leaves_the_gradients_to_the_backward(tail):
    def loss(z, t, y, a):
        return tail(F.cross_entropy(z.flatten(0, 1), y.flatten(), reduction="none"))

    fn, record = rewritten(headed(loss), chunk_mb=FOUR_ROWS)
    assert_matches(evaluate(fn, given()), evaluate(headed(loss), given(), torch.float64))
    assert "recomputes" in summary(record)


def test_a_detached_teacher_s_layer_takes_no_part_in_the_backward():
    def loss(x, w, b, t, y, a):
        frozen = w.detach().clone()
        teacher = F.linear(x, frozen).detach()
        found = (teacher.softmax(-1) * F.linear(x, w, b).log_softmax(-1)).sum()
        frozen.add_(1)
        return found

    want = evaluate(loss, given(), torch.float64)
    assert_matches(evaluate(rewritten(loss)[0], given()), want, atol=2e-5)


def test_a_head_whose_slopes_are_all_zero_gives_gradients_of_zero():
    loss = headed(lambda z, t, y, a: (z**0 * t.detach().softmax(-1)).sum())
    got = evaluate(rewritten(loss, chunk_mb=FOUR_ROWS)[0], given())
    assert_matches(got, evaluate(loss, given(), torch.float64))


def test_the_twin_of_a_divergence_has_the_gradient_of_a_trained_target():
    def loss(z, t, y, a):
        return F.kl_div(z.log_softmax(-1), t.softmax(-1).log().exp(), reduction="batchmean")

    fn, record = rewritten(headed(loss), chunk_mb=FOUR_ROWS)
    assert_matches(evaluate(fn, given()), evaluate(headed(loss), given(), torch.float64), atol=2e-5)
    assert "rows.program" in record.rules


@pytest.mark.usefixtures("no_row_kernels")
def test_a_baseline_may_be_overwritten_after_the_loss():
    def loss(hidden, weight, labels, baseline):
        each = F.cross_entropy(F.linear(hidden, weight), labels, reduction="none")
        result = (each - baseline.detach()).square().mean()
        baseline.detach().mul_(0.5)
        return result

    inputs = [torch.randn(24, 8), torch.randn(300, 8), torch.randint(300, (24,)), torch.rand(24)]
    fused, record = rewritten(loss, chunk_mb=0.004)
    assert_matches(evaluate(fused, inputs), evaluate(loss, inputs, torch.float64), 1e-4, 1e-4)
    assert "rows.head" in record.rules
