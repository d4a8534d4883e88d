"""A 2 x 2 mesh: FSDP2 over one dim, and a sharded vocabulary of 301 words over the other."""

import copy
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import unfused
from ranks import bytes_sent, on_ranks, whole, without_inductor
from small_models import OPTIONS, B, H, Model, T, V, batch, cross_entropy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass import log
from fusepass._torch import inductor
from fusepass.kernels.rows import aten, launching, operators


def regularised(logits, labels):
    logs = logits.log_softmax(-1)
    entropy = -(logs.exp() * logs).sum(-1).mean()
    return cross_entropy(logits, labels) + 0.1 * logits.logsumexp(-1).square().mean() - entropy


class Step:
    def __init__(self, mesh, loss, with_fsdp=True, **layouts):
        torch.manual_seed(0)
        torch.compiler.reset()
        log._warned.clear()
        operators.supervisor_for.cache_clear()
        self.mesh, self.plain = mesh, Model(loss)
        self.model = copy.deepcopy(self.plain)
        layouts = layouts or {"output_layouts": Shard(-1), "use_local_output": False}
        parallelize_module(self.model.head, mesh["words"], ColwiseParallel(**layouts))
        if with_fsdp:
            fully_shard(self.model, mesh=mesh["data"], reshard_after_forward=True)
        self.is_gathered = layouts["use_local_output"]
        self.compiled = torch.compile(self.model, backend="fusepass", options=OPTIONS)

    def arguments(self, ids, labels):
        if not self.is_gathered:
            labels = DTensor.from_local(labels, self.mesh["words"], [Replicate()], run_check=False)
        return ids, labels

    def run(self, ids, labels):
        self.model.zero_grad()
        loss = self.compiled(*self.arguments(ids, labels))
        loss.backward()
        return loss

    def check(self, *batches):
        """There is one batch for each position along the mesh's first dim."""
        own = self.mesh["data"].get_local_rank()
        got = whole(self.run(*batches[own]))
        self.plain.zero_grad()
        losses = [self.plain(*each) for each in batches]
        (sum(losses) / 2).backward()
        torch.testing.assert_close(got, losses[own])
        for ours, theirs in zip(self.model.parameters(), self.plain.parameters(), strict=True):
            torch.testing.assert_close(whole(ours.grad), theirs.grad)


def the_real_backend_with_batches_that_differ(mesh):
    """Only one pair of ranks compiles again, and one rank has no working Inductor."""
    step, (ids, labels) = Step(mesh, regularised), batch()
    failing = mock.patch.object(inductor, "compile_graph", side_effect=OSError("disk full"))
    with failing if dist.get_rank() == 3 else nullcontext(), caught() as messages:
        step.check((ids, labels), batch(19))
        step.check((ids, labels.masked_fill(ids > 30, -100)), batch(19))
    assert ["disk full" in each for each in messages] == [True] * (dist.get_rank() == 3)
    # AOTAutograd's cache does not tell ranks apart.
    assert not any("cache" in name for name in torch._dynamo.utils.counters["aot_autograd"])


def only_a_few_numbers_a_row_travel(mesh):
    for loss, context, numbers in (
        (cross_entropy, loss_parallel, 3),
        (regularised, nullcontext, 7),
    ):
        with context():
            Step(mesh, loss).check(batch(), batch(21))
            step, (ids, labels) = Step(mesh, loss, with_fsdp=False), batch()
            step.run(ids, labels)
            sent = bytes_sent(lambda: step.run(ids, labels))  # noqa: B023
        rows = B * T
        assert max(sent) == rows * H * 4, sent  # the gradient of the hidden states
        assert sum(sent) <= rows * (H * 4 + numbers * 4 + 1) + 16, sent
        assert sum(sent) < rows * V * 4 / 20


@contextmanager
def caught():
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        messages = []
        yield messages
    messages += [str(each.message) for each in found if "fusepass:" in str(each.message)]


def skewed(forward):
    def run(schedule, inputs, outputs, *known):
        failed = forward(schedule, inputs, outputs, *known)
        outputs[0].add_(0.5)
        return failed

    return run


def one_rank_fails(mesh):
    def wrong_kernel(schedule, phase, is_on_cpu):
        forward = skewed(aten.forward)
        return (
            (lambda *x: forward(schedule, *x))
            if phase == "forward"
            else unfused(schedule, phase, 1)
        )

    faults = [
        (mock.patch.object(launching, "built", side_effect=OSError("no build")), [1]),
        (mock.patch.object(launching, "built", wrong_kernel), [1]),
        (mock.patch.object(aten, "forward", skewed(aten.forward)), [0, 1]),
    ]
    for fault, ranks_that_warn in faults:
        step = Step(mesh, regularised)
        with fault if dist.get_rank() == 1 else nullcontext(), caught() as messages:
            for _ in range(2):
                step.check(batch(), batch(21))
        assert len(messages) == (dist.get_rank() in ranks_that_warn), messages


def a_bad_label_raises_on_each_rank(mesh):
    step, (ids, labels) = Step(mesh, cross_entropy, with_fsdp=False), batch()
    step.run(ids, labels)
    with pytest.raises(IndexError, match=f"Target {V} is out of bounds for {V} classes"):
        step.run(ids, labels.masked_fill(ids == ids[2, 3], V))


def the_report_says_why_not(mesh):
    step = Step(mesh, cross_entropy, False, output_layouts=Replicate(), use_local_output=True)
    report = fusepass.explain(step.model, OPTIONS)(*step.arguments(*batch()))
    assert any("use_local_output=False" in miss.hint for miss in report.misses), report

    def entropy(a, b):
        p = a @ b  # a partial sum
        return p * p.log()

    a, b = (distribute_tensor(torch.rand(4, 4), mesh["words"], [Shard(dim)]) for dim in (1, 0))
    report = fusepass.explain(entropy)(a, b)
    assert not report.rewrites and "partial sum" in report.misses[0].reason, report


def check_on_shards(mesh, fn, *given):
    """Each input comes with its placement, and the first gets a gradient."""
    torch.compiler.reset()
    log._warned.clear()
    plain = [x.double() if x.is_floating_point() else x for x, _ in given]
    spread = [distribute_tensor(x, mesh["words"], [placement]) for x, placement in given]
    found = []
    with caught() as messages:
        for run, (first, *others) in ((fn, plain), (torch.compile(fn, backend="fusepass"), spread)):
            loss = whole(run(first.requires_grad_(), *others)).sum()
            loss.backward()
            found.append([loss.double(), whole(first.grad).double()])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert not messages, messages


def picked(z, labels):
    """Eager gathers these on every rank, and a row program leaves them sharded."""
    return z.log_softmax(-1)[torch.arange(len(labels)), labels]


def regression(z, labels):
    return F.mse_loss(picked(z, labels), labels.to(z.dtype) / V)


def first_left_out(z, labels):
    logs = picked(z, labels)
    logs[0] = 0
    return logs.sum()


def first_two_tripled(z, labels):
    logs = picked(z, labels)
    logs[:2].mul_(3)
    return logs.sum()


def second_half(z, labels):
    return picked(z, labels).chunk(2)[1].sum()


def gathered_by_a_short_index(z, labels):
    return (picked(z, labels)[:, None] * torch.arange(1.0, 4)).gather(1, labels[:3, None] % 3)


def sharded_rows():
    def by_sequence(z, labels):
        return z.log_softmax(-1).gather(-1, labels[..., None]).mean(1)

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (4,), mesh_dim_names=("words",))
    z, labels = torch.randn(4, 8, V), torch.randint(V, (4, 8))
    writes = first_left_out, first_two_tripled
    for loss in (regression, *writes, second_half, gathered_by_a_short_index):
        with implicit_replication():
            check_on_shards(mesh, loss, (z[0], Shard(0)), (labels[0], Replicate()))
    check_on_shards(mesh, by_sequence, (z, Shard(1)), (labels, Shard(1)))
    rows = [distribute_tensor(x[0], mesh["words"], [Shard(0)]) for x in (z, labels)]
    summed = fusepass.explain(lambda z, y: F.cross_entropy(z, y, reduction="sum").full_tensor())
    assert not summed(*rows).misses
    check_on_shards(mesh, lambda x: x.exp().sum().log(), (z[0, :3], Shard(0)))  # One has no row.
    if torch.__version__ < "2.12":  # Its own cross_entropy fails on a rank without rows.
        return
    few_rows = [distribute_tensor(x[0, :3], mesh["words"], [Shard(0)]) for x in (z, labels)]
    report = fusepass.explain(lambda z, labels: F.cross_entropy(z, labels))(*few_rows)
    assert any("a rank holds none of" in miss.reason for miss in report.misses), report


def loss_parallel_keeps_its_own_backward(mesh):
    def with_soft_labels(z, t, labels):
        soft = (t * (z - z.logsumexp(-1, keepdim=True))).sum(-1).mean()
        return F.nll_loss(z.log_softmax(-1), labels) - soft

    def soft_labels_alone(z, t, labels):
        return -(t * z.softmax(-1).log()).sum()

    torch.manual_seed(0)
    z, t, labels = torch.randn(4, 16), torch.rand(4, 16), torch.tensor([1, 15, 7, 3])
    cases = [
        (with_soft_labels, Shard(1), loss_parallel),
        (soft_labels_alone, Replicate(), nullcontext),
    ]
    for loss, placement, around_the_forward in cases:
        given = [distribute_tensor(x, mesh["words"], [placement]) for x in (z, t)]
        compiled = torch.compile(loss, backend="fusepass", options={"fusepass.kernels": False})
        with around_the_forward():
            result = compiled(given[0].requires_grad_(), given[1], labels)
        with loss_parallel():
            result.backward()
        want = torch.func.grad(loss)(z.double(), t.double(), labels)
        torch.testing.assert_close(whole(given[0].grad), want.float())


def loss_parallel_with_its_log_softmax_outside(mesh):
    def loss_and_confidence(logs, labels):
        return F.nll_loss(logs, labels), logs.detach().softmax(-1).amax(-1)

    torch.manual_seed(0)
    z, labels = torch.randn(8, V, requires_grad=True), torch.randint(V, (8,))
    spread = distribute_tensor(z.detach(), mesh["words"], [Shard(1)]).requires_grad_()
    with loss_parallel():
        compiled = torch.compile(loss_and_confidence, backend="fusepass")
        compiled(spread.log_softmax(-1), labels)[0].backward()
    F.cross_entropy(z, labels).backward()
    torch.testing.assert_close(whole(spread.grad), z.grad)


def a_rank_gets_its_own_share_of_a_sum(mesh):
    def own_loss(hidden, weight, labels):
        return F.cross_entropy(F.linear(hidden, weight), labels, reduction="sum").to_local()

    def own_words(z, target):
        return ((z.softmax(-1) * target).sum(-1) * 2).to_local()

    def soft_loss(z, target):
        return -(target.softmax(-1) * z.log_softmax(-1)).sum()

    def from_a_checkpoint(*given):
        def loss(hidden, weight, labels):
            return F.cross_entropy(F.linear(hidden, weight), labels, reduction="sum")

        return checkpoint(loss, *given, use_reentrant=False).to_local()

    torch.manual_seed(0)
    hidden, weight, (z, target) = torch.randn(8, H), torch.randn(V, H), torch.randn(2, 8, V)
    by_rows = [(hidden, Shard(0)), (weight, Replicate()), (torch.arange(8), Shard(0))]
    cut_apart = [(z.view(2, 4, V), Shard(0)), (target.view(2, 4, V), Shard(1))]
    cases = [
        (own_loss, by_rows),
        (from_a_checkpoint, by_rows),
        (lambda z, target: soft_loss(z, target).to_local(), cut_apart),
        (own_words, [(z, Shard(1)), (target, Shard(1))]),
    ]
    for loss, inputs in cases:
        given = [distribute_tensor(x, mesh["words"], [placement]) for x, placement in inputs]
        given[0].requires_grad_()
        torch.testing.assert_close(torch.compile(loss, backend="fusepass")(*given), loss(*given))


def whole_sizes_change_while_a_part_does_not(mesh):
    def loss(hidden, weight, labels):
        return F.cross_entropy(hidden @ weight.T, labels, reduction="sum") / hidden.size(0)

    torch.manual_seed(0)
    hidden, weight, labels = torch.randn(13, H), torch.randn(600, H), torch.arange(13) * 40
    for rows, words, sizes in [
        (Replicate(), Shard(0), [(13, 600), (13, 555), (13, 520)]),
        (Shard(0), Replicate(), [(13, 600), (12, 600)]),
    ]:
        torch.compiler.reset()
        compiled = torch.compile(loss, backend="fusepass")
        for n, v in sizes:
            plain = hidden[:n], weight[:v], labels[:n]
            placed = zip(plain, (rows, words, rows), strict=True)
            given = [distribute_tensor(x, mesh["words"], [p]) for x, p in placed]
            torch.testing.assert_close(whole(compiled(*given)), loss(*plain))


def the_watch_names_the_layer_of_a_sharded_head(mesh):
    def loss(hidden, weight, labels):
        return F.cross_entropy(F.linear(hidden, weight), labels)

    weight = torch.ones(V, H).index_fill(0, torch.tensor(200), torch.nan)
    plain = (torch.ones(2, H), Replicate()), (weight, Shard(0)), (torch.arange(2), Replicate())
    given = [distribute_tensor(x, mesh["words"], [placement]) for x, placement in plain]
    with pytest.raises(fusepass.NonFiniteError) as error:
        torch.compile(loss, backend="fusepass", options={"fusepass.watch": "raise"})(*given)
    assert (error.value.origin.file, error.value.origin.op) == (__file__, "linear"), error.value


def main():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "words"))
    the_real_backend_with_batches_that_differ(mesh)
    launching.built = lambda schedule, phase, _: partial(aten.launch, schedule, phase)
    without_inductor()
    only_a_few_numbers_a_row_travel(mesh)
    one_rank_fails(mesh)
    a_bad_label_raises_on_each_rank(mesh)
    the_report_says_why_not(mesh)
    sharded_rows()
    whole_sizes_change_while_a_part_does_not(mesh)
    the_watch_names_the_layer_of_a_sharded_head(mesh)
    a_rank_gets_its_own_share_of_a_sum(mesh)
    loss_parallel_keeps_its_own_backward(mesh)
    loss_parallel_with_its_log_softmax_outside(mesh)


if __name__ == "__main__":
    on_ranks(4, main)
    print("all cases hold")
