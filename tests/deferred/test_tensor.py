"""Whatever else is done with deferred logits, they behave as the tensor that they stand for."""

import gc
import os
import weakref
from collections import Counter

import pytest
import torch
from oracle import sequences
from small_models import Model, T, assert_as_plain, batch, cross_entropy, deferred, is_deferred
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from fusepass._torch import storages
from fusepass.deferred import sites
from fusepass.deferred.states import state_of

pytestmark = pytest.mark.usefixtures("no_compiler")
SAMPLES = int(os.environ.get("OPINFO_SAMPLES", 1))
SHARDS = 4


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_sequences_agree_with_an_ordinary_tensor(first):
    counts = Counter()
    for sequence in map(sequences.generate, range(first, first + 30)):
        assert (found := sequences.breach(sequence, counts)) is None, f"{sequence}\n{found}"
    assert counts["stayed deferred"] > 5


def deferred_copy(x):
    """The logits of a layer whose weight is the identity."""
    layer = torch.nn.Linear(x.size(-1), x.size(-1), bias=False).requires_grad_(False)
    torch.nn.init.eye_(layer.weight)
    logits = deferred(layer, chunk_mb=1e-9)(x)
    assert is_deferred(logits)
    return logits


def outcome(op, sample, make):
    leaf = sample.input.detach().contiguous().clone().requires_grad_(op.supports_autograd)
    x = make(leaf)
    torch.manual_seed(0)
    try:
        results = tree_leaves(op(x, *sample.args, **sample.kwargs))
        roots = [r.abs().sum() for r in results if torch.is_tensor(r) and r.requires_grad]
        return results, torch.autograd.grad(roots, leaf, allow_unused=True) if roots else ()
    except Exception as error:
        return type(error)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "shard", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, SHARDS))]
)
def test_opinfo_samples_agree_with_an_ordinary_tensor(shard, monkeypatch):
    monkeypatch.setattr(sites, "lowers_the_peak", lambda *_: True)
    monkeypatch.setattr("fusepass.deferred.models.SHORTEST_ROW", 1)
    tried, wrong = 0, []
    for op in op_db[shard::SHARDS]:
        # The first give memory that is not set, and the last need the strides of their samples.
        if any(word in op.name for word in ("empty", "resize", "as_strided")):
            continue
        if not op.supports_dtype(torch.float32, "cpu"):
            continue
        samples = (s for s in op.sample_inputs("cpu", torch.float32) if is_like_logits(s.input))
        for sample, _ in zip(samples, range(SAMPLES), strict=False):
            got, want = (outcome(op, sample, make) for make in (deferred_copy, torch.clone))
            tried += 1
            try:
                assert_same(got, want)
            except AssertionError as error:
                wrong.append(f"{op.full_name} {sample.summary()}: {error}"[:400])
    assert tried > 80 and not wrong, "\n".join(wrong)


def is_like_logits(x):
    is_a_matrix = torch.is_tensor(x) and x.layout == torch.strided and x.ndim >= 2 and x.numel()
    return is_a_matrix and x.dtype == torch.float32 and x.isfinite().all()


def assert_same(got, want):
    """Where the ordinary result is not finite, ours may be repaired."""
    if isinstance(got, type) or isinstance(want, type):
        assert got is want, f"{got} for {want}"
        return
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if not torch.is_tensor(theirs):
            assert ours == theirs
            continue
        assert ours.requires_grad == theirs.requires_grad
        ours, theirs = (x.detach().to_dense() for x in (ours, theirs))
        if not theirs.isfinite().all():
            ours = ours.where(theirs.isfinite(), theirs)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_they_keep_their_values_when_the_weights_move():
    def step(model, ids, labels):
        logits = model(ids)
        cross_entropy(logits, labels).backward()
        for parameter in model.parameters():
            parameter.data -= 50 * parameter.grad
        return logits.detach().sort().values

    assert_as_plain(step, Model())


def test_a_hook_that_comes_after_the_loss_is_obeyed():
    def step(model, ids, labels):
        logits = model(ids)
        loss = cross_entropy(logits / 2, labels)
        logits.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
        return loss

    assert_as_plain(step, Model())


def changing_numbers(z):
    return torch.stack([(z.double() + k).mean() - k for k in (1e9 + i for i in range(6))])


def under_another_default_dtype(z):
    halves = (z > 0) * 0.5
    torch.set_default_dtype(torch.float64)
    try:
        return halves.sort().values.float()
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "use",
    [
        changing_numbers,
        lambda z: torch.nn.functional.binary_cross_entropy_with_logits(
            z[0, 0], torch.ones(z.size(-1)), reduction="none"
        ).mean(-1),
        under_another_default_dtype,
        lambda z: torch.func.grad(lambda x: (x * z.detach()).sum(-1).square().sum())(
            torch.ones(())
        ),
        lambda z: z.as_subclass(torch.Tensor).logsumexp(-1),
    ],
)
def test_a_rare_use_gives_eager_s_result(use):
    assert_as_plain(lambda model, ids, _: use(model(ids)), Model(), rtol=1e-4, atol=1e-4)


def test_batched_and_second_derivatives_are_eager_s():
    def step(model, ids, labels):
        each = cross_entropy(model(ids), labels, reduction="none")
        weight, tangents = model.mix.weight, torch.eye(len(each), dtype=each.dtype)[:3]
        (rows,) = torch.autograd.grad(each, weight, tangents, True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(each.mean(), weight, create_graph=True)
        return slope.square(), rows

    assert_as_plain(step, Model())


def test_a_loss_that_is_kept_after_its_backward_holds_no_copy_of_the_weight():
    gc.disable()
    try:
        ids, labels = batch()
        logits = deferred(Model())(ids)
        (layer,) = state_of(logits).recipe.expr.layers
        memory = weakref.ref(layer.weight.untyped_storage())
        loss = cross_entropy(logits, labels) + (logits - logits.logsumexp(-1, True)).exp().mean()
        del logits, layer
        loss.backward()
        assert memory() is None and loss.grad_fn is not None
    finally:
        gc.enable()


@pytest.mark.skipif(not storages._CAN_GUARD, reason="this torch cannot guard a storage")
def test_reading_the_memory_behind_torch_s_back_is_a_clear_error():
    logits = deferred(Model())(batch()[0]).detach()
    with pytest.raises(RuntimeError, match=r"deferred by fusepass.*\.data_ptr\(\)"):
        torch.utils.dlpack.to_dlpack(logits)
    logits.data_ptr()
    assert torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits)).shape[1] == T


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_change_of_shape_that_would_break_a_view_s_gradient_is_not_silent(is_whole):
    logits = deferred(Model())(batch()[0]) * 2
    if is_whole:
        logits.data_ptr()
    earlier = logits[1]
    with pytest.raises(RuntimeError, match=r"test_tensor.py:\d+: transpose_ .* Use transpose,"):
        logits.transpose_(0, 1)
    with pytest.warns(RuntimeWarning, match="unsqueeze_ changes the shape of deferred logits"):
        earlier.unsqueeze_(0)


def test_a_view_beyond_the_memory_is_eager_s_error():
    with pytest.raises(RuntimeError, match="out of bounds"):
        (deferred(Model())(batch()[0]) * 2).as_strided((2,), (1 << 20,))


@pytest.mark.parametrize("tokens", [16, 17])
def test_a_constant_row_has_no_deviation(tokens):
    logits = deferred(Model().double())(batch(tokens)[0])[0]
    assert not (logits * 0 + 0.1).std(-1).any()


def test_as_strided_warns_only_if_it_may_leave_a_view():
    logits = deferred(Model())(batch()[0])
    logits.as_strided((3, 9), (5, 1))
    logits[1].as_strided((3, 9), (5, 1))
    with pytest.warns(RuntimeWarning, match=r"test_tensor.py:\d+: as_strided may reach outside"):
        logits[1].as_strided((3, 9), (5, 1), 0)


def test_a_change_of_shape_keeps_the_hooks_of_logits_that_have_no_view():
    def step(model, ids, labels):
        logits = model(ids) / 2
        logits.register_hook(lambda gradient: gradient * 3)
        return torch.nn.functional.cross_entropy(logits.transpose_(1, 2), labels)

    assert_as_plain(step, Model())


def test_a_later_metric_hides_no_hook_from_an_earlier_loss():
    def step(model, ids, labels):
        a, b = model(ids), model(ids.flip(1))
        a.grad_fn.register_prehook(lambda gradients: (gradients[0] * 3,))
        loss = torch.nn.functional.mse_loss(a, b)
        a.sort()
        return loss, (a - b).abs().mean()

    assert_as_plain(step, Model())


def test_a_hook_on_the_layer_s_node_is_found_behind_a_write_through_a_view():
    def step(model, ids, labels):
        logits = model(ids.flatten())
        logits.grad_fn.register_prehook(lambda gradients: (gradients[0] * 3,))
        rows = logits.view(*ids.shape, -1)[:, 1:]
        rows /= 2
        return cross_entropy(rows, labels[:, 1:])

    assert_as_plain(step, Model())


def test_a_hook_inside_the_model_leaves_the_logits_deferred(made_whole):
    model = Model()
    model.mix.register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 3,))
    assert_as_plain(lambda m, ids, y: cross_entropy(m(ids) * m.mix.bias.sum(), y), model)
    assert not made_whole


@pytest.mark.parametrize("retains", [False, True])
def test_labels_that_eager_would_have_copied_may_be_overwritten(retains):
    def step(model, ids, labels):
        logits = model(ids)
        if retains:
            logits.retain_grad()
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
        labels.fill_(7)
        return loss

    assert_as_plain(step, Model())
