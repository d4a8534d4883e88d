"""The liveness analysis against autograd, and the repairs that it carries through each call."""

import pytest
import torch
import torch.nn.functional as F
from helpers import NAN, assert_matches, evaluate, rewritten
from torch.fx import GraphModule

from fusepass.graph.dims import operands_of
from fusepass.graph.liveness import Live, Liveness, long_dims
from fusepass.graph.view import View

SHAPE = (3, 4, 7)
INDEX = torch.tensor([2, 0, 2])
KERNEL, MATRIX = torch.rand(2, 4, 3) + 0.5, torch.rand(7, 5) + 0.5

# For these, a mask that varies along every dim comes back exactly.
EXACT = {
    "broadcast": lambda x: x[:, :1].expand(SHAPE),
    "sum": lambda x: x.sum((0, 2)),
    "mean": lambda x: x.mean(1, keepdim=True),
    "softmax": lambda x: x.softmax(1),
    "cumsum": lambda x: x.cumsum(1),
    "flip": lambda x: x.flip(0, 2),
    "roll": lambda x: x.roll((1, -2), (1, 2)),
    "roll_flat": lambda x: torch.roll(x, shifts=5),
    "sort": lambda x: x.sort(1, descending=True).values,
    "reshape": lambda x: x.reshape(6, 2, 7),
    "permute": lambda x: x.movedim(0, -1),
    "slice": lambda x: x[1:, None, ::2, 3],
    "narrow": lambda x: x.narrow(-1, 2, 3),
    "chunk": lambda x: x.chunk(2, 1)[1],
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "index": lambda x: x[:, INDEX],
    "indices_apart": lambda x: x[INDEX, :, INDEX],
    "ranges": lambda x: x[:, range(3), range(2, -1, -1)],
    "select_by_axis": lambda x: x.select(axis=2, index=1),
    "index_select": lambda x: x.index_select(2, INDEX),
    "gather": lambda x: x.gather(1, INDEX[:, None, None].expand(3, 2, 7)),
    "cat": lambda x: torch.cat([x.new_ones(3, 2, 7), x], 1),
    "stack": lambda x: torch.stack([x.new_ones(SHAPE), x], 1),
    "avg_pool": lambda x: F.avg_pool1d(x, 2, 3, 1, ceil_mode=True),
    "avg_pool2d": lambda x: F.avg_pool2d(x, (2, 3)),
    "conv": lambda x: F.conv1d(x, KERNEL, stride=2, padding=1, dilation=2),
    "conv_same": lambda x: F.conv1d(x, KERNEL[..., :2], padding="same"),
    "conv_unbatched": lambda x: F.conv2d(x, KERNEL.view(2, 3, 2, 2)),
    "matmul": lambda x: x @ MATRIX,
    "einsum": lambda x: torch.einsum("btk,kv->vb", x, MATRIX),
    "einsum_implicit": lambda x: torch.einsum("...k,ka", [x, MATRIX]),
    "layer_norm": lambda x: F.layer_norm(x, (4, 7)),
}
COARSE = {
    "max_pool": lambda x: F.max_pool1d(x, 3, 2),
    "adaptive_pool": lambda x: F.adaptive_avg_pool1d(x, 3),
    "grouped_conv": lambda x: F.conv1d(x, KERNEL[:, :2], groups=2),
}


def carried_back(call, x, mask):
    """(the last call's operand, the mask that the analysis gives it)"""

    def backend(gm, _):
        view, output = View(gm.graph, True, False), gm.graph.output_node()
        (node, given), liveness, view.cursor = output.args[0], Liveness(view), output
        index = next(i for i, n in enumerate(operands_of(node)) if view[n].differentiable)
        live = liveness.on_operand(Live((), lambda: given, long_dims(given)), node, index)
        output.args = ((node, operands_of(node)[index], liveness.emit(live)),)
        found.append(GraphModule(gm, gm.graph))
        return lambda *inputs: found.extend(found[0](*inputs)) or (found[1], mask)

    found = []
    torch.compile(lambda x, mask: (call(x), mask.clone()), backend=backend, fullgraph=True)(x, mask)
    return found[1:]


@pytest.mark.parametrize("name", [*EXACT, *COARSE])
def test_a_mask_covers_what_autograd_reaches(name):
    call, x = (EXACT | COARSE)[name], torch.rand(SHAPE, requires_grad=True)
    shape = call(x).shape
    for sizes in (shape, (shape[0], *[1] * (len(shape) - 1)), shape[-1:]):
        mask = torch.rand(sizes) < 2 / max(4, torch.Size(sizes).numel())
        result, operand, live = carried_back(call, x, mask)
        (slope,) = torch.autograd.grad(result, operand, mask * (1 + torch.rand(shape)))
        assert (live | (slope == 0)).all() and live.expand_as(slope).shape == slope.shape
        if name in EXACT and sizes == shape:
            assert torch.equal(live.expand_as(slope), slope != 0)


def spoiled_where_unread(loss, *others):
    """An input that is 0 wherever no result reads it, and a harmless one like it."""
    x = torch.rand(SHAPE) + 0.5
    is_read = evaluate(loss, [x, *others])[1] != 0
    assert not is_read.all()
    return [x.where(is_read, 0), *others], [x, *others]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", sorted(EXACT.keys() - {"sort", "softmax", "layer_norm"}))
def test_what_a_mask_discards_behind_a_call_sends_no_nan(name, dynamic):
    def loss(x, keep):
        return torch.where(keep, EXACT[name](x.log() + 2), 0).sum()

    keep = torch.zeros(EXACT[name](torch.ones(SHAPE)).shape, dtype=torch.bool)
    keep[(-1,) * keep.ndim] = True
    spoiled, harmless = spoiled_where_unread(loss, keep)
    if dynamic and "conv" in name:
        torch._dynamo.mark_static(KERNEL)
    assert evaluate(loss, spoiled)[1].isnan().any()
    got = evaluate(rewritten(loss, dynamic)[0], spoiled)
    assert_matches(got, evaluate(loss, harmless))


def test_a_nan_that_is_sorted_to_the_end_and_cut_off_sends_no_nan():
    def loss(x):
        return x.log().sort(-1).values[:, :2].sum() * 2

    x = torch.tensor([[2.0, NAN, 4.0, 8.0]])
    assert evaluate(rewritten(loss)[0], [x])[1].tolist() == [[0.5, 0, 0.25, 0]]


def overwritten(y, new):
    y[:, -1] = new
    return y


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "drop_last_row",
    [
        lambda y: y[:, :-1],
        lambda y: y.narrow(1, 0, 3),
        lambda y: y.split([3, 1], 1)[0],
        lambda y: y.roll(1, 1)[:, 1:],
        lambda y: y.index_select(1, INDEX),
        lambda y: F.avg_pool1d(y.mT, 3, 1)[..., 0],
        lambda y: F.max_pool1d(y.mT, 2, 1)[..., :2],
        lambda y: y.sort(-1).values[:, :-1],
        lambda y: y.index_fill(1, INDEX[:1] + 1, 0),
        lambda y: overwritten(y, 0),
        lambda y: overwritten(y, y.new_ones(5)),
    ],
)
@pytest.mark.parametrize("layer", ["linear", "conv"])
def test_a_row_that_is_dropped_after_a_layer_spares_its_weights(layer, drop_last_row, dynamic):
    def loss(x, w):
        y = F.linear(x, w) if layer == "linear" else F.conv1d(x.mT, w[..., None]).mT
        return drop_last_row(y).square().sum()

    x, w = torch.rand(SHAPE), torch.rand(5, 7)
    want = evaluate(loss, [x, w], torch.float64)
    x[:, -1] = NAN
    assert_matches(evaluate(rewritten(loss, dynamic)[0], [x, w]), want)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: x.log_softmax(-1)[range(3), range(3)],
        lambda x: F.cross_entropy(x[range(2, -1, -1)], INDEX),
        lambda x: x.log().topk(1, axis=0)[0],
        lambda x: torch.where(INDEX[:, None] == 0, F.normalize(x.log(), dim=None), 0),
    ],
)
def test_a_rare_spelling_keeps_its_live_gradients(loss, no_row_kernels):
    x = torch.rand(3, 256) + 0.5
    assert_matches(evaluate(rewritten(loss, check=False)[0], [x]), evaluate(loss, [x]))


def attention(x, w, padding, keep):
    y = x.sigmoid() @ w
    causal = torch.ones(2, 2, dtype=torch.bool).tril()
    scores = (w.expand(2, 1) @ w.expand(1, 2) * 0).masked_fill(~causal, -torch.inf) + padding
    return (scores.type_as(y).softmax(-1) @ y * keep[:, None]).sum(-1)


@pytest.mark.parametrize("padding", [[-1e9, 0.0], [-10000.0, -9999.5]])
@pytest.mark.parametrize("element", [NAN, -torch.inf])
def test_a_key_with_a_low_bias_is_live_if_no_other_is_far_higher(padding, element):
    x, keep = torch.tensor([[element], [2.0]]), torch.tensor([padding[1] == 0, padding[1] != 0])

    def loss(x, w, keep):
        return attention(x, w, bias, keep)

    bias, inputs = torch.tensor(padding), [x, torch.ones(1, 1), keep]
    got, want = evaluate(rewritten(loss)[0], inputs), evaluate(loss, inputs)
    assert_matches([got[0][keep], got[2]], [want[0][keep], want[2]])


def test_a_key_that_only_discarded_queries_attend_to_is_not_live():
    def loss(x, w, keep):
        return attention(x, w, (~keep).float() * -1e9, keep).sum()

    x, others = torch.tensor([[0.5], [2.0]]), [torch.ones(1, 1), torch.tensor([False, True])]
    want = evaluate(loss, [x, *others])
    x[0] = NAN
    assert_matches(evaluate(rewritten(loss)[0], [x, *others]), want)


def test_a_low_bias_hides_no_key_beside_a_mask_that_is_not_understood():
    def loss(x, w, q):
        causal = torch.full((1, 2, 2), -torch.inf).triu(1)
        scores = torch.baddbmm(causal, q, q.mT) + torch.arange(-1, 1) * 1e9
        return (scores.softmax(-1) @ (x @ w)).sum()

    inputs = [torch.tensor([[NAN], [2.0]]), torch.ones(1, 1), torch.rand(1, 2, 3)]
    assert evaluate(rewritten(loss)[0], inputs)[0].isnan()


def test_an_index_with_no_dims_breaks_no_rule():
    def loss(x, w):
        return (x @ w)[:, torch.tensor(1)].sum()

    (fn, record), inputs = rewritten(loss), [torch.rand(SHAPE), MATRIX]
    assert_matches(evaluate(fn, inputs), evaluate(loss, inputs))
    assert not record.misses


def test_a_reference_model_under_no_grad_does_not_detach_the_shared_input():
    def loss(x, w, keep):
        with torch.no_grad():
            reference = F.linear(x, w * 2).logsumexp(-1)
        return ((F.linear(x, w).logsumexp(-1) - reference) * keep).sum()

    inputs = [torch.rand(3, 7), torch.rand(5, 7), INDEX > 0]
    assert_matches(evaluate(rewritten(loss)[0], inputs), evaluate(loss, inputs))


def test_a_call_under_no_grad_that_returns_its_operand_keeps_the_gradient():
    def loss(x, w, keep):
        with torch.no_grad():
            same = x.contiguous()
        return (F.linear(same, w).sum(-1) * keep).sum()

    inputs = [torch.rand(3, 7), torch.rand(5, 7), INDEX > 0]
    assert_matches(evaluate(rewritten(loss)[0], inputs), evaluate(loss, inputs))
