"""The manual's recipes on the real packages. `scripts/trainers` runs these."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
MANUAL = (HERE.parent.parent / "docs/training.md").read_text("utf-8")
LINE = 1 + next(
    i
    for i, text in enumerate((HERE / "train.py").read_text().split("\n"))
    if text.endswith("# 0 * log(0)")
)
ENVIRONMENT = os.environ | {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PET_MASTER_ADDR": "127.0.0.1",
    "TRL_EXPERIMENTAL_SILENCE": "1",
}
# For each job: the start of its row in the manual, and what the report must say.
JOBS = {
    "trainer": ("`Trainer` with", "fused  rows.program"),
    "subclass": ("A `Trainer` subclass", f"train.py:{LINE}  repaired"),
    "distillation": ("TRL's distillation", "fused  rows.program"),
    "grpo": ("TRL's GRPO", "grpo_trainer.py"),
    "accelerate": ("Accelerate", f"train.py:{LINE}  repaired"),
    "lightning": ("Lightning", f"train.py:{LINE}  repaired"),
    "ranks": ("`torchrun`", f"train.py:{LINE}  repaired"),
}


def recipe(job):
    row = next(row for row in MANUAL.split("\n") if row.startswith(f"| {JOBS[job][0]}"))
    return shlex.split(re.search(r"`(fusepass run .*?)`", row)[1])


def run(*command, **variables):
    done = subprocess.run(
        command, cwd=HERE, env=ENVIRONMENT | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-5000:]
    assert "fusepass: " not in done.stderr.replace("fusepass: warning: nothing", ""), done.stderr[
        -5000:
    ]
    return json.loads(re.search(r"curve (.*)", done.stdout)[1]), done.stderr


def plain(job):
    """The recipe without fusepass."""
    command = recipe(job)[2:]
    command = command[2:] if command[0] == "--compile" else command
    return [sys.executable, *command] if command[0].endswith(".py") else command


@pytest.mark.parametrize("job", JOBS)
def test_a_recipe_follows_the_curve_of_the_safe_spelling(job):
    want, _ = run(*plain(job), job, "safe", TORCHDYNAMO_DISABLE="1")
    got, report = run(*recipe(job), job)
    assert len(set(want)) > 1 and got == pytest.approx(want, rel=2e-3)
    assert JOBS[job][1] in report and "Loss not compiled" not in report


@pytest.mark.parametrize("job", ["subclass", "distillation", "lightning"])
def test_without_the_argument_the_report_prints_it(job):
    _, report = run("fusepass", "run", "train.py", job, "safe")
    assert "Loss not compiled" in report and f"--compile {recipe(job)[3]}" in " ".join(
        report.split()
    )


# Each runs four steps and an evaluation. The words are those that language_models.py knows.
LANGUAGE_MODELS = [
    *("causal", "masked", "seq2seq"),
    *("causal compile", "masked compile", "seq2seq compile"),
    *("causal smoothing", "seq2seq smoothing", "masked smoothing compile"),
    *("causal checkpointing", "seq2seq checkpointing", "causal checkpointing compile"),
    *("causal bfloat16", "masked bfloat16", "causal bfloat16 compile"),
    *("causal accuracy", "gpt2", "gpt2 compile", "causal lora"),
]


@pytest.mark.parametrize("job", LANGUAGE_MODELS)
def test_a_bare_run_follows_the_plain_curve_in_under_half_the_logits(job):
    script = ("language_models.py", *job.split())
    (*want, plain_peak), _ = run(sys.executable, *script, TORCHDYNAMO_DISABLE="1")
    (*got, peak), report = run("fusepass", "run", *script)
    print(f"{job}: the peak is {peak:.2f} times the logits, and {plain_peak:.2f} without fusepass")
    assert len(set(want)) > 1 and got == pytest.approx(
        want, rel=1e-2 if "bfloat16" in job else 1e-4
    )
    assert "fused  rows.defer" in report and "made whole" not in report and peak < 0.5, report


def test_the_report_says_that_trl_chunks_the_head_itself():
    _, report = run("fusepass", "run", "language_models.py", "causal", "sft")
    assert "applies the output layer itself" in " ".join(report.split())


@pytest.mark.parametrize("job", ["trainer", "lightning"])
def test_the_watch_names_a_nan_at_step_50_with_nothing_compiled(job):
    lines = (HERE / "train.py").read_text().split("\n")
    line = 1 + next(i for i, text in enumerate(lines) if text.endswith("# planted"))
    command = ["fusepass", "run", "--watch", "train.py", job, "planted"]
    done = subprocess.run(command, cwd=HERE, env=ENVIRONMENT, capture_output=True, text=True)
    wanted = f"train.py:{line}  NaN or inf born  sqrt, in the forward of step 50"
    assert done.returncode and wanted in done.stderr and "curve" not in done.stdout, done.stderr
