"""Both watches under FSDP2 and with DTensors. The cases share one launch, since that is slow."""

import os
import sys

import pytest
from helpers import ROOT, warm_python


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
def test_every_rank_names_the_rank_and_the_line(tmp_path):
    program, env = ROOT / "tests/programs/watched_ranks.py", {"GLOO_SOCKET_IFNAME": "lo"}
    run = warm_python(program, tmp_path / "store", env=os.environ | env)
    assert run.stdout.count("passed") == 2 * 16
