"""One unedited loss under eager, Inductor and fusepass: who gets NaN, and who is faster."""

import statistics
import time

import torch

import fusepass


def loss(p, q):
    return -(p * torch.where(p == 0, 0, torch.log(q))).sum(-1)


def milliseconds(fn, *args):
    start = time.perf_counter()
    fn(*args)
    return (time.perf_counter() - start) * 1e3


torch.manual_seed(0)
torch.set_num_threads(1)
support = torch.rand(1024, 1024) > 0.1
p, q = (torch.rand(1024, 1024).add(0.01) * support for _ in range(2))
contenders = {
    "eager": loss,
    "Inductor": torch.compile(loss),
    "fusepass": torch.compile(loss, backend=fusepass.backend),
}

print("Compiling. The first run takes about a minute.\n", flush=True)
broken = {}
for name, fn in contenders.items():
    leaf = q.clone().requires_grad_()
    fn(p, leaf).sum().backward()
    broken[name] = int(leaf.grad.isnan().sum())
    torch.testing.assert_close(fn(p, q), loss(p, q))

rounds = [{name: milliseconds(fn, p, q) for name, fn in contenders.items()} for _ in range(100)]
print(f"{'':10}{'NaN gradients':>14}{'forward, ms':>14}")
for name in contenders:
    print(f"{name:10}{broken[name]:14}{statistics.median(r[name] for r in rounds):14.2f}")

print(f"\n{fusepass.explain(loss)(p, q.requires_grad_())}")
