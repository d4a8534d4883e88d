"""Holds a loss's results to the contract. The costly references are made only when needed."""

import re
from contextlib import nullcontext
from functools import cached_property

import torch

from oracle import arithmetics
from oracle.judge import same_kind
from oracle.programs import weights_for
from oracle.promises import Promises, afar, is_gradient
from oracle.tape import Tape

SHAKES = (2, 6, 24)  # more are drawn only while an element is still in doubt
DISTANCES = (0, 1e-3, 1e-5, 1e-7, 1e-20, 1e-200)  # from a pole. The last is for roots of roots.
EXTRAPOLATIONS = ((1e-4, (2, -1)), (1e-3, (2, -1)), (1e-2, (3, -3, 1)))  # from 1, 2 and 3 steps
F32 = torch.finfo(torch.float32)
TESTS_FOR_NAN = "isnan|isfinite|nan_to_num|nansum"


def run(fn, arguments, tape=None):
    """By name: the outputs, the inputs as they are left, and the gradients that exist."""
    leaves = {name: x for name, x in arguments.items() if x.requires_grad}
    with tape or nullcontext():
        outputs = fn(*arguments.values())
        roots = [out for out in outputs if out.requires_grad]
        if tape:
            tape.is_backward = True
        weights = [weights_for(root) for root in roots]
        found = roots and torch.autograd.grad(roots, [*leaves.values()], weights, allow_unused=True)
    results = {f"output {i}": out for i, out in enumerate(outputs)}
    results |= {f"input {name}": x for name, x in arguments.items()}
    return results | {f"d {n}": x for n, x in zip(leaves, found, strict=False) if x is not None}


class LossJudge:
    def __init__(self, loss):
        self.program, self.fn, self.run = loss, loss.function(), run
        self.tape = Tape()
        self.eager = self.tape.results = run(self.fn, loss.arguments(), self.tape)
        self.promises, self._shaken = Promises(self.tape), {}

    @cached_property
    def _exact(self):
        watch = arithmetics.Range()
        return self.tape.replay(watch), watch

    @property
    def exact(self):
        return self._exact[0]

    @cached_property
    def limit(self):
        return self.tape.replay(arithmetics.limit)

    @cached_property
    def approached(self):
        """With each -inf and each 0 of an input approached, which finds a removable pole."""
        return [self.tape.replay(arithmetics.limit, _near(d)) for d in DISTANCES]

    @cached_property
    def discarding(self):
        """Values keep their NaNs, as tested ones do, and what a test discards sends no gradient."""
        return self.tape.replay(
            lambda call, *args: arithmetics.limit(call, *args) if call.is_backward else call(*args)
        )

    def shaken(self, seed, is_repair):
        """The results with every operation disturbed by a rounding error."""
        if (seed, is_repair) not in self._shaken:
            rounding = arithmetics.Rounding(seed)

            def repaired(call, *args):
                return rounding(_Limited(call), *args)

            self._shaken[seed, is_repair] = self.tape.replay(repaired if is_repair else rounding)
        return self._shaken[seed, is_repair]

    def breaches(self, got, strict=False, misses=()):
        # The gradient of a loss that stays NaN or inf means nothing.
        roots = [x for name, x in got.items() if name.startswith("output") and x.requires_grad]
        is_moot = not all(x.isfinite().all() for x in roots)
        for name in self.eager.keys() ^ got.keys():
            yield f"{name} {'is missing' if name in self.eager else 'exists, and not in eager'}"
        for name in (name for name in self.eager if name in got):
            ours, eager = got[name], self.eager[name]
            facts = [(x.dtype, x.shape, x.requires_grad) for x in (ours, eager)]
            if facts[0] != facts[1]:
                yield f"{name} is {facts[0]}, not {facts[1]}"
                continue
            ours, eager = ours.detach().double(), eager.detach().double()
            if ((ours == eager) | (ours.isnan() & eager.isnan())).all():
                continue
            if is_gradient(name) and self._is_the_slope_of_noise(got):
                continue
            for problem, wrong in self._faults(name, ours, eager, strict, is_moot):
                if wrong.any():
                    i = tuple(wrong.nonzero()[0].tolist())
                    numbers = f"eager {eager[i]:.8g}, float64 {self.exact[name][i]:.8g}"
                    yield f"{name}{list(i)} = {ours[i]:.8g} {problem}; {numbers}"
        yield from self.promises.lost_nans(got)
        if not strict:
            loss = self.program
            yield from self.promises.missing_repairs(got, loss.source, misses, loss.is_plain)

    def _is_the_slope_of_noise(self, got):
        """Whether an output divides by, or takes the largest of, what is only rounding error."""
        for name in (name for name in got if name.startswith("output") and got[name].requires_grad):
            ours, eager = got[name].detach(), self.eager[name].detach()
            if ((eager.isfinite() & ~ours.isfinite()) | (eager.isinf() & ours.isnan())).any():
                return True  # the output's own judgement says whether rounding explains that
            is_noise = (eager - self.exact[name]).abs() > 1e3 * self.exact[name].abs()
            if re.search(r"\.a?(max|min)\(", self.program.source) and is_noise.any():
                return True
            exact = self.exact[name]
            if (
                (exact.abs() > 1e3) & (2 * (eager - exact).abs() > exact.abs()) & eager.isfinite()
            ).any():
                return True  # as a quotient by a value that cancels is
        return False

    def _has_finite_outputs(self, results):
        """Of those that are differentiated. A metric has no part in a slope."""
        roots = (n for n, x in self.eager.items() if n.startswith("output") and x.requires_grad)
        return all(results[name].isfinite().all() for name in roots)

    def _rounding(self, name, x):
        """That of the result's own dtype. A gradient also has that of the sums over its row."""
        dtype = self.eager[name].dtype
        own = torch.finfo(dtype) if dtype.is_floating_point else F32
        size = x.abs().nan_to_num(0, 0)
        error = max(own.eps, 4 * F32.eps) * size + max(own.tiny * own.eps, F32.tiny)
        return error + 4 * F32.eps * _largest(size) if is_gradient(name) else error

    def _unexplained(self, name, ours, doubted, centres, is_repair=False):
        """The doubted elements that no centre explains, with the spread that rounding gives."""
        spread, seen = torch.zeros_like(ours), 0
        base = (self.limit if is_repair else self.exact)[name]
        for count in (0, *SHAKES):
            for seed in range(seen, count):
                moved = self.shaken(seed, is_repair)[name]
                spread = spread.max((moved - base).abs().nan_to_num(0, 0))
                # Rounding alone can make this element NaN or inf, or finite, so it has no digits.
                is_flipped = ~same_kind(moved, base) & (moved.isfinite() == ours.isfinite())
                doubted = doubted & ~is_flipped
            seen = count
            is_noise = (base.abs() > 1e3) & (2 * spread > base.abs())  # as a quotient by it is
            doubted = doubted & ~(is_noise & ~ours.isfinite())
            for centre in centres:
                is_near = (ours - centre).abs() <= self._rounding(name, centre) + 3 * spread
                doubted = doubted & ~is_near
            if not doubted.any():
                break
        return doubted

    def _faults(self, name, ours, eager, strict, is_moot):
        was, now, exact = eager.isfinite(), ours.isfinite(), self.exact[name]
        is_closer = (ours - exact).abs() <= 2 * (eager - exact).abs()
        wrong = self._unexplained(name, ours, was & now & ~is_closer, [eager, exact])
        if wrong.any() and not strict:
            wrong = self._wrong_repairs(name, ours, wrong, is_required=True)
        yield "is further from the truth than eager", wrong
        if (wrong := was & ~now & ~same_kind(ours, exact)).any():
            wrong &= strict or ~same_kind(ours, self.limit[name])
            # A gradient's sum over a row of fills may overflow, as docs/losses.md says.
            wrong &= not (is_gradient(name) and is_moot and self._exact[1].depends_on_order)
            yield "was finite", self._unexplained(name, ours, wrong, [])
        if (repaired := ~was & now).any():
            yield from self._repairs(name, ours, repaired, strict, is_moot)
        changed = ~was & ~now & ~same_kind(ours, eager) & same_kind(eager, exact)
        if is_gradient(name):
            changed &= ours == -eager
        if changed.any():
            if not strict:
                # A NaN that was an artefact may have covered an infinity.
                changed &= ~(eager.isnan() & ~self.promises.real[name].isnan())
                changed &= ~same_kind(ours, self.limit[name]) & (not self._exact[1].is_left)
                # The logarithm of a tiny negative number is -inf once that has rounded to 0.
                for moved in (_near(0), _near(1e-3)):
                    changed &= ~same_kind(ours, self.tape.replay(_narrow_limit, moved)[name])
            # An infinity whose sign rounding decides is a quotient by 0 of what cancels to 0.
            for seed in range(SHAKES[-1] if changed.any() else 0):
                changed &= ~(exact.isinf() & (self.shaken(seed, False)[name] == -exact))
            yield "is another of NaN, inf and -inf", changed

    def _repairs(self, name, ours, repaired, strict, is_moot):
        exact = self.exact[name]
        if strict:
            # A compiler computes halves in float32, where they stay in range.
            if self.tape.epsilon(self.eager[name]) > F32.eps or self._exact[1].depends_on_order:
                repaired = self._unexplained(name, ours, repaired, [exact])
            yield "is repaired although numerics is strict", repaired
            return
        if not is_gradient(name):
            is_real = repaired & exact.isnan() & self.promises.real[name].isnan()
            yield "hides a real NaN", self._unexplained(name, ours, is_real, [])
        wrong = repaired & ~((ours - exact).abs() <= self._rounding(name, exact))
        if wrong.any() and not (is_gradient(name) and is_moot):
            yield "is a repair to the wrong number", self._wrong_repairs(name, ours, wrong)

    def _wrong_repairs(self, name, ours, wrong, is_required=False):
        """With `is_required` eager is finite, and a repair further up may have changed it."""
        # A reference has no slope to offer unless it has a value.
        is_usable = is_required or not is_gradient(name) or self._has_finite_outputs(self.limit)
        if is_usable:
            wrong = self._unexplained(name, ours, wrong, [self.limit[name]], is_repair=True)
        if not wrong.any():
            return wrong
        if is_gradient(name) and re.search(TESTS_FOR_NAN, self.program.source):
            if self._has_finite_outputs(self.discarding):
                wrong = self._unexplained(name, ours, wrong, [self.discarding[name]])
        # Another input's zeros move too, which adds terms in the distance. Extrapolation cancels
        # them. The longest step is for a pole in a product of zeros, where the others lose digits.
        for step, weights in EXTRAPOLATIONS:
            moved = [
                self.tape.replay(arithmetics.limit, _near((i + 1) * step))[name]
                for i in range(len(weights))
            ]
            nearer, far = moved[:2]
            limit = sum(weight * x for weight, x in zip(weights, moved, strict=True))
            left_over = 1e-5 * nearer.abs() + 1e-2 * (far - nearer).abs()  # of the next order
            is_settled = (far - nearer).abs() <= 2 * nearer.abs()
            is_the_limit = is_settled & nearer.isfinite() & ((ours - limit).abs() <= left_over)
            wrong = wrong & ~is_the_limit
        near = [each[name] for each in self.approached]
        for distance, x in zip(DISTANCES, near, strict=True):
            if is_gradient(name) and distance in DISTANCES[-2:]:
                continue  # so near, the terms of a slope cancel to nothing
            if distance == 0 and not (is_usable or self._has_finite_outputs(self.approached[0])):
                continue
            slack = max(1e-4, 5 * distance, 4 * self.tape.epsilon(self.eager[name]))
            size = x.abs().nan_to_num(0, 0)
            size = _largest(size) if is_gradient(name) else size
            wrong = wrong & ~((ours - x).abs() <= slack * size + distance + 1e-6)
        if wrong.any() and not is_gradient(name):  # Another term of a sum may be a rounded half.
            x = self.tape.replay(_limit_in_halves, _near(1e-5))[name]
            wrong = wrong & ~((ours - x).abs() <= 1e-4 * x.abs().nan_to_num(0, 0) + 1e-5)
        if is_gradient(name) and not is_required:  # an infinite slope counts as 0
            wrong = wrong & ~(near[2].abs() > 2 * near[1].abs())
        if self._exact[1].is_left and not is_required:
            wrong = wrong & self.exact[name].isfinite()
        return wrong


def _near(distance):
    return lambda x: afar(x).masked_fill(x == 0, distance) if x.ndim else x


def _narrow_limit(call, *args):
    result = arithmetics.limit(call, *args)
    return result.to(call.dtype) if isinstance(result, torch.Tensor) else result


def _limit_in_halves(call, *args):
    """Only what is a half in eager is rounded."""
    return (_narrow_limit if call.dtype.itemsize == 2 else arithmetics.limit)(call, *args)


def _largest(x):
    return x.amax(-1, keepdim=True) if x.numel() else x


class _Limited:
    """A call that keeps the contract's conventions."""

    def __init__(self, call):
        self.call, self.name, self.dtype, self.func = call, call.name, call.dtype, call.func
        self.is_backward = call.is_backward

    def __call__(self, *args):
        return arithmetics.limit(self.call, *args)
