"""DTensors and torch's functional collectives. Nothing here imports them before the user has."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from fusepass._torch import autograd, fakes

_GATHERS = ("all_gather", "all_to_all", "alltoall")
# In older versions of torch, Dynamo wraps these calls in functions of its own.
_CONVERSIONS = {
    prefix + name: name
    for prefix in ("", "prim ", "prim_")
    for name in ("from_local", "to_local", "redistribute", "full_tensor")
}


def api() -> Any:
    """The package of DTensor, or None if no tensor can be one yet."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(x: object) -> bool:
    return isinstance(x, getattr(api(), "DTensor", ()))


def is_partial(x: Any) -> bool:
    return is_dtensor(x) and any(p.is_partial() for p in x.placements)


def found_in(example: Any) -> list[Any]:
    return [x for x in tree_leaves(example) if is_dtensor(x)] if api() else []


def local_part(x: Any) -> Tensor:
    return x._local_tensor


def as_one_tensor(x: Any) -> Tensor:
    """A plain fake tensor with a fake DTensor's whole shape. It counts as an alias of whatever
    shares this rank's part.
    """
    local = local_part(x)
    with local.fake_mode:  # type: ignore[attr-defined]
        whole = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    fakes.count_as_alias(whole, local)
    whole._is_param = isinstance(x, torch.nn.Parameter)  # type: ignore[attr-defined]
    return whole.requires_grad_(x.requires_grad)


def conversion_name(node: Node) -> str | None:
    """Which of DTensor's own calls the node makes, such as "to_local", if it makes one."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", None)
    module = "torch." if node.op == "call_method" else getattr(node.target, "__module__", "")
    is_one = name in _CONVERSIONS and str(module).startswith("torch.")
    return _CONVERSIONS[str(name)] if is_one else None


def takes_the_local_part(node: Node) -> bool:
    is_by_attribute = node.target is getattr and str(node.args[1]) == "_local_tensor"
    return is_by_attribute or conversion_name(node) == "to_local"


def is_loss_parallel() -> bool:
    """In that context, the backward of log_softmax is left to that of nll_loss."""
    handlers = api().DTensor._op_dispatcher._custom_op_handlers
    return torch.ops.aten._log_softmax_backward_data.default in handlers


def group_name(mesh: Any, dim: int) -> str:
    with autograd.without_dispatch_modes():
        return str(mesh.get_group(dim).group_name)


def position_in(mesh: Any, dim: int) -> int:
    return int(mesh.get_coordinate()[dim])


class _Gathers(autograd.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.groups: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if api().DTensor in types:
            return NotImplemented  # It then calls the local operators, which come here too.
        if func.namespace != "aten" and any(word in func.__name__ for word in _GATHERS):
            self.groups.add(str(getattr(args[-1], "group_name", args[-1])))
        return func(*args, **kwargs or {})


@contextmanager
def noting_gathers() -> Iterator[set[str]]:
    """Yields the groups over which shards have been gathered or exchanged."""
    with _Gathers() as mode:
        yield mode.groups


def gathered(x: Tensor, group: str, ranks: int) -> Tensor:
    """Each rank's tensor, along a new first dim."""
    collectives = torch.ops._c10d_functional
    found = collectives.all_gather_into_tensor(x[None].contiguous(), ranks, group)
    return collectives.wait_tensor(found)


def summed(x: Tensor, group: str) -> Tensor:
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", group))


def contiguous_strides(shape: Sequence[fakes.Size]) -> tuple[fakes.Size, ...]:
    return tuple(torch._prims_common.make_contiguous_strides_for(tuple(shape)))  # type: ignore[arg-type]
