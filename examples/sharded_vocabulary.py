"""torchrun --standalone --nproc-per-node 2 examples/sharded_vocabulary.py"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
head = torch.nn.Linear(64, 32001)
parallelize_module(head, mesh, ColwiseParallel(output_layouts=Shard(-1), use_local_output=False))


@torch.compile(backend="fusepass")
def loss_of(hidden, labels):
    logits = head(hidden)
    return F.cross_entropy(logits, labels) + 1e-3 * logits.logsumexp(-1).square().mean()


hidden = torch.randn(1024, 64, requires_grad=True)
labels = DTensor.from_local(torch.randint(32001, (1024,)), mesh, [Replicate()])
loss = loss_of(hidden, labels).full_tensor()
loss.backward()
if dist.get_rank() == 0:
    print(f"loss {loss.item():.3f}, on {len(head.weight.grad.to_local())} of 32001 words")
dist.destroy_process_group()
