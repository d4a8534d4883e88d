"""A tiny language model, and a step on it beside its plain twin."""

import copy

import torch
import torch.nn.functional as F
from helpers import assert_matches
from torch import nn

import fusepass
from fusepass.deferred.states import hollow_state

B, T, H, V = 4, 16, 8, 301
OPTIONS = {"fusepass.chunk_mb": 8 * V * 4 / 2**20}


class Model(nn.Module):
    def __init__(self, finish=lambda logits, labels: logits, layer=None):
        super().__init__()
        self.embed, self.mix = nn.Embedding(V, H), nn.Linear(H, H)
        self.head = nn.Linear(H, V) if layer is None else None
        self.finish, self.layer = finish, layer

    def forward(self, ids, labels=None):
        hidden = self.mix(self.embed(ids)).tanh()
        logits = self.head(hidden) if self.head else self.layer(hidden, self.embed.weight)
        return self.finish(logits, labels)


def batch(tokens=T):
    ids = torch.randint(V, (B, tokens), generator=torch.Generator().manual_seed(tokens))
    return ids, ids.roll(-1, 1).masked_fill(torch.arange(tokens) % 5 == 0, -100)


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.flatten(), **options)


def with_loss(logits, labels):
    return logits, cross_entropy(logits, labels)


def deferred(model, **options):
    return fusepass.defer(model, OPTIONS | {f"fusepass.{k}": v for k, v in options.items()})


def compiled(model, **options):
    given = OPTIONS | {f"fusepass.{k}": v for k, v in options.items()}
    return torch.compile(model, backend=fusepass.backend, options=given)


def is_deferred(x):
    return hollow_state(x) is not None


def results_of(step, model, wrapped, tokens=T):
    """What the step gives, and the parameters' gradients for the first of that."""
    model.zero_grad()
    found = step(wrapped, *batch(tokens))
    found = list(found) if isinstance(found, (tuple, list)) else [found]
    if found[0].requires_grad:
        found[0].sum().backward()
    return [x.detach() for x in found] + [p.grad for p in model.parameters() if p.grad is not None]


def assert_as_plain(step, model, wrap=deferred, tokens=(T,), **tolerances):
    plain = copy.deepcopy(model).double() if not tolerances else copy.deepcopy(model)
    wrapped = wrap(model)
    for count in tokens:
        want = results_of(step, plain, plain, count)
        got = results_of(step, model, wrapped, count)
        assert_matches(got, want, **tolerances or {"rtol": 1e-4, "atol": 2e-5})
