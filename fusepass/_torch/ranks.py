"""What the watch reads of DTensor, FSDP2 and the process groups. It imports none of them: a script
that has not done so has no such tensors.
"""

import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fusepass._torch import storages
from fusepass._torch.dtensors import is_dtensor

_API = "torch.distributed.tensor._api"
_FUNCTIONAL = "torch.distributed._functional_collectives"
_STATES = "torch.distributed._composable_state"
_NO_TRAFFIC = ("wait_tensor", "_wrap_tensor_autograd", "mesh_get_process_group")
# FSDP's record of each parameter that it gathers, and None for any other, by the storage's address.
# A weak reference reserves that address. One to the tensor would make swap_tensors refuse it.
_records: dict[int, tuple[StorageWeakRef, weakref.ref[Any] | None]] = {}
_MOST_RECORDS = 100_000

Settings = tuple[dict[Any, Any], bool]  # what loss_parallel and implicit_replication change


def _is_a(kind: type, module: str, name: str) -> bool:
    return kind is not Tensor and issubclass(kind, getattr(sys.modules.get(module), name, ()))


def is_a_wrapper(kind: type) -> bool:
    """Whether it is a DTensor or a collective's result, whose operators run on a plain tensor."""
    return _is_a(kind, _API, "DTensor") or _is_a(kind, _FUNCTIONAL, "AsyncCollectiveTensor")


def local_of(x: Any) -> Any:
    """The plain tensor inside a wrapper. Anything else is returned as it is."""
    if is_dtensor(x):
        return local_of(x._local_tensor)
    return x.trigger_wait() if is_a_wrapper(type(x)) else x


def is_torch_s_own(function: Any) -> bool:
    """Whether a hook or an autograd.Function belongs to torch.distributed."""
    return (getattr(function, "__module__", None) or "").startswith("torch.distributed")


def _fsdp_parameters() -> Iterator[Any]:
    states = getattr(sys.modules.get(_STATES), "_module_state_mapping", {})
    for state in [ref() for ref in states.values()]:
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:
            yield from group.fsdp_params if group else ()


def shard_behind(x: Any) -> Any:
    """The DTensor that the optimizer holds, if x is the parameter that FSDP gathers from that."""
    if not getattr(sys.modules.get(_STATES), "_module_state_mapping", None):
        return None
    if not isinstance(x, torch.nn.Parameter) or not (address := storages.address(x)):
        return None
    if address not in _records:
        if len(_records) > _MOST_RECORDS:
            _records.clear()
        own = (each for each in _fsdp_parameters() if getattr(each, "_unsharded_param", None) is x)
        _records[address] = StorageWeakRef(x.untyped_storage()), next(map(weakref.ref, own), None)
    record = ref() if (ref := _records[address][1]) else None
    return record.sharded_param if record else None


def is_sharded(x: Any) -> bool:
    return is_dtensor(x) or shard_behind(x) is not None


def unreduced_gradients(shards: Iterable[Tensor]) -> list[Tensor | None]:
    """Those that FSDP holds back while gradient sync is off."""
    wanted = {id(x) for x in shards if is_dtensor(x)}
    own = (x for x in (_fsdp_parameters() if wanted else ()) if id(x.sharded_param) in wanted)
    return [
        gradient
        for x in own
        if hasattr(x, "_unsharded_param")
        for gradient in (x._unsharded_param.grad, x.unsharded_accumulated_grad)
    ]


def gathered(shard: Any, dtype: torch.dtype, mesh: Any) -> Tensor:
    """What FSDP makes of a shard, in calls that autograd can follow. Under tensor parallelism the
    result is a DTensor on `mesh`, which has the last dims of the shard's own.
    """
    api = sys.modules["torch.distributed.tensor"]
    count = shard.device_mesh.ndim - (0 if mesh is None else mesh.ndim)
    kept = list(shard.placements[count:])
    whole = shard.to(dtype).redistribute(placements=[api.Replicate()] * count + kept)
    local: Tensor = whole.to_local(grad_placements=[api.Partial("avg")] * count + kept)
    if mesh is None:
        return local
    return api.DTensor.from_local(local, mesh, kept, shape=whole.shape, stride=whole.stride())  # type: ignore[no-any-return]


def mesh_of(x: Any) -> Any:
    return x.device_mesh if is_dtensor(x) else None


def ranks_behind(tensors: Iterable[Any]) -> tuple[int, ...]:
    """Those of the largest mesh over which any of the tensors is spread."""
    shards = (x if (shard := shard_behind(x)) is None else shard for x in tensors)
    meshes = [x.device_mesh for x in shards if is_dtensor(x)]
    if not meshes:
        return ()
    return tuple(sorted(max(meshes, key=lambda mesh: mesh.size()).mesh.flatten().tolist()))


def settings() -> Settings | None:
    if (api := sys.modules.get(_API)) is None:
        return None
    dispatcher = api.DTensor._op_dispatcher
    return dict(dispatcher._custom_op_handlers), dispatcher._allow_implicit_replication


@contextmanager
def settings_restored(saved: Settings | None) -> Iterator[None]:
    def put(values: Settings | None) -> None:
        if saved and values:
            dispatcher = sys.modules[_API].DTensor._op_dispatcher
            dispatcher._custom_op_handlers.clear()
            dispatcher._custom_op_handlers.update(values[0])
            dispatcher._allow_implicit_replication = values[1]

    before = saved and settings()
    put(saved)
    try:
        yield
    finally:
        put(before)


def is_a_collective(operator: Any) -> bool:
    namespace = getattr(operator, "namespace", "")
    is_distributed = "c10d" in namespace or namespace in ("_dtensor", "symm_mem")
    return is_distributed and operator.__name__.partition(".")[0] not in _NO_TRAFFIC


def group_of(operator: Any, args: Any) -> list[int] | None:
    """The ranks of a collective that reads one tensor and returns another. None for any other."""
    is_functional = operator.namespace in ("_c10d_functional", "_dtensor")
    if not is_functional or operator._schema.is_mutable or not isinstance(args[0], Tensor):
        return None
    c10d, group = torch.distributed.distributed_c10d, args[-1]
    group = c10d._resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]
    return c10d.get_process_group_ranks(group)


def waited_for(result: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(result)  # type: ignore[no-any-return]


def store() -> Any:
    """The table of keys through which the ranks first found each other."""
    return torch.distributed.distributed_c10d._get_default_store()
