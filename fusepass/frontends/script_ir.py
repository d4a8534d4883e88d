"""Reading TorchScript's IR."""

import re
from collections.abc import Iterator
from typing import Any

import torch

# TorchScript passes a dtype as its index in this order.
_DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool),
    *(torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
]
_ENUMS: dict[str, list[Any]] = {
    "ScalarType": _DTYPES,
    "Layout": [torch.strided, torch.sparse_coo, torch.sparse_csr],
    "MemoryFormat": [
        *(torch.contiguous_format, torch.preserve_format),
        *(torch.channels_last, torch.channels_last_3d),
    ],
}


class Variable(str):
    """A name in generated code. Its repr has no quotes."""

    def __repr__(self) -> str:
        return str(self)


def flatten(graph: Any) -> Any:
    """Inline every call, and fold the argument checks of torch.nn.functional away."""
    torch._C._jit_pass_inline(graph)
    torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
    torch._C._jit_pass_dce(graph)
    return graph


def walk(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from walk(inner)


def is_tensor(value: Any) -> bool:
    return bool(value.type().kind() == "TensorType")


def operator_of(node: Any) -> Any:
    """The OpOverload that a node calls, or None for control flow and the like."""
    try:
        schema = torch._C.parse_schema(node.schema())
        namespace, name = schema.name.split("::")
        operator = getattr(
            getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default"
        )
    except (RuntimeError, AttributeError, IndexError):
        return None
    return operator if len(schema.arguments) == node.inputsSize() else None


def bind(operator: Any, inputs: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Python's arguments for a node's inputs. Constant enums are given their Python values."""
    args, kwargs = [], {}
    for argument, value in zip(operator._schema.arguments, inputs, strict=True):
        kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
        if kind in _ENUMS and isinstance(value, int):
            value = _ENUMS[kind][value]
        if not argument.kwarg_only:
            args.append(value)
        elif value is not None:
            kwargs[argument.name] = value
    return args, kwargs


def grad_mode_entered(manager: Any) -> bool | None:
    """The grad mode that a `with` sets, or None if it is another kind of context."""
    return {"no_grad": False, "enable_grad": True}.get(str(manager.type()).rpartition(".")[2])


def location(node: Any) -> tuple[str, int] | None:
    """Scripted nodes carry a traceback's line, and traced ones a list of file(line) frames."""
    text = str(node.sourceRange())
    frames = re.findall(r'File "([^"<]+)", line (\d+)', text) or re.findall(
        r"(?m)^(.+?)\((\d+)\): ", text
    )
    own = [(file, int(line)) for file, line in frames if not file.startswith(torch.__path__[0])]
    return next((frame for frame in own if not frame[0].startswith("code/")), None)
