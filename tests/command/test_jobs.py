"""`fusepass run` and `fusepass.install` across processes."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from helpers import COMMAND, python, warm_python

from fusepass.command import supervisor
from fusepass.command.job import with_startup

RUN = [COMMAND, "run"]
# Every graph is rewritten and reported, and none goes through the C++ compiler.
UNCOMPILED = """
import torch
from fusepass._torch import inductor
inductor.compile_graph = lambda gm, given, *_: torch._dynamo.lookup_backend("aot_eager")(gm, given)
"""


def write(path, text, preamble=UNCOMPILED):
    path.write_text(preamble + textwrap.dedent(text))
    return path


def test_install_takes_inductors_place_here_and_in_children_and_no_other(tmp_path):
    script = """
        import multiprocessing, fusepass

        def entropy(compile, **settings):
            def fn(p):
                return (p * p.log()).sum()
            torch.compiler.reset()
            return str(compile(fn, **settings)(torch.zeros(2)).item())

        def child():
            print(entropy(torch.compile))

        if __name__ == "__main__":
            early = torch.compile
            fusepass.install(), fusepass.install()
            print(entropy(early), entropy(torch.compile, backend="inductor", mode="default"))
            print(entropy(torch._dynamo.optimize("inductor")))
            print(entropy(torch.compile, backend="eager"))
            print(entropy(torch.compile, options={"fusepass.numerics": "strict"}), flush=True)
            worker = multiprocessing.get_context("spawn").Process(target=child)
            worker.start(), worker.join()
    """
    output = warm_python(write(tmp_path / "main.py", script)).stdout
    assert output.split() == ["0.0", "0.0", "0.0", "nan", "nan", "0.0"]


def test_a_shell_script_keeps_its_streams_and_the_users_sitecustomize(tmp_path):
    write(tmp_path / "sitecustomize.py", "MINE = 7", "")
    check = "import sys, sitecustomize; print(sitecustomize.MINE, 'torch' in sys.modules, input())"
    write(tmp_path / "job.sh", f'"{sys.executable}" -c "{check}"; echo "$1"; exit 5', "")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    run = python(
        *RUN, "--compile", "absent:f", "job.sh", "$x y", status=5, cwd=tmp_path, env=env, input="in"
    )
    assert run.stdout == "7 False in\n$x y\n"
    assert "absent:f did nothing: its module was never imported" in run.stderr


def test_targets_keep_their_kind_and_signature_and_idle_ones_are_named(tmp_path):
    library = """
        import os
        assert os.environ["READY"]

        class Losses:
            @staticmethod
            def static(p):
                return (p * p.log()).sum()

            @classmethod
            def outer(cls, p, scale=2):
                return cls.static(p) * scale

            def idle(self):
                pass
    """
    script = """
        import inspect, os
        os.environ["READY"] = "1"
        from library import Losses

        class Net:
            def step(self, p, batch_idx=0):
                return (p * p.log()).mean()

        print(inspect.getfullargspec(Net.step).args, Net().step(torch.zeros(2)).item())
        print(Losses().outer(torch.zeros(2)).item())
    """
    write(tmp_path / "library.py", library), write(tmp_path / "train.py", script)
    names = [
        "train:Net.step",
        *(f"library:Losses.{n}" for n in ("static", "outer", "idle", "typo")),
    ]
    profiled = ["-m", "cProfile", "-o", "profile", "train.py"]
    run = python(*RUN, *(f"--compile={name}" for name in names), *profiled, cwd=tmp_path)
    assert run.stdout == "['self', 'p', 'batch_idx'] 0.0\n0.0\n"
    assert [line for line in run.stderr.splitlines() if "fusepass: " in line] == [
        "fusepass: warning: --compile library:Losses.idle did nothing: it was never called",
        "fusepass: warning: --compile library:Losses.typo did nothing: its module has no such "
        "function",
    ]


def test_variables_that_are_set_after_torch_is_imported_hold(tmp_path):
    script = """
        import os, sys, torch
        from torch import compile as early

        assert "torch._dynamo" not in sys.modules
        os.environ["TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS"] = "1"
        for _ in range(2):
            early(lambda p: p, options={"fusepass.numerics": "strict"})
        print(torch._dynamo.config.capture_scalar_outputs, torch._dynamo.lookup_backend("inductor"))
        torch.ones(2, requires_grad=True).exp().prod().backward()
    """
    elsewhere = {"PYTHONPATH": with_startup(os.environ.get("PYTHONPATH")), "FUSEPASS_JOB": "absent"}
    run = python(write(tmp_path / "t.py", script, ""), cwd=tmp_path, env=os.environ | elsewhere)
    assert run.stdout == "True fusepass.backend\n"
    assert run.stderr.count("is missing from the report") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can do this")
def test_sigkill_takes_the_command_along():
    waiting = [sys.executable, "-c", "import time; print('ready', flush=True); time.sleep(60)"]
    code = f"import runpy; runpy.run_path({supervisor.__file__!r})['run']({waiting}, None, print)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"ready\n"
        job.kill()
        job.communicate(timeout=20)  # the pipe stays open for as long as the command lives


def test_a_loss_outside_every_graph_gets_its_argument(tmp_path):
    script = """
        model = torch.compile(torch.nn.Linear(3, 3))

        def squared(error):
            return error.square().mean()

        class Task:
            def loss(self, x):
                return squared(model(x) - x)

        for _ in range(3):
            (Task().loss(torch.ones(2, 3)) / 2).backward()
        assert not torch.is_anomaly_enabled()

        for width, check_nan in [(100, True), (99, False)]:  # each on a line of its own
            exec("Task().loss(torch.ones(2, 3)).backward()".rjust(width, "\\n"))
            with torch.autograd.set_detect_anomaly(True, check_nan):
                Task().loss(torch.ones(2, 3)).backward()
                assert torch.is_anomaly_enabled()
            assert not torch.is_anomaly_enabled()
    """
    write(tmp_path / "train.py", script)
    errors = python(*RUN, "train.py", cwd=tmp_path).stderr
    assert "Loss not compiled: train.py:9" in errors and "--compile train:Task.loss" in errors
    errors = python(*RUN, "--compile", "train:Task.loss", "train.py", cwd=tmp_path).stderr
    assert "Loss not compiled" not in errors


@pytest.mark.long
def test_ranks_share_one_report_and_a_nan_on_one_hangs_none(tmp_path):
    script = """
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))

        @torch.compile
        def loss(y, x):
            return (x * x.log()).sum() + (y * x / x).sum()

        loss(model(torch.ones(2)), torch.ones(2)).backward()
        loss(model(torch.ones(2)), torch.ones(2) - rank).backward()
    """
    launcher = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    command = [*RUN, "--watch", "--report", "r.json", *launcher, write(tmp_path / "t.py", script)]
    errors = python(*command, status=1, cwd=tmp_path, env=env, timeout=300).stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert [(x["line"], x["ranks"]) for x in report["origins"]] == [(12, [1])]
    assert all("ranks" not in x and x["count"] == 1 for x in report["rewrites"])
    assert errors.count("fusepass report") == 1 and "(only rank 1)" in errors


@pytest.mark.parametrize("to_all", [False, True], ids=["to fusepass", "to the group"])
def test_sigterm_reaches_the_script_once_and_the_report_does_not_wait_for_it(to_all, tmp_path):
    script = """
        import signal, sys, time
        torch.compile(lambda p: p * p.log())(torch.ones(2))
        signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
        print("ready", flush=True)
        input()
        signal.raise_signal(signal.SIGKILL)
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, *RUN, write(tmp_path / "t.py", script)]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as job:
        assert job.stdout.readline() == "ready\n"
        (os.killpg if to_all else os.kill)(job.pid, signal.SIGTERM)
        assert any("guarded  xlogy.bare" in line for line in job.stderr)
        output, errors = job.communicate("\n")
    assert output == "handled\n" and job.returncode == -signal.SIGKILL
    assert "fusepass report" not in errors


@pytest.mark.long
def test_a_loss_that_runs_without_kernels_counts_as_compiled(tmp_path, monkeypatch):
    text = """
    p = torch.tensor([0.0, 1.0], requires_grad=True)
    torch.compile(lambda p: (p * p.log()).sum())(p).backward()
    torch.compile(lambda p: p * 2)(p).cos().sum().backward()
    """
    monkeypatch.setenv("FUSEPASS_KERNELS", "0")
    script = write(tmp_path / "train.py", text, "import torch")
    report = warm_python(*RUN, script).stderr
    assert "train.py:3  repaired" in report and "train.py:4  left alone  loss.not_comp" in report
    assert "train.py:3  left alone" not in report
