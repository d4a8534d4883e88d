"""Each rule's second derivatives, with the rewritten graph on ordinary autograd."""

import dataclasses
import itertools

import pytest
import torch
from helpers import assert_matches, is_finite, only, rewritten
from idioms import IDIOMS
from oracle import second_order
from oracle.programs import Program
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusepass
from fusepass import rules
from fusepass.engine import lowering


@pytest.fixture(autouse=True)
def attention_with_two_derivatives():
    with sdpa_kernel(SDPBackend.MATH):
        yield


def leaves_of(inputs, dtype):
    return [x.to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x for x in inputs]


def pattern(like, period):
    return (torch.arange(like.numel()) % period / 4 + 0.5).view(like.shape).to(like)


def roots_of(outputs):
    outputs = outputs if isinstance(outputs, (tuple, list)) else [outputs]
    return tuple(out for out in outputs if out.requires_grad)


def curvatures(fn, inputs, dtype=torch.float32):
    """A Hessian-vector product for each floating input. Then, for each output, the derivative in
    its tangent, which is what the weights of a later layer receive.
    """
    inputs = leaves_of(inputs, dtype)
    leaves, roots = [x for x in inputs if x.requires_grad], roots_of(fn(*inputs))
    tangents = [pattern(out, 5).requires_grad_() for out in roots]
    first = torch.autograd.grad(roots, leaves, tangents, create_graph=True, allow_unused=True)
    first = [g for g in first if g is not None and g.requires_grad]
    vectors = [pattern(g, 3) for g in first]
    return torch.autograd.grad(first, leaves + tangents, vectors, materialize_grads=True)


def true_curvatures(idiom):
    if idiom.rule != "logexp.removable":
        return curvatures(idiom.reference, idiom.inputs, torch.float64)
    # These references are only a tangent line at the pole, so interpolate from its two sides.
    x, *rest = idiom.inputs
    sides = [
        curvatures(idiom.reference, [x.double() + h * (x.abs() < 5e-3), *rest], torch.float64)
        for h in (1e-2, -1e-2, 2e-2, -2e-2)
    ]
    exact = curvatures(idiom.reference, idiom.inputs, torch.float64)
    means = [(4 * (a + b) - (c + d)) / 6 for a, b, c, d in zip(*sides, strict=True)]
    return [mean.where(mean.isfinite(), e) for mean, e in zip(means, exact, strict=True)]


@pytest.mark.parametrize("idiom", IDIOMS, ids=str)
def test_at_singular_points(idiom):
    got = curvatures(rewritten(idiom.fn, kernels=False)[0], idiom.inputs)
    checked = 0
    for ours, true in zip(got, true_curvatures(idiom), strict=True):
        is_known = true.float().isfinite()
        for x in (x for x in idiom.inputs if x.shape == ours.shape and x.is_floating_point()):
            # A second derivative squares the user's own intermediates, which may then overflow.
            is_known &= ours.isfinite() | ~((x.abs() > 1e19) & x.isfinite())
        assert_matches([ours[is_known]], [true[is_known]], rtol=2e-4, atol=10 * idiom.atol)
        checked += is_known.sum()
    assert checked


def ordinary_inputs(idiom):
    """The first draw at which the user's own spelling is finite. A mask may have to keep all."""
    for low, step, keeps_all in itertools.product((0.1, 1.1, -0.9, 5.1), (0, 1), (False, True)):
        inputs = [
            torch.rand(x.shape) * 0.8 + low - step * i if x.is_floating_point() else x
            for i, x in enumerate(idiom.inputs)
        ]
        inputs = [x | keeps_all if x.dtype == torch.bool else x for x in inputs]
        inputs = leaves_of(inputs, torch.float64)
        if all(x.isfinite().all() for x in roots_of(idiom.fn(*inputs))):
            return inputs
    return None


ONE_OF_EACH = {idiom.rule: idiom for idiom in reversed(IDIOMS)}


@pytest.mark.parametrize(
    "idiom",
    [i if ONE_OF_EACH[i.rule] is i else pytest.param(i, marks=pytest.mark.long) for i in IDIOMS],
    ids=str,
)
def test_at_ordinary_points(idiom):
    inputs = ordinary_inputs(idiom)
    fn, record = rewritten(idiom.fn, kernels=False)
    assert torch.autograd.gradgradcheck(lambda *x: roots_of(fn(*x)), inputs, fast_mode=True)
    assert idiom.rule in record.rules or idiom.rule.startswith("rows.")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x.cosh() * x.flip(0).cosh()).log(),
        lambda x: (x + 10).exp().cumsum(0).log() * torch.tensor([1.0, 0, 1]),
    ],
)
def test_a_special_function_at_an_ordinary_point_beside_a_far_one(fn):
    x = [torch.tensor([0.0, 1, 20])]
    got = curvatures(rewritten(fn, kernels=False)[0], x)
    assert_matches(got, curvatures(fn, x, torch.float64))


ROWS = torch.tensor([[3.0, 4, 12], [0, 0, 0], [1, -2, 2]])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "length",
    [
        lambda v: v.norm(dim=1),
        lambda v: torch.linalg.norm(v, 3, 1),
        lambda v: v.std(1),
        lambda v: torch.linalg.vector_norm(v.t(), dim=0, keepdim=True)[0],
    ],
)
def test_a_built_in_length_is_flat_at_the_zero_vector(length, dynamic):
    def safe(v):
        return length(v.where(v.any(1, keepdim=True), ROWS[0])) * v.any(1)

    assert not is_finite(curvatures(length, [ROWS]))
    got = curvatures(rewritten(length, dynamic, kernels=False)[0], [ROWS])
    assert_matches(got, curvatures(safe, [ROWS], torch.float64))
    compiled, record = rewritten(length)
    compiled(ROWS.clone().requires_grad_())
    assert not record.rewrites  # A first derivative needs no repair.


def test_a_small_curvature_keeps_its_digits():
    def fn(x):
        return (1 - x.sigmoid()).log()

    x = [torch.tensor([-20.0, -8, 0])]
    got = curvatures(rewritten(fn, kernels=False)[0], x)
    assert_matches(got, curvatures(fn, x, torch.float64), atol=0)


def masked_root(x):
    return torch.where(x > 0, x.sqrt(), 0.0)


class MaskedRoot(torch.nn.Module):
    def forward(self, x):
        return masked_root(x)


def exported(x):
    return fusepass.rewrite(torch.export.export(MaskedRoot(), (x,))).module()


def scripted(x):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return fusepass.jit.rewrite(torch.jit.script(masked_root))


@pytest.mark.parametrize("front_end", [exported, scripted])
def test_saved_programs_have_two_derivatives(front_end):
    x = torch.tensor([-1.0, 0, 4])
    want = curvatures(lambda x: only(x > 0, torch.sqrt, x), [x], torch.float64)
    assert_matches(curvatures(front_end(x), [x]), want)


@pytest.mark.usefixtures("graphs")
def test_a_gradient_that_is_taken_inside_a_compiled_graph():
    def loss(x, weight, root=masked_root):
        return torch.func.grad(lambda y: (root(y) * weight).tanh().sum())(x).square().sum()

    found = []
    for fn in (
        torch.compile(loss, backend=fusepass.backend, fullgraph=True),
        lambda *given: loss(*given, lambda y: only(y > 0, torch.sqrt, y)),
    ):
        inputs = leaves_of([torch.tensor([-1.0, 0, 4]), torch.tensor(0.5)], torch.float32)
        found.append(torch.autograd.grad(fn(*inputs), inputs))
    assert_matches(*found)


def test_generated_programs_keep_the_contract():
    programs = map(second_order.generate, range(15))
    found = [f"{p}\n{breach}" for p in programs for breach in second_order.breaches(p, set())]
    assert not found, "\n\n".join(found)


def objections(expression, x):
    source = f"def program(x, y, k, buffer):\n    return [{expression}]"
    x = torch.full((4, 4), x)
    return " ".join(second_order.breaches(Program(1, source, (x, x, x.long(), x)), set()))


def test_the_judge_objects_to_a_result_with_no_gate(monkeypatch):
    monkeypatch.setattr(lowering, "gate_results", lambda context: None)
    assert "is not repaired" in objections("x.sqrt() * y.cos()", 0.0)


def test_the_judge_objects_to_a_formula_that_is_right_only_at_first_order(monkeypatch):
    def kinked(x):
        size = x.apply("abs", x)
        return (x + size) * 0.5 + x.apply("log1p", x.apply("exp", -size))

    name = "logexp.softplus"
    table = [dataclasses.replace(r, replace=kinked) if r.name == name else r for r in rules.RULES]
    monkeypatch.setattr(rules, "RULES", table)
    found = objections("log(1 + exp(x))", 0.0)
    assert found.startswith("second-order") and "further from the truth" in found


@pytest.mark.parametrize(
    "inner, outer",
    [
        (lambda x: x.softmax(0), lambda p, x: p.log() + p),
        (lambda x: (x * x).log(), lambda d, x: d * x + d * d),
        (lambda x: (1 + x.exp()).log(), lambda d, x: d * x),
        (lambda x: x.exp(), lambda e, x: (e / (e + 1e-3).sum()).square()),
    ],
)
def test_a_gradient_in_an_intermediate_has_every_path(inner, outer):
    def both(x):
        return (middle := inner(x)), outer(middle, x).sum()

    x = torch.tensor([0.5, 2.0], requires_grad=True)
    found = [torch.autograd.grad(*fn(x)[::-1]) for fn in (rewritten(both, kernels=False)[0], both)]
    assert_matches(*found)


def test_the_curvature_of_a_running_sum_with_large_terms():
    def fn(x):
        return (2 * x.exp()).cumsum(0).log()

    x = [torch.tensor([60.0, 60, 100])]
    assert_matches(curvatures(rewritten(fn, kernels=False)[0], x), curvatures(fn, x, torch.float64))


def test_one_result_is_not_computed_from_an_equal_one():
    def twice(x):
        return x.softmax(0).log(), -x.softmax(0).log()[0]

    first, second = rewritten(twice, kernels=False)[0](torch.rand(3, requires_grad=True))
    assert torch.autograd.grad(first.sum() + second, first)[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "divergence",
    [
        lambda p, z: p * (p.log() - z.log_softmax(-1)),
        lambda p, z: p * (p.log() - z.softmax(-1).log()),
        lambda p, z: p * (p / z.softmax(-1)).log(),
    ],
)
def test_a_learned_label_of_zero_keeps_its_mixed_derivative(divergence):
    def mixed(fn):
        p = torch.tensor([0.7, 0.3, 0], requires_grad=True)
        z = torch.tensor([0.1, -0.4, 0.8], requires_grad=True)
        (slopes,) = torch.autograd.grad(fn(p, z).sum(), z, create_graph=True)
        return torch.autograd.grad(slopes @ torch.tensor([1.0, 2, 3]), p)

    repaired = torch.compile(divergence, backend="fusepass", options={"fusepass.kernels": False})
    torch.testing.assert_close(mixed(repaired), mixed(lambda p, z: -p * z.log_softmax(-1)))
