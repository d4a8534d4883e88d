"""Float64 holds every intermediate of these, so each is its own reference."""

import torch
import torch.nn.functional as F
from torch import exp, log

from idioms.catalogue import idioms, noise

SEGMENTS = torch.tensor([0, 0, 0, 1, 1, 3, 3, 3, 4])
LEVELS = torch.tensor([0.0, 0, 0, 96, 96, -112, -112, -112, 3])
EDGES = [noise(9) + LEVELS, SEGMENTS]
HEADS = [noise(9, 2) + LEVELS[:, None], SEGMENTS]
ROWS = noise(4, 6) + torch.tensor([[0.0], [96], [-112], [4]])
WEIGHTS = noise(4, 6, seed=1).abs() + 0.1


def by_scatter_add(score, node):
    return exp(score) / score.new_zeros(5).scatter_add(0, node, exp(score))[node]


def in_place_with_an_epsilon(score, node):
    weight, total = score.exp(), score.new_zeros(5, 2)
    total.index_add_(0, node, weight)
    return weight / (total.index_select(0, node) + 1e-16)


def by_scatter_reduce(score, node):
    index = node[:, None].expand(-1, 2)
    total = score.new_zeros(5, 2).scatter_reduce_(0, index, score.exp(), "sum", include_self=False)
    return score.exp() * (1 / total).gather(0, index)


def weighted_mean_of_messages(score, node, message):
    def summed(x):
        return torch.index_add(x.new_zeros(5, x.shape[1]), 0, node, x)[[0, 1, 3, 4]]

    weight = score.exp()[:, None]
    return summed(weight * message) / summed(weight)


def rows_and_columns(z):
    q = exp(z).t()
    q = q / q.sum()
    for _ in range(3):
        q = q / q.sum(1, keepdim=True) / 6
        q = q / q.sum(0, keepdim=True) / 4
    return q.t() * 4


def scalings(cost, a, b):
    kernel, u = exp(-cost), torch.ones_like(a)
    for _ in range(3):
        v = b / (kernel.T @ u)
        u = a / (kernel @ v)
    return u, kernel, v


def plan(*inputs):
    u, kernel, v = scalings(*inputs)
    return u[:, None] * kernel * v


def plan_by_diagonals(*inputs):
    u, kernel, v = scalings(*inputs)
    return torch.diag(u) @ kernel @ torch.diag(v)


def mixture_of_densities(z, error, width):
    density = exp(-0.5 * (error / width).square()) / (width * 2.5)
    return log((z.softmax(1) * density.prod(2)).sum(1))


def scaled_forward(emissions, transitions):
    belief, total = exp(emissions[0]), 0
    for emission in emissions[1:]:
        belief = (belief @ transitions.softmax(1)) * exp(emission)
        total, belief = total + log(belief.sum()), belief / belief.sum()
    return total


def copying(z, attention, gate, words):
    share = gate[:, :1].sigmoid()
    mixed = (share * z.softmax(1)).scatter_add(1, words, (1 - share) * attention.softmax(1))
    return log(mixed)


def sharpened(z):
    p = z.softmax(0) ** 2.5
    return p / p.sum(1, keepdim=True)


def repaired(inputs, atol=2e-6, **spellings):
    idioms("logexp.log_domain", inputs, atol=atol, **spellings)


repaired(EDGES, scatter_add=by_scatter_add, entropy=lambda s, n: log(by_scatter_add(s, n)))
repaired(HEADS, index_add=in_place_with_an_epsilon, scatter_reduce=by_scatter_reduce)
repaired([*EDGES, noise(9, 3)], messages=weighted_mean_of_messages)
repaired([ROWS], sinkhorn=rows_and_columns)
repaired([ROWS / 2], 1e-5, sharpened=sharpened)
repaired([ROWS, WEIGHTS[:, 0], WEIGHTS[0]], 1e-5, scalings=plan, diagonals=plan_by_diagonals)
repaired(
    [noise(4, 3), noise(4, 3, 31) * 3, noise(4, 3, 31) / 8 + 1], 1e-3, mixture=mixture_of_densities
)
repaired([ROWS, noise(6, 6)], 2e-5, forward=scaled_forward)
repaired([ROWS.t(), noise(6, 2), noise(6, 2), torch.tensor([[0, 3]] * 6)], 1e-5, copying=copying)
repaired(
    [ROWS, WEIGHTS],
    1e-5,
    weighted=lambda z, w: (e := w * exp(z)) / e.sum(1, keepdim=True),
    clamped=lambda z, w: (e := w * exp(z)) / e.sum(1, keepdim=True).clamp(min=1e-9),
    matmul=lambda z, w: log(exp(z) @ w.T),
    einsum=lambda z, w: log(torch.einsum("ik,jk->ji", exp(z), exp(w))),
    linear=lambda z, w: log(F.linear(exp(z), w)),
    attention=lambda z, w: (exp(z) @ (w.T - 1)) / exp(z).sum(1, keepdim=True),
    density=lambda z, w: log(exp(z) / w),
    joined=lambda z, w: log(torch.cat([exp(z), exp(z - w)], 1).sum(1)),
    root=lambda z, w: exp(z) / (exp(z) ** 2 * w).sum(1, keepdim=True).sqrt(),
)
repaired([ROWS], 1e-4, soft_maximum=lambda z: (exp(z) * z).sum(1) / exp(z).sum(1))
repaired([ROWS.t()], 1e-5, running=lambda z: exp(z) / exp(z).flip(1).cumsum(1).flip(1))
