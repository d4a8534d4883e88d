"""Every kink, at every place in a loss, with one live NaN. The generated losses cannot tell this:
their judge lets a gradient of 0 stay 0, as it must where a value is discarded.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, NAN, evaluate, rewritten

N, V = 3, 256
KINKS = {
    "clamp": lambda x, t: x.clamp(min=-7),
    "clamp_both": lambda x, t: x.clamp(-7, 0.004),
    "clamp_tensor": lambda x, t: x.clamp(max=t.detach()),
    "maximum": lambda x, t: torch.maximum(x, t),
    "minimum": lambda x, t: torch.minimum(t, x),
    "relu": lambda x, t: (x + 6).relu(),
    "abs": lambda x, t: (x + 6).abs(),
    "leaky_relu": lambda x, t: F.leaky_relu(x + 6),
    "hardsigmoid": lambda x, t: F.hardsigmoid(x + 6),
    "huber": lambda x, t: F.huber_loss(x, t, reduction="none"),
    "l1": lambda x, t: F.l1_loss(x, t, reduction="none"),
}
PLACES = [
    lambda kink, z, t: kink(z, t).log_softmax(-1),
    lambda kink, z, t: kink(z.tanh(), t).softmax(-1),
    lambda kink, z, t: kink(z.log_softmax(-1), t),
    lambda kink, z, t: kink(z.softmax(-1), t).square(),
    lambda kink, z, t: kink(z - z.logsumexp(-1, keepdim=True), t),
    lambda kink, z, t: z.softmax(-1) * kink(z.logsumexp(-1, keepdim=True), t[:, :1]),
]
ENDS = [lambda x, y: x.sum(-1), lambda x, y: x.gather(-1, y[:, None])]


@pytest.mark.parametrize("kink", KINKS.values(), ids=KINKS)
def test_a_row_whose_gradient_is_spoiled_in_eager_is_so_for_us(kink, no_row_kernels):
    pairs = list(itertools.product(PLACES, ENDS))

    def losses(y, t, *zs):
        return [end(place(kink, z, t), y) for (place, end), z in zip(pairs, zs, strict=True)]

    fused, record = rewritten(losses, check=False)
    for bad in (NAN, INF):
        zs = torch.randn(len(pairs), N, V)
        zs[:, 1, 7] = bad
        inputs = [torch.tensor([3, 7, 9]), torch.randn(N, V), *zs]
        got, want = (evaluate(fn, inputs) for fn in (fused, losses))
        for i, loss in enumerate(want[: len(pairs)]):
            ours, eager = (~each[len(pairs) + 1 + i].isfinite() for each in (got, want))
            if loss.isnan().any():
                assert got[i].isnan().any() and ours.any(-1).equal(eager.any(-1)), (i, bad)
    assert "rows.program" in record.rules
