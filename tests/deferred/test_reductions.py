"""What uncompiled code may do with deferred logits while they are never computed whole."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, NAN, is_finite
from small_models import (
    B,
    H,
    Model,
    T,
    V,
    assert_as_plain,
    batch,
    cross_entropy,
    deferred,
    is_deferred,
    results_of,
)
from torch.distributions import Categorical

import fusepass
from fusepass.deferred import layers, programs
from fusepass.kernels.rows import chunks, launching

pytestmark = pytest.mark.usefixtures("no_compiler")


def scaled_in_place(z, ids, y):
    shifted = z[:, :-1]
    shifted.div_(0.7)
    return cross_entropy(shifted, y[:, 1:])


def smoothed_by_hand(z, ids, y):
    logs, padding = -F.log_softmax(z[..., :-1, :].contiguous(), dim=-1), y[:, 1:, None] == -100
    picked = logs.gather(dim=-1, index=y[:, 1:, None].clamp(min=0)).masked_fill_(padding, 0)
    spread = logs.sum(dim=-1, keepdim=True, dtype=z.dtype).masked_fill_(padding, 0)
    return (0.9 * picked.sum() + 0.1 * spread.sum() / V) / B / T


def metrics(z, ids, y):
    loss = cross_entropy(z, y)
    with torch.no_grad():
        logs = z.log_softmax(-1)
        return loss, (logs.exp() * logs).sum(-1), z.argmax(-1), z.topk(3).indices, z.isnan().any()


def next_token(z, ids, y):
    last = z[:, -1].detach() / 0.8
    last[last < last.topk(5).values[:, [-1]]] = -INF
    return last.softmax(-1).sort().values, torch.tensor(z[0, -1].tolist())


def after_a_look_at_the_node(z, ids, y):
    assert z.grad_fn is not None and "tensor(" in repr(z[0, 0])
    return cross_entropy(z, y)


USES = {
    "cross_entropy": lambda z, ids, y: cross_entropy(z, y),
    "each_token": lambda z, ids, y: cross_entropy(z, y, reduction="none").square().mean(),
    "classes_second": lambda z, ids, y: F.cross_entropy(z.transpose(1, 2), y, label_smoothing=0.1),
    "capped": lambda z, ids, y: cross_entropy((z / 3).tanh()[:, :-1].contiguous() * 3, y[:, 1:]),
    "chosen_rows": lambda z, ids, y: F.cross_entropy(z[y != -100], y[y != -100]),
    "no_rows": lambda z, ids, y: F.cross_entropy(z[y > V], y[y > V], reduction="sum"),
    "padded_words": lambda z, ids, y: cross_entropy(z[..., :290], y.clamp(max=289)),
    "loop": lambda z, ids, y: sum(F.cross_entropy(z[i], y[i]) for i in range(B)),
    "last_position": lambda z, ids, y: F.cross_entropy(z[:, -1], ids[:, 0]),
    "two_words": lambda z, ids, y: (z[:, -1, 5] - z[:, -1, 9], z[:, -1][:, [5, 9]].softmax(-1)),
    "picked": lambda z, ids, y: z.log_softmax(-1).gather(-1, ids[..., None]).mean(),
    "policy": lambda z, ids, y: (p := Categorical(logits=z)).log_prob(ids) + p.entropy(),
    "word_usage": lambda z, ids, y: z.softmax(-1).mean((0, 1)).log().mean(),
    "z_loss": lambda z, ids, y: cross_entropy(z, y) + z.logsumexp(-1).square().mean(),
    **{f.__name__: f for f in (scaled_in_place, smoothed_by_hand, metrics, next_token)},
    "after_a_look_at_the_node": after_a_look_at_the_node,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_use_of_the_logits_is_right_and_leaves_them_deferred(use, made_whole):
    def step(model, ids, labels):
        return use(model(ids), ids, labels)

    model = Model()
    assert_as_plain(step, model)
    assert is_deferred(model(batch()[0])) and not made_whole


@pytest.mark.parametrize("reduction", ["batchmean", "none"])
def test_two_models_share_one_head(reduction, made_whole, monkeypatch):
    teacher, heads = deferred(Model()), []
    for name in ("forward", "both"):
        run = getattr(chunks, name)
        monkeypatch.setattr(chunks, name, lambda p, *a, f=run: heads.append(p.heads) or f(p, *a))

    def step(model, ids, labels):
        logs = (model(ids) / 2).log_softmax(-1)
        with torch.no_grad():
            target = (teacher(ids) / 2).softmax(-1).to(logs.dtype)
        return F.kl_div(logs, target, reduction=reduction).sum()

    model = deferred(Model())
    results_of(step, model, model)
    assert set(map(len, heads)) == {2} and not made_whole
    assert_as_plain(step, Model())


def test_halves_are_as_close_as_eager(made_whole):
    def step(model, ids, labels):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(ids)
            assert logits.dtype == torch.bfloat16
            return cross_entropy(logits, labels) + logits.float().logsumexp(-1).mean()

    assert_as_plain(step, Model(), rtol=2e-2, atol=2e-3)
    assert not made_whole


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_keeps_them_deferred(mode, made_whole):
    def step(model, ids, labels):
        with mode():
            logits = model(ids).float()[:, 1:].contiguous()
            return cross_entropy(logits, labels[:, 1:]), logits.argmax(-1)

    assert_as_plain(step, Model())
    assert not made_whole


def entropy(logits):
    p = logits.masked_fill(torch.arange(V) < 9, -INF).softmax(-1)
    return -(p * p.log()).sum(-1).mean()


@pytest.mark.parametrize("numerics", ["stable", "strict"])
def test_repairs_apply_unless_numerics_is_strict(numerics):
    model = deferred(Model(), numerics=numerics)
    found = results_of(lambda m, ids, _: entropy(m(ids)), model, model)
    assert is_finite(found) == (numerics == "stable")
    if numerics == "stable":
        safe = Categorical(logits=model(batch()[0])[..., 9:].clone().data).entropy().mean()
        torch.testing.assert_close(found[0], safe)


@pytest.mark.parametrize("numerics", ["stable", "strict"])
def test_a_nan_in_a_row_that_is_sliced_off_stays_only_if_numerics_is_strict(numerics):
    head, hidden = deferred(torch.nn.Linear(H, V), numerics=numerics), torch.randn(B, T, H)
    hidden[:, -1] = NAN
    cross_entropy(head(hidden)[:, :-1], batch()[1][:, 1:]).backward()
    assert head.weight.grad.isnan().any() == (numerics == "strict")


@pytest.mark.parametrize("is_whole", [False, True])
def test_an_element_equals_itself_however_the_matmul_rounds(is_whole, monkeypatch):
    linear = F.linear

    def rounds_by_rows(hidden, *operands):
        return linear(hidden, *operands) * (1 + len(hidden) * 2**-22)

    model, (ids, _) = deferred(Model()), batch()
    logits = model(ids)
    monkeypatch.setattr(layers, "F", SimpleNamespace(linear=rounds_by_rows, pad=F.pad))
    logs = logits.log_softmax(-1)
    best, own, last = logits.amax(-1, True), logs.gather(-1, ids[..., None]), logits[:, -1].amax(-1)
    if is_whole:
        logs.data_ptr()
    assert (logits == best).any(-1).all() and (logs - own == 0).any(-1).all()
    assert (logits.amax(-1)[:, -1] == last).all()
    assert ((logits >= best) * logits.softmax(-1)).sum(-1).min() > 0


def test_a_few_rows_cost_one_block(monkeypatch):
    rows, logits = [], deferred(Model())(batch(64)[0])
    counting = SimpleNamespace(
        linear=lambda h, *a: rows.append(len(h)) or F.linear(h, *a), pad=F.pad
    )
    monkeypatch.setattr(layers, "F", counting)
    torch.multinomial(logits[:, -1].softmax(-1), 1)
    assert rows == [8] and is_deferred(logits)


def test_new_token_counts_and_temperatures_stop_making_programs(monkeypatch):
    made, build = [], programs.Program.__init__
    monkeypatch.setattr(programs.Program, "__init__", lambda *a: made.append(1) or build(*a))
    model, plain = deferred(Model()), Model()
    plain.load_state_dict(model.state_dict())
    for tokens in range(16, 26):
        ids, labels = batch(tokens)
        got, want = (cross_entropy(m(ids) / (tokens / 20), labels) for m in (model, plain))
        torch.testing.assert_close(got, want)
    assert len(made) == 4


def test_only_one_of_a_loop_s_heads_holds_a_gradient_until_the_backward(monkeypatch):
    early, both = [], chunks.both
    monkeypatch.setattr(chunks, "both", lambda *given: early.append(1) or both(*given))
    ids, labels = batch()
    USES["loop"](deferred(Model())(ids), ids, labels).backward()
    assert len(early) == 1


def test_a_wrong_kernel_is_caught_on_its_first_call(monkeypatch):
    backward = launching.backward

    def doubled(*arguments):
        return [gradient.mul_(2) for gradient in backward(*arguments)]

    monkeypatch.setattr(launching, "backward", doubled)
    with pytest.warns(RuntimeWarning, match=r"small_models.py:\d+: this loss runs unfused"):
        assert_as_plain(lambda m, ids, labels: cross_entropy(m(ids), labels), Model())


def test_chunks_that_fail_leave_the_result_to_whole_logits(monkeypatch):
    monkeypatch.setattr(programs.Program, "__call__", lambda *_: 1 / 0)
    for use in (USES["cross_entropy"], USES["picked"]):
        fusepass.log._warned.clear()
        with pytest.warns(RuntimeWarning, match="chunks failed with ZeroDivisionError"):
            assert_as_plain(lambda m, ids, y, use=use: use(m(ids), ids, y), Model())


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_watch_names_the_line(phase):
    logits = deferred(Model(), watch="raise", exclude=["where.edge"])(batch()[0])
    with pytest.raises(fusepass.NonFiniteError) as caught:
        logs = logits.log_softmax(-1)
        bad = logs.sqrt() if phase == "forward" else (logs - logs.detach()).sqrt()  # here
        (bad * logits.softmax(-1)).sum().backward()
    origin = caught.value.origin
    assert origin.phase == phase and str(origin).splitlines()[1].endswith("# here")


def picked_by_nll(z, ids):
    logs = z.log_softmax(-1).flatten(0, 1)
    return logs == -F.nll_loss(logs, ids.flatten(), reduction="none")[:, None]


@pytest.mark.parametrize(
    "finds_itself",
    [
        lambda z, ids: (p := z.softmax(-1).log()) == p.amax(-1, keepdim=True),
        lambda z, ids: (p := z.tanh().mul_(3)) == p.amax(-1, keepdim=True),
        lambda z, ids: (p := z.log_softmax(-1)) == (p * F.one_hot(ids, V).bool()).sum(-1, True),
        lambda z, ids: (
            (
                z.transpose(1, 2).log_softmax(1)
                == -F.cross_entropy(z.transpose(1, 2), ids, reduction="none")[:, None]
            ).mT
        ),
        picked_by_nll,
    ],
)
def test_an_element_equals_itself_in_chunks_and_once_it_is_whole(finds_itself):
    ids, _ = batch()
    found = finds_itself(deferred(Model())(ids), ids)
    assert found.any(-1).all() and is_deferred(found)
    assert found.long().sum(-1).min() >= 1 and not is_deferred(found)


@pytest.mark.parametrize("function", [F.softplus, lambda z: z.mT.log_softmax(1).mT])
def test_no_element_is_given_out_whose_last_bit_depends_on_its_place(function, made_whole):
    logits = deferred(Model())(batch()[0])
    largest = function(logits).topk(20).values
    assert "may not equal itself" in made_whole[0]
    assert (function(logits)[..., None] == largest[..., None, :]).any(-2).all()


def test_a_round_number_may_be_an_element_of_a_half():
    with torch.autocast("cpu", torch.bfloat16):
        logits = deferred(Model())(batch()[0]).detach() * 1.1 + 0.3
    values = logits[0, 0].tolist()
    least = next(x for x in values if x and float(f"{x:.3g}") == x)
    total = torch.where(logits[0] >= least, logits[0], 0).sum(dtype=torch.float32)
    whole = logits[0].data.sort().values
    torch.testing.assert_close(total, torch.where(whole >= least, whole, 0).float().sum())


def test_a_kink_at_an_element_that_was_given_out_has_eager_s_slope():
    def step(model, ids, labels):
        logs = model(ids).log_softmax(-1)
        return (logs - logs.topk(3).values[..., -1:].detach()).relu().sum()

    assert_as_plain(step, Model())


def test_a_pick_that_is_not_finite_is_still_repaired():
    ids, _ = batch()
    logits = deferred(Model())(ids) * 200
    picked = logits.softmax(-1).log().gather(-1, ids[..., None])
    want = logits.log_softmax(-1).gather(-1, ids[..., None])
    assert picked.isfinite().all() and (want < -110).any()
    torch.testing.assert_close(picked[want < -110], want[want < -110])


def top_three_of_a_repairable_logarithm(z):
    logs = z.softmax(-1).log()
    return logs.masked_fill(logs < logs.topk(3).values[..., -1:], -INF).logsumexp(-1)


def all_but_the_largest(z):
    logs = z.log_softmax(-1)
    return logs.masked_fill((logs - logs.amax(-1, keepdim=True)).bool(), 0).sum(-1)


def underflows_after_a_look(z):
    z[0, 0].tolist()
    logs = (z.detach().float() * 200).softmax(-1).log()
    is_least = logs == logs.amin(-1, keepdim=True)
    return is_least.any(-1).sum(), logs.long().lt(-1000).any(-1).sum()


def a_target_that_touches_zero(z):
    logs = z.log_softmax(-1)
    return F.kl_div(logs, (logs - logs.amin(-1, keepdim=True)).detach(), reduction="batchmean")


def at_the_largest_magnitude(z):
    logs = z.log_softmax(-1)
    return (logs * (logs.abs() >= logs.norm(p=INF, dim=-1, keepdim=True))).sum()


def nearly_greedy(z):
    logs = z.log_softmax(-1)
    return (logs * ((logs - logs.amax(-1, keepdim=True)) / 1e-7).exp().detach()).sum()


@pytest.mark.parametrize(
    "use",
    [
        top_three_of_a_repairable_logarithm,
        all_but_the_largest,
        underflows_after_a_look,
        a_target_that_touches_zero,
        at_the_largest_magnitude,
        nearly_greedy,
    ],
)
def test_no_rule_comes_between_an_element_and_its_test(use):
    assert_as_plain(lambda model, ids, _: use(model(ids)), Model(), rtol=1e-4, atol=1e-4)


def test_a_guard_against_zero_is_still_repaired_after_a_pick():
    def step(model, ids, labels):
        logits = model(ids).masked_fill(torch.arange(V) == 0, -INF)
        picked, p = (
            logits.log_softmax(-1).gather(-1, ids[..., None] + (ids[..., None] == 0)),
            logits.softmax(-1),
        )
        return picked.sum() + torch.where(p > 0, p * p.log(), 0).sum()

    model = deferred(Model())
    assert is_finite(results_of(step, model, model))


def test_a_loss_that_is_shifted_by_the_maximum_is_still_repaired():
    def loss(z):
        logs = (z - z.amax(-1, keepdim=True).detach()).log_softmax(-1)
        return (logs.exp() * logs).sum(-1).mean()

    model, is_absent = Model(), torch.arange(V) < 9
    want = results_of(lambda m, ids, _: loss(m(ids)[..., 9:]), model, model)
    got = results_of(
        lambda m, ids, _: loss(m(ids).masked_fill(is_absent, -INF)), model, deferred(model)
    )
    torch.testing.assert_close(got, want)


def test_a_logarithm_of_the_distance_to_the_maximum_stays_finite():
    p = deferred(Model())(batch()[0]).detach().softmax(-1)
    assert (p.amax(-1, keepdim=True) - p + 1e-12).log().sum(-1).isfinite().all()


def test_a_threshold_from_an_earlier_call_finds_its_element():
    model, (ids, _) = deferred(Model()), batch()
    with torch.no_grad():
        best = (model(ids) / 0.7).log_softmax(-1).amax(-1, keepdim=True)
    logs = (model(ids) / 0.7).log_softmax(-1)
    assert logs.masked_fill(logs < best, -INF).logsumexp(-1).isfinite().all()
