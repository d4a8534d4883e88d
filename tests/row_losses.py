"""Losses over a vocabulary: logits z, a teacher's t, labels y padded with -100, and a float a."""

import math

import torch
import torch.nn.functional as F


def inputs(batch=2, tokens=5, words=301, dtype=torch.float32):
    generator = torch.Generator().manual_seed(words)
    z, t = (torch.randn(2, batch, tokens, words, generator=generator) * 2).to(dtype)
    y = torch.randint(200, (batch, tokens), generator=generator)
    y[:, 1::3] = -100
    return [z, t, y, torch.randn(batch, tokens, generator=generator)]


def chosen(values, y):
    return torch.take_along_dim(values, y.clamp(min=0)[..., None], -1)[..., 0]


def causal(z, t, y, a):
    return F.cross_entropy(z[..., :-1, :].flatten(0, 1), y[..., 1:].flatten())


def classes_in_the_middle(z, t, y, a):
    weight = torch.linspace(0.5, 2, z.size(-1), dtype=z.dtype, device=z.device)
    return F.cross_entropy(z.permute(0, 2, 1), y, weight, label_smoothing=0.2)


def capped_with_z_loss(z, t, y, a):
    z = 15 * torch.tanh(z / 15)
    return F.cross_entropy(z.flatten(0, 1), y.flatten()) + 0.01 * z.logsumexp(-1).pow(2).mean()


def distillation(z, t, y, a):
    return F.kl_div((z / 2).log_softmax(-1), (t / 2).softmax(-1), reduction="batchmean")


def learned_temperature_and_bias(z, t, y, a):
    return -chosen((z * a[0, 0].exp() + t[0, 0]).log_softmax(-1), y).mean()


def clipped_policy(z, t, y, a):
    logs, mask = z.log_softmax(-1), y >= 0
    ratio = (chosen(logs, y) - chosen(t.detach().log_softmax(-1), y)).exp()
    gain = torch.minimum(ratio * a, ratio.clamp(0.8, 1.2) * a) - 0.1 * (logs.exp() * logs).sum(-1)
    return -((gain * mask).sum(-1) / mask.sum(-1)).mean()


def preference(z, t, y, a):
    ours, theirs = ((chosen(v.log_softmax(-1), y) * (y >= 0)).sum(-1) for v in (z, t.detach()))
    return -F.logsigmoid(0.1 * (ours - theirs)).mean()


def skewed_jensen_shannon(z, t, y, a):
    lq, lp = z.log_softmax(-1), t.log_softmax(-1)
    mixture = torch.logaddexp(lq + math.log(0.25), lp + math.log(0.75))
    each = 0.75 * lp.exp() * (lp - mixture) + 0.25 * lq.exp() * (lq - mixture)
    return each[y != -100].sum()


def focal(z, t, y, a):
    p = z.softmax(-1)
    return -(F.one_hot(y.clamp(min=0), z.size(-1)) * (1 - p) ** 2 * p.log()).sum(-1).mean()


def with_metrics(z, t, y, a):
    loss = F.cross_entropy(z.flatten(0, 1), y.flatten())
    with torch.no_grad():
        p = z.softmax(-1)
        return loss, p.amax(-1).mean(), -(p * z.log_softmax(-1)).sum(-1)


LOSSES = [causal, classes_in_the_middle, capped_with_z_loss, distillation, clipped_policy]
LOSSES += [learned_temperature_and_bias, preference, skewed_jensen_shannon, focal, with_metrics]
