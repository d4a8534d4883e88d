"""Parses one FX node into a Call: a canonical name, operands and parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, TypedDict

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass._torch import fakes, schemas
from fusepass.graph import table
from fusepass.graph.composites import Composite
from fusepass.graph.names import (
    by_position,
    example_of,
    has_as_many_elements,
    keywords_of,
    name_of,
    named_arguments,
    op_of,
    spelled_name,
    tensor_of,
)
from fusepass.graph.table import Op, op_named


class Params(TypedDict, total=False):
    """What a call is given besides its operands. In a Value, the nodes in here are values too."""

    number: Any  # or None, for an operand that is absent
    dims: tuple[int, ...] | None
    keepdim: bool
    dtype: torch.dtype | Literal["same"] | None
    written: object  # the call's own text, for arguments that are not modelled
    spelled: str
    item: int  # of a tuple
    rank: int  # how many elements of its row are larger
    order: tuple[int, ...]
    inserted: int | None  # the dim that an unsqueeze adds
    broadcasts: bool
    loss: Op
    reduction: str
    options: dict[str, Any]
    mask: Any
    index: Any
    eps: Any
    like: Enum  # how a softmax that a rule wrote treats a masked row
    # Set on a cast that a rewrite added. It may change the dtype, a zero's sign or the last digit.
    is_transparent: bool
    composite: Composite[...]
    # For the two composites of a product with a logarithm, the other factors.
    weights: list[Any]
    logs: list[Any]


@dataclass(frozen=True)
class Call:
    """A pure operation. Operands are nodes, numbers or None; gradients flow only to them."""

    op: Op
    operands: tuple[Any, ...]
    params: Params = field(default_factory=lambda: Params())


class _Unrecognised(Exception):
    pass


_IGNORED_KEYWORDS = {"_stacklevel", "half_to_float", "sparse_grad", "inplace"}
_Parser = Callable[[Node, str], Call]
_PARSERS: dict[Op, _Parser] = {}


def parse(node: Node) -> Call | None:
    """None for whatever the view does not model, in-place operations included."""
    target, args, kwargs, call = getattr(node, "_fusepass_parsed", (None,) * 4)
    # An item of a tuple also depends on the arguments of the call that gave the tuple.
    is_current = args is node.args and kwargs is node.kwargs and target is node.target
    if not is_current or (call and "item" in call.params):
        call = _parsed(node)
        vars(node)["_fusepass_parsed"] = node.target, node.args, node.kwargs, call
    return call


def _parsed(node: Node) -> Call | None:
    name, op = name_of(node) or "", op_of(node)
    if isinstance(node.target, Composite):
        params: Any = {"composite": node.target, **node.target.params, **node.kwargs}
        return Call(op, node.args, params)
    if op not in table.MODELLED or node.kwargs.get("out") is not None or node.kwargs.get("inplace"):
        return None
    try:
        return _PARSERS.get(op, _reduction if op in table.REDUCTIONS else _by_signature)(node, name)
    except _Unrecognised:
        return None


def call_of(node: Node) -> Call:
    """For a node that is known to be modelled."""
    call = parse(node)
    assert call is not None
    return call


def parsed_op(node: Node) -> Op:
    """OPAQUE unless the call is modelled, arguments and all."""
    return call.op if (call := parse(node)) else Op.OPAQUE


def reader_of(node: Node) -> Node:
    """The node that reads a call's operands. For an item of a tuple, that is the tuple's call."""
    call = parse(node)
    return node.all_input_nodes[0] if call and "item" in call.params else node


def is_number(argument: object) -> bool:
    return isinstance(argument, (int, float))


def is_symbolic_number(node: Node) -> bool:
    numbers = (int, float, bool)
    return isinstance(example_of(node), (*fakes.SYMBOLIC, *numbers)) or node.type in numbers


def is_boolean(argument: object) -> bool:
    if not isinstance(argument, Node):
        return False
    if (tensor := tensor_of(argument)) is not None:
        return tensor.dtype == torch.bool
    return example_of(argument) is None and op_of(argument) in {*table.COMPARISONS, Op.ISNAN}


def is_basic_index(item: object) -> bool:
    """Whether indexing by it gives a view. A tensor, a list, a range or a bool makes a copy."""
    known = example_of(item) if isinstance(item, Node) and example_of(item) is not None else item
    return known is None or known is Ellipsis or type(known) in (int, slice, torch.SymInt)


def leading_mask(index: object) -> Node | None:
    """The mask in x[mask], x[mask, :] or x[mask, ...]."""
    first, *rest = index if isinstance(index, (tuple, list)) and index else (index,)
    whole = all(item is Ellipsis or item == slice(None) for item in rest)
    return first if whole and is_boolean(first) else None


def _parses(*ops: Op) -> Callable[[_Parser], _Parser]:
    def register(parser: _Parser) -> _Parser:
        _PARSERS.update(dict.fromkeys(ops, parser))
        return parser

    return register


def _refuse_if(condition: object) -> None:
    if condition:
        raise _Unrecognised


def _bind(node: Node, signature: str) -> dict[str, Any]:
    names = signature.split()
    given = keywords_of(node).items()
    keywords = {name: x for name, x in given if name not in _IGNORED_KEYWORDS and x is not None}
    _refuse_if(len(node.args) > len(names) or not set(keywords) <= set(names))
    return dict.fromkeys(names) | dict(zip(names, node.args, strict=False)) | keywords


def _as_written(node: Node) -> Params:
    """Parameters that make two calls equal only if they are written alike."""
    return {"written": (spelled_name(node), node.args[1:], node.kwargs)}


def _first(node: Node) -> tuple[Node]:
    operand = node.args[0] if node.args else node.kwargs.get("input")
    if not isinstance(operand, Node):
        raise _Unrecognised
    return (operand,)


def _literal(argument: Any) -> Any:
    """A parameter that rules read must be known now. Tracing specialises most symbolic ones."""
    if isinstance(argument, (list, tuple)):
        return [_literal(item) for item in argument]
    if not isinstance(argument, Node):
        return argument
    number = fakes.static(example_of(argument))
    _refuse_if(number is None)
    return number


def _dims(operand: object, dim: Any) -> tuple[int, ...] | None:
    """Sorted, and counted from the end when the rank is known. None means all of unknown rank."""
    dim = _literal(dim)
    dims = [dim] if isinstance(dim, int) else dim or []
    _refuse_if(not all(isinstance(d, int) for d in dims))
    tensor = tensor_of(operand)
    if tensor is None:
        return tuple(sorted(dims)) or None
    _refuse_if(tensor.ndim == 0)
    return tuple(sorted(d % tensor.ndim - tensor.ndim for d in dims or range(tensor.ndim)))


def _widening(operand: object, dtype: torch.dtype | None) -> torch.dtype | None:
    """A `dtype=` that rounds or truncates a floating operand is a cast that we do not model."""
    tensor = tensor_of(operand)
    if dtype is None or (tensor is not None and not tensor.is_floating_point()):
        return dtype
    source = torch.float32 if tensor is None else tensor.dtype
    holds_source = (source,) if source == torch.float64 else (source, torch.float32, torch.float64)
    _refuse_if(dtype not in holds_source)
    return dtype


def _other_pointwise(node: Node, op: Op) -> Call:
    operands: list[Node] = []
    layout = map_arg(by_position(node), lambda n: operands.append(n))
    return Call(op, tuple(operands), {"written": (spelled_name(node), layout)})


def _by_signature(node: Node, name: str) -> Call:
    op = op_named(name)
    if op.traits.arguments is None:
        return _other_pointwise(node, op)
    return Call(op, tuple(_bind(node, op.traits.arguments).values()))


@_parses(Op.NOT, Op.AND, Op.OR, Op.XOR)
def _logical(node: Node, name: str) -> Call:
    if node.kwargs or not all(map(is_boolean, node.args)):  # integers hold weights, not a mask
        return _other_pointwise(node, Op.PIECEWISE)
    return Call(op_named(name), node.args)


@_parses(Op.ADD, Op.SUB)
def _additive(node: Node, name: str) -> Call:
    a, b, alpha = _bind(node, "input other alpha").values()
    if alpha not in (None, 1):
        return _other_pointwise(node, Op.PIECEWISE)
    return Call(Op.SUB, (b, a)) if name == "rsub" else Call(op_named(name), (a, b))


@_parses(Op.DIV)
def _division(node: Node, name: str) -> Call:
    if name == "reciprocal":
        return Call(Op.DIV, (1, *_first(node)))
    a, b, rounding = _bind(node, "input other rounding_mode").values()
    return _other_pointwise(node, Op.FLOOR_DIVIDE) if rounding else Call(op_named(name), (a, b))


@_parses(Op.POW)
def _power(node: Node, name: str) -> Call:
    base, exponent = _bind(node, "input exponent").values()
    return Call(Op.POW, (base, 2 if name == "square" else exponent))


@_parses(Op.LOGADDEXP)
def _sum_of_exponentials(node: Node, name: str) -> Call:
    """The spelling gives the base."""
    return Call(Op.LOGADDEXP, _by_signature(node, name).operands, {"spelled": name})


@_parses(Op.LOGIT)
def _logit(node: Node, name: str) -> Call:
    x, eps = _bind(node, "input eps").values()
    eps = fakes.static(example_of(eps)) or eps
    return Call(Op.LOGIT, (x,), {"eps": eps})


@_parses(Op.CLAMP)
def _clamp(node: Node, name: str) -> Call:
    bound = _bind(node, "input max" if name == "clamp_max" else "input min max")
    # The spellings differ in their gradient at the bound.
    operands = (bound["input"], bound.get("min"), bound["max"])
    return Call(Op.CLAMP, operands, {"spelled": name.replace("clip", "clamp")})


@_parses(Op.WHERE)
def _where(node: Node, name: str) -> Call:
    if name == "masked_fill":
        x, mask, value = _bind(node, "input mask value").values()
        operands = (mask, value, x)
    else:
        is_method = node.op == "call_method" or hasattr(node.target, "__objclass__")
        bound = _bind(node, "input condition other" if is_method else "condition input other")
        operands = (bound["condition"], bound["input"], bound["other"])
    condition = tensor_of(operands[0])
    _refuse_if(None in operands or (condition is not None and condition.dtype != torch.bool))
    return Call(Op.WHERE, operands)


_CASTS = {name: getattr(torch, name) for name in "float double half bfloat16 long int bool".split()}


@_parses(Op.CAST)
def _cast(node: Node, name: str) -> Call:
    dtypes = [a for a in (*node.args, *node.kwargs.values()) if isinstance(a, torch.dtype)]
    dtype = _CASTS.get(name, dtypes[0] if dtypes else None)
    if (tensor := tensor_of(node)) is not None:
        return Call(Op.CAST, _first(node), {"dtype": tensor.dtype})
    if name in ("clone", "contiguous", "alias", "pos"):
        return Call(Op.CAST, _first(node), {"dtype": "same"})
    return Call(Op.CAST, _first(node), {"dtype": dtype} if dtype else _as_written(node))


_FILL_POSITION = {"full": 1, "full_like": 1, "new_full": 2, "new_tensor": 1}


@_parses(Op.CONST)
def _constant(node: Node, name: str) -> Call:
    position = _FILL_POSITION.get(name, 0)
    is_positional = position < len(node.args)
    number: Any = node.args[position] if is_positional else node.kwargs.get("fill_value")
    number = 0 if "zeros" in name else 1 if "ones" in name else number
    while isinstance(number, list) and len(number) == 1:
        number = number[0]
    _refuse_if(node.kwargs.get("requires_grad") or tensor_of(number) is not None)
    if isinstance(number, Node) and (example_of(number) is not None or number.type):
        tensor = tensor_of(node)
        # A number that is broadcast counts once for each copy.
        _refuse_if(tensor is None or tensor.ndim)
        return Call(Op.SCALAR, (), {"written": (name, node.args, node.kwargs)})
    _refuse_if(not is_number(number))
    return Call(Op.CONST, (), {"number": number})


def _reduction(node: Node, name: str) -> Call:
    x, dim, keepdim, dtype = _bind(node, "input dim keepdim dtype").values()
    _refuse_if(name in ("any", "all") and dim in ((), []))  # unlike a sum, they then reduce nothing
    params: Params = {"dims": _dims(x, dim), "keepdim": bool(_literal(keepdim))}
    return Call(op_named(name), (x,), params | {"dtype": _widening(x, dtype)})


@_parses(Op.NORM, Op.VAR, Op.STD)
def _spread(node: Node, name: str) -> Call:
    order = "ord" if "linalg" in str(spelled_name(node)) else "p"
    rest = f"{order} dim keepdim dtype" if "norm" in name else "dim unbiased keepdim correction"
    bound = _bind(node, f"input {rest}")
    dims = _dims(bound["input"], None if isinstance(bound["dim"], bool) else bound["dim"])
    is_matrix_norm = spelled_name(node) == "linalg_norm" and len(dims or (0, 0)) == 2
    if bound.get(order) == "nuc" or (is_matrix_norm and _literal(bound[order]) in (2, -2)):
        raise _Unrecognised  # these take an SVD
    params: Params = {"dims": dims, "keepdim": bool(_literal(bound["keepdim"]))}
    return Call(op_named(name), _first(node), params | _as_written(node))


@_parses(Op.AMAX, Op.AMIN)
def _extremum(node: Node, name: str) -> Call:
    if name in ("amax", "amin"):
        return _reduction(node, name)
    second = node.args[1] if len(node.args) > 1 else node.kwargs.get("other")
    if isinstance(second, Node) and not is_symbolic_number(second):
        return _by_signature(node, f"{name}imum")
    x, dim, keepdim = _bind(node, "input dim keepdim").values()
    # Unlike amax, these give the whole gradient to one of several ties.
    params: Params = {"dims": _dims(x, dim), "keepdim": bool(_literal(keepdim)), "spelled": name}
    return Call(op_named(name) if dim is None else Op.TUPLE, (x,), params)


@_parses(Op.TUPLE, Op.SLICE)
def _parts(node: Node, name: str) -> Call:
    if name != "diagonal" and has_as_many_elements(node, _first(node)[0]):
        return Call(Op.RESHAPE, _first(node))
    return Call(op_named(name), _first(node), _as_written(node))


def _item_of_tuple(source: Call, item: object) -> Call:
    if "spelled" not in source.params and isinstance(item, int):
        return Call(Op.SLICE, source.operands, source.params | {"item": item})
    _refuse_if("spelled" not in source.params or item not in (0, 1, "values", "indices"))
    values, indices = _VALUES_AND_INDICES[source.params["spelled"]]
    op = values if item in (0, "values") else indices
    return Call(op, source.operands, source.params | {"item": 0})


_VALUES_AND_INDICES = {
    "max": (Op.AMAX, Op.ARGMAX),
    "min": (Op.AMIN, Op.ARGMIN),
    "sort": (Op.SORT, Op.ARGSORT),
}


@_parses(*table.ROWWISE)
def _rowwise(node: Node, name: str) -> Call:
    is_functional = getattr(node.target, "__module__", "") == "torch.nn.functional"
    bound = _bind(node, "input dim stacklevel dtype" if is_functional else "input dim dtype")
    x, dim, dtype = bound["input"], bound["dim"], bound["dtype"]
    if dim is None and is_functional and (tensor := tensor_of(x)) is not None:
        dim = 0 if tensor.ndim in (0, 1, 3) else 1  # torch's deprecated implicit choice
    _refuse_if(dim is None)
    dtype = None if isinstance(dtype, bool) else dtype  # _softmax's half_to_float
    return Call(op_named(name), (x,), {"dims": _dims(x, dim), "dtype": _widening(x, dtype)})


@_parses(Op.NORMALIZE)
def _normalize(node: Node, name: str) -> Call:
    x, *_ = _bind(node, "input p dim eps").values()
    dim = named_arguments(node, "input p dim").get("dim", 1)  # an explicit None means every dim
    return Call(Op.NORMALIZE, (x,), {"dims": _dims(x, dim)} | _as_written(node))


@_parses(Op.FLIP)
def _flip(node: Node, name: str) -> Call:
    if len(node.args) > 2:  # x.flip(0, 1)
        return Call(Op.FLIP, _first(node), {"dims": _dims(node.args[0], node.args[1:])})
    x, dims = _bind(node, "input dims").values()
    _refuse_if(dims in ((), []))
    return Call(op_named(name), (x,), {"dims": _dims(x, dims)})


@_parses(Op.ROLL)
def _roll(node: Node, name: str) -> Call:
    x, _, dims = _bind(node, "input shifts dims").values()
    return Call(Op.ROLL, (x,), {"dims": _dims(x, dims)} | _as_written(node))


@_parses(Op.SORT, Op.ARGSORT)
def _sort(node: Node, name: str) -> Call:
    x, dim, _, _ = _bind(node, "input dim descending stable").values()
    _refuse_if(tensor_of(x) is None)
    params: Params = {"dims": _dims(x, -1 if dim is None else dim), "spelled": name}
    return Call(Op.TUPLE if name == "sort" else Op.ARGSORT, (x,), params | _as_written(node))


@_parses(Op.POOL, Op.ADAPTIVE_POOL)
def _pool(node: Node, name: str) -> Call:
    _refuse_if(tensor_of(node) is None)  # it also returns indices, or its shape is unknown
    dims = tuple(range(-spatial_rank(name), 0))
    return Call(op_named(name), _first(node), {"dims": dims} | _as_written(node))


def spatial_rank(name: str) -> int:
    """2 for conv2d or max_pool2d."""
    return int(name[-2])


@_parses(Op.RESHAPE)
def _reshape(node: Node, name: str) -> Call:
    _refuse_if(any(isinstance(a, torch.dtype) for a in (*node.args, *node.kwargs.values())))
    if tensor_of(node) is not None:
        return Call(Op.RESHAPE, _first(node))
    inserted = _bind(node, "input dim")["dim"] if name == "unsqueeze" else None
    return Call(Op.RESHAPE, _first(node), {"inserted": inserted} | _as_written(node))


@_parses(Op.EXPAND)
def _expand(node: Node, name: str) -> Call:
    return Call(Op.EXPAND, _first(node), {} if tensor_of(node) is not None else _as_written(node))


@_parses(Op.PERMUTE)
def _permute(node: Node, name: str) -> Call:
    tensor = tensor_of(node)
    if tensor is None or tensor.ndim == 0:
        raise _Unrecognised
    order: Any = list(range(tensor.ndim))
    if name == "permute":
        order = node.kwargs.get("dims", node.args[1:])
        order = _literal(order[0] if isinstance(order[0], (list, tuple)) else order)
    elif name in ("movedim", "moveaxis"):
        _, *given = _bind(node, "input source destination").values()
        sources, targets = ([d] if isinstance(d, int) else d for d in _literal(given))
        moved = {t % tensor.ndim: s % tensor.ndim for s, t in zip(sources, targets, strict=True)}
        others = (d for d in range(tensor.ndim) if d not in moved.values())
        order = [moved[d] if d in moved else next(others) for d in order]
    elif name in ("t", "numpy_T"):
        order.reverse()
    else:
        a, b = (-2, -1) if name == "mT" else list(_bind(node, "input dim0 dim1").values())[1:]
        a, b = _literal([a, b])
        order[a], order[b] = order[b], order[a]
    return Call(Op.PERMUTE, _first(node), {"order": tuple(d % tensor.ndim for d in order)})


def _lookup(node: Node, name: str) -> Call:
    operand = tensor_of(_first(node)[0])
    _refuse_if(name == "diag" and (operand is None or operand.ndim != 2))
    return Call(Op.INDEX, _first(node), _as_written(node))


@_parses(Op.GATHER)
def _gather(node: Node, name: str) -> Call:
    x, dim, index = _bind(node, "input dim index").values()
    return Call(op_named(name), (x,), {"dims": _dims(x, dim), "index": index})


@_parses(Op.COMPACT)
def _masked_select(node: Node, name: str) -> Call:
    x, mask = _bind(node, "input mask").values()
    return Call(Op.COMPACT, (x,), {"mask": mask, "broadcasts": True})


@_parses(Op.INDEX)
def _getitem(node: Node, name: str) -> Call:
    if name not in ("getitem", "getattr", "index"):
        return _lookup(node, name)
    x, index = node.args
    if not isinstance(x, Node):
        raise _Unrecognised
    may_be_a_tuple = tensor_of(x) is None  # a tuple, or a tensor whose metadata is unknown
    if may_be_a_tuple and name_of(x) not in ("getitem", "getattr"):
        source = parse(x)
        if source and source.op is Op.TUPLE:
            return _item_of_tuple(source, index)
    _refuse_if(name == "getattr" or (may_be_a_tuple and example_of(x) is not None))
    if (mask := leading_mask(index)) is not None:
        return Call(Op.COMPACT, (x,), {"mask": mask, "broadcasts": False})
    items = index if isinstance(index, tuple) else (index,)
    if all(i is None or i is Ellipsis or i == slice(None) for i in items):
        if not may_be_a_tuple:
            return Call(Op.RESHAPE, (x,))
        inserted = -1 if items == (Ellipsis, None) else len(items) - 1
        is_unsqueeze = items[-1:] == (None,) and items.count(None) == 1
        if is_unsqueeze and (inserted == -1 or Ellipsis not in items):
            return Call(Op.RESHAPE, (x,), {"inserted": inserted} | _as_written(node))
    _refuse_if(may_be_a_tuple)
    copies = not all(map(is_basic_index, items))
    if not copies and has_as_many_elements(node, x):
        return Call(Op.RESHAPE, (x,))
    return Call(Op.INDEX if copies or name == "index" else Op.SLICE, (x,), _as_written(node))


@_parses(Op.CAT, Op.STACK)
def _join(node: Node, name: str) -> Call:
    tensors, dim = _bind(node, "tensors dim").values()
    _refuse_if(isinstance(tensors, Node))
    if name != "stack" and (result := tensor_of(node)) is not None:
        # cat skips a part of shape (0,), whatever the rank of the others.
        tensors = [part for part in tensors if example_of(part).ndim == result.ndim]
    return Call(op_named(name), tuple(tensors), {"dims": _dims(node, dim or 0)})


def _reduction_of_loss(bound: dict[str, Any]) -> str:
    """Takes `reduction` and its deprecated spellings out of the arguments."""
    averages, reduces, reduction = (
        _literal(bound.pop(key, None)) for key in ("size_average", "reduce", "reduction")
    )
    if averages is not None or reduces is not None:
        reduction = 0 if reduces not in (None, True) else 1 if averages in (None, True) else 2
    _refuse_if(reduction not in _REDUCTIONS)
    return _REDUCTIONS[reduction]


_REDUCTIONS: dict[Any, str] = {
    **{name: name for name in ("none", "mean", "sum", "batchmean")},
    **{None: "mean", "elementwise_mean": "mean", 0: "none", 1: "mean", 2: "sum"},
}


@_parses(*table.LOSSES)
def _loss(node: Node, name: str) -> Call:
    """Elementwise losses without a reduction are pointwise; all the others are a "loss"."""
    is_functional = getattr(node.target, "__module__", "") == "torch.nn.functional"
    op = op_named(name)
    functional, aten = str(op.traits.arguments).split("|")
    bound = _bind(node, "input target " + (functional if is_functional else aten))
    reduction = _reduction_of_loss(bound)
    operands = [bound.pop("input"), bound.pop("target")]
    options = {
        key: value if key.endswith("weight") else _literal(value)
        for key, value in bound.items()
        if value is not None
    }
    # With weights, the mean of these two divides by the sum of the weights.
    is_reweighted = name in ("mse_loss", "l1_loss") and "weight" in options and reduction == "mean"
    is_aten = isinstance(node.target, schemas.OPERATORS)
    _refuse_if(is_reweighted or (is_aten and isinstance(example_of(node), tuple)))
    operands += [value for value in options.values() if tensor_of(value) is not None]
    params: Params = {"loss": op, "reduction": reduction, "options": options}
    is_pointwise = reduction == "none" and op in table.POINTWISE
    return Call(op if is_pointwise else Op.LOSS, tuple(operands), params)
