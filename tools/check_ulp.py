"""Measure the worst error of the vector maths, by default over all 2^32 inputs (about 15 minutes).

python tools/check_ulp.py [--path avx512|avx2|portable|portable16] [--stride N]
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

TOOLS = Path(__file__).parent
LIMITS = {"log": 1, "exp": 1, "log2": 2, "log10": 2, "log1p": 2, "expm1": 2, "sigmoid": 3}
FMA = ["-mfma"] if platform.machine() == "x86_64" else []
PATHS = {
    "avx512": ["-DCPU_CAPABILITY_AVX512", "-mavx512f", "-mavx512dq", "-mfma"],
    "avx2": ["-DCPU_CAPABILITY_AVX2", "-mavx2", "-mfma"],
    "portable": FMA,
    "portable16": ["-DFUSEPASS_LANES=16", "-Wno-psabi", *FMA],  # AVX-512's width on any CPU
}


def build(path, folder):
    program = Path(folder) / "check_ulp"
    flags = ["-O2", "-std=c++17", "-ffp-contract=off", f"-I{TOOLS.parent}/fusepass/kernels"]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run(
        [compiler, *flags, *PATHS[path], TOOLS / "check_ulp.cpp", "-o", program], check=True
    )
    return program


def measure(path, stride):
    """{function: (worst error in ULP, the input that gives it)}"""
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output([build(path, folder), str(stride)], text=True)
    return {name: (float(ulp), at) for name, ulp, at in map(str.split, output.splitlines())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", choices=PATHS, default="portable")
    parser.add_argument("--stride", type=int, default=1)
    arguments = parser.parse_args()
    errors = measure(arguments.path, arguments.stride)
    for name, (ulp, at) in errors.items():
        print(f"{name:8} {ulp:.3f} ULP at {at} (limit {LIMITS[name]})")
    sys.exit(any(errors[name][0] > limit for name, limit in LIMITS.items()))


if __name__ == "__main__":
    main()
