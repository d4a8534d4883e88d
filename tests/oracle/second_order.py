"""Holds the gradient of a program's gradient to the contract, with `fusepass.kernels=False`."""

import warnings
from contextlib import ExitStack

import torch

from fusepass.engine.rewriting import rewrite_module
from fusepass.options import Options
from fusepass.rules.context import Surroundings
from oracle import programs, steps
from oracle.judge import F32, F64, Judge
from oracle.programs import weights_for
from oracle.promises import are_finite
from oracle.references import Limits, NothingFromNothing, Wide

_WRONG = "is a repair to the wrong number"
# Built-in functions whose second derivative may need a repair where the first does not.
_BUILT_IN = [
    "({a} * (k[:, :1] > 2)).norm(dim=1, keepdim=True) * {b}",
    "where({m}[:, :1], torch.linalg.vector_norm({a} * {m}[:, :1], 3, 1, True), {b})",
    "exp(-({a}[:, None] - {a}).norm(dim=2))",
    "({a} * (k[0] > 2)).std(0) + {b}",
    "torch.logaddexp({a}, {b})",
    "where(k[:, :1] > 2, F.normalize({a} * (k[:, :1] > 2), dim=1), 0)",
]


def _direction(position, like):
    return weights_for(like).roll(position + 1, 1)


def generate(seed):
    return programs.generate(seed, _BUILT_IN if seed % 10 == 9 else steps.IDIOMS)


class SecondOrderJudge(Judge):
    """`dx` and `dy` are a Hessian-vector product. `dtangent` is the derivative in the gradient that
    arrives at an output, which is what the weights of a later layer receive.
    """

    def run(self, fn, arguments, forward=(), backward_modes=()):
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            for mode in forward:
                stack.enter_context(mode)
            roots = [out for out in fn(*arguments) if out.requires_grad]
        leaves, tangents = arguments[:2], [weights_for(root).requires_grad_() for root in roots]
        wanted = dict(zip(("dx", "dy"), leaves, strict=True))
        wanted |= {f"dtangent {i}": tangent for i, tangent in enumerate(tangents)}
        with ExitStack() as stack:
            for mode in backward_modes:
                stack.enter_context(mode)
            first = torch.autograd.grad(
                roots, leaves, tangents, create_graph=True, allow_unused=True
            )
            terms = [
                (gradient * _direction(i, gradient)).sum()
                for i, gradient in enumerate(first)
                if gradient is not None
            ]
            total = sum(terms, torch.zeros((), requires_grad=True))
            second = torch.autograd.grad(total, list(wanted.values()), materialize_grads=True)
        return dict(zip(wanted, second, strict=True))

    def epsilon(self, name):
        return max(torch.finfo(F32).eps, *map(super().epsilon, self.tape.results))

    def breaches(self, got, first, misses):
        """`first` holds our own outputs and gradients. The slope of a NaN means nothing."""
        if not are_finite({name: x for name, x in first.items() if name != "buffer"}):
            return
        for name, eager in self.eager.items():
            ours, eager = got[name].double(), eager.double()
            if torch.equal(ours, eager):
                continue
            faults = dict(self._faults(name, ours, eager, strict=False))
            if faults[_WRONG].any():
                faults[_WRONG] &= ~self._agrees_with_differences(name, ours)
            if not misses:
                faults["is not repaired"] = self._unrepaired(name, ours)
            for problem, wrong in faults.items():
                if wrong.any():
                    i = tuple(wrong.nonzero()[0].tolist())
                    numbers = f"eager {eager[i]:.8g}, float64 {self.exact[name][i]:.8g}"
                    yield f"second-order {name}{list(i)} = {ours[i]:.8g} {problem}; {numbers}"

    def _differences(self, step):
        """Central differences in float64 of the gradients and the outputs. They need no second
        derivative of torch's, and step over a removable pole.
        """
        sides = []
        for sign in (1, -1):
            arguments = self.program.arguments(F64)
            for i, leaf in enumerate(arguments[:2]):
                leaf.data += sign * step * _direction(i, leaf)
            with Wide(), Limits():
                roots = [out for out in self.fn(*arguments) if out.requires_grad]
            with NothingFromNothing():
                weights = list(map(weights_for, roots))
                first = torch.autograd.grad(roots, arguments[:2], weights, materialize_grads=True)
            sides.append([*first, *roots])
        pairs = zip(self.eager, *sides, strict=True)
        return {name: (above - below).detach() / (2 * step) for name, above, below in pairs}

    def _agrees_with_differences(self, name, ours):
        """Where they have settled to three digits, and within what is left of their error."""
        agrees = torch.zeros_like(ours, dtype=torch.bool)
        for step in (1e-2, 1e-3, 1e-4, 1e-5, 1e-6):
            near, far = self._differences(step)[name], self._differences(2 * step)[name]
            error = (near - far).abs()
            allowed = error + 4 * self._rounding(name, near) + 4 * self.noise(name) + 1e-15 / step
            agrees |= (error <= 1e-3 * (1 + near.abs())) & ((ours - near).abs() <= allowed)
        return agrees

    def _unrepaired(self, name, ours):
        """With the contract's conventions, the program's own dtypes give a number."""
        if any(((x.abs() > 1e19) & x.isfinite()).any() for x in self.program.inputs[:2]):
            return torch.tensor(False)  # A second derivative squares it, which overflows.
        wrong = ~ours.isfinite() & self.limits[1][name].isfinite() & ~self.eager[name].isfinite()
        return wrong & self.noise(name).isfinite() if wrong.any() else wrong


def breaches(program, fired):
    misses = []

    def backend(gm, inputs):
        findings = rewrite_module(gm, Options(kernels=False), Surroundings()).findings
        fired.update(rewrite.rule for rewrite in findings.rewrites)
        misses.extend(findings.misses)
        return gm.forward

    first_judge = Judge(program)
    compiled = torch.compile(first_judge.fn, backend=backend, dynamic=program.seed % 8 == 0)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        first = first_judge.run(compiled, program.arguments())
        # The further gates must leave values and first derivatives within the contract too.
        yield from first_judge.breaches(first, misses=misses)
        try:
            judge = SecondOrderJudge(program)
        except RuntimeError:  # Eager has no second derivative, as after a write to what it saved.
            return
        yield from judge.breaches(judge.run(compiled, program.arguments()), first, misses)
