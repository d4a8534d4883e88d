"""torch.compile with the real backend: options, isolation from stock Inductor, and failure."""

import dataclasses
import logging
import re

import pytest
import torch
from helpers import assert_matches, evaluate, is_finite, rewritten
from idioms import IDIOMS
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass import log, rules
from fusepass._torch import inductor
from fusepass._torch.patching import Patch
from fusepass.codegen import tuning
from fusepass.engine import rewriting
from fusepass.engine.settings import split_options

X, Y = torch.tensor([[0.0, 0, 2, 1], [0, 3, 0.5, 4]]).repeat(1, 10)
BATCHES = 4  # Each graph costs two runs of the C++ compiler, but one huge graph costs far more.


def chain(x, y):
    return x * torch.where(x == 0, 0, torch.log(y))


@pytest.mark.early
@pytest.mark.parametrize(
    "batch", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, BATCHES))]
)
def test_idioms_of_every_rule_survive_code_generation(batch, device):
    chosen = list({idiom.rule: idiom for idiom in IDIOMS}.values())[batch::BATCHES]
    inputs = [x for idiom in chosen for x in idiom.inputs]

    def together(functions):
        def fn(*args):
            outputs, start = [], 0
            for function, count in functions:
                result = function(*args[start : start + count])
                outputs += result if isinstance(result, tuple) else [result]
                start += count
            return outputs

        return fn

    ours = together([(idiom.fn, len(idiom.inputs)) for idiom in chosen])
    reference = together([(idiom.reference, len(idiom.inputs)) for idiom in chosen])
    compiled = torch.compile(ours, backend="fusepass", fullgraph=True)
    got = evaluate(compiled, inputs, device=device)
    assert_matches(got, evaluate(reference, inputs, torch.float64), atol=1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        chain,
        lambda x, y: torch.log(y.clamp(0.01, 0.99) / (1 - y.clamp(0.01, 0.99))),
        lambda x, y: (torch.where(y > 1, x, 0), torch.where(~(y > 1), x, 0)),
    ],
    ids=["xlogy", "logit", "sieve"],
)
def test_one_kernel_forward_and_one_backward(fn, device):
    report = fusepass.explain(fn)(*(t.to(device).clone().requires_grad_() for t in (X, Y)))
    assert len(report.rewrites) == 1
    assert [kernel.phase for kernel in report.kernels] == ["forward", "backward"]
    if device == "cpu":
        assert [kernel.source.count("for(int64_t x0=") for kernel in report.kernels] == [1, 1]


def test_strict_keeps_eagers_nans(device):
    strict = torch.compile(chain, backend="fusepass", options={"fusepass.numerics": "strict"})
    eager = evaluate(chain, [X, Y], device=device)
    assert not is_finite(eager)
    assert_matches(evaluate(strict, [X, Y], device=device), eager)


def test_dynamic_shapes_compile_once(device):
    fn = torch.compile(chain, backend=fusepass.backend, dynamic=True)
    assert is_finite(evaluate(fn, [X, Y], device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert is_finite(evaluate(fn, [X[:7], Y[:7]], device=device))


def test_mode_and_options_reach_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr(
        inductor, "compile_graph", lambda gm, _, c, *__: seen.append(c) or gm.forward
    )
    torch.compile(chain, backend="fusepass", mode="reduce-overhead")(X, Y)
    torch.compile(chain, backend="fusepass", options={"cpp_wrapper": True})(X, Y)
    assert seen[0]["triton.cudagraphs"] and seen[1]["cpp_wrapper"]


def test_the_users_own_pass_still_runs():
    class Counting(CustomGraphPass):
        calls = 0

        def __call__(self, graph):
            Counting.calls += 1

        def uuid(self):
            return None

    options = {"post_grad_custom_post_pass": Counting()}
    torch.compile(lambda x: x.view(-1, 2), backend="fusepass", options=options)(X)
    assert Counting.calls == 1


@pytest.mark.parametrize(
    "options, message",
    [
        ({"fusepass.numeric": "strict"}, "unknown option 'fusepass.numeric'; .* fusepass.numerics"),
        ({"fusepass.numerics": "fast"}, "fusepass.numerics must be 'stable' or 'strict'"),
        ({"fusepass.exclude": ["softmaxx"]}, "'softmaxx', which is no family or rule. Families"),
        ({"no_such_option": 1}, "no_such_option"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(chain, backend="fusepass", options=options)(X, Y)
    with pytest.raises(Exception, match=message):
        fusepass.explain(chain, options)


def test_environment_variables_yield_to_options(monkeypatch):
    monkeypatch.setenv("FUSEPASS_NUMERICS", "strict")
    monkeypatch.setenv("FUSEPASS_EXCLUDE", "mask, logit.ratio")
    assert split_options(None)[0].strict
    assert split_options(None)[0].exclude == ("logit.ratio", "mask")
    assert not split_options({"fusepass.numerics": "stable"})[0].strict
    monkeypatch.setenv("FUSEPASS_NUMERICS", "loose")
    with pytest.raises(ValueError, match="FUSEPASS_NUMERICS must be"):
        split_options(None)


def test_a_graph_with_nothing_to_match_is_not_touched():
    def block(x):
        return torch.nn.functional.gelu(x.outer(x)).add_(1).softmax(-1)

    graphs = []
    torch.compile(block, backend=lambda gm, _: graphs.append(gm) or gm.forward)(X)
    fn, record = rewritten(block)
    fn(X)
    assert record.graphs[0].code == graphs[0].code and not record.misses


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda x, y: checkpoint(chain, x, y, use_reentrant=False),
        lambda x, y: torch.cond(x.sum() > 0, chain, lambda a, b: a + b, (x, y)),
    ],
    ids=["checkpoint", "cond"],
)
def test_rules_apply_inside_subgraphs(wrapped):
    fn, record = rewritten(wrapped)
    assert is_finite(evaluate(fn, [X, Y])) and record.rules == {"xlogy.guarded"}


def test_custom_backward_and_hooks_are_kept():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sigmoid().log()

        @staticmethod
        def backward(ctx, grad):
            return -3 * grad

    def fn(x):
        p = x.sigmoid()
        p.register_hook(lambda grad: grad * 5)
        return Reversed.apply(x) + p.log()

    assert_matches(evaluate(rewritten(fn)[0], [Y]), evaluate(fn, [Y]))


def test_saved_tensor_hooks_see_only_real_tensors():
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t):
        assert is_finite(evaluate(rewritten(chain)[0], [X, Y]))
    assert {type(tensor) for tensor in seen} == {torch.Tensor}


def test_compiled_vmap_of_grad_is_repaired():
    def per_sample(x, y):
        return torch.func.vmap(torch.func.grad(chain, argnums=1))(x, y)

    assert per_sample(X, Y).isnan().any()
    got = torch.compile(per_sample, backend="fusepass", fullgraph=True)(X, Y)
    assert got[:4].tolist() == [0, 0, 4, 0.25]


def test_a_failing_rule_is_skipped_with_one_warning(monkeypatch):
    def broken(x):
        raise KeyError("oops")

    table = [
        dataclasses.replace(r, replace=broken) if r.name == "logexp.softplus" else r
        for r in rules.RULES
    ]
    monkeypatch.setattr(rules, "RULES", table)
    fn, record = rewritten(lambda x, y: (x.exp().log1p(), y.exp().log1p(), chain(x, y)))
    with pytest.warns(RuntimeWarning, match="skipped the rule logexp.softplus") as caught:
        assert is_finite(evaluate(fn, [X, Y]))
    assert sum("fusepass" in str(warning.message) for warning in caught) == 1
    assert record.rules == {"xlogy.guarded"}


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
def test_a_compile_that_fails_inside_a_block_loses_no_gradient(block, monkeypatch):
    aot_eager = torch._dynamo.lookup_backend("aot_eager")

    def fails_at_first(gm, inputs, config, *_):
        if config["post_grad_custom_post_pass"] is not None:
            unfinished = block()
            unfinished.__enter__()
            raise RuntimeError("oops")
        return aot_eager(gm, inputs)

    monkeypatch.setattr(inductor, "compile_graph", fails_at_first)
    with pytest.warns(RuntimeWarning, match="left a graph to stock Inductor"):
        result = torch.compile(torch.sin, backend=fusepass.backend)(torch.ones(2).requires_grad_())
    assert result.requires_grad


def test_a_graph_that_does_not_compile_goes_to_stock_inductor(monkeypatch):
    def picky(gm, inputs, config, *_):
        if config["post_grad_custom_post_pass"] is not None:
            raise RuntimeError("cannot lower this")
        return gm.forward

    monkeypatch.setattr(inductor, "compile_graph", picky)
    for fn in (chain, lambda x, y: x + y):
        log._warned.clear()
        with pytest.warns(RuntimeWarning, match="left a graph to stock Inductor"):
            got = evaluate(torch.compile(fn, backend="fusepass"), [X, Y])
        assert_matches(got, evaluate(fn, [X, Y]))


def test_a_backward_that_does_not_compile_goes_to_stock_inductor(monkeypatch):
    compiled = torch.compile(
        lambda x: x.exp() * 3, backend="fusepass", options={"fx_graph_cache": False}
    )
    x = X.clone().requires_grad_()
    y = compiled(x)
    monkeypatch.setattr(tuning, "tune", lambda source: 1 / 0)
    with pytest.warns(RuntimeWarning, match="left a graph to stock Inductor"):
        y.sum().backward()
    assert_matches([x.grad], [X.exp() * 3])


def test_disabled_it_is_stock_inductor(monkeypatch):
    seen = []
    monkeypatch.setenv("FUSEPASS_DISABLE", "1")
    monkeypatch.setattr(inductor, "compile_graph", lambda gm, _, c: seen.append(c) or gm.forward)
    fn = torch.compile(lambda x, y: (x * y.log())[x < 1].sum(), backend="fusepass")
    assert fn(X, Y).isnan() and seen == [{}, {}]


@pytest.mark.parametrize(
    "hook, problem",
    [
        ({"torch._inductor.config:gone": pytest.fail}, "gone"),
        (
            {"torch.nn.functional:relu": lambda _, input: 0},
            r"takes \(input, inplace\), not \(input\)",
        ),
        ({"torch.nn.functional:relu": lambda _, x, *rest: 0}, r"not \(x\)"),
    ],
)
def test_a_patch_that_does_not_fit_stands_down(hook, problem):
    patch = Patch("example", {"torch.nn.functional:softsign": lambda _, input: 0, **hook})
    with pytest.warns(RuntimeWarning, match=f"'example' is off: .*{problem}") as caught:
        assert not patch.install() and not patch.install()
    assert len(caught) == 1 and torch.nn.functional.softsign(torch.tensor(1.0)) == 0.5


def test_silent_unless_logging_is_on(capfd, monkeypatch):
    rewritten(chain)[0](X, Y)
    assert capfd.readouterr() == ("", "")
    logger = logging.Logger("fusepass", logging.INFO)
    logger.addHandler(logging.StreamHandler())
    monkeypatch.setattr(rewriting, "logger", logger)
    rewritten(chain)[0](X, Y)
    assert re.search(r"test_backend.py:\d+: rewrote xlogy.guarded", capfd.readouterr().err)
