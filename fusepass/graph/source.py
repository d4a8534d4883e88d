"""Where a node came from, and how a piece of graph reads as plain PyTorch."""

import contextlib
import inspect
import os
import re
import traceback
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from fusepass._torch import fakes
from fusepass.graph.calls import parse
from fusepass.graph.names import spelled_name
from fusepass.reporting.findings import Step

_FRAME = re.compile(r'File "([^\n]*)", line (\d+)')
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)
# The symbol and precedence of each operator.
_INFIX = {
    **{"eq": ("==", 1), "ne": ("!=", 1), "lt": ("<", 1), "le": ("<=", 1), "gt": (">", 1)},
    **{"ge": (">=", 1), "or": ("|", 2), "and": ("&", 3), "add": ("+", 4), "sub": ("-", 4)},
    **{"mul": ("*", 5), "truediv": ("/", 5), "neg": ("-", 6), "invert": ("~", 6)},
}
_ATOM = 9


Place = tuple[str, int]


def places_in(stack_trace: str) -> list[Place]:
    return [(file, int(line)) for file, line in _FRAME.findall(stack_trace)]


def is_machinery(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def innermost(places: list[Place]) -> Place:
    """The innermost frame outside torch and fusepass: the user's own line."""
    return ([p for p in places if not is_machinery(p[0])] or places or [("<unknown>", 0)])[-1]


def location(node: Node) -> Place:
    return innermost(places_in(node.meta.get("stack_trace") or ""))


def attribute_to_caller(graph: Graph, frame: tuple[str, int, str] | None) -> None:
    """Dynamo records no frames inside torch.nn. If the compiled function is itself one of torch's
    modules, its work belongs to the line that is calling it.
    """
    if frame is None or not frame[0].startswith(_LIBRARIES):
        return
    skipped = (*_LIBRARIES, contextlib.__file__)
    callers = (f for f, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next((f for f in callers if not f.f_code.co_filename.startswith(skipped)), None)
    file, line = (caller.f_code.co_filename, caller.f_lineno) if caller else frame[:2]
    for node in graph.nodes:
        if node.op != "output" and not node.meta.get("stack_trace"):
            node.meta["stack_trace"] = f'  File "{file}", line {line}, in {frame[2]}\n'


def cone(root: Node, is_inside: Callable[[Node], bool], limit: int) -> list[Node]:
    """The root and its nearest ancestors that pass the test, in graph order."""
    found = [root]
    for node in found:
        found += [n for n in node.all_input_nodes if n not in found and is_inside(n)]
        if len(found) >= limit:
            break
    return sorted(found[:limit])


def with_anonymous_operands(nodes: list[Node], limit: int = 12) -> list[Node]:
    """Adds the nearest intermediates that the user has no variable for."""
    found, inside = list(nodes), set(nodes)
    for node in found:
        for operand in node.all_input_nodes:
            is_anonymous = re.sub(r"_\d+$", "", operand.name) == (
                spelled_name(operand) or ""
            ).strip("_")
            if is_anonymous and operand not in inside and len(found) < len(nodes) + limit:
                found.append(operand)
                inside.add(operand)
    return sorted(found)


def original_cone(root: Node, leaves: Collection[Node]) -> list[Node]:
    return cone(root, lambda node: node not in leaves and parse(node) is not None, limit=16)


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
    return max(1, sum(argument is node for argument in user.args))


def _call(node: Node, text: Callable[..., str]) -> tuple[str, int]:
    name = spelled_name(node) or str(node.target)
    module = getattr(node.target, "__module__", "") or ""
    args = node.args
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
    elif isinstance(node.target, fakes.OPERATORS):
        callee = name if name.startswith("fusepass.") else f"torch.ops.aten.{name}"
    elif module.endswith(("._nn", ".functional")):
        callee = "F." + name.replace("log_sigmoid", "logsigmoid")
    else:
        callee = "torch." + re.sub("^(special|linalg)_", r"\1.", name)
    keywords = [f"{key}={text(v)}" for key, v in node.kwargs.items() if not key.startswith("_")]
    return f"{callee}({', '.join([*map(text, args), *keywords])})", _ATOM
