"""Signs, keywords, altered results, live NaNs, exclusions and limits, on the rewritten graph."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, NAN, assert_matches, evaluate, is_finite, rewritten
from torch import erfc, exp, log, sigmoid, sin, sqrt, tensor


def results(fn, *inputs, **options):
    compiled, record = rewritten(fn, **options)
    found = evaluate(compiled, list(inputs))
    assert "failed with" not in record.reasons
    return found


@pytest.mark.parametrize(
    ("fn", "edge", "slope"),
    [
        (lambda u: sin(sqrt(u)) / sqrt(u), 0.0, -1 / 6),
        (lambda u: sin(2 * u**0.5) / (2 * u**0.5), 0.0, -4 / 6),
        (lambda u: (1 - torch.cos(u**0.5)) / u, 0.0, -1 / 24),
        (lambda u: torch.tanh(sqrt(3 * u) / 2) / sqrt(3 * u), 0.0, -1 / 8),
        (lambda c: c.acos() / sin(c.acos()), 1.0, -1 / 3),
        (lambda c: c.acosh() / torch.sinh(c.acosh()), 1.0, -1 / 3),
    ],
)
def test_a_removable_pole_at_an_edge_has_the_slope_of_its_limit(fn, edge, slope):
    assert results(fn, tensor([edge]))[1].item() == pytest.approx(0.5 * slope)


def test_a_negative_number_that_rounds_to_zero_has_no_logarithm():
    def negative(low, high):
        bin = sigmoid(low) - sigmoid(high)
        return (
            log(bin),
            log(-2 * erfc(low)),
            log(erfc(high) - erfc(low)),
            log(torch.tanh(low) - 1),
            log(erfc(low) * (low - high)),
            log(erfc(low) / -3),
            log(bin**3),
            log(sqrt(bin).abs()),
            log(torch.det(torch.diag(torch.cat([-exp(-4 * low), exp(-4 * low)])))),
        )

    def positive(low, high):
        bin = sigmoid(low) - sigmoid(high)
        return log(-bin), log(bin**2) / 2, log(bin * (low - high) / 5), log(bin.abs())

    inputs = tensor([20.0]), tensor([25.0])
    assert not any(x.isfinite() for x in results(negative, *inputs)[:-2])
    mass = math.log(math.exp(-20) - math.exp(-25))
    assert [x.item() for x in results(positive, *inputs)[:-2]] == pytest.approx([mass] * 4)


def test_a_determinant_is_read_as_it_was_made_and_left():
    def fn(a):
        scaled, hooked = torch.det(a.detach()), torch.det(a * 2)
        scaled[1:].mul_(1e-3)
        hooked.register_hook(lambda gradient: gradient * 3)
        with torch.no_grad():
            constant = torch.det(a * 3)
        return scaled.log(), hooked.log(), constant.log() * a.sum(), torch.det(input=a / 2).log()

    inputs = [0.1 * torch.eye(3).repeat(2, 1, 1)]
    assert_matches(results(fn, *inputs), evaluate(fn, inputs, torch.float64))


def test_keywords_in_any_order_are_repaired_as_positions_are():
    def by_position(z, t, x, w, keep, index):
        return (
            F.binary_cross_entropy_with_logits(z, t.detach()),
            torch.tril(log(x[:3])),
            log(x[:3]).index_fill(0, index, 0.0).nan_to_num(),
            torch.where(keep, F.linear(x[3:], w), 0),
            torch.where(keep, torch.matmul(x[3:], w), 0),
            torch.where(keep, torch.addmm(w[0], x[3:], w), 0),
        )

    def by_keyword(z, t, x, w, keep, index):
        return (
            F.binary_cross_entropy_with_logits(target=t.detach(), input=z),
            torch.tril(input=log(x[:3])),
            log(x[:3]).index_fill(value=0.0, index=index, dim=0).nan_to_num(),
            torch.where(keep, F.linear(weight=w, input=x[3:]), 0),
            torch.where(keep, torch.matmul(other=w, input=x[3:]), 0),
            torch.where(keep, torch.addmm(mat2=w, mat1=x[3:], input=w[0]), 0),
        )

    x = torch.rand(5, 3) + 0.5
    x[0, 2], x[4] = 0, NAN
    inputs = tensor([INF, 0.3]), tensor([1.0, 0.2]), x, torch.rand(3, 3)
    inputs += (tensor([[True], [False]]), tensor([0]))
    want = results(by_position, *inputs)
    assert is_finite(want)
    assert_matches(results(by_keyword, *inputs), want)


@pytest.mark.parametrize(
    ("fn", "point"),
    [
        (lambda x, nan: torch.logaddexp(x, nan), -INF),
        (lambda x, nan: torch.logaddexp(log(x), nan), 0.0),
        (lambda x, nan: torch.stack([x, nan]).logsumexp(0), -INF),
        (lambda x, nan: torch.stack([x, nan]).logcumsumexp(0), -INF),
        (lambda x, nan: torch.logaddexp(x, torch.ones(1)) * nan, -INF),
        (lambda x, nan: x.logsumexp(0) * nan, -INF),
        (lambda x, nan: torch.special.entr(x) * nan, 0.0),
        (lambda x, nan: (x - x.clamp(max=0)) * nan, -INF),
        (lambda x, nan: F.binary_cross_entropy_with_logits(x, torch.ones(1)) * nan, INF),
        (lambda x, nan: x.detach() * log(x) * nan, 0.0),
    ],
)
def test_a_live_nan_reaches_the_gradient_past_a_repair(fn, point):
    loss, gradient, _ = results(
        lambda x, y: fn(x, y.detach()).sum(), tensor([point]), tensor([NAN])
    )
    assert loss.isnan() and gradient.isnan()


@pytest.mark.parametrize(
    ("excluded", "fn"),
    [
        ("where.branch", lambda x: log(x)[1:].sum()),
        ("where.branch", lambda x: torch.where(x > 0, sqrt(x), 0)),
        ("where.branch", lambda x: log(x) * (x > 0)),
        ("where.discarded", lambda x: torch.where(x > 0, log(x), 0)),
        ("where.discarded", lambda x: sin(log(x)) * (x > 0)),
        ("where", lambda x: x * log(x * x)),
    ],
)
def test_excluding_a_rule_leaves_the_others_whole(excluded, fn):
    compiled, record = rewritten(fn, exclude=[excluded])
    assert is_finite(evaluate(compiled, [tensor([0.0, 1, 2])]))
    assert not any(rule.startswith(excluded) for rule in record.rules)


def repeated(step, x, times):
    for _ in range(times):
        x = step(x)
    return x


def test_long_idioms_are_repaired():
    def fn(x, p):
        mixture = log(sum(exp(x + i) for i in range(12)))
        divergence = p * repeated(lambda each: each - x.detach(), log(p), 8)
        return mixture, divergence, sum(log(p).expand(1, 12).unbind(1)[1:])

    p = tensor([0.0] + [1.0] * 11)
    found = results(fn, tensor([100.0]), p)
    assert is_finite(found)
    assert found[0].item() == pytest.approx(100 + math.log(math.expm1(12) / math.expm1(1)))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: log(repeated(lambda each: each + each, exp(x), 260)), "more than 256 sums"),
        (lambda x: x * repeated(lambda each: each - x, log(x), 20), "too long to search"),
        (lambda x: repeated(lambda each: each * x, log(x), 20).sum(), "too long to search"),
        (lambda x: repeated(sin, x, 9) / x, "operations deep"),
        (lambda x: sum((y := log(x), [y[i] for i in range(1, 10)])[1]), "more than 8 slices"),
    ],
)
def test_a_limit_that_is_reached_is_reported(fn, reason):
    compiled, record = rewritten(fn)
    evaluate(compiled, [torch.rand(12)])
    assert reason in record.reasons
