"""Any pointwise operation, with the slopes that autograd gives it, kinks included.

The one call is traced down to simple ATen operators. It holds no hook and no autograd.Function, so
tracing it loses nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass._torch import fakes
from fusepass.rows import expressions as ex
from fusepass.rows.expressions import ONE, Expr, Fn, call, const, equal, maximum, where


class Unsupported(Exception):
    pass


def _minimum(a: Expr, b: Expr) -> Expr:
    return where((a < b) | ~equal(a, a), a, b)


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = maximum(x, low) if low else x
    return _minimum(x, high) if high else x


def _power(x: Expr, exponent: Expr) -> Expr:
    n = exponent.number
    if n is None or abs(n) > 4 or n * 2 % 1:
        return call(Fn.POW, x, exponent)
    result = ex.product([x] * int(abs(n)) + [call(Fn.SQRT, x)] * bool(n % 1))
    return call(Fn.POW, x, exponent) if n % 1 and abs(n) > 1 else result if n >= 0 else ONE / result


def _cast(x: Expr, dtype: torch.dtype | None = None, **_: object) -> Expr:
    if dtype not in (None, torch.bool) and not dtype.is_floating_point and not x.is_boolean:  # type: ignore[union-attr]
        raise Unsupported
    return x if dtype is None else ex.as_boolean(x) if dtype == torch.bool else ex.as_number(x)


def _function(fn: Fn) -> Callable[..., Expr]:
    return lambda *args: call(fn, *args)


_ATEN: dict[str, Callable[..., Expr]] = {
    **{fn.name.lower(): _function(fn) for fn in Fn if fn.value >= Fn.MUL.value},
    **{
        f"{kind}_{fn.name.lower()}": _function(fn)
        for kind in ("logical", "bitwise")
        for fn in (Fn.AND, Fn.OR, Fn.NOT)
    },
    **dict.fromkeys(
        ["alias", "detach", "clone", "lift_fresh_copy", "expand"], lambda x, *_, **__: x
    ),
    **dict.fromkeys(["full", "full_like"], lambda _, number, **__: number),
    "scalar_tensor": lambda number, **_: number,
    "copy_": lambda _, source: source,
    "_to_copy": _cast,
    "convert_element_type": _cast,
    "add": lambda a, b, alpha=ONE: a + b * alpha,
    "sub": lambda a, b, alpha=ONE: a - b * alpha,
    "where": where,
    "ne": lambda a, b: ~equal(a, b),
    "gt": lambda a, b: b < a,
    "ge": lambda a, b: call(Fn.LE, b, a),
    "isnan": lambda x: ~equal(x, x),
    "isinf": lambda x: equal(call(Fn.ABS, x), math.inf),
    "maximum": maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "hardtanh": _clamp,
    "relu": lambda x: maximum(x, ex.ZERO),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "pow": _power,
    "reciprocal": lambda x: ONE / x,
    "rsqrt": lambda x: ONE / call(Fn.SQRT, x),
    "exp2": lambda x: call(Fn.EXP, x * math.log(2)),
    "log2": lambda x: call(Fn.LOG, x) / math.log(2),
    "log10": lambda x: call(Fn.LOG, x) / math.log(10),
}


def differentiated(
    node: Node, operands: dict[Node, Expr], wanted: list[Node]
) -> tuple[Expr, list[Expr]]:
    """The result of a pointwise node on these operands, and its slope in each wanted one."""

    def with_slopes(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = dict(zip(operands, tensors, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        function: Any = (
            getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
        )
        result = function(*args, **kwargs)
        leaves = [given[source] for source in wanted]
        return [
            result,
            *(torch.autograd.grad(result, leaves, torch.ones_like(result)) if leaves else ()),
        ]

    kinds = [
        (torch.bool if x.is_boolean else torch.float32, n in wanted) for n, x in operands.items()
    ]
    try:
        graph = fakes.traced_to_aten(with_slopes, kinds)
        values: dict[Node, Any] = dict(
            zip(graph.find_nodes(op="placeholder"), operands.values(), strict=True)
        )
        for step in graph.nodes:
            if step.op == "call_function":
                values[step] = _evaluated(step, values)
                if fakes.written_arguments(step.target):
                    values[step.all_input_nodes[0]] = values[step]
        result, *slopes = (values[each] for each in graph.output_node().args[0])  # type: ignore[union-attr, index]
    except (RuntimeError, TypeError, KeyError, AttributeError) as error:
        raise Unsupported from error
    return result, slopes


def _evaluated(step: Node, values: dict[Node, Expr]) -> Expr:
    def operand(argument: object) -> object:
        if isinstance(argument, Node):
            return values[argument]
        return const(argument) if isinstance(argument, (int, float)) else argument

    function = _ATEN[fakes.qualified_name(step.target)[1].replace("and_", "and")]
    return function(*map(operand, step.args), **{k: operand(v) for k, v in step.kwargs.items()})
