"""fusepass.locate names the line that is marked `# origin`."""

import copy
import inspect
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, NAN
from torch.utils.checkpoint import checkpoint

import fusepass

X = torch.tensor([[1.0, 1.0, 1.0], [0.0, 1.0, 2.0]])
CASES = []


def case(op, reason, phase="forward"):
    return lambda fn: CASES.append(pytest.param(fn, op, reason, phase, id=fn.__name__)) or fn


def marked(fn):
    lines, first = inspect.getsourcelines(fn)
    return first + next(i for i, line in enumerate(lines) if line.endswith("# origin\n"))


@case("div", "0 / 0 in 3 of 6 elements, first at [0, 0]")
def equal_rewards(x):
    advantages = (x - x.mean(-1, keepdim=True)) / x.detach().std(-1, keepdim=True)  # origin
    return (advantages @ x.T).softmax(-1).sum()


@case("log", "log(-1) is undefined in 1 of 6 elements, first at [1, 0]")
def one_row_is_discarded_and_one_is_not(x):
    a = (x.detach() - 1.5).sqrt()
    b = (2 * x - 1).log()  # origin
    return torch.cat([a, b]).flip(0)[:2].t().contiguous().sum()


@case("exp", "exp(100) overflows float32")
def an_infinity_that_later_meets_another(x):
    big = (x * 100).exp()  # origin
    masked = x.masked_fill(x > 0, -INF)
    return (masked + big).sum()


@case("softmax", "a row that is all -inf")
def an_empty_row(x):
    scores = x.masked_fill(x.detach().std(-1, keepdim=True) == 0, -INF)
    return scores.softmax(-1) @ x.T  # origin


@case("cross_entropy", "a -inf that was written on purpose")
def a_masked_label(x):
    logits = x.masked_fill(x == 0, -INF)
    return F.cross_entropy(logits, torch.tensor([0, 0]))  # origin


@case("mean", "mean of too few elements")
def a_mean_of_nothing(x):
    return x.sum() + x[:0].mean()  # origin


@case("log", "log(-1)")
def written_in_place_and_overwritten(x):
    y = x.detach().clone()
    y[0].fill_(NAN)
    y[1].sub_(1).log_()  # origin
    y[0] = 3
    return y * x.detach().add_(1).sub_(1)


@case("acosh", "acosh(0)")
def inside_a_checkpoint(x):
    return checkpoint(lambda y: y.acosh() * 2, x, use_reentrant=False).sum()  # origin


@case("div", "in the gradient of div", "backward")
def a_steep_ratio(x):
    ratio = (x + 1) * 1e-30 / ((x + 2) * 1e-30)  # origin
    return (ratio * 1e20).sum()


@pytest.mark.parametrize("fn, op, reason, phase", CASES)
def test_the_line_the_operation_and_the_operands(fn, op, reason, phase, device):
    origin = fusepass.locate(fn)(X.to(device).clone().requires_grad_())
    assert (origin.file, origin.line, origin.op, origin.phase) == (__file__, marked(fn), op, phase)
    assert reason in origin.reason and f"{__file__}:{origin.line}" in str(origin)


@pytest.mark.parametrize("fn, op, reason, phase", CASES)
def test_the_watch_agrees(fn, op, reason, phase, graphs):
    watched = torch.compile(fn, backend="fusepass", options={"fusepass.watch": "raise"})
    with pytest.raises(fusepass.NonFiniteError) as caught:
        watched(X.clone().requires_grad_()).sum().backward()
    assert (caught.value.origin.line, caught.value.origin.phase) == (marked(fn), phase)


def test_what_came_in_is_named():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
    origin = fusepass.locate(lambda batch: model(batch["x"]).sum())({"x": X / X})
    assert origin.reason == "batch['x'] came in with NaN in 1 of 6 elements, first at [1, 0]"
    model[1].weight.data[0, 2] = INF
    assert "the parameter 1.weight came in with inf" in fusepass.locate(model)(X).reason


def test_one_that_fusepass_repairs_says_so():
    origin = fusepass.locate(lambda p: (p * p.log()).sum())(X.clone().requires_grad_())
    assert "repairs this, by xlogy.bare" in origin.hint
    assert "repairs" not in fusepass.locate(equal_rewards)(X).hint


def test_one_inside_a_library_shows_the_calling_line(tmp_path):
    library, names = tmp_path / "site-packages" / "metrics.py", {}
    exec(compile("def ratio(x):\n    return x / x", str(library), "exec"), names)
    origin = fusepass.locate(lambda x: names["ratio"](x))(X)
    here = inspect.currentframe().f_lineno - 1
    assert (origin.file, origin.line, origin.caller) == (str(library), 2, f"{__file__}:{here}")


def test_gradients_buffers_and_random_state_are_left_alone():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())
    model(X).sum().backward()
    before = copy.deepcopy([model.state_dict(), [p.grad for p in model.parameters()]])
    state = torch.get_rng_state()
    assert fusepass.locate(torch.compile(model))(X) is None
    assert fusepass.locate(model)(X / X)
    after = [model.state_dict(), [p.grad for p in model.parameters()]]
    torch.testing.assert_close([after, torch.get_rng_state()], [before, state], rtol=0, atol=0)


HARMLESS = """
v = v.masked_fill(v < v.mean(-1, keepdim=True) - 1e-3, -INF).softmax(-1)
v = torch.where(v > 0.3, (v.detach() - 0.3).log(), v).tanh()
v = torch.cat([v, v.detach() * NAN], 1)[:, :4]
v = F.layer_norm(v @ w + w[0], (4,))
v = v + torch.stack([v.detach(), v.detach() - INF]).amax(0)
v = v + (v.detach() / 0 * 0).nan_to_num(0)
v = v.t().sigmoid().cumsum(0)
v = v + F.dropout(v, 0.2)
""".strip().split("\n")
REAL = """
v = v + (v * 0 + one - 2 * one.bool()).sqrt()
v = v * (v - v) / (1 - one)
v = v + (v * 0 + one * 200).exp().sin()
v = v + (v * 0 + one * 3).asin()
""".strip().split("\n")


def generated(seed, has_a_nan):
    draw = random.Random(seed)
    lines, planted = draw.choices(HARMLESS, k=6), draw.randrange(6)
    lines[planted] = draw.choice(REAL) if has_a_nan else lines[planted]
    # No mask is made from a NaN, or the NaN would be what it hides.
    lines[planted + 1 :] = [line for line in lines[planted + 1 :] if "torch.where" not in line]
    names = {"torch": torch, "F": F, "INF": INF, "NAN": NAN, "__name__": __name__}
    source = "\n    ".join(["def program(v, w, one):", *lines, "return v.square().mean()"])
    exec(compile(source, f"program{seed}.py", "exec"), names)
    one = F.one_hot(torch.tensor(draw.randrange(16)), 16).view(4, 4).float()
    return names["program"], (*(x.requires_grad_() for x in torch.randn(2, 4, 4)), one), planted + 2


@pytest.mark.parametrize("has_a_nan", [True, False])
def test_a_planted_nan_among_harmless_ones(has_a_nan, graphs):
    for seed in range(12):
        torch.compiler.reset()
        program, arguments, line = generated(seed, has_a_nan)
        try:
            options = {"fusepass.watch": "raise"}
            watched = torch.compile(program, backend="fusepass", options=options)(
                *arguments
            ).backward()
        except fusepass.NonFiniteError as error:
            watched = error.origin
        for origin in (fusepass.locate(program)(*arguments), watched):
            assert (origin and origin.line) == (line if has_a_nan else None), (seed, origin)


def test_a_sparse_gradient_is_followed_back():
    def step(weight, ids):
        rows = torch.nn.functional.embedding(ids, weight, sparse=True)
        return rows.sqrt().sum() + torch.nn.functional.embedding(ids, weight, sparse=True).sum()

    origin = fusepass.locate(step)(torch.zeros(5, 2, requires_grad=True), torch.tensor([1]))
    assert (origin.op, origin.phase) == ("sqrt", "backward")


def test_advice_to_flatten_an_edge_says_that_it_is_a_convention():
    origin = fusepass.locate(lambda x: x.sqrt().cos().sum())(torch.zeros(2, requires_grad=True))
    assert "where.edge" in origin.hint and "not the true slope" in origin.hint
