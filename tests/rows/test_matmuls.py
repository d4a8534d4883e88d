"""A head's own matmul for a CPU, and the choice between it and torch.mm."""

import ctypes
import itertools
import subprocess
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import INF, NAN, assert_matches, evaluate, rewritten

from fusepass._torch import inductor
from fusepass.kernels.rows import choosing, matmuls, tiled, trials

pytestmark = pytest.mark.usefixtures("no_row_kernels")
DTYPES = [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.long)]
# Rows, words and width: less than a tile, each width of a tile, and several blocks each way.
SIZES = [(1, 1, 1), (5, 3, 2), (6, 64, 32), (13, 301, 17), (7, 97, 33), (25, 2100, 66)]
SIZES += [(9, 333, 801), (1601, 19, 130), (33000, 3, 2)]
OURS = choosing.Products(tiled.write_logits, tiled.hidden_gradient, tiled.add_weight_gradient)
TORCHS = choosing.Products(
    matmuls.write_logits, matmuls.hidden_gradient, matmuls.add_weight_gradient
)


@pytest.fixture
def set_threads(monkeypatch):
    monkeypatch.setattr(tiled, "_WORK_OF_A_THREAD", 1)
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """Every head is large enough, the cache is empty, and our kernel wins each timing."""
    timed, path = [], inductor._note_path
    monkeypatch.setattr(choosing, "SMALLEST_WORK", 1)
    monkeypatch.setattr(choosing, "_chosen", {})
    monkeypatch.setattr(inductor, "_note_path", lambda key: tmp_path / path(key).name)
    monkeypatch.setattr(trials, "is_tiled_faster", lambda product, *_: not timed.append(product))
    return timed


@pytest.fixture
def deterministic(monkeypatch):
    return lambda: monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)


def chosen(weight, rows=100):
    return choosing.products_for(weight, rows, 32, True, torch.float32)


def framed(x, is_transposed=False):
    """The same matrix amid NaNs, which show any read outside it, and that frame."""
    rows, columns = x.t().shape if is_transposed else x.shape
    frame = x.new_full((rows + 2, columns + 3), NAN)
    inner = frame[1:-1, 1:-2]
    return (inner.t() if is_transposed else inner).copy_(x), frame


def whole_numbers(*shape, dtype):
    return torch.randint(-4, 5, shape).to(dtype)


def assert_exact(dtype, is_transposed, spoil=lambda x: x):
    for rows, words, width in SIZES:
        shapes = [(rows, width), (words, width), (rows, words), (1, words)]
        h, w, g, b = (spoil(whole_numbers(*shape, dtype=dtype)) for shape in shapes)
        hidden, weight = (framed(x, is_transposed)[0] for x in (h, w))
        gradient, (h, w, g) = framed(g)[0], (x.double() for x in (h, w, g))
        assert_matches([tiled.hidden_gradient(gradient, weight)], [(g @ w).to(dtype)], 0, 0)
        for bias in (None, b[0]):
            logits, frame = framed(torch.full_like(gradient, NAN))
            tiled.write_logits(logits, hidden, weight, bias)
            expected = h @ w.t() + (0 if bias is None else bias)
            assert_matches([frame], [framed(expected.to(dtype))[1]], 0, 0)
        for total_dtype in {dtype, torch.float32}:
            before = whole_numbers(words, width, dtype=total_dtype)
            total, frame = framed(before, is_transposed)
            frame.nan_to_num_(0.5)  # An addition to a NaN would not show.
            tiled.add_weight_gradient(total, gradient, hidden)
            assert_matches([total], [(before + g.t() @ h).to(total_dtype)], 0, 0)
            assert (frame == 0.5).sum() == frame.numel() - total.numel()


@pytest.mark.parametrize("is_transposed, threads", [(False, 1), (True, 1), (False, 3), (True, 4)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_products_of_whole_numbers_are_exact(dtype, is_transposed, threads, set_threads):
    set_threads(threads)
    assert_exact(dtype, is_transposed)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_inf_spread_as_in_any_matmul(dtype, is_transposed):
    def spoil(x):
        x[-1, -1], x[0, x.size(1) // 2], x[len(x) // 2, 0] = INF, -INF, NAN
        return x

    assert_exact(dtype, is_transposed, spoil)


@pytest.mark.long
@pytest.mark.parametrize("flags", [["-DCPU_CAPABILITY_AVX2", "-mavx2", "-mfma", "-mf16c"], []])
@pytest.mark.parametrize("dtype", tiled.ELEMENTS)
def test_narrower_vectors(dtype, flags, monkeypatch, tmp_path):
    if flags and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs AVX2")
    source, built = tmp_path / "product.cpp", tmp_path / "product.so"
    source.write_text(tiled.source(dtype))
    options = [
        "-std=c++20",
        "-O2",
        "-shared",
        "-fPIC",
        "-fopenmp",
        f"-I{torch.__path__[0]}/include",
    ]
    subprocess.run([inductor.cpp_compiler(), *options, *flags, source, "-o", built], check=True)
    library = ctypes.CDLL(str(built))
    monkeypatch.setattr(tiled, "library", lambda _: library)
    assert_exact(dtype, is_transposed=False)
    assert_exact(dtype, is_transposed=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_have_the_precision_of_float32(dtype):
    gradient, hidden = torch.randn(300, 500).to(dtype), torch.randn(300, 70).to(dtype)
    total, exact = torch.zeros(500, 70), gradient.double().t() @ hidden.double()
    tiled.add_weight_gradient(total, gradient, hidden)
    assert (total - exact).norm() <= 5e-7 * exact.norm()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_logit_has_the_same_bits_in_any_chunk_and_on_any_thread(dtype, set_threads):
    hidden, weight, bias = (torch.randn(s).to(dtype) for s in [(20, 801), (301, 801), (301,)])
    whole, parts = torch.empty(2, 20, 301, dtype=dtype)
    set_threads(1)
    tiled.write_logits(whole, hidden, weight, bias)
    set_threads(3)
    for rows in (slice(0, 1), slice(1, 12), slice(12, 20)):
        tiled.write_logits(parts[rows], hidden[rows], weight, bias)
    assert torch.equal(whole, parts)


def test_operands_with_gaps_or_repeats_and_operands_that_do_not_fit():
    weight, bias = (whole_numbers(*shape, dtype=torch.float32) for shape in [(70, 9), (140,)])
    logits, spread = torch.empty(8, 70), whole_numbers(8, 18, dtype=torch.float32)
    for hidden in (spread[:, ::2], spread[0, :9].expand(8, 9), spread[:, :1].expand(8, 9)):
        tiled.write_logits(logits, hidden, weight, bias[::2])
        assert torch.equal(logits, F.linear(hidden, weight, bias[::2]))
    for hidden in (spread, spread[1:, :9], spread[:, :9].bfloat16()):
        with pytest.raises(ValueError, match="do not fit"):
            tiled.write_logits(logits, hidden, weight, None)


def cross_entropy(h, w, b, y):
    return F.cross_entropy(F.linear(h, w, b).float(), y)


def largest(h, w, b, y):
    """Its backward recomputes the logits, and looks for the maximum among them."""
    z = F.linear(h, w, b).float()
    return (z.logsumexp(-1) - z.amax(-1)).mean().square()


def layer(is_transposed=False):
    weight = torch.randn(17, 1031).t() if is_transposed else torch.randn(1031, 17)
    labels = torch.randint(1031, (50,)).index_fill(0, torch.arange(0, 50, 7), -100)
    return [torch.randn(50, 17), weight / 4, torch.randn(1031), labels]


@pytest.mark.parametrize(
    "loss, is_transposed", itertools.product([cross_entropy, largest], [False, True])
)
def test_a_head_with_our_products(loss, is_transposed, timings, monkeypatch):
    given, calls, multiply = layer(is_transposed), [], tiled._multiply

    def counted(layers, a, b, *others, **named):
        calls.append(len(a) * b.numel())
        multiply(layers, a, b, *others, **named)

    fn, _ = rewritten(loss, chunk_mb=0.05)
    evaluate(fn, given)
    monkeypatch.setattr(tiled, "_multiply", counted)
    assert_matches(evaluate(fn, given), evaluate(loss, given, torch.float64), atol=1e-5)
    assert sum(calls) == 17 * 1031 * (4 * 50 if loss is largest else 3 * 42)


@pytest.mark.parametrize("rows", [20, 50])  # in one chunk, and summed in float32
def test_a_head_in_bfloat16(rows, timings):
    h, w, b, y = (x.bfloat16() if x.is_floating_point() else x for x in layer())
    given = [h[:rows], w, b, y[:rows]]
    got = evaluate(rewritten(cross_entropy, chunk_mb=0.02)[0], given)
    for ours, exact in zip(got, evaluate(cross_entropy, given, torch.float64), strict=True):
        assert (ours - exact).norm() <= 1e-2 * exact.norm()
    assert set(timings) == set(trials.Product)


def test_a_backward_in_one_chunk_recomputes_the_logits_as_the_forward_did(monkeypatch):
    heights, write = [], matmuls.write_logits
    monkeypatch.setattr(
        matmuls, "write_logits", lambda z, *x: heights.append(len(z)) or write(z, *x)
    )
    h, w, b, y = layer()
    fn, _ = rewritten(largest, chunk_mb=0.02, check=False)
    evaluate(fn, [h[:20], w, b, y], torch.bfloat16)
    assert heights == [10, 10] * 2


def test_a_small_head_builds_and_times_nothing(monkeypatch):
    monkeypatch.setattr(choosing, "_choose", None)
    assert chosen(torch.empty(5000, 16), rows=1000) == TORCHS


def test_a_choice_is_timed_once_and_kept_for_other_processes(timings, set_threads):
    assert chosen(torch.empty(301, 20)) == OURS and len(timings) == 3
    choosing._chosen.clear()
    assert chosen(torch.empty(400, 30), rows=7777) == OURS and len(timings) == 3
    choosing._chosen.clear()
    set_threads(torch.get_num_threads() + 1)
    assert chosen(torch.empty(301, 20)) == OURS and len(timings) == 6


def test_each_product_has_its_own_choice_and_only_those_in_use_are_timed(timings, monkeypatch):
    weight = torch.empty(301, 20)
    assert choosing.products_for(weight, 100, 32, False, None).write_logits is tiled.write_logits
    assert timings == [trials.Product.LOGITS]
    monkeypatch.setattr(trials, "is_tiled_faster", lambda *_: False)
    assert chosen(weight) == TORCHS._replace(write_logits=tiled.write_logits)


def test_a_damaged_note_is_timed_again(timings, tmp_path):
    chosen(torch.empty(301, 20))
    for note, text in zip(tmp_path.iterdir(), [b"", b"\xff", b"Fals"], strict=True):
        note.write_bytes(text)
    choosing._chosen.clear()
    assert chosen(torch.empty(301, 20)) == OURS and len(timings) == 6


@pytest.mark.parametrize("product", trials.Product)
@pytest.mark.parametrize("ours, expected", [(1, True), (3, False)])
def test_the_faster_one_wins(product, ours, expected, monkeypatch):
    clock = [0]
    monkeypatch.setattr(trials.time, "perf_counter", lambda: clock[-1])
    for module, cost in ((tiled, ours), (matmuls, 2)):
        monkeypatch.setattr(module, product.value, lambda *_, c=cost: clock.append(clock[-1] + c))
    assert trials.is_tiled_faster(product, torch.ones(301, 20), torch.float32, 8) == expected


def test_deterministic_mode_heeds_no_timing(timings, deterministic, monkeypatch):
    monkeypatch.setattr(trials, "is_tiled_faster", lambda *_: False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert chosen(torch.empty(301, 20)) == TORCHS
    deterministic()
    monkeypatch.setattr(trials, "is_tiled_faster", None)
    # A forward may be waiting for its backward, so the logits stay with torch.mm in this process.
    assert chosen(torch.empty(301, 20)) == OURS._replace(write_logits=matmuls.write_logits)
    choosing._chosen.clear()
    assert chosen(torch.empty(301, 20)) == OURS


def test_choosing_draws_nothing_from_the_random_stream(timings):
    before = torch.get_rng_state()
    assert chosen(torch.empty(301, 20)) == OURS and torch.equal(torch.get_rng_state(), before)


def test_without_onednn_bfloat16_stays_with_torch(timings):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert chosen(torch.empty(301, 20, dtype=torch.bfloat16)) == TORCHS


def test_without_a_compiler_torch_serves(timings, no_compiler):
    assert chosen(torch.empty(301, 20)) == TORCHS and not timings


def fails_to_build(*_, **__):
    raise OSError("no space left")


def is_wrong(layers, *arguments, multiply=tiled._multiply, **named):
    multiply(layers, *arguments, **named)
    layers[0, -1, -1] += 1


@pytest.mark.parametrize("fault, reason", [(fails_to_build, "no space"), (is_wrong, "differed")])
def test_a_kernel_that_fails_or_is_wrong_is_not_used(fault, reason, timings, monkeypatch):
    given = layer()
    assert chosen(given[1]) == OURS  # What another process found does not spare the comparison.
    choosing._chosen.clear()
    monkeypatch.setattr(tiled, "_multiply", fault)
    with pytest.warns(RuntimeWarning, match=f"heads use torch.mm.*{reason}"):
        got = evaluate(rewritten(cross_entropy, chunk_mb=0.05)[0], given)
    assert_matches(got, evaluate(cross_entropy, given, torch.float64), atol=1e-5)


def test_chunks_of_halves_that_cancel_are_not_rounded_first():
    gradient, hidden = torch.randn(64, 300).bfloat16(), torch.randn(64, 8).bfloat16()
    total = torch.zeros(300, 8)
    matmuls.add_weight_gradient(total, gradient, hidden)
    matmuls.add_weight_gradient(total, -gradient[1:], hidden[1:])
    assert_matches([total], [gradient[0, :, None].double() * hidden[0].double()], atol=1e-4)


def test_a_backward_recomputes_the_logits_on_the_threads_of_its_forward(monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    seen, write = set(), matmuls.write_logits

    def noting(*given):
        seen.add((torch.get_num_threads(), torch.backends.mkldnn.enabled))
        write(*given)

    monkeypatch.setattr(matmuls, "write_logits", noting)
    fn, _ = rewritten(lambda a, b: (a @ b.T).amax(1), chunk_mb=0.1)
    torch.set_num_threads(2)
    nearest = fn(*torch.randn(2, 272, 8, requires_grad=True))
    torch.set_num_threads(1)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        nearest.sum().backward()
        assert torch.get_num_threads() == 1 and not torch.backends.mkldnn.enabled
    assert seen == {(2, True)}


def test_a_backward_leaves_an_inherited_precision_inherited():
    fn, _ = rewritten(lambda a, b: (a @ b.T).amax(1), chunk_mb=0.1)
    with torch.backends.flags(fp32_precision="ieee"):
        nearest = fn(*torch.randn(2, 272, 8, requires_grad=True))
        with torch.backends.flags(fp32_precision="tf32"):
            nearest.sum().backward()
        assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"


def test_a_backward_recomputes_the_logits_under_the_precision_of_its_forward(monkeypatch):
    seen, write, settings = set(), matmuls.write_logits, torch.backends.mkldnn.matmul
    monkeypatch.setattr(
        matmuls, "write_logits", lambda *given: (seen.add(settings.fp32_precision), write(*given))
    )
    fn, _ = rewritten(lambda a, b: (a @ b.T).amax(1), chunk_mb=0.1)
    nearest = fn(*torch.randn(2, 272, 8, requires_grad=True))
    before = settings.fp32_precision
    settings.fp32_precision = "bf16"
    try:
        nearest.sum().backward()
        assert seen == {before} and settings.fp32_precision == "bf16"
    finally:
        settings.fp32_precision = before
