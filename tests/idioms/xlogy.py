import math

import torch
import torch.nn.functional as F
from helpers import INF, NAN, only, points
from torch import exp, log, log1p, where

from idioms.catalogue import idioms, noise, product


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


def relative_entropy(p, q):
    """At p = 0 the slope in q is still -p / q, whose derivative in p is not 0."""
    at_zero = only((p == 0) & (q > 0), lambda a, b: a * log(b.detach() / b), p, q)
    return only(p > 0, lambda a, b: a * log(a / b), p, q) + at_zero


idioms(
    "xlogy.bare",
    PQ,
    relative_entropy,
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
    "xlogy.log_space",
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
    "xlogy.kl_div",
    [TEACHER, STUDENT],
    lambda t, s: divergence(t, s).mean(),
    atol=3e-6,
    kl_div=lambda t, s: F.kl_div(s.log_softmax(-1), t.softmax(-1), reduction="batchmean"),
    log_target=lambda t, s: F.kl_div(
        s.log_softmax(-1), t.log_softmax(-1), reduction="batchmean", log_target=True
    ),
)
idioms(
    "xlogy.cross_entropy",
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
    "xlogy.bare",
    [TEACHER, STUDENT],
    jensen_shannon,
    elementwise=js_elementwise,
    ratios=js_ratios,
)
idioms("xlogy.kl_div", [TEACHER, STUDENT], jensen_shannon, jensen_shannon=js_kl_div)
idioms(
    "xlogy.cross_entropy",
    [STUDENT, TEACHER.softmax(-1)],
    lambda s, p: -(p * finite_log_softmax(s)).sum(),
    soft_labels=lambda s, p: F.cross_entropy(s, p, reduction="sum"),
)
