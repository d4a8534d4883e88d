"""Seeded random losses, from logits or an output layer to what a training step returns."""

import random
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from helpers import LOSES_HOOKS_ON_ALIASES, defined

from oracle.batches import batch
from oracle.loss_judge import run
from oracle.productions import GRAMMAR, LAYERS, WORDS

THEMES = "signs differences predicates halves writes masks selections poles tests".split()
LONGEST = 18  # lines
# The rows that the loss reads, those of the logits, and the slice between them.
_LAYOUTS = [((12,), (12,), "")] * 4 + [((4, 3), (4, 3), "")] * 2
_LAYOUTS += [((4, 3), (4, 4), "[:, :-1]")] * 3 + [((12,), (13,), "[:-1]")]
_EMPTY = (0,), (0,), ""


@dataclass(frozen=True)
class Loss:
    seed: int
    source: str
    inputs: dict[str, torch.Tensor]
    learned: set[str]
    notes: list[str]
    numerics: str = "stable"
    is_dynamic: bool = False
    is_plain: bool = False  # so a logit of -inf is promised to be absent

    def function(self):
        return defined(self.source, {"torch": torch, "F": F})["loss"]

    def arguments(self):
        return {n: x.clone().requires_grad_(n in self.learned) for n, x in self.inputs.items()}

    def __str__(self):
        tensors = [
            f"{name}{list(x.shape)}{' learned' if name in self.learned else ''}"
            + (f" {x.dtype}" if x.dtype in (torch.bfloat16, torch.float16) else "")
            for name, x in self.inputs.items()
        ]
        facts = [self.numerics, *(["dynamic"] if self.is_dynamic else []), *self.notes]
        return f"seed {self.seed} ({', '.join(facts)}): {', '.join(tensors)}\n{self.source}"


def _productions(text):
    lines = (line.split(maxsplit=2) for line in text.splitlines() if line.strip())
    return [(int(weight), theme, source) for weight, theme, source in lines]


_ALL = {kind: _productions(text) for kind, text in GRAMMAR.items()}
_ENDS = {kind: _productions(text.partition("\n\n")[0]) for kind, text in GRAMMAR.items()}


class _Writer:
    """Gives each production a variable, so that later ones can share it.

    A loss favours a few themes, since productions that go wrong together would seldom meet if all
    were equally likely.
    """

    def __init__(self, draw, themes, reuses):
        self.draw, self.lines, self.known, self.used = draw, [], defaultdict(list), set()
        self.favour = dict.fromkeys(THEMES, 0.08) | dict.fromkeys(themes, 2)
        self.favour |= {"plain": 1, "other": 0.6 if themes else 0.05}
        self.favour["reuse"] = 2 if reuses else 0

    def value(self, kind, depth, taken=()):
        if kind in WORDS:
            return self.draw.choice(WORDS[kind])
        known = [name for name in self.known[kind] if name not in taken]
        if known and self.draw.random() < 0.4:
            return self.draw.choice(known)
        choices = (_ALL if depth > 0 and len(self.lines) < 10 else _ENDS)[kind]
        # The operands of one production differ, or most differences would be 0.
        choices = [choice for choice in choices if choice[2] not in taken] or choices
        if LOSES_HOOKS_ON_ALIASES:
            choices = [choice for choice in choices if "register_hook" not in choice[2]]
        weights = [weight * self.favour[theme] for weight, theme, _ in choices]
        _, theme, source = self.draw.choices(choices, weights)[0]
        self.used.add(theme)
        chosen = {}

        def operand(match):
            key = match[0] if match[2] else len(chosen)
            if key not in chosen:
                chosen[key] = self.value(match[1], depth - 1, list(chosen.values()))
            return chosen[key]

        source = re.sub(r"{([a-z]+)(\d?)}", operand, source)
        if source.isidentifier():
            return source
        name = f"{kind}{len(self.lines)}"
        self.lines.append((source if "$" in source else f"$ = {source}").replace("$", name))
        self.known[kind].append(name)
        return name


def _logits(draw, has_head, shift):
    """The lines that give the student's and the teacher's logits."""
    student, teacher = "x", "y"
    if has_head:
        student = draw.choice(LAYERS)
        teacher = draw.choice(["y", "F.linear(g, u)", "F.linear(g, u).detach()"])
    return {"student": f"{student}{shift}", "teacher": f"{teacher}{shift}"}


def _drawn(seed, draw):
    themes = draw.sample(THEMES, draw.choice([0, 1, 1, 1, 1, 2, 2, 2, 2, 3]))
    rows, unsliced, shift = _EMPTY if draw.random() < 0.015 else draw.choice(_LAYOUTS)
    width = draw.choice([256, 259, 259, 272, 300, 300, 300, 300, 1031])
    writer = _Writer(draw, themes, reuses=seed % 10 == 5)
    returned = [writer.value("result", draw.randint(4, 8))]
    while len(returned) < 3 and draw.random() < (0.6 if "tests" in themes else 0.25):
        returned.append(writer.value("metric", 4))
    text = "\n".join(writer.lines)
    has_head = draw.random() < (0.7 if "selections" in themes else 0.25)
    lines = [
        f"{name} = {source}"
        for name, source in _logits(draw, has_head, shift).items()
        if name in text
    ] + writer.lines
    tensors, learned, notes = batch(draw, themes, rows, unsliced, width)
    words = set(re.findall(r"(?<![.\w])\w+(?![\w=])", "\n".join(lines)))
    inputs = {name: x for name, x in tensors.items() if name in words}
    data = [n for n, x in inputs.items() if x.is_floating_point() and n not in learned]
    if data and draw.random() < (0.3 if "writes" in themes else 0.02):
        lines.append(f"{draw.choice(data)}.{draw.choice(['mul_(-2)', 'add_(1)', 'zero_()'])}")
    body = "\n    ".join([*lines, f"return [{', '.join(returned)}]"])
    source = f"def loss({', '.join(inputs)}):\n    " + re.sub(r"\bV\b", str(width), body)
    numerics = draw.choice(["stable", "stable", "stable", "strict"])
    is_plain = writer.used == {"plain"}
    return Loss(seed, source, inputs, learned, notes, numerics, draw.random() < 0.05, is_plain)


def generate(seed):
    """Whatever eager rejects is drawn again."""
    draw = random.Random(seed)
    while True:
        loss = _drawn(seed, draw)
        if loss.source.count("\n") > LONGEST:
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                results = run(loss.function(), loss.arguments())
        except (RuntimeError, TypeError, IndexError, ValueError, AttributeError):
            continue
        if any(name.startswith("d ") for name in results):
            return loss
