"""The arithmetic inside a row program, in float32. Equal expressions are the same object.

An expression is wide if it differs along the row. Its stage is the number of passes over the row
that must be over before it is known.
"""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from weakref import WeakValueDictionary

import torch

from fusepass.graph.rounding import rounded_to


class Fn(Enum):
    CONST = auto()
    LENGTH = auto()  # of the row
    LOAD = auto()  # an element of the wide or per-column input `value`
    ROW = auto()  # the per-row input `value`
    LABEL = auto()  # the integer input `value`, which names a column
    AT = auto()  # (label): the element of input `value` in that column
    IS_LABEL = auto()  # (label)
    TANGENT = auto()  # the gradient that arrives for result `value`

    TOP = auto()  # (x): a finite number that no finite element exceeds, to shift by
    MAX = auto()  # (x), ignoring NaN
    SUM = auto()  # (x)
    # (x, scale, shift, weight): a sum that runs beside the tops in x. When they rise, it becomes
    # (sum + weight * shift) * scale. `value` is 1 if a scale of 0 removes an infinite sum.
    RUNNING = auto()
    DROP = auto()  # (top): what it was before this block, minus what it is now
    SHIFTED = auto()  # (x, its top): their difference

    ADD, SUB, MUL, DIV, NEG, ABS, POW, SQRT = range(20, 28)
    EXP, EXPM1, LOG, LOG1P, TANH, SIGMOID, ERF, SIN, COS = range(30, 39)
    WHERE, EQ, LT, LE, AND, OR, NOT = range(40, 47)
    LOG2, LOG10, ROUND_BFLOAT16, ROUND_FLOAT16 = range(50, 54)


REDUCTIONS = (Fn.TOP, Fn.MAX, Fn.SUM, Fn.RUNNING)
ROUNDINGS = {torch.bfloat16: Fn.ROUND_BFLOAT16, torch.float16: Fn.ROUND_FLOAT16}
_BOOLEAN = (Fn.IS_LABEL, Fn.EQ, Fn.LT, Fn.LE, Fn.AND, Fn.OR, Fn.NOT)


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    fn: Fn
    args: tuple["Expr", ...]
    value: float
    is_wide: bool
    stage: int

    @property
    def is_boolean(self) -> bool:
        return self.fn in _BOOLEAN or isinstance(self.value, bool)

    @property
    def number(self) -> float | None:
        return self.value if self.fn is Fn.CONST else None

    def __add__(self, other: "Operand") -> "Expr":
        return call(Fn.ADD, self, other)

    def __sub__(self, other: "Operand") -> "Expr":
        return call(Fn.SUB, self, other)

    def __mul__(self, other: "Operand") -> "Expr":
        return call(Fn.MUL, self, other)

    def __truediv__(self, other: "Operand") -> "Expr":
        return call(Fn.DIV, self, other)

    def __neg__(self) -> "Expr":
        return call(Fn.NEG, self)

    def __lt__(self, other: "Operand") -> "Expr":
        return call(Fn.LT, self, other)

    def __gt__(self, other: "Operand") -> "Expr":
        return call(Fn.LT, other, self)

    def __and__(self, other: "Expr") -> "Expr":
        return call(Fn.AND, self, other)

    def __or__(self, other: "Expr") -> "Expr":
        return call(Fn.OR, self, other)

    def __invert__(self) -> "Expr":
        return call(Fn.NOT, self)


Operand = Expr | float
_interned: WeakValueDictionary[object, Expr] = WeakValueDictionary()


def node(fn: Fn, *args: Expr, value: float = 0) -> Expr:
    """Exactly this expression, with no simplification."""
    key = (fn, tuple(map(id, args)), repr(value))
    if (found := _interned.get(key)) is not None:
        return found
    stage = max((arg.stage for arg in args), default=0)
    stage += fn in REDUCTIONS and (fn is not Fn.RUNNING or not stage)
    is_wide = fn in (Fn.LOAD, Fn.IS_LABEL) or (
        fn not in REDUCTIONS and any(a.is_wide for a in args)
    )
    found = _interned[key] = Expr(fn, args, value, is_wide, stage)
    return found


def const(x: Operand) -> Expr:
    if isinstance(x, Expr):
        return x
    return node(Fn.CONST, value=x if isinstance(x, bool) else rounded_to(torch.float32, float(x)))


ZERO, ONE, TRUE, FALSE = const(0), const(1), const(True), const(False)
LENGTH = node(Fn.LENGTH)
_FOLDS: dict[Fn, Callable[..., float]] = {
    **{Fn.ADD: operator.add, Fn.SUB: operator.sub, Fn.MUL: operator.mul, Fn.NEG: operator.neg},
    **{Fn.EQ: operator.eq, Fn.LT: operator.lt, Fn.LE: operator.le, Fn.NOT: operator.not_},
}


def call(fn: Fn, *operands: Operand) -> Expr:
    """fn(*operands), simplified only in ways that are exact, but for the sign of 0 in x + 0."""
    args = [const(operand) for operand in operands]
    if fn in (Fn.AND, Fn.OR, Fn.NOT):
        args = [as_boolean(arg) for arg in args]
    else:
        args = [as_number(arg) for arg in args]
    a, b = args[0], args[-1]
    if fn in _FOLDS and all(arg.fn is Fn.CONST for arg in args):
        return const(_FOLDS[fn](*(arg.value for arg in args)))
    if fn in (Fn.NEG, Fn.NOT) and a.fn is fn:
        return a.args[0]
    if fn is Fn.DIV and b.number and _has_an_exact_reciprocal(b.number):
        return a * (1 / b.number)
    if fn is Fn.SUB and b is ZERO:
        return a
    if fn is Fn.MUL and -1 in (a.number, b.number):
        return -(b if a.number == -1 else a)
    if fn is Fn.ADD and b.fn is Fn.NEG:
        return a - b.args[0]
    if fn is Fn.EQ and a.fn is Fn.WHERE and a.args[1:] == (ONE, ZERO) and b is ZERO:
        return ~a.args[0]
    neutral = {Fn.ADD: ZERO, Fn.MUL: ONE, Fn.AND: TRUE, Fn.OR: FALSE}.get(fn)
    for x, y in ((a, b), (b, a)):
        decides = x.fn is Fn.CONST and x is not neutral
        if y is neutral or (fn in (Fn.AND, Fn.OR) and (decides or y in parts(fn, x))):
            return x
    return node(fn, *args)


def _has_an_exact_reciprocal(number: float) -> bool:
    fraction, exponent = math.frexp(abs(number))
    return fraction == 0.5 and abs(exponent) < 126


def rounded(x: Expr, dtype: torch.dtype | None) -> Expr:
    """As a tensor of that dtype would hold it."""
    if dtype not in ROUNDINGS or x.is_boolean or x.fn is ROUNDINGS[dtype]:
        return x
    return const(rounded_to(dtype, x.value)) if x.fn is Fn.CONST else node(ROUNDINGS[dtype], x)


def rounded_unless_tiny(x: Expr, dtype: torch.dtype | None) -> Expr:
    """An epsilon that is too small for float16 must still guard a value that stays in float32."""
    if dtype != torch.float16 or x.is_boolean:
        return rounded(x, dtype)
    smallest = torch.finfo(dtype).tiny
    is_tiny = call(Fn.ABS, x) < smallest if x.number is None else const(abs(x.number) < smallest)
    return where(is_tiny, x, rounded(x, dtype))


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    condition, a, b = as_boolean(condition), as_number(const(chosen)), as_number(const(otherwise))
    if condition.fn is Fn.CONST or a is b:
        return a if condition.value else b
    if condition.fn is Fn.NOT:
        return where(condition.args[0], b, a)
    return node(Fn.WHERE, condition, a, b)


def as_number(x: Expr) -> Expr:
    return where(x, 1, 0) if x.is_boolean else x


def as_boolean(x: Expr) -> Expr:
    return x if x.is_boolean else ~equal(x, 0)


def equal(a: Operand, b: Operand) -> Expr:
    return call(Fn.EQ, a, b)


def is_nan(x: Expr) -> Expr:
    return ~equal(x, x)


def is_finite(x: Expr) -> Expr:
    return call(Fn.ABS, x) < math.inf


def maximum(a: Expr, b: Expr) -> Expr:
    """NaN if either is."""
    return where((a > b) | is_nan(a), a, b)


def parts(fn: Fn, x: Expr) -> list[Expr]:
    """The operands of a run of one associative operation."""
    return [part for arg in x.args for part in parts(fn, arg)] if x.fn is fn else [x]


def selected(x: Expr) -> tuple[Expr, Expr]:
    """(a condition, a value), such that x is that value where it holds and 0 elsewhere."""
    if x.fn is Fn.WHERE and ZERO in x.args[1:]:
        condition, inner = (x.args[0], x.args[1]) if x.args[2] is ZERO else (~x.args[0], x.args[2])
        more, inner = selected(inner)
        return condition & more, inner
    return TRUE, x


def product(factors: Iterable[Expr]) -> Expr:
    return reduce(operator.mul, factors, ONE)


def every(conditions: Iterable[Expr]) -> Expr:
    return reduce(operator.and_, conditions, TRUE)


def some(conditions: Iterable[Expr]) -> Expr:
    return reduce(operator.or_, conditions, FALSE)


def ordered(
    roots: Iterable[Expr], is_known: Callable[[Expr], bool] = lambda _: False
) -> list[Expr]:
    """The roots and all that they need, operands first, not looking behind what is known."""
    found: dict[Expr, None] = {}

    def visit(x: Expr) -> None:
        if x not in found:
            for arg in () if is_known(x) else x.args:
                visit(arg)
            found[x] = None

    for root in roots:
        visit(root)
    return list(found)


def remade(x: Expr, args: list[Expr]) -> Expr:
    if x.fn is Fn.WHERE:
        return where(*args)
    is_arithmetic = x.fn.value >= Fn.ADD.value
    return call(x.fn, *args) if is_arithmetic else node(x.fn, *args, value=x.value)


def substituted(roots: list[Expr], substitute: Callable[[Expr], Expr | None]) -> list[Expr]:
    new: dict[Expr, Expr] = {}
    for x in ordered(roots, lambda x: substitute(x) is not None):
        new[x] = substitute(x) or remade(x, [new[arg] for arg in x.args])
    return [new[root] for root in roots]


def at(x: Expr, label: Expr) -> Expr:
    """The element of each row that its label names."""

    def one(part: Expr) -> Expr | None:
        if part.fn is Fn.LOAD:
            return node(Fn.AT, label, value=part.value)
        if part.fn is Fn.IS_LABEL:
            return TRUE if part.args[0] is label else node(Fn.EQ, part.args[0], label)
        return None if part.is_wide else part

    return substituted([x], one)[0]
