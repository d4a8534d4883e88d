"""What a head does on a GPU, as far as a CPU that takes the same path can show it."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, evaluate, rewritten
from torch.utils._python_dispatch import TorchDispatchMode

from fusepass._torch import fakes
from fusepass.kernels.rows import chunks, launching, matmuls


@pytest.fixture(autouse=True)
def takes_the_gpu_path(monkeypatch, no_row_kernels):
    monkeypatch.setattr(fakes, "is_on_cpu", lambda _: False)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, torch.Tensor)]
        self.seen.append((func.overloadpacket.__name__, tensors))
        return func(*args, **(kwargs or {}))


@pytest.fixture
def calls_of_a_step(monkeypatch):
    def loss(h, w, b, y):
        return F.cross_entropy(F.linear(h, w, b), y)

    def both(*arguments, run=chunks.both):
        with calls:
            return run(*arguments)

    calls, (fn, _) = Calls(), rewritten(loss, chunk_mb=0.01)
    given = [torch.randn(24, 16), torch.randn(301, 16), torch.randn(301), torch.arange(24) * 13]
    given[-1][::4] = -100
    monkeypatch.setattr(chunks, "both", both)
    assert_matches(evaluate(fn, given), evaluate(loss, given, torch.float64), atol=1e-5)
    return calls.seen


def test_a_cuda_graph_can_record_it(calls_of_a_step):
    names = {name for name, _ in calls_of_a_step}
    waits = {"lift_fresh", "lift_fresh_copy", "_local_scalar_dense", "nonzero", "is_nonzero"}
    assert "addmm" in names and not names & waits


def test_an_odd_vocabulary_has_aligned_matmuls(calls_of_a_step):
    products = [tensors for name, tensors in calls_of_a_step if "mm" in name]
    large = [x for tensors in products for x in tensors if x.ndim == 2 and max(x.shape) > 100]
    assert len(large) >= 3 * 2 and all(max(x.shape) == 296 for x in large)
    assert all(max(x.stride()) % 8 == 0 and x.data_ptr() % 16 == 0 for x in large)


@pytest.mark.parametrize(
    "dtype, capability, accumulates_in_float16, takes_out_dtype",
    [
        (torch.bfloat16, (9, 0), True, True),
        (torch.bfloat16, (7, 5), False, False),
        (torch.float16, (7, 0), False, True),
        (torch.float16, (9, 0), True, False),
    ],
)
def test_out_dtype_is_used_only_where_cublas_takes_it(
    dtype, capability, accumulates_in_float16, takes_out_dtype, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    settings = SimpleNamespace(allow_fp16_accumulation=accumulates_in_float16)
    monkeypatch.setattr(torch.backends.cuda, "matmul", settings)
    assert matmuls.sums_halves_in_float32(torch.device("cuda"), dtype) == takes_out_dtype


def test_a_kernel_is_told_to_read_no_padding_that_a_row_lacks():
    padded = torch.zeros(3, 304)[:, :301]
    last_row_is_short = torch.zeros(2 * 304 + 301).as_strided((3, 301), (304, 1))
    assert launching._has_padding(padded, 304)
    assert not launching._has_padding(last_row_is_short, 304)


def test_a_few_very_long_rows_stay_with_inductor():
    fn, record = rewritten(lambda z: z.softmax(-1).square().sum())
    fn(torch.zeros(2, 1 << 21))
    assert "rows.program" not in record.rules and "too few to fill a GPU" in record.reasons
