"""fusepass.kernels=False: the repairs, on ordinary autograd."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, evaluate, only
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass._torch import inductor

OFF = {"fusepass.kernels": False}


def repaired(fn, options=OFF, **settings):
    return torch.compile(fn, backend=fusepass.backend, options=options, **settings)


@pytest.fixture
def no_inductor(monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda *_: pytest.fail("Inductor was called"))


def entropy(p):
    return -(p * p.log()).sum()


def two_derivatives(fn, x):
    x = x.clone().requires_grad_()
    torch.manual_seed(0)
    (first,) = torch.autograd.grad(fn(x).sum(), x, create_graph=True)
    return [first.detach(), *torch.autograd.grad(first.square().sum(), x)]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


@pytest.mark.usefixtures("no_inductor")
@pytest.mark.parametrize("dynamic", [False, True])
def test_repairs_need_no_inductor_and_its_options_are_only_checked(dynamic, device):
    fn = repaired(entropy, OFF | {"max_autotune": True}, dynamic=dynamic)
    value, gradient = evaluate(fn, [torch.tensor([0.0, 1.0])], device=device)
    assert value == 0 and gradient.tolist() == [0, -0.5]
    with pytest.raises(Exception, match="no_such_option"):
        repaired(lambda x: x + 1, OFF | {"no_such_option": True})(value)


@pytest.mark.usefixtures("no_inductor")
def test_the_variable_works_with_a_mode_and_no_loss_is_fused(monkeypatch):
    def loss(h, w, labels):
        logits = F.linear(h, w)
        return F.cross_entropy(logits, labels), logits

    monkeypatch.setenv("FUSEPASS_KERNELS", "0")
    monkeypatch.setenv("FUSEPASS_CHUNK_MB", "0.01")
    inputs = torch.randn(64, 4), torch.randn(512, 4, requires_grad=True), torch.arange(64)
    value, logits = repaired(loss, None, mode="reduce-overhead")(*inputs)
    assert type(logits) is torch.Tensor and value == loss(*inputs)[0]
    assert not any(each.family == "rows" for each in fusepass.explain(loss)(*inputs).rewrites)


@pytest.mark.usefixtures("no_inductor", "no_compiler")
def test_a_machine_with_no_compiler_gets_one_warning():
    with pytest.warns(RuntimeWarning, match="no working C.. compiler") as heard:
        assert repaired(entropy, None)(torch.tensor([0.0, 1.0])) == 0
        assert repaired(lambda x: x.sigmoid().log(), None)(torch.tensor(-200.0)) == -200
    assert sum("fusepass" in str(each.message) for each in heard) == 1


@pytest.mark.usefixtures("no_inductor")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: checkpoint(lambda y: F.dropout(y.sin()) * y, x, use_reentrant=False),
        lambda x: Cube.apply(x.sin()) * x,
        lambda x: x[x > 0].sin().sum(),
        lambda x: x[x > 0].cumsum(0).sin(),
    ],
    ids=["checkpoint", "function", "dense mask", "mask that stays"],
)
def test_two_derivatives_are_eagers(fn):
    x = torch.randn(40)
    assert_matches(two_derivatives(repaired(fn), x), two_derivatives(fn, x), atol=1e-4)


@pytest.mark.usefixtures("no_inductor")
def test_cond_has_two_derivatives():
    fn, x = repaired(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.exp, (x,))), torch.rand(4)
    assert_matches(two_derivatives(fn, x), two_derivatives(torch.sin, x))
    assert_matches(two_derivatives(fn, -x), two_derivatives(torch.exp, -x))


@pytest.mark.usefixtures("no_inductor")
def test_a_traced_function_has_one_derivative_and_refuses_a_second():
    fn, x = repaired(lambda x: Cube.apply(x) * x, fullgraph=True), torch.randn(4)
    assert_matches(evaluate(fn, [x]), evaluate(lambda x: x**4, [x]))
    with pytest.raises(RuntimeError, match="create_graph=True cannot pass"):
        two_derivatives(fn, x)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("is_warm", [False, True])
def test_torchs_error_names_the_option_only_for_our_graphs(is_warm):
    x = torch.rand(4)
    for backend in (fusepass.backend, "aot_eager"):
        fn = torch.compile(lambda x: x.sin().sin(), backend=backend)
        if is_warm:
            evaluate(fn, [x])
        with pytest.raises(RuntimeError, match="double backward|donated") as caught:
            two_derivatives(fn, x)
        assert ("fusepass.kernels" in str(caught.value)) == (backend is fusepass.backend)


@pytest.mark.parametrize(
    "fn", [lambda x: x.exp() / x.exp().sum(), lambda x: x - x.exp().sum().log(), torch.special.entr]
)
def test_a_result_may_be_written_to_as_in_eager(fn):
    x = [torch.rand(5)]
    got, want = (evaluate(lambda x, f=f: f(x).mul_(3), x) for f in (repaired(fn), fn))
    assert_matches(got, want)


def test_a_mask_that_stays_in_the_graph_leaves_no_formula_unlowered():
    def fn(x):
        return (x[x > 0].cumsum(0) * x[x > 0].log()).flip(0)

    x = [torch.randn(9)]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_matches(evaluate(repaired(fn), x), evaluate(fn, x))


def test_the_watch_names_a_line_in_the_forward_and_in_the_backward():
    def fn(x, y):
        return (x / x).sum() + torch.linalg.svd(y.diag()).U.sum()

    watched = repaired(fn, OFF | {"fusepass.watch": "raise"})
    x, y = torch.tensor([1.0, 2]), torch.tensor([1.0, 2])
    assert_matches(evaluate(watched, [x, y]), evaluate(fn, [x, y]))
    for inputs, found in ([x * 0, y], "div, in the forward"), ([x, y * 0], "svd, in the backward"):
        with pytest.raises(fusepass.NonFiniteError, match=found):
            evaluate(watched, inputs)


def test_the_watch_sees_a_second_derivative_that_is_not_finite():
    watched = repaired(lambda x: x**1.5, OFF | {"fusepass.watch": "raise"})
    with pytest.raises(fusepass.NonFiniteError, match="gradient of a gradient"):
        two_derivatives(watched, torch.zeros(2))


@pytest.mark.usefixtures("no_inductor")
def test_explain_verify_and_dumps(tmp_path):
    p = torch.tensor([0.0, 1.0], requires_grad=True)
    report = fusepass.explain(entropy, OFF | {"fusepass.dump_dir": tmp_path})(p)
    assert [each.rule for each in report.rewrites] == ["xlogy.bare"] and not report.kernels
    assert "torch.where" in next(tmp_path.glob("*_after.py")).read_text()
    assert fusepass.verify(entropy, OFF)(p).ok


def losses_of(loss, weights, steps=50):
    weights = [w.clone().requires_grad_() for w in weights]
    optimizer, history = torch.optim.SGD(weights, 0.02), []
    for _ in range(steps):
        optimizer.zero_grad()
        history.append(loss(*weights))
        history[-1].backward()
        optimizer.step()
    return torch.stack(history).detach()


def assert_trains_on_the_safe_curve(loss, naive, safe, weights):
    assert losses_of(partial(loss, naive), weights, 2)[-1].isnan()
    want = losses_of(partial(loss, safe), weights)
    assert want[-1] < 0.8 * want[0]
    assert_matches([losses_of(repaired(partial(loss, naive)), weights)], [want], rtol=1e-4)


def test_a_force_field_with_padded_neighbours_trains():
    positions, forces = torch.randn(6, 3), torch.randn(6, 3) / 4
    neighbours = (torch.arange(6)[:, None] + torch.arange(1, 5)) % 6
    live = torch.rand(6, 4) < 0.7
    neighbours = neighbours.where(live, torch.arange(6)[:, None])  # Padding is the atom itself.

    def loss(distance_of, centres, hidden, last):
        at = positions.clone().requires_grad_()
        distance = distance_of(at[neighbours] - at[:, None])
        basis = torch.exp(-((distance[..., None] - centres) ** 2))
        energy = (F.silu(basis @ hidden) @ last * live).sum()
        (slope,) = torch.autograd.grad(energy, at, create_graph=True)
        return (slope + forces).square().mean()

    def length(offsets):
        return offsets.square().sum(-1).sqrt()

    def safe(offsets):
        return length(offsets.where(live[..., None], 1.0))

    weights = [torch.linspace(0, 3, 4), torch.randn(4, 8) / 2, torch.randn(8) / 2]
    assert_trains_on_the_safe_curve(loss, length, safe, weights)


def test_a_gradient_penalty_whose_norm_reaches_zero_trains():
    samples = torch.randn(8, 3)
    samples[2] = -1  # Every unit is off for this one, so the critic is flat there.

    def loss(root, hidden, last):
        x = samples.clone().requires_grad_()
        score = (x @ hidden.abs()).relu().square() @ last
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return (root(slope.square().sum(1)) - 1).square().mean()

    weights = [torch.randn(3, 6) / 2, torch.randn(6) / 2]
    assert_trains_on_the_safe_curve(loss, torch.sqrt, lambda x: only(x > 0, torch.sqrt, x), weights)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_keeps_its_tangents():
    def energy(x):
        return (x.exp().sum() + 1e-3).log() + x.sum()

    def tangent_of(fn):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, torch.ones(3)))).tangent

    x, compiled = torch.tensor([0.5, 1, 2]), repaired(energy)
    compiled(x)
    assert_matches([tangent_of(compiled)], [tangent_of(energy)])
    with torch.no_grad():
        assert_matches([tangent_of(compiled)], [tangent_of(energy)])
        assert_matches([repaired(torch.func.jacfwd(energy))(x)], [torch.func.jacfwd(energy)(x)])
