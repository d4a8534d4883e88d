"""The C++ kernels of row programs. On a machine with a GPU, the Triton ones too."""

import uuid

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, assert_matches, evaluate, rewritten, unfused
from idioms import divergence, jensen_shannon, js_kl_div
from oracle import rows, shards
from row_losses import causal, clipped_policy, inputs, learned_temperature_and_bias
from torch._inductor.utils import run_and_get_code

import fusepass
from fusepass._torch import inductor
from fusepass.kernels.rows import launching


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("seed", range(100, 103))
def test_generated_programs_keep_the_contract(seed):
    assert not list(shards.as_graphs(rows.generate(seed)))


def test_few_long_rows_that_start_masked_or_keep_rising(threads, device):
    def loss(t, s):
        return F.kl_div(s.log_softmax(-1), t.softmax(-1), reduction="none").sum(-1)

    t, s = torch.randn(2, 4, 40003) * 3
    t[0, :29000] = s[0, :5000] = -INF
    t[1, :9000] = s[1, :9000] = torch.finfo(t.dtype).min
    t[2] += torch.linspace(0, 150, t.size(1))
    got = evaluate(rewritten(loss)[0], [t, s], device=device)
    assert_matches(got, evaluate(divergence, [t, s], torch.float64), atol=1e-5)


def test_a_gradient_that_is_summed_over_rows(threads, device):
    given, loss = inputs(3, 7, 4099), learned_temperature_and_bias
    got = evaluate(rewritten(loss)[0], given, device=device)
    assert_matches(got, evaluate(loss, given, torch.float64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_are_right_to_their_last_place(dtype, device):
    def loss(z, t, y, a):
        return clipped_policy(z.float(), t.float(), y, a)

    given = inputs(dtype=dtype)
    got = evaluate(rewritten(loss)[0], given, device=device)
    want = evaluate(clipped_policy, given, torch.float64)
    assert_matches(got, want, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("label", [301, -7, 1 << 40])
def test_a_label_out_of_range_is_an_error(label):
    z, t, y, a = inputs()
    y[1, 3] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        rewritten(causal)[0](z, t, y, a)


def test_through_inductor_the_report_shows_one_kernel_each_way():
    z, *rest = inputs()
    names = [k.name for k in fusepass.explain(causal)(z.requires_grad_(), *rest).kernels]
    assert [name for name in names if name.startswith("row_")] == ["row_forward", "row_backward"]
    got = evaluate(torch.compile(causal, backend="fusepass"), inputs())
    assert_matches(got, evaluate(causal, inputs(), torch.float64))


def test_both_kernels_start_to_build_before_the_first_launch(monkeypatch):
    started, known_at_launch = [], []

    def built(schedule, phase, is_on_cpu):
        known_at_launch.extend(started)
        return unfused(schedule, phase, is_on_cpu)

    monkeypatch.setattr(inductor, "build_cpp", started.append)
    monkeypatch.setattr(launching, "built", built)
    z = torch.randn(4, 2000, requires_grad=True)
    with torch._inductor.config.patch(fx_graph_cache=False):
        torch.compile(lambda z: z.logsumexp(1) - z.softmax(1).square().sum(1), backend="fusepass")(
            z
        )
    (source,) = set(known_at_launch)
    assert "row_forward(" in source and "row_backward(" in source


@pytest.mark.parametrize("threads", [1, 2])
def test_a_library_builds_with_or_without_inductors_pool(threads, monkeypatch):
    monkeypatch.setattr(torch._inductor.codecache, "LOCK_TIMEOUT", 30)
    source = f'extern "C" int answer() {{ return 42; }}  // never cached: {uuid.uuid4()}'
    with torch._inductor.config.patch(compile_threads=threads):
        assert inductor.build_cpp(source)().answer() == 42


@pytest.mark.long
def test_the_cpp_wrapper_gets_row_programs_where_torch_can_call_them():
    compiled = torch.compile(causal, backend="fusepass", options={"cpp_wrapper": True})
    with torch.profiler.profile() as profile:
        got = evaluate(compiled, inputs())
    assert_matches(got, evaluate(causal, inputs(), torch.float64))
    has_run = "fusepass::_row_backward" in {event.name for event in profile.events()}
    assert has_run == (torch.__version__ >= "2.14.0a0")
    with torch.no_grad():
        torch.testing.assert_close(compiled(*inputs()), causal(*inputs()))


def test_several_losses_share_one_file_of_inductors_kernels_each_way():
    def losses(*logits):
        return sum(z.logsumexp(-1).square().mean() ** (i + 1) for i, z in enumerate(logits))

    given = list(torch.randn(3, 4, 300) / 4 - 6)
    compiled = torch.compile(losses, backend="fusepass")
    got, wrappers = run_and_get_code(lambda: evaluate(compiled, given))
    assert_matches(got, evaluate(losses, given, torch.float64))
    assert [code.count("async_compile.cpp_pybinding(") for code in wrappers] == [1, 1]


def test_ordinary_elements_take_a_shortcut_beside_special_ones(device):
    t, s = torch.randn(2, 4, 1001) * 3
    t[0, 40:45], s[0, 43:300], t[1, -1], s[2, 7] = -INF, -INF, -95, -200
    got = evaluate(rewritten(js_kl_div)[0], [t, s], device=device)
    assert_matches(got, evaluate(jensen_shannon, [t, s], torch.float64), atol=1e-5)
