"""Row programs compute the formula as written. The first-call check is off, so it hides nothing."""

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, LOSES_HOOKS_ON_ALIASES, NAN, assert_matches, evaluate, is_finite, rewritten

from fusepass.graph.rounding import rounded_to
from fusepass.kernels.rows import aten

pytestmark = pytest.mark.usefixtures("no_row_kernels")
N, V = 6, 300
LOWEST = torch.finfo(torch.float32).min


def given():
    """Logits, a teacher's, labels and a float for each row."""
    z, t = torch.randn(2, N, V) * 2
    return [z, t, torch.randint(2, V, (N,)), torch.randn(N)]


def fused(loss, inputs, **options):
    fn, record = rewritten(loss, check=False, **options)
    found = evaluate(fn, inputs)
    assert "rows.program" in record.rules, record.reasons
    return found


def each_token(z, y):
    return F.cross_entropy(z, y, reduction="none")


def one_hot_that_is_written(z, t, y, a):
    target = F.one_hot(y, V)
    target[:, :2] = 1
    return (target * z.log_softmax(-1)).sum(-1)


def signed_weights_on_a_mixture(z, t, y, a):
    p, q = z.softmax(-1), t.softmax(-1)
    return ((a[:, None] * p).detach() * ((p + q) / 2).log()).sum(-1)


def ratios_that_reach_one(z, t, y, a):
    best = t / t.amax(-1, keepdim=True) >= 1
    return (best * z.log_softmax(-1)).sum(-1)


def statistics_of_a_comparison(z, t, y, a):
    high = (z.softmax(-1) > 0.01).to(z.dtype)
    return (high.softmax(-1) * z).sum(-1) + high.mean(-1) + high.amax(-1)


def a_cast_under_no_grad(z, t, y, a):
    each = each_token(z, y)
    with torch.no_grad():
        each = each.contiguous()
    return each


def a_truncated_normaliser(z, t, y, a):
    return (z.softmax(-1) * z.logsumexp(-1, keepdim=True).long()).sum(-1) + each_token(z, y)


def rows_counted_from_the_end(z, t, y, a):
    return z.tanh()[torch.arange(-1, end=N - 1), y] + z.logsumexp(-1)


def a_masked_ratio_beside_an_unmasked_result(z, t, y, a):
    entropy = -(z.softmax(-1) * z.log_softmax(-1)).sum(-1)
    return (each_token(z, y) / entropy * (y % 2 == 0)).sum() + z.logsumexp(-1).mean()


def a_shift_and_then_a_temperature(z, t, y, a):
    return F.cross_entropy(z[:-1] / (1 + a[0].abs()) + t[0], y[1:])


def a_masked_result_that_another_program_reads(z, t, y, a):
    each = each_token(z, y)
    return (each * (y % 2 == 0)).sum() + F.cross_entropy(t / (1 + each[:, None]), y)


def a_threshold_from_outside_the_kernel(z, t, y, a):
    capped = 30 * torch.tanh(t / 30) + t.erf()
    best = capped.masked_fill(capped < capped.topk(1).values, -INF)
    return (best.softmax(-1) * z.log_softmax(-1)).sum(-1)


def one_label_for_several_rows(z, t, y, a):
    picked = z.view(2, 3, V).take_along_dim(y[:2].view(2, 1, 1), -1)
    return picked.flatten() - z.logsumexp(-1)


def operands_that_fold_or_saturate(z, t, y, a):
    any_high = (t > 0).sum(-1, keepdim=True, dtype=torch.bool)
    return (t.detach() ** 0 * z.logsumexp(-1, keepdim=True) + any_high * z).mean(-1)


def masks_that_differ_by_a_cast(z, t, y, a):
    each, counts = each_token(z, y), y % 2 * 255 + 1
    return ((each * counts.to(torch.uint8)).sum() + (each * counts).sum()) / 256


def numbers_that_become_bools(z, t, y, a):
    either = torch.stack([t > 0, t > 1]).sum(0, dtype=torch.bool)
    return ((either * z + (t > 0).masked_fill(t < -1, -1)) * z.softmax(-1)).sum(-1)


def an_infinite_weight_for_an_unused_class(z, t, y, a):
    return F.cross_entropy(z, y, weight=1 / torch.arange(V, dtype=z.dtype))


def unequal_to_a_number_for_each_row(z, t, y, a):
    return (z.log_softmax(-1) * (t.round() != a.round()[:, None])).sum(-1)


def other_bases(z, t, y, a):
    p = z.softmax(-1)
    return ((p + 2).log2() * (p + 3).log10() + t.exp2() * p + (p + 1) ** -3).sum(-1)


@pytest.mark.parametrize(
    "loss, numerics",
    [
        (one_hot_that_is_written, "stable"),
        (signed_weights_on_a_mixture, "stable"),
        (ratios_that_reach_one, "stable"),
        (statistics_of_a_comparison, "stable"),
        (a_cast_under_no_grad, "stable"),
        (a_truncated_normaliser, "stable"),
        (rows_counted_from_the_end, "stable"),
        (a_masked_ratio_beside_an_unmasked_result, "stable"),
        (a_shift_and_then_a_temperature, "strict"),
        (a_masked_result_that_another_program_reads, "stable"),
        (a_threshold_from_outside_the_kernel, "stable"),
        (one_label_for_several_rows, "stable"),
        (operands_that_fold_or_saturate, "stable"),
        (masks_that_differ_by_a_cast, "stable"),
        (numbers_that_become_bools, "stable"),
        (an_infinite_weight_for_an_unused_class, "strict"),
        (unequal_to_a_number_for_each_row, "stable"),
        (other_bases, "strict"),
    ],
)
def test_it_is_what_float64_gives(loss, numerics):
    inputs = given()
    want = evaluate(loss, inputs, torch.float64)
    assert_matches(fused(loss, inputs, numerics=numerics), want, atol=1e-5)


@pytest.mark.parametrize(
    "distance", [lambda p, q: (p - q) * (p - q), lambda p, q: (p - q) * (p.log() - q.log())]
)
def test_a_product_of_differences_keeps_its_digits(distance):
    def loss(z, t):
        return distance(z.softmax(-1), t.softmax(-1)).sum(-1)

    z = given()[0]
    inputs = [z, z + 1e-3 * torch.randn_like(z)]
    want = evaluate(loss, inputs, torch.float64)
    assert_matches(fused(loss, inputs)[:1], want[:1], rtol=1e-2, atol=0)


@pytest.mark.parametrize("gap", [50, 80])
def test_a_softmax_that_is_normalised_again_over_unlikely_words(gap):
    def loss(z, t, keep):
        p = z.softmax(-1) * keep.to(z.dtype).detach()
        return (p / p.sum(-1, keepdim=True) * t).sum(-1)

    z, t, *_ = given()
    z[:, 0] += gap
    inputs = [z, t, (torch.arange(V) > 0).expand(N, V).contiguous()]
    assert_matches(fused(loss, inputs), evaluate(loss, inputs, torch.float64), 1e-3, 1e-4)


def test_a_scaled_sum_of_lowest_logits_stays_in_range():
    def loss(z, a):
        return (a[:, None].detach() / V * z.log_softmax(-1)).sum(-1), (z / V).sum(-1)

    z, *_, a = given()
    z[:, :5] = LOWEST
    assert_matches(fused(loss, [z, a]), evaluate(loss, [z, a], torch.float64), atol=1e-5)


@pytest.mark.parametrize(
    "dtype, mask",
    [
        (torch.bfloat16, lambda t: t <= -1e4),
        (torch.bfloat16, lambda t: t == torch.tensor(-1e4)),
        (torch.bfloat16, lambda t: t + 1e4 == 0),
        (torch.bfloat16, lambda t: t.clamp(min=-9001) == -9001),
        (torch.bfloat16, lambda t: torch.where(t < -99, 0.1, t) == torch.full_like(t, 0.1)),
        (torch.float16, lambda t: (t * 100).isinf()),
        (torch.float16, lambda t: (t * 100).nan_to_num() == -65504),
        (torch.float32, lambda t: t.bfloat16().float() == -9984),
    ],
)
def test_halves_are_compared_as_halves(dtype, mask):
    def loss(z, t):
        return z.masked_fill(mask(t.detach()), -INF).logsumexp(-1)

    z, t, *_ = given()
    t[:, 100:] = -1e4
    want = evaluate(lambda z, t: z[:, :100].logsumexp(-1), [z, t])
    assert_matches(fused(loss, [z, t.to(dtype)])[:2], want[:2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_numbers_round_as_tensors_do(dtype):
    sizes = torch.randn(500) * torch.logspace(-46, 39, 500, dtype=torch.float64).clamp(max=3e38)
    numbers = [*sizes.float().tolist(), 65519.0, 65520.0, 257.0, 259.0, -0.0, INF]
    want = torch.tensor(numbers).to(dtype).tolist()
    assert [repr(rounded_to(dtype, x)) for x in numbers] == list(map(repr, want))


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, t, w: (w * torch.log(1 - 400 * z.softmax(-1))).sum(-1),
        lambda z, t, w: (w * (t.softmax(-1) - z.softmax(-1)).log()).sum(-1),
        lambda z, t, w: (w * 0 * (z + t.sqrt()).log_softmax(-1).clamp(max=-1)).sum(-1),
        lambda z, t, w: (t.sqrt() * torch.where(t > 0, z.log_softmax(-1), 0)).sum(-1),
        lambda z, t, w: F.cross_entropy(z + t.sqrt(), w * 0, reduction="none"),
    ],
)
def test_a_float_factor_of_zero_hides_no_nan(loss):
    z, t, y, _ = given()
    weights = F.one_hot(z.argmin(-1), V).float()
    value = fused(lambda z, t, w: loss(z, t, w.detach()), [z, t, weights])[0]
    assert value.isnan().all() and loss(z, t, weights).isnan().all()


@pytest.mark.parametrize(
    "tail",
    [
        lambda each, a: (each * a).sum(),
        lambda each, a: (each.view(2, 3).sum(1) * a[::3].exp().log()).sum(),
        lambda each, a: each.clamp(max=9).sum(),
        lambda each, a: each.sum() * 0,
    ],
)
def test_a_nan_that_reaches_the_loss_reaches_the_gradient(tail):
    z, _, y, a = given()
    z[3, 7], a[3] = NAN, 0
    value, dz, _ = fused(lambda z, y, a: tail(each_token(z, y), a.detach()), [z, y, a])
    assert value.isnan() and dz.isnan().any(1).tolist() == [False] * 3 + [True] + [False] * 2


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y, keep: each_token(z, y)[1:].sum(),
        lambda z, y, keep: each_token(z, y)[keep].sum(),
        lambda z, y, keep: (each_token(z, y).view(2, 3) * keep.view(2, 3)).sum(1).exp(),
        lambda z, y, keep: each_token(z, y).nansum(),
        lambda z, y, keep: torch.where(keep[:, None] & (z != 5), z.softmax(-1), 0).sum(-1),
        lambda z, y, keep: (F.cross_entropy(z, y.where(keep, -100)), z.amax(-1).isnan().float()),
    ],
)
def test_a_nan_row_that_is_discarded_sends_no_gradient(loss):
    z, _, y, _ = given()
    z[0, 7] = NAN
    inputs = [z, y, torch.arange(N) > 0]
    found = fused(loss, inputs)
    assert is_finite(found) and not found[-1][0].any()


@pytest.mark.parametrize("logit", [-200, -INF])
def test_a_nan_beside_a_probability_of_zero_reaches_the_gradient(logit):
    z, t, *_ = given()
    z[2, 5], t[2, 5] = logit, NAN
    value, dz, _ = fused(lambda z, t: (z.softmax(-1) - t.detach()).square().sum(), [z, t])
    assert value.isnan() and dz.isnan().any(1).tolist() == [False] * 2 + [True] + [False] * 3


def test_a_nan_loss_whose_gradient_is_finite_in_eager_keeps_that_gradient():
    def loss(z):
        return (z.softmax(-1) - 0.01).log().sum(-1)

    z = given()[0]
    got, want = fused(loss, [z]), evaluate(loss, [z])
    assert want[0].isnan().all() and is_finite(want[1:])
    assert_matches(got, want, rtol=1e-2, atol=1e-3)


def test_a_bool_factor_removes_a_nan_from_within_a_row():
    def loss(z, t, keep):
        return (z.softmax(-1) * t * keep).sum(-1)

    z, t, *_ = given()
    keep = t > 0
    assert_matches(fused(loss, [z, t.where(keep, NAN), keep]), evaluate(loss, [z, t, keep]))


def test_a_masked_product_that_is_tested_keeps_its_nan():
    def loss(z, y, keep):
        return (each_token(z, y) * keep).sum().isnan()

    z, _, y, _ = given()
    z[0, 7] = NAN
    assert rewritten(loss)[0](z.requires_grad_(), y, torch.arange(N) > 0)


def test_excluding_the_guards_of_branches_leaves_those_of_rows():
    z, _, y, _ = given()
    z[0], y[0] = NAN, -100
    assert is_finite(fused(lambda z, y: F.cross_entropy(z, y), [z, y], exclude=["where.branch"]))


def test_a_slope_that_counts_as_zero_is_reported_as_a_convention():
    fn, record = rewritten(lambda z, t: (z.softmax(-1) * t.abs().sqrt()).sum(-1))
    assert is_finite(evaluate(fn, [given()[0], torch.zeros(N, V)]))
    (edge,) = (r for r in record.rewrites if r.rule == "where.edge")
    assert "convention" in edge.summary and "rows.program" in record.rules


@pytest.mark.parametrize(
    "compared",
    [
        lambda u, y: (u > u.gather(-1, y[:, None])).sum(-1),
        lambda u, y: (u == u.amax(-1, keepdim=True)).sum(-1),
        lambda u, y: (u.softmax(-1) * (u >= u.kthvalue(9, keepdim=True).values)).sum(-1),
    ],
)
def test_an_element_is_never_compared_with_a_kernels_copy_of_itself(compared, monkeypatch):
    """The kernel's tanh is made a rounding error smaller than the graph's, as it may well be."""
    monkeypatch.setattr(aten, "torch", Disturbed())

    def loss(z, y):
        u = torch.tanh(z / 8) + 1
        return u.logsumexp(-1), compared(u, y)

    z, _, y, _ = given()
    assert_matches(fused(loss, [z, y]), evaluate(loss, [z, y]))


@pytest.mark.parametrize(
    "compared",
    [
        lambda cap, z, y: cap(z.gather(-1, y[:, None]))[:, 0] > cap(z).amax(-1),
        lambda cap, z, y: cap(z[torch.arange(N), y]) == cap(z).max(-1).values,
        lambda cap, z, y: (cap(z) < cap(z.gather(-1, y[:, None]))).sum(-1),
        lambda cap, z, y: (cap(z) >= cap(z.topk(3).values[:, -1:])).sum(-1),
        lambda cap, z, y: cap(z.gather(-1, y[:, None])) > cap(z).topk(2).values[:, :1],
        lambda cap, z, y: cap(z.gather(-1, y[:, None]))[:, 0] - cap(z).amax(-1) > 0,
        lambda cap, z, y: cap(z).gather(-1, y[:, None]) >= cap(z.amax(-1, True)),
    ],
)
def test_a_formula_of_a_pick_is_never_compared_with_a_kernels_own(compared, monkeypatch):
    monkeypatch.setattr(aten, "torch", Disturbed())

    def loss(z, y):
        return z.logsumexp(-1), compared(lambda x: 8 * torch.tanh(x / 8), z, y)

    z = given()[0]
    assert_matches(fused(loss, [z, z.argmax(-1)]), evaluate(loss, [z, z.argmax(-1)]))


class Disturbed:
    def __getattr__(self, name):
        return (lambda x: x.tanh() - 2e-7) if name == "tanh" else getattr(torch, name)


@pytest.mark.parametrize(
    "kink", [lambda t: F.threshold(t, 0.1, 0), lambda t: F.hardtanh(t, -1, 0.1)]
)
def test_a_half_at_a_kink_has_eagers_slope(kink):
    def loss(z, t):
        return (z.log_softmax(-1) * kink(t)).sum(-1)

    inputs = [given()[0], torch.full((N, V), 0.1).bfloat16()]
    assert_matches(fused(loss, inputs), evaluate(loss, inputs), rtol=1e-2, atol=1e-4)


def test_an_epsilon_that_float16_cannot_hold_is_kept():
    def loss(z):
        return (z.softmax(-1) + 1e-8).log().mean(-1)

    z = (given()[0] * 3).half()
    assert_matches(fused(loss, [z]), evaluate(loss, [z], torch.float64), rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("columns", [1, V])
def test_a_mask_does_not_hide_a_division_by_its_own_sum(columns):
    def loss(z, t, keep):
        kept = t.detach().softmax(-1) * keep
        return (kept / kept.sum(-1, keepdim=True) * z.log_softmax(-1)).sum(-1)

    inputs = [*given()[:2], (torch.arange(N) > 0)[:, None].repeat(1, columns)]
    assert fused(loss, inputs)[0].isnan().tolist() == [True] + [False] * (N - 1)


@pytest.mark.parametrize(
    "guarded",
    [lambda p, e: p.clamp_min(1e-8), lambda p, e: p + e, lambda p, e: torch.maximum(p, e)],
)
def test_an_epsilon_that_float16_cannot_hold_is_kept_in_any_spelling(guarded):
    def loss(z, y, epsilon):
        return F.nll_loss(guarded(z.softmax(-1), epsilon.detach()).log(), y)

    z, _, y, _ = given()
    inputs = [(z * 4).half(), y, torch.tensor(1e-8)]
    assert_matches(fused(loss, inputs), evaluate(loss, inputs, torch.float64), 2e-3, 1e-4)


def a_divisor_between_extreme_factors(z, t, y, a):
    q, w = t.detach().abs() * 1e25, a.detach()[:, None] * 1e25
    return (q / w * z.log_softmax(-1) * (t.detach()[0] * 1e15)).sum(-1) / 1e17


def a_root_of_what_a_kink_leaves_at_zero(z, t, y, a):
    half = torch.full_like(a, 0.5)[:, None]
    return ((F.relu6(z) ** half + F.hardsigmoid(3 * z) ** half) * t.softmax(-1)).sum(-1)


def a_reciprocal_of_a_masked_value(z, t, y, a):
    signs = torch.sigmoid(1 / (t.detach() * (t > 1)))
    return (z.softmax(-1) * signs).sum(-1)


def a_reciprocal_of_a_masked_logarithm(z, t, y, a):
    signs = torch.sigmoid(1 / ((t > 1) * t.detach().log_softmax(-1)))
    return (z.softmax(-1) * signs).sum(-1)


def an_infinite_weight_for_an_ignored_class(z, t, y, a):
    return F.cross_entropy(z, y.masked_fill(a > 0, -100), (1 / (torch.arange(V) > 0)).to(z))


@pytest.mark.parametrize("numerics", ["stable", "strict"])
@pytest.mark.parametrize(
    "loss",
    [
        a_reciprocal_of_a_masked_logarithm,
        a_divisor_between_extreme_factors,
        a_root_of_what_a_kink_leaves_at_zero,
        a_reciprocal_of_a_masked_value,
        an_infinite_weight_for_an_ignored_class,
    ],
)
def test_what_is_finite_in_eager_at_the_ends_of_the_format_stays_so(loss, numerics):
    inputs = given()
    want = evaluate(loss, inputs)
    assert is_finite(want)
    assert_matches(fused(loss, inputs, numerics=numerics), want, rtol=1e-4, atol=1e-5)


def test_a_power_of_zero_does_not_hide_a_nan_from_the_gradient():
    def loss(z, t):
        return ((1 - z.softmax(-1)) ** 0 * t.log_softmax(-1)).sum(-1)

    z, t, _, _ = given()
    z[2, 6] = NAN
    assert_matches(fused(loss, [z, t], numerics="strict"), evaluate(loss, [z, t]), atol=1e-4)


def test_a_mask_inside_a_product_with_a_logarithm_discards_its_nan():
    def loss(z, q, keep):
        return (q.detach() * keep * z.log_softmax(-1)).sum(-1)

    z, q, keep = given()[0], torch.rand(N, V), torch.rand(N, V) > 0.5
    got = fused(loss, [z, q.masked_fill(~keep, NAN), keep])
    assert_matches(got, evaluate(loss, [z, q, keep], torch.float64), atol=1e-4)


@pytest.mark.parametrize("logarithm", [torch.log, torch.log2, lambda x: (x * 2).log()])
def test_the_smallest_epsilon_is_left_to_inductor(logarithm):
    def loss(z):
        return (5 * torch.ones_like(z) * logarithm((z * 10).softmax(-1) + 1.2e-38)).mean()

    fn, record = rewritten(loss)
    inputs = given()[:1]
    assert_matches(evaluate(fn, inputs), evaluate(loss, inputs), rtol=1e-4, atol=1e-5)
    assert "an epsilon under 1e-33" in record.reasons


def targets_that_sum_to_zero(z, q, a):
    return -(q / q.sum(-1, keepdim=True) * z.log_softmax(-1)).sum(-1).mean()


def a_class_weight_of_nan(z, q, a):
    return (q * a.sqrt()[:1] * torch.full_like(z[0], -1).sqrt() * z.log_softmax(-1)).sum()


def a_second_weight_of_nan(z, q, a):
    return (q * z.log_softmax(-1) * (q / a.detach()[:, None]).sin()).sum()


def a_temperature_of_zero_behind_a_kink(z, q, a):
    return F.hardtanh(z / a[:, None]).logsumexp(-1).sum()


@pytest.mark.parametrize(
    ("loss", "numerics"),
    [
        (targets_that_sum_to_zero, "stable"),
        (a_class_weight_of_nan, "stable"),
        (a_second_weight_of_nan, "stable"),
        (a_temperature_of_zero_behind_a_kink, "strict"),
    ],
)
def test_a_zero_does_not_keep_a_real_nan_from_the_gradient(loss, numerics):
    def with_fixed_targets(z, q, a):
        return loss(z, q.detach(), a)

    inputs = [given()[0], torch.rand(N, V), torch.ones(N)]
    inputs[1][2], inputs[2][2] = 0, 0
    want = evaluate(with_fixed_targets, inputs)[1].isnan()
    assert want.any()
    assert torch.equal(fused(with_fixed_targets, inputs, numerics=numerics)[1].isnan(), want)


def test_a_float_mask_removes_an_infinite_loss_that_a_program_gives():
    def loss(z, y, weight):
        return (each_token(z, y) * weight.detach()).mean()

    z, _, y, _ = given()
    weight = (torch.arange(N) != 2).float()
    want = evaluate(loss, [z, y, weight], torch.float64)
    z[2, y[2]] = -INF
    assert_matches(fused(loss, [z, y, weight]), want)


def test_a_half_that_a_rule_has_rewritten_is_one_number_for_all_its_readers():
    def loss(z, t):
        logs = t - t.logsumexp(-1, keepdim=True)
        return (z.softmax(-1) * (logs.nan_to_num() - logs)).amax(-1)

    z, t, _, _ = given()
    assert not fused(loss, [z, t.bfloat16()])[0].any()


@pytest.mark.parametrize(
    "loss",
    [
        lambda each, keep, w: (each() * keep).sum() + (each() * ~keep).sum(),
        lambda each, keep, w: (-each() * w).sum() + (-each() * keep).sum(),
        lambda each, keep, w: ((each() * w.detach()).sum(), each().detach().mean()),
        lambda each, keep, w: ((-each()).detach().mean(), (-each() * keep).sum()),
    ],
)
def test_a_loss_that_is_written_twice_serves_both_of_its_readers(loss):
    def twice(z, t, y, a):
        return loss(lambda: each_token(z, y), y % 2 == 0, a)

    inputs = given()
    assert_matches(fused(twice, inputs), evaluate(twice, inputs, torch.float64))


@pytest.mark.parametrize("is_outermost", [False, True])
def test_a_mask_on_a_risky_per_row_factor_is_no_half_repair(is_outermost):
    def loss(z, q, a, keep):
        terms, root = z.log_softmax(-1) * q.detach(), a[:, None].sqrt()
        return (terms * root * keep if is_outermost else terms * (root * keep)).sum()

    z, q, a, keep = given()[0], torch.rand(N, V), torch.ones(N), torch.arange(N)[:, None] != 1
    want = evaluate(loss, [z, q, a, keep], torch.float64)
    a[1] = -2
    assert_matches(evaluate(rewritten(loss)[0], [z, q, a, keep]), want)


def test_a_loss_with_a_hook_keeps_its_gradient_if_it_is_only_used_detached():
    def loss(z, t, y, a):
        each = each_token(z, y) * 2
        each.register_hook(lambda gradient: gradient * 3)
        return z.logsumexp(-1).sum(), each.detach().mean()

    inputs = given()
    assert_matches(fused(loss, inputs), evaluate(loss, inputs, torch.float64))


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, a, keep: (z.log_softmax(-1) * a[:, None].sqrt()).sum(-1) * keep,
        lambda z, a, keep: F.cross_entropy(z * a[:, None].sqrt(), torch.where(keep, 1, -100)),
        lambda z, a, keep: (z.log_softmax(-1) * a.repeat(50).sqrt() * keep.repeat(50)).sum(),
    ],
)
def test_every_kind_of_mask_reaches_the_root_behind_a_factor(loss):
    z, a, keep = given()[0], torch.ones(N), torch.arange(N) != 1
    want = evaluate(loss, [z, a, keep], torch.float64)
    a[1] = -2
    assert_matches(evaluate(rewritten(loss)[0], [z, a, keep]), want, atol=1e-4)


@pytest.mark.parametrize("numerics", ["stable", "strict"])
@pytest.mark.parametrize(
    "finish",
    [
        lambda terms, t: 1 / terms.sum(),
        lambda terms, t: terms.sum(-1).exp(),
        lambda terms, t: terms.exp().sum(-1),
        lambda terms, t: terms.tanh().sum(-1),
        lambda terms, t: terms.sum().exp(),
        lambda terms, t: terms.square().sum(-1).neg().exp(),
        lambda terms, t: (terms * t.detach().log()).sum(-1) * (terms.sum(-1).exp().detach()),
    ],
)
def test_xlogy_keeps_a_gradient_of_zero_at_an_infinite_slope_and_hides_no_nan(finish, numerics):
    def loss(z, t, y, a):
        q = t.detach().masked_fill(t > 3, -INF).softmax(-1)
        return finish(torch.xlogy(z.softmax(-1), q), t)

    inputs = given()
    got = evaluate(rewritten(loss, numerics=numerics, check=False)[0], inputs)
    assert_matches(got[:2], evaluate(loss, inputs)[:2])


@pytest.mark.parametrize("numerics", ["stable", "strict"])
def test_a_nan_behind_xlogy_reaches_the_gradient_through_a_weight_of_zero(numerics):
    def loss(z, t, y, a):
        return (torch.xlogy(z.softmax(-1), t.detach().exp() + 1).sum(-1) * a.detach()).sum()

    z, t, y, a = given()
    z[2, 5], a[2] = NAN, 0
    assert_matches(
        fused(loss, [z, t, y, a], numerics=numerics)[:2],
        evaluate(loss, [z, t, y, a])[:2],
        atol=1e-5,
    )


def test_xlogy_of_a_negative_number_that_is_discarded_sends_no_nan_back():
    def loss(z, t, y, a):
        return torch.xlogy(z.softmax(-1), t.detach()).nan_to_num(0.0).sum()

    inputs = given()
    assert_matches(evaluate(rewritten(loss, check=False)[0], inputs), evaluate(loss, inputs))


def test_xlogy_of_a_probability_or_of_its_mixture_is_still_fused():
    def loss(z, t, y, a):
        p, q = z.softmax(-1), t.softmax(-1)
        return (torch.xlogy(p, p) - torch.xlogy(p, (p + q) / 2)).sum(-1)

    inputs = given()
    assert_matches(fused(loss, inputs), evaluate(loss, inputs, torch.float64))


def flattened_under_no_grad(z, t, y, a):
    each = each_token(z, y)
    with torch.no_grad():
        same = each.flatten()
    return same.sum() + z.mean()


needs_hooks_on_aliases = pytest.mark.skipif(
    LOSES_HOOKS_ON_ALIASES, reason="Dynamo loses the hook with any backend"
)


def hooked_through_the_same_tensor(z, t, y, a):
    doubled = z * 2
    doubled.contiguous().register_hook(lambda gradient: gradient * 3)
    return each_token(doubled, y).sum()


def hooked_through_a_tuple(z, t, y, a):
    doubled = z * 2
    torch.broadcast_tensors(doubled, t)[0].register_hook(lambda gradient: gradient * 3)
    return each_token(doubled, y).sum()


@torch.library.custom_op("tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(lambda x: x)


def an_operator_whose_fake_kernel_returns_its_operand(z, t, y, a):
    return (z.log_softmax(-1) * triple(t.detach()).softmax(-1)).sum()


def a_metric_from_a_softmax_under_no_grad(z, t, y, a):
    with torch.no_grad():
        logs = z.log_softmax(-1)
    return F.nll_loss(logs, y) + F.cross_entropy(z, y)


def enabled_in_vain(z, t, y, a):
    with torch.inference_mode(), torch.enable_grad():
        doubled = t * 2
    return (z + doubled).logsumexp(-1)


def metric_in_inference_mode(z, t, y, a):
    each = each_token(z, y)
    with torch.inference_mode():
        metric = (z.softmax(-1) * z).sum(-1)
    return each.sum(), metric.clone()


@pytest.mark.parametrize(
    "loss",
    [
        flattened_under_no_grad,
        pytest.param(hooked_through_the_same_tensor, marks=needs_hooks_on_aliases),
        pytest.param(hooked_through_a_tuple, marks=needs_hooks_on_aliases),
        an_operator_whose_fake_kernel_returns_its_operand,
        a_metric_from_a_softmax_under_no_grad,
        enabled_in_vain,
        metric_in_inference_mode,
    ],
)
def test_grad_modes_and_hooks_reach_a_loss_as_in_eager(loss):
    inputs = given()
    assert_matches(fused(loss, inputs), evaluate(loss, inputs, torch.float64))


def test_losses_that_broadcast_a_shared_softmax_raise_no_error_in_a_rule():
    def loss(z, t, y, a):
        pairs = [(z[:1], t), (z, t[0]), (z[0], t[0])]
        return [F.kl_div(x.log_softmax(-1), p.softmax(-1), reduction="batchmean") for x, p in pairs]

    inputs = given()
    assert_matches(evaluate(rewritten(loss)[0], inputs), evaluate(loss, inputs, torch.float64))


def masks_joined_from_constants(z, t, y, a):
    each = each_token(z, y)
    early, late = (torch.cat([z.new_zeros(k), z.new_ones(N - k)]) for k in (1, 4))
    blocked = [torch.cat([z.new_zeros(k), z.new_full([V - k], -INF)]) for k in (100, 200)]
    totals = [(z + mask).logsumexp(-1) + each for mask in blocked]
    return (each * early).sum() - (each * late).sum(), totals[0] - 2 * totals[1]


def counts_of_constants(z, t, y, a):
    each = each_token(z, y)
    return each / torch.ones_like(y).sum() - each / torch.ones_like(y[:2]).sum()


def two_bases(z, t, y, a):
    return (z.softmax(-1) * (torch.logaddexp(z, t) - torch.logaddexp2(z, t))).sum(-1)


def a_layer_with_deprecated_scales(z, t, y, a):
    return each_token(torch.addmm(2, z, t[:, :N], z), y) + each_token(
        torch.addmm(2, z, 3, t[:, :N], z), y
    )


@pytest.mark.filterwarnings("ignore:This overload of addmm")
@pytest.mark.parametrize(
    "loss",
    [masks_joined_from_constants, counts_of_constants, two_bases, a_layer_with_deprecated_scales],
)
def test_calls_that_look_alike_are_not_taken_for_each_other(loss):
    inputs = given()
    assert_matches(fused(loss, inputs), evaluate(loss, inputs, torch.float64), 1e-4, 1e-4)


@pytest.mark.parametrize("numerics", ["stable", "strict"])
def test_two_fills_that_cancel_leave_nothing(numerics):
    def loss(z, t, y, a):
        logs, others = (x.masked_fill(torch.arange(V) > 200, LOWEST) for x in (z, t))
        logs, gap = logs.log_softmax(-1), logs.log_softmax(-1) - others.log_softmax(-1)
        return gap.mean(-1).square(), (t.softmax(-1) * gap).sum(-1), (logs - others).mean(-1)

    inputs = given()
    want = evaluate(loss, inputs, torch.float64)
    assert_matches(fused(loss, inputs, numerics=numerics), want, 1e-4, 1e-5)


def test_a_fill_cancels_against_a_row_s_own_offset():
    def loss(z, t, y, a):
        return (z.softmax(-1) * (z.log_softmax(-1) * 0.5 - t.detach() + a.detach()[:, None])).sum(
            -1
        )

    inputs = given()
    inputs[1][2] = inputs[3][2] = LOWEST
    assert_matches(fused(loss, inputs)[:1], evaluate(loss, inputs, torch.float64)[:1], 1e-4, 1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, t, y, a: F.smooth_l1_loss(
            t.log_softmax(-1), z.detach().log_softmax(-1), reduction="none"
        ).mean(-1),
        lambda z, t, y, a: F.smooth_l1_loss(
            t.log_softmax(-1), z.detach(), reduction="none", beta=0.0
        ).mean(-1),
        lambda z, t, y, a: F.nll_loss(z.log_softmax(-1).clamp(min=-100), y),
        lambda z, t, y, a: z.softmax(-1).clamp(min=1e-7).log().gather(-1, y[:, None]).mean(),
        lambda z, t, y, a: (z.log_softmax(-1) - t.log_softmax(-1)).clamp(-9, 9).square().mean(-1),
        lambda z, t, y, a: (F.hardsigmoid(z.log_softmax(-1) + 6) * t.detach()).sum(-1),
        lambda z, t, y, a: F.cross_entropy(z.clamp(-5, 5), y),
        lambda z, t, y, a: F.cross_entropy(z.tanh().clamp(-0.5, 0.5), y),
    ],
)
def test_a_live_nan_reaches_just_the_gradients_that_it_does_in_eager(loss):
    inputs = given()
    inputs[0][1, 7] = NAN
    assert_matches(fused(loss, inputs), evaluate(loss, inputs, torch.float64))
