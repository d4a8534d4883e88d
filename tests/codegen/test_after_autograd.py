"""Our edits after autograd leave aliasing alone, and Inductor's own passes their work."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, evaluate
from idioms import noise
from torch._dynamo.utils import counters

from fusepass._torch import inductor

X, Y = noise(8, 200, seed=1), noise(8, 200, seed=2)


def test_views_of_results_and_inputs_survive_the_backward():
    def fn(a, b, c, d):
        gated = torch.where(d > 0, d, d.detach())
        return a.softmax(-1)[:3], b.softmax(-1).view(-1), gated.view(-1), c * gated.t().t()

    inputs = [X.clone().requires_grad_() for _ in range(4)]
    outputs = torch.compile(fn, backend="fusepass")(*inputs)
    torch.autograd.backward(outputs, [torch.rand_like(out) for out in outputs])
    assert_matches([*outputs, *inputs], [*fn(X, X, X, X), X, X, X, X])
    assert outputs[2].data_ptr() != inputs[3].data_ptr()


def test_a_returned_slice_keeps_its_gaps_and_its_base():
    def fn(x, y):
        out = torch.zeros_like(x.t())
        out[y.t() > 0] = y.t()[y.t() > 0].log()
        logs = x.softmax(0).t().log()
        return out[:3], logs[:3], logs[1:]

    got, want = torch.compile(fn, backend="fusepass")(X, Y), fn(X, Y)
    assert_matches(got, want)
    assert [t.stride() for t in got] == [t.stride() for t in want]
    assert got[1][1].data_ptr() == got[2].data_ptr()


def test_the_backward_reads_a_buffer_as_it_was():
    def fn(s, t, centre, offset):
        loss = -((t - centre).softmax(-1) * s.log_softmax(-1)).sum(-1).mean()
        loss = loss + torch.log(torch.sigmoid(s + offset)).mean()
        centre.mul_(0.1).add_(t.mean(0) * 3)
        offset.neg_()
        return loss

    def with_buffers(f):
        return lambda s: f(s, Y, Y[0].clone(), Y[1].clone())

    got = evaluate(with_buffers(torch.compile(fn, backend="fusepass")), [X])
    assert_matches(got, evaluate(with_buffers(fn), [X]))


def test_the_backward_reads_every_overwritten_input_as_it_was():
    def fn(x, bias, scale, keep, columns, hidden, average):
        results = [
            (Y.softmax(-1) * (x + bias).log_softmax(-1)).sum(-1),  # no rule is needed for this
            (x * scale.clone()).sin()[:, :4],
            torch.where(keep.clone(), x.log(), x.log().detach()).nan_to_num(),  # backward alone
            (x + columns.t()[1]).cos(),
            (hidden + 1).sin(),
            x * (average * 2).sin(),
        ]
        average.data = average.data * 2
        bias.add_(Y[0]), scale[:100].neg_(), keep.logical_not_(), columns.mul_(3)
        hidden.mul_(2)  # autograd must see this write, so it is applied after the graph
        return [*results, columns.t()]

    def with_buffers(f):
        def call(x):
            gapped = Y.t().contiguous()[:, 2:5]
            return f(x, Y[1].clone(), Y[2].clone(), Y > 0, gapped, x * 1, Y[3].clone())

        return call

    got = evaluate(with_buffers(torch.compile(fn, backend="fusepass")), [X.abs() + 1])
    assert_matches(got, evaluate(with_buffers(fn), [X.abs() + 1]), atol=1e-5)


def test_a_saved_view_is_not_overwritten_through_its_base():
    def hinge(scores, matched):
        return sum(F.relu(0.2 + scores - m).square() for m in (matched[:, None], matched[None]))

    def fn(a, b):
        first, second = a @ b.T, b @ a.T
        return hinge(first, first.diagonal()).mean(), hinge(second, second[0]).mean()

    inputs = [noise(40, 8, seed=3), noise(40, 8, seed=4)]
    got = evaluate(torch.compile(fn, backend="fusepass"), inputs)
    assert_matches(got, evaluate(fn, inputs, torch.float64), atol=1e-5)


def test_attention_is_fused_as_often_as_by_stock():
    def attention(q, k, v, keep):
        scores = q @ k.transpose(-2, -1)
        plain = (scores / math.sqrt(8)).softmax(-1) @ v
        scaled = (k @ q.transpose(-2, -1)).mul(0.3).softmax(-1) @ v
        # With a mask, stock Inductor 2.11 ignores any scale but this one.
        return plain, scaled, (q @ v.transpose(-2, -1) / math.sqrt(8) + keep).softmax(-1) @ k

    inputs, fused = [noise(2, 2, 8, 8, seed=seed) for seed in range(4)], []
    for backend in ("inductor", "fusepass"):
        counters.clear()
        got = torch.compile(attention, backend=backend, options={"fx_graph_cache": False})(*inputs)
        fused.append(counters["inductor"]["fuse_attention"])
    assert fused[0] == fused[1] > 0
    assert_matches(got, attention(*inputs), atol=1e-5)


def test_a_huge_scale_is_safe_where_products_are_contracted():
    def fn(x):
        z = x * 1e14
        e = torch.exp(z)
        return -(z.softmax(-1) * z.log_softmax(-1)).sum(-1), e / e.sum(-1, keepdim=True)

    options = {"cpp.enable_floating_point_contract_flag": "fast"}
    options["cpp_cache_precompile_headers"] = False  # slow to build, and no other test would use it
    got = torch.compile(fn, backend="fusepass", options=options)(X)
    assert_matches(got, [torch.zeros(8), F.one_hot(X.argmax(-1), 200)])


@pytest.mark.skipif(
    inductor.InferenceAwarePass.__name__ == "CustomGraphPass", reason="this torch has no such pass"
)
def test_an_inference_aware_pass_is_told():
    told = []

    class Listening(inductor.InferenceAwarePass):
        def __call__(self, graph, is_inference):
            told.append(is_inference)

        def uuid(self):
            return None

    options = dict.fromkeys(
        ["post_grad_custom_pre_pass", "post_grad_custom_post_pass"], Listening()
    )
    torch.compile(lambda x: x.view(-1, 2), backend="fusepass", options=options)(X)
    assert told == [True, True]


def test_a_nan_reaches_the_gradient_of_smooth_l1_loss():
    x, target = torch.zeros(3, requires_grad=True), torch.tensor([0.5, torch.nan, 4.0])
    torch.compile(torch.nn.functional.smooth_l1_loss, backend="fusepass")(x, target).backward()
    torch.testing.assert_close(x.grad, torch.tensor([-0.5, torch.nan, -1]) / 3, equal_nan=True)
