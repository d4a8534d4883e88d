"""Seeded random programs. Whatever eager rejects is drawn again."""

import random
import re
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F  # noqa: F401 - for the programs, as are the next
from helpers import defined
from torch import exp, log, log1p, sigmoid, where  # noqa: F401

from oracle import steps

ORDINARY = [0.25, 0.5, 0.75, 1.5, 3.0, 7.0, -0.375, -2.0, 0.3, -1.7]
SPECIAL = [0.0, 0.0, -0.0, 1.0, -1.0, 2.0**-30, 120.0, -120.0, -torch.inf, torch.inf, torch.nan]
SPECIAL += [torch.finfo(torch.float32).min]
_COUPLED = r"cumsum|flip|squeeze|\.t\(\)|\] - .*mean|\[:, :1\]"


@dataclass(frozen=True)
class Program:
    """x and y need gradients, k holds integers, and the program may write to `buffer`."""

    seed: int
    source: str
    inputs: tuple[torch.Tensor, ...]
    has_one_hazard: bool = False  # so any NaN gradient comes through the repaired value

    def function(self):
        return defined(self.source, dict(globals()))["program"]

    def arguments(self, dtype=torch.float32):
        x, y, k, buffer = (
            t.to(dtype, copy=True) if t.is_floating_point() else t.clone() for t in self.inputs
        )
        return [x.requires_grad_(), y.requires_grad_(), k, buffer]

    def __str__(self):
        return f"seed {self.seed}\n{self.source}"


def weights_for(output):
    return (torch.arange(output.numel()) % 5 * 0.27 + 0.45).view(output.shape).to(output)


def backward(outputs):
    roots = [out for out in outputs if out.requires_grad]
    torch.autograd.backward(roots, [weights_for(root) for root in roots])


def generate(seed, idioms=steps.IDIOMS, masked=steps.MASKED):
    draw = random.Random(seed)
    while True:
        make = draw.choices([_chain, _sandwich], [5, 1])[0]
        lines, returned, inputs = make(draw, idioms, masked)
        body = "\n    ".join([*lines, f"return [{', '.join(returned)}]"])
        # A maximum of exponentials that all underflow has no repair, and so is a second hazard.
        has_one_hazard = make is _sandwich and not re.search(r"- 104\).*\.amax\(", body)
        source = f"def program(x, y, k, buffer):\n    {body}"
        program = Program(seed, source, inputs, has_one_hazard)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                outputs = program.function()(*program.arguments())
                backward(outputs)
            if any(out.requires_grad for out in outputs):
                return program
        except (RuntimeError, TypeError, IndexError, ValueError, AttributeError):
            continue


def in_one_graph(seed):
    """For batches: without the selections that are known to break the graph."""
    return generate(seed, masked=[s for s in steps.MASKED if not re.search(_COUPLED, s)])


def _inputs(draw, numbers):
    x, y, buffer = (
        torch.tensor(draw.choices(n, k=16)).view(4, 4) for n in (numbers, numbers, ORDINARY)
    )
    return x, y, torch.tensor(draw.choices(range(8), k=16)).view(4, 4), buffer


def _disguised(draw, operand, chance):
    return draw.choice(steps.DISGUISES).format(operand) if draw.random() < chance else operand


def _filled(draw, step, result, operands, chance):
    """An operand is disguised throughout the step, or in just one place."""
    chosen = {name: str(draw.choice(options)) for name, options in steps.CHOICES.items()}
    chosen |= {name: _disguised(draw, value, chance) for name, value in operands.items()}
    chosen["v"] = result

    def fill(match):
        return _disguised(draw, chosen[match[1]], chance / 4 * (match[1] in operands))

    step = step if "{v}" in step else "{v} = " + step
    return re.sub(r"{(\w+)}", fill, step).split("|")


def _expression(draw, depth):
    if not depth or draw.random() < 0.15:
        return draw.choice(["{a}", "{b}"])
    return re.sub("{e}", lambda _: _expression(draw, depth - 1), draw.choice(steps.GRAMMAR))


def _chain(draw, idioms, masked):
    values, lines = ["x", "y"], []
    for index in range(draw.randint(1, 3)):
        kinds = [idioms, steps.PLUMBING, masked, [_expression(draw, draw.randint(2, 4))]]
        step = draw.choice(draw.choices(kinds, [10, 4, 3, 5])[0])
        operands = {name: draw.choice([*values, values[-1]]) for name in "ab"}
        values.append(f"v{index}")
        lines += _filled(draw, step, values[-1], operands, 0.2)
    text = "\n".join(lines)
    unused = [v for i, v in enumerate(values[2:]) if v not in text.partition(f"v{i + 1} =")[2]]
    if draw.random() < 0.05:
        lines += _filled(
            draw, draw.choice(steps.TESTS), "tested", dict.fromkeys("ab", values[-1]), 0
        )
        unused = ["tested"]
    elif draw.random() < 0.15:
        lines.append("buffer.mul_(-2)")
    inputs = _inputs(draw, ORDINARY + draw.sample(SPECIAL, draw.randint(0, 3)))
    if draw.random() < 0.2:
        inputs[draw.randrange(2)][draw.randrange(4), draw.randrange(4)] = torch.nan
    return lines, [draw.choice(steps.VIEWS).format(v) for v in unused], inputs


def _sandwich(draw, idioms, _masked):
    """One idiom amid other maths, on inputs that are harmless but for one element."""
    lines = _filled(draw, draw.choice(steps.BEFORE), "p", {"a": "x"}, 0)
    lines += _filled(draw, draw.choice(steps.BEFORE), "q", {"a": "y"}, 0)
    lines += _filled(draw, draw.choice(idioms), "r", {"a": "p", "b": draw.choice("qqp")}, 0)
    lines += _filled(draw, draw.choice(steps.AFTER), "s", {"a": "r"}, 0)
    x, y, k, buffer = _inputs(draw, [0.25, 0.5, 0.75, 0.3])
    x[0, 1], y[0, 1] = draw.choice(
        [(0, 0), (0, 0), (-torch.inf, -torch.inf), (0, -torch.inf), (120, 0.5)]
    )
    return lines, ["s"], (x, y, k, buffer)
