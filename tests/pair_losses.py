"""Losses over all pairs of two sets. Each takes the sets, a learned scalar, and a class a row."""

import torch
import torch.nn.functional as F


def inputs(count, width, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    a, offset = torch.randn(2, count, width, generator=generator)
    classes = torch.randint(count // 16, (count,), generator=generator) + 2**40
    classes[1::2] = classes[: count - 1 : 2]  # so that each has a partner
    classes[-1] = classes[0]
    given = F.normalize(a), F.normalize(a + offset), torch.tensor(1.5), classes
    return [x.to(device) for x in given]


def clip(a, b, scale, classes):
    scores, own = (a @ b.t()) * scale.exp(), torch.arange(len(a), device=a.device)
    return F.cross_entropy(scores, own) / 2 + F.cross_entropy(scores.t(), own) / 2


def clip_by_diagonals(a, b, scale, classes):
    scores = torch.einsum("id,jd->ij", a * scale, b)
    return -(scores.log_softmax(1).diag() + scores.log_softmax(0).diagonal()).mean()


def siglip(a, b, scale, classes):
    targets = torch.eye(len(a), dtype=a.dtype, device=a.device)
    return F.binary_cross_entropy_with_logits(a @ b.T * scale.exp() - 5, targets) * len(a)


def supervised_contrastive(a, b, scale, classes):
    same = torch.eq(classes[:, None], classes[None]).to(a.dtype)
    own = torch.arange(len(a), device=a.device).view(-1, 1)
    others = torch.scatter(torch.ones_like(same), 1, own, 0)
    scores = a @ b.T * scale
    scores = scores - scores.max(1, keepdim=True)[0].detach()
    logs = scores - torch.log((scores.exp() * others).sum(1, keepdim=True))
    return -((same * others * logs).sum(1) / (same * others).sum(1)).mean()


def simclr(a, b, scale, classes):
    both, count = torch.cat([a, b]), len(a)
    scores = both @ both.T * scale
    scores.fill_diagonal_(-torch.inf)
    return F.cross_entropy(scores, torch.arange(2 * count, device=a.device).roll(count))


def nt_xent_by_hand(a, b, scale, classes):
    both, count = torch.cat([a, b]), len(a)
    scores = F.cosine_similarity(both.unsqueeze(1), both.unsqueeze(0), dim=2) * scale
    partners = torch.cat([torch.diag(scores, count), torch.diag(scores, -count)])
    others = ~torch.eye(2 * count, dtype=torch.bool, device=a.device)
    return -torch.log(partners.exp() / (others * scores.exp()).sum(1)).mean()


def ranking(a, b, scale, classes):
    scores = a.mm(b.t())
    matched = scores.diag().view(-1, 1)
    is_own = torch.eye(len(a), device=a.device) > 0.5
    by_rows = (scale + scores - matched.expand_as(scores)).clamp(min=0).masked_fill(is_own, 0)
    by_columns = (scale + scores - matched.t()).clamp(min=0).masked_fill(is_own, 0)
    return by_rows.max(1)[0].mean() + by_columns.max(0)[0].mean()


def hardest_triplets(a, b, scale, classes):
    distances, differs = torch.cdist(a, b), classes[:, None] != classes[None]
    positive = distances.masked_fill(differs, 0).amax(1)
    negative = torch.where(differs, distances, 9.0).amin(1)
    return F.softplus(scale * (positive - negative)).mean()


def mean_discrepancy(a, b, scale, classes):
    def kernel(x, y):
        squares = x.square().sum(1)[:, None] + y.square().sum(1) - 2 * x @ y.T
        return torch.exp(-scale * squares)

    return kernel(a, a).triu(1).mean() + kernel(b, b).tril(-1).mean() - kernel(a, b + 0.1).mean()


def chamfer(a, b, scale, classes):
    distances = torch.cdist(a * scale, b[3:])
    return distances.min(1).values.mean() + distances.min(0).values.mean()


def dual_softmax(a, b, scale, classes):
    scores = a @ b.T * scale
    return -(scores.softmax(0) * scores.softmax(1)).sum(1).log().mean()


def with_accuracy(a, b, scale, classes):
    scores, own = a @ b.T * scale, torch.arange(len(a), device=a.device)
    with torch.no_grad():
        is_in_top = (scores.topk(3).indices == own[:, None]).any(1)
        hits = (scores.argmax(0) == own).float().mean() + is_in_top.float().mean()
    return F.cross_entropy(scores, own) + hits


LOSSES = [clip, clip_by_diagonals, siglip, supervised_contrastive, simclr, nt_xent_by_hand]
LOSSES += [ranking, hardest_triplets, mean_discrepancy, chamfer, dual_softmax, with_accuracy]
