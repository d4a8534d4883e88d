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


class Kind(Enum):
    INPUT = auto()  # a constant, or something read from the kernel's arguments
    REDUCTION = auto()  # one number for each row, which takes a pass over the row
    SHIFT = auto()  # a difference that `sums.py` must recognise, so it is never simplified
    ARITHMETIC = auto()
    LOGIC = auto()  # gives a boolean


@dataclass(frozen=True, eq=False)
class FnRow:
    """How a primitive is written for each target. `aten` names a function of torch.

    `cpp` and `triton` are format strings. They get the operands, the expression's `slot`, and the
    slot of its `label`. An empty spelling means that the target has code of its own for it.
    """

    kind: Kind
    aten: str = ""
    cpp: str = ""
    triton: str = ""


def _function(name: str, cpp: str = "", triton: str = "") -> FnRow:
    """By default it is the function of that name in `kernels/rows.h` and in libdevice."""
    return FnRow(Kind.ARITHMETIC, name, cpp or name + "({})", triton or f"libdevice.{name}({{}})")


def _infix(kind: Kind, aten: str, symbol: str) -> FnRow:
    return FnRow(kind, aten, f"{{}} {symbol} {{}}", f"{{}} {symbol} {{}}")


def _input(cpp: str, triton: str) -> FnRow:
    return FnRow(Kind.INPUT, "", cpp, triton)


class Fn(Enum):
    """The primitives. A comment in brackets lists the operands."""

    CONST = FnRow(Kind.INPUT)
    LENGTH = _input("all(a.n)", "tl.full([], 0, tl.float32) + n")  # of the row
    LOAD = _input(  # an element of a wide or per-column input
        "load(in{slot} + i, part)",
        "tl.load(in{slot} + i, (i < in{slot}_reach) & live, 0).to(tl.float32)",
    )
    ROW = _input("all(*in{slot})", "tl.load(in{slot})")  # a per-row input
    LABEL = _input("all(*in{slot})", "label{slot}.to(tl.float32)")  # an input that names a column
    AT = _input(  # (label): an input's element in the label's column
        "one(in{slot} + *in{label})", "tl.load(in{slot} + label{label}, live, 0).to(tl.float32)"
    )
    IS_LABEL = _input("columns(i) == label{label}", "i == label{label}")  # (label)
    COLUMN = _input("__builtin_convertvector(columns(i), Floats)", "i.to(tl.float32)")  # its index
    TANGENT = _input("all(*tangent{slot})", "tl.load(tangent{slot})")  # a result's gradient

    SHIFT_MAX = FnRow(Kind.REDUCTION)  # (x): the maximum, clamped to be finite so that x can shift
    MAX = FnRow(Kind.REDUCTION)  # (x), ignoring NaN
    SUM = FnRow(Kind.REDUCTION)  # (x)
    # (x, decay, shift, weight): a sum that is taken in the same pass as the maxima that x uses.
    # Each time that those rise, it becomes (sum + weight * shift) * decay.
    RUNNING = FnRow(Kind.REDUCTION)
    MAX_DELTA = FnRow(Kind.SHIFT)  # (a SHIFT_MAX): its value before this block minus its value now
    SHIFTED = _infix(Kind.SHIFT, "sub", "-")  # (x, its SHIFT_MAX)

    ADD = _infix(Kind.ARITHMETIC, "add", "+")
    SUB = _infix(Kind.ARITHMETIC, "sub", "-")
    MUL = _infix(Kind.ARITHMETIC, "mul", "*")
    # Triton's own division is approximate, so x / x need not be 1.
    DIV = _function("div", "{} / {}", "tl.div_rn({}, {})")
    NEG = _function("neg", "-{}", "{} * -1.0")
    ABS = _function("abs", triton="tl.abs({})")
    FLOOR = _function("floor", triton="tl.floor({})")
    POW = _function("pow", "pow({}, {})", "libdevice.pow({}, {})")
    SQRT = _function("sqrt", triton="tl.sqrt_rn({})")
    EXP = _function("exp", triton="exponential({})")
    EXPM1 = _function("expm1")
    LOG = _function("log", triton="tl.log({})")
    LOG1P = _function("log1p")
    LOG2 = _function("log2")
    LOG10 = _function("log10")
    TANH = _function("tanh")
    SIGMOID = _function("sigmoid", triton="1 / (1 + exponential({} * -1.0))")
    ERF = _function("erf", "erf_by_lane({})")
    SIN = _function("sin", "sin_by_lane({})")
    COS = _function("cos", "cos_by_lane({})")
    WHERE = _function("where", "{} ? {} : {}", "tl.where({}, {}, {})")
    ROUND_BFLOAT16 = _function("", "rounded<BFloat16>({})", "{}.to(tl.bfloat16).to(tl.float32)")
    ROUND_FLOAT16 = _function("", "rounded<Half>({})", "{}.to(tl.float16).to(tl.float32)")

    EQ = _infix(Kind.LOGIC, "eq", "==")
    LT = _infix(Kind.LOGIC, "lt", "<")
    LE = _infix(Kind.LOGIC, "le", "<=")
    AND = _infix(Kind.LOGIC, "logical_and", "&")
    OR = _infix(Kind.LOGIC, "logical_or", "|")
    NOT = FnRow(Kind.LOGIC, "logical_not", "~{}", "~{}")


REDUCTIONS = tuple(fn for fn in Fn if fn.value.kind is Kind.REDUCTION)
POINTWISE = tuple(fn for fn in Fn if fn.value.kind in (Kind.ARITHMETIC, Kind.LOGIC))
ROUNDINGS = {torch.bfloat16: Fn.ROUND_BFLOAT16, torch.float16: Fn.ROUND_FLOAT16}
_BOOLEAN = (Fn.IS_LABEL, *(fn for fn in Fn if fn.value.kind is Kind.LOGIC))


def _unary(fn: Fn) -> Callable[["Expr"], "Expr"]:
    return lambda self: call(fn, self)


def _binary(fn: Fn) -> Callable[["Expr", "Operand"], "Expr"]:
    return lambda self, other: call(fn, self, other)


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    fn: Fn
    args: tuple["Expr", ...]
    number: float | None  # the value of a CONST
    slot: int  # which input is read, or for a TANGENT which result it belongs to
    absorbs_infinity: bool  # whether a decay of 0 removes an infinite RUNNING sum
    is_wide: bool
    stage: int

    @property
    def is_boolean(self) -> bool:
        return self.fn in _BOOLEAN or isinstance(self.number, bool)

    def with_args(self, args: Iterable["Expr"], slot: int | None = None) -> "Expr":
        """The same primitive on other operands, or on another slot, with no simplification."""
        slot = self.slot if slot is None else slot
        return node(
            self.fn, *args, number=self.number, slot=slot, absorbs_infinity=self.absorbs_infinity
        )

    __add__, __sub__ = _binary(Fn.ADD), _binary(Fn.SUB)
    __mul__, __truediv__ = _binary(Fn.MUL), _binary(Fn.DIV)
    __neg__, __invert__ = _unary(Fn.NEG), _unary(Fn.NOT)
    __lt__ = _binary(Fn.LT)

    def __gt__(self, other: "Operand") -> "Expr":
        return call(Fn.LT, other, self)

    def __and__(self, other: "Expr") -> "Expr":
        return call(Fn.AND, self, other)

    def __or__(self, other: "Expr") -> "Expr":
        return call(Fn.OR, self, other)


Operand = Expr | float
_interned: WeakValueDictionary[object, Expr] = WeakValueDictionary()


def node(
    fn: Fn, *args: Expr, number: float | None = None, slot: int = 0, absorbs_infinity: bool = False
) -> Expr:
    """Exactly this expression, with no simplification."""
    key = (fn, tuple(map(id, args)), repr(number), slot, absorbs_infinity)
    if (found := _interned.get(key)) is not None:
        return found
    stage = max((arg.stage for arg in args), default=0)
    if fn in REDUCTIONS:  # a running sum shares the pass of the maxima that it uses
        stage = max(stage, 1) if fn is Fn.RUNNING else stage + 1
    is_wide = fn in (Fn.LOAD, Fn.IS_LABEL, Fn.COLUMN) or (
        fn not in REDUCTIONS and any(a.is_wide for a in args)
    )
    found = _interned[key] = Expr(fn, args, number, slot, absorbs_infinity, is_wide, stage)
    return found


def const(x: Operand) -> Expr:
    if isinstance(x, Expr):
        return x
    return node(Fn.CONST, number=x if isinstance(x, bool) else rounded_to(torch.float32, float(x)))


ZERO, ONE, TRUE, FALSE = const(0), const(1), const(True), const(False)
LENGTH = node(Fn.LENGTH)
_FOLDS: dict[Fn, Callable[..., float]] = {
    **{Fn.ADD: operator.add, Fn.SUB: operator.sub, Fn.MUL: operator.mul, Fn.NEG: operator.neg},
    **{Fn.EQ: operator.eq, Fn.LT: operator.lt, Fn.LE: operator.le, Fn.NOT: operator.not_},
}


def call(fn: Fn, *operands: Operand) -> Expr:
    """fn(*operands), simplified in ways that change nothing except the sign of 0 in x + 0."""
    args = [const(operand) for operand in operands]
    if fn in (Fn.AND, Fn.OR, Fn.NOT):
        args = [as_boolean(arg) for arg in args]
    else:
        args = [as_number(arg) for arg in args]
    a, b = args[0], args[-1]
    if fn in _FOLDS and all(arg.fn is Fn.CONST for arg in args):
        return const(_FOLDS[fn](*(arg.number for arg in args)))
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
    return node(ROUNDINGS[dtype], x) if x.number is None else const(rounded_to(dtype, x.number))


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
        return a if condition.number else b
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
    """A condition and a value, such that x is that value where it holds and 0 elsewhere."""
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
    """The roots and all that they need, operands first. What is known counts as a leaf."""
    found: dict[Expr, None] = {}

    def visit(x: Expr) -> None:
        if x not in found:
            for arg in () if is_known(x) else x.args:
                visit(arg)
            found[x] = None

    for root in roots:
        visit(root)
    return list(found)


def _simplified_with(x: Expr, args: list[Expr]) -> Expr:
    if x.fn is Fn.WHERE:
        return where(*args)
    return call(x.fn, *args) if x.fn in POINTWISE else x.with_args(args)


def substituted(roots: list[Expr], substitute: Callable[[Expr], Expr | None]) -> list[Expr]:
    new: dict[Expr, Expr] = {}
    for x in ordered(roots, lambda x: substitute(x) is not None):
        new[x] = substitute(x) or _simplified_with(x, [new[arg] for arg in x.args])
    return [new[root] for root in roots]


def at(x: Expr, label: Expr) -> Expr:
    """The element of each row that its label names."""

    def one(part: Expr) -> Expr | None:
        if part.fn is Fn.LOAD:
            return node(Fn.AT, label, slot=part.slot)
        if part.fn is Fn.COLUMN:
            return label
        if part.fn is Fn.IS_LABEL:
            return TRUE if part.args[0] is label else node(Fn.EQ, part.args[0], label)
        return None if part.is_wide else part

    return substituted([x], one)[0]
