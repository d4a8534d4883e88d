"""Which code becomes a row program, and what it computes. No kernel is compiled here."""

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, NAN, assert_matches, evaluate, rewritten
from idioms.xlogy import jensen_shannon, js_elementwise
from oracle import rows, shards
from row_losses import LOSSES, causal, distillation, inputs
from torch.utils.checkpoint import checkpoint

import fusepass

pytestmark = pytest.mark.usefixtures("no_row_kernels")


@pytest.mark.parametrize(
    "numerics, dynamic", [("stable", False), ("stable", True), ("strict", False)]
)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_is_one_program_and_is_right(loss, numerics, dynamic, device):
    fn, record = rewritten(loss, dynamic, numerics=numerics)
    for given in [inputs(), inputs(2, 7, 333)] if dynamic else [inputs()]:
        assert_matches(
            evaluate(fn, given, device=device), evaluate(loss, given, torch.float64), atol=1e-5
        )
    code = record.graphs[0].code
    assert "_row_program" in code and "rows.program" not in record.reasons
    assert dynamic or "softmax" not in code  # else it is only asked for its size


@pytest.mark.parametrize("shard", [0, pytest.param(1, marks=pytest.mark.long)])
def test_generated_programs_keep_the_contract(shard):
    seeds, fused = range(shard, 30, 2), 0
    for seed in seeds:
        backend = shards.BothNumerics()
        assert not list(shards.as_graphs(rows.generate(seed), backend))
        fused += "rows.program" in backend.rules
    assert fused >= 0.8 * len(seeds)


def test_strict_reads_the_rows_that_stable_discards():
    z, t, y, a = inputs()
    z[:, 0] = NAN  # its label is padding
    stable, strict = (
        evaluate(rewritten(causal, numerics=n)[0], [z, t, y, a]) for n in ("stable", "strict")
    )
    assert_matches(strict, evaluate(causal, [z, t, y, a]))
    assert_matches(stable, evaluate(causal, [z.nan_to_num(), t, y, a]))


def test_near_equal_rows_keep_the_digits_that_eager_has():
    z, _, y, a = inputs(8, 8, 5003)
    given = [z, z + 1e-3 * torch.randn_like(z), y, a]
    exact = distillation(*(x.double() for x in given))
    ours, eager = ((f(*given) - exact).abs() for f in (rewritten(distillation)[0], distillation))
    assert ours <= max(2 * eager, 1e-6)


def test_jensen_shannon_of_probabilities_is_zero_for_equal_rows_and_right_for_masked_ones():
    t, s = inputs()[:2]
    t[0, 0, :99] = s[0, 0, 50:120] = -INF
    s[1, 1, :9] -= 90
    fn, record = rewritten(js_elementwise)
    assert_matches(evaluate(fn, [t, s]), evaluate(jensen_shannon, [t, s], torch.float64), atol=1e-5)
    assert "rows.program" in record.rules and evaluate(fn, [t, t])[0] == 0


def test_logits_that_are_overwritten_later_are_not_read_again():
    def loss(z, t, y, a):
        scaled = z * 2
        result = causal(scaled, t, y, a)
        return result, scaled.add_(t)

    assert_matches(evaluate(rewritten(loss)[0], inputs()), evaluate(loss, inputs()))


@pytest.mark.parametrize("wrap", ["checkpoint", "autocast"])
def test_under_wrappers_and_with_a_retained_graph(wrap, graphs):
    def loss(*given):
        if wrap == "checkpoint":
            return checkpoint(causal, *given, use_reentrant=False)
        with torch.autocast("cpu", torch.bfloat16):
            return causal(given[0].bfloat16(), *given[1:])

    z, *rest = inputs()
    z = z.bfloat16().float().requires_grad_()
    got = torch.compile(loss, backend="fusepass")(z, *rest)
    want = causal(z, *rest)
    assert "_row_program" in graphs[0].print_readable(print_output=False)
    assert got.dtype == loss(z, *rest).dtype
    for _ in range(2):
        ours, eager = (torch.autograd.grad(x, z, retain_graph=True) for x in (got, want))
        assert_matches([got, *ours], [want, *eager], rtol=1e-2)


def test_an_exported_loss_names_no_kernel_of_ours():
    class Loss(torch.nn.Module):
        def forward(self, z, t, y, a):
            return distillation(z, t, y, a)

    z, t, y, a = inputs()
    want = distillation(z[..., 9:], t[..., 9:], y, a)
    z[..., :9] = t[..., :9] = -INF
    program = fusepass.rewrite(torch.export.export(Loss(), (z, t, y, a)))
    assert "_row" not in program.graph_module.code
    assert_matches([program.module()(z, t, y, a)], [want])


def test_the_report_gives_the_passes_and_claims_no_memory():
    fn, record = rewritten(distillation)
    evaluate(fn, inputs(4, 32, 2048))
    (found,) = (r for r in record.rewrites if r.rule == "rows.program")
    assert "128 x 2048 reads each row once" in found.summary and "MB" not in found.summary


@pytest.mark.parametrize(
    "reason, loss",
    [
        ("sort needs it whole", lambda z: z.softmax(-1).sort().values[..., -5:].sum()),
        ("it is also returned", lambda z: (p := z.softmax(-1), p.square().sum())),
        ("computed in float64", lambda z: F.log_softmax(z.double(), -1).float().sum()),
    ],
)
def test_a_miss_names_what_stopped_it(reason, loss):
    fn, record = rewritten(loss)
    assert_matches(evaluate(fn, inputs()[:1]), evaluate(loss, inputs()[:1]))
    assert reason in record.reasons


def test_a_result_still_shares_memory_with_its_detached_self():
    def picked(z):
        logs = z.log_softmax(-1).amax(-1)
        return logs, logs.detach()

    fn, record = rewritten(picked)
    logs, detached = fn(torch.randn(6, 301))
    detached.zero_()
    assert not logs.any() and "rows.program" in record.rules
