"""Makes Inductor lower graphs of CPU tensors as it would for an H100."""

import re
from types import SimpleNamespace

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, scheduler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._subclasses import FakeTensor
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from fusepass._torch import fakes

CUDA = torch.device("cuda", 0)
TARGET = GPUTarget("cuda", 90, 32)
PROPERTIES = SimpleNamespace(
    name="H100",
    gcnArchName="H100",
    major=9,
    minor=0,
    warp_size=32,
    multi_processor_count=132,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=1 << 16,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)
# These let the host side of a generated module take CPU tensors. Kernels stay as they are.
HOST_EDITS = {
    r"torch\.cuda\._DeviceGuard\(\d+\)": "memoryview(b'')",
    r"torch\.cuda\.set_device\(\d+\)": "None",
    r"from torch\._C import _cuda_getCurrentRawStream as .*": "get_raw_stream = int",
    r"empty_strided_cuda\b": "empty_strided_cpu",
    r"device\(type='cuda', index=0\)": "device(type='cpu')",
}


def constant(value):
    return staticmethod(lambda *args, **kwargs: value)


def describe_device():
    """Answers the questions about the device. torch.cuda.is_available() stays False."""
    driver = SimpleNamespace(
        get_current_target=lambda: TARGET, get_current_device=int, get_current_stream=int
    )
    triton.runtime.driver.set_active(driver)
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        owner.get_device_properties = constant(PROPERTIES)
    torch.cuda.get_device_capability = constant((PROPERTIES.major, PROPERTIES.minor))
    torch.cuda.current_device = constant(0)
    CudaInterface.is_bf16_supported = scheduler.has_triton = constant(True)
    triton_helpers.set_driver_to_gpu = constant(None)


def lower_for_cuda(adapt):
    """From now on, each generated module goes through `adapt(source)`, and the result is run."""
    describe_device()
    torch._inductor.config.fx_graph_cache = False
    torch._inductor.config.compile_threads = 1
    torch._functorch.config.enable_autograd_cache = False
    fakes.is_on_cpu = constant(False)
    # The method selects the device first, which a build of torch without CUDA refuses.
    FakeTensor.copy_ = lambda *args, **kwargs: torch.ops.aten.copy_.default(*args, **kwargs)
    compile_graph = compile_fx._compile_fx_inner

    def moved(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA)

    def compile_moved(gm, inputs, **settings):
        # Autograd cannot run on a device that is absent, so the move comes after it.
        for node in gm.graph.nodes:
            node.args = tree_map_only(torch.device, lambda _: CUDA, node.args)
            node.kwargs = tree_map_only(torch.device, lambda _: CUDA, dict(node.kwargs))
        gm.recompile()
        with torch._guards.detect_fake_mode(inputs) as mode:
            inputs = tree_map_only(torch.Tensor, moved, list(inputs))
        FakeTensorProp(gm, mode).propagate_dont_convert_inputs(*inputs)
        return compile_graph(gm, inputs, **settings)

    def load(lowering):
        source = lowering.codegen()[0].value
        for pattern, replacement in HOST_EDITS.items():
            source = re.sub(pattern, replacement, source)
        lowering.cache_key, lowering.cache_path = PyCodeCache.write(adapt(source))
        lowering.cache_linemap = []
        return PyCodeCache.load_by_key_path(lowering.cache_key, lowering.cache_path)

    compile_fx._compile_fx_inner = compile_moved
    GraphLowering.compile_to_module = load


def machine_code(name, source):
    """The kernel's sm_90 binary. TRITON_INTERPRET must be unset."""
    tuner = getattr(PyCodeCache.load(source), name)
    launch, meta = tuner.configs[0], tuner.triton_meta
    constants = meta["constants"] | launch.kwargs
    function = triton.compiler.ASTSource(tuner.fn, meta["signature"], constants, *meta["configs"])
    return triton.compile(function, TARGET, {"num_warps": launch.num_warps}).asm["cubin"]
