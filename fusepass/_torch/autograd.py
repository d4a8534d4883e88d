"""What diagnostics read from the dispatcher and from autograd."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

DispatchMode = TorchDispatchMode
without_dispatch_modes = _disable_current_modes
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")


def latest_node() -> int:
    """Inside a dispatch mode, the number of the autograd node for the running operation."""
    return int(torch.autograd._get_sequence_nr()) - 1


def running_node() -> int | None:
    """The number of the node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def keeps_graph() -> bool:
    """Whether the running backward was asked to retain its graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    if getattr(operator, "__name__", "").partition(".")[0] in _BATCH_NORMS:
        return list(args[3:5]) if args[5] else []  # Their schemas do not say so.
    declared = enumerate(operator._schema.arguments) if hasattr(operator, "_schema") else ()
    written = ((i, a) for i, a in declared if a.alias_info and a.alias_info.is_write)
    return [args[i] if i < len(args) else kwargs.get(a.name) for i, a in written]


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """The norm of each tensor, in one call that takes only a few launches on a GPU."""
    return list(torch._foreach_norm(tensors))


def is_compiled(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward" or is_a_deferred_head(node)


def is_a_deferred_head(node: Any) -> bool:
    return getattr(getattr(node, "_forward_cls", None), "is_a_deferred_head", False)


def function_of(node: Any) -> Any:
    """The autograd.Function of the user, or of a library, that a backward node belongs to."""
    return None if is_compiled(node) else getattr(node, "_forward_cls", None)


def result_shape(node: Any, index: int) -> list[int]:
    """The shape of a result of the forward operation that this backward node belongs to."""
    return list(node._input_metadata[index].shape)


@contextmanager
def modes_restored() -> Iterator[None]:
    """A trace that fails inside a block of no_grad or autocast leaves that mode behind."""
    with torch._C._PreserveDispatchKeyGuard(), torch.set_grad_enabled(torch.is_grad_enabled()):
        yield


@contextmanager
def inside_an_operator() -> Iterator[None]:
    """Plain autograd within an operator's kernel, where the dispatcher has switched it off. None of
    the user's modes, transforms, hooks or autocast sees what runs here.
    """
    keys = torch._C.DispatchKey
    is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    no_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with (
        torch.inference_mode(False),
        temporarily_clear_interpreter_stack(),
        torch._C._SetExcludeDispatchKeyGuard(keys.Python, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.PythonTLSSnapshot, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradOther, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch.enable_grad(),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.set_multithreading_enabled(False),
        no_hooks if is_hooked else nullcontext(),
    ):
        yield


@contextmanager
def recording_again() -> Iterator[None]:
    """Within __torch_dispatch__, lets autograd see our own calls, in the user's grad mode."""
    keys = torch._C.DispatchKey
    is_off = torch.is_inference_mode_enabled()
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, is_off),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
    ):
        yield


def identity(node: Any) -> object:
    """Tells a node from any other, without keeping it alive. Sequence numbers would not do, since
    each thread has its own.
    """
    return None if node is None else node.metadata.setdefault("fusepass.identity", object())


def has_hooks(node: Any) -> bool:
    """A node's hooks share one table, and its prehooks another. A new hook's handle shows it."""
    handles = [node.register_hook(lambda *_: None), node.register_prehook(lambda *_: None)]
    for handle in handles:
        handle.remove()
    return any(handle.hooks_dict_ref() for handle in handles)


def wants_chosen_gradients() -> bool:
    """Whether the running backward was given `inputs`, as that of autograd.grad always is."""
    return not torch.autograd._is_checkpoint_valid()


def is_batched(gradient: Tensor) -> bool:
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(gradient) or functorch.is_batchedtensor(gradient)


def version_counter(x: Tensor) -> Tensor:
    """A tensor that counts its writes together with x, and holds none of x's memory."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        counter = x.detach()
        counter.data = torch.empty(0, dtype=x.dtype, device=x.device)
    return counter


def is_a_leaf(node: Any) -> bool:
    return type(node) is torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def runs_for_real() -> bool:
    """Whether tensors have elements now, and nothing traces or transforms the calls on them."""
    return not (
        torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def step_hooks_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    """Those that run before its step."""
    return list(optimizer._optimizer_step_pre_hooks.values())


def matmul_settings(is_on_cpu: bool) -> Any:
    """Its `fp32_precision` is the one that a product of float32 runs under."""
    backends: Any = torch.backends
    return (backends.mkldnn if is_on_cpu else backends.cuda).matmul
