"""Holds a program's results to the contract, element by element.

There is one allowance, and it is measured: what the same program gives when every operation is
disturbed by a rounding error. A result that this leaves with no digits can be anything. And a
repair cannot be checked where float64 itself leaves its range; `idioms/` has those cases.
"""

import warnings
from contextlib import ExitStack
from functools import cached_property

import torch

from oracle import stock
from oracle.programs import backward, weights_for
from oracle.promises import Promises, are_finite
from oracle.references import (
    EmptyMaxima,
    FaintMasks,
    FarFills,
    FrozenMaxima,
    Jitter,
    Limits,
    NothingFromNothing,
    OutOfRange,
    RealNaNs,
    VectorLogit,
    Wide,
    pace,
)
from oracle.tape import Tape

JITTERS = 12
F32, F64 = torch.float32, torch.float64


def collect(outputs, arguments):
    """By name: the outputs, the buffer as it is left, and the gradients."""
    x, y, _, buffer = arguments
    results = {f"output {i}": out.detach() for i, out in enumerate(outputs)} | {"buffer": buffer}
    for name, leaf in (("dx", x), ("dy", y)):
        results[name] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return results


def run(fn, arguments, forward=(), backward_modes=()):
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        for mode in forward:
            stack.enter_context(mode)
        outputs = fn(*arguments)
    with ExitStack() as stack:
        for mode in backward_modes:
            stack.enter_context(mode)
        backward(outputs)
    return collect(outputs, arguments)


def same_kind(a, b):
    """Both finite, both NaN, or the same infinity."""
    return (a.isfinite() & b.isfinite()) | (a.isnan() & b.isnan()) | (a == b)


class Judge:
    def __init__(self, program):
        self.program, self.fn = program, program.function()
        self.eager = self.run(self.fn, program.arguments())
        self._noises = {}

    def run(self, fn, arguments, forward=(), backward_modes=()):
        quirks = [VectorLogit()] * ("torch.logit" in self.program.source)
        return run(fn, arguments, forward, [*quirks, *backward_modes])

    @cached_property
    def tape(self):
        tape, arguments = Tape(), self.program.arguments()
        with tape, warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            outputs = self.fn(*arguments)
            roots = [out for out in outputs if out.requires_grad]
            tape.is_backward = True
            weights = [weights_for(root) for root in roots]
            found = torch.autograd.grad(roots, arguments[:2], weights, allow_unused=True)
        tape.results = {f"output {i}": out for i, out in enumerate(outputs)}
        tape.results |= {n: x for n, x in zip(("dx", "dy"), found, strict=True) if x is not None}
        return tape

    def epsilon(self, name):
        """That of the narrowest dtype that flows into this result."""
        result = self.tape.results.get(name)
        return max(torch.finfo(F32).eps, 0 if result is None else self.tape.epsilon(result))

    def _wide(self, forward=(), backward_modes=()):
        return self.run(self.fn, self.program.arguments(F64), [Wide(), *forward], backward_modes)

    @cached_property
    def exact(self):
        return self._wide()

    @cached_property
    def limits(self):
        """In float64; in the program's own dtypes, where more of its zeros are exact; and with
        infinite inputs approached from afar.
        """
        narrow = self.run(
            self.fn, self.program.arguments(), [Limits(), EmptyMaxima()], [NothingFromNothing()]
        )
        return self._limit(), narrow, self._limit(afar=True)

    @cached_property
    def approached(self):
        """With each 0 or infinity approached at its own pace, so 0 / 0 has no limit."""
        results = []
        # At 1e-20 the slope at a pole has no digits.
        for near, far in (1e-20, torch.inf), (1e-8, torch.inf), (1e-20, 1e100):
            arguments = self.program.arguments(F64)
            for seed, x in enumerate(arguments[:2], 1):
                moved = (
                    pace(x, seed) * torch.full_like(x, far).masked_fill(x == 0, near)
                ).copysign(x)
                x.data.copy_(torch.where((x == 0) | x.isinf(), moved, x))
            results.append(self.run(self.fn, arguments, [Wide(), FaintMasks()]))
        arguments = self.program.arguments(F64)
        for seed, x in enumerate(arguments[:2], 1):  # The pole of log1p is at -1.
            x.data.add_(torch.where(x == -1, pace(x, seed) * 1e-14, 0))
        return [*results, self.run(self.fn, arguments, [Wide(), FaintMasks()])]

    @cached_property
    def without_nans(self):
        arguments = self.program.arguments(F64)
        for x in arguments[:2]:
            x.data.masked_fill_(x.isnan(), 0.5)
        return self.run(self.fn, arguments, [Wide(), Limits()], [NothingFromNothing()])

    def _limit(self, modes=(), jitter=(), afar=False):
        arguments = self.program.arguments(F64)
        for x in arguments[:2] if afar else ():
            x.data.nan_to_num_(torch.nan, 300, -300)
        forward = [Wide(), Limits(), *modes, *([FarFills()] if afar else []), *jitter]
        return self.run(self.fn, arguments, forward, [*jitter, NothingFromNothing()])

    @cached_property
    def range_of_float64(self):
        watch = OutOfRange()
        self._limit([watch], afar=True)
        self._wide([watch])
        return watch

    @cached_property
    def real_nans(self):
        with torch.no_grad(), RealNaNs(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = self.fn(*(t.detach() for t in self.program.arguments()))
        return {f"output {i}": out.isnan() for i, out in enumerate(outputs)}

    def noise(self, name):
        epsilon = self.epsilon(name)
        if epsilon not in self._noises:
            self._noises[epsilon] = self._spread(epsilon)
        return self._noises[epsilon][name]

    def _spread(self, epsilon):
        variants = [{}]
        variants += [{"afar": True}] * (
            "-torch.inf" in self.program.source or any(x.isinf().any() for x in self.program.inputs)
        )
        variants += [{"modes": [FrozenMaxima()]}] * ("amax" in self.program.source)
        spread = {name: torch.zeros_like(t, dtype=F64) for name, t in self.eager.items()}
        for variant in variants:
            centre = self._limit(**variant)
            for seed in range(JITTERS):
                moved = self._limit(jitter=[Jitter(epsilon, seed)], **variant)
                for name, t in centre.items():
                    distance = (moved[name].double() - t.double()).abs().nan_to_num(0, 0)
                    distance = distance.where(same_kind(moved[name], t), torch.inf)
                    spread[name] = spread[name].max(distance)
        return spread

    def breaches(self, got, strict=False, theirs=None, misses=None):
        """`theirs` gives stock Inductor's results. With `misses`, a missing repair is a breach."""
        for name, eager in self.eager.items():
            ours = got[name]
            if (ours.dtype, ours.shape) != (eager.dtype, eager.shape):
                yield f"{name} is {ours.dtype, ours.shape}, not {eager.dtype, eager.shape}"
                continue
            ours, eager = ours.double(), eager.double()
            if _identical(ours, eager).all():
                continue
            for problem, wrong in self._faults(name, ours, eager, strict):
                if theirs and wrong.any():
                    is_shared = self._is_shared(name, ours, theirs()[name].double())
                    if (wrong & ~is_shared).any():
                        wrong = wrong & ~is_shared
                    elif stock.excuses(f"{name} {problem}", self.program.source):
                        continue
                    else:
                        problem += " (so does stock Inductor)"
                if wrong.any():
                    i = tuple(wrong.nonzero()[0].tolist())
                    numbers = f"eager {eager[i]:.8g}, float64 {self.exact[name][i]:.8g}"
                    yield f"{name}{list(i)} = {ours[i]:.8g} {problem}; {numbers}"
        if self.program.has_one_hazard and not strict:
            yield from self._half_repairs(got)
        if not are_finite(self.eager):
            promises = Promises(self.tape)
            yield from promises.lost_nans(got)
            if not strict and misses is not None:
                yield from promises.missing_repairs(got, self.program.source, misses)

    def _is_shared(self, name, ours, theirs):
        is_near = (ours - theirs).abs() <= 4 * self.noise(name) + self._rounding(name, theirs)
        return _identical(ours, theirs) | (is_near & (ours != 0))

    def _rounding(self, name, x):
        return 4 * self.epsilon(name) * x.abs() + torch.finfo(F32).tiny

    def _faults(self, name, ours, eager, strict):
        was, now, exact = eager.isfinite(), ours.isfinite(), self.exact[name].double()
        truths = [exact] if strict else [exact, *(each[name].double() for each in self.limits)]

        # The slope of a value that is really NaN means nothing. It must only stay near eager's.
        is_moot = name in ("dx", "dy") and any(nans.any() for nans in self.real_nans.values())

        def is_right(noise):
            noise = noise + is_moot * 1e-4 * ours.abs()
            slack = (2 * (eager - exact).abs()).nan_to_num(0, 0)
            near = [
                (ours - t).abs() <= self._rounding(name, ours) + noise for t in (eager, *truths)
            ]
            return torch.stack([*near, (ours - exact).abs() <= slack]).any(0)

        has_digits = torch.ones_like(now)
        right = is_right(0)
        if (now & ~right).any() or (was & ~now).any():
            right, has_digits = is_right(4 * self.noise(name)), self.noise(name).isfinite()
        yield "is further from the truth than eager", was & now & ~right & has_digits
        wrong = ~was & now & ~right & has_digits
        for limit in self.approached if wrong.any() else ():
            wrong &= ~((ours - limit[name]).abs() <= 4 * self._rounding(name, ours))
        if is_moot:  # a logit of -inf is absent even from a row that is NaN
            is_absent = self.program.inputs[name == "dy"] == -torch.inf
            wrong &= (ours != 0) | ~(is_absent | (self.without_nans[name] == 0))
        if wrong.any() and (self.range_of_float64.happened or self.range_of_float64.met_infinity):
            wrong &= exact.isfinite()
        yield "is a repair to the wrong number", wrong
        is_accident = torch.stack([same_kind(ours, t) for t in truths]).any(0) & (not strict)
        yield "was finite", was & ~now & ~is_accident & has_digits
        yield "is repaired although numerics is strict", ~was & now & strict
        if name.startswith("output"):
            yield (
                "hides a real NaN",
                self.real_nans[name] & eager.isnan() & exact.isnan() & ~ours.isnan(),
            )
            changed = eager.isinf() & (eager == exact) & ~now & (ours != eager)
            yield (
                "was an infinity",
                changed & (changed.any() and not self.range_of_float64.happened),
            )
            flipped = (ours.signbit() != eager.signbit()) & (ours.signbit() != exact.signbit())
            yield "has the wrong sign", (ours == 0) & (eager == 0) & flipped

    def _half_repairs(self, got):
        if got["output 0"].isfinite().all() and not self.eager["output 0"].isfinite().all():
            for name in ("dx", "dy"):
                if not got[name].isfinite().all():
                    yield f"the output is repaired, and {name} is not finite"


def _identical(a, b):
    return ((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())
