"""Counts what a generated module would launch and move, without running its kernels."""

import re
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusepass.codegen.listing import kernels_in
from fusepass.rows.plan import planned
from simulated_cuda import device, rows


@dataclass
class Traffic:
    kernels: int = 0
    moved: int = 0
    saved: int = 0  # for the backward, beyond the inputs


total = Traffic()


class CountedKernel:
    """Each tl.load or tl.store of a pointer moves that buffer once. Caches are ignored."""

    def __init__(self, name, source, device_str=None):
        parameters = re.search(rf"def {name}\((.*)\):", source)[1].split(", ")
        self.accesses = [len(re.findall(rf"tl\.\w+\({p} \+", source)) for p in parameters]

    def run(self, *arguments, stream):
        total.kernels += 1
        pairs = zip(arguments, self.accesses, strict=False)
        total.moved += sum(a.nbytes * n for a, n in pairs if isinstance(a, torch.Tensor))


class CountedCalls(TorchDispatchMode):
    """An ATen call counts as one kernel that moves each operand and result once: a lower bound."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fusepass":
            return counted_rows(operator.__name__.split(".")[0].removeprefix("_row_"), *args)
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and "empty" not in operator.name():
            tensors = {id(t): t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)}
            total.kernels += 1
            total.moved += sum(tensor.nbytes for tensor in tensors.values())
        return result


def counted_rows(phase, text, needed, inputs, *_):
    plan = planned(text, tuple(needed))
    schedule = plan.schedule
    total.kernels += 1
    total.moved += sum(inputs[i].nbytes * n for i, n in rows.sweeps(schedule, phase).items())
    return schedule.empty_results(inputs[0]) if phase == "forward" else plan.empty_gradients(inputs)


def counted(call):
    def run(arguments):
        with CountedCalls():
            return call(arguments)

    return run


def install():
    def adapt(source):
        for kernel in [] if "async_compile.triton(" in source else kernels_in(source, ""):
            stand_in = f"{kernel.name} = CountedKernel({kernel.name!r}, {kernel.source!r})"
            source = source.replace(kernel.source, stand_in)
        source = source.replace("async_compile.triton(", "CountedKernel(")
        source = source.partition("\ndef get_args(")[0].partition("\ndef benchmark_compiled")[0]
        return f"from {__name__} import CountedKernel, counted\n{source}\ncall = counted(call)\n"

    device.lower_for_cuda(adapt)


def measure(compiled, inputs):
    """One forward, and one backward if an input needs a gradient."""
    given = {x.untyped_storage().data_ptr() for x in inputs}
    saved = {}

    def save(tensor):
        storage = tensor.untyped_storage()
        saved[storage.data_ptr()] = 0 if storage.data_ptr() in given else storage.nbytes()
        return tensor

    total.kernels = total.moved = 0
    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        output = compiled(*inputs)
    if leaves := [x for x in inputs if x.requires_grad]:
        torch.autograd.grad(output, leaves, torch.empty_like(output))
    return Traffic(total.kernels, total.moved, sum(saved.values()))
