"""Code that resembles an idiom and must not be rewritten by that idiom's rule."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import exp, log, sigmoid, where


@dataclass(frozen=True)
class Lookalike:
    rule: str
    name: str
    fn: Callable  # of two square tensors with elements in (0, 1)
    reason: str  # part of the miss, or "" if it is not near enough to report

    def __str__(self):
        return f"{self.rule}-{self.name}"


LOOKALIKES = []


def unlike(rule, reason="", **spellings):
    LOOKALIKES.extend(Lookalike(rule, name, fn, reason) for name, fn in spellings.items())


def overwritten_operand(x, y):
    y = y * 1.5
    logarithm = log(y.detach())
    y.view(-1).add_(1)
    return x * logarithm + y


def hooked(x, y):
    root = (x - 0.0).sqrt()
    root.register_hook(lambda grad: grad * 2)
    return where(y > 0.5, root, 0)


def kahan_log1p(x, y):
    u = 1 + x
    return log(u) * (x / (u - 1))


def kahan_expm1(x, y):
    u = exp(x)
    return (u - 1) * (x / log(u))


def coupled(x, y):
    out = torch.zeros_like(x)
    out[y > 0.5] = x[y > 0.5].cumsum(0)
    return out


def two_masks(x, y):
    out = torch.zeros_like(x)
    out[y > 0.5] = x[y.t() > 0.5]
    return out


unlike(
    "xlogy.guarded",
    other_threshold=lambda x, y: x * where(x > 0.5, 0, log(y)),
    other_fill=lambda x, y: x * where(x == 0, 1, log(y)),
    inverted=lambda x, y: x * where(x != 0, 0, log(y)),
)
unlike("xlogy.bare", "the 1e-08 makes", epsilon=lambda x, y: x * log(y + 1e-8))
unlike("xlogy.bare", "tested for NaN", observed=lambda x, y: (x * log(y)).nansum())
unlike("xlogy.bare", "overwritten in place", mutated=overwritten_operand)
unlike(
    "xlogy.bare",
    clamped=lambda x, y: x * log(y.clamp(min=1e-6)),
    constant=lambda x, y: 2 * log(y),
    quotient=lambda x, y: x / log(y),
)
unlike("xlogy.log_space", unrelated=lambda x, y: exp(x) * y)
unlike("xlogy.padding", weights=lambda x, y: (x * y).sum())
unlike("xlogy.builtin", constant=lambda x, y: torch.xlogy(2.0, y))
unlike("xlogy.entr", positive=lambda x, y: torch.special.entr(x.clamp(min=0.01)))
unlike("xlogy.kl_div", other_loss=lambda x, y: F.mse_loss(x, y))
unlike("xlogy.cross_entropy", smoothed=lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1))
unlike("rows.program", short=lambda x, y: (x.softmax(1) * y.log_softmax(1)).sum(1))
unlike("rows.program", attention=lambda x, y: x.repeat(1, 50).softmax(1) @ y.repeat(50, 1))
unlike(
    "rows.program",
    "cumsum needs it whole",
    cumulative=lambda x, y: x.repeat(1, 50).softmax(1).cumsum(1).mean(1),
)
unlike("rows.head", small=lambda x, y: (x @ y.repeat(1, 50)).logsumexp(1))
unlike("rows.discarded", weights=lambda x, y: (x.repeat(1, 50).logsumexp(1) * y[0]).sum())
unlike("where.edge", padded=lambda x, y: (x.abs() + 1e-8).sqrt(), cube=lambda x, y: x**3)
unlike("where.discarded", harmless=lambda x, y: (x + y)[:2], covered=lambda x, y: log(x).diff())
unlike("where.discarded", both_halves=lambda x, y: (z := log(x))[:3] + z[3:])
unlike("where.mask_product", trained=lambda x, y: exp(x) * y)
unlike("where.mask_product", underflowed=lambda x, y: exp(x) * sigmoid(y).detach())
unlike("where.padded_rows", across=lambda x, y: (x @ y.detach()).softmax(0).sum(0))
unlike("softmax.absent", modest=lambda x, y: x.softmax(1) * y.clamp(min=-5))
unlike("logexp.certain", trained=lambda x, y: F.binary_cross_entropy_with_logits(x, y))
unlike("sieve.infinite", other_bound=lambda x, y: x - x.clamp(max=0.5))
unlike("logexp.log_of_special", padded=lambda x, y: log(1 - x.tanh() ** 2 + 1e-6))
unlike("logexp.ratio_of_special", bounded=lambda x, y: sigmoid(x) * sigmoid(y))
unlike("logexp.ratio_of_sums", plain_term=lambda x, y: exp(x) / (exp(y) + x))
unlike("where.mask_product", veiled=lambda x, y: F.cosine_similarity(x, y) * (y[0] > 0.5))
unlike("logexp.inverses", two=lambda x, y: log(sigmoid(x) / (1 - sigmoid(y))))
unlike("logexp.hyperbola", other=lambda x, y: x + (y * y + 1).sqrt())
unlike(
    "logexp.removable",
    pole=lambda x, y: x.cos() / x,
    second_order=lambda x, y: x.sin() / x**2,
    kink=lambda x, y: x.sin() / (x * x).sqrt(),
    two=lambda x, y: x.sin() / y,
    boolean=lambda x, y: (x > y) ** 3 / torch.expm1(x > y),
)
unlike("softmax.unshifted", sinkhorn=lambda x, y: (q := exp(x) / exp(x).sum()).t() / q.sum(1))
unlike(
    "logexp.log_domain",
    bounded=lambda x, y: log(exp(x.tanh()) @ y.sigmoid().exp()),
    shifted=lambda x, y: (e := exp(x - x.amax(0))) / (e.sum(0) + 1e-16),
    mixture=lambda x, y: x.softmax(1) * log((x.softmax(1) + y.softmax(1)) / 2),
    norm_of_attention=lambda x, y: (h := x.softmax(1) @ y) / h.square().sum(1, True).sqrt(),
)
unlike("logit.ratio", "the 1e-06 makes", epsilon=lambda x, y: log(x / (1 - x + 1e-6)))
unlike(
    "logit.ratio",
    two_tensors=lambda x, y: log(x / (1 - y)),
    detached=lambda x, y: log(x / (1 - x.detach())),
)
unlike("logit.difference", nearly_one=lambda x, y: log(x) - log(1.0001 - x))
unlike("logit.reciprocal", plus=lambda x, y: log(1 / x + 1))
unlike("logit.two_clamps", two_tensors=lambda x, y: log(x.clamp(min=0.1) / (1 - y).clamp(min=0.1)))
unlike("logit.builtin", crossed_bounds=lambda x, y: torch.logit(x.detach(), 0.75) * y)
unlike("sieve.mask", nan_in_neither=lambda x, y: (where(y > 0.5, x, 0), where(y <= 0.5, x, 0)))
unlike(
    "sieve.sign",
    two_tensors=lambda x, y: (x.relu(), (-y).relu()),
    shifted=lambda x, y: (x.clamp(min=0), x.clamp(max=1)),
)
unlike("softmax.unshifted", "another axis", wrong_axis=lambda x, y: exp(x) / exp(x).sum(1))
unlike(
    "softmax.unshifted",
    epsilon=lambda x, y: exp(x) / (exp(x).sum(1, keepdim=True) + 1e-6),
    weights=lambda x, y: exp(x) * y / (exp(x) * y).sum(1, keepdim=True),
)
unlike(
    "softmax.shifted",
    other_maximum=lambda x, y: (e := exp(x - y.amax(1, keepdim=True))) / e.sum(1, keepdim=True),
)
unlike(
    "softmax.log_softmax",
    wrong_axis=lambda x, y: x - x.logsumexp(1),
    other=lambda x, y: x - y.logsumexp(1, True),
)
unlike(
    "softmax.shifted_logsumexp",
    other_maximum=lambda x, y: y.amax(1) + log(exp(x - x.amax(1, True)).sum(1)),
)
unlike("softmax.log_of_softmax", "the 1e-09 makes", epsilon=lambda x, y: log(x.softmax(1) + 1e-9))
unlike("softmax.logsumexp", plain_sum=lambda x, y: log((exp(x) + y).sum(1)))
unlike("logexp.log_sigmoid", "the 1e-07 makes", epsilon=lambda x, y: log(sigmoid(x) + 1e-7))
unlike(
    "logexp.log_one_minus_sigmoid",
    "the 1e-07 makes",
    epsilon=lambda x, y: log(1 - sigmoid(x) + 1e-7),
)
unlike("logexp.softplus", two=lambda x, y: log(2 + exp(x)))
unlike("logexp.softplus_of_sum", bounded=lambda x, y: log(1 + exp(-x.abs()).sum(1)))
unlike("logexp.sigmoid", two_tensors=lambda x, y: exp(x) / (1 + exp(y)))
unlike("logexp.logistic", two=lambda x, y: 1 / (2 + exp(-x)))
unlike("logexp.log1mexp", nearly_one=lambda x, y: log(1.0001 - exp(-x)))
unlike("logexp.log_expm1", half=lambda x, y: log(exp(x) - 0.5))
unlike("logexp.log_of_exponentials", plain_term=lambda x, y: log(exp(x) + y))
unlike("logexp.log1p", epsilon=lambda x, y: log(1 - x + 1e-8))
unlike("logexp.log1p", "cancel its own error", kahan=kahan_log1p)
unlike("logexp.expm1", "cancel its own error", kahan=kahan_expm1)
unlike(
    "where.branch",
    leaky_relu=lambda x, y: where(x > 0.5, x, 0.1 * x),
    attention=lambda x, y: (x @ y / 8).masked_fill(y > 0.9, -torch.inf).softmax(-1),
    already_guarded=lambda x, y: where(x > 0.5, where(x > 0.5, x, 1.0).log(), 0),
    no_gradient=lambda x, y: where(x > 0.5, y.detach().log(), x),
)
unlike(
    "where.branch",
    "cannot be carried",
    hook=hooked,
    median=lambda x, y: where(y > 0.5, x.log().median(1)[0], 0),
)
unlike(
    "where.branch",
    "draws random numbers",
    dropout=lambda x, y: where(y > 0.5, F.dropout(x.log(), 0.5), 0),
)
unlike("where.norm_at_zero", padded=lambda x, y: ((x * x).sum(-1) + 1e-8).sqrt())
unlike("where.acos_at_one", inside=lambda x, y: x.clamp(-0.999, 0.999).acos())
unlike("where.returned", "several outputs", logged=lambda x, y: (x.sum(), y.log()))
unlike("mask.reduce", "leaves the graph", escapes=lambda x, y: x[y > 0.5].log())
unlike("mask.reduce", "heavy work", matmul=lambda x, y: (x[y[:, 0] > 0.5] @ y).sum())
unlike("mask.reduce", "random numbers", dropout=lambda x, y: F.dropout(x[y > 0.5]).sum())
unlike("mask.reduce", "could trap", division=lambda x, y: x * (7 // (y * 2).long()[y > 0.5]).sum())
unlike("mask.assign", "couples", cumsum=coupled)
unlike("mask.assign", "not provably equal", two_masks=two_masks)
