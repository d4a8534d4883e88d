"""Tensors whose storage is allocated later, and the states of torch in which that is safe."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]

_NO_ELEMENTS_YET = (
    "these logits are deferred by fusepass, and this call reads their memory without telling "
    "torch. Call .data_ptr() on them first, or set FUSEPASS_DEFER=0"
)
# Older versions of torch can neither make raw reads raise for a while, nor hand memory over.
_CAN_GUARD = hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")
_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @staticmethod
    def of(x: Tensor) -> "Layout":
        return Layout(tuple(x.shape), x.stride(), int(x.storage_offset()))

    def over(self, x: Tensor) -> Tensor:
        """A plain tensor on x's storage. Autograd and version counters know nothing of it."""
        with torch.inference_mode(x.is_inference()):
            return _reinterpret_tensor(
                x, self.shape, self.strides, self.offset - x.storage_offset()
            )


def plain_alias(x: Tensor) -> Tensor:
    return Layout.of(x).over(x)


def hollow(like: Tensor, device: torch.device) -> Tensor:
    """A tensor with that one's layout and dtype, on a storage of no bytes."""
    found = Layout.of(like).over(torch.empty(0, dtype=like.dtype, device=device))
    if _CAN_GUARD:
        storage = found.untyped_storage()._cdata
        torch._C._set_storage_data_ptr_access_error_msg(storage, _NO_ELEMENTS_YET)
    return found


def fill(target: Tensor, source: Tensor) -> None:
    """Gives a hollow tensor, and so all its aliases, the source's memory. The source is used up."""
    ours, theirs = target.untyped_storage(), source.untyped_storage()
    if _CAN_GUARD:
        torch._C._clear_storage_data_ptr_access_error_msg(ours._cdata)
    if _CAN_SWAP:
        ours._swap_data_ptr_(theirs)  # type: ignore[attr-defined]
    else:
        ours.resize_(theirs.nbytes()).copy_(theirs)


def as_subclass(cls: Any, x: Tensor) -> Any:
    return Tensor._make_subclass(cls, x)


def has_no_dispatch(x: Tensor) -> bool:
    return not torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python)


def is_subclass_dispatch_off() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def last_position(x: Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return int(x.storage_offset()) + reach


def may_overlap_itself(x: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


class _Fresh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return plain_alias(leaf)


def described_like(x: Tensor, values: Tensor) -> Tensor:
    """The values, as a leaf or not and requiring a gradient or not, as x is. It is not linked to
    x, and is no view.
    """
    if not x.requires_grad:
        return values
    with torch.inference_mode(False), torch.enable_grad():
        leaf = values.requires_grad_()
        if x.grad_fn is not None:
            return _Fresh.apply(leaf)
        leaf.grad = x.grad
        return leaf


def is_plain_eager() -> bool:
    """Whether nothing traces, transforms or counts the operations that run now.

    Checkpointing counts saved tensors, and expects the same ones when it runs the code again.
    """
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        or torch._C._current_autograd_node() is not None
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def decomposed(operator: Any, args: Any, kwargs: Any) -> Any:
    """Under inference mode, an operator arrives before autograd has broken it into simpler ones.
    This calls its definition, or gives NotImplemented if it has none.
    """
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return NotImplemented
    return operator._op_dk(key, *args, **kwargs)


def address(x: Tensor) -> int:
    """That of its storage object, or 0 if it has none, as a sparse tensor has."""
    return int(torch._C._storage_address(x)) if torch._C._has_storage(x) else 0  # type: ignore[attr-defined]


def has_lost_its_memory(x: Tensor) -> bool:
    return bool(address(x) and x.numel()) and not x.untyped_storage().nbytes()


def is_shared_outside_torch(x: Tensor) -> bool:
    """As with NumPy, whose memory torch cannot resize."""
    is_plain = address(x) and x.numel() and has_no_dispatch(x) and not x.is_quantized
    return bool(is_plain) and not x.untyped_storage().resizable()


def unseen_copy(x: Tensor) -> Tensor | None:
    """One that no dispatch mode counts. None for a subclass, which may need its own dispatch."""
    if not has_no_dispatch(x) or torch.nn.parameter.is_lazy(x):
        return None
    with without_subclass_dispatch():
        return x.detach().clone()


without_functions = torch._C.DisableTorchFunction
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_subclass_dispatch = torch._C._DisableTorchDispatch
without_autocast = torch._C._DisableAutocast
