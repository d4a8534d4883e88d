"""A healthy run is untouched by the watch, and one NaN planted in it is found."""

import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, NAN
from oracle import scripts
from torch import nn

import fusepass
from fusepass._torch import modules
from fusepass.watching.history import History


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_generated_scripts(first):
    for script in map(scripts.generate, range(first, first + 20)):
        assert (found := scripts.breach(script)) is None, f"{script}\n{found}"


def skips_on_the_loss(model, optimizer, step):
    loss = model(torch.rand(8, 4) / (step % 3)).sum()
    if loss.isfinite():
        loss.backward()
        optimizer.step()


def skips_on_the_gradient(model, optimizer, step):
    model(torch.rand(8, 4) / (step % 3)).sum().backward()
    if float(nn.utils.clip_grad_norm_(model.parameters(), 1)) < INF:
        optimizer.step()


def cleans_the_gradient(model, optimizer, step):
    (model(torch.rand(8, 4)).square() * (step % 3)).sqrt().sum().backward()
    for p in model.parameters():
        p.grad.nan_to_num_(0, 0, 0)
    optimizer.step()


def has_masks_missing_targets_and_a_nan_metric(model, optimizer, step):
    scores = model(torch.rand(8, 4)).masked_fill(torch.arange(3) == 2, -INF)
    targets = torch.rand(8).masked_fill(torch.arange(8) == step, NAN)
    is_known = ~targets.isnan()
    nn.MSELoss()(scores[:0].detach(), scores[:0].detach())
    F.mse_loss(scores.softmax(-1)[is_known, 0], targets[is_known]).backward()
    optimizer.step()


def masks_a_teacher_s_nan(model, optimizer, step):
    x, is_live = torch.rand(8, 4), torch.arange(8)[:, None] > 0
    with torch.no_grad():
        target = torch.where(is_live, model(x / is_live)[:, :2], 0)
    (model(x)[:, :2] - target * 2).square().mean().backward()
    optimizer.step()


def has_a_bad_gradient_that_nobody_applies(model, optimizer, step):
    x = torch.zeros(8, 4, requires_grad=True)
    model(x.sqrt() + 1).sum().backward()
    optimizer.step()


def takes_the_fast_path_of_attention(model, optimizer, step):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    with torch.no_grad():
        model.bias += layer(torch.rand(2, 5, 4)).mean()


def returns_a_mask_s_infinity(model, optimizer, step):
    class Masked(nn.Sequential):
        def forward(self, x):
            return super().forward(x).masked_fill(torch.arange(3) == 0, -INF)

    with torch.no_grad():
        model.bias += Masked(model)(torch.rand(8, 4)).softmax(-1).mean(0)


def has_a_batch_with_no_targets(model, optimizer, step):
    F.cross_entropy(model(torch.rand(8, 4)), torch.full([8], step % 3 or -100)).backward()
    optimizer.step()


def skips_unseen_and_clamps(model, optimizer, step):
    loss = model(torch.rand(8, 4) / (step % 3)).sum()
    loss.backward()
    if loss.item() < INF and loss.item() > -INF:
        optimizer.step()
    model.weight.data.clamp_(-0.1, 0.1)


precision = torch.compile(lambda hits: hits / hits.sum(), backend="eager")


def has_a_compiled_metric(model, optimizer, step):
    precision(torch.zeros(2)).sum()
    model(torch.rand(8, 4)).sum().backward()
    optimizer.step()


def writes_through_views_of_weights(model, optimizer, step):
    table = nn.utils.parametrizations.spectral_norm(nn.Embedding(5, 4, padding_idx=0))
    with torch.no_grad():
        row = model.weight[0]
        model.weight.mul_(0.9), row.zero_()
    model(table(torch.arange(5))).sum().backward()
    optimizer.step()


def masks_the_maximum_of_a_target_network(model, optimizer, step):
    x, is_done = torch.rand(8, 4), torch.arange(8) == 0
    with torch.no_grad():
        target = torch.where(is_done, 0, model(x * ~is_done[:, None] / ~is_done[:, None]).amax(1))
    (model(x)[:, 0] - target).square().mean().backward()
    optimizer.step()


def cleans_in_a_hook(model, optimizer, step):
    if step < 0:
        writer = print

    def clean(*_):
        step < 0 and writer()
        for p in model.parameters():
            p.grad.nan_to_num_(0, 0, 0)

    with optimizer.register_step_pre_hook(partial(clean)):
        (model(torch.rand(8, 4)).square() * (step % 3)).sqrt().sum().backward()
        optimizer.step()


def constrains_a_weight_after_the_step(model, optimizer, step):
    model(torch.rand(8, 4)).logsumexp(-1).sum().backward()
    optimizer.step()
    model.bias.data[0] = -INF


def run(step):
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters())
    for number in range(7):
        step(model, optimizer, number)
        optimizer.zero_grad()
    return [p.detach() for p in model.parameters()], torch.rand(2), len(pickle.dumps(model)) // 32


@pytest.mark.parametrize(
    "step",
    [
        skips_on_the_loss,
        skips_on_the_gradient,
        cleans_the_gradient,
        has_masks_missing_targets_and_a_nan_metric,
        masks_a_teacher_s_nan,
        has_a_bad_gradient_that_nobody_applies,
        takes_the_fast_path_of_attention,
        returns_a_mask_s_infinity,
        has_a_batch_with_no_targets,
        skips_unseen_and_clamps,
        has_a_compiled_metric,
        constrains_a_weight_after_the_step,
        cleans_in_a_hook,
        writes_through_views_of_weights,
        masks_the_maximum_of_a_target_network,
    ],
)
def test_no_alarm_and_the_same_bits(step):
    with fusepass.watch():
        got = run(step)
    torch.testing.assert_close(got[:2], run(step)[:2], rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["plain", "fused", "hook", "penalty", "adversarial"])
def test_a_grad_scaler_backs_off(kind):
    seen = []
    model, scaler = nn.Linear(4, 3), torch.amp.GradScaler("cpu", 2.0**24)
    optimizer = torch.optim.Adam(model.parameters(), fused=kind == "fused")
    with fusepass.watch():
        for _ in range(14):
            with torch.autocast("cpu", torch.float16):
                x = torch.rand(8, 4, requires_grad=True)
                loss = F.dropout(model(x)).square().mean()
            if kind == "hook":
                loss.register_hook(seen.append)
            if kind == "penalty":
                (slope,) = torch.autograd.grad(scaler.scale(loss), x, create_graph=True)
                loss = loss + (slope / scaler.get_scale()).square().sum()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            if kind == "adversarial":
                moved = (x.detach() + x.grad / x.grad.norm()).requires_grad_()
                scaler.scale(model(moved).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert 2**10 < scaler.get_scale() < 2**20 and len(seen) == 14 * (kind == "hook")


@pytest.mark.parametrize("trains", [False, True])
def test_it_holds_no_intermediate_and_few_batches(trains):
    model, batches, kept, total = nn.Linear(4, 3), [], [], 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    gc.disable()
    with fusepass.watch(), torch.set_grad_enabled(trains):
        for _ in range(30):
            x = torch.from_numpy(torch.rand(8, 4).numpy())
            batches.append(weakref.ref(x))
            hidden = model(x)
            intermediate, loss = weakref.ref(hidden), (hidden + 1).sum()
            del hidden
            assert intermediate() is None
            if trains:
                loss.backward()
                optimizer.step()
            kept.append(loss)
            total = total + loss.detach()
        gc.enable()
        assert sum(ref() is not None for ref in batches) <= 6


def test_torch_is_as_it_was_after_the_block(monkeypatch):
    monkeypatch.setattr(modules, "_interceptors", [])
    monkeypatch.setattr(nn.Module, "_compiled_call_impl", None)
    apply = vars(torch.autograd.Function)["apply"]
    with torch.device("cpu"), fusepass.watch(), fusepass.watch("warn"), torch.device("cpu"):
        model = nn.Linear(2, 2)
        model(torch.ones(2))
        torch.utils.swap_tensors(torch.ones(2), torch.zeros(2))
    assert not torch.overrides.has_torch_function((model.weight,))
    assert vars(torch.autograd.Function)["apply"] is apply and nn.Module._compiled_call_impl is None
    torch.utils.swap_tensors(model.bias, nn.Parameter(torch.ones(2)))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def test_compiled_code_has_the_same_graphs():
    def graphs_and_gradient():
        torch.compiler.reset()
        seen, double, x = [], Doubling.apply, torch.ones(3, requires_grad=True)
        model = nn.Sequential(nn.Tanh(), nn.Softmax(0))

        def fn(x):
            return model(Doubling.apply(x) + double(x))[0]

        torch.compile(fn, backend=lambda gm, _: seen.append(gm) or gm, fullgraph=True)(x).backward()
        return [len(gm.graph.nodes) for gm in seen], x.grad.tolist()

    with fusepass.watch():
        got = graphs_and_gradient()
    assert got == graphs_and_gradient()


def test_a_fault_of_the_watch_is_one_warning(monkeypatch):
    monkeypatch.setattr(History, "add", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="the watch may miss a NaN"), fusepass.watch():
        got = run(cleans_the_gradient)
    torch.testing.assert_close(got[:2], run(cleans_the_gradient)[:2], rtol=0, atol=0)
