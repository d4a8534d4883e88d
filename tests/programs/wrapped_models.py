"""Under DDP and FSDP2, logits stay deferred, and gradients are those of one plain process."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import unfused
from ranks import on_ranks, whole, without_inductor
from small_models import Model, batch, compiled, cross_entropy, deferred, with_loss
from torch._dynamo.utils import counters
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass.deferred.sites import Site
from fusepass.kernels.rows import launching

HALVES = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)


def fsdp(model, units="mix", **settings):
    for name in units.split():
        fully_shard(getattr(model, name), **settings)
    return fully_shard(model, **settings)


# Each has its wrapper, the model's arguments, and the error that its dtype allows.
CASES = {
    "DDP": (DDP, {}, 1e-5),
    "DDP, unused": (partial(DDP, find_unused_parameters=True), {"finish": with_loss}, 1e-5),
    "DDP, unused and tied": (partial(DDP, find_unused_parameters=True), {"layer": F.linear}, 1e-5),
    "DDP, static": (partial(DDP, static_graph=True), {}, 1e-5),
    "FSDP2": (partial(fsdp, reshard_after_forward=True), {}, 1e-5),
    "FSDP2, inside": (partial(fsdp, reshard_after_forward=True), {"finish": with_loss}, 1e-5),
    "FSDP2, tied": (partial(fsdp, reshard_after_forward=True), {"layer": F.linear}, 1e-5),
    "FSDP2, a unit for the head": (partial(fsdp, units="embed mix head"), {}, 1e-5),
    "FSDP2, halves": (partial(fsdp, units="", mp_policy=HALVES), {}, 2e-2),
}


def loss_of(output, labels):
    logits, loss = output if isinstance(output, tuple) else (output, cross_entropy(output, labels))
    return loss + 0.1 * logits.logsumexp(-1).square().mean()


def without_sync(wrapped, is_last):
    if isinstance(wrapped, DDP):
        return nullcontext() if is_last or wrapped.static_graph else wrapped.no_sync()
    wrapped.set_requires_gradient_sync(is_last)
    return nullcontext()


def check(name, defer, made_whole):
    wrap, arguments, tolerance = CASES[name]
    torch.manual_seed(0)
    torch.compiler.reset()
    plain = Model(**arguments)
    if "unused" in name:
        plain.spare = torch.nn.Linear(2, 2)
    model = copy.deepcopy(plain)
    wrapped = wrap(model)
    run = defer(wrapped)
    batches = [[batch(tokens), batch(tokens + 2)] for tokens in (16, 21)]  # for each rank
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (plain, model)]
    # Its Dynamo will not trace a weight that holds an unreduced gradient of a wider dtype.
    always_syncs = "halves" in name and defer is compiled and torch.__version__ >= "2.16.0a0"
    for _ in range(2):
        for ids, labels in batches[0] + batches[1]:
            (loss_of(plain(ids, labels), labels) / 2).backward()
        for i, (ids, labels) in enumerate(batches[dist.get_rank()]):
            with without_sync(wrapped, is_last=i == 1 or always_syncs):
                output = run(ids, labels)
                assert (
                    type(output[0] if isinstance(output, tuple) else output) is not torch.Tensor
                ), (name, defer)
                loss_of(output, labels).backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None), name
            if theirs.grad is not None:
                error = (whole(ours.grad) - theirs.grad).norm() / theirs.grad.norm()
                assert error < tolerance, (name, error)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert not made_whole, (name, made_whole)


def a_hook_still_sees_the_gradient(wrap):
    torch.manual_seed(0)
    plain, (ids, labels), seen = Model(), batch(), []
    for model in (deferred(wrap(copy.deepcopy(plain))), plain):
        logits = model(ids)
        logits.register_hook(seen.append)
        cross_entropy(logits, labels).backward()
    torch.testing.assert_close(*seen)


class Cut(torch.nn.Module):
    """Each layer fills a bucket, so DDP cuts the graph between them."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(512, 512), torch.nn.Linear(512, 512)

    def forward(self, x):
        entropy, weight = (x * x.log()).sum(-1), torch.exp(x[:, :1] * -220)
        out = self.second(self.first(x)).square()
        return out.sum(-1) * entropy.nan_to_num(), (weight * (out + x[:, :1] * 220).exp()).sum(-1)


def a_piece_of_a_graph_knows_of_the_others():
    torch.manual_seed(0)
    model, x = Cut(), torch.full((1, 512), 0.5).index_fill(1, torch.tensor(9), 0)
    got = torch.compile(DDP(copy.deepcopy(model)), backend="fusepass")(x)
    torch.testing.assert_close(got, [y.float() for y in model.double()(x.double())])


class TestedLater(Cut):
    def forward(self, x, weights):
        entropy = (x * x.log()).sum(-1)
        zero = self.second(self.first(x)).sum() * 0
        tested = checkpoint(lambda e: torch.where(e.isnan(), 7.0, e), entropy, use_reentrant=False)
        return tested + zero


class WrittenBefore(Cut):
    def forward(self, x, weights):
        weights.exp_()
        zero = self.second(self.first(x)).sum() * 0
        return (weights * (torch.tensor([200.0, 0]) + zero).exp()).sum().log()


def a_piece_knows_of_later_bodies_and_earlier_writes():
    x = torch.full((1, 512), 0.5).index_fill(1, torch.tensor(9), 0)
    for model in (TestedLater(), WrittenBefore(), BufferTestedLater(), InfinityBuiltBefore()):
        want = model(x, torch.tensor([-200.0, 0]))
        got = torch.compile(DDP(model), backend="fusepass")(x, torch.tensor([-200.0, 0]))
        torch.testing.assert_close(got, want, equal_nan=True)


class BufferTestedLater(Cut):
    def forward(self, x, weights):
        weights.copy_((x * x.log()).sum(-1))
        return torch.where(weights.isnan(), 7.0, self.second(self.first(x)).sum() * 0)


class InfinityBuiltBefore(Cut):
    def forward(self, x, weights):
        best = torch.full_like(weights, torch.inf)
        zero = self.second(self.first(x)).sum() * 0
        return torch.where((x * x.log()).sum(-1) < best, zero, 7.0)


class Padded(Cut):
    def forward(self, x, is_real):
        logits = self.second(self.first(x))
        return torch.where(is_real, logits.logsumexp(-1), 0).sum()


def a_mask_in_the_loss_keeps_a_nan_from_every_piece():
    torch.manual_seed(0)
    model, x, is_real = Padded(), torch.randn(3, 512), torch.tensor([True, False, True])
    ours = DDP(copy.deepcopy(model))
    counters["aot_autograd"].clear()
    torch.compile(ours, backend="fusepass")(
        x.where(is_real[:, None], torch.nan), is_real
    ).backward()
    assert counters["aot_autograd"]["total"] == 2  # The all-reduce can still overlap.
    model(x, is_real).backward()
    torch.testing.assert_close(ours.module.first.weight.grad, model.first.weight.grad)


class Deep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(20))

    def forward(self, x):
        x = self.layers[0](x).log()
        for layer in self.layers[1:]:
            x = layer(x)
        return x


def the_watch_follows_a_nan_over_all_cuts():
    options = {"fusepass.watch": "raise", "fusepass.kernels": False}
    model = torch.compile(DDP(Deep(), bucket_cap_mb=1), backend="fusepass", options=options)
    with pytest.raises(fusepass.NonFiniteError) as caught, torch.no_grad():
        model(torch.randn(2, 512))
    assert caught.value.origin.op == "log", caught.value


def main():
    made_whole, launching.built = [], unfused
    Site.report_whole = lambda *arguments: made_whole.append(arguments[-1])
    without_inductor()
    a_piece_of_a_graph_knows_of_the_others()
    a_piece_knows_of_later_bodies_and_earlier_writes()
    a_mask_in_the_loss_keeps_a_nan_from_every_piece()
    the_watch_follows_a_nan_over_all_cuts()
    for name in CASES:
        # Dynamo compiles no nn.Linear that is a unit of its own.
        for defer in [deferred] if "head" in name else [deferred, compiled]:
            check(name, defer, made_whole)
    for name in ("DDP, static", "FSDP2"):
        a_hook_still_sees_the_gradient(CASES[name][0])


if __name__ == "__main__":
    on_ranks(2, main)
    print("all cases hold")
