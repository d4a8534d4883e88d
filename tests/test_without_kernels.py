"""fusepass.kernels=False: the repairs, on ordinary autograd."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, evaluate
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
