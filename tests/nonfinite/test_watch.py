"""The watch on compiled steps. Those with the `graphs` fixture stop short of Inductor."""

import gc
import json
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, warm_python
from test_locate import X, a_steep_ratio, equal_rewards, marked

import fusepass


def watched(fn, mode="raise", **options):
    options = {f"fusepass.{key}": value for key, value in {"watch": mode, **options}.items()}
    return torch.compile(fn, backend="fusepass", options=options)


def origin_of(step):
    with pytest.raises(fusepass.NonFiniteError) as caught:
        step()
    return caught.value.origin


def test_it_replays_with_the_random_numbers_and_the_buffer_of_that_step(device):
    def step(x, count):
        kept = F.dropout(x, 0.02)
        count.add_(1)
        early = (kept + count - 1).rsqrt()  # origin
        return (early + (x * count - 3).sqrt().nan_to_num()).sum()

    x, fn, seen = torch.ones(20, device=device), watched(step), 0
    for seed in range(40):
        torch.manual_seed(seed)
        drops = (F.dropout(x, 0.02) == 0).any()
        after = torch.rand(1, device=device)
        torch.manual_seed(seed)
        if drops:
            seen += origin_of(lambda: fn(x, torch.zeros_like(x))).line == marked(step)
        else:
            fn(x, torch.zeros_like(x))
        assert torch.rand(1, device=device) == after and seen >= drops
    assert seen >= 2


def test_it_raises_before_a_gradient_is_stored(device):
    x = X.to(device).clone().requires_grad_()
    assert origin_of(watched(a_steep_ratio)(x).backward).line == marked(a_steep_ratio)
    assert x.grad is None


def test_it_warns_once_for_each_line(graphs):
    fn = watched(equal_rewards, "warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            fn(X.clone().requires_grad_()).backward()
    (message,) = (str(w.message) for w in caught if "fusepass" in str(w.message))
    assert f":{marked(equal_rewards)}" in message


def test_a_repaired_nan_is_never_blamed(graphs):
    def loss(p):
        entropy = (p * p.log()).sum()
        return entropy + (p - 1).sqrt().sum()  # origin

    assert origin_of(lambda: watched(loss)(X)).line == marked(loss)


def test_inside_a_row_program_the_line_is_still_its_own(graphs, no_row_kernels):
    def loss(z, temperature):
        scaled = z / temperature  # origin
        return -scaled.log_softmax(-1)[:, :].mean()

    origin = origin_of(lambda: watched(loss)(torch.randn(3, 300), torch.zeros(3, 1)))
    assert "_row_program" in graphs[0].code and origin.line == marked(loss)


def test_a_discarded_nan_before_a_graph_break_is_not_blamed(graphs):
    def step(x):
        both = x[:, :1].sqrt() + x[:, 1:].log() * x
        torch._dynamo.graph_break()
        return both.T[:, 1:].sum()

    with pytest.raises(fusepass.NonFiniteError) as caught:
        watched = torch.compile(step, backend="fusepass", options={"fusepass.watch": "raise"})
        watched(torch.tensor([[-1.0, 1], [1, 1], [1, -1]]))
    assert caught.value.origin.op == "log"


def test_a_nan_is_followed_over_a_graph_break_and_may_be_masked_after_it(graphs):
    def loss(x, floor):
        logs = (x - 1).log()  # origin
        torch._dynamo.graph_break()
        return torch.where(x > floor, logs, 0).sum()

    assert watched(loss)(X, torch.tensor(1.0)) == 0
    assert origin_of(lambda: watched(loss)(X, torch.tensor(-1.0))).line == marked(loss)


def test_infinities_returned_on_purpose_do_not_hide_a_later_nan(graphs):
    def masked(x):
        return x.sqrt().masked_fill(x == 1, -INF)  # origin

    fn = watched(masked)
    assert all(fn(X).isinf().any() for _ in range(2))
    assert origin_of(lambda: fn(X - 1)).line == marked(masked)


def test_a_grad_scaler_backs_off_and_a_real_nan_still_stops_it(graphs):
    def loss(x, shift):
        with torch.autocast("cpu", torch.float16):
            return (model(x).float().square().sum() + shift).sqrt()  # origin

    model, fn = torch.nn.Linear(3, 3), watched(loss)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.01),
        torch.amp.GradScaler("cpu", 2.0**20),
    )
    for _ in range(8):
        optimizer.zero_grad()
        scaler.scale(fn(X, torch.tensor(0.0))).backward()
        scaler.step(optimizer)
        scaler.update()
    assert 2**12 < scaler.get_scale() < 2**20
    assert origin_of(lambda: fn(X, torch.tensor(-1e3))).line == marked(loss)


def test_a_custom_backward_is_named_at_its_call(graphs):
    class Broken(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient / 0

    def loss(x):
        y = Broken.apply(x)  # origin
        return y.sum()

    assert origin_of(watched(loss)(X.clone().requires_grad_()).backward).line == marked(loss)


def test_a_gradient_that_arrives_bad_is_given_no_line(graphs):
    origin = origin_of((watched(torch.sin)(X.clone().requires_grad_()) * INF).sum().backward)
    assert origin.line == 0 and "when it reached this graph" in origin.reason


def test_a_step_that_cannot_be_replayed_is_given_no_line(graphs):
    def loss(x, scale):
        return (x * 1e30 + scale).sum()

    scale = torch.tensor(10.0)
    result = watched(loss)((X * 1e-20).requires_grad_(), scale)
    scale.zero_()
    origin = origin_of(lambda: (result * 1e10).backward())
    assert origin.line == 0 and "cannot be replayed: an input has been overwritten" in origin.reason


@pytest.mark.parametrize("place", ["looked up", "multiplied"])
def test_one_bad_element_shows_in_a_large_weights_gradient(place, graphs):
    def loss(ids, table, weight, steep):
        h = F.embedding(ids, table)
        h = h if place == "looked up" else F.linear(h.detach(), weight)
        return ((h - h.detach()) * steep * 1e30).sum()  # origin

    steep, (table, weight) = torch.ones(2, 300), torch.randn(2, 300, 300)
    steep[1, 77] = 1e30
    result = watched(loss)(
        torch.tensor([5, 9]), table.requires_grad_(), weight.requires_grad_(), steep
    )
    assert origin_of(result.backward).line == marked(loss)


@pytest.mark.parametrize("fn", [equal_rewards, a_steep_ratio])
def test_a_dump_repeats_the_failure_and_reports_it(fn, graphs, tmp_path):
    origin = origin_of(
        lambda: watched(fn, dump_dir=tmp_path)(X.clone().requires_grad_()).backward()
    )
    text = (tmp_path / "report.json").read_text()
    assert fusepass.Report.from_json(text).origins == [origin] and json.loads(text)["version"] == 1
    assert str(fusepass.Report.from_json(text)).startswith("NaN or inf born:")
    assert origin.reason in (tmp_path / "index.html").read_text()
    errors = warm_python(tmp_path / "nonfinite0/repro.py", status=1).stderr
    assert f"in the {origin.phase}" in errors and origin.reason[-40:] in errors


def test_a_bad_value_is_a_clear_error():
    with pytest.raises(ValueError, match="watch must be 'raise', 'warn' or 'off', got True"):
        fusepass.explain(torch.sin, {"fusepass.watch": True})


@pytest.mark.usefixtures("graphs")
def test_the_inputs_are_released_with_the_graph():
    x = torch.ones(3, requires_grad=True) * 2
    storage = weakref.ref(x.untyped_storage())
    options = {"fusepass.watch": "raise"}
    loss = torch.compile(lambda x: x.sin().sum(), backend="fusepass", options=options)(x)
    del x
    loss.backward(retain_graph=True)
    assert storage() is not None
    loss.backward()
    gc.collect()
    assert storage() is None
