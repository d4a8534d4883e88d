"""One name for the function, method, operator and aten.* spellings of an operation."""

import operator
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import fakes
from fusepass.graph.table import MODELLED, Op, op_named

_TORCH_MODULES = {"torch", "torch._C", "torch._tensor", "torch.functional", "torch.nn.functional"}
_TORCH_MODULES |= {f"torch._C._{name}" for name in ("fft", "linalg", "nn", "special")}


def example_of(argument: object) -> Any:
    """The fake tensor or symbolic number that a node gave when traced, or None if unknown."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def tensor_of(argument: object) -> torch.Tensor | None:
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
    is_special = name.startswith("__") and name.endswith("__")
    return name[2:-2] if is_special else name.removeprefix("special_")


def op_of(node: Node) -> Op:
    """The row that the node's name is in. parse() also reads its arguments."""
    return op_named(name_of(node))


def is_modelled(spelled: str) -> bool:
    return op_named(canonical(spelled)) in MODELLED


def is_aten(node: Node) -> bool:
    return isinstance(node.target, fakes.OPERATORS)


def by_position(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments, with as many keywords moved to their positions as its schema allows.

    Keywords come in the order in which they were written, and so do `node.all_input_nodes`.
    """
    best = tuple(node.args), dict(node.kwargs)
    if not node.kwargs:
        return best
    operator = node.target if is_aten(node) else fakes.aten_operator(spelled_name(node) or "")
    for names in fakes.positional_names(operator) if operator else [["input"]]:
        args, kwargs = list(node.args), dict(node.kwargs)
        for name in names[len(args) :]:
            keyword = "input" if not args and name not in kwargs else name
            if keyword not in kwargs:
                break
            args.append(kwargs.pop(keyword))
        if len(args) > len(best[0]):
            best = tuple(args), kwargs
    return best


def first_argument(node: Node) -> Any:
    return next(iter(by_position(node)[0]), None)


def is_state(node: Node) -> bool:
    """Whether it is a model's own parameter or buffer, and not data that was passed in."""
    is_parameter = isinstance(example_of(node), torch.nn.Parameter)
    return node.op == "placeholder" and (is_parameter or "_buffers_" in node.name)
