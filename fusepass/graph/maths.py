"""The notation of rules. On patterns it builds a pattern; on values, graph nodes."""

from collections.abc import Callable
from typing import Any, TypeVar

from fusepass.graph.table import Op

E = TypeVar("E", bound="Expression")


def _operator(op: Op, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: "Expression", *others: Any) -> Any:
        return self.apply(op, *((*others, self) if reflected else (self, *others)))

    return apply


class Expression:
    """`==` stays identity, which for values means the same computation. Use eq() for the test."""

    def apply(self: E, op: Op | str, *args: Any, **kwargs: Any) -> E:
        raise NotImplementedError

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, reflected=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, reflected=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, reflected=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, reflected=True)
    __neg__, __invert__ = _operator(Op.NEG), _operator(Op.NOT)
    __and__, __or__ = _operator(Op.AND), _operator(Op.OR)
    __lt__, __le__ = _operator(Op.LT), _operator(Op.LE)
    __gt__, __ge__ = _operator(Op.GT), _operator(Op.GE)


log, log2, log10, log1p, exp, expm1 = Op.LOG, Op.LOG2, Op.LOG10, Op.LOG1P, Op.EXP, Op.EXPM1
sigmoid, logsigmoid, sqrt, acos, asin = Op.SIGMOID, Op.LOGSIGMOID, Op.SQRT, Op.ACOS, Op.ASIN
absolute, eq, ne, where, clamp, maximum = Op.ABS, Op.EQ, Op.NE, Op.WHERE, Op.CLAMP, Op.MAXIMUM
softmax, log_softmax, logsumexp = Op.SOFTMAX, Op.LOG_SOFTMAX, Op.LOGSUMEXP
amax, total, mean, detach = Op.AMAX, Op.SUM, Op.MEAN, Op.DETACH
xlogy, xlog1py, entr, logit = Op.XLOGY, Op.XLOG1PY, Op.ENTR, Op.LOGIT


def gate(live: Any, value: Any, absorbs: bool = False) -> Any:
    """The value itself, whose gradient is selected by `live` instead of multiplied by it."""
    return value.view.gated(live, value, absorbs) if value.differentiable else value
