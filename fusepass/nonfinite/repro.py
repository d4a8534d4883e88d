"""A script that repeats a failed call from its saved inputs, and needs none of the user's code."""

import textwrap
from pathlib import Path

import torch
from torch.fx import GraphModule

from fusepass.nonfinite.replay import Call, Tangents
from fusepass.reporting.findings import Origin

_IMPORTS = '''"""Repeats a step that gave NaN or inf, as fusepass had rewritten it."""

import math
import operator
from math import inf, nan
from pathlib import Path

import torch
from torch import device

import fusepass


'''
_MAIN = """

saved = torch.load(Path(__file__).with_name("inputs.pt"), weights_only=True)
print("When it happened:", saved["origin"], sep="\\n")


def step(inputs):
    for gpu, state in saved["random"].items():
        torch.set_rng_state(state) if gpu < 0 else torch.cuda.set_rng_state(state, gpu)
    kind, dtype = next(iter(saved["autocast"].items()), ("cpu", None))
    with torch.autocast(kind, dtype, enabled=dtype is not None):
        outputs = Graph()(*(x.clone() if torch.is_tensor(x) else x for x in inputs))
    if not saved["tangents"]:
        return outputs
    roots = [outputs[i] for i in saved["tangents"]]
    torch.autograd.backward(roots, list(saved["tangents"].values()))


origin = fusepass.locate(step)(saved["inputs"])
raise SystemExit(f"Here:\\n{origin}" if origin else None)
"""


def _as_class(name: str, module: GraphModule) -> str:
    bodies = [(key, m) for key, m in module.named_children() if isinstance(m, GraphModule)]
    members = [_as_class(f"_{key}", body) + f"\n{key} = _{key}()\n" for key, body in bodies]
    members += [module.code.strip(), "\n__call__ = forward\n"]
    return f"class {name}:\n" + textwrap.indent("\n".join(members), "    ")


def write(folder: Path, origin: Origin, call: Call, tangents: Tangents) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    inputs = [
        x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in call.inputs
    ]
    saved = {"inputs": inputs, "tangents": tangents, "random": call.random, "origin": str(origin)}
    torch.save(saved | {"autocast": call.program.autocast}, folder / "inputs.pt")
    script = _IMPORTS + _as_class("Graph", call.program.module) + _MAIN
    (folder / "repro.py").write_text(script, "utf-8")
