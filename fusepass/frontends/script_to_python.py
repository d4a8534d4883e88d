"""Writes a TorchScript graph as a Python function over ATen operators, which Dynamo can compile.

torch.compile rejects a ScriptModule, and TorchScript's own CPU fuser needs an LLVM that the wheels
lack. Control flow becomes Python's, so Dynamo treats it as it would in any program.
"""

import re
from collections.abc import Callable
from inspect import Parameter, Signature
from operator import attrgetter
from typing import Any

import torch

from fusepass.frontends import script_ir

# TorchScript's operations on Python values, and on a tensor's metadata.
_PYTHON = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in {
        "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%",
        "pow": "**", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
        "__and__": "&", "__or__": "|", "__is__": "is", "__isnot__": "is not",
    }.items()},
    **{name: f"{name.lower()}({{0}})" for name in ("Bool", "Int", "Float", "len", "list", "abs")},
    **{name: f"{{0}}.{name}" for name in ("dtype", "device", "shape", "is_cuda", "requires_grad")},
    **{name: f"{{0}}.{name}({{rest}})" for name in (
        "dim", "numel", "item", "append", "format", "size", "is_floating_point",
    )},
    **{name: "{0}.item()" for name in ("IntImplicit", "FloatImplicit", "ScalarImplicit")},
    **{name: "{0}[{1}]" for name in ("__getitem__", "TupleIndex")},
    "neg": "-{0}",
    "sqrt": "{0} ** 0.5",
    "min": "min({all})",
    "max": "max({all})",
    "slice": "{0}[{1}:{2}:{3}]",
    "__not__": "not {0}",
    "__contains__": "{1} in {0}",
    "__derive_index": "{1} + {0} * {2}",
    "__range_length": "len(range({all}))",
    "ListConstruct": "[{all}]",
    "TupleConstruct": "({all},)",
    "ListUnpack": "{0}",
    "TupleUnpack": "{0}",
    "unchecked_cast": "{0}",
    "Uninitialized": "None",
    "NumToTensor": "torch.tensor({0})",
    "Print": "print({all})",
    "warn": "None",
}  # fmt: skip


class Unsupported(Exception):
    """The message names the construct that cannot be written as Python."""


class _Writer:
    def __init__(self, graph: Any, is_method: bool) -> None:
        inputs = list(graph.inputs())
        self.namespace: dict[str, Any] = {"torch": torch}
        self.attributes: dict[str, str] = {}  # variable: path from the module
        self._paths = {inputs[0].unique(): ""} if is_method else {}
        self._lines: list[str] = []
        self._functions: list[str] = []
        self._depth = 1
        self._block(graph)
        self._write(f"return {self._list(graph.outputs())}")
        parameters = [*self.attributes, *map(self._name, inputs[1:] if is_method else inputs)]
        header = f"def scripted({', '.join(parameters)}):"
        self.source = "\n".join([*self._functions, header, *self._lines])

    def _write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def _name(self, value: Any) -> str:
        return script_ir.Variable(f"v{value.unique()}")

    def _read(self, value: Any) -> Any:
        return value.toIValue() if value.node().kind() == "prim::Constant" else self._name(value)

    def _text(self, item: Any) -> str:
        if isinstance(item, list):
            return f"[{', '.join(map(self._text, item))}]"
        if isinstance(item, float):
            return f"float('{item}')"
        if isinstance(item, (str, int, type(None), torch.dtype)):
            return repr(item)
        name = f"constant{len(self.namespace)}"
        self.namespace[name] = item
        return name

    def _list(self, values: Any) -> str:
        return ", ".join(self._text(self._read(value)) for value in values)

    def _assign(self, targets: Any, values: Any) -> None:
        targets = ", ".join(map(self._name, targets))
        self._write(f"{targets} = {self._list(values)}" if targets else "pass")

    def _block(self, block: Any) -> None:
        for node in block.nodes():
            kind = node.kind().partition("::")[2]
            getattr(self, f"_on_{kind}", self._on_call)(node)

    def _suite(self, header: str, block: Any, targets: Any) -> None:
        self._write(header)
        self._depth += 1
        self._block(block)
        self._assign(targets, block.outputs())
        self._depth -= 1

    def _on_Constant(self, node: Any) -> None:
        pass

    _on_CreateObject = _on_Constant

    def _on_SetAttr(self, node: Any) -> None:
        if script_ir.grad_mode_entered(node.inputsAt(0)) is None:
            raise Unsupported(f"an assignment to the attribute {node.s('name')}")

    def _on_GetAttr(self, node: Any) -> None:
        if node.input().unique() not in self._paths:
            raise Unsupported("an attribute of a scripted class")
        path = f"{self._paths[node.input().unique()]}.{node.s('name')}".lstrip(".")
        self._paths[node.output().unique()] = path
        if node.output().type().kind() != "ClassType":
            self.attributes[self._name(node.output())] = path

    def _on_Enter(self, node: Any) -> None:
        mode = script_ir.grad_mode_entered(node.input())
        if mode is None:
            raise Unsupported(f"the context manager {node.input().type()}")
        self._write(f"with torch.set_grad_enabled({mode}):")
        self._depth += 1

    def _on_Exit(self, node: Any) -> None:
        self._write("pass")
        self._depth -= 1

    def _on_RaiseException(self, node: Any) -> None:
        self._write(f"raise RuntimeError({self._list([node.inputsAt(0)])})")

    def _on_If(self, node: Any) -> None:
        then, otherwise = node.blocks()
        self._suite(f"if {self._list(node.inputs())}:", then, node.outputs())
        self._suite("else:", otherwise, node.outputs())

    def _on_Loop(self, node: Any) -> None:
        (body,), (trips, *initial) = node.blocks(), node.inputs()
        index, *carried = body.inputs()
        self._write(f"go{index.unique()} = {self._list(initial[:1])}")
        self._assign(carried, initial[1:])
        self._write(f"{self._name(index)} = 0")
        self._write(f"while go{index.unique()} and {self._name(index)} < {self._list([trips])}:")
        self._depth += 1
        targets = ", ".join([f"go{index.unique()}", *map(self._name, carried)])
        self._write(f"{targets} = {self._as_function(body, f'body{index.unique()}')}")
        self._write(f"{self._name(index)} += 1")
        self._depth -= 1
        self._assign(node.outputs(), carried)

    def _as_function(self, body: Any, name: str) -> str:
        """Moves a loop's body into a function, as Dynamo skips frames that break inside a loop."""
        outer, (self._lines, self._depth) = (self._lines, self._depth), ([], 1)
        self._block(body)
        self._write(f"return {self._list(body.outputs())}")
        lines, (self._lines, self._depth) = self._lines, outer
        inside = list(script_ir.walk(body))
        local = [value for node in inside for value in node.outputs()]
        local += [value for node in inside for block in node.blocks() for value in block.inputs()]
        used = set(re.findall(r"\bv\d+\b", "\n".join(lines)))
        free = used - (set(map(self._name, local)) - set(self.attributes))
        call = f"{name}({', '.join(sorted(free))})"
        self._functions += [f"def {call}:", *lines]
        return call

    def _on_call(self, node: Any) -> None:
        name, outputs = node.kind().partition("::")[2], list(node.outputs())
        inputs = [self._read(value) for value in node.inputs()]
        operator = script_ir.operator_of(node)
        makes_tensors = any("Tensor" in str(value.type()) for value in outputs)
        is_builtin = name in ("__getitem__", "append", "list", "NumToTensor")
        is_on_list = name in ("add", "slice") and node.inputsAt(0).type().kind() == "ListType"
        is_python = not makes_tensors or operator is None or is_builtin or is_on_list
        if is_python and name in _PYTHON:
            texts = [f"({self._text(item)})" for item in inputs]
            call = _PYTHON[name].format(*texts, all=", ".join(texts), rest=", ".join(texts[1:]))
            call = f"list({call})" if name == "size" and len(texts) == 1 else call
        elif operator is not None and not is_python:
            args, kwargs = script_ir.bind(operator, inputs)
            parts = [*map(self._text, args), *(f"{k}={self._text(v)}" for k, v in kwargs.items())]
            callee = "torch.tensor" if name == "tensor" else f"torch.ops.{operator}"
            call = f"{callee}({', '.join(parts)})"
        else:
            raise Unsupported(f"the operation {node.kind()}")
        targets = ", ".join(map(self._name, outputs)) + ("," if name.endswith("Unpack") else "")
        self._write(f"{targets} = {call}" if outputs else call)


def _parameter(argument: Any) -> Parameter:
    default = argument.default_value if argument.has_default_value() else Parameter.empty
    return Parameter(argument.name, Parameter.POSITIONAL_OR_KEYWORD, default=default)


def through_python(
    scripted: Any, compile: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Callable[..., Any]:
    """Raises Unsupported, naming the construct, if the graph cannot be written as Python."""
    is_method = isinstance(scripted, torch.jit.ScriptModule)
    arguments = scripted.forward.schema.arguments[1:] if is_method else scripted.schema.arguments
    writer = _Writer(script_ir.flatten(scripted.graph.copy()), is_method)
    exec(writer.source, writer.namespace)
    compiled = compile(writer.namespace["scripted"])
    getters = [attrgetter(path) for path in writer.attributes.values()]
    signature = Signature(list(map(_parameter, arguments)))

    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return compiled(*(get(scripted) for get in getters), *bound.args)

    return call
