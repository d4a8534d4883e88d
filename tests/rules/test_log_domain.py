"""What the log domain keeps, leaves alone and refuses. `idioms/log_domain.py` has its repairs."""

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, NAN, assert_matches, evaluate, rewritten
from idioms import noise
from idioms.log_domain import EDGES, ROWS, WEIGHTS, by_scatter_add, scaled_forward, scalings
from torch import exp, log, tensor
from torch.utils.checkpoint import checkpoint


def checked(fn, *inputs, atol=1e-5):
    compiled, record = rewritten(fn)
    assert_matches(evaluate(compiled, inputs), evaluate(fn, inputs, torch.float64), atol=atol)
    return record


@pytest.mark.parametrize("spoiled", [-1e3, NAN])
def test_a_negative_or_nan_factor_keeps_its_nan(spoiled):
    weights = WEIGHTS.clone()
    weights[1, 2] = spoiled
    fn, _ = rewritten(lambda z, w: log(exp(z) @ w.T))
    got, want = fn(ROWS, weights), log(exp(ROWS.double()) @ weights.double().T)
    assert want[:, 1].isnan().all()
    assert_matches([got], [want])


def test_a_share_is_at_most_one_and_is_one_when_it_is_alone():
    fn, _ = rewritten(by_scatter_add)
    scores = torch.linspace(-300, 300, 9000).view(-1, 9)
    shares = torch.stack([fn(row, EDGES[1]) for row in scores])
    assert shares.max() == 1 and (shares[:, -1] == 1).all()


def test_sinkhorn_in_place_and_without_gradients():
    @torch.no_grad()
    def balanced(z):
        q = exp(z / 0.05).t()
        q /= q.sum()
        for _ in range(3):
            q /= q.sum(1, keepdim=True)
            q /= q.sum(0, keepdim=True)
            q /= q.shape[1]
        return q.t()

    fn, record = rewritten(balanced)
    for z in (noise(8, 12) / 4, noise(8, 12) * 4):
        assert_matches([fn(z)], [balanced(z.double())], atol=1e-30)
    assert balanced(z).isnan().all() and record.rules == {"logexp.log_domain"}


def test_a_segment_softmax_that_is_already_shifted_is_left_alone():
    def shifted(score, node):
        top = score.new_zeros(5).scatter_reduce_(
            0, node, score.detach(), "amax", include_self=False
        )
        weight = exp(score - top.index_select(0, node))
        return weight / score.new_zeros(5).scatter_add_(0, node, weight)[node]

    assert not any(rule.startswith("logexp") for rule in checked(shifted, *EDGES).rules)


def test_a_weight_that_may_have_underflowed_does_not_remove_an_overflow():
    def shares(z, y):
        terms = exp(z) * F.pad(exp(y), (0, 0))
        return terms / terms.sum()

    fn, record = rewritten(shares)
    assert fn(tensor([200.0, 0]), tensor([-200.0, 0])).isnan().all()
    assert_matches([fn(tensor([200.0, 199]), tensor([0.0, 1]))], [tensor([0.5, 0.5])])
    assert "logexp.log_domain" in record.rules


LARGE = noise(130, 128) + torch.linspace(-200, 200, 130)[:, None], noise(128, 96, seed=1)


def test_large_products_end_in_a_logarithm_or_in_attention():
    def both(z, w):
        return log(exp(z) @ (w > 0).to(z.dtype)), exp(z) @ w / exp(z).sum(1, keepdim=True)

    assert not checked(both, *LARGE, atol=3e-5).misses


def test_other_large_products_are_reported():
    fn, record = rewritten(lambda z, w: exp(z[:, :96]) / (exp(z) @ exp(w)))
    fn(*LARGE)
    assert "too many terms" in record.reasons and "logexp.log_domain" not in record.rules


def test_a_running_sum_of_signed_terms_that_starts_with_none():
    z = tensor([[-INF, -INF, -200, -199, 5, 150, 149.0]])
    checked(
        lambda z, w: exp(z[:, 2:]) / (w * exp(z)).cumsum(1)[:, 2:],
        z,
        tensor([1, 1, 2, -3, 1, 1, -1.0]),
    )


def test_logarithms_along_a_chain_share_its_steps():
    sizes = []
    for steps in (6, 12):
        fn, record = rewritten(scaled_forward)
        fn(noise(steps, 3), noise(3, 3))
        sizes.append(len(record.graphs[0].graph.nodes) / (steps - 1))
    assert sizes[1] < 1.15 * sizes[0]


WEIGHTED_MEANS = {
    "sum": lambda x, w: (w * exp(x)).sum() / exp(x).sum(),
    "reciprocal": lambda x, w: exp(x).sum().reciprocal() * (w * exp(x)).sum(),
    "viewed": lambda x, w: (w * exp(x)).sum()[None] / exp(x).sum(0, keepdim=True).expand(3),
    "dot": lambda x, w: exp(x) @ w / exp(x).sum(),
    "running": lambda x, w: (w * exp(x)).cumsum(0) / exp(x).cumsum(0),
    "added": lambda x, w: (w[0] * exp(x[0]) + w[1] * exp(x[1])) / exp(x).sum(),
    "scattered": lambda x, w: x.new_zeros(1).index_add(0, x.long() * 0, w * exp(x)) / exp(x).sum(),
}


@pytest.mark.parametrize("spelling", WEIGHTED_MEANS)
def test_a_weight_of_zero_keeps_its_gradient(spelling):
    fn, _ = rewritten(WEIGHTED_MEANS[spelling])
    for x in ([0.0, -100], [0.0, -300], [300.0, 0], [100.0, 2], [100.0, 101], [-120.0, -121]):
        for w in ([0.0, 1], [0.0, 0], [1.0, 0]):
            given = [tensor(x), tensor(w)]
            want = evaluate(WEIGHTED_MEANS[spelling], given, torch.float64)
            assert_matches(evaluate(fn, given), want)


@pytest.mark.parametrize(
    "weight",
    [lambda p: p**30, lambda p: 0.5 ** (2 / p), lambda p: F.softmin(2 / p, 0)],
)
def test_no_computed_weight_is_trusted_to_be_zero(weight):
    def twice(x, p):
        terms = weight(p) * exp(x)
        return terms / terms.sum(), log((weight(p) * exp(x * 0))[1:].sum() * exp(x[1]) + 1e-3)

    assert all(x.isnan().all() for x in rewritten(twice)[0](tensor([0.0, 150]), tensor([1, 0.01])))


@pytest.mark.parametrize(
    "fn, x, y",
    [
        (lambda x, y: log((y * y * exp(x)).sum()), [0, 150], [1, 1e-25]),
        (lambda x, y: log((y * exp(x)).square().sum()), [45, 0], [0, 1]),
        (lambda x, y: log(exp(x).sum(0).clamp(min=1.0)) * y, [0, -INF], [1, 1]),
        (lambda x, y: log((((exp(x) - exp(y)) * (x > y)) ** 1.5).sum()), [1, 2], [0, 3]),
        (lambda x, y: log((exp(x).detach() ** y.detach()).sum()) * y[1], [0, 1], [INF, 1]),
        (lambda x, y: log(((x.exp() + y[:, None].exp()).tril()).sum(1)), [100, 300], [-200, 0]),
    ],
)
def test_special_points(fn, x, y):
    got, want = (
        evaluate(f, [tensor(x).float(), tensor(y).float()], dtype)
        for f, dtype in ((rewritten(fn)[0], None), (fn, torch.float64))
    )
    assert_matches(got, want)


def test_a_diagonal_does_not_remove_a_nan():
    fn, _ = rewritten(lambda a, b: log(torch.diag(exp(a)) @ exp(b)))
    found = fn(tensor([0.0, 200]), tensor([[NAN, 1], [1, 1]]))
    assert_matches([found], [tensor([[NAN, 1], [NAN, 201]])])


def test_a_cumulative_share_never_falls():
    fn, _ = rewritten(lambda z: (sums := exp(z).cumsum(1)) / sums[:, -1:])
    shares = fn(noise(2000, 5) * 8)
    assert (shares.diff() >= 0).all() and shares.max() == 1


def test_a_large_product_inside_a_longer_expression_is_a_weight():
    z, w = LARGE
    checked(lambda z, w: log(((z.softmax(1) @ w.abs()) * exp(z[:, :96])).sum(1)), z, w, atol=1e-4)


@pytest.mark.parametrize(
    "guard", [lambda total: total + 1e-8, lambda total: total.clamp(min=1e-30)]
)
def test_a_chain_of_ratios_stays_scaled_in_spite_of_epsilons(guard):
    def balanced(x):
        q = exp(x)
        for dim in (1, 0) * 4:
            q = q / guard(q.sum(dim, keepdim=True))
        return q.sqrt()

    checked(balanced, tensor([[100.0, -20], [100, -25]]), atol=1e-4)


@pytest.mark.parametrize("weight", [lambda w: w, lambda w: w**2, lambda w: (w * 1e-20).relu()])
def test_a_weight_of_zero_under_an_epsilon_gives_what_eager_does(weight):
    def fn(x, w):
        return log((exp(x) * weight(w)).sum() + 1e-3)

    checked(fn, tensor([0.0, -200]), tensor([0.0, 1]))
    found = rewritten(fn)[0](tensor([125.0, 0]), tensor([1e-30, 1]).requires_grad_())
    truth = fn(tensor([125.0, 0]).double(), tensor([1e-30, 1]).double())
    assert found.isnan() or found.item() == pytest.approx(truth.item(), rel=1e-5)


@pytest.mark.parametrize(
    "fn, x, w",
    [
        (lambda x, w: (exp(x) * F.softplus(w)).prod(0) + 1e-3, [80, 80, 80], [1, 1, -120]),
        (lambda x, w: (exp(x) * F.relu(exp(-w) - exp(-2 * w))).sum(), [200, 0], [120, 1]),
        (lambda x, w: (exp(x) * F.softplus(w)).sum(), [89.2, -40], [-105, 1]),
        (lambda x, w: (exp(x) * w).sum(), [0, INF], [1, 0]),
        (lambda x, w: (exp(x) * (1 - w.softmax(0))).sum(), [0, 90], [0, 20]),
        (lambda x, w: exp(x).sum() - exp(x)[0] + exp(w).sum(), [90, 70], [0, 0]),
    ],
)
def test_a_zero_that_cannot_be_trusted_keeps_the_nan(fn, x, w):
    given = [tensor(x).float(), tensor(w).float()]
    assert evaluate(rewritten(lambda x, w: log(fn(x, w)))[0], given)[0].isnan()


def test_scalings_that_are_read_as_ordinary_tensors_are_right():
    fn, _ = rewritten(scalings)
    given = [ROWS.clamp(-95, 60), WEIGHTS[:, 0], WEIGHTS[0]]
    want = scalings(*(x.double() for x in given))
    assert_matches(fn(*given)[2:], want[2:], atol=1e-44)


def full(number, last=None):
    matrix = torch.full((128, 128), float(number))
    matrix[-1] = number if last is None else last
    return matrix


@pytest.mark.parametrize(
    "fn, given",
    [
        (lambda x, w, y: log(exp(x) * w**2 + exp(y)), [60, 1e-23, -104.3]),
        (
            lambda x, z: log((F.softplus(x) * exp(z * 0)).sqrt() * exp(z) + exp(z) * 1e-30),
            [-105, -60],
        ),
        (lambda a, b: log(F.softplus(a.T) @ exp(b)), [full(-105, 0), full(0, -120)]),
        (lambda a, c: log(((exp(a.T) @ exp(a)) * exp(c)).sum(-1)), [full(-52, -51.7), full(-5)]),
        (lambda x, b: log(exp(x).sum()) + exp(x) / (exp(x).sum() + b), [[88, 88.5], 1]),
        (lambda x: (exp(x) * 100).sum() / exp(x).sum() + x[0] / 1e9, [[-1e9, -1e9]]),
        (lambda x, w: (exp(x) * w).cumsum(0) / (exp(x) * w).sum(), [[-106, -105], [1e18] * 2]),
        (lambda x, w: (exp(x) * w).cumsum(0) / (exp(x) * w).sum(), [[-110, -101], [1e30] * 2]),
        (lambda s, v: exp(s) @ v / exp(s).sum(-1, keepdim=True), [[[50, -60]], [[0], [1e20]]]),
        (lambda x, y: log(exp(x.clamp(-200, 200)).sum() + exp(y).sum()), [[-110, -111], [-150]]),
        (lambda x: exp(x.masked_fill(x > -599, -1e3)).sum() / exp(x).sum(), [[-600, -599, -598]]),
        (lambda x, s: log((s * exp(x)).sum() + 1), [[100, 80, 100], [1, 1, -1]]),
        (lambda x, s: log((s * exp(x)).cumsum(0) + 1), [[100, 80, 100], [1, 1, -1]]),
        (lambda x, y: log((exp(y) * (exp(y) > exp(x))).sum() + exp(x)), [95, [99, 90]]),
        (lambda x: exp(x).gather(0, exp(x).argmax(0, True)) / exp(x).sum(), [[95, 100, 90]]),
        (lambda x: log(exp(x).where(exp(x) >= exp(x).max() / 2, 0).sum()), [[-110, -111]]),
        (lambda x, w: (exp(x) * w).max() / (exp(x) * w).sum(), [[-105, -106], [1e4] * 2]),
        (lambda x, w: log(1 + F.pad(e := exp(x) * w, (0, 1)) / e.sum()), [[-105], [1e4]]),
        (lambda x: log(x.sigmoid()[x.sigmoid().argmax(0, True)]), [[-130, -120, -110]]),
        (lambda x: (v := (p := x.softmax(0)[1:])[p.topk(2)[1]]) / v.sum(), [[120, 3, 1, 0, 2]]),
        (lambda x: exp(x).masked_fill(exp(x) == 0, 0) / exp(x).sum(), [[-110, -111]]),
        (lambda x: exp(x) * (exp(x).sum() > 0) / exp(x).sum(), [[-110, -111]]),
        (lambda x: exp(x).where(x > log(exp(x).median()), 0) / exp(x).sum(), [[-110, -111]]),
        (lambda x: exp(x)[exp(x[1:]).argmax(0, True) + 1] / exp(x).sum(), [[95, 96, 97]]),
        (lambda s, v: (exp(s) @ v).relu() / exp(s).sum(), [[[-110, -111]], [[1], [2]]]),
        (lambda s, v: (exp(s) @ v).relu() * exp(-s[0, 0]) / v.exp().sum(), [[[-110]], [[1]]]),
    ],
)
def test_what_comes_out_finite_is_right(fn, given):
    given = [torch.as_tensor(x).float() for x in given]
    got, want = rewritten(fn)[0](*given), fn(*(x.double() for x in given))
    assert_matches([got], [want.where(got.isfinite(), got)], atol=0)


def test_a_weight_that_underflows_before_it_is_widened_is_no_true_zero():
    fn, record = rewritten(lambda x, w: log((w**2 * exp(x)).sum()))
    assert fn(tensor([30.0, 1]).half(), tensor([1e-4, 1]).half()).isnan()
    assert "computed in float16" in record.reasons
    fn, _ = rewritten(lambda x, c: log(1 + exp(x) * c), dynamic=True)
    assert fn(tensor([0.0, 120]), 1e-50)[1].isnan()


def test_a_returned_length_keeps_its_own_gradient_at_zero():
    def energy(p):
        length = p.norm(dim=1)
        return length, log(1 + length).sum()

    compiled = torch.compile(energy, backend="fusepass", options={"fusepass.kernels": False})
    length, total = compiled(tensor([[0.0, 0], [3, 4]], requires_grad=True))
    assert_matches(torch.autograd.grad(total, length), [tensor([1, 1 / 6])])


def test_the_weights_alone_share_out_a_row_that_is_masked_whole():
    fn, _ = rewritten(lambda x, w: exp(x) * w / (exp(x) * w).sum())
    weights = tensor([1, 1.5, 3])
    assert_matches([fn(torch.full((3,), -1e9), weights)], [weights / weights.sum()])


def test_values_that_are_mixed_under_no_grad_get_no_gradient():
    def attend(scores, values):
        weights = exp(scores.detach())
        with torch.no_grad():
            mixed = weights @ values
        return mixed / weights.sum(-1, keepdim=True) + values

    checked(attend, noise(128, 128), noise(128, 128, seed=1))


@pytest.mark.parametrize(
    "fn", [lambda x: exp(x).cumsum(0).prod().log(), lambda x: (1 + exp(x)).prod(0).log()]
)
def test_a_product_of_large_factors_has_a_right_second_derivative(fn):
    def curvature(fn, x):
        (slope,) = torch.autograd.grad(fn(x.requires_grad_()), x, create_graph=True)
        return torch.autograd.grad(slope @ x.new_tensor([0.5, 0.75, 1]), x)

    compiled = torch.compile(fn, backend="fusepass", options={"fusepass.kernels": False})
    x = tensor([20.0, 61, -86])
    assert_matches(curvature(compiled, x.clone()), curvature(fn, x.double()), atol=1e-5)


def test_an_overflow_over_an_overflow_reaches_the_gradient():
    fn, _ = rewritten(lambda x, w: w.detach().cosh() / x.cosh().sum())
    value, gradient, _ = evaluate(fn, [tensor([95.0, 0]), tensor([95.0, 0])])
    assert value[0].isnan() and gradient.isnan().any()


@pytest.mark.parametrize("scale", [1, 15])
@pytest.mark.parametrize(
    "rest", [lambda share: log(1 - share + 1e-8), lambda share: (-share).log1p()]
)
@pytest.mark.parametrize(
    "total", [lambda e: e.cumsum(0), lambda e: e.square().sum(0).sqrt(), lambda e: e + e.flip(0)]
)
def test_no_rounding_takes_a_share_above_one(total, rest, scale):
    def fn(z, w):
        return rest((e := exp(z) * w) / total(e))

    z, w = (noise(5, 1000) * scale).clamp(-40, 40), noise(5, 1000, seed=1).abs() + 0.1
    got, eager = rewritten(fn)[0](z, w), fn(z, w)
    assert not eager.isnan().any() and not got.isnan().any()


def test_a_guard_against_a_sum_of_zero_does_not_stop_the_repair():
    def shares(z):
        total = exp(z).sum(1, keepdim=True)
        return exp(z) / torch.where(total > 0, total, 1)

    checked(shares, noise(4, 5) + 100)


def test_a_norm_that_overflows_reaches_the_gradient():
    fn, record = rewritten(lambda x: log(exp(x) / exp(x).norm()))
    assert evaluate(fn, [tensor([50.0, 51, 49])])[1].isnan().any()
    assert "cannot be rescaled" in record.reasons


@pytest.mark.parametrize(
    "fn",
    [
        lambda e: log(e.cumsum(1) - e + 1e-7),
        lambda e: e / (e @ torch.ones(4, 4).triu() + -e + 1e-7),
        lambda e: log(e.sum(1, keepdim=True) - e.cumsum(1) + e),
        lambda e: log(1 - e[:, :2].cumsum(1) / e[:, :2].sum(1, keepdim=True) + 1e-7),
    ],
)
def test_what_cancels_exactly_in_eager_still_does(fn):
    def weighted(z, w):
        return fn(exp(z) * w)

    given = noise(500, 4), noise(500, 4, seed=1).abs() + 0.1
    assert_matches([rewritten(weighted)[0](*given)], [weighted(*given)])


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("scores", [[-103, -99], [-102, -99], [-80, -79], [-86, -85]])
def test_a_sum_that_is_not_shifted_divides_its_own_terms(scores, is_trained):
    def within_the_cutoff(x, r):
        e = exp(x) * (1 - (r if is_trained else r.detach())).relu() ** 2
        return e / e.sum()

    given = [tensor(scores).float(), tensor([0.0, 2])]
    got, eager = (evaluate(f, given) for f in (rewritten(within_the_cutoff)[0], within_the_cutoff))
    assert got[0].tolist() == [1, 0] and (got[1].isfinite() >= eager[1].isfinite()).all()


@pytest.mark.parametrize("level", [-80, -99, -101, -103])
def test_a_marginal_of_zero_does_not_hide_a_sum_with_few_digits(level):
    def plan(scores, a, b):
        kernel, v = exp(scores), torch.ones_like(b)
        for _ in range(2):
            u = a / (kernel @ v)
            v = b / (kernel.t() @ u)
        return u[:, None] * kernel * v

    given = level - tensor([[0.0, 0, 1], [3, 2, 1]]), tensor([0.5, 0.5]), tensor([0.5, 0.5, 0])
    got, want = evaluate(rewritten(plan)[0], given)[0], evaluate(plan, given, torch.float64)[0]
    assert_matches([got], [want.where(got.isfinite(), got)])
    assert level < -80 or got.isfinite().all()


@pytest.mark.parametrize("fill", [-INF, -1.5e38])
def test_a_soft_maximum_leaves_out_an_absent_score_beside_ones_that_overflow(fill):
    def soft_maximum(x):
        weight = exp(x * 2)
        return (weight * x).sum() / weight.sum() * 8

    x = tensor([100.0, 99.5, fill])
    value, slopes = evaluate(rewritten(soft_maximum)[0], [x])
    assert_matches([value, slopes[:2]], evaluate(soft_maximum, [x[:2]], torch.float64), atol=8e-4)
    assert slopes[2] == 0


def test_the_logarithm_of_a_product_of_sums_that_overflow():
    checked(lambda z: log((1 + exp(z)).prod(1)), ROWS)
    checked(lambda z: log((exp(-z) + exp(z / 2)).cumprod(1)), ROWS / 2 + 60)


def guarded_by_a_positive_total(x, w):
    terms = exp(x) * w
    return terms / torch.where(terms.sum() > 0, terms.sum(), 1.0)


def guarded_by_a_floor(x, w):
    total = (terms := exp(x) * w.relu()).sum()
    return terms / torch.where(total > 1e-6, total, 1.0)


def share_above_the_mean(x, w):
    return ((e := exp(x)) * (e > e.mean())).sum() / e.sum()


@pytest.mark.parametrize(
    "fn", [guarded_by_a_positive_total, guarded_by_a_floor, share_above_the_mean]
)
def test_a_comparison_that_an_overflow_spoils_keeps_its_nan(fn):
    got = evaluate(rewritten(fn)[0], [tensor([95.0, 1, 2]), tensor([0.0, 1, 1])])
    assert got[0].isnan().any()


def test_a_guarded_softmax_over_a_bool_mask_is_repaired():
    checked(guarded_by_a_positive_total, tensor([95.0, 96, 2]), tensor([False, True, True]))


def test_an_infinite_tensor_power_keeps_its_nan_gradients():
    fn, _ = rewritten(lambda x, a: log((exp(x) ** a).sum()))
    _, *gradients = evaluate(fn, [tensor([1, INF, 0]), tensor(0.5)])
    assert not any(x.isfinite().all() for x in gradients)


def guarded_share(e):
    return e / torch.where(e.sum() == 0, 1.0, e.sum())


@pytest.mark.parametrize(
    "of_exponentials, level",
    [
        (lambda e: log(guarded_share(e)), -120),
        (lambda e: log(e / (e.sum() + (e.sum() == 0))), -120),
        (lambda e: (p := guarded_share(e)) / p.sum(), -120),
        (lambda e: (k := e.masked_fill(F.normalize(e, 1, 0) < 0.1, 0)) / k.sum(), 95),
        (lambda e: (e * (e**0.1 > 1e-6)).sum() / e.sum(), -120),
        (lambda e: (e * (e / e.max() > 0.3)).sum() / e.sum(), 95),
        (lambda e: (e * (e - e.mean() > 0)).sum() / e.sum(), 95),
        (lambda e: log((e * (e > e.median())).sum() + 1), 95),
        (lambda e: log(1 + (e * (log(e + e.max()) < 95.5)).sum()), 95),
        (lambda e: log(1 + (e * ((e / e.sum()).nan_to_num() > 0.1)).sum()), 95),
        (lambda e: (e * (e * (e > e.mean()) / e.sum() > 0.1)).sum() / e.sum(), 95),
    ],
)
def test_no_repair_hides_a_choice_that_exponentials_have_spoiled(of_exponentials, level):
    fn, _ = rewritten(lambda x: of_exponentials(exp(x)))
    assert not fn(level - torch.arange(3.0)).isfinite().any()


def test_a_threshold_and_a_last_guard_do_not_stop_a_repair():
    x = tensor([95.0, 94, -120])
    checked(lambda x: guarded_share(exp(x)), x)
    checked(lambda x: log(((e := exp(x)) * (e > 0.5)).sum()), x)
    checked(lambda x: (e := exp(x)) * ((e - 1).abs() < 2), x)


def lifted_past_its_guard(x):
    return (e := exp(x - 110) ** 0.1) / torch.where(e.sum() == 0, 1e-8, e.sum())


def below_a_threshold_in_half(x):
    return (kept := (e := exp((x + 11.3).half())) * (e < 1e5)) / kept.sum()


def by_a_narrowed_weight(x):
    return log((exp(x * -120 + 80) * tensor([1, 1e-50], dtype=torch.float64).to(x.dtype)).sum())


def by_a_weight_in_half(x):
    return log((exp((x * -20).half()) * (x.detach() * -1e-8).half()).sum())


def by_a_layer_of_underflows(x):
    return log((exp(x + 110) * F.linear(exp(-x - 110), torch.eye(2), x * 0).relu()).sum() + 1)


def chosen_inside_the_exponent(x):
    e = exp(x := x + 100)
    return (kept := exp(x.masked_fill(e < e.mean(), -INF))) / kept.sum()


def picked_inside_the_exponent(x):
    return log(exp((x := 100 - x)[exp(x).topk(1).indices]).sum())


def widened_before_its_threshold(x):
    return (kept := (e := exp((x + 11.3).half()).float()) * (e < 1e5)) / kept.sum()


def chosen_by_a_softmax(x):
    return log(torch.where((x * 110).softmax(0) > 0, exp(x * -110 + 95), 0).sum())


def by_a_remainder(x):
    shares = torch.cat([x * 0 + 0.5, 1 - (x * 0 + 0.5).sum(0, keepdim=True)])
    return log((exp(torch.cat([x, x[:1] + 100])) * shares).sum())


def chosen_through_a_layer(x):
    return (e := exp(x + 100)) * (F.linear(e, tensor([[1.0, -1]] * 2), x * 0) > 0) / e.sum()


@pytest.mark.parametrize(
    "fn",
    [
        lifted_past_its_guard,
        below_a_threshold_in_half,
        by_a_narrowed_weight,
        by_a_weight_in_half,
        by_a_layer_of_underflows,
        by_a_remainder,
        chosen_inside_the_exponent,
        picked_inside_the_exponent,
        widened_before_its_threshold,
        chosen_by_a_softmax,
        chosen_through_a_layer,
    ],
)
def test_a_zero_that_may_be_an_accident_leaves_eager_s_result(fn):
    x = tensor([0.0, -1])
    assert_matches([rewritten(fn, kernels=False)[0](x)], [fn(x)])


@pytest.mark.parametrize(
    "fn, x, y",
    [
        (lambda x, y: log((exp(y) * (1 / x.cosh())).sqrt().sum()), [0, 90.0], [-110.0, 0]),
        (lambda x, y: (t := (exp(y) / x.cosh()).sqrt())[0] / t.sum(), [0, 90.0], [-110.0, 0]),
        (lambda x, y: (t := exp(y) * x.cosh())[0] / t.sum(), [0, 90.0], [-30.0, -120]),
        (lambda x, y: log(exp(y) / x**8).sigmoid(), [1e-6], [-120.0]),
        (lambda x, y: exp(y[0]) * x**8 / exp(y[1]), [2e-6], [170.0, 95]),
        (lambda x, y: log((exp(y) * x**8).sum(dtype=torch.float64)), [2e-6, 1], [120.0, 0]),
        (lambda x, y: log((exp(y) / x.exp2()).sum()), [-149.9], [-110.0]),
        (lambda x, y: log((exp(y) * x.exp2()).prod()), [-149.9] * 2, [-110.0] * 2),
        (
            lambda x, y: log(exp(y.expand(128, 128)) @ (1 / x.cosh())[:, None].expand(128, 128)),
            [88.0] + [90.0] * 127,
            [100.0],
        ),
    ],
)
def test_a_result_that_a_weight_out_of_range_decides_stays_no_number(fn, x, y):
    assert not rewritten(fn)[0](tensor(x), tensor(y)).isfinite().any()


def test_a_soft_maximum_of_nothing_is_zero_over_an_epsilon():
    x = torch.full((3,), torch.finfo(torch.float32).min)
    checked(lambda x: (exp(x) * x).sum() / (exp(x).sum() + 1), x)


def test_a_weight_that_is_computed_outside_a_checkpoint_may_have_underflowed():
    def share(x, w):
        return (terms := exp(x) * w) / terms.sum()

    fn, _ = rewritten(lambda x, a: checkpoint(share, x, a**2, use_reentrant=False))
    assert evaluate(fn, [tensor([120.0, 5]), tensor([1e-23, 1])])[0].isnan().any()


def test_a_sum_of_inputs_may_have_overflowed():
    fn, _ = rewritten(lambda x, a, b: log(exp(x) / (a + b) + 1))
    assert fn(tensor([100.0]), tensor([3e38]), tensor([3e38])).isnan()


def test_a_computed_zero_beside_a_large_exponent_spoils_no_small_sum():
    weights = tensor([0.0, 1, 1])
    fn, _ = rewritten(lambda x: log(exp(x) / (exp(x) * weights**2).sum())[1:])
    assert_matches([fn(tensor([0.0, -90, -91]))], [tensor([0.0, -1]).log_softmax(0)], atol=1e-5)
    fn, _ = rewritten(lambda x: (exp(x) * weights**2).sum().log1p())
    assert_matches([fn(tensor([88.0, -15, -99]))], [exp(tensor(-15.0))], atol=0)


def test_a_computed_zero_beside_a_large_exponent_keeps_the_second_derivative():
    def loss(x):
        return log((exp(x) * tensor([0.0, 1, 1]) ** 2).sum())

    x, hessian = tensor([70.0, -20, -21]), torch.autograd.functional.hessian
    assert_matches([hessian(rewritten(loss, kernels=False)[0], x)], [hessian(loss, x.double())])


def test_a_probability_of_zero_to_a_count_of_zero_is_one():
    fn, _ = rewritten(lambda z, counts: log((z.softmax(0) ** counts).prod()))
    z, counts = tensor([-INF, 1, 2]), tensor([0, 2, 1])
    assert_matches([fn(z, counts)], [log((z.softmax(0) ** counts).prod())])


@pytest.mark.parametrize("size", [1e-30, 1e-24, 1e-16, 1e20, 1e30])
def test_a_weighted_mean_of_extreme_values_has_its_gradient(size):
    def mean(x):
        return (exp(x) * tensor([size, 3 * size])).sum() / exp(x).sum()

    x = tensor([0.0, 1])
    assert_matches(evaluate(rewritten(mean)[0], [x]), evaluate(mean, [x], torch.float64), atol=0)


def test_a_signed_sum_that_cancels_keeps_its_slope():
    checked(lambda x: log((exp(x) * tensor([1.0, -1])).sum() + 1e-10), torch.zeros(2))


def test_a_large_product_over_an_overflow_keeps_its_nan_gradient():
    x, k = torch.full((128, 128), 89.5), torch.full((128, 128), 41.0)
    fn, _ = rewritten(lambda x, k: (exp(k) @ exp(k).T) / exp(x).sum(-1, keepdim=True))
    assert evaluate(fn, [x, k])[1].isnan().all()


def test_log1p_of_a_hugely_negative_sum_has_nan_gradients():
    fn, _ = rewritten(lambda x, w: (exp(x) * w).sum().log1p())
    assert all(x.isnan().any() for x in evaluate(fn, [tensor([100.0, 1]), tensor([-1.0, 1])]))


@pytest.mark.parametrize("padding", [-240, -1e4, -INF])
def test_a_running_sum_of_any_length_has_a_second_derivative_behind_padding(padding):
    def total(x):
        return (exp(x).cumsum(0) / exp(x).sum()).sum()

    x, hessian = tensor([padding, 0.0, 1, 2]), torch.autograd.functional.hessian
    fn, record = rewritten(total, dynamic=True, kernels=False)
    assert_matches([hessian(fn, x)], [hessian(total, x.double())])
    assert "logexp.log_domain" in record.rules


@pytest.mark.parametrize("huge", [3e7, INF])
def test_a_weight_over_an_infinite_sum_is_no_weight_of_zero(huge):
    def plan(s):
        u = torch.ones(2) / exp(s).sum(1)
        return u[:, None] * exp(s) * (torch.ones(2) / (u @ exp(s)))

    want = plan(tensor([[500, 0], [0, 1]]).double())
    got = rewritten(plan)[0](tensor([[huge, 0], [0, 1]]))
    assert ((got - want).abs() < 1e-5).logical_or(got.isnan()).all()
    share, _ = rewritten(lambda s, weights: exp(s) * (weights / exp(s).sum()))
    assert share(tensor([INF, 0]), torch.ones(2))[0].isnan()


def test_an_overflow_over_a_computed_overflow_has_a_nan_gradient():
    fn, _ = rewritten(lambda x: (exp(tensor([95.0, 1]) + x.detach() * 0) / x.cosh()).sum().log())
    assert all(x.isnan().any() for x in evaluate(fn, [tensor([95.0, 96])]))


@pytest.mark.parametrize(
    "odds", [lambda x: exp(x) / (1 - exp(x)), lambda x: exp(x) / (0 + exp(x) * x.detach())]
)
def test_a_divisor_keeps_the_sign_of_its_zero(odds):
    x = tensor([0.0, -0.0, -1])
    assert_matches([rewritten(odds)[0](x)], [odds(x)])


def test_a_difference_of_products_with_a_common_factor_keeps_its_digits():
    def interval(high, low, y):
        return log(high.sigmoid() * exp(y) - low.sigmoid() * exp(y) + 1e-8)

    given = tensor([15.0, 14, 15]), tensor([14.0, 13, 14]), tensor([20.0, 60, 100])
    got, want = rewritten(interval)[0](*given), interval(*(x.double() for x in given))
    assert ((got - want)[:2].abs() < 0.05).all() and not (got - want)[2].abs() > 0.05


@pytest.mark.parametrize("y", [[120.0, 0], [0.0, -120]])
def test_expm1_of_an_underflow_is_no_exact_zero(y):
    def hazard(z, y):
        return (exp(y) * -torch.expm1(-exp(z))).sum().log()

    fn, z = rewritten(hazard)[0], tensor([-110.0, 0])
    assert not fn(z, tensor(y)).isfinite()
    assert_matches([fn(z / 11, tensor(y))], [hazard(z.double() / 11, tensor(y).double())])


@pytest.mark.parametrize(
    "complement, offset",
    [
        (lambda e: torch.log1p(-e / e.sum(1, True)), 0),
        (lambda e: torch.log1p(-e / e.sum(1, True)), 90),
        (lambda e: log(1 + -e / e.sum(1, True)), 90),
        (lambda e: log(-1 * e / e.sum(1, True) + 1), 90),
        (lambda e: log(1 - e * 0.25 / (e / 4).sum(1, True)), 90),
        (lambda e: log(1 - e / 4 / e.mean(1, True)), 0),
        (lambda e: log(1 - e / (4 * e.mean(1, True))), 0),
    ],
)
def test_the_complement_of_a_whole_share_is_no_rounding_error(complement, offset):
    logits = F.pad(torch.linspace(24, 60, 300)[:, None], (0, 3))
    got = rewritten(lambda x: complement(exp(x)))[0](logits + offset)[:, 0]
    want = complement(exp(logits.double()))[:, 0]
    assert (~got.isfinite() | ((got - want).abs() < 1e-2)).all()


KEYS, VALUES = tensor([[False, True, True]]), tensor([[0.1], [0.2], [0.5]])


@pytest.mark.parametrize("scores", [[100, 88.5, 88.5], [100, -102, -101], [1, 100, 101.0]])
@pytest.mark.parametrize(
    "attend",
    [
        lambda x, v: (e := exp(x) * KEYS) @ v / e.sum(-1, keepdim=True),
        lambda x, v: (e := exp(x).masked_fill(~KEYS, 0)) / e.sum(-1, keepdim=True) @ v,
        lambda x, v: log(torch.einsum("ij,jk", exp(x) * KEYS, exp(v))),
    ],
)
def test_masked_attention_by_hand(attend, scores):
    assert not checked(attend, tensor([scores]).float(), VALUES).misses


def test_a_softmax_by_hand_before_a_layer_and_a_mask_of_rows():
    def loss(x, w, live):
        return (F.linear(exp(x) / exp(x).sum(-1, keepdim=True), w) * live[:, None]).sum()

    checked(loss, tensor([[88.5, 88.5], [100, 0]]), tensor([[2.0, 5]]), tensor([True, False]))


def test_a_scatter_under_vmap_keeps_its_gradient():
    node = tensor([0, 0, 1])

    def shares(s):
        return exp(s) / (torch.zeros_like(s).index_add(0, node, exp(s))[node] + 1e-16)

    assert checked(torch.func.vmap(shares), tensor([[0.0, 1, 2], [95, 96, 97]])).rules


def test_a_sum_less_a_term_that_is_computed_again():
    def later(x):
        return log(exp(x.flip(1)).cumsum(1).flip(1) - exp(x) + 1e-8)

    x = tensor([[1.0, 2.4], [1, 7.1], [1, 0.9]])
    assert_matches([rewritten(later)[0](x)], [later(x)])
    others, _ = rewritten(lambda z: log(exp(z @ z.T * 100).sum(1) - exp((z * z).sum(1) * 100)))
    assert others(F.normalize(noise(6, 16))).isnan().all()


@pytest.mark.parametrize("scores", [[88.0, 88.2, 87.9], [100.0, 99, 98], [0.0, 1, 2]])
@pytest.mark.parametrize(
    "term",
    [
        lambda e, total: (p := e / total) * p.log(),
        lambda e, total: (p := e / total) * (p.log() - tensor([0.0, 1, 2]).log_softmax(0)),
        lambda e, total: e * (e / total).log() / total,
        lambda e, total: (e / total).log() * e / total,
    ],
)
def test_the_entropy_of_a_ratio(term, scores):
    checked(lambda x: term(exp(x), exp(x).sum() + 1e-8).sum(), tensor(scores))


def test_the_entropy_of_a_ratio_with_an_absent_term():
    def entropy(x):
        p = exp(x) / (1 + exp(x).sum())
        return (p * p.log()).sum()

    value, slopes = evaluate(rewritten(entropy)[0], [tensor([1.0, 2, -INF])])
    want = evaluate(entropy, [tensor([1.0, 2])], torch.float64)
    assert_matches([value, slopes], [want[0], F.pad(want[1], (0, 1))])


@pytest.mark.parametrize(
    "share",
    [
        lambda x, w: exp(x) * w / (exp(x) * w).sum(1, True),
        lambda x, w: exp(x) / (exp(x).sum(1, True) + 1e-8),
        lambda x, w: exp(x[:, :1]) / (exp(x[:, :1]) + exp(x[:, 1:]).sum(1, True)),
        lambda x, w: exp(x) / torch.zeros_like(x).index_add(1, tensor([0, 0, 0]), exp(x))[:, :1],
    ],
)
def test_the_logarithm_of_a_share_is_never_above_zero(share):
    fn, _ = rewritten(lambda x, w: log(share(x, w)))
    assert fn(noise(4000, 3) * 30, noise(4000, 3, seed=1).abs() * 3).max() <= 0


def test_the_logarithm_of_a_sum_over_its_own_term_is_never_below_zero():
    fn, _ = rewritten(lambda x: log(exp(x).sum(1) / exp(x)[:, 0]))
    assert fn(noise(4000, 3) * 30).min() >= 0


def test_the_logarithm_of_a_weighted_share_at_a_fill_that_is_passed_in():
    fn, _ = rewritten(lambda x, w: log(exp(x) * w / (exp(x) * w).sum()))
    assert_matches([fn(tensor([-1e9, -1e9]), tensor([30.0, 50]))], [log(tensor([3 / 8, 5 / 8]))])


def test_a_small_logarithm_of_a_ratio_that_is_no_share_keeps_its_sign():
    fn, _ = rewritten(lambda a, b: log(exp(a).mean() / exp(b).mean()))
    assert_matches([fn(torch.full((2,), 1.8e-6), torch.zeros(2))], [tensor(1.8e-6)], atol=2e-7)


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min])
def test_a_fill_that_is_passed_in_absorbs_no_factor(fill):
    def ratios(a, w):
        e = exp(a)
        return 100 * e[:2].sum() / e.sum(), e / (1000 * e.mean()), log(w * e.sum() / e.mean())

    got = rewritten(ratios)[0](torch.full((4,), fill), tensor(100.0))
    assert_matches(got, ratios(torch.zeros(4), tensor(100.0)))


@pytest.mark.parametrize(
    "ending", [lambda e, v: log(e @ v), lambda e, v: e @ v / e.sum(-1, keepdim=True)]
)
@pytest.mark.parametrize("chosen", [lambda e, v: v[e.argmax(1)], lambda e, v: v * (e > e.mean())])
def test_a_large_product_is_left_alone_if_exponentials_choose_its_operand(ending, chosen):
    fn, record = rewritten(lambda s, v: ending(e := exp(s), chosen(e, v)))
    assert not fn(noise(128, 128) + 100, noise(128, 128, seed=1).abs()).isfinite().any()
    assert "chosen by comparing exponentials" in record.reasons


def test_a_large_product_keeps_the_nan_of_a_weight_that_rounded_to_zero():
    x, t = torch.full((128, 128), 40.0), torch.zeros(128, 128)
    x[:, 0], t[0] = 100, 10
    assert rewritten(lambda x, t: log(exp(x) @ (1 - t.tanh())))[0](x, t).isnan().all()


def test_a_computed_float64_weight_with_no_dims():
    def fn(x, w):
        return log((exp(x) * w.sin()).sum())

    x, w = tensor([100.0, 101]), tensor(1.0, dtype=torch.float64)
    assert_matches([rewritten(fn)[0](x, w)], [fn(x.double(), w).float()])


@pytest.mark.parametrize(
    "fn, x, w",
    [
        (lambda e, w: (e * w).sum(1).sum(0) / e.sum(), [[40.0, -40]], [[0.0, 1]]),
        (lambda e, w: (e * w).sum(1).sum(0) / e.sum(), [[60.0, -45]], [[0.0, 1]]),
        (lambda e, w: (e * w).sum() / e.sum() * exp(w[0]), [60.0, -45], [0.0, 1]),
        (lambda e, w: (e * w.flip(0).sign() * w).cumsum(0) / e.cumsum(0), [0.0, 105], [1, 1e-15]),
    ],
)
def test_a_weight_of_about_zero_keeps_its_gradient_beside_a_large_exponent(fn, x, w):
    def whole(x, w):
        return fn(exp(x), w)

    given = [tensor(x), tensor(w)]
    assert_matches(
        evaluate(rewritten(whole)[0], given), evaluate(whole, given, torch.float64), 1e-4
    )


@pytest.mark.parametrize("ending", [torch.log1p, torch.asinh, lambda ratio: log(ratio.amax())])
def test_a_ratio_that_overflows_shows_in_the_gradients(ending):
    def fn(x, y, w):
        return ending(w * exp(x) / (1 + exp(y)))

    value, *slopes = evaluate(rewritten(fn)[0], [tensor([95.0]), tensor([0.0]), tensor([0.3])])
    assert value.isinf().all() and all(slope.isnan().all() for slope in slopes)


@pytest.mark.parametrize(
    "share",
    [
        lambda a, b, c, w: a.sum(1) / (a + c).sum(1),
        lambda a, b, c, w: (a + b) / (c + a + b),
        lambda a, b, c, w: (a * b) / ((a + c) * (b + c)),
        lambda a, b, c, w: ((a * w).sum(1) / a.sum(1)) * ((b * w).sum(1) / b.sum(1)),
    ],
)
def test_a_share_of_nested_sums_is_one_where_eager_has_one(share):
    def fn(x, y, z, w):
        return share(exp(x), exp(y), exp(z), w)

    x, y = noise(1000, 2) + 12, noise(1000, 2, seed=1) + 12
    given = [x, y, -x, torch.ones(2, requires_grad=True)]
    assert (fn(*given) == 1).all() and (rewritten(fn)[0](*given) == 1).all()
