"""Losses over all pairs of two sets, whose matrix never exists whole."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, evaluate, rewritten
from oracle import pairs
from pair_losses import LOSSES, chamfer, clip, inputs, siglip
from torch.utils.checkpoint import checkpoint

from fusepass.graph.downstream import elements_read_by
from fusepass.graph.names import example_of, name_of
from fusepass.graph.table import SUMS_OF_PRODUCTS
from fusepass.graph.walking import walk
from fusepass.rows.operators import HEAD_PROGRAM

pytestmark = pytest.mark.usefixtures("no_row_kernels")
COUNT, CHUNK_MB = 272, 0.1
GIVEN = inputs(COUNT, 8)


def checked(loss, dynamic=False, given=GIVEN, device=None):
    fn, record = rewritten(loss, dynamic, chunk_mb=CHUNK_MB)
    got, want = evaluate(fn, given, device=device), evaluate(loss, given, torch.float64)
    for ours, truth in zip(got, want, strict=True):
        assert (ours - truth).norm() <= 1e-5 * truth.norm()
    return record


@pytest.mark.parametrize("loss", LOSSES)
def test_it_is_right_and_no_product_is_whole(loss, device):
    record = checked(loss, device=device)
    assert "rows.head" in record.rules and not record.misses
    output = record.graphs[0].graph.output_node()
    computed = {name_of(node) for node in walk([output], elements_read_by, None)}
    assert computed.isdisjoint([*SUMS_OF_PRODUCTS, "cdist", "cosine_similarity", "scatter"])
    for head in (node for node in output.graph.nodes if node.target is HEAD_PROGRAM):
        assert all(example_of(x).numel() < COUNT**2 / 4 for x in head.args[1])


@pytest.mark.parametrize(
    "loss",
    [
        lambda s, i: (s.logsumexp(1) - s.diag()).mean() + (s.logsumexp(0) - s.diag()).mean(),
        lambda s, i: (s.logsumexp(1) - s[i, i]).mean() + (s.logsumexp(0) - s[i, i]).mean(),
        lambda s, i: s.logsumexp(1).sum() + s.logsumexp(0).sum() - 2 * s.trace(),
    ],
)
def test_a_diagonal_may_be_picked_twice_or_summed_by_trace(loss):
    record = checked(lambda a, b: loss(a @ b.T, torch.arange(COUNT)), given=GIVEN[:2])
    assert "rows.head" in record.rules and not record.misses


@pytest.mark.parametrize(
    "paired", [F.cosine_similarity, lambda a, b: (F.normalize(a) * F.normalize(b)).sum(1)]
)
def test_a_cosine_still_equals_that_of_its_own_pair(paired):
    def ranks(a, b):
        return (
            (F.cosine_similarity(a[:, None], b[None], dim=-1) > paired(a, b)[:, None])
            .float()
            .sum(1)
        )

    fn, record = rewritten(ranks, chunk_mb=CHUNK_MB)
    assert torch.equal(fn(*GIVEN[:2]), ranks(*GIVEN[:2]))
    assert "compared with a copy" in record.reasons


@pytest.mark.parametrize("differs", [torch.ne, lambda s, own: (s - own).abs().bool()])
def test_a_mask_of_the_scores_for_other_logits_keeps_the_matrix(differs):
    def loss(a, b, logits):
        scores = a @ b.T / 0.07
        own = scores.diag()
        return (logits.softmax(1) * differs(scores, own[:, None])).sum(1).mean() + own.mean() / 100

    given = [*GIVEN[:2], 5 * torch.eye(COUNT)]
    assert "rows.head" not in checked(loss, given=given).rules


@pytest.mark.parametrize("narrowed", [lambda s, _: s.bfloat16().float() * 100, torch.mul])
@pytest.mark.parametrize(
    "against_its_own",
    [
        lambda s: (s - s.diag()[:, None]).logsumexp(1),
        lambda s: s.logsumexp(1) + s.logsumexp(0) - s.diag() - s.T.diag(),
    ],
)
def test_a_half_between_a_product_and_its_picks_keeps_the_matrix(narrowed, against_its_own):
    def loss(a, b, log_scale):
        return against_its_own(narrowed(a @ b.T, log_scale.exp())).mean()

    given = [*[F.normalize(GIVEN[0])] * 2, torch.tensor(3.7).bfloat16()]
    fn, record = rewritten(loss, chunk_mb=CHUNK_MB)
    assert_matches(evaluate(fn, given), evaluate(loss, given), rtol=1e-2, atol=1e-5)
    assert "cancel one" in record.reasons


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_cosines_become_a_product_only_at_full_precision(precision):
    def loss(a, b):
        return F.cosine_similarity(a[:, None], b[None], dim=-1).logsumexp(1).mean()

    with torch.backends.flags(fp32_precision=precision):
        assert ("rows.head" in checked(loss, given=GIVEN[:2]).rules) == (precision == "ieee")


@pytest.mark.parametrize("loss", [clip, siglip, chamfer])
def test_any_number_of_pairs(loss):
    assert "rows.head" in checked(loss, dynamic=True).rules


@pytest.mark.parametrize(
    "loss, reason",
    [
        (lambda s: s.logsumexp(1).mean() + s.median(0).values.mean(), "median needs them"),
        (
            lambda s: s.logsumexp(0).mean() + (s > s.diagonal()).float().mean(),
            "compared with a copy",
        ),
        (lambda s: s.logsumexp(0) * s.detach().clone().diagonal().mul_(2), "exist whole"),
    ],
)
def test_a_matrix_that_must_stay_is_reported(loss, reason):
    record = checked(lambda a, b, *_: loss(a @ b.T), given=GIVEN[:2])
    assert reason in record.reasons and "rows.head" not in record.rules


@pytest.mark.parametrize(
    "step",
    [
        lambda x: (x > 0).float(),
        torch.sign,
        lambda x: x.relu().logical_not(),
        lambda x: x.abs().argmin(1, keepdim=True) + (x.abs() * 1e7).neg().amax(1, keepdim=True),
        lambda x: x.abs().sqrt().amin(1, keepdim=True),
        lambda x: (1e-9 / (x.abs() + 1e-9)).amax(1, keepdim=True),
    ],
)
def test_a_score_still_equals_itself(step):
    def ranks(a, b):
        scores = a @ b.T
        return step(scores - scores.diagonal()[:, None]).sum(1)

    assert torch.equal(rewritten(ranks, chunk_mb=CHUNK_MB)[0](*GIVEN[:2]), ranks(*GIVEN[:2]))


def test_a_score_does_not_beat_itself_in_a_transpose_that_is_computed_apart():
    def ranks(a, b):
        by_rows, by_columns = a @ b.T, b @ a.T
        loss = by_rows.logsumexp(1) + by_columns.logsumexp(1)
        return (by_columns > by_rows.diag()[:, None]).sum(1), loss

    assert torch.equal(rewritten(ranks, chunk_mb=CHUNK_MB)[0](*GIVEN[:2])[0], ranks(*GIVEN[:2])[0])


@pytest.mark.parametrize(
    "hinge",
    [
        lambda s, a, b: (s - s.diag()[:, None].detach()).relu(),
        lambda s, a, b: (s - torch.no_grad()(lambda: s.diag())()[:, None]).relu(),
        lambda s, a, b: (s - (a.detach() @ b.detach().T).diag()[:, None]).relu(),
        lambda s, a, b: F.leaky_relu(s - s.diag()[:, None].detach()),
        lambda s, a, b: F.l1_loss(s, s.diag()[:, None].detach().expand_as(s), reduction="none"),
        lambda s, a, b: (s - s.diag()[:, None].detach()).exp().clamp(max=1),
    ],
)
def test_a_hinge_against_a_detached_score_sends_nothing_to_that_score(hinge):
    checked(lambda a, b: hinge(a @ b.T, a, b).sum(), given=GIVEN[:2])


@pytest.mark.parametrize(
    "excess",
    [
        lambda s, own, margin: s - own + margin,
        lambda s, own, margin: margin + s - own,
        lambda s, own, margin: s * (1 + margin) - own,
    ],
)
@pytest.mark.parametrize("are_frozen", [False, True])
def test_a_trained_margin_of_zero_gets_no_gradient_from_a_tie(excess, are_frozen):
    def hinge(a, b, margin):
        scores = a.detach() @ b.detach().T if are_frozen else a @ b.T
        return F.relu(excess(scores, scores.diag()[:, None], margin)).sum(1).mean()

    a = F.normalize(inputs(COUNT, 64)[0])
    assert evaluate(rewritten(hinge, chunk_mb=CHUNK_MB)[0], [a, a * 1.5, torch.zeros(())])[-1] == 0


def test_a_hook_on_one_side_of_a_hinge_keeps_the_matrix():
    def hinge(a, b):
        scores = a @ b.T
        own = scores.diag() * 1
        own.register_hook(lambda gradient: gradient * 0.1)
        return (scores - own[:, None]).relu().sum()

    assert "rows.head" not in checked(hinge, given=GIVEN[:2]).rules


def _own_scores_by_assignment(a, b):
    scores, own = a @ b.T, torch.zeros(len(a))
    own[:] = scores.diagonal()
    return (scores > own[:, None]).float().sum(1)


def _gap_through_a_view(a, b):
    scores = a @ b.T
    gap = scores.amax(0)
    gap[:256].sub_(scores.amax(1)[:256])
    return (gap > 0).sum()


def _in_bfloat16(a, b):
    return (a.bfloat16() @ b.bfloat16().T).float() * 20


def _without_the_own_term(a, b):
    weights = (a @ torch.cat([a, b]).T).exp()
    return (weights.sum(1) - weights.diagonal()).log()


@pytest.mark.parametrize(
    "loss",
    [
        _own_scores_by_assignment,
        _gap_through_a_view,
        _without_the_own_term,
        lambda a, b: (2 * a @ b.T > (2 * b @ a.T).diag()[:, None]).sum(1),
        lambda a, b: (a @ torch.cat([b, a]).T > (a @ b.T).diag()[:, None]).sum(1),
        lambda a, b: (1 - ((s := a @ b.T).diag() - s.logsumexp(0) + 0 * s.sum(1)).exp()) ** 1.5,
        lambda a, b: ((s := a @ b.T) > s.diag().flip(0).flip(0)[:, None]).float().sum(1),
        lambda a, b: ((1 - (a @ b.T).softmax(0)) ** 1.5).sum(1),
        lambda a, b: ((s := a @ b.T) * (s >= F.linear(a, b).amax(0))).sum(1),
        lambda a, b: ((s := a @ b.T) * (s >= torch.inner(a, b).amax(1, keepdim=True))).sum(1),
        lambda a, b: (a @ b.T).softmax(0).sum(1),
        lambda a, b: F.smooth_l1_loss((s := a @ b.T).amax(0), s.diag(), beta=0.0) + s.sum(),
        lambda a, b: ((s := a @ b.T).amax(0) - s.amax(1)).norm(p=0),
        lambda a, b: F.softplus((s := a @ b.T).amax(0) - s.amax(1), threshold=0),
        lambda a, b: (k := (a @ b.T).exp()).amax(0).div(k.amax(1), rounding_mode="floor"),
        lambda a, b: torch.add((k := (a @ b.T).exp()).sum(0), k.diag(), alpha=-1),
        lambda a, b: (torch.stack([(k := (a @ b.T).exp()).sum(0), k.diag()], 1) * b[0, :2]).sum(1),
        lambda a, b: (k := (a @ b.T).sigmoid()).sum() + -k.T.diag().sum(),
        lambda a, b: ((s := a @ b.T) - s.amax(0)).exp().sum(1),
        lambda a, b: (2 ** ((s := a @ b.T) - s.diag())).sum(1),
        lambda a, b: ((s := a @ b.T) - s.diag()).sigmoid().sum(1),
        lambda a, b: 1 / ((s := a @ b.T) - s.diag()).exp().sum(1),
        lambda a, b: ((k := (a @ a.T).exp()) - k.diag() * torch.eye(COUNT)).sum(1),
        lambda a, b: (k := (-torch.cdist(a, a)).exp()).sum(0) - k.diag(),
        lambda a, b: (k := torch.cdist(a, a).sigmoid()).sum(0) + -k.diag(),
        lambda a, b: (k := (a @ a.T * b[0, 0]).exp()).sum() - k.diag().sum(),
        lambda a, b: (k := (a @ b.T).softmax(1)).sum() - k.diag().sum(),
        lambda a, b: (k := (a @ a.T).sigmoid()).sum(0) - k.diag(),
        lambda a, b: (k := (a @ a.T).square().square()).sum(0) - k.diag(),
        lambda a, b: (k := 1 / ((a @ a.T).abs() + 1e-4)).sum(0) - k.diag(),
        lambda a, b: (k := (torch.cdist(a, a) + 1e-6).log()).sum(0) - k.diag(),
        lambda a, b: ((k := (a @ a.T) ** 8) - k.diag() * torch.eye(COUNT)).sum(),
        lambda a, b: (s := -torch.cdist(a, b)).logsumexp(0) + s.logsumexp(1) - 2 * s.diag(),
        lambda a, b: torch.stack([(k := (a @ a.T).exp()).sum(0), -k.diag()]).sum(),
        lambda a, b: (k := (a @ a.T).exp()).sum(0) + k.diag() * b[:, 0],
        lambda a, b: ((s := _in_bfloat16(a, b)) - s.diag()[:, None]).logsumexp(1),
        lambda a, b: (s := _in_bfloat16(a, b)).logsumexp(0) + s.logsumexp(1) - 2 * s.diag(),
        lambda a, b: _in_bfloat16(a, b).log_softmax(0)[(own := torch.arange(COUNT)), own],
    ],
)
def test_copies_that_could_be_told_apart_are_not_made(loss):
    fn, record = rewritten(loss, chunk_mb=CHUNK_MB)
    fn(*GIVEN[:2])
    assert "rows.head" not in record.rules and "compared with a copy" in record.reasons


@pytest.mark.parametrize(
    "loss",
    [
        lambda s, y: (s * torch.zeros_like(s).long().scatter(1, y[:, None], 2.7)).logsumexp(1),
        lambda s, y: (s * (torch.eye(len(y), dtype=torch.long) & y))[:260].sum(1),
        lambda s, y: s.logsumexp(1) + (s + s.T)[:, :1].logsumexp(0),
    ],
)
def test_odd_spellings_stay_right(loss):
    record = checked(lambda a, b, y: loss(a @ b.T, y), given=[*GIVEN[:2], GIVEN[3] % COUNT])
    assert "failed" not in record.reasons


def test_a_head_outside_autocast_keeps_its_digits():
    def loss(a, b):
        with torch.autocast("cpu", enabled=False):
            scores = a @ b.T
        return scores.logsumexp(1).mean()

    fn = rewritten(loss, chunk_mb=CHUNK_MB)[0]
    got = evaluate(torch.autocast("cpu", torch.bfloat16)(fn), GIVEN[:2])
    assert_matches(got, evaluate(loss, GIVEN[:2], torch.float64), atol=1e-8)


def test_distances_under_the_callers_autocast_keep_their_digits():
    def loss(a, b):
        return (-torch.cdist(a, b)).logsumexp(1).mean()

    fn = rewritten(loss, chunk_mb=CHUNK_MB)[0]
    got = evaluate(torch.autocast("cpu", torch.bfloat16)(fn), GIVEN[:2])
    assert_matches(got, evaluate(loss, GIVEN[:2], torch.float64), atol=1e-8)


def test_attention_and_hidden_layers_are_no_pairs():
    record = checked(lambda a, b: (a @ b.T).softmax(1) @ b + (a @ b.T).relu() @ a, given=GIVEN[:2])
    assert not record.misses and not any(rule.startswith("rows") for rule in record.rules)


def test_a_small_matrix_is_left_whole_to_inductor():
    fn, record = rewritten(clip)
    evaluate(fn, GIVEN)
    assert "rows.program" not in record.rules and "half a program" in record.reasons


def test_a_nan_in_a_set_reaches_the_loss_and_both_gradients():
    given = [x.clone() for x in GIVEN]
    given[1][5, 0] = torch.nan
    got = evaluate(rewritten(clip, chunk_mb=CHUNK_MB)[0], given)
    assert all(x.isnan().any() for x in got)


def test_the_first_of_equally_near_neighbours_gets_the_gradient():
    def nearest(a, b):
        return (a @ b.T).max(1).values.sum()

    given = [(x * 2).round() for x in GIVEN[:2]]
    fn, record = rewritten(nearest, chunk_mb=CHUNK_MB)
    assert_matches(evaluate(fn, given), evaluate(nearest, given))
    assert "rows.head" in record.rules


def test_generated_losses_agree_with_float64():
    fired = Counter()
    found = [(pairs.breach(loss, fired), str(loss)) for loss in map(pairs.generate, range(36))]
    assert not [each for each in found if each[0]] and fired["rows.head"] >= 8


@pytest.mark.parametrize(
    "one_way",
    [lambda s: F.cross_entropy(s, torch.arange(COUNT)), lambda s: -s.log_softmax(1).diag().mean()],
)
def test_clip_in_bfloat16_is_as_accurate_as_eager(one_way):
    def both_ways(s):
        return one_way(s) + one_way(s.T)

    a, b = (F.normalize(x) for x in inputs(COUNT, 64)[:2])
    given = [x.bfloat16().float() for x in (a, F.normalize(3 * a + b))]
    fn, record = rewritten(loss := lambda a, b: both_ways(_in_bfloat16(a, b)), chunk_mb=CHUNK_MB)
    truth = evaluate(lambda a, b: both_ways(a @ b.T * 20), given, torch.float64)
    for ours, eager, want in zip(evaluate(fn, given), evaluate(loss, given), truth, strict=True):
        assert (ours - want).norm() <= 2 * (eager - want).norm()
    assert "rows.head" in record.rules


def test_a_bounded_kernel_may_lose_its_diagonal_by_subtraction():
    def unbiased(a, b):
        kernel = torch.exp(-torch.cdist(a, b).square() / 8)
        return kernel.sum() - kernel.diagonal().sum()

    assert "rows.head" in checked(unbiased, given=GIVEN[:2]).rules


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "norms_of",
    [
        lambda a, g: g.diag(),
        lambda a, g: (a @ a.T).diag(),
        lambda a, g: (g * torch.eye(COUNT)).sum(1),
    ],
)
def test_a_kernel_of_long_vectors_is_one_on_its_diagonal(norms_of, dynamic):
    def kernel(a):
        gram = a @ a.T
        norms = norms_of(a, gram)
        return torch.exp(2 * gram - norms[:, None] - norms).mean()

    checked(kernel, dynamic, given=[GIVEN[0] * 700])


def test_an_exponential_under_a_logarithm_may_follow_a_diagonal():
    def n_pairs(a, b):
        scores = a @ b.T
        return (scores - scores.diag()[:, None]).exp().sum(1).log().mean()

    assert "rows.head" in checked(n_pairs, given=GIVEN[:2]).rules


@pytest.mark.parametrize(
    "of_exponentials",
    [
        lambda e: (e - e * torch.eye(COUNT).to(e)).sum(1).log(),
        lambda e: (e - e * torch.eye(COUNT, dtype=torch.bool)).sum(1).log(),
        lambda e: e.sum(1) - e.amax(1),
    ],
)
def test_a_diagonal_that_is_subtracted_sends_nothing_to_the_temperature(of_exponentials):
    def loss(a, scale):
        return of_exponentials((a @ a.T * scale).exp()).mean()

    given = [F.normalize(inputs(COUNT, 64)[0]), torch.tensor(30.0)]
    got = evaluate(rewritten(loss, chunk_mb=CHUNK_MB)[0], given)
    assert_matches(got[2:], evaluate(loss, given, torch.float64)[2:], rtol=1e-4)


def test_strict_keeps_the_nan_of_a_row_that_a_slice_drops():
    def loss(a, b):
        return (a @ b.T)[5:].logsumexp(1).sum()

    given = [GIVEN[0].index_fill(0, torch.tensor(0), torch.nan), GIVEN[1]]
    fn, _ = rewritten(loss, chunk_mb=CHUNK_MB, numerics="strict")
    assert_matches(evaluate(fn, given), evaluate(loss, given, torch.float64), atol=1e-5)


def test_a_padded_vector_is_kept_out_of_its_own_norm_too():
    def nearest(a, b, is_real):
        squares = a.square().sum(1, keepdim=True) - 2 * a @ b.T + b.square().sum(1)
        return (squares.amin(1) * is_real).sum()

    (a, b), is_real = GIVEN[:2], torch.arange(COUNT) != 5
    padded = a.where(is_real[:, None], torch.nan)
    got = evaluate(rewritten(nearest, chunk_mb=CHUNK_MB)[0], [padded, b, is_real])
    assert_matches(got, evaluate(nearest, [a, b, is_real], torch.float64), atol=1e-4)


@pytest.mark.parametrize("half", ["set", "factor"])
def test_a_repeated_pick_sums_its_gradient_in_float32(half):
    def loss(a, b, factor, z, labels):
        scores = a @ b.T if half == "set" else a.float() @ b.float().T * factor
        return scores[:, 0].float().mean() + F.cross_entropy(z, labels)

    a, b, factor = torch.rand(2048, 8), torch.rand(COUNT, 8), torch.ones(COUNT)
    given = [*(x.bfloat16() for x in (a, b, factor)), torch.randn(8, 300), torch.arange(8)]
    got = evaluate(rewritten(loss, chunk_mb=CHUNK_MB)[0], given)
    assert_matches(got, evaluate(loss, given), rtol=2e-2, atol=1e-4)


def _compared_after_a_checkpoint(a, b):
    def parts(a, b):
        scores = a @ b.T
        return scores.diag().clone(), scores.amax(1), scores.logsumexp(0)

    own, best, normalisers = checkpoint(parts, a, b, use_reentrant=False)
    return normalisers.sum(), own >= best


def _compared_with_a_second_call(a, b, layer=F.linear):
    logits = layer(a, b)
    return logits.logsumexp(1).sum(), layer(a, b.detach()).sort(1).values[:, -1] == logits.amax(1)


@pytest.mark.parametrize(
    "fn",
    [
        _compared_after_a_checkpoint,
        _compared_with_a_second_call,
        lambda a, b: _compared_with_a_second_call(a, b, lambda a, b: a @ b.T),
    ],
)
def test_a_product_is_not_chunked_if_a_copy_that_is_out_of_sight_meets_it(fn):
    repaired, record = rewritten(fn, chunk_mb=CHUNK_MB)
    assert_matches(evaluate(repaired, GIVEN[:2]), evaluate(fn, GIVEN[:2]), atol=1e-4)
    assert "rows.head" not in record.rules and "exist whole" in record.reasons
