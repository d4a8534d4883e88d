"""The first-call check, with faults put in on purpose. `interpreted_rows.py` has Triton's."""

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, NAN, assert_matches, evaluate, rewritten, unfused
from idioms import divergence
from row_losses import causal, distillation, inputs

import fusepass
from fusepass.graph.table import Op
from fusepass.kernels.rows import checking, launching, replaced
from fusepass.rows import calculus, tails, vanishing
from fusepass.rows import expressions as ex

pytestmark = pytest.mark.usefixtures("no_row_kernels")
DIFFERS = "differed from the code that it replaced"
# Under stable numerics the guard of a minimum keeps its tail from counting as linear as well.
CHUNKS = {"fusepass.chunk_mb": 0.005, "fusepass.numerics": "strict"}


def layer():
    return [torch.randn(12, 16), torch.randn(300, 16) / 2, torch.randint(300, (12,))]


def best_of_three(h, w, y):
    each = F.cross_entropy(F.linear(h, w), y, reduction="none")
    return each.view(2, 3, 2).sum(-1).min(1).values.mean()


def signed_mixture(z, t, a):
    p, q = z.softmax(-1), t.softmax(-1)
    return ((a[:, None] * p).detach() * (0.5 * p + 0.5 * q).log()).sum(-1)


@pytest.fixture
def a_minimum_counts_as_linear(monkeypatch):
    monkeypatch.setitem(tails._LINEAR, Op.AMIN, slice(None))
    monkeypatch.setattr(tails, "_SPLITS", (*tails._SPLITS, "min", "getattr", "getitem"))


@pytest.fixture
def negative_weights_count_as_underflowed(monkeypatch):
    def without_poles(logarithm, weights):
        live = ex.every(~(weight.expr < 1e-37) for weight in weights)
        return calculus.select(live, logarithm, calculus.constant(0), True)

    monkeypatch.setattr(vanishing, "without_poles", without_poles)


def warns_once_and_is_right(fn, truth, given, match=DIFFERS):
    want = evaluate(truth, given, torch.float64)
    with pytest.warns(RuntimeWarning, match=match) as caught:
        for _ in range(2):
            assert_matches(evaluate(fn, given), want, atol=1e-5)
    assert sum("fusepass" in str(warning.message) for warning in caught) == 1


def test_a_tail_that_is_not_linear_is_caught_through_inductor(a_minimum_counts_as_linear):
    fn = torch.compile(best_of_three, backend="fusepass", options=CHUNKS)
    warns_once_and_is_right(fn, best_of_three, layer(), "weights in the loss")


def test_without_the_check_the_fault_shows(a_minimum_counts_as_linear):
    given = layer()
    fn, _ = rewritten(best_of_three, chunk_mb=0.005, numerics="strict", check=False)
    got = evaluate(fn, given)
    assert not torch.allclose(got[1], evaluate(best_of_three, given)[1], atol=1e-2)


@pytest.mark.parametrize("has_a_head", [False, True])
def test_wrong_algebra_is_caught(has_a_head, negative_weights_count_as_underflowed):
    def loss(h, w, t, a):
        return signed_mixture(F.linear(h, w), t, a).mean()

    fn, record = rewritten(loss, chunk_mb=0.005 if has_a_head else 0)
    warns_once_and_is_right(fn, loss, [*layer()[:2], torch.randn(12, 300), -torch.rand(12)])
    assert ("rows.head" in record.rules) == has_a_head


def test_the_report_says_what_to_send_us(negative_weights_count_as_underflowed, graphs):
    given = [torch.randn(4, 300, requires_grad=True), torch.randn(4, 300), -torch.ones(4)]
    with pytest.warns(RuntimeWarning, match=r"test_check.py:\d+: this loss runs unfused"):
        reports = [fusepass.explain(signed_mixture)(*given) for _ in range(2)]
    for report in reports:
        (miss,) = report.misses
        assert DIFFERS in miss.reason and "fusepass doctor" in miss.hint and miss.file == __file__


def test_the_twin_keeps_the_repairs(monkeypatch):
    def loss(z, t, y):
        each = F.kl_div(z.log_softmax(-1), t.softmax(-1), reduction="none").sum(-1)
        return torch.where(y >= 0, each, 0).sum() + F.cross_entropy(z, y)

    def safe(z, t, y):
        return divergence(t[1:], z[1:]).sum() + F.cross_entropy(z[1:], y[1:])

    monkeypatch.setattr(checking, "mismatch", lambda *_: "a test says so")
    z, t = torch.randn(2, 4, 300)
    z[:, 9:99] = t[:, 5:99] = -INF
    z[0] = NAN
    warns_once_and_is_right(rewritten(loss)[0], safe, [z, t, torch.tensor([-100, 1, 2, 3])])


def with_kernels(monkeypatch, launch):
    """`launch` gets the phase, what a sound kernel would do, and the tensors that it may write."""

    def built(schedule, phase, is_on_cpu):
        sound = unfused(schedule, phase, is_on_cpu)
        return lambda given, others: launch(phase, lambda: sound(given, others), others)

    monkeypatch.setattr(launching, "built", built)


@pytest.mark.parametrize("fault", ["value", "gradient", "rows of a large call"])
def test_a_wrong_kernel_is_caught(fault, monkeypatch):
    def launch(phase, run, others):
        status = run()
        if fault == "gradient" and phase == "backward":
            others[-1].mul_(1.001)
        elif fault != "gradient" and phase == "forward":
            others[0][0 if fault == "value" else 5 :] *= 1.001
        return status

    with_kernels(monkeypatch, launch)
    warns_once_and_is_right(rewritten(distillation)[0], distillation, inputs())


@pytest.mark.parametrize("sound_launches", [0, 2, 4, 5])
def test_a_kernel_that_fails_at_any_launch_gives_way(sound_launches, monkeypatch):
    launches = iter(range(sound_launches))
    with_kernels(monkeypatch, lambda _, run, __: (next(launches), run())[1])
    warns_once_and_is_right(rewritten(causal)[0], causal, inputs(), "kernel failed with StopIter")


def test_it_waits_for_a_call_with_labels_and_then_costs_nothing(monkeypatch):
    calls, evaluate_twin = [], replaced.evaluate
    monkeypatch.setattr(replaced, "evaluate", lambda *a: calls.append(1) or evaluate_twin(*a))
    fn, (z, t, y, a), counts = rewritten(causal)[0], inputs(), []
    for labels in (torch.full_like(y, -100), y, y):
        evaluate(fn, [z, t, labels, a])
        counts.append(len(calls))
    assert 0 == counts[0] < counts[1] == counts[2]


def test_it_leaves_the_users_state_alone():
    saved, given = [], inputs()
    fn, state = rewritten(causal)[0], torch.get_rng_state()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        evaluate(fn, given)
        first = len(saved)
        evaluate(fn, given)
    assert len(saved) == 2 * first and torch.equal(state, torch.get_rng_state())
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_matches([fn(*inputs())], [causal(*given)])


def test_it_does_not_run_while_a_cuda_graph_records(monkeypatch):
    class OnAGpu(torch.Tensor):
        is_cuda = True

    for is_recording in (False, True):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda x=is_recording: x)
        assert checking.can_wait_for([torch.ones(2, 3).as_subclass(OnAGpu)]) != is_recording


def test_the_rounding_of_a_matmul_over_a_real_vocabulary_raises_no_alarm():
    def loss(h, w, y):
        z = F.linear(h, w) / 0.7
        entropy = z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)
        return (F.cross_entropy(z, y, reduction="none") - 0.01 * entropy).mean()

    given = [torch.randn(20, 16), torch.randn(50257, 16) / 2, torch.arange(20)]
    fn, record = rewritten(loss, chunk_mb=1)
    assert_matches(evaluate(fn, given), evaluate(loss, given, torch.float64), 1e-2, 1e-4)
    assert "rows.head" in record.rules


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_an_uncounted_write_before_the_backward_is_reported(is_overwritten, recwarn):
    def loss(h, w, teacher):
        target = F.linear(h.detach(), teacher).softmax(-1)
        return -(target * F.linear(h, w).log_softmax(-1)).sum(-1)

    (h, w, _), teacher = layer(), torch.randn(300, 16)
    fn, _ = rewritten(loss, chunk_mb=0.005)
    # The second micro-batch differs from the first, and that is no write.
    first, second = (fn(x, w.requires_grad_(), teacher) for x in (h, h + 1))
    if is_overwritten:
        teacher.data[7].mul_(0.99)
    first.sum().backward()
    second.sum().backward()
    said = [str(each.message) for each in recwarn if "fusepass" in str(each.message)]
    assert len(said) == is_overwritten
    assert all("shape (300, 16) that this loss reads was overwritten" in each for each in said)
