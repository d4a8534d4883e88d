"""Forks two ranks, which meet in the file that the first argument names.

Each case plants a NaN on one rank, at a line that ends in a comment with its name. Both ranks must
name that line and that rank, and must still be able to make a collective afterwards.
"""

import multiprocessing
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

import fusepass
from fusepass import log
from fusepass.nonfinite import team

LINES = Path(__file__).read_text().splitlines()
PLAIN = {"fusepass.kernels": False, "fusepass.numerics": "strict"}  # so that nothing is repaired
# The block takes acos(1 - floor). That of 2 is NaN, and that of 1 has an infinite slope.
FLOORS = {"forward": -1.0, "backward": 0.0, None: 1.0}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x, floor):
        h = self.up(x)  # up
        h = h + torch.acos(1 - (h * 0 + floor))  # acos
        return x + self.down(h)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block, self.head = nn.Linear(4, 4), Block(), nn.Linear(4, 6)

    def forward(self, x, floor):
        return self.head(self.block(self.first(x), floor)).clone()


def built(kind, **fsdp):
    torch.manual_seed(0)
    model = Model()
    mesh = init_device_mesh(
        "cpu",
        (1, 2) if kind == "both" else (2,),
        mesh_dim_names=None if kind != "both" else ("dp", "tp"),
    )
    split = mesh["tp"] if kind == "both" else mesh
    if kind != "fsdp":
        plan = {
            "block.up": ColwiseParallel(use_local_output=False),
            "block.down": RowwiseParallel(),
            "head": ColwiseParallel(use_local_output=False),
        }
        parallelize_module(model, split, plan)
    if kind != "tp":
        for unit in (model.block, model):
            fully_shard(
                unit,
                mesh=mesh["dp"] if kind == "both" else mesh,
                reshard_after_forward=True,
                **fsdp,
            )
    return model, split


def forward(kind, model, mesh, fault=None, rank=1, x=None):
    floor = torch.ones(8 if kind == "fsdp" else 4)
    floor[2] = FLOORS[fault if dist.get_rank() == rank else None]
    floor = floor if kind == "fsdp" else DTensor.from_local(floor, mesh, [Shard(0)])
    return model(torch.linspace(-1, 1, 12).view(3, 4) if x is None else x, floor)


def backward(kind, *args, **kwargs):
    logits = forward(kind, *args, **kwargs)
    with nullcontext() if kind == "fsdp" else loss_parallel():
        F.cross_entropy(logits, torch.tensor([0, 5, 2])).backward()


def train(kind, model, mesh, fault=None, rank=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for planted in (None, fault):
        optimizer.zero_grad()
        backward(kind, model, mesh, planted, rank)
        optimizer.step()


def failure(run, watch=fusepass.watch):
    with pytest.raises(fusepass.NonFiniteError) as caught, watch():
        run()
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total == 2
    return caught.value.origin


def expect(origin, mark, phase, *ranks):
    line = next(i + 1 for i, text in enumerate(LINES) if text.endswith(f"# {mark}"))
    assert (origin.file, origin.line, origin.phase, origin.ranks) == (
        __file__,
        line,
        phase,
        ranks,
    ), origin


def eager_scripts():
    for kind in ("fsdp", "tp", "both"):
        for phase, rank in [("forward", 1), ("backward", 0)][kind == "both" :]:
            model, mesh = built(kind)
            origin = failure(partial(train, kind, model, mesh, phase, rank))
            expect(origin, "acos", phase, rank)
            assert origin.step == 2
            assert all(
                getattr(x, "to_local", x.detach)().isfinite().all() for x in model.parameters()
            )


def compiled_models():
    for kind in ("fsdp", "tp"):
        for phase in ("forward", "backward"):
            model, mesh = built(kind)
            model.block.compile(backend="fusepass", options=PLAIN)
            expect(failure(partial(train, kind, model, mesh, phase)), "acos", phase, 1)


def the_option_in_one_graph():
    for kind in ("fsdp", "tp"):
        for phase in ("forward", "backward"):
            model, mesh = built(kind)
            model.block.compile(backend="fusepass", options=PLAIN | {"fusepass.watch": "raise"})
            origin = failure(partial(train, kind, model, mesh, phase), nullcontext)
            expect(origin, "acos", phase, 1)


def inference():
    model, mesh = built("tp")
    with torch.no_grad():
        origin = failure(lambda: forward("tp", model, mesh, "forward").sum())
    expect(origin, "acos", "forward", 1)


def a_shard_that_was_loaded_with_nan():
    model, mesh = built("fsdp")
    if dist.get_rank() == 1:
        model.block.up.weight.detach().to_local()[1, 1] = torch.nan
    origin = failure(lambda: train("fsdp", model, mesh))
    expect(origin, "up", "forward", 1)
    assert "up.weight came in with NaN" in origin.reason, origin


def an_infinity_that_is_sent_on_purpose():
    mesh = init_device_mesh("cpu", (2,))

    def bounds(x):
        return x.masked_fill(x > 0, torch.inf).full_tensor()

    x = DTensor.from_local(torch.full([2], float(dist.get_rank())), mesh, [Shard(0)])
    watched = torch.compile(bounds, backend="fusepass", options=PLAIN | {"fusepass.watch": "raise"})
    assert watched(x).tolist() == [0, 0, torch.inf, torch.inf]


def a_healthy_run_is_unchanged():
    for kind in ("fsdp", "tp"):
        runs = []
        for watch in (nullcontext, fusepass.watch):
            model, mesh = built(kind)
            with torch.profiler.profile() as profile, watch():
                train(kind, model, mesh)
            collectives = [x.name for x in profile.events() if x.name.startswith("c10d::")]
            weights = [getattr(x, "to_local", x.detach)().tolist() for x in model.parameters()]
            runs.append((collectives, weights))
        assert runs[0] == runs[1] and runs[0][0]


def a_batch_that_is_skipped_or_accumulated():
    model, mesh = built("fsdp", mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    with fusepass.watch():
        backward("fsdp", model, mesh, "backward")
        train("fsdp", model, mesh)

    def accumulate():
        model.zero_grad()
        for fault, is_last in ((None, False), ("backward", False), (None, False), (None, True)):
            model.set_requires_gradient_sync(is_last)
            backward("fsdp", model, mesh, fault)
        torch.optim.SGD(model.parameters()).step()

    expect(failure(accumulate), "acos", "backward", 1)


def a_masked_nan_on_the_other_rank_is_not_blamed():
    mesh = init_device_mesh("cpu", (2,))
    weight = nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Shard(0)]))
    signs = [[-1.0, 1.0], [1.0, -1.0]][dist.get_rank()]

    def step():
        root = DTensor.from_local(torch.tensor(signs), mesh, [Shard(0)]).sqrt()  # masked
        (
            weight.full_tensor() * root.full_tensor().index_fill(0, torch.tensor(0), 1)
        ).sum().backward()
        torch.optim.SGD([weight]).step()

    expect(failure(step), "masked", "forward", 1)


def one_rank_cannot_replay():
    model, mesh = built("fsdp")
    x = torch.ones(3, 4)

    def step():
        backward("fsdp", model, mesh, "backward", x=x)
        if dist.get_rank() == 1:
            torch.autograd.graph.increment_version(x)
        torch.optim.SGD(model.parameters()).step()

    origin = failure(step)
    assert (origin.line, origin.ranks) == (0, ())
    assert "on rank 1, an input has been overwritten" in origin.reason, origin


def warnings_let_the_run_go_on():
    model, mesh = built("tp")
    with warnings.catch_warnings(record=True) as caught, fusepass.watch("warn"):
        warnings.simplefilter("always")
        train("tp", model, mesh, "backward")
        train("tp", model, mesh)
    texts = [str(x.message) for x in caught if "NaN or inf" in str(x.message)]
    assert len(texts) == 1 and "acos, in the backward of step 2 on rank 1" in texts[0], texts


def only_one_rank_is_watched():
    """This comes last, since the ranks never meet again."""
    team.PATIENCE = timedelta(seconds=0.2)
    model, mesh = built("fsdp")
    if dist.get_rank():
        train("fsdp", model, mesh)
        return
    with pytest.warns(match="each rank is watched alone"), fusepass.watch():
        train("fsdp", model, mesh)


def another_rank_has_no_targets():
    def step(phase):
        model, mesh = built("fsdp")
        labels = torch.tensor([0, 5, 2] if dist.get_rank() else [-100] * 3)
        F.cross_entropy(forward("fsdp", model, mesh, phase), labels).backward()
        torch.optim.SGD(model.parameters(), lr=0.1, foreach=False).step()

    for phase in ("forward", "backward"):
        expect(failure(partial(step, phase)), "acos", phase, 1)


def under_ddp_a_rank_with_no_targets_is_not_blamed():
    model = nn.parallel.DistributedDataParallel(Model())
    labels = torch.tensor([0, 5, 2] if dist.get_rank() else [-100] * 3)
    with pytest.warns(RuntimeWarning, match="acos" if dist.get_rank() else "from another rank"):
        with fusepass.watch("warn"):
            F.cross_entropy(forward("fsdp", model, None, "forward"), labels).backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    log._warned.clear()  # A later case expects the warning about the same line.


def a_collective_writes_through_an_alias():
    def step(alias):
        model, rank = fully_shard(nn.Linear(4, 4)), dist.get_rank()
        mask = torch.ones(3, 1) * rank
        each = (model(torch.ones(3, 4)).square() * (1 - rank)).sqrt()  # root
        count = mask.sum()
        dist.all_reduce(alias(count))
        dist.all_gather([torch.empty(3, 4), torch.empty(3, 4)], each.detach())
        loss = (each * mask).sum() / count
        dist.all_reduce(alias(loss).detach())
        loss.backward()
        torch.optim.SGD(model.parameters()).step()

    for alias in (lambda x: x.data, torch.detach, lambda x: x.view(1)):
        expect(failure(partial(step, alias)), "root", "backward", 1)


def a_reduction_drops_the_other_ranks_infinity():
    def step(reduce):
        mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
        x = nn.Parameter(DTensor.from_local(torch.full((1, 1), 200.0 * rank), mesh, [Shard(0)]))
        harmless = x.detach().log()
        terms = harmless + (x.exp() if reduce == "amax" else (1 - x).sqrt())  # term
        getattr(terms, reduce)(0).exp().sum().backward()
        torch.optim.SGD([x]).step()

    for reduce in ("amax", "sum"):
        expect(failure(partial(step, reduce)), "term", "forward", 1)


CASES = [
    a_reduction_drops_the_other_ranks_infinity,
    a_collective_writes_through_an_alias,
    under_ddp_a_rank_with_no_targets_is_not_blamed,
    another_rank_has_no_targets,
    eager_scripts,
    compiled_models,
    the_option_in_one_graph,
    inference,
    a_shard_that_was_loaded_with_nan,
    an_infinity_that_is_sent_on_purpose,
    a_healthy_run_is_unchanged,
    a_batch_that_is_skipped_or_accumulated,
    a_masked_nan_on_the_other_rank_is_not_blamed,
    one_rank_cannot_replay,
    warnings_let_the_run_go_on,
    only_one_rank_is_watched,
]


def main(rank):
    torch.set_num_threads(1)
    team.PATIENCE = timedelta(seconds=60)
    store = dist.FileStore(sys.argv[1], 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    for case in CASES:
        if case.__name__ in sys.argv[2:] or not sys.argv[2:]:
            case()
            print(f"{case.__name__} passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    workers = [
        multiprocessing.get_context("fork").Process(target=main, args=[i], daemon=True)
        for i in (0, 1)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(timeout=120)
    sys.exit(any(worker.exitcode != 0 for worker in workers))
