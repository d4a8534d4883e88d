"""Fake tensors and symbolic sizes: the metadata that a traced graph carries."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    free_unbacked_symbols,
    statically_known_true,
)
from torch.utils._pytree import tree_leaves

Size = int | torch.SymInt
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Where the calls that enter and leave vmap, grad and jvp live.
TRANSFORM_MODULES = ("torch._functorch", "torch._C._functorch")
UNKNOWN_STORAGE = object()  # shared by all tensors that are not plain
_ALIAS_OF = "_fusepass_alias_of"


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
    if not is_plain(tensor):
        return UNKNOWN_STORAGE
    own = innermost(tensor).untyped_storage()
    return getattr(own, _ALIAS_OF, own)._cdata


def count_as_alias(tensor: Tensor, other: Tensor) -> None:
    """From now on, `storage` gives the other's for this tensor and for its views."""
    setattr(tensor.untyped_storage(), _ALIAS_OF, other.untyped_storage())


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


@contextmanager
def with_any_size(hint: int) -> Iterator[Size]:
    """Enters a new fake mode, and yields a size that stands for any number."""
    shapes = ShapeEnv()
    symbol = shapes.create_symbol(hint, ConstantSource("rows"), DimDynamic.DYNAMIC)
    with FakeTensorMode(shape_env=shapes), enable_python_dispatcher():
        yield shapes.create_symintnode(symbol, hint=hint)


def add_examples(module: GraphModule, inputs: Sequence[Tensor]) -> None:
    """Gives each node the fake result that Dynamo would have noted for these inputs."""

    class Noting(Interpreter):
        def run_node(self, n: Node) -> Any:
            n.meta["example_value"] = found = super().run_node(n)
            return found

    mode = FakeTensorMode(shape_env=ShapeEnv())
    examples = [mode.from_tensor(x, static_shapes=True) for x in inputs]
    with mode, torch.enable_grad():
        Noting(module).run(*examples)
