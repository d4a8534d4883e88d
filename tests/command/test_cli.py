"""The command line. `run` patches torch.compile, so it gets a process of its own."""

import os
import sys

import pytest
from helpers import COMMAND, ROOT, python, warm_python

from fusepass import cli
from fusepass.compiler import PATCHES
from fusepass.rules import RULES


def fusepass(*arguments, **settings):
    return python(COMMAND, *arguments, **settings)


def test_neither_the_launcher_nor_an_idle_child_imports_torch(tmp_path):
    child = "import sys; print('torch' in sys.modules)"
    launcher = f"import fusepass_command; assert fusepass_command.main() == 0; {child}"
    env = os.environ | {"PYTHONPATH": str(ROOT)}  # with no sitecustomize but ours
    options = ["--watch", "--compile", "absent:f", "--report", tmp_path / "report.json"]
    run = python("-c", launcher, "run", *options, sys.executable, "-c", child, env=env)
    assert run.stdout == "False\nFalse\n" and (tmp_path / "report.json").exists()


def test_the_module_is_the_same_command():
    as_module = "import runpy; runpy.run_module('fusepass', run_name='__main__')"
    assert warm_python("-c", as_module, "--help").stdout == fusepass("--help").stdout


@pytest.mark.parametrize(
    "variable, message", [("NUMERICS", "must be 'stable' or"), ("EXCLUDE", "names 'typo'")]
)
def test_a_bad_variable_gets_one_line(variable, message, monkeypatch, capsys):
    monkeypatch.setenv(f"FUSEPASS_{variable}", "typo")
    assert cli.main(["run", __file__]) == 2
    assert capsys.readouterr().err.startswith(f"fusepass: FUSEPASS_{variable} {message}")


def test_a_script_that_goes_to_nan_comes_out_finite_and_the_line_is_named():
    script = "examples/train_to_nan.py"
    assert warm_python(script, cwd=ROOT).stdout.endswith("loss nan\n")
    run = fusepass("run", script, cwd=ROOT)
    assert float(run.stdout.split()[-1]) < 0.05
    assert f"{script}:13  repaired  logexp.log_one_minus_sigmoid" in run.stderr


PROGRAM = """
import sys, torch
from . import losses

def own(x):
    return x.exp().log1p()

x = torch.full((40,), 200.0)
asked = torch.compile(lambda x: (-x).sigmoid().log(), backend="inductor")
print(sys.argv[1:], losses.entropy(x * 0).item(), own(x)[0].item(), asked(x)[0].item())
sys.exit(3)
"""


def test_a_module_keeps_its_arguments_and_exit_code(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").touch()
    (tmp_path / "app/train.py").write_text(PROGRAM)
    (tmp_path / "app/losses.py").write_text("def entropy(p):\n    return (p * p.log()).sum()\n")
    targets = ["--compile", "app.losses:entropy", "--compile", "app.train:own"]
    run = fusepass("run", *targets, "-m", "app.train", "--lr", "1", "-m", status=3, cwd=tmp_path)
    assert run.stdout == "['--lr', '1', '-m'] 0.0 200.0 -200.0\n"
    assert "app/losses.py:2  repaired  xlogy.bare" in run.stderr and "3 graphs" in run.stderr


def test_a_warning_if_nothing_was_compiled(tmp_path):
    (tmp_path / "plain.py").write_text("raise KeyError('mine')")
    errors = fusepass("run", tmp_path / "plain.py", status=1).stderr
    assert "KeyError: 'mine'" in errors and "nothing was compiled" in errors


@pytest.mark.parametrize(
    "arguments, status, message",
    [
        (["absent.py"], 2, "no such script: absent.py"),
        (["-m", "absent"], 2, "no such module: absent"),
        (["no-such-launcher", "x.py"], 127, "command not found: no-such-launcher"),
    ],
    ids=["script", "module", "command"],
)
def test_what_is_missing_gets_one_line(arguments, status, message, capsys):
    assert cli.main(["run", *arguments]) == status
    assert capsys.readouterr().err == f"fusepass: {message}\n"


def test_a_missing_compiler_gets_one_line():
    env = os.environ | {"CXX": "absent++", "CUDA_VISIBLE_DEVICES": ""}
    line, _ = fusepass("run", "true", env=env).stderr.splitlines()
    assert line.startswith("fusepass: found no working C++")


def test_rules_lists_every_rule(capsys):
    assert cli.main(["rules"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line[0] != " "]
    assert sorted(listed) == sorted(rule.name for rule in RULES)


def test_doctor_finds_every_hook(capsys):
    assert cli.main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert all(topic in output for topic in ("torch", "C++ compiler", "vector ISA", "Triton"))
    assert "mask capture          active" in output and "CppScheduling.define_kernel" in output
    assert all(patch.install() for patch in PATCHES)
