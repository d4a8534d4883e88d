"""Prints a piece of a graph as plain PyTorch, for a report's "before" and "after"."""

import re
from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from torch.fx import Node

from fusepass._torch import schemas
from fusepass.graph.calls import parse
from fusepass.graph.names import op_of, spelled_name
from fusepass.graph.table import Op
from fusepass.graph.walking import walk
from fusepass.reporting.findings import Step

# The symbol and precedence of each operator.
_INFIX = {
    **{"eq": ("==", 1), "ne": ("!=", 1), "lt": ("<", 1), "le": ("<=", 1), "gt": (">", 1)},
    **{"ge": (">=", 1), "or": ("|", 2), "and": ("&", 3), "add": ("+", 4), "sub": ("-", 4)},
    **{"mul": ("*", 5), "truediv": ("/", 5), "neg": ("-", 6), "invert": ("~", 6)},
}
_ATOM = 9


def before_and_after(
    old: Node, new: Node, inserted: Collection[Node]
) -> tuple[list[Node], list[Node]]:
    """The nodes to show of a replacement and of what it replaced, from the same operands."""
    after = _nearest([new], inserted.__contains__, 48)
    after = _nearest(after, _has_no_variable, len(after) + 12)
    operands = {n for node in after for n in node.all_input_nodes} - set(after)
    return _nearest([old], lambda node: node not in operands and parse(node) is not None, 16), after


def _nearest(roots: list[Node], is_shown: Callable[[Node], bool], most: int) -> list[Node]:
    """The roots and their nearest ancestors that pass the test, in graph order."""
    return sorted(islice(walk(roots, lambda n: filter(is_shown, n.all_input_nodes), None), most))


def _has_no_variable(node: Node) -> bool:
    """Dynamo names a node after the user's variable if there is one, and else after its call."""
    return re.sub(r"_+\d*$", "", node.name) == (spelled_name(node) or "").strip("_")


def steps(nodes: list[Node]) -> tuple[Step, ...]:
    return tuple(
        Step(variable(n), spelled_name(n) or n.op, tuple(map(variable, n.all_input_nodes)))
        for n in nodes
    )


def variable(node: Node) -> str:
    """Dynamo calls the argument x "l_x_"."""
    if node.op != "placeholder":
        return node.name
    name = re.sub(r"^[lg]_(.+)_$", r"\1", node.name)
    return re.sub(r"_?(self|modules|parameters|buffers)_", "_", name).strip("_") or node.name


def as_python(nodes: list[Node]) -> str:
    """Statements for the shared nodes, then the last node as an expression."""
    inside = set(nodes)
    inlined: dict[Node, tuple[str, int]] = {}
    lines = []

    def text(argument: Any, precedence: int = 0) -> str:
        if isinstance(argument, Node):
            rendered, own = inlined.get(argument, (variable(argument), _ATOM))
            return rendered if own >= precedence else f"({rendered})"
        if isinstance(argument, (list, tuple)):
            return f"[{', '.join(map(text, argument))}]"
        if isinstance(argument, slice):
            bounds = (argument.start, argument.stop, *([argument.step] if argument.step else []))
            return ":".join("" if bound is None else text(bound) for bound in bounds)
        if isinstance(argument, float) and "inf" in repr(argument):
            return repr(argument).replace("inf", "torch.inf")
        return "..." if argument is Ellipsis else repr(argument)

    for node in nodes:
        rendered = _call(node, text)
        uses = sum(_uses(user, node) for user in node.users if user in inside)
        if uses > 1 or (uses and len(rendered[0]) > 70):
            lines.append(f"{variable(node)} = {rendered[0]}")
        elif uses:
            inlined[node] = rendered
        else:
            lines.append(rendered[0])
    return "\n".join(lines)


def _uses(user: Node, node: Node) -> int:
    if op_of(user) is Op.GATE and user.args[1] is node:
        return 2
    return max(1, sum(argument is node for argument in user.args))


def _call(node: Node, text: Callable[..., str]) -> tuple[str, int]:
    name = spelled_name(node) or str(node.target)
    module = getattr(node.target, "__module__", "") or ""
    args = node.args
    if op_of(node) is Op.GATE:
        live, value = text(args[0]), text(args[1], _ATOM)
        return f"torch.where({live}, {value}, {value}.detach())", _ATOM
    is_operator = module == "_operator" or name.startswith("__")
    if is_operator and name.strip("_") in _INFIX:
        symbol, level = _INFIX[name.strip("_")]
        if len(args) == 1:
            return symbol + text(args[0], level), level
        return f"{text(args[0], max(level, 2))} {symbol} {text(args[1], level + 1)}", level
    if module == "_operator" and name == "getitem":
        items = args[1] if isinstance(args[1], tuple) else (args[1],)
        return f"{text(args[0], _ATOM)}[{', '.join(map(text, items))}]", _ATOM
    if node.op == "call_method":
        callee, args = f"{text(args[0], _ATOM)}.{name}", args[1:]
    elif isinstance(node.target, schemas.OPERATORS):
        callee = name if name.startswith("fusepass.") else f"torch.ops.aten.{name}"
    elif module.endswith(("._nn", ".functional")):
        callee = "F." + name.replace("log_sigmoid", "logsigmoid")
    else:
        callee = "torch." + re.sub("^(special|linalg)_", r"\1.", name)
    keywords = [f"{key}={text(v)}" for key, v in node.kwargs.items() if not key.startswith("_")]
    return f"{callee}({', '.join([*map(text, args), *keywords])})", _ATOM
