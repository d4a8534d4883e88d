"""Runs a function on several ranks of this machine, over gloo."""

import logging
import math
import os
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.tensor.parallel
from torch.distributed.tensor import DTensor

from fusepass._torch import inductor


def _rank(number, count, folder, function, args):
    torch.set_num_threads(1)
    logging.getLogger("torch").setLevel(logging.ERROR)
    torch._logging.set_logs(all=logging.ERROR)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=180), count, number)
    function(*args)
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(count, function, *args):
    """Call it from a script, since the ranks are forked where that is safe."""
    can_fork = sys.platform == "linux" and not torch.cuda.is_available()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank,
            (count, folder, function, args),
            count,
            start_method="fork" if can_fork else "spawn",
        )


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def without_inductor():
    """From now on in this process, autograd traces each graph and none is compiled."""
    inductor.compile_graph = lambda gm, inputs, *_: inductor.traced_only(gm, inputs)


def bytes_sent(run):
    """What this rank hands to each collective, as gloo itself records it."""
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    calls = (e for e in profile.profiler.kineto_results.events() if e.name().startswith("gloo:"))
    sizes = {"float": 4, "long int": 8, "unsigned char": 1}
    return [math.prod(e.shapes()[0]) * sizes[e.dtypes()[0]] for e in calls]
