"""What the schema of an ATen or a custom operator says about it."""

import sys
from functools import cache
from typing import Any

import torch

OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
HigherOrderOperator = torch._ops.HigherOrderOperator


def qualified_name(operator: Any) -> tuple[str, str]:
    """("aten", "add") for torch.ops.aten.add and its overloads."""
    packet = getattr(operator, "overloadpacket", operator)
    namespace, name = packet._qualified_op_name.split("::")
    return namespace, name


def _overloads(operator: Any) -> list[Any]:
    if isinstance(operator, torch._ops.OpOverloadPacket):
        return [getattr(operator, name) for name in operator.overloads()]
    return [operator]


def aten_operator(name: str) -> Any:
    """The ATen operator of that name, or None."""
    found = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    return found if isinstance(found, OPERATORS) else None


def operator_for(target: Any, name: str) -> Any:
    """A call's target if that is an operator, and else the ATen operator of that name, or None."""
    return target if isinstance(target, OPERATORS) else aten_operator(name)


@cache
def positional_names(operator: Any) -> list[list[str]]:
    """For each of an operator's schemas, the parameters that may be given by position."""
    schemas = (overload._schema for overload in _overloads(operator))
    return [[a.name for a in schema.arguments if not a.kwarg_only] for schema in schemas]


@cache
def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that any of an operator's schemas overwrites."""
    return sorted(
        {
            (sys.maxsize if a.kwarg_only else i, a.name)
            for schema in (overload._schema for overload in _overloads(operator))
            for i, a in enumerate(schema.arguments)
            if a.alias_info and a.alias_info.is_write
        }
    )


def is_in_place(target: Any) -> bool:
    return isinstance(target, OPERATORS) and bool(written_arguments(target))


def is_seeded(operator: Any) -> bool:
    overloads = _overloads(operator) if operator else []
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def may_return_a_view(operator: Any) -> bool:
    if not isinstance(operator, torch._ops.OpOverload):
        return False
    return operator.is_view or operator is torch.ops.aten._unsafe_view.default


def by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, with the defaults of those that it leaves out."""
    declared = operator._schema.arguments
    defaults = {a.name: a.default_value for a in declared if a.has_default_value()}
    return defaults | dict(zip((a.name for a in declared), args, strict=False)) | kwargs


def as_arguments(operator: Any, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `by_name`, for those of the parameters that are named."""
    declared = [a for a in operator._schema.arguments if a.name in named]
    keywords = {a.name: named[a.name] for a in declared if a.kwarg_only}
    positional = [named[a.name] for a in declared if not a.kwarg_only]
    return positional, {name: x for name, x in keywords.items() if x is not None}


@cache
def out_of_place(operator: Any) -> Any:
    """aten.add.Tensor for aten.add_.Tensor. None unless it overwrites just its first operand."""
    name = qualified_name(operator)[1]
    if not name.endswith("_") or [i for i, _ in written_arguments(operator)] != [0]:
        return None
    candidates = _overloads(aten_operator(name[:-1])) if aten_operator(name[:-1]) else []
    return next((each for each in candidates if _parameters(each) == _parameters(operator)), None)


def _parameters(operator: Any) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in operator._schema.arguments]


def may_write_to(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a call that it may overwrite, such as a batch norm's undeclared ones."""
    facts = torch._C._SchemaInfo(operator._schema)
    return [x for name, x in by_name(operator, args, kwargs).items() if facts.is_mutable(name)]
