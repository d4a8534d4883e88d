"""The notation of rules. On patterns it builds a pattern; on values, graph nodes."""

from collections.abc import Callable
from typing import Any, TypeVar

from fusepass.graph.table import Op

E = TypeVar("E", bound="Expression")


def _unary(op: Op) -> Callable[[E], E]:
    return lambda self: self.apply(op, self)


def _binary(op: Op) -> Callable[[E, E | float], E]:
    return lambda self, other: self.apply(op, self, other)


def _reflected(op: Op) -> Callable[[E, float], E]:
    return lambda self, other: self.apply(op, other, self)


class Expression:
    """`==` stays identity, which for values means the same computation. Use eq() for the test."""

    def apply(self: E, op: Op | str, *args: Any, **kwargs: Any) -> E:
        raise NotImplementedError

    __add__, __radd__ = _binary(Op.ADD), _reflected(Op.ADD)
    __sub__, __rsub__ = _binary(Op.SUB), _reflected(Op.SUB)
    __mul__, __rmul__ = _binary(Op.MUL), _reflected(Op.MUL)
    __truediv__, __rtruediv__ = _binary(Op.DIV), _reflected(Op.DIV)
    __neg__, __invert__ = _unary(Op.NEG), _unary(Op.NOT)
    __and__, __or__ = _binary(Op.AND), _binary(Op.OR)
    __lt__, __le__ = _binary(Op.LT), _binary(Op.LE)
    __gt__, __ge__ = _binary(Op.GT), _binary(Op.GE)


log, log2, log10, log1p, exp, expm1 = Op.LOG, Op.LOG2, Op.LOG10, Op.LOG1P, Op.EXP, Op.EXPM1
sigmoid, logsigmoid, sqrt = Op.SIGMOID, Op.LOGSIGMOID, Op.SQRT
absolute, eq, ne, where, clamp = Op.ABS, Op.EQ, Op.NE, Op.WHERE, Op.CLAMP
softmax, log_softmax = Op.SOFTMAX, Op.LOG_SOFTMAX
amax, total, mean, detach = Op.AMAX, Op.SUM, Op.MEAN, Op.DETACH
xlogy, xlog1py, entr = Op.XLOGY, Op.XLOG1PY, Op.ENTR
