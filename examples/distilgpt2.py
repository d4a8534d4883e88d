"""Entropy and distillation losses over distilgpt2's top-k logits, where most probabilities are 0.

pip install -e ".[examples]" && python examples/distilgpt2.py
"""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusepass

MODEL = "distilbert/distilgpt2"
TEXT = "A compiler should never change what a program means, but it may"


def top_k(logits, k):
    return logits.masked_fill(logits < logits.topk(k).values[..., -1:], -torch.inf)


def entropy(logits):
    p = top_k(logits, 50).softmax(-1)
    return -(p * torch.where(p == 0, 0, torch.log(p))).sum(-1).mean()


def distillation(logits):
    """The model teaches itself: a sharper top-20 distribution, into its own top 50."""
    teacher = (top_k(logits.detach(), 20) * 2).softmax(-1)
    return F.kl_div(top_k(logits, 50).softmax(-1).log(), teacher, reduction="batchmean")


def reference(name, logits):
    """Each loss in float64 on the top logits alone, where nothing is 0."""
    top = logits.double().topk(50).values
    lq = top.log_softmax(-1)
    if name == "entropy":
        return -(lq.exp() * lq).sum(-1).mean()
    lp = (top[..., :20].detach() * 2).log_softmax(-1)
    return (lp.exp() * (lp - lq[..., :20])).sum(-1).mean()


tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")
with torch.no_grad():
    logits = AutoModelForCausalLM.from_pretrained(MODEL)(**tokens).logits[0]
logits.requires_grad_()

print(f"{'':26}{'loss':>10}{'NaN gradients':>15}")
for loss in (entropy, distillation):
    contenders = {
        "eager": loss,
        "Inductor": torch.compile(loss),
        "fusepass": torch.compile(loss, backend=fusepass.backend),
    }
    for name, fn in contenders.items():
        value = fn(logits)
        (gradient,) = torch.autograd.grad(value, logits)
        print(f"{loss.__name__:14}{name:12}{value.item():10.5f}{int(gradient.isnan().sum()):15}")
    exact = reference(loss.__name__, logits)
    torch.testing.assert_close(value, exact.float())
    torch.testing.assert_close(gradient, torch.autograd.grad(exact, logits)[0])
print("fusepass's losses and gradients match float64.")
