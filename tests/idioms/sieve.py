import torch
import torch.nn.functional as F
from helpers import points
from torch import where

from idioms.catalogue import idioms, noise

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
