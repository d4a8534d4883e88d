"""Quotients that are 0 / 0 at one point and smooth through it, such as sin(x) / x."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, reduce
from typing import Any

import sympy
import torch

from fusepass.graph.bounds import is_nonzero
from fusepass.graph.maths import absolute, detach, eq, where
from fusepass.graph.normal import Product, is_constant, is_square_root, product
from fusepass.graph.refusals import LimitReached
from fusepass.graph.table import Op
from fusepass.graph.values import Value
from fusepass.patterns import REPAIR, A, B, rule
from fusepass.rules.shared.formulas import only_where

_ORDER, _DEEPEST, _MOST_VARIABLES = 14, 7, 8
# The slope of each function's square at the edge where the function is 0.
_SLOPES_OF_SQUARES = {Op.SQRT: 1.0, Op.POW: 1.0, Op.ACOS: -2.0, Op.ACOSH: 2.0}
_X = sympy.Symbol("x")
_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    **{op: getattr(sympy, str(op)) for op in (Op.SIN, Op.COS, Op.TAN, Op.ASIN, Op.ATAN)},
    **{op: getattr(sympy, str(op)) for op in (Op.SINH, Op.COSH, Op.TANH, Op.ASINH, Op.ATANH)},
    **{op: getattr(sympy, str(op)) for op in (Op.EXP, Op.LOG, Op.ERF)},
    Op.EXPM1: lambda x: sympy.exp(x) - 1,
    Op.LOG1P: lambda x: sympy.log(1 + x),
}
_ANALYTIC: dict[Op, Callable[..., Any]] = _FUNCTIONS | {
    **{Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul, Op.NEG: operator.neg},
    **{Op.DIV: operator.truediv, Op.POW: operator.pow, Op.SQRT: sympy.sqrt},
}


def _is_analytic(value: Value) -> bool:
    return value.op in _ANALYTIC


def _in_terms_of(x: Value, value: Value, depth: int = _DEEPEST) -> Any:
    """The value as a formula in x that is analytic at x = 0, or None."""
    value = value.core
    if value is x:
        return _X
    if value.number is not None:
        return sympy.Rational(value.number) if math.isfinite(value.number) else None
    if is_square_root(x) and value is x.args[0].core:
        return _X**2
    if x.op is Op.SUB and value is x.args[0].core and x.args[1].number == 1:
        return _X + 1
    function = _ANALYTIC.get(value.op)
    if depth == 0 or function is None:
        return None
    args = [_in_terms_of(x, arg, depth - 1) for arg in value.args]
    if any(arg is None for arg in args):
        return None
    is_whole_power = value.op is Op.POW and args[1].is_Integer and args[1] >= 0
    if value.op in (Op.SQRT, Op.POW, Op.LOG) and not is_whole_power:
        return function(*args) if args[0].subs(_X, 0).is_positive else None
    return None if value.op is Op.DIV and args[1].subs(_X, 0) == 0 else function(*args)


def _inside(value: Value, depth: int = _DEEPEST, is_deep: bool = False) -> Iterator[Value]:
    """The values under a transcendental function, and whatever they are simple formulas of."""
    value = value.core
    # A bool approaches nothing: it equals its own cube, which would have another limit.
    if is_deep and not is_constant(value) and value.dtype is not torch.bool:
        yield value
    if depth > 0 and _is_analytic(value):
        is_exponential = value.op is Op.POW and is_constant(value.args[0])
        for arg in value.args:
            yield from _inside(arg, depth - 1, is_deep or value.op in _FUNCTIONS or is_exponential)


@cache
def _series(above: Any, below: Any) -> tuple[float, ...] | None:
    """The first coefficients of the quotient, if it has a pole at 0 that can be removed."""
    if above.subs(_X, 0) != 0 or below.subs(_X, 0) != 0 or (above / below).is_rational_function(_X):
        return None
    numerator, denominator = (
        [f.series(_X, 0, _ORDER).removeO().coeff(_X, n) for n in range(_ORDER)]
        for f in (above, below)
    )
    zeros = next((n for n, c in enumerate(denominator[:5]) if c != 0), None)
    if zeros is None or any(numerator[:zeros]):
        return None
    found: list[float] = []
    for n in range(_ORDER - zeros):
        known = sum(float(denominator[zeros + n - k]) * c for k, c in enumerate(found))
        found.append((float(numerator[zeros + n]) - known) / float(denominator[zeros]))
    return tuple(found)


def _radius(series: tuple[float, ...], dtype: torch.dtype | None) -> float | None:
    """Within it, the terms that were cut off are under a rounding error, in the slope too."""
    lead, size = next(((n, abs(c)) for n, c in enumerate(series) if c), (len(series), 0))
    error = torch.finfo(dtype or torch.float64).eps / 64 * size
    last = [(n - lead, abs(c)) for n, c in enumerate(series)][-2:]
    radii = [(error / c) ** (1 / n) for n, c in last if c and n > 0]
    return min(radii) if radii else None


def _with_slope_at_edges(near: Value, x: Value, curvature: float) -> Value:
    """A series in sqrt(u) with no linear term is smooth in u. Autograd goes through the root, whose
    slope at 0 counts as 0, so the slope of curvature * x^2 is added there. No value changes.
    """
    parts = product(x)
    for index, root in enumerate(parts.factors):
        has_an_edge = is_square_root(root) or root.op in (Op.ACOS, Op.ACOSH)
        if not has_an_edge or not root.differentiable:
            continue
        others = [*parts.factors[:index], *parts.factors[index + 1 :], *parts.constants]
        scale: Any = reduce(operator.mul, others, detach(root) + 1)
        scale = detach(reduce(operator.truediv, parts.divisors, scale))
        slope = scale * scale * (curvature * _SLOPES_OF_SQUARES[root.op])
        is_at_edge = eq(root, 0) & eq(x, 0)
        u = only_where(is_at_edge, root.args[0])
        near = near - where(is_at_edge, (detach(u) - u) * where(is_at_edge, slope, 0.0), 0.0)
    return near


@rule("logexp.removable", REPAIR, A / B, example="sin(x) / x")
def removable(b: Value, root: Value) -> Value | None:
    """Near 0, a quotient such as sin(x) / x, expm1(x) / x or (1 - cos(x)) / x^2 is its power
    series, which is finite and keeps its digits.
    """
    if is_constant(b) or is_nonzero(b):
        return None
    above, below = product(root.args[0]), product(b)
    factors = (*above.factors, *above.constants, *below.factors, *below.constants)
    variables = list(dict.fromkeys(x for f in factors for x in _inside(f)))[:_MOST_VARIABLES]
    differences = [f for f in below.factors if f.op is Op.SUB]  # as in log(x) / (x - 1)
    for x in variables + differences if variables and not below.divisors else ():
        quotient, multipliers, divisors = _split(x, above, below)
        series = _series(*quotient)
        if series and (radius := _radius(series, root.view.precision)):
            is_near = absolute(x) < radius
            small = where(is_near, x, 0.0)
            near = small * series[-1] + series[-2]
            for coefficient in series[-3::-1]:
                near = small * near + coefficient
            if series[1] == 0:
                near = _with_slope_at_edges(near, x, series[2])
            near = reduce(operator.truediv, divisors, reduce(operator.mul, multipliers, near))
            far = root.args[0] / where(is_near, 1.0, root.args[1])
            return where(is_near, only_where(is_near, near), only_where(~is_near, far))
    _check_within_reach(root)
    return None


def _split(x: Value, above: Product, below: Product) -> tuple[Any, list[Value], list[Value]]:
    """above / below as a quotient of two formulas in x, times some values and over some others."""
    upper, lower = [*above.factors, *above.constants], [*below.factors, *below.constants]
    formulas = {f: each for f in upper + lower if (each := _in_terms_of(x, f)) is not None}
    multipliers = [f for f in upper if f not in formulas]
    divisors = [f for f in lower if f not in formulas] + above.divisors
    numerator = sympy.Mul(*(formulas[f] for f in upper if f in formulas)) * above.sign * below.sign
    denominator = sympy.Mul(*(formulas[f] for f in lower if f in formulas))
    # In expm1(a * t) / a, the divisor is some of the factors of x.
    parts = product(x)
    shared = Counter(f for f in parts.factors if f in lower) & Counter(divisors)
    if shared and denominator.is_number and not parts.divisors:
        denominator, others = denominator * _X * parts.sign, [*parts.factors, *parts.constants]
        for factor in shared.elements():
            divisors.remove(factor)
            others.remove(factor)
        multipliers += others
    return (numerator, denominator), multipliers, divisors


def _check_within_reach(quotient: Value) -> None:
    """Refuses a quotient that is a formula in one tensor, and too deep to have been expanded."""

    def operands(values: Iterable[Value]) -> set[Value]:
        return {arg.core for value in values if _is_analytic(value) for arg in value.args}

    variables, has_a_function = 0, False
    for value in quotient.cone(_is_analytic):
        has_a_function |= value.op in _FUNCTIONS
        if not _is_analytic(value) and not is_constant(value):
            variables += 1
        if variables > 1:
            return
    level = operands([quotient])
    for _ in range(_DEEPEST):
        level = operands(level)
    if has_a_function and any(map(_is_analytic, level)) and _is_zero_over_zero(quotient):
        raise LimitReached(
            f"this quotient is 0 / 0 at 0, and more than {_DEEPEST} operations deep, too many to "
            "expand as a series",
            "simplify the formula, or use its series near 0",
        )


def _is_zero_over_zero(quotient: Value) -> bool:
    """At the point where its one variable is 0."""

    @cache
    def at_zero(value: Value) -> float:
        value = value.core
        function = _ANALYTIC.get(value.op)
        if function is None:
            return float(value.number or 0)
        return float(function(*(sympy.Float(at_zero(arg)) for arg in value.args)))

    try:
        return all(at_zero(side) == 0 for side in quotient.args)
    except (TypeError, ArithmeticError, RecursionError):  # it is undefined there, or far too deep
        return False
