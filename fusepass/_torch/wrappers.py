"""What DDP and FSDP2 do to a model's outputs. Neither looks at those outputs' gradients."""

import sys
from typing import Any

from fusepass._torch import autograd


def is_fsdp_hook(hook: Any) -> bool:
    """It only marks the start of a unit's backward, and takes None for the gradient too."""
    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")
    return module is not None and getattr(hook, "__func__", None) is module.FSDPState._pre_backward


def is_ddp_sink(node: Any) -> bool:
    """Its forward copies each output, and its backward passes each gradient on."""
    module = sys.modules.get("torch.nn.parallel.distributed")
    return module is not None and autograd.function_of(node) is module._DDPSink
