import torch
from helpers import points
from torch import log, log1p

from idioms.catalogue import idioms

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
