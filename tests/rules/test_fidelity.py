"""Code that is right in eager, or has one right answer, in spellings that are easy to misread."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, NAN, assert_matches, evaluate, is_finite, only, rewritten
from idioms import noise
from torch import exp, log, sigmoid, tensor, where

X, Y = noise(6, 5, seed=1), noise(6, 5, seed=2)
ROWS = tensor([True, False, True, True, False, True])
K = torch.arange(30).view(6, 5) % 7
FAR = X.index_fill(1, tensor([0]), -200.0)
CUT = X.index_fill(1, tensor([3, 4]), -INF), Y.index_fill(1, tensor([3, 4]), -INF)
ZEROS = X.abs().index_fill(1, tensor([0]), 0.0)


def shares(e):
    return e / e.sum(-1, keepdim=True)


def assigned(x, m, v):
    y = log(sigmoid(x))
    y[m] = v
    return y


def filled_integers(k, m):
    y = k + 2**40
    y[m] = tensor(2.5)
    return y, log(sigmoid(k))


def renormalised(lookup):
    def fn(w, k):
        w = w.detach() * 3
        p = sigmoid(w)
        return lookup(k % 6, w, max_norm=1.0), log(p)

    return fn


def unscaled(x):
    y = x.detach() * 1
    p = sigmoid(y)
    torch._foreach_mul_([y], 0.5)
    return log(p), y


def penalty(x):
    x = 2 * x
    (slope,) = torch.autograd.grad((x.softmax(1) * x.log_softmax(1)).sum(), x, create_graph=True)
    return slope.square().sum()


def halves(a, b, stop=lambda p: p):
    p, q = a.softmax(-1), b.softmax(-1)
    first = F.kl_div(((p + stop(q)) / 2).log(), p, reduction="sum")
    return first + F.kl_div(((stop(p) + q) / 2).log(), q, reduction="sum")


def selected(loss, **options):
    return lambda x, y, m: loss(x[m], y[m], **options)


AS_EAGER = {
    "legacy sum": (selected(F.mse_loss, size_average=False), X, Y, ROWS),
    "legacy mean": (selected(F.l1_loss, reduction="elementwise_mean"), X, Y, ROWS),
    "weighted mean": (
        lambda x, y, m: F.mse_loss(x[m], y[m], weight=y[m].detach().abs()),
        X,
        Y,
        ROWS,
    ),
    "weighted huber": (lambda x, y, m: F.huber_loss(x[m], y[m], weight=y[m].detach()), X, Y, ROWS),
    "integer targets": (lambda x, k, m: F.l1_loss(x[m], k[m]), X, K, ROWS),
    "rows against rows": (selected(F.mse_loss), X[:, :1], Y[:, 0], ROWS),
    "one row squeezed": (lambda x, m: x[m].squeeze().sum(0), X, torch.arange(6) == 2),
    "dim 0 squeezed": (lambda x, m: x[m].squeeze(0).sum(0), X, torch.arange(6) == 2),
    "nuclear norm": (
        lambda x, m: torch.linalg.norm(x.detach()[m], "nuc", dim=(1, 2)).sum(),
        X.view(6, 5, 1).repeat(1, 1, 2).index_fill(0, tensor([1]), NAN),
        ROWS,
    ),
    "a row of values": (assigned, X[0], ROWS[:5], tensor([[1.0, 2.0, 3.0]])),
    "a float into integers": (filled_integers, K, ROWS),
    "bitwise weights": (
        lambda z, k: (shares(exp(z) * (k & 6)), log((exp(z) * (k ^ 1)).sum(1))),
        X,
        K,
    ),
    "unsigned": (lambda u: (log(1 + exp(u)), log(1 - u), 1 / (1 + exp(-u))), K.byte()),
    "large integers": (lambda k: shares(exp(k - k.amax(-1, keepdim=True))), K + 2**30),
    "a truncating sum": (lambda z: log(exp(z.detach()).sum(1, dtype=torch.int64) + 1), X),
    "broadcast zeros": (lambda x, y: where(x > 0, exp(x), 0 * y.detach()).sum().log(), X[:, :1], Y),
    "broadcast ones": (lambda x, y: (exp(x) * torch.ones_like(y)).sum(1).log(), X[:, :1], Y),
    "broadcast fill": (
        lambda x, y: where(x > 0, exp(x), torch.zeros_like(y)).sum().log(),
        X[:, :1],
        Y,
    ),
    "a symbolic fill": (
        lambda z: (z.softmax(1) * z.log_softmax(1) * torch.full_like(z, len(z))).sum(),
        X,
    ),
    "embedding": (renormalised(F.embedding), X, K),
    "embedding_bag": (renormalised(F.embedding_bag), X, K),
    "foreach": (unscaled, X),
    "second derivative": (penalty, X),
    "stop-gradients": (lambda a, b: halves(a, b, torch.detach), X, Y),
    "a gradient of zero": (lambda z: shares(exp(z.detach() - z.amax(-1, keepdim=True))), X),
    "tested against a tensor": (
        lambda x: where((v := log(sigmoid(x))) == tensor(-INF), 0, v).detach(),
        FAR,
    ),
    "tested by order": (lambda x: where((v := log(sigmoid(x))) > -INF, v, 0).detach(), FAR),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", AS_EAGER)
def test_as_eager(name, dynamic, graphs):
    fn, *inputs = AS_EAGER[name]
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        got = evaluate(torch.compile(fn, backend="fusepass", dynamic=dynamic), inputs)
    want = evaluate(fn, inputs)
    assert_matches(got, want, atol=1e-5)
    assert all(torch.equal(g, w) for g, w in zip(got, want, strict=True) if w.dtype == torch.int64)


def mixture(s, t):
    lq, lp = s.log_softmax(-1), t.log_softmax(-1)
    m = torch.stack([lq + math.log(0.7), lp + math.log(0.3)]).logsumexp(0)
    return F.kl_div(m, lp, reduction="sum", log_target=True) + (exp(lq) * (lq - m)).sum()


def tempered(z, t):
    z = z / t[0, 0]
    return (z.softmax(-1) * z.log_softmax(-1)).sum()


def reverse_kl(s, t):
    lq, lp = s.log_softmax(-1), t.log_softmax(-1)
    return (exp(lq) * (lq - lp)).masked_fill(torch.arange(5) > 2, 0.0).sum()


def root_times_log(p):
    return only(p > 0, lambda a: a.sqrt() * log(a), p)


def p_log_p(p):
    return only(p > 0, lambda a: a * log(a), p)


# The code, its safe spelling, and the inputs.
REPAIRED = {
    "implicit dim": (lambda z: F.softmax(z).log(), lambda z: z.log_softmax(1), FAR),
    "symbolic dims": (
        lambda z: z.softmax(len(z) - 5).log().transpose(len(z) - 5, 0),
        lambda z: z.log_softmax(1).t(),
        FAR,
    ),
    "float8": (
        lambda x: log(sigmoid(x.detach().to(torch.float8_e5m2).float())),
        lambda x: F.logsigmoid(x.detach().to(torch.float8_e5m2).double()),
        FAR,
    ),
    "legacy kl_div": (
        lambda p: F.kl_div(log(p.clamp(min=1e-7)), p, size_average=False),
        lambda p: (p_log_p(p) - p * log(p.clamp(min=1e-7))).sum(),
        ZEROS,
    ),
    "weighted loss": (
        lambda x, y: where(y.isnan(), 0, F.mse_loss(x, y, reduction="none", weight=K)),
        lambda x, y: where(y.isnan(), 0, K * (x - y.nan_to_num()) ** 2),
        X,
        Y.index_fill(1, tensor([1]), NAN),
    ),
    "float_power": (
        lambda x: where(x > 0, torch.float_power(x, 0.5), 0),
        lambda x: only(x > 0, torch.sqrt, x),
        ZEROS,
    ),
    "an empty part": (
        lambda x: where(x > 0, torch.cat([torch.empty(0), log(x)]), 0),
        lambda x: only(x > 0, log, x),
        ZEROS,
    ),
    "a reader with a schema": (
        lambda x: where(x > 0, x.sqrt() + torch.fft.rfft(x).real.sum(), 0),
        lambda x: only(x > 0, torch.sqrt, x) + (x > 0) * torch.fft.rfft(x).real.sum(),
        ZEROS,
    ),
    "mixture": (mixture, lambda s, t: mixture(s[:, :3], t[:, :3]), *CUT),
    "Jensen-Shannon": (halves, lambda s, t: halves(s[:, :3], t[:, :3]), *CUT),
    "temperature": (tempered, lambda z, t: tempered(z[:, :3], t), CUT[0], Y.abs()),
    "dropped columns": (
        reverse_kl,
        lambda s, t: reverse_kl(s, t.nan_to_num(neginf=-300)),
        X,
        CUT[1],
    ),
    "a root before": (lambda p: p.sqrt() * log(p), root_times_log, ZEROS),
    "a root after": (
        lambda p: (p * log(p)).abs().sqrt(),
        lambda p: only(p > 0, lambda a: (a * log(a)).abs().sqrt(), p),
        ZEROS,
    ),
    "a logarithm before": (lambda p: exp(log(p)) * log(p), p_log_p, ZEROS),
    "a lookup between": (
        lambda p: p[[1, 0, 1]] * log(p)[[1, 0, 1]],
        lambda p: p_log_p(p)[[1, 0, 1]],
        ZEROS,
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", REPAIRED)
def test_repaired_in_value_and_gradient(name, dynamic):
    fn, safe, *inputs = REPAIRED[name]
    want = evaluate(safe, inputs, torch.float64)
    assert is_finite(want) and not is_finite(evaluate(fn, inputs))
    assert_matches(evaluate(rewritten(fn, dynamic)[0], inputs), want, atol=1e-5)


def test_a_repair_that_would_be_half_is_withheld():
    def loss(p):
        lp = torch.nn.functional.pad(log(p), (1, 0))
        return (exp(lp) * lp).sum()

    fn, record = rewritten(loss)
    assert evaluate(fn, [ZEROS])[0].isnan() and "its gradient stayed NaN" in record.reasons


def test_an_edge_does_not_hide_an_infinite_gradient():
    fn, record = rewritten(lambda w, p: w * log(p.sqrt()))
    value, _, gradient = evaluate(fn, [tensor([0.0, 1.0]), tensor([0.0, 0.0])])
    assert value.tolist() == [0, -INF] and gradient[0] == 0 and not gradient[1].isfinite()
    assert "where.edge" in record.rules


def test_a_pole_keeps_its_side():
    fn, record = rewritten(lambda p: log(1 / p - 1))
    right, left = fn(tensor([0.0, -0.0]))
    assert right == INF and left.isnan() and "logit.reciprocal" in record.rules


def test_a_second_rewrite_keeps_the_sign_of_zero():
    fn, record = rewritten(lambda x, y: (1 - exp(x)) * log(y))
    assert fn(torch.zeros(2), tensor([2.0, 0.5])).signbit().tolist() == [False, True]
    assert {"logexp.expm1", "xlogy.bare"} <= set(record.rules)


def test_an_overflow_in_a_shifted_logsumexp_is_not_half_repaired():
    fn, _ = rewritten(lambda z: exp(-(z.amax(1) + log(exp(z - z.amax(1, True)).sum(1))).abs()))
    value, gradient = evaluate(fn, [tensor([[INF, 0.0], [-INF, -INF]])])
    assert value[0].isnan() and value[1] == 0 and gradient[1].tolist() == [0, 0]


def test_digits_signs_and_exact_results_survive_compilation():
    def fn(x, n, small):
        zeros = [1 - exp(x), exp(-x) - 1, log(1 - x), log(1 + exp(x - 200)), log(1 / (x + 0.5) - 1)]
        zeros += [log(1 - exp(x - 200)), torch.log1p(-exp(x - 200)), log(exp(-x))]
        powers = [torch.log2(n + 1), torch.log10(n + 1), torch.log2(x[:32].softmax(0))]
        return zeros, powers, torch.log1p(1e-8 * exp(small))

    n = torch.cat([2.0 ** torch.arange(24), 10.0 ** torch.arange(8)]) - 1
    inputs = torch.zeros(37), n, torch.linspace(0.5, 8, 37)
    (zeros, powers, tiny), want = torch.compile(fn, backend="fusepass")(*inputs), fn(*inputs)
    assert [z.signbit().tolist() for z in zeros] == [z.signbit().tolist() for z in want[0]]
    assert powers[0][:24].tolist() == list(range(24)) and powers[1][24:].tolist() == list(range(8))
    assert powers[2].tolist() == [-5] * 32
    assert_matches([tiny], [torch.log1p(1e-8 * exp(inputs[2].double()))], rtol=1e-6, atol=0)


def test_lowest_finite_logits_leave_a_row_loss_finite():
    def loss(s, t):
        return F.cross_entropy(s, t.softmax(-1), reduction="none")

    s, t = noise(2, 400), noise(2, 400, seed=1)
    s[1, 100:] = torch.finfo(s.dtype).min
    assert_matches([rewritten(loss)[0](s, t)], [loss(s.double(), t.double())])


@pytest.mark.parametrize("odd", [torch.tanh, torch.erf])
def test_the_log_of_a_difference_near_zero_keeps_its_digits(odd):
    def fn(x, y):
        return log(odd(x) - odd(y))

    given = [tensor([1e-7, 1e-4, 0.3, 2.5]), tensor([0.0, -1e-5, 0.29, 2.0])]
    assert_matches(evaluate(rewritten(fn)[0], given), evaluate(fn, given, torch.float64))


def test_a_removable_pole_in_a_product_of_tensors():
    given = [tensor([0.0, 1e-10, 2.0, 0.5]), tensor([0.3, 0.3, 0.0, 2.0])]
    got = evaluate(rewritten(lambda x, y: (x * y).sin() / (x * y))[0], given)
    assert_matches(got, evaluate(lambda x, y: (x * y / math.pi).sinc(), given, torch.float64))


@pytest.mark.parametrize("source, destination", [(0, -1), (-1, 1), ((0, 2), (1, 0))])
def test_a_mask_is_carried_through_movedim(source, destination):
    def fn(x, log=log):
        moved = log(x).movedim(source, destination)
        return where((x > 0).movedim(source, destination), moved, 0)

    given = [X.view(2, 3, 5).relu()]
    want = evaluate(lambda x: fn(x, lambda x: only(x > 0, log, x)), given)
    assert_matches(evaluate(rewritten(fn)[0], given), want)


def test_a_backward_keeps_its_contiguous_copy_of_an_expanded_gradient():
    class Softplus(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.nn.functional.softplus(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient.contiguous().mul_(1 / (1 + torch.exp(-ctx.saved_tensors[0])))

    x = torch.randn(2, 3)
    got = evaluate(rewritten(lambda x: Softplus.apply(x).sum(-1))[0], [x])
    assert_matches(got, evaluate(lambda x: torch.nn.functional.softplus(x).sum(-1), [x]))


def test_a_body_inside_a_backward_keeps_its_contiguous_copy_too():
    def softplus_by_strides(gradient):
        return (1 + gradient.contiguous().as_strided((3, 4), (4, 1)).exp()).log()

    class Odd(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

        @staticmethod
        def backward(ctx, gradient):
            return torch.cond(
                gradient.sum() > 0, softplus_by_strides, softplus_by_strides, [gradient]
            )

    def fn(x, weights):
        return (Odd.apply(x).t() * weights).sum()

    inputs = [torch.randn(3, 4), torch.randn(4, 3)]
    assert_matches(evaluate(rewritten(fn)[0], inputs), evaluate(fn, inputs))


def passed_on_before_a_layer(a):
    root = a.sqrt()
    with torch.no_grad():
        same = root.contiguous()
    return (same @ torch.ones(2, 4).to(a))[:2].sum()


def passed_on_beside_a_detached_copy(a):
    with torch.no_grad():
        same = a.flatten(-1)
    return (1 + a.detach().exp()).log() + (1 + same.exp()).log()


@pytest.mark.parametrize("body", [passed_on_before_a_layer, passed_on_beside_a_detached_copy])
def test_a_call_that_returns_its_operand_keeps_the_gradient_under_vmap(body):
    def fn(x):
        return torch.vmap(body)(x)

    x = torch.rand(2, 3, 2) + 1
    assert_matches(evaluate(rewritten(fn)[0], [x]), evaluate(fn, [x], torch.float64))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its own scan drops this gradient")
def test_a_write_under_no_grad_keeps_the_gradient_of_a_loop_s_carry():
    def step(carry, x):
        doubled = carry * 2
        with torch.no_grad():
            doubled.round_()
        return x + (1 + doubled.exp()).log(), x * 2

    def unrolled(xs):
        return functools.reduce(lambda carry, x: step(carry, x)[0], xs, torch.ones(2).to(xs))

    fn, record = rewritten(lambda xs: torch._higher_order_ops.scan(step, torch.ones(2), xs)[0])
    assert_matches(evaluate(fn, [torch.ones(3, 2)]), evaluate(unrolled, [torch.ones(3, 2)]))
    assert "logexp.softplus" in record.rules
