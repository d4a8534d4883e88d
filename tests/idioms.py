"""Spellings that each rule must rewrite, with the points where the naive form fails.

A reference is the right function, written safely. It is evaluated in float64, and defaults to the
spelling itself.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from helpers import INF, NAN, only, points
from torch import exp, expm1, log, log1p, sigmoid, where


@dataclass(frozen=True)
class Idiom:
    rule: str
    name: str
    fn: Callable
    inputs: list
    reference: Callable
    atol: float = 1e-6
    breaks_in_eager: bool = True

    def __str__(self):
        return f"{self.rule}-{self.name}"


IDIOMS = []


def idioms(rule, inputs, reference=None, atol=1e-6, breaks=True, **spellings):
    for name, fn in spellings.items():
        IDIOMS.append(Idiom(rule, name, fn, inputs, reference or fn, atol, breaks))


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def product(x, y):
    return only((x != 0) | (y != 0), lambda a, b: a * log(b), x, y)


# xlogy


def assigned(x, y):
    out = log(y) * x
    out[x == 0] = 0
    return out


def multiplied_in_place(x, y):
    out = where(x != 0, y.log(), y.new_zeros(1))
    out *= x
    return out


GUARDED = points((0, 0), (0, 3), (0, -2), (0, NAN), (0, INF), (2, 0.5), (-1, 7), (3, 0), (3, -1))
idioms(
    "xlogy.guarded",
    GUARDED,
    lambda x, y: only(x != 0, lambda a, b: a * log(b), x, y),
    inside=lambda x, y: x * where(x == 0, 0, log(y)),
    outside=lambda x, y: where(x != 0, log(y) * x, torch.zeros_like(y)),
    methods=lambda x, y: y.log().masked_fill(x.eq(0.0), 0.0).multiply(x),
    keywords=lambda x, y: torch.mul(input=x, other=where(condition=x == 0, self=0, other=y.log())),
    negated_mask=lambda x, y: (x * log(y)).where(~(x == 0), torch.full((), 0.0).to(x.device)),
    assigned=assigned,
    in_place=multiplied_in_place,
)
P = points(0, 1e-25, 0.1, 0.6, 1)
idioms(
    "xlogy.guarded",
    P,
    lambda p: only(p > 0, lambda a: -a * a.log2(), p).sum(-1),
    bits=lambda p: where(0 < p, -p * p.log2(), 0.0).sum(-1),
)
BARE = points((0, 0), (0, 3), (2, 0.5), (-1, 7), (3, 0), (0, -1), (0, NAN))
idioms("xlogy.bare", BARE, product, plain=lambda x, y: x * log(y))
idioms(
    "xlogy.bare",
    BARE,
    lambda x, y: -3 * product(x, y) / math.log(10),
    chain=lambda x, y: -x * (y.log10() * 3),
)
PQ = points((0, 0), (0, 0.3), (0.2, 0.3), (1, 0.01))
idioms(
    "xlogy.bare",
    PQ,
    lambda p, q: only(p > 0, lambda a, b: a * log(a / b), p, q),
    ratio=lambda p, q: p * log(p / q),
    difference=lambda p, q: p * (log(p) - log(q)),
)
AT_MINUS_ONE = points((0, -1), (0, 2), (3, -0.5))
idioms("xlogy.bare", AT_MINUS_ONE, lambda x, y: product(x, 1 + y), log1p=lambda x, y: x * log1p(y))
idioms(
    "xlogy.builtin",
    AT_MINUS_ONE,
    lambda x, y: product(x, 1 + y),
    xlog1py=lambda x, y: torch.special.xlog1py(x, y),
)
idioms(
    "xlogy.builtin",
    points((0, 0), (0, 3), (2, 0.5), (3, 0)),
    product,
    function=lambda x, y: torch.xlogy(x, y),
    special=lambda x, y: torch.special.xlogy(x, y),
)
idioms("xlogy.entr", P, lambda p: -product(p, p), entr=lambda p: torch.special.entr(p))
idioms(
    "xlogy.kl_div",
    points((-INF, 0), (-1, 0), (-2, 0.4)),
    lambda lq, p: (product(p, p) - p * where(lq == -INF, 0, lq)).sum() / 2,
    probabilities=lambda lq, p: F.kl_div(lq, p, reduction="batchmean"),
)
LOG_PAIRS = points((-INF, -INF), (-1, -INF), (-2, -0.4))
idioms(
    "xlogy.kl_div",
    LOG_PAIRS,
    lambda lq, lp: only(lp > -INF, lambda a, b: exp(b) * (b - a), lq, lp),
    log_target=lambda lq, lp: F.kl_div(lq, lp, reduction="none", log_target=True),
)
idioms(
    "xlogy.log_space",
    LOG_PAIRS,
    lambda lq, lp: only(lp > -INF, lambda a, b: exp(b) * (b - a), lq, lp),
    divergence=lambda lq, lp: lp.exp() * (lp - lq),
)
idioms(
    "xlogy.padding",
    points((-INF, 0), (-2, 0), (-3, 1)),
    lambda lp, keep: where(keep > 0, lp, 0).sum(-1),
    summed=lambda lp, keep: (lp * (keep > 0).to(lp.dtype)).sum(-1),
)

TEACHER, STUDENT = noise(4, 37, seed=1) * 3, noise(4, 37, seed=2) * 3
TEACHER[:, 11:] = STUDENT[:, 23:] = -INF
TEACHER[0, 0] = 140


def finite_log_softmax(z):
    return where(z == -INF, 0, z.log_softmax(-1))


def entropy(z):
    return -(z.softmax(-1) * finite_log_softmax(z)).sum(-1)


def divergence(t, s):
    return (t.softmax(-1) * (finite_log_softmax(t) - finite_log_softmax(s))).sum(-1)


idioms(
    "xlogy.row_sum",
    [TEACHER],
    entropy,
    builtins=lambda z: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    log_space=lambda z: -(z.log_softmax(1).exp() * z.log_softmax(1)).sum(1),
    log_of_softmax=lambda z: (-z.softmax(-1) * z.softmax(-1).log()).sum(-1),
)
idioms(
    "xlogy.log_space",
    [TEACHER],
    entropy,
    atol=5e-5,
    from_logsumexp=lambda z: z.logsumexp(-1) - (z * z.softmax(-1)).sum(-1),
)
idioms(
    "xlogy.row_loss",
    [TEACHER, STUDENT],
    lambda t, s: divergence(t, s).mean(),
    atol=3e-6,
    kl_div=lambda t, s: F.kl_div(s.log_softmax(-1), t.softmax(-1), reduction="batchmean"),
    log_target=lambda t, s: F.kl_div(
        s.log_softmax(-1), t.log_softmax(-1), reduction="batchmean", log_target=True
    ),
)
idioms(
    "xlogy.row_loss",
    [TEACHER, STUDENT],
    lambda t, s: (divergence(t, s) + entropy(t)).mean(),
    atol=3e-6,
    cross_entropy=lambda t, s: F.cross_entropy(s, t.softmax(-1)),
)


def jensen_shannon(t, s):
    p, q = t.softmax(-1), s.softmax(-1)
    log_m = only(p + q > 0, log, (p + q) / 2)
    return (p * (finite_log_softmax(t) - log_m) + q * (finite_log_softmax(s) - log_m)).sum() / 2


def js_elementwise(t, s):
    p, q = t.softmax(-1), s.softmax(-1)
    log_m = log(0.5 * (p + q))
    return (0.5 * (p * (log(p) - log_m) + q * (log(q) - log_m))).sum()


def js_kl_div(t, s):
    p, q = t.softmax(-1), s.softmax(-1)
    log_m = ((p + q) / 2).log()
    return 0.5 * F.kl_div(log_m, p, reduction="sum") + F.kl_div(log_m, q, reduction="sum") * 0.5


def js_ratios(t, s):
    p, q = t.softmax(-1), s.softmax(-1)
    m = 0.5 * p + 0.5 * q
    return ((p * log(p / m)).sum(-1) + (q * log(q / m)).sum(-1)).sum() / 2


idioms(
    "xlogy.jensen_shannon",
    [TEACHER, STUDENT],
    jensen_shannon,
    elementwise=js_elementwise,
    kl_div=js_kl_div,
    ratios=js_ratios,
)
idioms(
    "xlogy.cross_entropy",
    [STUDENT, TEACHER.softmax(-1)],
    lambda s, p: -(p * finite_log_softmax(s)).sum(),
    soft_labels=lambda s, p: F.cross_entropy(s, p, reduction="sum"),
)

# logit

UNIT = points(1e-30, 1e-4, 0.3, 0.9, 1 - 2**-22)
WIDE = points(-1, 1e-9, 0.3, 0.9, 2)
E = 2**-12


def min_max(p):
    ones = torch.ones_like(p)
    c = torch.minimum(torch.maximum(p, ones * E), ones - E)
    return log(c / (ones - c))


idioms("logit.ratio", UNIT, breaks=False, plain=lambda p: log(p / (1 - p)))
idioms(
    "logit.ratio",
    WIDE,
    breaks=False,
    clamped=lambda p: (p.clip(E, 1 - E) / (1 - p.clip(E, 1 - E))).log(),
    min_max=min_max,
)
idioms(
    "logit.difference",
    UNIT,
    breaks=False,
    logs=lambda p: log(p) - log(1 - p),
    log1p=lambda p: log(p) - log1p(-p),
)
idioms("logit.reciprocal", UNIT, torch.logit, plain=lambda p: -log(p.reciprocal() - 1))
idioms(
    "logit.two_clamps",
    WIDE,
    breaks=False,
    plain=lambda p: log(p.clamp(min=E) / (1 - p).clamp(min=E)),
)
idioms(
    "logit.builtin",
    points(-1, E, 0.3, 1 - E, 2),
    breaks=False,
    eps=lambda p: torch.logit(p, 2**-12),
)

# sieve

SIGNED = points(-3, 0, 1e-30, 2)
MASKED = [noise(2, 35), noise(35, seed=1) > 0]
idioms(
    "sieve.mask",
    MASKED,
    breaks=False,
    where=lambda a, m: (where(m, a, 2.0), where(~m, a, 2.0)),
    masked_fill=lambda a, m: (a.masked_fill(m, 0), a.masked_fill(~m, 0)),
)
idioms(
    "sieve.sign",
    SIGNED,
    breaks=False,
    relu=lambda x: (x.relu(), F.relu(-x)),
    crelu=lambda x: torch.cat([F.relu(x), F.relu(-x)], 1),
    clamp=lambda x: (x.clamp(max=0), x.clamp_min(0)),
    extrema=lambda x: (torch.max(x, x.new_zeros(())), torch.minimum(torch.zeros_like(x), x)),
)

# softmax

FAR = [noise(4, 37) + torch.tensor([[0.0], [96], [-112], [4]])]
SPREAD = [noise(4, 37).index_fill(1, torch.tensor([2]), -128)]
KEEP = noise(4, 37, seed=3) > -0.5


def normalised(e, dim=-1):
    return e / e.sum(dim, keepdim=True)


idioms(
    "softmax.unshifted",
    FAR,
    last_dim=lambda z: normalised(exp(z)),
    first_dim=lambda z: z.t().exp() / z.t().exp().sum(0)[None],
    two_dims=lambda z: normalised(z[:, :36].reshape(4, 6, 6).exp(), (1, 2)),
    temperature=lambda z: normalised(exp(z / 0.5)),
    mean=lambda z: exp(z) / exp(z).mean(1).unsqueeze(1),
    dtype=lambda z: exp(z) / exp(z).sum(-1, keepdim=True, dtype=z.dtype),
)
idioms("softmax.unshifted", [*FAR, KEEP], masked=lambda z, m: normalised(exp(z) * m))
idioms(
    "softmax.unshifted",
    FAR,
    lambda z: z.softmax(-1),
    global_shift=lambda z: normalised(exp(z - z.max().detach())),
    atol=5e-6,
)
idioms(
    "softmax.shifted",
    FAR,
    breaks=False,
    amax=lambda z: normalised(exp(z - z.amax(-1, keepdim=True))),
    max=lambda z: normalised(exp(z - z.max(1)[0].detach()[:, None])),
)
idioms(
    "softmax.log_softmax",
    FAR,
    breaks=False,
    builtin=lambda z: z - z.logsumexp(-1, keepdim=True),
    atol=3e-6,
)
idioms(
    "softmax.log_softmax", FAR, by_hand=lambda z: z - log(exp(z).sum(-1, keepdim=True)), atol=3e-6
)
idioms(
    "softmax.shifted_logsumexp",
    FAR,
    breaks=False,
    atol=1e-5,
    plain=lambda z: z.amax(1) + log(exp(z - z.amax(1, keepdim=True)).sum(1)),
)
idioms(
    "softmax.log_of_softmax",
    SPREAD,
    atol=5e-6,
    plain=lambda z: log(z.softmax(-1)),
    viewed=lambda z: F.softmax(z, 1).view(2, 2, 37).transpose(0, 1).log2(),
)
idioms(
    "softmax.log_of_softmax",
    [*SPREAD, torch.tensor([[2], [0], [2], [36]])],
    gathered=lambda z, labels: z.softmax(1).gather(1, labels).log(),
)
idioms(
    "softmax.logsumexp",
    FAR,
    atol=1e-5,
    sum=lambda z: exp(z).sum(-1).log(),
    mean=lambda z: log(exp(z).mean(-1, keepdim=True)),
    contrastive=lambda z: -log(exp(z[:, 0]) / exp(z).sum(-1)),
)

# logexp

X = points(-120, -20, -1e-5, 0, 2, 20, 120)
NEGATIVE = points(-40, -2, -0.5, -1e-10)
idioms("logexp.log_sigmoid", X, F.logsigmoid, plain=lambda x: log(sigmoid(x)))
idioms(
    "logexp.log_one_minus_sigmoid",
    X,
    lambda x: F.logsigmoid(-x),
    log=lambda x: log(1 - x.sigmoid()),
    log1p=lambda x: log1p(-sigmoid(x)),
)
idioms(
    "logexp.log_sigmoid",
    points((-120, 1), (120, 0), (30, 1), (0, 0.5), (1, 0.25)),
    lambda x, t: F.binary_cross_entropy_with_logits(x, t),
    bce=lambda x, t: -(t * log(sigmoid(x)) + (1 - t) * log(1 - sigmoid(x))).mean(),
)
idioms("logexp.softplus", X, log=lambda x: log(exp(x) + 1), log1p=lambda x: exp(x).log1p())
idioms("logexp.softplus_of_sum", FAR, plain=lambda z: log(1 + exp(z).sum(-1)))
idioms("logexp.sigmoid", X, sigmoid, plain=lambda x: exp(x) / (1 + exp(x)))
idioms("logexp.logistic", X, sigmoid, plain=lambda x: 1 / (1 + exp(-x)))
idioms("logexp.log1mexp", NEGATIVE, lambda x: log(-expm1(x)), plain=lambda x: log(1 - exp(x)))
idioms(
    "logexp.log_expm1",
    points(1e-10, 0.5, 3, 120),
    lambda x: log(expm1(x)),
    plain=lambda x: log(exp(x) - 1),
)
idioms(
    "logexp.log_of_exponentials",
    points((120, 119), (-120, -121), (1, 0)),
    sum=lambda a, b: log(exp(a) + exp(b)),
    weighted=lambda a, b: log(0.25 * exp(a) + 0.75 * exp(b)),
    difference=lambda a, b: log(exp(a) - exp(b)),
)
SMALL = points(1e-9, -1e-7, 0.5)
idioms("logexp.log1p", SMALL, log1p, atol=0, plain=lambda x: log(1 + x))
idioms("logexp.expm1", SMALL, expm1, atol=0, plain=lambda x: exp(x) - 1)

# where

AROUND = points(-2, 0, 0.25, 4)


def root(x):
    return only(x > 0, torch.sqrt, x)


def zeroed_in_place(x):
    y = x**0.5 * 1.0
    y[x <= 0] = 0
    return y


idioms(
    "where.branch",
    AROUND,
    root,
    first=lambda x: where(x > 0, x.sqrt(), 0),
    second=lambda x: where(x <= 0, 0, x.sqrt()),
    masked_fill=lambda x: x.sqrt().masked_fill(x <= 0, 0),
    assigned=zeroed_in_place,
    mask_from_result=lambda x: where(x.sqrt() > 0, x.sqrt(), 0),
    through_views=lambda x: (
        where(x.t().reshape(-1) > 0, x.sqrt().t().reshape(-1), 0).view(35, 2).t()
    ),
    through_stack=lambda x: where(x > 0, torch.stack([x.sqrt(), x.sqrt()]), 0).mean(0),
    through_cat=lambda x: where(x > 0, torch.cat([x[:1].sqrt(), x[1:].sqrt()]), 0),
)
idioms(
    "where.branch",
    AROUND,
    lambda x: only(x != 0, lambda a: a.sin() / a, x, fill=1.0),
    sinc=lambda x: where(x == 0, 1.0, x.sin() / x),
)
idioms(
    "where.branch",
    AROUND,
    lambda x: only(x > 0, log, x) + only(x < 0, lambda a: (a.abs()).rsqrt(), x),
    nested=lambda x: where(x > 0, log(x), where(x < 0, (-x).rsqrt(), 0)),
)
idioms(
    "where.branch",
    [*AROUND, torch.tensor([[0.5], [2.5]])],
    lambda x, k: only(x > 0, lambda a: a**k, x),
    broadcast_parameter=lambda x, k: where(x > 0, x.pow(k), 0),
)
ROWS = [noise(3, 37) * torch.tensor([[1.0], [0], [1]])]
idioms(
    "where.branch",
    ROWS,
    lambda v: v.norm(dim=-1),
    through_reduction=lambda v: where((v != 0).any(-1), v.pow(2).sum(-1).sqrt(), 0),
)

# mask


def scattered(p, q):
    out = torch.zeros_like(p)
    out[p > 0] = p[p > 0] * log(p[p > 0] / q[p > 0])
    return out


def accumulated(p, q):
    out, m = q.clone(), p > 0
    out[m] += log(p[m])
    out[m] *= q[m].rsqrt()
    return out


def both_sides(p, q):
    out, m = torch.empty_like(p), p > 0
    out[m] = log(p[m])
    out[~m] = q[~m] * 2
    return out


def row_wise(v):
    out, rows = torch.zeros_like(v), (v != 0).any(1)
    out[rows] = v[rows] / v[rows].square().sum(1, keepdim=True).sqrt()
    return out


LABELLED = [noise(5, 37), torch.tensor([4, -100, 36, -100, 0])]
idioms(
    "mask.assign",
    PQ,
    breaks=False,
    scattered=scattered,
    accumulated=accumulated,
    both_sides=both_sides,
    masked_scatter=lambda p, q: q.masked_scatter(p > 0, p.masked_select(p > 0).log()),
)
idioms("mask.assign", ROWS, breaks=False, row_wise=row_wise)
idioms(
    "mask.reduce",
    PQ,
    breaks=False,
    sum=lambda p, q: (p[p > 0] * log(q[p > 0])).sum(),
    mean=lambda p, q: p[q > 0].exp().mean(),
    count=lambda p, q: p[p > 0].log().sum() / p[p > 0].numel(),
    empty_sum=lambda p, q: log(p[p > 5]).sum() + q.sum(),
    empty_mean=lambda p, q: log(p[p > 5]).mean(),
)
idioms(
    "mask.reduce",
    LABELLED,
    breaks=False,
    gather=lambda z, y: z[y >= 0].gather(1, y[y >= 0].unsqueeze(1)).mean(),
    cross_entropy=lambda z, y: F.cross_entropy(z[(keep := y != -100)], y[keep]),
    embedding=lambda table, y: F.embedding(y[y >= 0], table.t()).sum(0),
)
