"""The notation of rules. On patterns it builds a pattern; on values, graph nodes."""

from collections.abc import Callable
from typing import Any, TypeVar

E = TypeVar("E", bound="Expression")


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: "Expression", *others: Any) -> Any:
        return self.apply(name, *((*others, self) if reflected else (self, *others)))

    return apply


class Expression:
    """`==` stays identity, which for values means the same computation. Use eq() for the test."""

    def apply(self: E, name: str, *args: Any, **kwargs: Any) -> E:
        raise NotImplementedError

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __neg__, __invert__ = _operator("neg"), _operator("not")
    __and__, __or__ = _operator("and"), _operator("or")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")


def _function(name: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        owner = next(a for a in args if isinstance(a, Expression))
        return owner.apply(name, *args, **kwargs)

    return call


log, log2, log10, log1p = map(_function, ["log", "log2", "log10", "log1p"])
exp, expm1, sigmoid, logsigmoid = map(_function, ["exp", "expm1", "sigmoid", "logsigmoid"])
sqrt, acos, asin, absolute = map(_function, ["sqrt", "acos", "asin", "abs"])
eq, ne, where, clamp, maximum = map(_function, ["eq", "ne", "where", "clamp", "maximum"])
softmax, log_softmax, logsumexp = map(_function, ["softmax", "log_softmax", "logsumexp"])
amax, total, mean, detach = map(_function, ["amax", "sum", "mean", "detach"])
xlogy, xlog1py, entr, logit = map(_function, ["xlogy", "xlog1py", "entr", "logit"])


def gate(live: Any, value: Any) -> Any:
    """The value itself, whose gradient is selected by `live` instead of multiplied by it."""
    return where(live, value, detach(value)) if value.differentiable else value
