"""The C++: its accuracy, what the loops contain, and the buffers under them."""

import os
import platform

import check_ulp
import pytest
import torch
from helpers import INF, NAN, ROOT, assert_matches, evaluate, python, warm_python

import fusepass
from fusepass import kernels
from fusepass.codegen import tuning
from fusepass.kernels import huge_pages

CAPABILITY = torch.backends.cpu.get_cpu_capability()
RUNNABLE = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(CAPABILITY, [])
on_x86 = pytest.mark.skipif(not RUNNABLE, reason="needs AVX2")


@pytest.mark.parametrize("path", [*RUNNABLE, "portable"])
def test_strided_sweep_is_within_the_limits(path):
    errors = check_ulp.measure(path, stride=2039)
    assert set(errors) == set(kernels.FUNCTIONS)
    assert all(errors[name][0] <= limit for name, limit in check_ulp.LIMITS.items()), errors


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
def test_avx512_compiles_on_any_x86(tmp_path):
    assert check_ulp.build("avx512", tmp_path).exists()


def test_generated_loops_match_float64_natively():
    assert warm_python(ROOT / "tests/programs/vector_code.py").stdout == f"{CAPABILITY}\n"


@pytest.mark.skipif(CAPABILITY != "AVX512", reason="AVX2 is the native path, or is absent")
def test_generated_loops_match_float64_on_avx2():
    env = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    env["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"  # they would serve only one kernel
    assert python(ROOT / "tests/programs/vector_code.py", env=env).stdout == "AVX2\n"


@on_x86
def test_no_scalar_loop_or_library_call_is_left():
    def loss(x, y, keep):
        return torch.xlogy(x, y).where(keep, y.expm1().sigmoid()), (x > y) & keep

    x, y = torch.rand(2, 4099)
    (kernel,) = fusepass.explain(loss)(x, y, x > 0.5).kernels
    assert kernel.source.count("for(") == 1
    for scalar in (".isnan()", ".log()", ".expm1()", ".exp()", "::from(in_ptr"):
        assert scalar not in kernel.source
    assert "fusepass::load_mask" in kernel.source and "fusepass::store_mask" in kernel.source


@on_x86
def test_every_edit_of_the_loops_fires():
    def fn(z, long, keep):
        shifted = z - z.amax(-1, keepdim=True)
        return (shifted.exp() * keep).softmax(-1), z.log_softmax(-1), long.exp().sum(), z > 0

    z = torch.randn(64, 5003)
    source = "".join(k.source for k in fusepass.explain(fn)(z, torch.rand(1 << 18), z > 1).kernels)
    edits = ["BlockSum<", "prefetch<", "load_mask<", "store_mask(", "= fusepass::maximum("]
    edits += ["const auto row_scalar", "(new float["]
    assert [edit for edit in edits if edit not in source] == []


@on_x86
def test_the_shift_of_a_sum_is_not_rounded_again_for_each_term():
    def shares(score, node):
        weight = score.exp()
        return weight / score.new_zeros(16).index_add(0, node, weight)[node]

    (kernel,) = fusepass.explain(shares)(torch.randn(512), torch.randint(16, (512,))).kernels[-1:]
    rounding = [loop for loop in kernel.source.split("for(") if "floor(" in loop]
    assert rounding and all("(16L)" in loop.splitlines()[0] for loop in rounding)


@pytest.mark.parametrize(
    "write, is_hoisted",
    [
        ("tmp1.store(out_ptr2 + x1);", True),
        ("tmp1.store(out_ptr0 + x1);", False),
        ("atomic_add(&out_ptr0[x1], tmp0);", False),
        ("tmp1.store(in_out_ptr0 + x1);", False),
        ("out_ptr1[x0] *= 2;", False),
    ],
)
def test_a_load_leaves_its_loop_only_if_nothing_there_writes_its_buffer(write, is_hoisted):
    source = f"""
    auto out_ptr0 = in_out_ptr0;
    auto out_ptr1 = in_out_ptr0;
    for(int64_t x1=0; x1<64; x1+=16)
    {{
        auto tmp0 = out_ptr0[x0];
        auto tmp1 = at::vec::Vectorized<float>(tmp0);
        {write}
    }}"""
    assert ("row_scalar" in tuning.tune(source)) == is_hoisted


def test_a_log_probability_is_never_above_its_own_pick():
    def ranks(z, labels):
        logs = z.log_softmax(1)
        own = logs.gather(1, labels[:, None])
        return own.mean(), (logs > own).sum()

    z = (torch.randn(256, 512) * 10).requires_grad_()
    assert torch.compile(ranks, backend="fusepass")(z, z.argmax(1))[1] == 0


def test_long_sums_keep_their_accuracy():
    x = torch.rand(1 << 23) + 1
    infinite = x.index_fill(0, torch.tensor([77]), INF)
    fn = torch.compile(lambda x: x.log().sum(), backend=fusepass.backend)
    assert_matches([fn(x)], [x.double().log().sum()], rtol=3e-7)
    assert fn(infinite) == INF and fn(infinite.index_fill(0, torch.tensor([9]), NAN)).isnan()


def test_row_kernels_on_two_threads_and_dynamic_shapes():
    def rows(z):
        return z.log_softmax(-1), -(z.softmax(-1) * z.log_softmax(-1)).sum(-1), z.softmax(0)

    fn = torch.compile(rows, backend=fusepass.backend, options={"cpp.threads": 2})
    for shape in [(9, 4099), (40, 131)]:
        z = [torch.randn(shape) * 3]
        assert_matches(evaluate(fn, z), evaluate(rows, z, torch.float64), atol=2e-5)


@pytest.mark.parametrize("is_on", [True, False])
def test_huge_pages_are_asked_for_large_buffers_only(is_on, monkeypatch):
    asked = []
    monkeypatch.setattr(huge_pages, "_madvise", lambda: lambda *call: asked.append(call[1]))
    options = {"fusepass.huge_pages": is_on}
    fn = torch.compile(lambda x: (x * 2, x[0] * 3), backend=fusepass.backend, options=options)
    assert fn(torch.ones(8192, 1024))[0].mean() == 2
    assert [round(length / 2**20) for length in asked] == ([32] if is_on else [])


def test_huge_pages_have_no_effect_where_the_system_lacks_them(monkeypatch, tmp_path):
    monkeypatch.setattr(huge_pages, "_SETTING", tmp_path / "absent")
    monkeypatch.setattr(huge_pages, "_madvise", huge_pages._madvise.__wrapped__)
    buffer = torch.ones(1 << 23)
    assert not huge_pages.is_available() and huge_pages.advise(buffer) is buffer
