import torch
import torch.nn.functional as F
from torch import log

from idioms.catalogue import idioms, noise
from idioms.where import ROWS
from idioms.xlogy import PQ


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
