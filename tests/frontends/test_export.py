"""Exported programs, FX modules, the decomposition table and C++."""

import io
import zipfile

import pytest
import torch
from functorch.compile import aot_function
from helpers import ROOT, assert_matches, evaluate, is_finite, python
from idioms import IDIOMS

import fusepass

X, Y = torch.tensor([[0.0, 0, 2, 1], [0, 0.75, 0.5, 0.25]])
# Export takes every float to need a gradient, and breaks up multi-head attention.
EXPORTABLE = [i for i in IDIOMS if i.name not in ("bernoulli", "empty_sequence")]
EXPORTABLE = list({idiom.rule: idiom for idiom in EXPORTABLE}.values())


class Wrapped(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


class Weighted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, y):
        return x * torch.where(x == 0, 0, torch.log(y * self.weight))


@pytest.mark.parametrize("idiom", EXPORTABLE, ids=str)
def test_every_rule_rewrites_an_exported_program(idiom):
    program = fusepass.rewrite(torch.export.export(Wrapped(idiom.fn), tuple(idiom.inputs)))
    assert program.fusepass_report.rewrites
    want = evaluate(idiom.reference, idiom.inputs, torch.float64)
    assert_matches(evaluate(program.module(), idiom.inputs), want, atol=idiom.atol)


def test_a_dynamic_program_is_saved_and_loaded_and_the_original_is_kept():
    length = {0: torch.export.Dim("length")}
    original = torch.export.export(Weighted(), (X, Y), dynamic_shapes=(length, length))
    code, buffer = original.graph_module.code, io.BytesIO()
    torch.export.save(fusepass.rewrite(original), buffer)
    buffer.seek(0)
    assert is_finite(evaluate(torch.export.load(buffer).module(), [X[:3], Y[:3]]))
    assert original.graph_module.code == code and not is_finite(evaluate(original.module(), [X, Y]))


def test_a_symbolically_traced_module():
    original = torch.fx.symbolic_trace(Weighted())
    assert is_finite(evaluate(fusepass.rewrite(original), [X, Y]))
    assert not is_finite(evaluate(original, [X, Y]))


def five_operators(x, y):
    ours = fusepass.xlogy(x, y), fusepass.logit(y, 0.125), fusepass.sieve(x, y > 0.4)[0]
    return *ours, torch.xlogy(x, y).detach(), torch.logit(y, 0.125).detach()


def names_in(graph_module):
    return {
        str(node.target).split(".")[1]
        for node in graph_module.graph.nodes
        if "." in str(node.target)
    }


def test_the_table_with_run_decompositions():
    program = torch.export.export(Wrapped(five_operators), (X, Y))
    assert {"xlogy", "logit", "sieve"} <= names_in(program)
    decomposed = program.run_decompositions(fusepass.decomposition_table())
    assert not {"xlogy", "logit", "sieve"} & names_in(decomposed)
    assert_matches(decomposed.module()(X, Y), five_operators(X, Y))


def test_the_table_with_aot_function():
    seen = set()

    def compiler(gm, _):
        seen.update(names_in(gm))
        return gm

    fn = aot_function(five_operators, compiler, decompositions=fusepass.decomposition_table())
    got = evaluate(fn, [X, Y])
    assert_matches(got, evaluate(five_operators, [X, Y]))
    assert is_finite(got) and "log" in seen and not {"xlogy", "logit"} & seen


def test_saved_programs_that_name_our_operators_still_open():
    module = torch.export.load(ROOT / "tests/stored/operators_v1.pt2").module()
    assert "fusepass.sieve" in module.code
    assert_matches(evaluate(module, [X, Y]), evaluate(lambda *a: five_operators(*a)[:3], [X, Y]))


@pytest.mark.parametrize(
    "entry, accepted",
    [
        (fusepass.rewrite, "ExportedProgram or a torch.fx.GraphModule"),
        (fusepass.aoti_package, "must be a torch.export.ExportedProgram"),
    ],
)
def test_the_wrong_type_is_told_what_is_accepted(entry, accepted):
    with pytest.raises(TypeError, match=f"{accepted}.*got Weighted"):
        entry(Weighted())


def test_a_torch_without_torchscript_points_to_export(monkeypatch):
    monkeypatch.delattr(torch.jit, "script", raising=False)
    with pytest.raises(RuntimeError, match="has removed torch.jit.script.*use fusepass.rewrite"):
        fusepass.jit.rewrite(Weighted())


@pytest.mark.long
def test_the_cpp_example_builds_and_runs(tmp_path):
    assert python(ROOT / "examples/cpp/build.py", tmp_path).stdout.endswith("entropy 1.38629\n")
    with zipfile.ZipFile(tmp_path / "entropy.pt2") as package:
        sources = [package.read(name) for name in package.namelist() if name.endswith(".cpp")]
    assert any(b"fusepass::exp(" in source for source in sources)
