"""fusepass.xlogy, logit and sieve."""

import itertools

import mpmath
import pytest
import scipy.special
import torch
from helpers import INF, NAN, assert_matches, evaluate
from torch.autograd import gradcheck, gradgradcheck

import fusepass

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SPECIAL = [
    0.0,
    -0.0,
    1e-42,
    1e-30,
    1e-4,
    0.25,
    0.5,
    1 - 2**-24,
    1.0,
    3.0,
    3e38,
    -2.0,
    INF,
    -INF,
    NAN,
]


def assert_same(got, want, **tolerances):
    want = torch.as_tensor(want).to(got)
    torch.testing.assert_close(got, want, equal_nan=True, **tolerances)


def all_three(x, y):
    halves = fusepass.sieve(x, y > 0.4, 2)
    return fusepass.xlogy(x, y), fusepass.logit(y), fusepass.logit(y, 2**-6), *halves


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_values_match_scipy_on_special_values(compiled, device):
    def in_every_dtype(pairs):
        return [all_three(*pair) for pair in pairs]

    grid = torch.tensor(list(itertools.product(SPECIAL, SPECIAL)), dtype=torch.float64).T
    pairs = [tuple(grid.to(device, dtype).contiguous()) for dtype in FLOATS]
    fn = torch.compile(in_every_dtype, backend="fusepass") if compiled else in_every_dtype
    for (x, y), results in zip(pairs, fn(pairs), strict=True):
        assert {result.dtype for result in results} == {x.dtype}
        a, b = x.double().cpu().numpy(), y.double().cpu().numpy()
        assert_same(results[0], scipy.special.xlogy(a, b))
        assert_same(results[1], scipy.special.logit(b))
        assert_same(results[2], scipy.special.logit(b.clip(2**-6, 1 - 2**-6)))
        assert_same(results[3], x.masked_fill(~(y > 0.4), 2), rtol=0, atol=0)
        assert_same(results[4], x.masked_fill(y > 0.4, 2), rtol=0, atol=0)


def test_gradients_match_mpmath(device):
    xs, ys = [0.5, -2.0, 1e-20, 7.0], [1e-30, 0.25, 0.999, 1e-5]
    x, y = torch.tensor([xs, ys], dtype=torch.float64)
    _, dx, dy = evaluate(lambda a, b: fusepass.xlogy(a, b).sum() * 2, [x, y], device=device)
    _, dp = evaluate(lambda p: fusepass.logit(p).sum() * 2, [y], device=device)
    with mpmath.workdps(80):
        for i, (a, b) in enumerate(zip(xs, ys, strict=True)):
            slopes = [
                mpmath.diff(lambda u, v: u * mpmath.log(v), (a, b), n) for n in ((1, 0), (0, 1))
            ]
            slopes.append(mpmath.diff(lambda p: mpmath.log(p / (1 - p)), b))
            assert [dx[i], dy[i], dp[i]] == pytest.approx(list(map(float, slopes)), rel=1e-12)


def test_xlogy_gradients_at_zero(device):
    y = torch.tensor([0.0, -1.0, 2.0], device=device, requires_grad=True)
    x = torch.zeros_like(y, requires_grad=True)
    fusepass.xlogy(x, y).sum().backward()
    assert_same(x.grad, [0, 0, 0.6931472])
    assert_same(y.grad, [0, 0, 0])


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_gradcheck_with_broadcasting(check, device):
    x = torch.randn(3, 1, dtype=torch.float64, device=device, requires_grad=True)
    y = torch.tensor([0.001, 0.3, 0.6, 0.9], dtype=torch.float64, device=device, requires_grad=True)
    assert check(all_three, (x, y))


def test_opcheck(device):
    x, y = (torch.rand(3, 4, device=device, requires_grad=True) for _ in range(2))
    ops = torch.ops.fusepass
    for op, args in [(ops.xlogy, (x, y)), (ops.logit, (x, 0.1)), (ops.sieve, (x, y > 0.5, 1.0))]:
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


OPERANDS = [
    0,
    2.5,
    torch.tensor(2.0, dtype=torch.float64),
    torch.tensor([0, 3]),
    torch.tensor([False, True]),
    torch.tensor([[0.0], [0.5]], dtype=torch.bfloat16),
    torch.rand(2, 6)[:, ::3],
    torch.empty(0, 1, 2, dtype=torch.float16),
]


def test_promotion_and_broadcasting_are_torchs():
    for x, y in itertools.product(OPERANDS, OPERANDS[2:]):
        for a, b in ((x, y), (y, x)):
            torch.testing.assert_close(fusepass.xlogy(a, b), torch.xlogy(a, b))
    for x in OPERANDS[2:]:
        torch.testing.assert_close(fusepass.logit(x, 0.25), torch.logit(x, 0.25), atol=1e-2, rtol=0)
        for mask, fill in itertools.product([torch.tensor([True, False])], OPERANDS):
            want = torch.where(mask, x, fill), torch.where(mask, fill, x)
            torch.testing.assert_close(fusepass.sieve(x, mask, fill), want)
    assert fusepass.xlogy(0, 0) == 0 and fusepass.logit(0.5) == 0


V = torch.ones(3)
BAD_CALLS = [
    (lambda: fusepass.xlogy(V * 1j, V), TypeError, "x must be a real tensor or number"),
    (lambda: fusepass.xlogy(V, "1"), TypeError, "y must be a real tensor or number, got str"),
    (lambda: fusepass.xlogy(V, V[:2]), ValueError, r"x and y must .* broadcast, got \[3\] and \[2"),
    (lambda: fusepass.logit(V, 0.6), ValueError, r"eps must be None or a number in \[0, 0.5\]"),
    (lambda: fusepass.logit(V, NAN), ValueError, "eps must be None or a number"),
    (lambda: fusepass.logit(V, V), TypeError, "eps must be None or a number"),
    (lambda: fusepass.sieve(V, V), TypeError, "mask must be a tensor of torch.bool, got torch.f"),
    (lambda: fusepass.sieve(V, V[:2] > 0), ValueError, "a and mask must have shapes that"),
]


@pytest.mark.parametrize("call, error, message", BAD_CALLS)
def test_bad_input_gets_the_same_error_eager_and_compiled(call, error, message):
    for fn in (call, torch.compile(call, backend=fusepass.backend)):
        with pytest.raises(error, match=message):
            fn()


@pytest.mark.parametrize(
    "ours, formula",
    [
        (lambda p: fusepass.xlogy(p, p * p), lambda p: p * (p * p).log()),
        (lambda p: fusepass.logit(p, 0.01), lambda p: (p / (1 - p)).log()),
        (lambda p: fusepass.sieve(p**3, p > 0.5)[0], lambda p: p**3 * (p > 0.5)),
    ],
    ids=["xlogy", "logit", "sieve"],
)
def test_function_transforms(ours, formula, device):
    def transformed(fn):
        func = torch.func
        return [
            func.vmap(fn)(p),
            func.vmap(func.grad(lambda row: fn(row).sum()))(p),
            func.jvp(fn, (p,), (p,))[1],
            func.hessian(lambda row: fn(row).sum())(p[0]),
        ]

    p = torch.rand(3, 4, device=device) * 0.9 + 0.05
    assert_matches(transformed(ours), transformed(formula))


def test_transforms_of_xlogy_are_finite_at_the_origin():
    origin, fn = torch.zeros(2), lambda v: fusepass.xlogy(v[0], v[1])
    assert torch.func.grad(fn)(origin).tolist() == [0, 0]
    assert torch.func.jvp(fn, (origin,), (torch.ones(2),))[1] == 0
    assert torch.func.hessian(fn)(origin).isfinite().all()
