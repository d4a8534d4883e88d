import torch
from helpers import only, points
from torch import log, where

from idioms.catalogue import idioms, noise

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
idioms(
    "where.edge",
    points(0, 0.25, 4),
    lambda p: only(p > 0, lambda a: a.sqrt() * log(a), p),
    root_times_log=lambda p: p.sqrt() * log(p),
)
