"""`fusepass run --watch` and `--fail-on`, on scripts that compile nothing."""

import json
import os
import sys

import pytest
from helpers import COMMAND, python

SCRIPT = """import sys, torch
model = torch.nn.Linear(2, 2)
if "ranks" in sys.argv:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
is_spoiled = "nan" in sys.argv or ("ranks" in sys.argv and torch.distributed.get_rank() == 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 7):
    loss = model(torch.full([2], 2.0 - step * is_spoiled).sqrt()).tanh().sum()
    optimizer.zero_grad()
    if "grad" in sys.argv:
        torch.autograd.grad(loss, list(model.parameters()))
    else:
        loss.backward()
    optimizer.step()
print("finished")
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return lambda line, **more: python(COMMAND, "run", *line.split(), cwd=tmp_path, **more)


def test_fail_on_nan_lets_the_script_finish_and_sets_the_status(run):
    done = run("--fail-on nan train.py nan", status=1)
    assert done.stdout == "finished\n" and "failed by --fail-on nan: train.py:9\n" in done.stderr
    assert "sqrt, in the forward of step 3" in done.stderr and "not compiled:" not in done.stderr


def test_a_loss_that_was_never_examined_is_a_risk(run):
    errors = run("--fail-on risk train.py grad", status=1).stderr
    assert "Loss not compiled: train.py:9" in errors and "the watch saw no NaN" in errors


def test_a_report_without_the_watch_does_not_pass_over_a_nan(run):
    errors = run("train.py nan grad").stderr
    assert "train.py:12  NaN or inf seen" in errors and "nothing found" not in errors


@pytest.mark.long
def test_the_rank_with_the_nan_names_its_line(run, tmp_path):
    launcher = "torchrun --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    env = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    line = f"--watch --report r.json {launcher} --local-addr=127.0.0.1 train.py ranks"
    run(line, status=1, env=env, timeout=300)
    origins = json.loads((tmp_path / "r.json").read_text())["origins"]
    assert [(x["line"], x["ranks"], x["step"]) for x in origins] == [(9, [1], 3)]
