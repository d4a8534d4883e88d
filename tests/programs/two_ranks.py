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


def entropy(p):
    return p * p.log()


p = distribute_tensor(batch.abs(), mesh, [Shard(0)])
assert "DTensor" in fusepass.explain(entropy)(p).misses[0].reason
got = torch.compile(entropy, backend=fusepass.backend)(p)
compare("DTensor", got.full_tensor(), entropy(batch.abs()))
dist.destroy_process_group()
