"""Seeded losses over all pairs of two sets, held to float64.

A result may be as far from it as eight times what eager is, or what a rounding error in the sets
moves it by. Where float64 is not finite a repair may differ, but a loss with no way to discard a
NaN must keep it, in its gradients too.
"""

import random
import re
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from helpers import defined, evaluate, rewritten

COUNT, WIDTH = 260, 4
# Each {name} stands for one of that name's lines.
GRAMMAR = {
    "scores": """
        (a @ b.T)
        (scale * a @ b.T)
        (a @ a.T)
        b.mm(a.t()).t()
        torch.einsum("id,jd->ji", b, a)
        torch.cdist(a, b)
        F.cosine_similarity(a[:, None], b[None], dim=-1)
        (a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T)
        (torch.cat([a, b]) @ torch.cat([b, a]).T)[:n, n:]
        """,
    "mask": """
        torch.eye(n, dtype=torch.bool)
        (torch.eye(n) < 0.5)
        (torch.eye(n, dtype=torch.long) & labels).bool()
        (classes[:, None] == classes[None])
        (classes[:, None] != classes.flip(0))
        (classes[None] >= classes[:, None])
        (weights[:, None] > weights)
        torch.ones(n, n, dtype=torch.bool).triu(2)
        torch.ones(n, n).scatter(1, labels[:, None], 0).bool()
        (classes[: n // 2, None] == classes[None, n // 2 :]).repeat(2, 2)
        (~{mask})
        ({mask} & {mask})
        """,
    "matrix": """
        s
        s
        s
        s.T
        (s * scale)
        (s * scale.bfloat16())
        ({matrix} * 3 - weights[:, None])
        ({matrix} * weights)
        ({matrix} + {matrix})
        ({matrix} * {mask})
        torch.where({mask}, {matrix}, {matrix})
        {matrix}.masked_fill({mask}, -30.0)
        {matrix}.tril({offset})
        {matrix}.softmax({dim})
        {matrix}.log_softmax({dim})
        ({matrix} - {vector}[:, None])
        ({matrix} - {vector})
        ({matrix} - s.diagonal()[:, None])
        {function}({matrix})
        """,
    "vector": """
        {matrix}.sum({dim})
        {matrix}.mean({dim})
        {matrix}.logsumexp({dim})
        {matrix}.amax({dim})
        {matrix}.min({dim}).values
        {matrix}.topk(2, {dim}).values.sum({dim})
        {matrix}.diagonal()
        {matrix}[torch.arange(n), labels]
        {matrix}[labels, labels.roll(1)]
        {matrix}.gather(1, labels[:, None])[:, 0]
        F.cross_entropy({matrix}, labels, reduction="none")
        ((e := (a @ a.T).exp()).sum({dim}) - e.diagonal()).log()
        ((e := (20 * F.normalize(a) @ F.normalize(a).T).exp()) - e.diag() * torch.eye(n)).sum({dim})
        ((e := 1 / (1e-4 + torch.cdist(a, a).square())).sum({dim}) - e.diag())
        (2 * (g := (a @ a.T * 1e6).detach()) - g.diag()[:, None] - g.diag()).exp().mean({dim})
        (2 * (u := a.detach() * 1e3) @ u.T - (d := (u @ u.T).diag()) - d[:, None]).exp().mean({dim})
        ((1 - (s * 30).softmax({dim})) ** 1.5).sum({dim})
        (({matrix}.tanh().exp() * {mask}).sum({dim}) + 0.5).log()
        """,
    "loss": """
        {vector}.mean()
        {vector}.square().mean()
        ({vector} * weights).sum()
        {matrix}.mean()
        torch.diag({matrix}, {offset}).sum()
        {matrix}.trace()
        ({vector} - s.diag()).mean() + ({vector} * s.diag()).mean()
        F.cross_entropy({matrix}, labels)
        F.cross_entropy({matrix}, {matrix}.softmax(1).detach())
        F.binary_cross_entropy_with_logits({matrix}, {mask}.to(a.dtype))
        F.mse_loss({matrix}, {mask}.to(a.dtype), reduction="sum")
        {loss} + {loss}
        {loss} + ({copy})[:, 0].mean() + {kink}(scale * (f := s.detach()) - 1.25 * f.diag()).mean()
        {loss} + (s > s.diagonal().flip(0).flip(0)[:, None]).to(a.dtype).sum(1).mean()
        {loss} + (s - s.diagonal()[:, None]).sign().sum(1).mean()
        {loss} + (s - s.diagonal()[:, None]).abs().sqrt().detach().sum(1).mean()
        {loss} + (s - s.diagonal()[:, None]).relu().logical_not().sum(1).sum()
        {loss} + {kink}(s - {cut}[:, None]).mean()
        {loss} + {kink}((scale - 1.25) + s - s.diagonal()[:, None]).mean()
        {loss} + (s - s.diagonal()[:, None]).norm(p=0, dim=1).mean()
        {loss} + ({copy} > (a @ b.T).diagonal()[:, None]).sum(1).sum()
        {loss} + (s.argmax({dim}) == labels).sum()
        torch.where(s != (d := s.diag())[:, None], weights.diag() * 9, 0).logsumexp(1).sum() + d[0]
        (F.cosine_similarity(a[:, None], b, dim=2) > F.cosine_similarity(a, b)).float().sum(1).sum()
        """,
    "kink": "F.relu\nF.leaky_relu\nF.relu6\n(lambda x: x.sigmoid().clamp(max=0.5))",
    "cut": "s.diagonal().detach()\ntorch.no_grad()(lambda: s.diag())()",
    "copy": """
        b @ a.T
        (2 * b @ a.T) / 2
        a @ torch.cat([b, a]).T
        F.linear(a, b)
        torch.inner(a, b)
        """,
    "dim": "0\n1\n-1",
    "offset": "0\n1\n-3",
    "function": "torch.tanh\ntorch.sigmoid\nF.softplus\nF.logsigmoid\nF.relu\ntorch.square",
}
_MAY_DISCARD = (
    r"where|fill|tri|trace|diag|labels|\[:n|max\(|min\(|topk|relu|eye|classes|weights\[:, None\] >"
)


@dataclass(frozen=True)
class PairLoss:
    seed: int
    source: str
    inputs: list

    def function(self):
        return defined(self.source, {"torch": torch, "F": F})["loss"]

    def __str__(self):
        return f"seed {self.seed}\n{self.source}"


def _drawn(draw, name, depth):
    options = [line.strip() for line in GRAMMAR[name].strip().split("\n")]
    if depth <= 0 and name in ("matrix", "mask", "loss"):
        options = [x for x in options if not re.search(rf"{{({name}|vector)}}", x)] or options
    chosen = {}

    def fill(match):
        if match[1] == "dim":  # The dims of one line agree.
            return chosen.setdefault("dim", _drawn(draw, "dim", 0))
        return _drawn(draw, match[1], depth - 1)

    return re.sub(r"{(\w+)}", fill, draw.choice(options))


def generate(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    lines = ["n = len(a)", f"s = {_drawn(draw, 'scores', 0)}", f"return {_drawn(draw, 'loss', 4)}"]
    source = "def loss(a, b, scale, weights, classes, labels):\n    " + "\n    ".join(lines)
    a, b = torch.randn(2, COUNT, WIDTH, generator=generator)
    if draw.random() < 0.15:
        draw.choice([a, b])[draw.randrange(COUNT), 0] = torch.nan
    classes, labels = (torch.randint(n, (COUNT,), generator=generator) for n in (9, COUNT))
    weights = torch.rand(COUNT, generator=generator) + 0.5
    return PairLoss(seed, source, [a, b, torch.tensor(1.25), weights, classes + 2**40, labels])


def _moved(inputs, seed):
    noise = torch.rand(2, COUNT, WIDTH, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    sets = (x.double() * (1 + own.double() * 2**-22) for x, own in zip(inputs, noise, strict=False))
    return [*sets, *inputs[2:]]


def breach(loss, fired):
    fn = loss.function()
    compiled, record = rewritten(fn, loss.seed % 8 == 0, chunk_mb=0.1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fusepass")
        got = evaluate(compiled, loss.inputs)
    fired.update(record.rules)
    eager, exact = evaluate(fn, loss.inputs), evaluate(fn, loss.inputs, torch.float64)
    others = [eager, *(evaluate(fn, _moved(loss.inputs, s), torch.float64) for s in range(3))]
    for index, (ours, truth) in enumerate(zip(got, exact, strict=True)):
        known = truth.isfinite()
        distances = [(x - truth)[known].norm() for x in (ours, *(each[index] for each in others))]
        if not distances[0] <= 8 * max(distances[1:]) + 1e-5 * truth[known].norm():
            return (
                f"result {index}, of size {truth[known].norm():.3g}, is off by {distances[0]:.3g}"
            )
        must_keep = exact[0].isnan() and not re.search(_MAY_DISCARD, loss.source.partition(":")[2])
        if must_keep and not known.all() and ours.isfinite().all():
            return f"result {index} hides a NaN"
    return None
