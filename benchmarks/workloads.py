"""The code that is timed, as its users would write it, and the same maths in JAX."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import log, where

M = 1 << 20
VOCABULARY = (32, 50257)


def probabilities(shape):
    return torch.rand(shape) * 0.98 + 0.01


def weights(shape):
    """A tenth are exactly zero."""
    return torch.rand(shape) * (torch.rand(shape) > 0.1)


def logits(shape):
    return torch.randn(shape) * 2


def density(fraction):
    return lambda shape: torch.rand(shape) < fraction


@dataclass(frozen=True)
class Work:
    fn: Callable
    inputs: tuple[Callable, ...]
    trained: tuple[int, ...] = (0,)  # the inputs that get a gradient when training
    jax: Callable | None = None  # given the jax module, the same function


def xlogy_chain(x, y):
    return x * where(x == 0, 0, log(y))


def builtin_xlogy(x, y):
    return torch.xlogy(x, y)


def logit(p):
    c = p.clamp(1e-6, 1 - 1e-6)
    return log(c / (1 - c))


def entropy(p):
    return -where(p > 0, p * log(p), 0).sum(-1)


def bce(p, t):
    return -(t * log(p) + (1 - t) * log(1 - p)).mean()


def kl_with_epsilon(p, q):
    return (p * log((p + 1e-8) / (q + 1e-8))).sum(-1)


def softmax(z):
    e = torch.exp(z - z.amax(-1, keepdim=True))
    return e / e.sum(-1, keepdim=True)


def log_softmax(z):
    shifted = z - z.amax(-1, keepdim=True)
    return shifted - log(torch.exp(shifted).sum(-1, keepdim=True))


def builtin_softmax(z):
    return z.softmax(-1)


def builtin_log_softmax(z):
    return z.log_softmax(-1)


def logsumexp(z):
    return z.logsumexp(-1)


def softmax_over_columns(z):
    return z.softmax(0)


def sieve(x):
    zero = torch.zeros_like(x)
    return torch.maximum(x, zero), torch.minimum(x, zero)


def distillation(student, teacher):
    lq, p = F.log_softmax(student / 2, -1), F.softmax(teacher / 2, -1)
    return F.kl_div(lq, p, reduction="batchmean") * 4


def softmax_entropy(z):
    return -(z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean()


def jensen_shannon(a, b):
    p, q = a.softmax(-1), b.softmax(-1)
    log_m = log(0.5 * (p + q))
    return 0.5 * (p * (log(p) - log_m) + q * (log(q) - log_m)).sum(-1).mean()


def bce_of_sigmoid(x, t):
    return bce(torch.sigmoid(x), t)


def masked_assignment(x, y, m):
    out = torch.zeros_like(x)
    out[m] = x[m] * log(y[m])
    return out


def masked_sum(p, m):
    return (p[m] * log(p[m])).sum()


def segment_softmax(score, node):
    weight = score.exp()
    return (
        weight / score.new_zeros(len(score) // 8, score.shape[1]).index_add(0, node, weight)[node]
    )


@torch.no_grad()
def sinkhorn(scores):
    q = scores.exp().t()
    q /= q.sum()
    for _ in range(3):
        q /= q.sum(1, keepdim=True)
        q /= q.sum(0, keepdim=True)
    return q.t()


def mixture_of_densities(error, z):
    density = torch.exp(-error.square() / 8) / 2.5
    return -log((z.softmax(1) * density.prod(2)).sum(1)).mean()


def log_of_a_product(z, transitions):
    return log(z.softmax(1) @ transitions)


def cox(risk, has_event):
    return ((log(risk.exp().cumsum(1)) - risk) * has_event).mean()


def _jax_logit(jax):
    def fn(p):
        c = jax.numpy.clip(p, 1e-6, 1 - 1e-6)
        return jax.numpy.log(c / (1 - c))

    return fn


def _jax_bce(jax):
    return lambda p, t: -(t * jax.numpy.log(p) + (1 - t) * jax.numpy.log(1 - p)).mean()


def _jax_distillation(jax):
    def fn(student, teacher):
        lq, lp = jax.nn.log_softmax(student / 2), jax.nn.log_softmax(teacher / 2)
        return (jax.numpy.exp(lp) * (lp - lq)).sum() / len(student) * 4

    return fn


def _jax_jensen_shannon(jax):
    def fn(a, b):
        p, q, ln = jax.nn.softmax(a), jax.nn.softmax(b), jax.numpy.log
        log_m = ln(0.5 * (p + q))
        return 0.5 * (p * (ln(p) - log_m) + q * (ln(q) - log_m)).sum(-1).mean()

    return fn


P, W, Z = probabilities, weights, logits
WORK = {
    "xlogy chain": Work(
        xlogy_chain,
        (W, P),
        (0, 1),
        lambda jax: lambda x, y: x * jax.numpy.where(x == 0, 0, jax.numpy.log(y)),
    ),
    "built-in xlogy": Work(builtin_xlogy, (W, P), (0, 1), lambda jax: jax.scipy.special.xlogy),
    "logit": Work(logit, (P,), jax=_jax_logit),
    "entropy": Work(
        entropy,
        (W,),
        jax=lambda jax: lambda p: -jax.numpy.where(p > 0, p * jax.numpy.log(p), 0).sum(-1),
    ),
    "BCE": Work(bce, (P, W), jax=_jax_bce),
    "KL with an epsilon": Work(
        kl_with_epsilon,
        (W, P),
        jax=lambda jax: lambda p, q: (p * jax.numpy.log((p + 1e-8) / (q + 1e-8))).sum(-1),
    ),
    "softmax": Work(softmax, (Z,), jax=lambda jax: jax.nn.softmax),
    "log_softmax": Work(log_softmax, (Z,), jax=lambda jax: jax.nn.log_softmax),
    "built-in softmax": Work(builtin_softmax, (Z,), jax=lambda jax: jax.nn.softmax),
    "built-in log_softmax": Work(builtin_log_softmax, (Z,), jax=lambda jax: jax.nn.log_softmax),
    "logsumexp": Work(logsumexp, (Z,), jax=lambda jax: lambda z: jax.nn.logsumexp(z, -1)),
    "softmax over dim 0": Work(
        softmax_over_columns, (Z,), jax=lambda jax: lambda z: jax.nn.softmax(z, 0)
    ),
    "sieve": Work(
        sieve, (Z,), jax=lambda jax: lambda x: (jax.numpy.maximum(x, 0), jax.numpy.minimum(x, 0))
    ),
    "distillation": Work(distillation, (Z, Z), jax=_jax_distillation),
    "entropy of a softmax": Work(
        softmax_entropy,
        (Z,),
        jax=lambda jax: lambda z: -(jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1).mean(),
    ),
    "Jensen-Shannon": Work(jensen_shannon, (Z, Z), jax=_jax_jensen_shannon),
    "BCE of a sigmoid": Work(
        bce_of_sigmoid, (Z, W), jax=lambda jax: lambda x, t: _jax_bce(jax)(jax.nn.sigmoid(x), t)
    ),
    "masked assignment": Work(masked_assignment, (P, P, density(0.5)), (0, 1)),
    "masked sum": Work(masked_sum, (P, density(0.5))),
    "masked assignment, 0.1%": Work(masked_assignment, (P, P, density(0.001)), (0, 1)),
    "masked sum, 0.1%": Work(masked_sum, (P, density(0.001))),
    "segment softmax": Work(segment_softmax, (Z, lambda s: torch.randint(s[0] // 8, s[:1]))),
    "Sinkhorn, 3 iterations": Work(sinkhorn, (Z,)),
    "mixture of densities": Work(mixture_of_densities, (Z, lambda s: Z(s[:2])), (0, 1)),
    "log of a matrix product": Work(log_of_a_product, (Z, lambda s: P((s[1], s[1])))),
    "Cox loss": Work(cox, (Z, density(0.5))),
}


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    train: bool = False
    dtype: str = "float32"
    all_threads: bool = False

    def __str__(self):
        notes = ["training"] * self.train + [self.dtype] * (self.dtype != "float32")
        notes += ["all threads"] * self.all_threads
        return ", ".join([self.name, " x ".join(map(str, self.shape)), *notes])

    def inputs(self, device="cpu"):
        torch.manual_seed(0)
        work, tensors = WORK[self.name], []
        for index, make in enumerate(work.inputs):
            tensor = make(self.shape).to(device)
            if tensor.is_floating_point():
                tensor = tensor.to(getattr(torch, self.dtype))
            tensors.append(tensor.requires_grad_(self.train and index in work.trained))
        return tensors


FORWARD = list(WORK)[:8]
LOSSES = ["distillation", "entropy of a softmax", "Jensen-Shannon", "BCE of a sigmoid"]
MASKS = [name for name in WORK if name.startswith("masked")]
SQUARE = (1024, 1024)

CPU_GROUPS = {
    "forward": [Case(name, SQUARE) for name in FORWARD],
    "threads": [Case(name, SQUARE, all_threads=True) for name in FORWARD],
    "training": [Case(name, VOCABULARY, train=True) for name in LOSSES],
    "large": [Case(name, (16384, 1024)) for name in ("xlogy chain", "logit", "softmax", "sieve")],
    "masks": [Case(name, SQUARE) for name in MASKS],
    "sizes": [
        *(Case("xlogy chain", (rows, 1024)) for rows in (4, 64, 65536)),
        Case("softmax", (4, 1024)),
        Case("sieve", SQUARE),
        Case("xlogy chain", SQUARE, train=True),
        Case("logit", SQUARE, train=True),
        Case("distillation", VOCABULARY, train=True, all_threads=True),
    ],
    "rows": [
        *(Case("built-in softmax", (M // n, n)) for n in (10, 128, 1024, 131072)),
        Case("built-in softmax", SQUARE, train=True),
        Case("built-in log_softmax", SQUARE),
        Case("logsumexp", SQUARE),
        Case("softmax over dim 0", SQUARE),
        Case("entropy of a softmax", (M // 10, 10), train=True),
    ],
    "repairs": [
        Case("segment softmax", (M // 8, 8), train=True),
        Case("Sinkhorn, 3 iterations", SQUARE),
        Case("mixture of densities", (8192, 8, 16), train=True),
        Case("log of a matrix product", (4096, 256), train=True),
        Case("Cox loss", SQUARE, train=True),
    ],
    "bfloat16": [
        *(Case(name, SQUARE, dtype="bfloat16") for name in ("xlogy chain", "softmax", "sieve")),
        Case("distillation", VOCABULARY, train=True, dtype="bfloat16"),
    ],
}

CUDA_GROUPS = {
    "forward": [Case(name, (65536, 1024)) for name in ("xlogy chain", "logit", "sieve", "softmax")],
    "training": [
        *(Case(name, (2048, 50257), train=True) for name in LOSSES),
        Case("distillation", (1024, 131072), train=True, dtype="bfloat16"),
    ],
    "masks": [Case(name, (16384, 1024)) for name in MASKS[:2]],
}

GPU_TRAFFIC_CASES = [
    *(Case(name, (65536, 1024)) for name in list(WORK)[:13]),
    *(Case(name, (65536, 1024), train=True) for name in ("xlogy chain", "logit")),
    *CUDA_GROUPS["training"],
    *(Case(name, (4096, 1024)) for name in MASKS),
]
