# ruff: noqa: E501
"""Seeded random losses over rows, which should become row programs."""

import random
import re
import warnings

import torch

from oracle.programs import Program, backward

# {z} is logits, {w} as wide as they are, and {r} a value for each row.
GRAMMAR = {
    "z": """x ; x ; y ; x / 0.7 ; (x / 30).tanh() * 30 ; x + buffer[0] ; x + y[0] ; y.detach() ; x - y
        ; x * (1 + buffer[:, :1].sigmoid()) ; x / (y[:, :1].abs() + 1) ; x.masked_fill(k == 7, -torch.inf)""",
    "w": """({z}).softmax(-1) ; ({z}).log_softmax(-1) ; ({z}).log_softmax(-1).exp() ; {w} * {w}
        ; ({z}).softmax(-1) * ({z}).log_softmax(-1) ; ({w} - {w}) ; ({w} + 0.5 * {w}) ; ({w}).abs()
        ; ({w}).square() ; ({w}).detach() ; ({w}).clamp(min=-3.25) ; where(k > 2, {w}, 0) ; sigmoid({w})
        ; ({z}).softmax(-1).sqrt() ; ({w} * buffer[1]) ; ({w} - ({r})[:, None]) ; torch.logaddexp({w}, {w})
        ; F.kl_div(({z}).log_softmax(-1), ({z}).softmax(-1), reduction="none")
        ; F.kl_div(({z}).log_softmax(-1), ({z}).log_softmax(-1), reduction="none", log_target=True)
        ; (F.one_hot(k[:, 0], x.size(1)) * {w})""",
    "r": """({z}).logsumexp(-1) ; F.cross_entropy({z}, k[:, 0], reduction="none", ignore_index=3)
        ; ({w}).sum(-1) ; ({w}).sum(-1) ; ({w}).sum(-1) ; ({w}).mean(-1) ; ({w}).amax(-1) ; ({r} + {r})
        ; ({w}).gather(1, k[:, 1:2])[:, 0] ; ({w})[torch.arange(len(x)), k[:, 2]] ; ({r}) * ({r}).detach()
        ; F.cross_entropy({z}, ({z}).softmax(-1), reduction="none") ; ({r}).tanh()
        ; F.cross_entropy({z}, k[:, 0], buffer[2].abs(), reduction="none", label_smoothing=0.125)
        ; F.nll_loss(({z}).log_softmax(-1), k[:, 0], reduction="none")""",
    "s": """{r} ; {r} ; ({r}).mean() ; (({r}) * (k[:, 3] > 2)).sum() ; where(k[:, 3] > 2, {r}, 0)
        ; ({r})[1:] ; ({w})[:-1].sum(-1) ; ({w}).sum() ; ({w})[k[:, 3] > 2].sum()
        ; F.cross_entropy(({z})[:-1], k[1:, 0], ignore_index=5)""",
}  # fmt: skip
CHOICES = {name: [step.strip() for step in text.split(";")] for name, text in GRAMMAR.items()}


def _expanded(draw, kind, depth):
    steps = CHOICES[kind] if depth > 0 else CHOICES[kind][: None if kind == "z" else 2]
    return re.sub(r"{(\w)}", lambda m: _expanded(draw, m[1], depth - 1), draw.choice(steps))


def generate(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    while True:
        returned = ", ".join(_expanded(draw, "s", 4) for _ in range(draw.choice([1, 1, 2])))
        shape = (4, draw.choice([259, 272, 2111]))
        x, y, buffer = torch.randn(3, *shape, generator=generator) * 2
        if draw.random() < 0.3:
            fill = draw.choice([-torch.inf, -torch.inf, -1e9])
            x[:, 8:-99] = y[:, 8:-99] = fill
        if draw.random() < 0.15:
            draw.choice([x, y])[draw.randrange(4), -3] = torch.nan
        k = torch.randint(8, shape, generator=generator)
        source = f"def program(x, y, k, buffer):\n    return [{returned}]"
        program = Program(seed, source, (x, y, k, buffer))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = program.function()(*program.arguments())
        if any(out.requires_grad for out in outputs) and len(source) < 700:
            backward(outputs)
            return program
