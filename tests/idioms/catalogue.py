"""What an idiom is, and the list that each family adds to."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from helpers import only
from torch import log


@dataclass(frozen=True)
class Idiom:
    rule: str
    name: str
    fn: Callable
    inputs: list
    reference: Callable
    atol: float = 1e-6
    breaks_in_eager: bool = True

    def __str__(self):
        return f"{self.rule}-{self.name}"


IDIOMS = []


def idioms(rule, inputs, reference=None, atol=1e-6, breaks=True, **spellings):
    for name, fn in spellings.items():
        IDIOMS.append(Idiom(rule, name, fn, inputs, reference or fn, atol, breaks))


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def product(x, y):
    return only((x != 0) | (y != 0), lambda a, b: a * log(b), x, y)
