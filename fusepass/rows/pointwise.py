"""Any pointwise operation, with the slopes that autograd gives it, kinks included.

The one call is traced down to simple ATen operators. It holds no hook and no autograd.Function, so
tracing it loses nothing.
"""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fusepass._torch import schemas, tracing
from fusepass.graph.calls import call_of
from fusepass.graph.editor import function_of
from fusepass.graph.effects import nodes_in
from fusepass.graph.names import op_of, tensor_of
from fusepass.graph.table import HALVES, PREDICATES, Op
from fusepass.rows import calculus
from fusepass.rows import expressions as ex
from fusepass.rows.calculus import Traced
from fusepass.rows.expressions import ONE, TRUE, Expr, Fn, call, const, equal, maximum, where

# Their backward selects the gradient, and does not multiply it.
CHOICES = (Op.CLAMP, Op.MAXIMUM, Op.MINIMUM, Op.RELU)
# Their backward keeps a tangent of 0 at any slope. Ours keeps tangent and slope apart, and cannot.
KEEP_ZERO_TANGENTS = (Op.XLOGY, Op.XLOG1PY)
# These take a number in the dtype of their tensor, and not in float32.
_ROUNDS_NUMBERS = "eq ne lt le gt ge clamp hardtanh full full_like scalar_tensor".split()
_KNOWN_TO_ROUND = {Op.CLAMP, Op.NAN_TO_NUM, *PREDICATES}
_TANGENT = ex.node(Fn.TANGENT, slot=-1)
_traces: dict[str, Graph] = {}


class Unsupported(Exception):
    pass


def _minimum(a: Expr, b: Expr) -> Expr:
    return where((a < b) | ex.is_nan(a), a, b)


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = maximum(x, low) if low else x
    return _minimum(x, high) if high else x


def _power(x: Expr, exponent: Expr) -> Expr:
    """The exponents that eager, too, takes by multiplying or by a root."""
    square, root = x * x, call(Fn.SQRT, x)
    powers = {0: ONE, 1: x, 2: square, 3: square * x, 4: square * square, 0.5: root}
    powers |= {-0.5: ONE / root, -1: ONE / x, -2: ONE / square}
    return powers.get(exponent.number) or call(Fn.POW, x, exponent)  # type: ignore[arg-type]


def _cast(x: Expr, dtype: torch.dtype | None = None, **_: object) -> Expr:
    if dtype not in (None, torch.bool) and not dtype.is_floating_point and not x.is_boolean:  # type: ignore[union-attr]
        raise Unsupported
    return x if dtype is None else ex.as_boolean(x) if dtype == torch.bool else ex.as_number(x)


def _function(fn: Fn) -> Callable[..., Expr]:
    return lambda *args: call(fn, *args)


_ATEN: dict[str, Callable[..., Expr]] = {
    **{fn.name.lower(): _function(fn) for fn in ex.POINTWISE},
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
    "isnan": ex.is_nan,
    "isinf": lambda x: equal(call(Fn.ABS, x), math.inf),
    "maximum": maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "hardtanh": _clamp,
    "relu": lambda x: where(x < 0, 0, x),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "pow": _power,
    "reciprocal": lambda x: ONE / x,
    "rsqrt": lambda x: ONE / call(Fn.SQRT, x),
    "exp2": lambda x: call(Fn.POW, 2, x),
}


def applied(
    node: Node, operands: dict[Node, Traced], has_gradient: bool, guards: bool, live: Expr = TRUE
) -> Traced:
    """The node's call on these operands, which sends a gradient back only where it is `live`."""
    wanted = [n for n, x in operands.items() if x.is_differentiable and has_gradient]
    given = [ex.as_boolean(x.expr) if _is_bool(n) else x.expr for n, x in operands.items()]
    op = op_of(node)
    if op is Op.SMOOTH_L1_LOSS and call_of(node).params["options"].get("beta") == 0:
        op = Op.L1_LOSS
    try:
        graph = _traced(node, list(operands), wanted)
        result, *slopes = _outputs(graph, [*given, ONE], op)
        _, *gradients = _outputs(graph, [*given, _TANGENT], op)
    except (RuntimeError, TypeError, KeyError, AttributeError) as error:
        raise Unsupported from error
    sources = [operands[n] for n in wanted]
    if op in (*CHOICES, Op.AMAX, Op.AMIN):  # as in torch.max(a, b)
        return calculus.choice(result, *zip(sources, slopes, strict=True), guards=guards)
    reads = map(_where_it_reads_the_tangent, gradients)
    return calculus.selective(result, *zip(sources, slopes, reads, strict=True), live=live)


def _outputs(graph: Graph, inputs: list[Expr], op: Op) -> list[Expr]:
    values: dict[Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for step in graph.nodes:
        if step.op == "call_function":
            values[step] = _evaluated(step, values, op)
            if schemas.written_arguments(step.target):
                values[step.all_input_nodes[0]] = values[step]
    return [values[each] for each in nodes_in(graph.output_node().args)]


def _where_it_reads_the_tangent(gradient: Expr) -> Expr:
    """Elsewhere the backward selects a 0, as that of relu6 does, even for a tangent of NaN."""
    reads: dict[Expr, Expr] = {}
    for x in ex.ordered([gradient]):
        is_a_select = x.fn is Fn.WHERE and reads[x.args[0]] is ex.FALSE
        if is_a_select and reads[x.args[1]] is not reads[x.args[2]]:
            condition, a, b = x.args
            reads[x] = (condition & reads[a]) | (~condition & reads[b])
        else:
            reads[x] = TRUE if x is _TANGENT else ex.some(reads[arg] for arg in x.args)
    return reads[gradient]


def _is_bool(node: Node) -> bool:
    return getattr(tensor_of(node), "dtype", None) == torch.bool


def _traced(node: Node, operands: list[Node], wanted: list[Node]) -> Graph:
    """In halves if the call is, since what it does may depend on the dtype, as for nan_to_num."""

    def with_slopes(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given, tangent = dict(zip(operands, tensors[:-1], strict=True)), tensors[-1]
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        result = function_of(node.target)(*args, **kwargs)
        leaves = [given[source] for source in wanted]
        return [result, *(torch.autograd.grad(result, leaves, tangent) if leaves else ())]

    dtype = working_dtype(node)
    kinds = [(torch.bool if _is_bool(n) else dtype, n in wanted) for n in operands]
    arguments = map_arg((node.args, node.kwargs), lambda n: f"operand {operands.index(n)}")
    key = repr((node.target, arguments, kinds))
    if key not in _traces:
        _traces[key] = tracing.traced_to_aten(with_slopes, [*kinds, (dtype, False)])
    return _traces[key]


def working_dtype(node: Node) -> torch.dtype:
    """A half if the call compares or gives halves, and otherwise float32."""
    dtype = common_dtype(map(tensor_of, node.all_input_nodes if _is_bool(node) else [node]))
    return dtype if dtype in HALVES else torch.float32


def common_dtype(tensors: Iterable[torch.Tensor | None]) -> torch.dtype | None:
    """Of the floating ones. A tensor with no dims does not widen one that has some."""
    floats = [x for x in tensors if x is not None and x.is_floating_point()]
    dtypes = [x.dtype for x in floats if x.ndim] or [x.dtype for x in floats]
    return reduce(torch.promote_types, dtypes) if dtypes else None


def _evaluated(step: Node, values: dict[Node, Expr], op: Op) -> Expr:
    name = schemas.qualified_name(step.target)[1].replace("and_", "and")
    sources = [step] if "full" in name else [*step.all_input_nodes, step]
    dtype = sources[0].meta["val"].dtype if name in _ROUNDS_NUMBERS else None

    def operand(argument: object) -> object:
        if isinstance(argument, Node):
            return values[argument]
        if not isinstance(argument, (int, float)):
            return argument
        rounded = ex.rounded_unless_tiny if op is Op.CLAMP else ex.rounded
        number = rounded(const(argument), dtype)
        if number is not const(argument) and op not in _KNOWN_TO_ROUND:
            raise Unsupported  # eager's own kernel may not round it as its decomposition does
        return number

    found = _ATEN[name](*map(operand, step.args), **{k: operand(v) for k, v in step.kwargs.items()})
    if name == "sign" and op is Op.SMOOTH_L1_LOSS:  # Unlike its decomposition, eager keeps a NaN.
        x = values[step.all_input_nodes[0]]
        return where(ex.is_nan(x), x, found)
    return found
