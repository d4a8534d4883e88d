import torch
import torch.nn.functional as F
from helpers import INF
from torch import exp, log

from idioms.catalogue import idioms, noise

FAR = [noise(4, 37) + torch.tensor([[0.0], [96], [-112], [4]])]
SPREAD = [noise(4, 37).index_fill(1, torch.tensor([2]), -128)]
EMPTY_ROW = [FAR[0].index_fill(0, torch.tensor([3]), -INF)]
KEEP = noise(4, 37, seed=3) > -0.5


def normalised(e, dim=-1):
    return e / e.sum(dim, keepdim=True)


def shifted_logsumexp(z):
    return z.amax(1) + log(exp(z - z.amax(1, keepdim=True)).sum(1))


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
idioms("softmax.shifted_logsumexp", FAR, breaks=False, atol=1e-5, plain=shifted_logsumexp)
idioms(
    "softmax.shifted_logsumexp",
    EMPTY_ROW,
    lambda z: z.where(z.isfinite(), 0).logsumexp(1).where(z.isfinite().any(1), -INF),
    atol=1e-5,
    empty_row=shifted_logsumexp,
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
