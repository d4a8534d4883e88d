"""Hypothesis strategies for small programs made of idioms, look-alikes and awkward plumbing.

A program is Python source over 4 x 4 tensors. Every step's result has that shape too.
"""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

# Eager's logit has another gradient at NaN in its scalar tail, hence the repeat().
# {a} and {b} are earlier values, {m} and {n} masks, {d} a dim, and {v} the step's result.
IDIOMS = """
{a} * where({a} == 0, 0, log({b}))
where({a} > 0, {a} * log({b}), 0)
{a} * log({b})
-{a} * 2 * {b}.log2()
{a} * log({b} + 1e-6)
{a} * log({a} / {b})
{a} * (log({a}) - log({b}))
{a} * log1p({b})
torch.xlogy({a}, {b})
torch.special.xlog1py({a}, {b})
torch.special.entr({a})
F.kl_div({a}, {b}, reduction="none")
F.kl_div({a}, {b}, reduction="none", log_target=True)
exp({a}) * ({a} - {b})
{a}.softmax({d}) * {b}.log_softmax({d})
({a}.softmax({d}) * {b}.log_softmax({d})).sum({d}, keepdim=True).expand(4, 4)
({a}.softmax({d}) * {a}.log_softmax(1)).mean(1).expand(4, 4)
F.kl_div({a}.log_softmax({d}), {b}.softmax(1), reduction="batchmean").expand(4, 4)
F.cross_entropy({a}, {b}.softmax({d})).expand(4, 4)
{a}.log_softmax({d}) * {m}
log({a} / (1 - {a}))
log({a}) - log(1 - {a})
log({a} / (1 - {b}))
torch.logit({a}.repeat(1, 8), 0.125)[:, :4]
(c := {a}.clamp(0.125, 0.875)).div(1 - c).log()
{a}.relu() * 3 - (-{a}).relu()
{a}.clamp(min=0) + {b} * {a}.clamp(max=0)
where({m}, {a}, 0) - 2 * where(~{m}, {a}, 0)
exp({a}) / exp({a}).sum({d}, keepdim=True)
exp({a}) / exp({a}).sum({d})
exp({a}) * {m} / (exp({a}) * {m}).sum({d}, keepdim=True)
(e := exp({a} - {a}.amax({d}, keepdim=True))) / e.sum({d}, keepdim=True)
(e := exp({a} - {a}.max().detach())) / e.sum({d}, keepdim=True)
{a} - log(exp({a}).sum({d}, keepdim=True))
{a} - {a}.logsumexp({d}, keepdim=True)
log(exp({a}).mean({d})).expand(4, 4)
log({a}.softmax({d}).t())
log(sigmoid({a}))
log(1 - sigmoid({a}))
log(1 + exp({a}))
1 / (1 + exp(-{a}))
exp({a}) / (1 + exp({a}))
log(exp({a}) + exp({b}))
log(1 - exp({a}))
log(exp({a}) - 1)
log(1 + {a})
exp({a}) - 1
where({m}, {a}.sqrt(), {b})
where({m}, {a}, {a} / {b})
where({m}, where({n}, log({a}), {b}), {b} * {a})
where({m}, {a}, {b})
{a}.masked_fill({m}, 0.5)
{a}.masked_fill({m}, -torch.inf).softmax({d})
where({m}, torch.stack([log({a}), {b}]), 0).sum(0)
where({m}[:, :1], ({a} * {a}).sum(1, keepdim=True).sqrt(), {b})
"""
PLUMBING = """
{a} + {b}
{a} * {b}[0]
{a} * {b}[1, 1]
log({a})
{a}.sqrt()
sigmoid({a})
{a}.abs()
{a}.t()
{a}.view_as({a})
{a}.detach()
{a}.double()
{a}.float()
torch.nan_to_num({a}, 0.5, 2.0, -2.0)
where({a}.isnan(), 0.25, {b})
{v} = {a}.clone(); {v}[{m}] = 0
{v} = log({a}) * 1.5; {v}.masked_fill_({m}, 1.0)
{v} = {a} * 2; t = log({v}.detach()); {v}.add_(1); {v} = {v} * t
{v} = {a} + 1; alias = {v}[0]; alias.mul_(0.5); {v} = {v} * log({b})
{v} = sigmoid({a}) * 1.0; {v}.t()[{m}] = 0.5; {v} = log({v})
{v} = sigmoid({a}); {v}.requires_grad and {v}.register_hook(lambda g: g * 2); {v} = log({v})
with torch.no_grad(): t = log({b})|{v} = {a} * t
with torch.no_grad(): {v} = where({m}, {a}, 1 - {b})
with torch.autocast("cpu", torch.bfloat16): {v} = {a} * log({b})
with torch.autocast("cpu", torch.bfloat16): t = sigmoid({a})|{v} = log(t)
"""
MASKED = """
{v} = torch.zeros_like({a}); {v}[{m}] = ({a}[{m}] * log({b}[{m}])).to({v}.dtype)
{v} = {a}.clone(); {v}[{m}] += {b}[{m}].sqrt()
{v} = {a}.clone(); {v}[{m}] = log({a}[{m}]); {v}[~{m}] *= 2
{v} = {a}.clone(); {v}[{m}] = {a}[{m}].rsqrt(); {v}[{n}] = {v}[{n}] - 1
{v} = {a}.clone(); r = {m}.any(1); {v}[r] = {a}[r] / {a}[r].sum(1, keepdim=True)
{v} = {a}.clone(); {v}[{m}] = {a}[{m}].cumsum(0)
{v} = {a}.clone(); {v}[{m}] = {a}[{m}] - {a}[{m}].mean()
{v} = {a}.clone(); {v}[{m}] = {a}[{m}.t()]
{a}.masked_scatter({m}, log({a}.masked_select({m})))
{b} + log({a}[{m}]).sum()
{b} * {a}[{m}].mean()
{b} + {a}[{m}].sum() / ({a}[{m}].numel() + 1)
{b} + {a}[{m}].flip(0).sum()
"""
STEPS = [line for text in (IDIOMS, PLUMBING, MASKED) for line in text.strip().split("\n")]
MASKS = ["(x > 0)", "(y != 0)", "(x < 0.6)", "(x > 500)"]
ORDINARY = [0.25, 0.5, 0.75, 1.5, 3.0, -0.375, -2.0]
SPECIAL = [0.0, 0.0, 1.0, -1.0, 2.0**-30, 120.0, -120.0, -torch.inf, torch.inf, torch.nan]


@dataclass(frozen=True)
class Program:
    source: str
    inputs: list[list[float]]

    def function(self):
        names = {name: getattr(torch, name) for name in "where log log1p exp sigmoid".split()}
        names |= {"torch": torch, "F": torch.nn.functional, "__name__": __name__}
        exec(self.source, names)
        return names["program"]

    def tensors(self):
        return [torch.tensor(numbers).view(4, 4) for numbers in self.inputs]


@st.composite
def programs(draw, steps=STEPS):
    # Drawn one by one, the choices would give many near copies of each program.
    random = draw(st.randoms(use_true_random=True))
    values, lines = ["x", "y"], []
    for index in range(draw(st.integers(1, 3))):
        operands, step = [*values, values[-1]], random.choice(steps)
        step = step if "{v}" in step else "{v} = " + step
        names = {"a": operands, "b": operands, "m": MASKS, "n": MASKS, "d": [0, 1]}
        chosen = {name: random.choice(options) for name, options in names.items()}
        lines += step.format(v=f"v{index}", **chosen).split("|")
        values.append(f"v{index}")
    # Every step reaches the output: an unused one would be dropped before any rule saw it.
    text = "\n".join(lines)
    unused = [v for i, v in enumerate(values[2:]) if v not in text.partition(f"v{i + 1} =")[2]]
    lines.append(f"return {' + '.join(unused)}")
    numbers = ORDINARY + random.sample(SPECIAL, random.randint(0, 3))
    inputs = [random.choices(numbers, k=16) for _ in range(2)]
    return Program("def program(x, y):\n    " + "\n    ".join(lines), inputs)
