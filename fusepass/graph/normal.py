"""The normal form of arithmetic: a sum of signed terms, and a product of factors.

It is for reading. `rebuilt` writes the user's own order of operations again, so that a rewrite of
one factor rounds and overflows as the original did.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch

from fusepass.graph.composites import composite
from fusepass.graph.table import HALVES, Op
from fusepass.graph.values import Value

_MOST_FACTORS, _MOST_TERMS = 16, 16  # so that matching stays linear in the graph
_SIGNS = {Op.ADD: (1, 1), Op.SUB: (1, -1), Op.NEG: (-1,)}
SUMS, PRODUCTS = tuple(_SIGNS), (Op.MUL, Op.NEG, Op.DIV)


@dataclass
class Product:
    """sign * constants * factors / divisors, in any order and grouping. A stop-gradient stays on
    the factor that it was written on.
    """

    sign: int = 1
    constants: list[Value] = field(default_factory=list)
    factors: list[Value] = field(default_factory=list)
    divisors: list[Value] = field(default_factory=list)

    @property
    def masks(self) -> list[Value]:
        return [factor for factor in self.factors if factor.bounds.is_mask]

    @property
    def sources(self) -> list[Value]:
        """The factors, behind their stop-gradients."""
        return [factor.behind(Op.DETACH) for factor in self.factors]


def product(value: Value, is_one_factor: Callable[[Value], bool] = lambda _: False) -> Product:
    found, pending, budget = Product(), [value.core], _MOST_FACTORS
    while pending:
        value = pending.pop()
        if value.op not in PRODUCTS or budget == 0 or is_one_factor(value):
            (found.constants if is_constant(value) else found.factors).append(value)
            continue
        budget -= 1
        operands = [arg.core for arg in value.args]
        if value.op is Op.NEG:
            found.sign = -found.sign
        elif value.op is Op.DIV:
            found.divisors.append(operands.pop())
        pending += reversed(operands)
    return found


def terms(value: Value, most: int = _MOST_TERMS) -> list[tuple[int, Value]]:
    """Each term with its sign, from opening at most that many sums and negations."""
    found, pending = [], [(1, value.core)]
    while pending:
        sign, value = pending.pop()
        if not most or value.op not in SUMS:
            found.append((sign, value))
            continue
        most -= 1
        parts = zip(_SIGNS[value.op], value.args, strict=True)
        pending += [(sign * own, arg.core) for own, arg in parts][::-1]
    return found


def affine(value: Value, scale: float = 1, depth: int = 5) -> dict[Value | None, float]:
    """The value as a sum of multiples of others. None stands for 1."""
    value = value.core
    found: dict[Value | None, float] = {None: 0}
    if value.number is not None:
        return {None: scale * value.number}
    parts = product(value)
    numbers = [c.number for c in (*parts.constants, *parts.divisors)]
    if value.op in (Op.ADD, Op.SUB) and depth > 0:
        for sign, term in terms(value, most=1):
            for key, amount in affine(term, scale * sign, depth - 1).items():
                found[key] = found.get(key, 0) + amount
        return {key: amount for key, amount in found.items() if amount or key is None}
    is_a_multiple = parts.factors != [value] and len(parts.factors) == 1 and all(numbers)
    if is_a_multiple and depth > 0:
        split = len(parts.constants)
        factor = parts.sign * math.prod(numbers[:split]) / math.prod(numbers[split:])
        return affine(parts.factors[0], scale * factor, depth - 1)
    return {None: 0, value: scale}


def is_constant(value: Value) -> bool:
    return value.op in (Op.CONST, Op.SCALAR)


def is_square_root(value: Value) -> bool:
    return value.op is Op.SQRT or (value.op is Op.POW and value.args[1].number == 0.5)


def negated(x: Value) -> Value:
    return x.core.args[0] if x.core.op is Op.NEG else -x


@composite(Op.CAST, is_transparent=True)
def positive_zero(value: Value) -> Value:
    """The value, with +0 for -0. A logarithm and a difference never give -0."""
    return 0.0 - negated(value)  # Inductor would drop a plain `+ 0.0`


def was_made_positive(value: Value) -> bool:
    while value is not value.core and value.params.get("composite") is not positive_zero:
        value = value.args[0]
    return value is not value.core


def _rounded_as(old: Value, new: Value) -> Value:
    """A half's other readers see it rounded, and a difference with one may be exactly 0."""
    is_wider = old.dtype in HALVES and new.dtype == torch.float32
    return _narrowed(new, dtype=old.dtype) if is_wider else new


@composite(Op.CAST, is_transparent=True)
def _narrowed(value: Value, *, dtype: torch.dtype | None) -> Value:
    return value.apply("to", value, dtype)


def rebuilt(value: Value, substitutes: dict[Value, Value], as_sum: bool = False) -> Value:
    """The same product, or the same sum, with some of its factors or terms substituted."""

    @cache
    def visit(outer: Value, depth: int) -> Value:
        inner = outer.core
        if inner in substitutes or depth == 0 or inner.op not in (SUMS if as_sum else PRODUCTS):
            return _rounded_as(outer, substitutes.get(inner, outer))
        count = 1 if inner.op is Op.DIV else 2
        args = tuple(visit(arg, depth - 1) for arg in inner.args[:count]) + inner.args[count:]
        if args == inner.args:
            return outer
        result = inner.apply(inner.op, *args)
        return positive_zero(result) if was_made_positive(outer) else result

    return visit(value, _MOST_TERMS if as_sum else _MOST_FACTORS + 2)
