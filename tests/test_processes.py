"""What only a fresh process can show: caches, isolation, ranks and an installed wheel."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, python, warm_python

CACHED = """
import json, sys, torch
from torch._dynamo.utils import counters

def chain(x, y):
    return x * torch.where(x == 0, 0, torch.log(y))

runs = []
for numerics in sys.argv[1:]:
    torch.compiler.reset()
    counters.clear()
    x, y = (torch.zeros(40, requires_grad=True) for _ in range(2))
    fn = torch.compile(chain, backend="fusepass", options={"fusepass.numerics": numerics})
    fn(x, y).sum().backward()
    hits = counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"]["autograd_cache_hit"]
    runs.append([*map(bool, hits), bool(y.grad.isfinite().all())])
print(json.dumps(runs))
"""


@pytest.mark.long
def test_processes_share_one_cache_and_options_are_in_its_key(tmp_path):
    script = tmp_path / "cached.py"
    script.write_text(CACHED)
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, script, "stable"]
    at_once = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for _ in range(2)]
    assert [json.loads(process.communicate()[0])[0][2] for process in at_once] == [True, True]
    later = python(script, "stable", "strict", env=env)
    assert json.loads(later.stdout) == [[True, True, True], [False, False, False]]


ISOLATED = """
import re, torch
from torch._inductor.utils import run_and_get_code

def loss(x, y):
    return (x * y.log()).softmax(-1).isnan() + x[y > 0.5].sum()

def source(**settings):
    torch.manual_seed(0)
    torch.compiler.reset()
    codes = run_and_get_code(torch.compile(loss, **settings), *torch.rand(2, 1024, 4096))[1]
    return [re.sub(r"AOT ID.*|kernel path.*", "", code) for code in codes]

torch._inductor.config.fx_graph_cache = False
before = source()
ours = source(backend="fusepass")
assert len(ours) == 1 < len(before) and "fusepass::log" in ours[0]
assert source() == before
"""


def test_plain_torch_compile_generates_the_same_source_before_and_after():
    assert warm_python("-c", ISOLATED).returncode == 0


IMPORTED = """
import torch, fusepass, fusepass.cli
from fusepass.command.doctor import PATCHES

assert not any(patch.is_tried for patch in PATCHES)
torch.compile(lambda x: x, backend={})
print([patch.feature for patch in PATCHES if patch.is_tried])
"""


@pytest.mark.parametrize("backend", ["'fusepass'", "fusepass.backend"])
def test_nothing_is_patched_until_the_backend_is_named(backend):
    patched = warm_python("-c", IMPORTED.format(backend)).stdout
    assert patched == "['mask capture', 'Functions as written', 'whole graphs under DDP']\n"


def test_importing_leaves_torchscript_machinery_alone():
    code = "import sys, fusepass; print(sorted(m for m in sys.modules if 'fusepass.' in m))"
    loaded = python("-W", "error::DeprecationWarning:fusepass", "-c", code).stdout
    assert "inductor" in loaded and "torchscript" not in loaded


def test_a_wheel_runs_the_readme_example_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "fusepass", source / "fusepass")
    for name in ("pyproject.toml", "README.md", "LICENSE", "fusepass_command.py"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check", source)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")
    assert (site / "fusepass/py.typed").exists() and (site / "fusepass_command.py").exists()
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    check = f"\nimport fusepass\nassert fusepass.__file__.startswith({str(site)!r})"
    path = os.pathsep.join([str(site), str(ROOT / "tests/fast_start")])
    run = python("-c", example + check, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    assert re.search(r"(?s)```output\n(.*?)```", (ROOT / "README.md").read_text())[1] == run.stdout


@pytest.mark.long
def test_ddp_fsdp2_and_dtensor_on_two_ranks(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"FUSEPASS_DUMP_DIR": str(tmp_path)}
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    run = python(*launcher, ROOT / "tests/programs/two_ranks.py", env=env)
    assert run.stdout.count("agrees") == 14
    assert {path.parent.name for path in tmp_path.glob("*/index.html")} == {
        "run1_rank0",
        "run1_rank1",
    }
