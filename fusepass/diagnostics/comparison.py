"""Checks one output or gradient against the contract. No tolerance depends on that result."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusepass.reporting import text

# "Within rounding": this many units of the dtype's epsilon, for float32 and wider, then for halves.
_ROUNDINGS, _HALF_ROUNDINGS = 64, 4
_FLOAT64_ERROR = 1e-3  # relative, of a formula that is so unstable that it fails in eager
_SPREADS = 4  # a few runs do not show the worst that rounding can do


@dataclass(frozen=True)
class Check:
    """One output or gradient. Errors are the largest absolute ones against float64."""

    name: str
    repaired: int  # not finite in eager, finite under fusepass
    still_not_finite: int
    eager_error: float
    fusepass_error: float
    breach: str | None = None
    rules: tuple[str, ...] = ()  # those without which the breach goes away
    stock_agrees: bool = False  # stock Inductor has the same breach
    really_not_finite: int = 0  # in eager too. A -inf among finite elements counts as a mask's


def compare(
    name: str,
    eager: Tensor,
    got: Tensor | None,
    exact: Tensor | None,
    strict: bool,
    stock: Tensor | None = None,
    disturbed: Sequence[Tensor] = (),
) -> Check:
    """Stock Inductor rounds in other places than eager. So a finite result that equals `stock`
    passes if it is about as near to float64 as `disturbed`, eager's runs with other rounding.
    """
    got = torch.zeros_like(eager) if got is None else got
    if got.shape != eager.shape or got.dtype != eager.dtype:
        mismatch = f"it is {got.dtype} {list(got.shape)}, not {eager.dtype} {list(eager.shape)}"
        return Check(name, 0, 0, 0.0, 0.0, mismatch)
    exact = eager if exact is None or exact.shape != eager.shape else exact
    roundings = _HALF_ROUNDINGS if eager.element_size() < 4 else _ROUNDINGS
    is_inexact = eager.is_floating_point() or eager.is_complex()
    limits = torch.finfo(eager.dtype) if is_inexact else None
    unit, underflow = (roundings * limits.eps, limits.tiny) if limits else (0, 0)
    eager, got, exact = map(_widened, (eager, got, exact))
    was_finite, is_finite, is_known = eager.isfinite(), got.isfinite(), exact.isfinite()
    eager_error, error = (eager - exact).abs(), (got - exact).abs()
    truth = torch.where(is_known, exact, torch.where(was_finite, eager, 0))
    # Sums cancel, so rounding is relative to a typical element as well as to each one's own size.
    size = truth.abs() + _median(truth.abs()[truth != 0]) + underflow
    allowed = unit * size + 4 * _median(eager_error[was_finite & is_known])
    # A gradient that is truly 0, as that of a bias before a batch norm, is noise and nothing else.
    worst = _largest(eager_error[was_finite & is_known])
    if worst > _largest(exact.abs()[is_known]):
        allowed += 16 * worst
    # Where eager fails outright, the same formula may have few digits left in float64 too.
    slack = torch.where(was_finite, 2 * eager_error, _FLOAT64_ERROR * exact.abs())
    is_close = (error <= allowed + slack) & is_known
    is_close |= (got - eager).abs() <= allowed + unit * eager.abs().nan_to_num(0, 0)
    is_excused = is_shared = torch.zeros_like(is_close)
    if stock is not None and stock.numel() == got.numel():
        stock = _widened(stock)
        # Earlier layers in a narrow dtype leave a relative error, whatever this tensor's dtype is.
        noise = _median((eager_error / exact.abs())[was_finite & is_known & (exact != 0)])
        is_close |= is_known & (error <= allowed + slack + 8 * noise * exact.abs())
        # Stock widens halves, so it may be right, to a half's precision, where eager fails.
        half_unit = _HALF_ROUNDINGS * torch.finfo(torch.bfloat16).eps
        spread = max(worst, _spread(disturbed, truth, was_finite))
        margin = allowed + _SPREADS * spread + torch.where(was_finite, 0, half_unit * size)
        has_no_truth = ~was_finite & ~is_known
        is_plausible = ((got - truth).abs() <= margin) | has_no_truth
        gap = (got - stock).abs()
        is_excused = is_plausible & (gap <= allowed + unit * stock.abs().nan_to_num(0, 0))
        is_shared = torch.isclose(got, stock, rtol=unit, atol=0, equal_nan=True) | (gap <= margin)
    is_repaired = ~was_finite & is_finite
    breaches = {
        "finite in eager and not under fusepass": was_finite & ~is_finite & (is_known | strict),
        "further from the truth than eager": was_finite & is_finite & ~is_close,
        "repaired to a value that float64 contradicts": is_repaired & is_known & ~is_close,
        "repaired although numerics is strict": is_repaired & strict,
    }
    breach, is_wrong = None, torch.zeros_like(is_close)
    for problem, where in breaches.items():
        where = where & ~is_excused
        is_wrong |= where
        if breach is None and where.any():
            i = int(where.nonzero()[0])
            example = f"element {i} is {got[i]:.7g}, eager {eager[i]:.7g}, float64 {exact[i]:.7g}"
            breach = f"{text.counted(int(where.sum()), 'element')} {problem}; {example}"
    stock_agrees = breach is not None and bool(is_shared[is_wrong].all())
    if stock_agrees:
        breach = f"{breach}; stock Inductor gives the same"
    counts = int(is_repaired.sum()), int((~is_finite).sum())
    errors = worst, _largest(error[is_finite & is_known])
    is_a_mask = (got.real == -torch.inf) & is_finite.any() & name.startswith("output")
    real = int((~was_finite & ~is_finite & ~is_a_mask).sum())
    return Check(name, *counts, *errors, breach, stock_agrees=stock_agrees, really_not_finite=real)


def _widened(x: Tensor) -> Tensor:
    return x.to("cpu", torch.promote_types(x.dtype, torch.float64)).flatten()


def _spread(runs: Sequence[Tensor], truth: Tensor, included: Tensor) -> float:
    errors = [(_widened(run) - truth).abs() for run in runs if run.numel() == truth.numel()]
    return max((_largest(error[included & error.isfinite()]) for error in errors), default=0.0)


def _median(values: Tensor) -> float:
    return float(values.median()) if values.numel() else 0.0


def _largest(values: Tensor) -> float:
    return float(values.max()) if values.numel() else 0.0
