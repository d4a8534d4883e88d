"""Several ranks over gloo. Each program holds many cases, since a launch takes seconds."""

import os

import pytest
from helpers import ROOT, warm_python

MESH = """
from helpers import unfused
from oracle import meshes
from ranks import on_ranks

from fusepass.kernels.rows import launching


def main():
    launching.built = unfused
    counts = meshes.judge(range(20), (2,))
    assert counts["rewritten"] > 12 and counts["rows.head"]


if __name__ == "__main__":
    on_ranks(2, main)
"""


def run(script):
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    return warm_python(script, env=os.environ | {"PYTHONPATH": path})


@pytest.mark.early
@pytest.mark.parametrize("program", ["four_ranks", "wrapped_models"])
def test_a_job_gets_the_gradients_of_one_process(program):
    assert "all cases hold" in run(ROOT / f"tests/programs/{program}.py").stdout


def test_generated_programs_on_dtensors(tmp_path):
    (tmp_path / "mesh.py").write_text(MESH)
    assert "'failures': 0" in run(tmp_path / "mesh.py").stdout
