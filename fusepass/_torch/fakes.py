"""Fake tensors and symbolic sizes: the metadata that a traced graph carries."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._guards import active_fake_mode, tracing
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves, tree_map_only

Size = int | torch.SymInt
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
HigherOrderOperator = torch._ops.HigherOrderOperator
# Where the calls that enter and leave vmap, grad and jvp live.
TRANSFORM_MODULES = ("torch._functorch", "torch._C._functorch")
UNKNOWN_STORAGE = object()  # shared by all tensors that are not plain


def is_transformed(tensor: Tensor) -> bool:
    """Whether vmap, grad or jvp wraps the tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def innermost(tensor: Tensor) -> Tensor:
    while is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_plain(tensor: Tensor) -> bool:
    """False for sparse and nested tensors, and for subclasses such as DTensor."""
    inner = innermost(tensor)
    return isinstance(inner, FakeTensor) and inner.layout == torch.strided and not inner.is_nested


def is_tracing() -> bool:
    return active_fake_mode() is not None


def is_on_cpu(tensor: Tensor) -> bool:
    """The one test of the device before lowering, so that a simulated GPU can answer it."""
    return tensor.device.type == "cpu"


def storage(tensor: Tensor) -> Hashable:
    return innermost(tensor).untyped_storage()._cdata if is_plain(tensor) else UNKNOWN_STORAGE


def mode_of(example: Any) -> Any:
    return next(t for t in tree_leaves(example) if isinstance(t, Tensor)).fake_mode  # type: ignore[attr-defined]


def static(example: Any) -> Any:
    """The number that a symbolic one has been specialised to, or None."""
    if not isinstance(example, SYMBOLIC):
        return example if isinstance(example, (int, float)) else None
    expression = example.node.expr
    return None if expression.free_symbols else example.node.pytype(expression)


def known(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes holds for every input. Adds no guard."""
    return condition if isinstance(condition, bool) else statically_known_true(condition)


def same_sizes(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(known(x == y) for x, y in zip(a, b, strict=True))


def shape_key(tensor: Tensor) -> Hashable:
    """Equal for equal shapes. A symbolic size cannot be hashed."""
    return str(tensor.shape) if tensor._has_symbolic_sizes_strides else tensor.shape


def formula(size: Size) -> Any:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def size_hint(size: Size) -> int:
    return size if isinstance(size, int) else int(size.node.hint or 2)


def data_dependent_symbols(example: Any) -> set[Any]:
    if isinstance(example, FakeTensor) and not example._has_symbolic_sizes_strides:
        return set()
    leaves = [x for x in tree_leaves(example) if isinstance(x, (FakeTensor, *SYMBOLIC))]
    return set(free_unbacked_symbols(leaves))


def can_fail(condition: torch.SymBool, symbols: set[Any], counts: Sequence[int]) -> bool:
    """Whether a condition is false when all the symbols equal one of the counts."""
    expression = condition.node.expr
    return any(expression.subs(dict.fromkeys(symbols, n)) is sympy.false for n in counts)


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


def is_seeded(operator: Any) -> bool:
    overloads = _overloads(operator) if operator else []
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def may_return_a_view(operator: Any) -> bool:
    if not isinstance(operator, torch._ops.OpOverload):
        return False
    return operator.is_view or operator is torch.ops.aten._unsafe_view.default


@contextmanager
def _plain_autograd() -> Iterator[None]:
    """The user's hooks and anomaly checks are for their tensors, not for those that we trace."""
    with (
        torch.enable_grad(),
        torch.autograd.set_detect_anomaly(False),
        _disable_saved_tensors_hooks_during_tracing(),
    ):
        yield


def traced_to_aten(function: Callable[..., Any], inputs: list[tuple[torch.dtype, bool]]) -> Graph:
    """In simple ATen operators, for small tensors of these dtypes that need a gradient or not."""
    extra = ["gelu", "elu", "elu_backward", "sinh", "cosh", "log_sigmoid_forward", "sgn"]
    table = {**core_aten_decompositions(), **get_decompositions([aten_operator(n) for n in extra])}
    with (
        tracing(None),
        unset_fake_temporarily(),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        _plain_autograd(),
    ):
        tensors = [torch.ones(2, dtype=d, device="cpu", requires_grad=g) for d, g in inputs]
        graph = make_fx(function, table)(*tensors).graph
    graph.eliminate_dead_code()
    return graph


def traced_on(function: Callable[..., Any], examples: list[Any]) -> Graph:
    """In ATen operators, for these fake tensors and symbolic sizes. It may call autograd."""
    with mode_of(examples), enable_python_dispatcher(), _plain_autograd():
        graph = make_fx(function)(*tree_map_only(Tensor, Tensor.detach, examples)).graph
    graph.eliminate_dead_code()
    return graph
