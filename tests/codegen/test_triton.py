"""The CUDA kernels without a GPU. The simulation patches torch, so it runs in subprocesses."""

import json
import os
import sys

import pytest
import torch
from helpers import ROOT, python, warm_python

from fusepass.rules import FAMILIES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(str(ROOT / d) for d in ("", "tests", "tools", "tests/fast_start"))
}
# A sum over rows takes a second kernel, and so does the mask of a slice.
LAUNCHES = dict.fromkeys(["xlogy.cross_entropy", "where.discarded"], [2, 1])
LAUNCHES["logexp.softplus_of_sum"] = [1, 2]
LAUNCHES["logexp.log_domain"] = [4, 4]  # A segment softmax waits for each of its scatters.
COMPILE = """
import json, sys
from simulated_cuda import device

device.describe_device()
cases = json.load(open(sys.argv[1])).values()
for name, source in {tuple(kernel) for case in cases for kernel in case["kernels"]}:
    print(device.machine_code(name, source)[:4] == b"\\x7fELF")
"""


def interpreted(program, *arguments):
    command = [ROOT / "tests/overhead.py", ROOT / "tests/programs" / program, *arguments]
    return python(*command, env=ENVIRONMENT | {"TRITON_INTERPRET": "1"})


@pytest.mark.early
@pytest.mark.long
def test_kernels_are_right_few_and_compile_for_sm90(tmp_path):
    path = tmp_path / "kernels.json"
    interpreted("interpreted_cuda.py", path)
    cases = json.loads(path.read_text())
    assert {name.partition(".")[0] for name in cases} >= set(FAMILIES) - {"rows"}
    for name, case in cases.items():
        launches = [call.count(".run(") for call in case["calls"]]
        assert launches == LAUNCHES.get(name, [1, 1]), name
        # Nothing falls back to ATen or waits for the device, so a CUDA graph can hold it.
        for text in case["calls"]:
            assert not any(
                word in text for word in ("= torch.ops.", ".item()", "huge_pages", "cpp_")
            ), name
        assert all(
            "fusepass::" not in source.partition("@triton.jit")[2] for _, source in case["kernels"]
        )
    compiled = warm_python("-c", COMPILE, path, env=ENVIRONMENT).stdout.split()
    assert len(compiled) > len(cases) and set(compiled) == {"True"}


def test_row_kernels_are_right_in_the_interpreter():
    assert not interpreted("interpreted_rows.py").stdout


def test_row_kernels_move_the_floor_share_their_exponentials_and_compile_once():
    run = warm_python(ROOT / "tests/programs/row_kernels_for_sm90.py", env=ENVIRONMENT)
    # Softmaxes, and the forward's passes. A mixture takes one more exponential for its logarithm.
    expected = {"distillation": (2, 1), "skewed_jensen_shannon": (2, 2)}
    expected |= dict.fromkeys(["focal", "with_metrics"], (1, 2))
    found = json.loads(run.stdout)
    for name, kernels in found.items():
        # With 128 registers a thread, two blocks fit on a multiprocessor.
        assert all(k["registers"] <= 128 and not k["spills"] for k in kernels.values()), name
        assert kernels["forward"]["vector loads"] and kernels["backward"]["vector stores"], name
    assert [kernel["variants"] for kernel in found.pop("head").values()] == [1, 1]
    for name, kernels in found.items():
        softmaxes, passes = expected.get(name, (1, 1))
        for_mixture = 1 if "jensen" in name else 0
        forward, backward = kernels["forward"], kernels["backward"]
        assert forward["sweeps"] == [passes] * softmaxes, name
        assert sorted(backward["sweeps"]) == [1] * (softmaxes - 1) + [2], name
        assert forward["exponentials"] == softmaxes * passes + for_mixture, name
        assert backward["exponentials"] == softmaxes + for_mixture, name


@pytest.mark.skipif(not torch.version.cuda, reason="stock's nonzero needs a CUDA build of torch")
@pytest.mark.long
def test_traffic_is_never_above_stock_and_is_below_on_row_losses_and_masks():
    for row in json.loads(python(ROOT / "benchmarks/gpu_traffic.py", "--json").stdout):
        stock, ours, work = row["inductor"], row["fusepass"], row["work"]
        # The tangents of a row program's rows take a small kernel of their own.
        has_rows = work.startswith(("distillation", "entropy of a", "Jensen"))
        assert ours["kernels"] <= stock["kernels"] + (1 if has_rows else 0), work
        assert ours["moved"] <= stock["moved"], work
        # For each of 2048 rows, a softmax saves its maximum and normaliser, and each sum of its
        # gradient twice: with and without the probabilities of 0, for the sake of a NaN.
        floats = {"distillation": 6, "entropy of a softmax": 6, "Jensen-Shannon": 12}
        own = (4 * floats[work.partition(",")[0]] + 1) * 2048 if has_rows else stock["saved"]
        assert ours["saved"] <= own, work
        if work.startswith(("distillation", "entropy of a", "Jensen", "masked")):
            assert ours["moved"] < 0.75 * stock["moved"], work


def test_the_cuda_command_says_in_one_line_that_there_is_no_gpu():
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = warm_python(ROOT / "scripts/cuda", status=1, env=env)
    assert run.stderr == "No CUDA device is available, so nothing was run.\n"
