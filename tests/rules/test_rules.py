"""Each rule on Dynamo's graph. The rewritten graph runs eagerly, so nothing is compiled."""

import pytest
import scaling
import torch
from helpers import ROOT, assert_matches, evaluate, rewritten
from idioms import IDIOMS
from lookalikes import LOOKALIKES

from fusepass import rules
from fusepass.rules import RULES

REPORT_ONLY = {"where.returned"}
EFFECTS = {rule.name: rule.effect for rule in RULES}


def test_every_rule_has_an_idiom_and_a_lookalike():
    with_own_tests = {"rows.head", "rows.defer"}  # in test_heads.py and tests/deferred
    assert {idiom.rule for idiom in IDIOMS} == set(EFFECTS) - REPORT_ONLY - with_own_tests
    assert {lookalike.rule for lookalike in LOOKALIKES} == set(EFFECTS) - {"rows.defer"}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("idiom", IDIOMS, ids=str)
def test_fires_and_is_right(idiom, dynamic, device):
    fn, record = rewritten(idiom.fn, dynamic)
    got = evaluate(fn, idiom.inputs, device=device)
    assert idiom.rule in record.rules, record.reasons
    assert_matches(got, evaluate(idiom.reference, idiom.inputs, torch.float64), atol=idiom.atol)


@pytest.mark.parametrize("idiom", [i for i in IDIOMS if i.breaks_in_eager], ids=str)
def test_the_naive_form_fails_at_these_points(idiom):
    want = evaluate(idiom.reference, idiom.inputs, torch.float64)
    with pytest.raises(AssertionError):
        assert_matches(evaluate(idiom.fn, idiom.inputs), want, atol=idiom.atol)


@pytest.mark.parametrize("idiom", IDIOMS, ids=str)
def test_strict_keeps_every_nan_and_inf(idiom, device):
    fn, record = rewritten(idiom.fn, numerics="strict")
    got, eager = (evaluate(f, idiom.inputs, device=device) for f in (fn, idiom.fn))
    assert all(EFFECTS[rule] != "repair" for rule in record.rules)
    assert EFFECTS[idiom.rule] != "exact" or idiom.rule in record.rules
    for g, e in zip(got, eager, strict=True):
        assert torch.equal(g.isfinite(), e.isfinite()) and torch.equal(g.isnan(), e.isnan())


@pytest.mark.parametrize("lookalike", LOOKALIKES, ids=str)
def test_lookalike_is_left_alone(lookalike, device):
    x, y = torch.rand(2, 6, 6) * 0.9 + 0.05
    fn, record = rewritten(lookalike.fn)
    results = []
    for contender in (fn, lookalike.fn):
        torch.manual_seed(0)
        results.append(evaluate(contender, [x, y], device=device))
    assert lookalike.rule not in record.rules
    assert_matches(*results, atol=1e-5)
    if lookalike.reason:
        assert lookalike.reason in record.reasons
    else:
        assert lookalike.rule not in record.reasons


@pytest.mark.parametrize("excluded", ["logexp", "logexp.log_sigmoid"])
def test_exclude_takes_families_and_rules(excluded):
    fn, record = rewritten(lambda x: (x.sigmoid().log(), x * x.log()), exclude=[excluded])
    fn(torch.rand(3))
    assert "logexp.log_sigmoid" not in record.rules and "xlogy.bare" in record.rules


@pytest.mark.parametrize("fill", [-1e9, -torch.inf])
@pytest.mark.parametrize(
    "spelling",
    [
        lambda z: z.exp() / z.exp().sum(-1, keepdim=True),
        lambda z: (e := (z - z.amax((0, 1), keepdim=True)).exp()) / e.sum((0, 1), keepdim=True),
        lambda z: z.exp().sum(-1).log(),
        lambda z: (z.softmax(-1) * z.log_softmax(-1)).sum(-1),
        lambda z: z.softmax(-1).log(),
        lambda z: (z - z.logsumexp(-1, keepdim=True)).isfinite().float(),
    ],
)
def test_a_fully_masked_row_stays_what_its_spelling_makes_it(spelling, fill):
    def masked(z):
        return spelling(z.masked_fill(z < 100, fill))

    z = torch.randn(2, 5)
    fn, record = rewritten(masked)
    assert_matches([fn(z)], [masked(z)])
    assert record.rewrites or record.misses


def test_what_a_refused_rule_emitted_is_not_matched_later():
    fn, record = rewritten(lambda x: (x.exp() - 1).sqrt(), numerics="strict")
    fn(torch.rand(3, requires_grad=True))
    assert not record.rewrites and "numerics is strict" in record.reasons


def test_a_nan_under_the_mask_of_a_softmax_is_discarded():
    fn, record = rewritten(lambda z, m: (e := z.exp() * m) / e.sum())
    assert fn(torch.tensor([torch.nan, 1.0]), torch.tensor([False, True])).tolist() == [0, 1]
    assert fn(torch.tensor([torch.nan, 1.0]), torch.tensor([True, False])).isnan().all()
    assert record.rules == {"softmax.unshifted"}


@pytest.mark.long
def test_a_chain_of_1000_guards_grows_by_a_constant_factor():
    before, after, _ = scaling.measure(scaling.guards, 1000)
    assert before + 1000 < after <= 2 * before


def test_the_rule_on_the_architecture_page_works(monkeypatch):
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    names = {}
    exec(page.partition("```python\n")[2].partition("```")[0], names)
    monkeypatch.setattr(rules, "RULES", (names["log_two_cosh"], *RULES))
    fn, record = rewritten(lambda x: (x.exp() + (-x).exp()).log())
    assert fn(torch.tensor([200.0])) == 200 and record.rules == {"logexp.log_two_cosh"}
