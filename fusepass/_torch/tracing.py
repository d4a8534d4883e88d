"""Traces a function, and any gradient that it takes, down to ATen operators."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._guards import tracing
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from fusepass._torch.fakes import mode_of
from fusepass._torch.schemas import aten_operator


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
