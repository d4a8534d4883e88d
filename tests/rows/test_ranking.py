"""argmax, max(dim), topk and torch's distributions, inside a head's one program."""

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, NAN, assert_matches, evaluate, rewritten
from idioms import noise
from torch.distributions import Categorical, OneHotCategorical, kl_divergence

import fusepass

LABELS = torch.tensor([3, 0, 300, 17, 17, 5])
GIVEN = [noise(6, 8), noise(301, 8, seed=1) / 2, noise(6, 301, seed=2), LABELS]


def policy(z, t, y):
    actions = Categorical(logits=z)
    return -actions.log_prob(y).mean() - 0.1 * actions.entropy().mean(), actions.mode


def from_probabilities(z, t, y):
    return OneHotCategorical(z.softmax(-1)).log_prob(F.one_hot(y, 301).to(z.dtype)).mean()


def divergence(z, t, y):
    return kl_divergence(Categorical(logits=t), Categorical(logits=z)).mean()


def confidence(z, t, y):
    best = z.softmax(-1).max(-1)
    return F.cross_entropy(z, y) + best.values.mean(), best.indices, z.argmin(-1, keepdim=True)


def top_five(z, t, y):
    top = z.topk(5)
    return F.cross_entropy(z, y) + top.values.square().mean(), top.indices


@pytest.mark.usefixtures("no_row_kernels")
@pytest.mark.parametrize("loss", [policy, from_probabilities, divergence, confidence, top_five])
def test_the_whole_loss_is_one_head(loss, device):
    def step(x, w, t, y):
        return loss(F.linear(x, w), t, y)

    fn, record = rewritten(step, chunk_mb=0.005)
    assert_matches(evaluate(fn, GIVEN, device=device), evaluate(step, GIVEN, torch.float64))
    rules = [rewrite.rule for rewrite in record.rewrites]
    assert rules.count("rows.program") == rules.count("rows.head") == 1 and not record.misses


def test_kernels_order_ties_nans_and_infinities_as_a_stable_sort_does(device):
    def ranks(z):
        return z.logsumexp(-1), z.argmax(-1), z.argmin(-1), *z.topk(3)

    z = noise(6, 2100).round()
    z[1, [7, 2099]], z[1, 3], z[2], z[3, 1:], z[4, 2050] = NAN, INF, 1.0, -INF, INF
    fn, record = rewritten(ranks)
    got, order = evaluate(fn, [z], device=device), z.sort(descending=True, stable=True)
    assert_matches(got[1:5], [z.argmax(-1), z.argmin(-1), order[0][:, :3], order[1][:, :3]])
    assert "rows.program" in record.rules and "topk" not in record.graphs[0].code


def test_half_a_program_is_left_to_inductor():
    def loss(z, y):
        return F.cross_entropy(z, y) + z.softmax(-1).cumsum(-1).square().mean()

    fn, record = rewritten(loss)
    evaluate(fn, GIVEN[2:])
    assert "rows.program" not in record.rules and "half a program" in record.reasons


def test_a_large_loss_over_few_classes_is_reported():
    z, y = torch.zeros(2, 8, 256, 256), torch.zeros(2, 256, 256, dtype=torch.int64)
    (miss,) = fusepass.explain(lambda z, y: F.cross_entropy(z, y))(z, y).misses
    assert "its 8 classes, along dim 1, are fewer than 256 and lie apart" in miss.reason


def test_a_dynamic_row_that_outgrows_float32_is_traced_again():
    fn, _ = rewritten(lambda x, y: (F.cross_entropy(x, y), x.argmax(1)), dynamic=True)
    fn(noise(2, 1000), LABELS[:2])
    long = torch.zeros(2, 2**24 + 8)
    long[:, 2**24 + 1] = 1
    assert fn(long, LABELS[:2])[1].tolist() == [2**24 + 1] * 2
