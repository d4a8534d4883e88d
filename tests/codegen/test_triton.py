"""The CUDA kernels without a GPU. The simulation patches torch, so it runs in subprocesses."""

import json
import os
import sys

import pytest
import torch
from helpers import ROOT, python

from fusepass.rules import FAMILIES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(str(ROOT / d) for d in ("", "tests", "tools"))
}
# These end in a sum over rows, which takes a second, small kernel.
SUMMED = ("cross_entropy", "jensen_shannon", "row_loss", "long kl_div", "long Jensen-Shannon")
COMPILE = """
import json, sys
from simulated_cuda import device

device.describe_device()
cases = json.load(open(sys.argv[1])).values()
for name, source in {tuple(kernel) for case in cases for kernel in case["kernels"]}:
    print(device.machine_code(name, source)[:4] == b"\\x7fELF")
"""


def test_kernels_are_right_few_and_compile_for_sm90(tmp_path):
    path = tmp_path / "kernels.json"
    python(ROOT / "tests/programs/interpreted_cuda.py", path, env=ENVIRONMENT)
    cases = json.loads(path.read_text())
    assert {name.partition(".")[0] for name in cases} >= set(FAMILIES)
    for name, case in cases.items():
        launches = [call.count(".run(") for call in case["calls"]]
        assert launches == [2 if name.endswith(SUMMED) else 1, 1], name
        # Nothing falls back to ATen or waits for the device, so a CUDA graph can hold it.
        for text in case["calls"]:
            assert not any(
                word in text for word in ("= torch.ops.", ".item()", "huge_pages", "cpp_")
            ), name
        assert all(
            "fusepass::" not in source.partition("@triton.jit")[2] for _, source in case["kernels"]
        )
    for name in ("long kl_div", "long entropy", "long entropy bfloat16"):
        forward, backward = (cases[name]["kernels"][i][1] for i in (0, -1))
        assert forward.count("for r0_offset") == 1 and "for r0_offset" not in backward, name
    compiled = python("-c", COMPILE, path, env=ENVIRONMENT).stdout.split()
    assert len(compiled) > len(cases) and set(compiled) == {"True"}


@pytest.mark.skipif(not torch.version.cuda, reason="stock's nonzero needs a CUDA build of torch")
def test_traffic_is_never_above_stock_and_is_below_on_row_losses_and_masks():
    for row in json.loads(python(ROOT / "benchmarks/gpu_traffic.py", "--json").stdout):
        stock, ours, work = row["inductor"], row["fusepass"], row["work"]
        assert ours["kernels"] <= stock["kernels"] and ours["moved"] <= stock["moved"], work
        # A backward with no reduction needs that many more float32 scalars for each of 2048 rows.
        scalars = {"entropy of a softmax": 1, "Jensen-Shannon": 2}.get(work.partition(",")[0], 0)
        assert ours["saved"] <= stock["saved"] + scalars * 4 * 2048, work
        if work.startswith(("distillation", "entropy of a", "Jensen", "masked")):
            assert ours["moved"] < 0.75 * stock["moved"], work


def test_the_cuda_command_says_in_one_line_that_there_is_no_gpu():
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = python(ROOT / "scripts/cuda", status=1, env=env)
    assert run.stderr == "No CUDA device is available, so nothing was run.\n"
