# ruff: noqa: E501
"""Random training scripts. Under the watch a healthy one must give the same bits, and one with a
planted NaN must be stopped at that line, with its weights still finite.

From tests/: python -m oracle --watch FIRST COUNT
"""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusepass
from oracle.sequences import Reversing

# Each takes v, of 6 x 4, to another. `state` lives across steps.
HARMLESS = """
v = first(v)
v = second(v).tanh()
v = norm(v)
v = F.dropout(v, 0.3)
v = v + torch.randn(6, 4, generator=generator)
v = v.masked_fill(v < v.mean(-1, keepdim=True) - 1e-3, -torch.inf).softmax(-1)
v = torch.where(v > 0.3, (v.detach() - 0.3).log(), v).tanh()
v = torch.cat([v, v.detach() * torch.nan], 1)[:, :4]
v = v + (v.detach() / 0 * 0).nan_to_num(0)
v = v.clone(); v[:, 1] = 0.5; v.t()[2].mul_(2)
v = F.relu(v + 1, inplace=True) - 1
v = checkpoint(second, v, use_reentrant=False)
v = v + checkpoint(lambda h: F.dropout(second(h), 0.1), first(v), use_reentrant=True)
v = v + state["h"].tanh(); state["h"] = v.detach()
v = v + buffer; buffer.mul_(0.5).add_(v.detach().nan_to_num().tanh())
v = Reversing.apply(v)
v = v * random.choice([1, 2]) + len(state)
v = v + torch.from_numpy((v.detach() * 0).nan_to_num().numpy() + 1)
with torch.no_grad(): t = second(v.nan_to_num(0, 0, 0))|v = v + t
with torch.autocast("cpu", torch.bfloat16): t = second(v)|v = t.float()
v = sum(part.sin() for part in v.unbind(0)) + v
out = torch.empty(6, 4); out[:3] = v[:3]; out[3:] = v[3:]; v = out
values = torch.rand(6, 4).numpy(); v = v + torch.from_numpy(values).sqrt(); values[:] = -1
v = torch.as_tensor(v, dtype=torch.float64).float()
with torch.no_grad(): unused.weight[0].zero_(); unused.bias.view(2, 2).mul_(0.5)
metric = v.detach()[:0].mean()
""".strip().split("\n")
# `one` is 0 everywhere, but for one element in one step.
PLANTED = """
v = v + (v * 0 + 1 - 2 * one).sqrt()
v = v * (1 - one) / (1 - one)
v = v + (v * 0 + one * 200).exp().sin()
v = v + (v.square() * (1 - one) + 1 - one).sqrt()
v = v + torch.tensor([(1 - 2 * x).log() for x in one.flatten()]).view(6, 4)
v = v.clone(); v.add_((1 - 2 * one).log_())
""".strip().split("\n")
UPDATES = [
    "optimizer.step()|optimizer.zero_grad()",
    "nn.utils.clip_grad_norm_(weights, 1)|optimizer.step()|optimizer.zero_grad(set_to_none=False)",
    "if step % 2: optimizer.step(); optimizer.zero_grad()",
    "for p in [p for p in weights if p.grad is not None]: p.data -= 0.01 * p.grad; p.grad = None",
]


@dataclass
class Script:
    seed: int
    lines: list[str]
    planted: int | None  # its line, from 1

    def __str__(self):
        return "\n".join([f"seed {self.seed}, planted at {self.planted}:", *self.lines])


def generate(seed):
    draw = random.Random(seed)
    before, after = (draw.choices(HARMLESS, k=draw.randint(0, 4)) for _ in range(2))
    # No mask is made from a NaN, or the NaN would be what it hides.
    after = [
        line for line in after if not any(word in line for word in ("where", "] = 0.5", "relu"))
    ]
    start = [
        "v = first(torch.randn(6, 4))",
        f"one = (torch.arange(24).view(6, 4) == {draw.randrange(24)}) * float(step == {draw.randrange(4)})",
    ]
    head = "|".join([*start, *before]).split("|")
    middle = [draw.choice(PLANTED)] if seed % 3 else []
    tail = "|".join([*after, "v.square().mean().backward()", draw.choice(UPDATES)]).split("|")
    lines = ["for step in range(4):", *("    " + line for line in (*head, *middle, *tail))]
    return Script(seed, lines, len(head) + 2 if middle else None)


def _run(script, scope):
    torch.manual_seed(script.seed), random.seed(script.seed)
    modules = {"first": nn.Linear(4, 4), "second": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)}
    weights = [p for module in modules.values() for p in module.parameters()]
    scope |= modules | {"weights": weights, "optimizer": torch.optim.Adam(weights, 0.01)}
    scope |= {"state": {"h": torch.zeros(6, 4)}, "buffer": torch.zeros(6, 4), "random": random}
    scope |= {"generator": torch.Generator().manual_seed(1), "Reversing": Reversing}
    scope |= {"unused": nn.Linear(4, 4)}
    scope |= {"torch": torch, "F": F, "nn": nn, "checkpoint": checkpoint}
    exec(compile("\n".join(script.lines), f"script{script.seed}.py", "exec"), scope)
    return [*weights, *modules["norm"].buffers(), scope["buffer"], torch.rand(2)]


def breach(script):
    plain, scope = {}, {}
    want = _run(script, plain)
    try:
        with fusepass.watch():
            got = _run(script, scope)
    except fusepass.NonFiniteError as error:
        if not all(p.isfinite().all() for p in scope["weights"]):
            return "it was stopped too late"
        return None if error.origin.line == script.planted else str(error)
    if script.planted and not all(p.isfinite().all() for p in plain["weights"]):
        return "it was not stopped"
    is_same = all(torch.equal(a, b) for a, b in zip(got, want, strict=True))
    return None if is_same else "the watch changed a result"
