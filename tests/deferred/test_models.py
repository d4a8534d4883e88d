"""Where deferred logits come from: models that are compiled, and models that are not."""

import copy
import io
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import COMMAND, INF, is_finite, python
from small_models import (
    OPTIONS,
    H,
    Model,
    V,
    assert_as_plain,
    batch,
    compiled,
    cross_entropy,
    deferred,
    is_deferred,
    results_of,
    with_loss,
)
from torch import nn

import fusepass

LAYERS = {
    "module": None,
    "linear": F.linear,
    "matmul": lambda hidden, weight: hidden @ weight.T,
    "einsum": lambda hidden, weight: torch.einsum("bth,vh->btv", hidden, weight),
}


def loss_outside(model, ids, labels):
    return cross_entropy(model(ids), labels)


def loss_inside(model, ids, labels):
    logits, loss = model(ids, labels)
    return loss, logits.argmax(-1)


def scaled_in_place(logits, labels):
    logits *= 0.5
    return with_loss(logits, labels)


def after_a_graph_break(logits, labels):
    torch._dynamo.graph_break()
    return with_loss(logits.float(), labels)


@pytest.mark.usefixtures("no_compiler", "graphs")
@pytest.mark.parametrize("wrap", [deferred, compiled])
class TestBothWays:
    @pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
    def test_any_spelling_of_the_layer_is_deferred(self, wrap, layer, made_whole):
        model = Model(layer=layer)
        assert_as_plain(loss_outside, model, wrap, tokens=(16, 19, 23))
        assert is_deferred(wrap(model)(batch()[0])) and not made_whole

    @pytest.mark.parametrize("finish", [with_loss, scaled_in_place, after_a_graph_break])
    def test_logits_may_be_returned_beside_the_loss(self, wrap, finish, made_whole):
        model = Model(finish)
        assert_as_plain(loss_inside, model, wrap, tokens=(16, 19))
        assert is_deferred(wrap(model)(*batch())[0]) and not made_whole

    def test_returned_views_of_the_logits_share_their_memory(self, wrap):
        def finish(logits, _):
            capped = (logits / 3).tanh() * 3
            return {"all": [capped], "last": capped[:, -1], "logs": capped.log_softmax(-1)}

        def step(model, ids, labels):
            found = model(ids)
            found["last"].mul_(2)
            return cross_entropy(found["all"][0], labels), found["logs"].sum(-1)

        assert_as_plain(step, Model(finish), wrap)

    def test_small_logits_and_those_of_a_model_that_opts_out_are_plain(self, wrap):
        assert type(wrap(Model())(batch(2)[0])) is torch.Tensor
        for options in ({"defer": False}, {"chunk_mb": 0}, {"exclude": ["rows.defer"]}):
            assert type(wrap(Model(), **options)(batch()[0])) is torch.Tensor

    def test_a_site_whose_logits_keep_being_made_whole_pauses_in_that_mode(self, wrap):
        model, (ids, _), seen = wrap(Model()), batch(), []
        with torch.no_grad():
            for _ in range(20):
                seen.append(is_deferred(logits := model(ids)))
                logits.sort()
        assert [i for i, was_deferred in enumerate(seen) if was_deferred] == [0, 1, 18]
        assert is_deferred(model(ids))


def views_with_and_without_a_gradient(hidden, weight):
    return F.linear(hidden.detach().transpose(0, 1), weight) + F.linear(
        hidden.transpose(0, 1), weight
    )


def a_view_under_no_grad(hidden, weight):
    with torch.no_grad():
        transposed = weight.T
    return hidden @ transposed


def scaled_by_a_size(hidden, weight):
    return F.linear(hidden, weight) * hidden.size(1) ** -0.5


@pytest.mark.usefixtures("no_compiler", "graphs")
@pytest.mark.parametrize(
    "layer", [views_with_and_without_a_gradient, a_view_under_no_grad, scaled_by_a_size]
)
def test_the_operands_that_leave_a_graph_keep_their_values_and_gradients(layer):
    model = Model(layer=layer)
    assert_as_plain(lambda m, ids, _: m(ids).logsumexp(-1), model, compiled, tokens=(16, 19))
    assert is_deferred(compiled(model)(batch()[0]))


def transposed_in_place(head, hidden, state):
    alias = hidden.detach()
    alias.transpose_(0, 1)
    return head(alias)


def squeezed_in_place(head, hidden, state):
    return head(hidden.tanh()[None].squeeze_(0))


def centred_and_then_updated(head, hidden, state):
    centre = state.detach()
    state.data = state.data + 5
    return head(hidden) - centre


def divided_and_then_annealed(head, hidden, state):
    logits = head(hidden) / state[0].item()
    state.mul_(0.5)
    return logits


@pytest.mark.usefixtures("no_compiler", "graphs")
@pytest.mark.parametrize(
    "fn",
    [transposed_in_place, squeezed_in_place, centred_and_then_updated, divided_and_then_annealed],
)
@torch.no_grad()
def test_a_write_in_the_graph_does_not_reach_back_to_the_logits(fn):
    head, hidden = nn.Linear(H, V), torch.randn(8, 8, H)
    fused = torch.compile(fn, backend=fusepass.backend, options=OPTIONS, fullgraph=True)
    got, want = (each(head, hidden.clone(), torch.full((V,), 2.0)) for each in (fused, fn))
    torch.testing.assert_close(got, want)


@pytest.mark.usefixtures("no_compiler", "graphs")
class TestCompiledApart:
    def test_a_loss_compares_an_element_with_itself_as_it_was_written(self):
        logits = deferred(Model())(batch()[0])
        fifth = logits.softmax(-1).log().topk(5).values[..., -1:]
        counts = compiled(lambda z, t: (z.softmax(-1).log() >= t).sum(-1))(logits, fifth)
        assert (counts == 5).all()

    def test_a_graph_that_takes_a_maximum_returns_its_logits_whole(self):
        model = Model(lambda z, _: (z, z.softmax(-1).amax(-1, keepdim=True)))
        assert type(compiled(model)(batch()[0])[0]) is torch.Tensor

    def test_guards_tell_two_deferred_tensors_from_one(self):
        def loss(a, b):
            return (a * 2 if a is b else a + b * 3).logsumexp(-1)

        model, fused, (ids, _) = deferred(Model()), compiled(loss), batch()
        one, other = model(ids), model(ids.flip(0))
        for pair in [(one, other), (one, one), (other, one)]:
            torch.testing.assert_close(fused(*pair), loss(*pair))

    def test_a_loss_keeps_them_deferred_and_has_its_repairs(self, made_whole):
        def loss(logits, labels):
            p = logits.masked_fill(torch.arange(V) < 9, -INF).softmax(-1)
            entropy = -(p * p.log()).sum(-1)
            return torch.where(labels != -100, (entropy * (labels != -100)).log(), 0).sum()

        def safe(logits, labels):
            logs = logits[..., 9:].log_softmax(-1)
            return (-(logs.exp() * logs).sum(-1)).log()[labels != -100].sum()

        model, fused = Model(), compiled(loss)
        want = results_of(lambda m, ids, y: safe(m(ids), y), model, model)
        got = results_of(lambda m, ids, y: fused(m(ids), y), model, deferred(model))
        assert is_finite(got) and not made_whole
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)

    @pytest.mark.parametrize("backend", ["aot_eager", fusepass.backend])
    @pytest.mark.parametrize("writes", [False, True])
    def test_any_other_graph_gets_them_as_they_would_be(self, backend, writes):
        def more(given, labels):
            logits = given["logits"].mul_(2) if writes else given["logits"]
            return cross_entropy(logits, labels) + (logits @ logits[0, 0]).mean() / V

        other = torch.compile(more, backend=backend, fullgraph=True)

        def step(model, ids, labels):
            logits = model(ids)
            loss = (other if is_deferred(logits) else more)({"logits": logits}, labels)
            return loss, logits.sum(-1)

        assert_as_plain(step, Model(), tokens=(16, 19))

    def test_a_compiled_function_may_run_inside_a_deferred_model(self):
        inner = torch.compile(lambda x: x.sin(), backend="aot_eager", fullgraph=True)
        model = Model(layer=lambda hidden, weight: inner(hidden) @ weight.T)
        assert_as_plain(loss_outside, model)
        assert is_deferred(model(batch()[0]))

    def test_another_backend_compiles_a_deferred_model_as_if_it_were_not(self):
        seen = []
        for wrap in (lambda model: model, deferred):
            torch._dynamo.reset()
            model = torch.compile(wrap(Model()), backend=lambda gm, _: seen.append(gm) or gm)
            assert type(model(batch()[0])) is torch.Tensor
        assert len(seen) == 2 and seen[0].code == seen[1].code


@pytest.mark.usefixtures("no_compiler", "graphs")
class TestReports:
    def test_it_gives_the_layer_s_line_and_the_bytes(self):
        report = fusepass.explain(Model(with_loss), OPTIONS)(*batch())
        (entry,) = (each for each in report.rewrites if each.rule == "rows.defer")
        assert "0.1 MB of logits are deferred" in entry.summary and not report.misses
        assert "logits = self.head(hidden)" in report.to_text()

    def test_it_gives_the_line_that_made_them_whole(self, tmp_path):
        logits = deferred(Model(), dump_dir=tmp_path)(batch()[0])
        logits.cumsum(-1)  # here
        report = fusepass.Report.from_json((tmp_path / "report.json").read_text())
        assert "cumsum needs them whole" in report.misses[0].reason
        assert "logits.cumsum(-1)  # here" in report.to_text()
        assert "rows.defer" not in {each.rule for each in report.rewrites}  # it saved nothing

    @pytest.mark.parametrize(
        "pick",
        [
            lambda logs, labels: logs.gather(-1, labels[..., None]),
            lambda logs, labels: (logs * F.one_hot(labels, V)).sum(-1, keepdim=True),
        ],
    )
    def test_logits_that_the_graph_picks_from_are_not_computed_twice(self, pick):
        def finish(logits, labels):
            logs = logits.log_softmax(-1)
            return logs, pick(logs, labels.clamp(min=0))

        logs, picked = compiled(Model(finish))(*batch())
        assert type(logs) is torch.Tensor and (logs == picked).any(-1).all()

    def test_logits_that_the_graph_needs_whole_are_not_computed_twice(self):
        model = Model(lambda logits, labels: (logits, logits.sort().values[..., 0]))
        assert type(compiled(model)(*batch())[0]) is torch.Tensor
        reasons = [miss.reason for miss in fusepass.explain(model, OPTIONS)(*batch()).misses]
        assert "the logits are not deferred, because sort needs them whole" in reasons


def test_nothing_of_ours_is_stored_on_a_model():
    model = nn.Sequential(nn.Embedding(V, H), nn.Linear(H, V))
    before, keys = pickle.dumps(model), list(model.state_dict())
    assert deferred(model) is model and is_deferred(model(batch()[0]))
    torch.save(model, file := io.BytesIO())
    assert b"fusepass" not in file.getvalue() and list(model.state_dict()) == keys
    assert len(pickle.dumps(model)) == len(before)
    torch.testing.assert_close(copy.deepcopy(model)(batch()[0]), model(batch()[0]))
    if hasattr(torch.jit, "script"):
        torch.testing.assert_close(torch.jit.script(model)(batch()[0]), model(batch()[0]))


def test_an_adapter_that_is_added_later_leaves_them_deferred(no_compiler, made_whole):
    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.down, self.up = base, nn.Linear(H, 2), nn.Linear(2, H)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    def adapted(model):
        model.mix = Adapted(model.mix).to(model.mix.weight.dtype)
        return model

    model = adapted(deferred(Model().requires_grad_(False)))
    assert_as_plain(lambda m, ids, y: cross_entropy(m.forward(ids), y), model, lambda m: m)
    assert is_deferred(model(batch()[0])) and not made_whole


def test_the_wide_layer_inside_a_block_is_not_taken_for_an_output_layer(made_whole):
    block = deferred(nn.Sequential(nn.Linear(H, V), nn.GELU(), nn.Linear(V, H)))
    assert type(block(torch.randn(64, H))) is torch.Tensor and not made_whole


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="model must be an nn.Module, got function"):
        fusepass.defer(loss_outside)
    with pytest.raises(ValueError, match="'max_autotune' is no option of fusepass"):
        fusepass.defer(Model(), {"max_autotune": True})


@pytest.mark.early
def test_the_real_backend_and_kernels_agree_with_eager(made_whole):
    def step(model, ids, labels):
        logits, loss = model(ids, labels)
        return loss + logits.log_softmax(-1).gather(-1, ids[..., None]).mean()

    assert_as_plain(step, Model(with_loss), compiled)
    assert not made_whole


SCRIPT = """
import torch, torch.nn.functional as F
model = torch.nn.Sequential(torch.nn.Embedding(2000, 8), torch.nn.Linear(8, 2000))
ids = torch.arange(256)
F.cross_entropy(model(ids), ids).backward()


class OwnChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        return (hidden @ weight.T).logsumexp(-1)

    @staticmethod
    def backward(ctx, gradient):
        return None, None


OwnChunks.apply(model[0](ids), model[1].weight).sum().backward()
"""


@pytest.mark.early
def test_a_bare_run_defers_an_uncompiled_model_with_no_compiler(tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.setenv("FUSEPASS_CHUNK_MB", "0.5")
    monkeypatch.setenv("CXX", str(tmp_path / "no-such-compiler"))
    report = " ".join(python(COMMAND, "run", sys.executable, script).stderr.split())
    assert "train.py:5 fused rows.defer" in report and "train.py:5 fused rows.head" in report
    assert "OwnChunks applies the output layer itself" in report
    assert "made whole" not in report and "Warning" not in report
