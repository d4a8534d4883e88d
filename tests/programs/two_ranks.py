"""Run under torchrun. Each wrapper must give the gradients of one process on the whole batch."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import fusepass


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, x):
        h = self.layer(x)
        return torch.where(h > 0, h.sqrt(), 0).mean()


def compare(name, got, want):
    torch.testing.assert_close(got, want)
    print(f"{name} agrees", flush=True)


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
model, batch = Model(), torch.randn(6, 8)
mine = batch.chunk(2)[dist.get_rank()].clone()
assert torch.autograd.grad(model(batch), model.layer.weight)[0].isnan().any()
(want,) = torch.autograd.grad(model.layer(batch).relu().sqrt().mean(), model.layer.weight)

replica = copy.deepcopy(model)
ddp = DistributedDataParallel(replica)
torch.compile(ddp, backend=fusepass.backend)(mine).backward()
compare("DDP", replica.layer.weight.grad, want)

sharded = fully_shard(copy.deepcopy(model), mesh=mesh)
torch.compile(sharded, backend=fusepass.backend)(mine).backward()
compare("FSDP2", sharded.layer.weight.grad.full_tensor(), want)


class LanguageModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = torch.nn.Linear(8, 8), torch.nn.Linear(8, 300)

    def forward(self, x, is_coupled):
        logits = self.head(self.layer(x))
        each = torch.nn.functional.cross_entropy(logits, x.argmax(1), reduction="none")
        return each.view(-1, 3).prod(1).mean() if is_coupled else each.mean()


model, options = LanguageModel(), {"fusepass.chunk_mb": 2 * 300 * 4 / 2**20}
for is_coupled in (False, True):
    want = torch.autograd.grad(model(batch, is_coupled), [model.layer.weight, model.head.weight])
    replica, sharded = copy.deepcopy(model), fully_shard(copy.deepcopy(model), mesh=mesh)
    for wrapped in (DistributedDataParallel(replica), sharded):
        with torch.profiler.profile() as profile:
            torch.compile(wrapped, backend="fusepass", options=options)(mine, is_coupled).backward()
        kernel = "fusepass::_row_backward" if is_coupled else "fusepass::_head_both"
        assert kernel in {event.name for event in profile.events()}
    compare("DDP's head", (replica.layer.weight.grad, replica.head.weight.grad), want)
    compare(
        "FSDP2's head",
        [m.weight.grad.full_tensor() for m in (sharded.layer, sharded.head)],
        list(want),
    )


deep = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(3)))
split = DistributedDataParallel(deep, bucket_cap_mb=1)  # so that Dynamo cuts the graph in pieces
watched = torch.compile(split, backend="fusepass", options={"fusepass.watch": "raise"})
for _ in range(2):
    watched(torch.ones(2, 600)).sum().backward()


def entropy(p):
    return p * p.log()


p = distribute_tensor(batch.relu(), mesh, [Shard(0)])
got = torch.compile(entropy, backend=fusepass.backend)(p)
compare("DTensor", got.full_tensor(), torch.xlogy(batch.relu(), batch.relu()))
dist.destroy_process_group()
