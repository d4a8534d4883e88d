"""torch's own samples of every operation that we model, in the places where rules read them.

OPINFO_SAMPLES is the most samples of each operation. Without it, every other operation gets one.
"""

import os
import warnings
from collections import Counter
from functools import cache

import pytest
import torch
from helpers import assert_matches, evaluate
from torch.utils._pytree import tree_leaves, tree_map_only

from fusepass.graph.names import is_modelled
from fusepass.graph.origins import is_rewritten

SAMPLES = int(os.environ.get("OPINFO_SAMPLES", 1))
SHARDS = 4
STRIDE = 1 if "OPINFO_SAMPLES" in os.environ else 2
ALSO = {"cross_entropy", "embedding", "embedding_bag", "batch_norm", "instance_norm"}


@cache
def operations():
    from torch.testing._internal.common_methods_invocations import op_db

    def is_ours(op):
        name = op.name.replace("linalg.", "linalg_").rpartition(".")[2]
        is_plain = not op.name.startswith(("masked.", "sparse."))
        return is_plain and (is_modelled(name) or name in ALSO)

    return [op for op in op_db if is_ours(op) and op.supports_dtype(torch.float32, "cpu")]


def uses(op, sample):
    """The operation behind a guard, on a selection, and between the halves of an idiom."""

    def call(x):
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: t.detach().clone(), (sample.args, sample.kwargs)
        )
        first = [x, *sample.input[1:]] if isinstance(sample.input, list) else x
        return tree_leaves(op.op(first, *args, **kwargs))[0]

    def guarded(x):
        out = call(x * x.exp().sqrt() / x.detach().exp().sqrt())
        keep = torch.arange(out.numel()).view(out.shape) % 3 == 0
        return torch.where(keep, out, torch.zeros_like(out))

    def between(x):
        y = x.detach().clone()
        p = torch.sigmoid(y)
        return call(y), torch.log(p), torch.log(call(torch.exp(x / 4)))

    def selected(x):
        return call(torch.cat([x, x * 0 + 0.5])[torch.arange(2 * len(x)) < len(x)]).sum()

    return guarded, between, selected


def in_eager(fn, x):
    try:
        return evaluate(fn, [x])
    except (RuntimeError, TypeError, IndexError, ValueError, AttributeError):
        return None  # this use makes no sense for this sample


def disagreement(fn, x, want):
    torch.compiler.reset()
    got = evaluate(torch.compile(fn, backend="fusepass"), [x])
    try:
        assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in want]
        # What eager leaves not finite may be repaired.
        pairs = zip(got, want, strict=True)
        got = [g if w.isfinite().all() else g.where(w.isfinite(), w) for g, w in pairs]
        assert_matches(got, want, rtol=1e-3, atol=1e-4)
    except AssertionError as error:
        return " ".join(str(error).split())


@pytest.mark.parametrize(
    "shard", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, SHARDS))]
)
def test_opinfo_samples_agree_with_eager(shard, monkeypatch):
    found, tried, fired = [], Counter(), Counter()

    def run_eagerly(gm, *_):
        fired[fn.__name__] += 1 if any(map(is_rewritten, gm.graph.nodes)) else 0
        return gm.forward

    monkeypatch.setattr("fusepass._torch.inductor.compile_graph", run_eagerly)
    for op in operations()[shard::SHARDS][::STRIDE]:
        torch.manual_seed(0)
        samples = list(op.sample_inputs("cpu", torch.float32))
        samples = [s for s in samples if any(map(torch.is_tensor, tree_leaves(s.input)[:1]))]
        # Later samples have the rarer arguments.
        for sample in samples[::-1][:SAMPLES]:
            x = tree_leaves(sample.input)[0]
            for fn in uses(op, sample):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", UserWarning)
                    if (want := in_eager(fn, x)) is None:
                        continue
                    if problem := disagreement(fn, x, want):
                        found.append(f"{op.name}, {fn.__name__}, {sample.summary()}: {problem}")
                tried[fn.__name__] += 1
    assert not found, "\n".join(found)
    assert tried.total() > 100 // STRIDE
    assert all(fired[use] >= count / 3 for use, count in tried.items()), (fired, tried)
