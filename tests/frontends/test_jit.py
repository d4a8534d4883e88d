"""TorchScript."""

import pytest
import torch
from helpers import ROOT, assert_matches, evaluate, is_finite, warm_python
from idioms import IDIOMS

import fusepass

if not hasattr(torch.jit, "script"):
    pytest.skip("this torch has removed TorchScript", allow_module_level=True)

X, Y = torch.tensor([[0.0, 0, 2, 1], [0, 0.75, 0.5, 0.25]])
# These need ranks or dtypes, which a TorchScript graph does not record.
NEED_SHAPES = ("mask.", "sieve.", "rows.", "xlogy.cross", "logit.builtin")
NEED_SHAPES += ("where.discarded", "where.padded", "where.mask", "logexp.certain", "softmax.absent")
BY_RULE = {i.rule: i for i in reversed(IDIOMS)}
# Scatters and matrix products need shapes too, and a weighted sum does not.
BY_RULE |= {i.rule: i for i in IDIOMS if str(i) == "logexp.log_domain-weighted"}
TRACEABLE = [i for i in BY_RULE.values() if not i.rule.startswith(NEED_SHAPES)]


class Looping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))

    def forward(self, x, y, steps: int = 2):
        total = torch.zeros_like(x)
        for _ in range(steps):
            if bool(x.sum() > 0):
                total = total + x * torch.log(y * self.weight)
            else:
                total = total + torch.where(y > 0, y.sqrt(), torch.zeros_like(y))
        return total


def safe_looping(x, y):
    return 2 * (fusepass.xlogy(x, y) if x.sum() > 0 else y.where(y > 0, 1).sqrt() * (y > 0))


def test_a_root_in_a_branch_is_guarded_and_flat_at_zero():
    def root(x, y):
        return torch.where(y > 0.3, (x - 1).sqrt(), y)

    fn = fusepass.jit.rewrite(torch.jit.trace(root, (X, Y), check_trace=False))
    _, dx, _ = evaluate(fn, [torch.tensor([0.0, 1, 5]), torch.tensor([0.0, 1, 1])])
    assert dx.tolist() == [0, 0, 0.25]


def guarded(x, y):
    return x * torch.where(x == 0, torch.zeros_like(y), torch.log(y))


def public_ops(x, y):
    return fusepass.xlogy(x, y) + fusepass.logit(y, 0.125) + fusepass.sieve(x, y > 0.4)[1]


@pytest.mark.parametrize("idiom", TRACEABLE, ids=str)
def test_traced_idioms(idiom):
    fn = fusepass.jit.rewrite(torch.jit.trace(idiom.fn, tuple(idiom.inputs), check_trace=False))
    want = evaluate(idiom.reference, idiom.inputs, torch.float64)
    for _ in range(3):  # TorchScript switches to its own autodiff after profiling
        assert_matches(evaluate(fn, idiom.inputs), want, atol=idiom.atol)


def test_a_scripted_function_is_repaired_at_its_own_line():
    fn = fusepass.jit.rewrite(torch.jit.script(guarded))
    (rewrite,) = fn.fusepass_report.rewrites
    assert (rewrite.file, rewrite.line) == (__file__, guarded.__code__.co_firstlineno + 1)
    assert is_finite(evaluate(fn, [X, Y]))


def test_a_module_keeps_its_control_flow_and_is_trainable():
    original = torch.jit.script(Looping())
    module = fusepass.jit.rewrite(original)
    for x in (X, -X):
        assert_matches(evaluate(module, [x, Y]), evaluate(safe_looping, [x, Y]))
        assert not is_finite(evaluate(original, [x, Y]))
    assert module.weight.grad.isfinite().all() and module.weight.grad.any()
    assert module(X, Y, 0).tolist() == [0] * 4


class UsesOps(torch.nn.Module):
    def forward(self, x, y):
        return public_ops(x, y) + x * y.log()


def test_a_loaded_module_is_rewritten_and_loads_without_fusepass(tmp_path):
    torch.jit.script(UsesOps()).save(tmp_path / "original.pt")
    fusepass.jit.rewrite(torch.jit.load(tmp_path / "original.pt")).save(tmp_path / "new.pt")
    code = """
import sys, torch
y = torch.zeros(1, requires_grad=True)
torch.jit.load("new.pt")(torch.zeros(1), y).backward()
print(y.grad.item(), "fusepass" in sys.modules)
"""
    assert warm_python("-c", code, cwd=tmp_path).stdout == "0.0 False\n"


def test_the_public_ops_can_be_scripted():
    got = evaluate(torch.jit.script(public_ops), [X, Y])
    assert is_finite(got)
    assert_matches(got, evaluate(public_ops, [X, Y]))


def test_compile_takes_a_script_module_to_the_fused_kernels():
    module = torch.jit.script(Looping())
    got = evaluate(fusepass.jit.compile(module), [X, Y])
    assert_matches(got, evaluate(safe_looping, [X, Y]))
    assert module.weight.grad.isfinite().all()


def test_a_stored_module_that_names_our_operators_still_opens():
    module = torch.jit.load(ROOT / "tests/stored/operators_v1.pt")
    assert "fusepass::sieve" in str(module.graph)
    want = fusepass.xlogy(X, Y), fusepass.logit(Y, 0.125), fusepass.sieve(X, Y > 0.4)[0]
    assert_matches(module(X, Y), want)


@pytest.mark.parametrize("entry", [fusepass.jit.rewrite, fusepass.jit.compile])
def test_the_wrong_type_is_told_what_is_accepted(entry):
    with pytest.raises(TypeError, match="ScriptModule or torch.jit.ScriptFunction, got Looping"):
        entry(Looping())


@torch.jit.ignore
def in_python(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def calls_python(x, y):
    return in_python(x * y.log())


def test_what_cannot_be_handled_is_left_and_reported():
    scripted = torch.jit.script(calls_python)
    fn = fusepass.jit.rewrite(scripted)
    assert "PythonOp cannot be inlined" in str(fn.fusepass_report.misses[0].reason)
    assert_matches([fn(X[2:], Y[2:])], [calls_python(X[2:], Y[2:])])
    with pytest.warns(RuntimeWarning, match="left a scripted program uncompiled"):
        assert fusepass.jit.compile(scripted) is scripted


def masks_of_two_sizes(x, y):
    early = torch.cat([torch.zeros(1), torch.ones(3)])
    late = torch.cat([torch.zeros(3), torch.ones(1)])
    return (early * x.log()).sum() + (late * x.log()).sum()


def a_constant_that_broadcasts(x, y):
    return (x.exp() * torch.ones_like(y)).sum().log()


@pytest.mark.parametrize("fn", [masks_of_two_sizes, a_constant_that_broadcasts])
def test_a_constant_of_unknown_shape_is_not_taken_for_a_number(fn):
    x, y = torch.rand(4), torch.rand(3, 4)
    torch.testing.assert_close(fusepass.jit.rewrite(torch.jit.script(fn))(x, y), fn(x, y))
