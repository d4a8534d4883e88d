"""NaNs with a right answer: discarded values, overflows, edges, and results of ordinary size."""

import math

import torch
import torch.nn.functional as F
from helpers import INF, NAN, only, points
from torch import exp, log, sigmoid, sqrt, where
from torch.distributions import Bernoulli, Binomial, Categorical, Normal
from torch.special import erfcx, log_ndtr

from idioms.catalogue import idioms, noise

LOG2, ROOT2 = math.log(2), math.sqrt(2)


def each(rule, inputs, atol=1e-6, **pairs):
    for name, (fn, reference) in pairs.items():
        idioms(rule, inputs, reference, atol, **{name: fn})


def overwritten(value):
    def fn(x):
        y = log(x)
        y[:, :2] = value(x)
        return y

    return fn, lambda x: torch.cat([x[:, :2] * 0 + value(x), log(x[:, 2:])], 1)


def positive(f):
    return lambda x: only(x > 0, f, x)


# The first two columns are 0.
EDGED = [torch.cat([torch.zeros(5, 2), noise(5, 5).abs() + 0.5], 1)]
LABELS = torch.tensor([3, -100, 2, 6, -100])
each(
    "where.discarded",
    EDGED,
    sliced=(lambda x: log(x)[..., 2:], lambda x: log(x[:, 2:])),
    narrowed=(lambda x: (1 / x).narrow(1, 3, 2), lambda x: 1 / x[:, 3:5]),
    split=(lambda x: log(x).split([2, 5], 1)[1], lambda x: log(x[:, 2:])),
    listed=(lambda x: log(x)[:, [3, 3, 5]], lambda x: log(x[:, [3, 3, 5]])),
    gathered=(lambda x: log(x).gather(1, x.argmax(1, True)), lambda x: log(x.amax(1, True))),
    maximum=(lambda x: log(x).max(1).values, lambda x: log(x.amax(1))),
    minimum=(lambda x: (1 / x).amin(), lambda x: 1 / x.amax()),
    top_k=(lambda x: log(x).topk(2).values, lambda x: log(x.topk(2).values)),
    triangle=(lambda x: log(x).triu(2), lambda x: positive(log)(x).triu(2)),
    clamped=(lambda x: log(x).clamp(min=-9), lambda x: log(x.clamp(min=math.exp(-9)))),
    hardtanh=(lambda x: F.hardtanh(log(x), -9, 9), lambda x: log(x.clamp(min=math.exp(-9)))),
    rectified=(lambda x: log(x).relu(), lambda x: positive(log)(x).relu()),
    nan_to_num=(lambda x: log(x).nan_to_num(neginf=0), positive(log)),
    nansum=(lambda x: (x / (x * x)).nansum(1), lambda x: (1 / x[:, 2:]).sum(1)),
    selected=(
        lambda x: (x * log(x) ** 2)[x > 0].sum(),
        lambda x: positive(lambda a: a * log(a) ** 2)(x).sum(),
    ),
    filled=(lambda x: log(x).index_fill_(1, torch.arange(2), 0), positive(log)),
    repeated=(lambda x: log(x).repeat(2, 2)[:, 9:], lambda x: log(x[:, 2:]).repeat(2, 1)),
    by_a_number=overwritten(lambda x: 1.5),
    by_a_tensor=overwritten(lambda x: x[:, 3:5]),
)
each(
    "where.discarded",
    [*EDGED, LABELS],
    nll=(lambda p, y: F.nll_loss(log(p), y), lambda p, y: F.nll_loss(positive(log)(p), y)),
)
each(
    "where.discarded",
    [noise(5, 7).masked_fill(LABELS[:, None] < 0, -INF), LABELS],
    ignored=(
        lambda z, y: F.cross_entropy(z, y),
        lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    ),
)
each(
    "where.discarded",
    points(-3, 0.5, 95, 300),
    capped=(lambda x: torch.minimum(exp(x), x * 0 + 9), lambda x: exp(x.clamp(max=math.log(9)))),
    divided=(lambda x: 3 / x.cosh(), lambda x: 6 * exp(-x) / (1 + exp(-2 * x))),
    gumbel=(lambda x: exp(-exp(x)), lambda x: exp(-exp(x.clamp(max=9)))),
)

X, KEEP = points((0.5, 1), (200, 0), (-1, 2), (3, 0))
each(
    "where.mask_product",
    [X, KEEP.long()],
    integer=(lambda x, m: exp(x) * m, lambda x, m: only(m != 0, exp, x) * m),
    as_float=(
        lambda x, m: (m * 0.5) * exp(x).square(),
        lambda x, m: only(m != 0, exp, 2 * x) * m / 2,
    ),
)
each(
    "where.mask_product",
    [X.masked_fill(KEEP == 0, NAN), KEEP != 0],
    nan=(lambda x, m: x.tanh() * m.float(), lambda x, m: only(m, torch.tanh, x)),
)

ROWS = torch.tensor([[True, True, False, False], [True, False, True, True]])
HIDDEN, WEIGHT = noise(2, 4, 6).masked_fill(~ROWS[..., None], NAN), noise(6, 6, seed=1) / 3


def block(x, w, rows):
    h = F.gelu(F.linear(F.layer_norm(x, (6,), w[0]), w)) @ w + x
    return h.masked_fill(~rows[..., None], 0)


def attention(x, w, rows):
    q, k, v = (part.view(2, 4, 2, 1).transpose(1, 2) for part in F.linear(x, w).chunk(3, -1))
    scores = (q @ k.transpose(-1, -2)).masked_fill(~rows[:, None, None], -INF)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2) * rows[..., None]


def fused_attention(x, w, rows):
    h = F.scaled_dot_product_attention(x @ w, x, x, rows[:, None])
    return where(rows[..., None], h, 0)


def multi_head(x, w, rows):
    x, padding = x.transpose(0, 1), (w.new_zeros(2, 4)).masked_fill(~rows, -INF)
    parts = (w.repeat(3, 1), None, None, None, False, 0.0, w, None)
    h, _ = F.multi_head_attention_forward(x, x, x, 6, 2, *parts, key_padding_mask=padding)
    return h.transpose(0, 1) * rows[..., None]


def last_token(x, w, rows):
    return (x @ w).tanh()[:, 0]


def contracted(x, w, rows):
    scores = torch.einsum("bqd,bkd->bqk", x @ w, x).masked_fill(~rows[:, None], -INF)
    return torch.einsum("bqk,bkd->bqd", scores.softmax(-1), x)[
        torch.arange(2), rows.long().argmax(1)
    ]


def log_probabilities(x, w, rows):
    chosen = F.linear(x, w).log_softmax(-1).gather(-1, rows.long()[..., None])
    return torch.stack([chosen[..., 0]] * 2).mean(0).masked_select(rows).mean()


for spelling in (
    block,
    attention,
    fused_attention,
    multi_head,
    last_token,
    contracted,
    log_probabilities,
):
    idioms(
        "where.padded_rows",
        [HIDDEN, WEIGHT, ROWS],
        lambda x, w, rows, f=spelling: f(where(rows[..., None], x, 0.5), w, rows),
        atol=1e-5,
        **{spelling.__name__: spelling},
    )
idioms(
    "where.padded_rows",
    [noise(2, 4, 6), WEIGHT, ROWS & torch.tensor([[True], [False]])],
    lambda x, w, rows: multi_head(x, w, rows | torch.tensor([[False], [True]])) * rows[..., None],
    atol=1e-5,
    empty_sequence=multi_head,
)

each(
    "where.norm_at_zero",
    points((0, 0), (3, -4)),
    length=(lambda a, b: sqrt(a * a + b**2), lambda a, b: torch.stack([a, b]).norm(dim=0)),
)
each(
    "where.acos_at_one",
    points(1, -1, 0.5),
    angle=(lambda c: c.asin(), lambda c: only(c.abs() < 1, torch.asin, c, fill=c.detach().asin())),
)
each(
    "where.edge",
    points((0, 0.5), (-INF, -INF), (2, -INF)),
    empty_sum=(
        lambda a, b: exp(torch.logaddexp(a, b)),
        lambda a, b: exp(a) + exp(b),
    ),
)

LEGAL = noise(4, 9) > -0.3
each(
    "softmax.absent",
    [noise(4, 9, seed=1), LEGAL],
    entropy=(
        lambda z, m: 9 * Categorical(logits=z.masked_fill(~m, -INF), validate_args=False).entropy(),
        lambda z, m: 9 * Categorical(logits=z.masked_fill(~m, -200), validate_args=False).entropy(),
    ),
)
Z, K = points((-INF, 0), (INF, 1), (0.5, 1), (-2, 0))
each(
    "logexp.certain",
    [Z, K.long()],
    directly=(
        lambda z, k: F.binary_cross_entropy_with_logits(z, k.to(z.dtype)),
        lambda z, k: -F.logsigmoid(where(k == 1, z, -z)).mean(),
    ),
    bernoulli=(
        lambda z, k: Bernoulli(logits=z, validate_args=False).log_prob(k.to(z.dtype)),
        lambda z, k: F.logsigmoid(where(k == 1, z, -z)),
    ),
)
each(
    "sieve.infinite",
    [Z.clamp(max=3), K.long()],
    part=(lambda z, k: (z - z.clamp(max=0)) * 2, lambda z, k: 2 * z.relu()),
    binomial=(
        lambda z, k: Binomial(1, logits=z, validate_args=False).log_prob(k.to(z.dtype)),
        lambda z, k: F.logsigmoid(where(k == 1, z, -z)),
    ),
)


def log_cosh(x):
    return torch.logaddexp(x, -x) - LOG2


WIDE = points(-200, -14, -6, -0.5, 0.25, 2, 14, 95)
each(
    "logexp.log_of_special",
    WIDE,
    cosh=(lambda x: log(3 * x.cosh()), lambda x: log_cosh(x) + math.log(3)),
    padded=(lambda x: log(x.cosh() + 1e-8), lambda x: log(x.cosh() + 1e-8)),
    sinh=(lambda x: x.sinh().abs().log2(), lambda x: x.sinh().abs().log2()),
    jacobian=(lambda x: torch.log1p(-x.tanh().square()), lambda x: -2 * log_cosh(x)),
    factored=(lambda x: log((1 - x.tanh()) * (1 + x.tanh())), lambda x: -2 * log_cosh(x)),
    erfc=(lambda x: log(1 - x.erf()), lambda x: log_ndtr(-ROOT2 * x) + LOG2),
    survival=(
        lambda x: log(1 - Normal(1.0, 2.0, validate_args=False).cdf(x)),
        lambda x: log_ndtr((1 - x) / 2),
    ),
    softplus=(lambda x: F.softplus(x).log(), lambda x: F.softplus(x).log()),
    bessel=(lambda x: x.i0().log(), lambda x: x.i0().log()),
    logistic_bin=(
        lambda x: log(sigmoid(x + 0.5) - sigmoid(x - 0.5)),
        lambda x: F.logsigmoid(x + 0.5) + F.logsigmoid(0.5 - x) + math.log(1 - math.exp(-1)),
    ),
    product=(lambda x: sigmoid(x).prod(1).log(), lambda x: F.logsigmoid(x).sum(1)),
    unlikelihood=(
        lambda x: torch.log1p(-torch.stack([x, x * 0]).softmax(0)),
        lambda x: F.logsigmoid(torch.stack([-x, x])),
    ),
    cumulative=(lambda x: log(exp(x).cumsum(1)), lambda x: log(exp(x).cumsum(1))),
    atol=1e-5,
)
each(
    "logexp.ratio_of_special",
    points(-3, 0.5, 4, 12, 30),
    mills=(lambda x: exp(-x * x) / x.erfc(), lambda x: 1 / erfcx(x)),
    tanh=(lambda x: -2 * (4 * x).sinh() / (4 * x).cosh(), lambda x: -2 * (4 * x).tanh()),
    exponentials=(lambda x: exp(4 * x) / exp(4 * x + 1), lambda x: x * 0 + math.exp(-1)),
    atol=5e-3,  # the slope is a difference of terms near 1000
)
each(
    "logexp.log_of_special",
    [torch.eye(9) * 1e-6 + noise(9, 9) * 1e-7],
    determinant=(lambda a: a.det().abs().log(), lambda a: a.slogdet()[1]),
    atol=1,  # slopes are near 1e6
)
each(
    "logexp.ratio_of_sums",
    WIDE,
    symmetric=(lambda x: (exp(x) - exp(-x)) / (exp(x) + exp(-x)), torch.tanh),
    doubled=(lambda x: (exp(2 * x) - 1) / (exp(2 * x) + 1), torch.tanh),
)
each(
    "logexp.inverses",
    WIDE,
    logit=(lambda x: torch.logit(sigmoid(x)), lambda x: x * 1),
    log1p=(lambda x: torch.log1p(torch.expm1(x)), lambda x: x * 1),
)
each(
    "logexp.hyperbola",
    points(-1e25, -1e5, 0, 3, 1e25),
    difference=(lambda x: log((x**2 + 1).sqrt() - x), lambda x: -x.asinh()),
)


def series(f, at_zero, slope):
    return lambda x: only(x != 0, f, x, fill=at_zero + slope * x)


def rotation(x):
    return (1 - x.cos()) / x**2


each(
    "logexp.removable",
    points(0, 1e-3, -0.3, 0.9, 4),
    **{
        name: (f, series(f, *limit))
        for name, (f, *limit) in {
            "sinc": (lambda x: (math.pi * x).sin() / (math.pi * x), 1, 0),
            "half_angle": (lambda x: 2 * (x / 2).sin() / x, 1, 0),
            "rotation": (rotation, 0.5, 0),
            "third_order": (lambda x: (x - x.sin()) / (x * x * x), 1 / 6, 0),
            "expm1": (lambda x: (1 - exp(-x)) / x, 1, -0.5),
            "bernoulli": (lambda x: x / torch.expm1(x), 1, -0.5),
            "log1p": (lambda x: torch.log1p(x) / x, 1, -0.5),
            "repeated_factor": (lambda x: torch.log1p(x * x) / (x * x), 1, 0),
        }.items()
    },
)
each(
    "logexp.removable",
    points((0, 0.5), (-2, 0.1), (1e-4, 2), (3, 0)),
    hold=(
        lambda a, t: torch.expm1(a * t) / a,
        lambda a, t: only(
            a != 0, lambda a, t: torch.expm1(a * t) / a, a, t, fill=t + a * t * t / 2
        ),
    ),
)
