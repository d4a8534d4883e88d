"""A NaN of a known kind gets the usual cure as its hint, and one that only looks so does not."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import fusepass

X = torch.tensor([[0.0, 0, 0], [0, 0, 20], [3, -4, 12]])
CURES = {
    "inverse": "keep the value from before",
    "scale": "a scale of 1",
    "tie": "are equal",
    "rank": "full rank",
    "epsilon": "rounds to 0 in float16",
    "chart": "Cartesian",
    "option": "KERNELS",
}
CASES = []


def case(kind):
    return lambda fn: CASES.append(pytest.param(fn, kind, id=fn.__name__)) or fn


@case("inverse")
def an_action_that_is_scaled_and_scaled_back(x):
    action = x.tanh() * torch.tensor([1.0, 2, 4]) + 1
    return ((action - 1) / torch.tensor([1.0, 2, 4])).atanh()  # origin


@case(None)
def an_inverse_of_a_clamp(x):
    return (x.tanh() * 2).clamp(-1, 1).atanh()  # origin


@case("scale")
def a_factor_that_quantises(x):
    factor = 127 / x.detach().abs().max(1, keepdim=True).values  # origin
    return (x * factor).round() / factor


@case("scale")
def a_range(x):
    low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    return (x - low) / ((high - low) / 255)  # origin


@case(None)
def a_maximum_that_is_no_magnitude(x):
    return x / (-x).amax(1, keepdim=True)  # origin


@case("tie")
def eigenvectors(x):
    values, vectors = torch.linalg.eigh(x[:1].T @ x[:1] + torch.eye(3))  # origin
    return vectors * values.sqrt() @ vectors.T


@case("rank")
def singular_vectors_of_a_flat_matrix(x):
    u, _, vh = torch.linalg.svd(x[:2], full_matrices=False)  # origin
    return u @ vh


@case("epsilon")
def a_direction_in_half(x):
    return F.normalize(x.half(), dim=1)  # origin


@case("epsilon")
def an_epsilon_under_a_root(x):
    return 1 / (x.detach().half().var(1) + 1e-9).sqrt() * x  # origin


@case(None)
def an_epsilon_that_is_cancelled(x):
    return (x.detach().half() - 0.5 + 0.5).rsqrt()[0] * x  # origin


@case("chart")
def second_harmonics(x):
    a, b, c = F.normalize(x[1:], dim=1).unbind(1)
    polar = c.acos()  # origin
    return (2 * polar).sin() * torch.atan2(b, a).cos()


@case(None)
def an_angle_that_is_the_result(x):
    a, b, c = F.normalize(x[1:], dim=1).unbind(1)
    return c.acos() + torch.atan2(b, a)  # origin


@case(None)
def a_sine_that_is_really_steep(x):
    return (x[1] / 20).acos().sin()  # origin


@case("option")
def a_force(x):
    energy = x.norm(dim=1).neg().exp().sum()  # origin
    return torch.autograd.grad(energy, x, create_graph=True)[0].square().sum()


def watched(fn, x):
    with pytest.raises(fusepass.NonFiniteError) as caught, fusepass.watch("raise"):
        result = fn(x)
        (result * torch.rand(result.shape)).sum().backward()
        torch.optim.SGD([x], 0.1).step()
    return caught.value.origin


@pytest.mark.parametrize("search", [lambda fn, x: fusepass.locate(fn)(x), watched])
@pytest.mark.parametrize("fn, kind", CASES)
def test_the_line_and_the_cure(fn, kind, search):
    origin = search(fn, X.clone().requires_grad_())
    lines, first = inspect.getsourcelines(fn)
    assert lines[origin.line - first].endswith("# origin\n")
    named = [each for each, words in CURES.items() if words.lower() in origin.hint.lower()]
    assert named == ([kind] if kind else [])
