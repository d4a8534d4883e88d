"""One name for the function, method, operator and aten.* spellings of an operation."""

import operator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusepass._torch import fakes, schemas
from fusepass.graph.composites import Composite, gate
from fusepass.graph.table import MODELLED, Op, op_named

_TORCH_MODULES = {"torch", "torch._C", "torch._tensor", "torch.functional", "torch.nn.functional"}
_TORCH_MODULES |= {f"torch._C._{name}" for name in ("fft", "linalg", "nn", "special")}
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x2": "other"}
_NUMPY_KEYWORDS |= dict.fromkeys(["self", "x", "a", "x1"], "input")


def example_of(argument: object) -> Any:
    """The fake tensor or symbolic number that a node gave when traced, or None if unknown."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def tensor_of(argument: object) -> torch.Tensor | None:
    example = example_of(argument)
    return example if isinstance(example, torch.Tensor) else None


def has_as_many_elements(a: Node, b: Node) -> bool:
    x, y = tensor_of(a), tensor_of(b)
    return x is not None and y is not None and fakes.known(x.numel() == y.numel())


def spelled_name(node: Node) -> str | None:
    """The name as written, such as "true_divide_". None if the callee is not part of torch."""
    return _callee(node).spelled


def name_of(node: Node) -> str | None:
    return _callee(node).name


def op_of(node: Node) -> Op:
    """The operation that the node's name stands for. parse() also reads its arguments."""
    return _callee(node).op


class _Callee(NamedTuple):
    spelled: str | None = None
    name: str | None = None
    op: Op = Op.OPAQUE


def _callee(node: Node) -> _Callee:
    callee = _identified(node.target) if node.op in ("call_function", "call_method") else _Callee()
    # The deprecated addmm(beta, bias, alpha, a, b) has its operands at other positions.
    return callee._replace(op=Op.OPAQUE) if callee.op is Op.ADDMM and node.args[3:] else callee


@lru_cache(maxsize=4096)
def _identified(target: Any) -> _Callee:
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if isinstance(target, Composite):
        return _Callee(name, name, target.op)
    if isinstance(target, schemas.OPERATORS):
        namespace, name = schemas.qualified_name(target)
        name = name if namespace == "aten" else f"{namespace}.{name}"
    elif not isinstance(target, str):
        is_method = getattr(target, "__objclass__", None) is torch.Tensor.__base__
        is_python = target in (getattr, len, gate) or getattr(operator, name, None) is target
        if not (is_method or is_python or getattr(target, "__module__", None) in _TORCH_MODULES):
            return _Callee()
    return _Callee(name, canonical(name), op_named(canonical(name)))


def callee_text(node: Node) -> str:
    """What a report calls the node's operation."""
    return name_of(node) or getattr(node.target, "__name__", str(node.target))


def canonical(name: str) -> str:
    is_special = name.startswith("__") and name.endswith("__")
    return name[2:-2] if is_special else name.removeprefix("special_")


def is_modelled(spelled: str) -> bool:
    return op_named(canonical(spelled)) in MODELLED


def keywords_of(node: Node) -> dict[str, Any]:
    """Under torch's own names, since it also accepts numpy's."""
    return {_NUMPY_KEYWORDS.get(name, name): value for name, value in node.kwargs.items()}


def by_position(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments, with as many keywords moved to their positions as its schema allows.

    Keywords come in the order in which they were written, and so do `node.all_input_nodes`.
    """
    best = tuple(node.args), keywords_of(node)
    if not node.kwargs:
        return best
    operator = schemas.operator_for(node.target, spelled_name(node) or "")
    for names in schemas.positional_names(operator) if operator else [["input"]]:
        args, kwargs = list(node.args), keywords_of(node)
        for name in names[len(args) :]:
            keyword = (
                "input" if not args and name not in kwargs else _NUMPY_KEYWORDS.get(name, name)
            )
            if keyword not in kwargs:
                break
            args.append(kwargs.pop(keyword))
        if len(args) > len(best[0]):
            best = tuple(args), kwargs
    return best


def named_arguments(node: Node, names: str) -> dict[str, Any]:
    """A call's arguments, given the names of its parameters in order."""
    return dict(zip(names.split(), node.args, strict=False)) | keywords_of(node)


def attention_arguments(node: Node) -> dict[str, Any]:
    if op_of(node) is Op.SCALED_DOT_PRODUCT_ATTENTION:
        names = "query key value attn_mask dropout_p is_causal scale enable_gqa"
        return named_arguments(node, names)
    names = """query key value embed_dim_to_check num_heads in_proj_weight in_proj_bias bias_k
        bias_v add_zero_attn dropout_p out_proj_weight out_proj_bias training key_padding_mask
        need_weights attn_mask"""
    return named_arguments(node, names)


def first_argument(node: Node) -> Any:
    return next(iter(by_position(node)[0]), None)


def is_state(node: Node) -> bool:
    """Whether it is a model's own parameter or buffer, and not data that was passed in."""
    is_parameter = isinstance(example_of(node), torch.nn.Parameter)
    return node.op == "placeholder" and (is_parameter or "_buffers_" in node.name)
