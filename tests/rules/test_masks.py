"""Capturing boolean selections: one graph where they match, and no harm where they do not."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, evaluate, rewritten
from idioms import IDIOMS, noise

import fusepass

X, Y = noise(8, 6, seed=1), noise(8, 6, seed=2)


def has_data_dependent_size(gm):
    examples = [node.meta.get("example_value") for node in gm.graph.nodes]
    return any("u" in str(x.shape) for x in examples if isinstance(x, torch.Tensor))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("idiom", [i for i in IDIOMS if i.rule.startswith("mask.")], ids=str)
def test_one_graph_and_no_nonzero(idiom, dynamic, graphs, device):
    fn = torch.compile(idiom.fn, backend=fusepass.backend, dynamic=dynamic)
    assert_matches(evaluate(fn, idiom.inputs, device=device), evaluate(idiom.fn, idiom.inputs))
    assert len(graphs) == 1 and not has_data_dependent_size(graphs[0])


def test_sums_and_counts_of_halves_accumulate_in_float32():
    x = torch.full((70000,), 2.0, dtype=torch.float16)
    fn, record = rewritten(lambda x: x[x > 0].mean())
    assert fn(x) == 2 and record.rules == {"mask.reduce"}


def test_other_backends_still_break_the_graph():
    seen = []
    torch.compile(lambda x: x[x > 0].sum(), backend=lambda gm, _: seen.append(gm) or gm.forward)(X)
    assert len(seen) == 2 and not any(map(has_data_dependent_size, seen))


def test_the_report_says_why_a_mask_was_left_alone(graphs):
    report = fusepass.explain(lambda x: x[x > 0].cumsum(0).sum())(X)
    assert [miss.reason for miss in report.misses] == [
        "cumsum couples the selected elements, or depends on their positions"
    ]


def routed(x, y):
    choice, out = y.argmax(1) % 3, torch.zeros_like(x)
    for expert in range(3):
        out[choice == expert] = torch.tanh(x[choice == expert] @ y[expert : expert + 6])
    return out


def routed_by_index(x, y):
    (rows,) = torch.where(y[:, 0] > 0)
    return torch.zeros_like(x).index_add(0, rows, x[rows] @ y[:6])


def guarded_by_size(x, y):
    if x[y > 1].numel():
        return x[y > 1].log1p().nan_to_num().sum() + y
    return y * 2


def looping(x, y):
    while len(x[x > 1]) > 2:
        x = x * 0.5
    return x * y


def mixed(x, y):
    return x[y > 0].exp().sum() + x[y < 0].sort().values[:2].sum()


def interrupted(x, y):
    chosen = x[y > 0]
    torch._dynamo.graph_break()
    return chosen.square().sum()


def mutating_input(x, y):
    frozen = y.detach()
    frozen[x > 0] = frozen[x > 0].flip(0)
    return frozen * x


UNMATCHED = {
    **{f.__name__: f for f in (routed, routed_by_index, guarded_by_size, looping, mixed)},
    **{f.__name__: f for f in (interrupted, mutating_input)},
    "escapes": lambda x, y: x[y > 0] * 2,
    "nonzero": lambda x, y: x[(y > 0).nonzero(as_tuple=True)].sum(),
    "argwhere": lambda x, y: x.flatten()[torch.argwhere(y.flatten() > 0)[:, 0]],
    "unique": lambda x, y: x.sum() * y.detach().round().unique(),
    "unique_counts": lambda x, y: x.mean() * y[y > 0].long().unique(return_counts=True)[1],
    "bincount": lambda x, y: y[y > 0].long().bincount() * x.sum(),
    "item": lambda x, y: x * y[y > 0].sum().item(),
    "item_as_size": lambda x, y: x.flatten()[: int((y > 0).sum())].sum(),
    "tolist": lambda x, y: x * len(y[y > 0].tolist()),
    "cat": lambda x, y: torch.cat([x[y > 0], y[x < 0]]),
    "cat_then_sum": lambda x, y: torch.cat([x[y > 0], y[x < 0]]).sum(),
    "first": lambda x, y: x[y > 0][0] * y,
    "last_two": lambda x, y: x[y > 0][-2:],
    "maximum": lambda x, y: x[y > 0].max(),
    "median": lambda x, y: x[y > 0].median(),
    "std": lambda x, y: x[y > 0].std(),
    "topk": lambda x, y: x[y > 0].topk(2).values,
    "softmax": lambda x, y: x[y > 0].softmax(0),
    "outer": lambda x, y: (x[y > 0][:, None] - y[x > 0]).relu().mean(),
    "twice": lambda x, y: (chosen := x[y > 0])[chosen > 0].sum(),
    "columns": lambda x, y: x[:, y[0] > 0].sum(1),
    "mask_and_index": lambda x, y: x[y[:, 0] > 0, 2].sum(),
    "arange": lambda x, y: (x[y > 0] * torch.arange(len(x[y > 0]), device=x.device)).sum(),
    "linear": lambda x, y: F.linear(x[y[:, 0] > 0], y).relu().mean(),
    "batch_norm": lambda x, y: F.batch_norm(x[y[:, 0] < 1], None, None, training=True)[0],
    "pad": lambda x, y: F.pad(x[y > 0], (0, 48 - x[y > 0].shape[0])),
    "repeat_interleave": lambda x, y: x.repeat_interleave((y[:, 0] > 0).long() + 1, 0),
    "branch_on_value": lambda x, y: x if x[y > 0].sum() > 0 else y * x,
    "max_of_count": lambda x, y: x[y > 0].sum() / max(1, int(x[y > 0].shape[0] ** 0.5)),
}


@pytest.mark.parametrize("name", UNMATCHED)
def test_data_dependent_programs_agree_with_eager(name, graphs):
    program = UNMATCHED[name]
    compiled = torch.compile(program, backend=fusepass.backend)
    for inputs in ([X, Y], [Y, X * 0.3]):  # other counts, and the other side of each branch
        assert_matches(evaluate(compiled, inputs), evaluate(program, inputs), atol=1e-5)


def test_labels_that_are_selected_after_a_layer_fail_no_rule(graphs, recwarn):
    def program(x, y, keep, labels):
        return F.cross_entropy(F.linear(x[keep].log(), y), labels[keep])

    inputs = [X.abs(), Y, torch.arange(8) < 5, torch.arange(8)]
    compiled = torch.compile(program, backend=fusepass.backend)
    assert_matches(evaluate(compiled, inputs), evaluate(program, inputs), atol=1e-5)
    assert not [each for each in recwarn if "fusepass" in str(each.message)]


@pytest.mark.long
def test_a_fallback_compiles_through_inductor(device):
    got = evaluate(torch.compile(mixed, backend=fusepass.backend), [X, Y], device=device)
    assert_matches(got, evaluate(mixed, [X, Y]))
