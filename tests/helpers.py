"""Runs rewritten graphs without compiling them, and compares results."""

import atexit
import json
import linecache
import os
import re
import subprocess
import sys
import tempfile
import zlib
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch

from fusepass.engine.rewriting import rewrite_module
from fusepass.engine.settings import split_options
from fusepass.kernels.rows import aten
from fusepass.rules.context import Surroundings

INF, NAN = float("inf"), float("nan")
ROOT = Path(__file__).parent.parent
COMMAND = ROOT / "fusepass_command.py"  # what the installed `fusepass` script calls
# Its Dynamo applies a hook only to later uses of the very variable that was hooked.
LOSES_HOOKS_ON_ALIASES = torch.__version__ < "2.12"


@dataclass
class Rewriter:
    """A Dynamo backend that rewrites and then runs the graph eagerly."""

    options: dict = field(default_factory=dict)
    rewrites: list = field(default_factory=list)
    misses: list = field(default_factory=list)
    graphs: list = field(default_factory=list)

    def __call__(self, gm, inputs):
        options = split_options(self.options)[0]
        around = Surroundings(torch.is_grad_enabled(), runs_kernels=options.kernels)
        findings = rewrite_module(gm, options, around).findings
        self.rewrites += findings.rewrites
        self.misses += findings.misses
        self.graphs.append(gm)
        return gm.forward

    @property
    def rules(self):
        return {rewrite.rule for rewrite in self.rewrites}

    @property
    def reasons(self):
        return " | ".join(f"{miss.rule}: {miss.reason}" for miss in self.misses)


def rewritten(fn, dynamic=None, **options):
    """(the function with its graph rewritten, the record of that)"""
    torch._dynamo.reset()
    rewriter = Rewriter({f"fusepass.{name}": value for name, value in options.items()})
    return torch.compile(fn, backend=rewriter.__call__, fullgraph=True, dynamic=dynamic), rewriter


def defined(source, names):
    """Runs the source under a file name. Torch 2.11 compiles all functions that lack one as a
    single frame, and so runs the ninth uncompiled.
    """
    name = f"generated_{zlib.crc32(source.encode())}.py"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), names)
    return names


def unfused(schedule, phase, is_on_cpu):
    """In place of `launching.built`: a row program runs without a compiler."""
    return partial(getattr(aten, phase), schedule)


def evaluate(fn, inputs, dtype=None, device=None):
    """The outputs, then the gradient of a fixed weighting of them for each floating input.

    An input that gets no gradient gives zeros, which `assert_matches` knows from real ones.
    """
    inputs = [x.detach().to(device).clone() for x in inputs]
    inputs = [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in inputs]
    outputs = fn(*inputs)
    outputs = list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]
    roots = [out for out in outputs if out.requires_grad]
    weights = [(torch.arange(out.numel()) % 5 / 4 + 0.5).view(out.shape).to(out) for out in roots]
    torch.autograd.backward(roots, weights)
    leaves = [x for x in inputs if x.requires_grad]
    gradients = [_absent(x) if x.grad is None else x.grad.detach().cpu() for x in leaves]
    return [out.detach().cpu() for out in outputs] + gradients


def _absent(leaf):
    zeros = torch.zeros_like(leaf, device="cpu")
    zeros.is_absent = True
    return zeros


def assert_matches(got, want, rtol=2e-5, atol=1e-6):
    """Close where `want` is finite, and the same one of NaN, inf and -inf where it is not."""
    assert len(got) == len(want)
    for index, (g, w) in enumerate(zip(got, want, strict=True)):
        is_lost = hasattr(g, "is_absent") and not hasattr(w, "is_absent")
        assert not is_lost, f"result {index}: the gradient is missing"
        g, w = g.double(), w.double()
        torch.testing.assert_close(
            g, w, rtol=rtol, atol=atol, equal_nan=True, msg=lambda m, i=index: f"result {i}: {m}"
        )


def points(*rows):
    """One tensor per coordinate, tiled to cover whole vectors and a tail."""
    table = torch.tensor([row if isinstance(row, tuple) else (row,) for row in rows]).float()
    return [column.reshape(2, 35).clone() for column in table[torch.arange(70) % len(rows)].T]


def only(mask, fn, *args, fill=0.0):
    """The safe way to write where(mask, fn(*args), fill)."""
    return torch.where(mask, fn(*(torch.where(mask, a, 0.5) for a in args)), fill)


def _ended_with(status, run):
    # The Triton of torch 2.16 lists its own leaks whenever a process that imported it exits.
    run.stderr = re.sub(r"(?s)nanobind: leaked.*?refleaks\.html\n?", "", run.stderr)
    assert run.returncode == status, run.stdout[-2000:] + run.stderr[-6000:]
    return run


def python(*arguments, status=0, **settings):
    run = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **settings)
    return _ended_with(status, run)


def warm_python(*arguments, status=0, cwd=".", env=None):
    """Like `python` for a script or `-c`, but about six seconds sooner, as torch is imported.

    Not for tests of how Python starts, nor of variables that torch reads while it is imported.
    """
    if sys.platform != "linux" or torch.cuda.is_available():  # forking is not safe there
        return python(*arguments, status=status, cwd=cwd, env=env)
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        request = {"arguments": list(map(str, arguments)), "cwd": os.path.abspath(cwd)}
        request |= {"env": dict(env or os.environ), "stdout": stdout.name, "stderr": stderr.name}
        print(json.dumps(request), file=_fork_server().stdin, flush=True)
        returncode = int(_fork_server().stdout.readline())
        run = subprocess.CompletedProcess(arguments, returncode, stdout.read(), stderr.read())
    return _ended_with(status, run)


@cache
def _fork_server():
    command = [sys.executable, ROOT / "tests/fork_server.py"]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.communicate)
    return server


def is_finite(results):
    return all(result.isfinite().all() for result in results)
