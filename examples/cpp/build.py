"""Packages a model, builds run.cpp against libtorch, and runs it: python build.py [FOLDER]"""

import os
import subprocess
import sys
from pathlib import Path

import torch

import fusepass


class Entropy(torch.nn.Module):
    def forward(self, logits):
        p = logits.exp() / logits.exp().sum(-1, keepdim=True)
        return -(p * p.log()).sum(-1)


folder = Path(sys.argv[1] if sys.argv[1:] else "build/cpp")
folder.mkdir(parents=True, exist_ok=True)
program = torch.export.export(Entropy(), (torch.zeros(1, 64),))
package = fusepass.aoti_package(program, folder / "entropy.pt2")

libtorch = Path(torch.__file__).parent
command = [os.environ.get("CXX", "c++"), "-std=c++20", Path(__file__).with_name("run.cpp")]
command += [f"-I{libtorch}/include", f"-L{libtorch}/lib", f"-Wl,-rpath,{libtorch}/lib"]
# The package itself needs libtorch, and finds it only if the program has loaded it.
libraries = ["-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]
subprocess.run([*command, *libraries, "-o", folder / "run"], check=True)
subprocess.run([folder / "run", package], check=True)
