"""explain, verify and the dumps."""

import dataclasses
import json
import linecache
import re
from html.parser import HTMLParser

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import ROOT, assert_matches, evaluate, is_finite
from idioms import IDIOMS
from torch import nn

import fusepass
from fusepass import rules
from fusepass._torch import inductor
from fusepass.diagnostics.comparison import compare
from fusepass.reporting.findings import Miss, Rewrite

P, Q = torch.tensor([[0.0, 0, 0.25, 0.75], [0, 0.5, 0.25, 0.25]]).repeat(1, 10)
uncompiled = pytest.mark.usefixtures("graphs")


def losses(p, q):
    cross = p * torch.where(p == 0, 0, torch.log(q))  # <b>naïve</b>
    smoothed = q + 1e-6
    return cross + p * torch.log(smoothed)


def leaves():
    return P.clone().requires_grad_(), Q.clone().requires_grad_()


def placeless(text):
    first, text = losses.__code__.co_firstlineno, str(text).encode("ascii", "replace").decode()
    return re.sub(
        r"\S*test_diagnostics.py:(\d+)", lambda m: f"losses:{int(m[1]) - first}", str(text)
    )


def test_the_text_of_a_report():
    assert_expected_inline(
        placeless(fusepass.explain(losses)(*leaves())),
        """\
Repaired:          losses:1
Guarded:           nothing else
Made faster:       nothing
Still at risk:     losses:3

losses:1  repaired  xlogy.guarded
    cross = p * torch.where(p == 0, 0, torch.log(q))  # <b>na?ve</b>
    The gradient through the logarithm is 0, not NaN, where the guard discards it.
    by hand: cross = p * torch.log(torch.where(p == 0, 1, q))

losses:3  left alone  xlogy.bare
    return cross + p * torch.log(smoothed)
    the 1e-06 makes this a different function, so it stays as written
    help: without it, 0 * log(0) is repaired and unbiased

1 rewrite, 1 left alone, 1 graph, 1 forward cpp kernel, 1 backward cpp kernel""",
    )


def test_a_report_is_the_same_on_a_cache_hit_and_through_json():
    first, second = (fusepass.explain(losses)(*leaves()) for _ in range(2))
    assert first == second == fusepass.Report.from_json(first.to_json())
    assert [(k.language, k.phase) for k in first.kernels] == [
        ("cpp", "forward"),
        ("cpp", "backward"),
    ]
    assert "xlogy.guarded" in first._repr_html_() and "&lt;b&gt;naïve" in first._repr_html_()


def test_a_stored_report_of_version_1_opens_whole():
    text = (ROOT / "tests/stored/report_v1.json").read_text()
    report = fusepass.Report.from_json(text)
    assert isinstance(report.rewrites[0], Rewrite) and isinstance(report.misses[0], Miss)
    assert json.loads(report.to_json()) == json.loads(text)
    with pytest.raises(ValueError, match="its version is 99"):
        fusepass.Report.from_json('{"version": 99}')


def test_a_stored_report_keeps_its_origins_and_ranks():
    text = (ROOT / "tests/stored/report_v1_with_ranks.json").read_text()  # written by dc9cb5e
    report = fusepass.Report.from_json(text)
    assert [(origin.line, origin.op, origin.ranks) for origin in report.origins] == [
        (15, "div", (1,))
    ]
    assert json.loads(report.to_json()) == json.loads(text)
    assert "only rank 1" in report.to_text()


@uncompiled
def test_identical_layers_make_one_entry():
    def deep(x):
        for _ in range(48):
            x = x.sigmoid().log()
        return x

    (entry,) = fusepass.explain(deep)(P).rewrites
    assert (entry.rule, entry.count) == ("logexp.log_sigmoid", 48)


@uncompiled
def test_a_graph_break_that_splits_an_idiom_is_reported():
    def split(p, q):
        logarithm = q.log()
        torch._dynamo.graph_break()
        return p * logarithm

    report = fusepass.explain(split)(*leaves())
    assert report.graphs == 2 and report.graph_breaks[0].line == split.__code__.co_firstlineno + 2
    assert "separates this from its log" in report.misses[0].reason


@uncompiled
def test_missing_source_is_handled(tmp_path):
    names = {"torch": torch}
    exec("def fn(x):\n    return torch.log(torch.sigmoid(x))", names)
    report = fusepass.explain(names["fn"], {"fusepass.dump_dir": tmp_path})(P)
    if torch.__version__ < "2.12":  # it wraps such a function, so the calling line is named
        assert [rewrite.file for rewrite in report.rewrites] == [__file__]
        return
    assert "\n<unknown>:0  guarded  logexp.log_sigmoid" in str(report)
    assert "&lt;unknown&gt;" in (tmp_path / "index.html").read_text("utf-8")


@uncompiled
@pytest.mark.parametrize("name", ["xlogy.bare-ratio", "logexp.softplus-log", "where.branch-first"])
def test_the_code_after_a_rewrite_is_plain_pytorch_that_makes_the_same_repair(name):
    (idiom,) = [idiom for idiom in IDIOMS if str(idiom) == name]
    inputs = [x.clone().requires_grad_() for x in idiom.inputs]
    *statements, result = fusepass.explain(idiom.fn)(*inputs).rewrites[0].after.split("\n")

    def by_hand(*args):
        names = dict(zip(idiom.fn.__code__.co_varnames, args, strict=False))
        names |= {"torch": torch, "F": nn.functional}
        exec("\n".join(statements), names)
        return eval(result, names)

    assert_matches(evaluate(by_hand, inputs), evaluate(idiom.reference, inputs, torch.float64))


@uncompiled
@pytest.mark.parametrize("tool", [fusepass.explain, fusepass.verify])
def test_the_users_state_and_compiled_code_are_left_alone(tool):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(8, 4)

    def step(x):
        return model(x.mul_(2)).sigmoid().log().sum()

    compiled = torch.compile(step, backend=fusepass.backend)
    compiled(x).backward()

    def snapshot():
        gradients = [p.grad for p in model.parameters()]
        return [
            t.clone() for t in (x, *model.state_dict().values(), *gradients, torch.get_rng_state())
        ]

    before = snapshot()
    assert getattr(tool(step)(x), "ok", True)
    assert all(map(torch.equal, before, snapshot()))
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x)


def test_verify_counts_the_repairs():
    result = fusepass.verify(losses)(*leaves())
    assert result.ok and all(check.fusepass_error < 1e-6 for check in result.checks)
    assert_expected_inline(
        re.sub(r"\d\.\de[-+]\d\d", "#######", placeless(result)),
        """\
               repaired  not finite  eager error  fusepass error
output                0           0      #######         #######
gradient of p         0           0      #######         #######
gradient of q        10           0      #######         #######
losses:1  repaired  xlogy.guarded
the contract holds""",
    )


@uncompiled
def test_verify_names_the_rule_behind_a_breach(monkeypatch):
    table = [
        dataclasses.replace(r, replace=lambda x: x * 0.5) if r.name == "logexp.log_sigmoid" else r
        for r in rules.RULES
    ]
    monkeypatch.setattr(rules, "RULES", table)
    result = fusepass.verify(lambda p, q: q.sigmoid().log() + p * q.log())(*leaves())
    assert not result.ok and result.checks[0].rules == ("logexp.log_sigmoid",)


def test_the_dump_is_complete_and_self_contained(tmp_path):
    torch.compile(losses, backend="fusepass", options={"fusepass.dump_dir": tmp_path})(*leaves())
    names = sorted(path.name for path in tmp_path.iterdir())
    assert_expected_inline(
        "\n".join(names),
        """\
00_losses.diff
00_losses.json
00_losses_after.py
00_losses_backward_1.cpp
00_losses_before.py
00_losses_forward_0.cpp
index.html
report.json""",
    )
    tags = []

    class Collector(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

    page = (tmp_path / "index.html").read_text("utf-8")
    Collector().feed(page)
    anchors = {f"#{attributes['id']}" for _, attributes in tags if "id" in attributes}
    assert {a["href"] for _, a in tags if "href" in a} <= anchors | set(names)
    assert not any("src" in a or tag == "script" for tag, a in tags)
    assert [tag for tag, _ in tags].count("svg") == 2 and "&lt;b&gt;naïve&lt;/b&gt;" in page


@uncompiled
def test_an_unwritable_dump_folder_gives_one_warning(tmp_path):
    (tmp_path / "file").touch()
    options = {"fusepass.dump_dir": tmp_path / "file/dumps"}
    with pytest.warns(RuntimeWarning, match="cannot write dumps") as caught:
        for fn in (losses, lambda p, q: p * q.log()):
            assert torch.compile(fn, backend="fusepass", options=options)(P, Q).isfinite().all()
    assert sum("fusepass" in str(warning.message) for warning in caught) == 1


@uncompiled
def test_verify_objects_to_a_half_repair():
    def loss(p, q):
        return (p * q.log()).sum() + (p * 1e3).exp().kthvalue(1).values

    result = fusepass.verify(loss)(*leaves())
    assert not result.ok and "although the output was repaired" in result.checks[1].breach


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_verify_objects_to_what_stock_gets_wrong_too(factor, monkeypatch):
    def wrong(gm, *_):
        return lambda *inputs: [x * factor for x in gm(*inputs)]

    monkeypatch.setattr(inductor, "compile_graph", wrong)
    result = fusepass.verify(lambda p, q: (p * q).sin().sum())(*leaves())
    assert all(check.stock_agrees for check in result.checks) and not result.ok
    assert "stock Inductor gives the same" in str(result)


def test_a_result_does_not_set_its_own_tolerance():
    eager = torch.tensor([1.0, torch.nan, torch.nan])
    assert compare("output", eager, torch.tensor([2.0, 1e9, 1e9]), eager.double(), False).breach


def test_verify_accepts_what_stock_does_to_halves():
    def model(x, w):
        return (nn.functional.silu(x @ w) * 0.7 @ w).float().softmax(-1).log()

    assert fusepass.verify(model)(
        torch.randn(16, 32).bfloat16(), torch.randn(32, 32).bfloat16() / 2
    ).ok


@uncompiled
def test_breaks_that_leave_no_graph_are_reported():
    def looped(x):
        for _ in range(2):
            torch._dynamo.graph_break()
        return x

    def at_once(x):
        torch._dynamo.graph_break()
        return x + 1

    for fn, offset in ((looped, 2), (at_once, 1)):
        (found,) = fusepass.explain(fn)(P).graph_breaks
        assert (found.file, found.line) == (__file__, fn.__code__.co_firstlineno + offset)


@uncompiled
def test_a_module_of_torch_is_reported_at_the_line_that_calls_it():
    (entry,) = fusepass.explain(nn.KLDivLoss(reduction="sum"))(Q.log(), P).rewrites
    assert entry.file == __file__ and "KLDivLoss" in linecache.getline(entry.file, entry.line)


@uncompiled
def test_a_recompilation_adds_no_rewrites():
    def step(x):
        y = x.sigmoid().log()
        torch._dynamo.graph_break()
        return y

    report = fusepass.explain(lambda x: (step(x), step(x[:7])))(P)
    assert report.graphs > 2 and [entry.count for entry in report.rewrites] == [1]


@uncompiled
@pytest.mark.parametrize(
    "rule, fn",
    [
        ("where.norm_at_zero", lambda x: (x * x + 1e-6).sum(-1).sqrt()),
        ("where.norm_at_zero", lambda x: ((x * x).sum(-1) / 3).sqrt()),
        ("where.norm_at_zero", lambda x: (2 * x.square().mean(-1))[None] ** 0.5),
        ("where.acos_at_one", lambda x: (x + 1).clamp(-0.99, 0.99).acos()),
        ("where.acos_at_one", lambda x: (x + 1).minimum(torch.ones(())).acos()),
        ("where.returned", lambda x: ((x * (x >= 0)).sum() / (x >= 0).sum(), x * 2)),
    ],
)
def test_a_hazard_is_named_if_and_only_if_it_is_one(rule, fn):
    x = torch.zeros(2, 3, requires_grad=True)
    report = fusepass.explain(fn)(x)
    is_reported = rule in {entry.rule for entry in (*report.misses, *report.rewrites)}
    assert is_reported != is_finite(evaluate(fn, [x]))


@uncompiled
def test_explain_names_the_origin_of_a_nan_result():
    report = fusepass.explain(lambda x: ((x - x.mean()) / x.std()).sum())(torch.ones(3))
    assert [origin.op for origin in report.origins] == ["div"]
    assert "nothing found" not in str(report)


@uncompiled
def test_a_guard_counts_as_a_repair_only_where_a_nan_was_seen():
    def loss(p, q):
        cross = (p * q.log()).sum()
        return cross + q.sigmoid().log().sum()

    healthy = fusepass.explain(loss)(torch.ones(2), torch.ones(2, requires_grad=True))
    assert len(healthy.rewrites) == 2 and "repaired" not in str(healthy).lower()
    assert "was_needed" not in healthy.to_json()
    report = fusepass.explain(loss)(torch.zeros(2), torch.zeros(2, requires_grad=True))
    assert [each.was_needed for each in report.rewrites] == [True, False]
    assert fusepass.Report.from_json(report.to_json()) == report


@uncompiled
def test_verify_says_when_a_result_is_really_nan():
    result = fusepass.verify(lambda x: x.sqrt().sum())(torch.tensor([-1.0], requires_grad=True))
    assert result.ok and "NaN or inf is really in output, gradient of x" in str(result)
    masked = fusepass.verify(lambda x: x.masked_fill(x > 0, -torch.inf))(torch.tensor([-1.0, 1]))
    assert "really" not in str(masked)
