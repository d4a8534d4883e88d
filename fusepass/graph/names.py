"""One name for the function, method, operator and aten.* spellings of an operation."""

import operator
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import fakes

_TORCH_MODULES = {
    "torch",
    "torch._C",
    "torch._C._fft",
    "torch._C._linalg",
    "torch._C._nn",
    "torch._C._special",
    "torch._tensor",
    "torch.functional",
    "torch.nn.functional",
}

_SYNONYMS = {
    synonym: name
    for name, synonyms in {
        "abs": "absolute",
        "acos": "arccos",
        "acosh": "arccosh",
        "and": "and_ logical_and bitwise_and",
        "asin": "arcsin",
        "asinh": "arcsinh",
        "atan": "arctan",
        "atan2": "arctan2",
        "atanh": "arctanh",
        "cat": "concat concatenate",
        "clamp": "clip",
        "cross_entropy": "cross_entropy_loss",
        "digamma": "psi",
        "div": "truediv true_divide divide",
        "floor_divide": "floordiv",
        "ge": "greater_equal",
        "gt": "greater",
        "le": "less_equal",
        "lgamma": "gammaln",
        "log_softmax": "_log_softmax",
        "logsigmoid": "log_sigmoid",
        "lt": "less",
        "mul": "multiply",
        "ne": "not_equal",
        "neg": "negative",
        "nll_loss": "nll_loss_nd",
        "norm": "linalg_norm linalg_vector_norm",
        "not": "invert logical_not bitwise_not",
        "or": "or_ logical_or bitwise_or",
        "remainder": "mod",
        "sigmoid": "expit",
        "softmax": "_softmax",
        "sub": "subtract",
        "transpose": "swapaxes swapdims",
        "xor": "logical_xor bitwise_xor",
    }.items()
    for synonym in synonyms.split()
}


def example_of(argument: Any) -> Any:
    """The fake tensor or symbolic number that a node gave when traced, or None if unknown."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def tensor_of(argument: Any) -> torch.Tensor | None:
    example = example_of(argument)
    return example if isinstance(example, torch.Tensor) else None


def spelled_name(node: Node) -> str | None:
    """The name as written, such as "true_divide_". None if the callee is not part of torch."""
    target = node.target
    if node.op == "call_method":
        return str(target)
    if node.op != "call_function":
        return None
    if isinstance(target, fakes.OPERATORS):
        namespace, name = fakes.qualified_name(target)
        return name if namespace == "aten" else f"{namespace}.{name}"
    name = getattr(target, "__name__", "")
    is_method = getattr(target, "__objclass__", None) is torch.Tensor.__base__
    is_python = target in (getattr, len) or getattr(operator, name, None) is target
    known = is_method or is_python or getattr(target, "__module__", None) in _TORCH_MODULES
    return name if known else None


def name_of(node: Node) -> str | None:
    name = spelled_name(node)
    return None if name is None else canonical(name)


def canonical(name: str) -> str:
    if name.startswith("__") and name.endswith("__"):
        name = name[2:-2]
    name = name.removeprefix("special_")
    return _SYNONYMS.get(name, name)


def is_aten(node: Node) -> bool:
    return isinstance(node.target, fakes.OPERATORS)
