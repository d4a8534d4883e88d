"""A server that imports torch and Inductor once, but not fusepass, and forks to run each script.

Tests reach it through `helpers.warm_python`. It reads one request a line, as JSON, and answers with
the script's exit status.
"""

import gc
import json
import os
import runpy
import sys
from pathlib import Path

import torch
from overhead import trim_torch, with_large_stack


def warm_up():
    """A first compile loads much of Inductor. Its pool of threads would not survive a fork."""
    trim_torch()
    with torch._inductor.config.patch(compile_threads=1, fx_graph_cache=False):
        torch.compile(lambda x: x.exp())(torch.ones(64))
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    gc.freeze()


def serve():
    """Returns only in a child, with its request."""
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def run(arguments, cwd, env, stdout, stderr):
    for descriptor, path in enumerate([os.devnull, stdout, stderr]):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    search_path = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    if arguments[0] == "-c":
        sys.path[:1], sys.argv[:] = ["", *search_path], ["-c", *arguments[2:]]
        exec(compile(arguments[1], "<string>", "exec"), {"__name__": "__main__"})
    else:
        sys.path[:1], sys.argv[:] = [str(Path(arguments[0]).parent), *search_path], arguments
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")


if __name__ == "__main__":
    with_large_stack(warm_up)
    with_large_stack(run, **serve())
