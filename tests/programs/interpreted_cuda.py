"""Runs the CUDA kernels of every rule in Triton's interpreter, and checks them against float64.

Writes the kernels, and how many each case launches, to the JSON file that is its argument.
"""

import json
import os
import sys
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import torch
from helpers import assert_matches, evaluate
from idioms import IDIOMS
from simulated_cuda import device, interpreter

import fusepass
from fusepass.codegen.listing import kernels_in

modules, found = [], {}
device.PROPERTIES.multi_processor_count = 1  # so that a few rows fill it
device.lower_for_cuda(lambda source: modules.append(source) or source)
interpreter.complete()


def check(name, fn, reference, inputs, dtype=torch.float32, dynamic=False, atol=1e-5):
    torch.compiler.reset()
    modules.clear()
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    got = evaluate(torch.compile(fn, backend="fusepass", dynamic=dynamic), inputs)
    # Halves are computed in float32, so they are right to their own last place.
    rounding = torch.finfo(dtype).eps
    want = [
        x.to(dtype) if rounding > 1e-4 else x for x in evaluate(reference, inputs, torch.float64)
    ]
    try:
        assert_matches(got, want, rtol=max(rounding, 2e-5), atol=max(atol, rounding / 8))
        assert all(x.dtype == dtype for x in got)
    except AssertionError as error:
        raise SystemExit(f"{name}: {error}") from error
    found[name] = {
        "calls": [module.partition("def call(")[2].partition("\ndef ")[0] for module in modules],
        "kernels": [(k.name, k.source) for module in modules for k in kernels_in(module, "")],
    }


def public_ops(x, y):
    return fusepass.xlogy(x, y), fusepass.logit(y, 0.125), *fusepass.sieve(x, y > 0.5)


by_rule = {idiom.rule: idiom for idiom in reversed(IDIOMS) if "rows" not in idiom.rule}
for rule, idiom in by_rule.items():
    check(rule, idiom.fn, idiom.reference, idiom.inputs, atol=max(idiom.atol, 1e-5))

ONE_A_FAMILY = ["xlogy.guarded", "logit.builtin", "sieve.mask", "softmax.unshifted"]
ONE_A_FAMILY += ["logexp.softplus", "where.branch", "mask.assign"]
for rule in ONE_A_FAMILY:
    idiom = by_rule[rule]
    check(f"{rule} bfloat16", idiom.fn, idiom.reference, idiom.inputs, torch.bfloat16, dynamic=True)
    check(f"{rule} float16", idiom.fn, idiom.reference, idiom.inputs, torch.float16)
check("public ops", public_ops, public_ops, by_rule["xlogy.kl_div"].inputs[1:] * 2)

Path(sys.argv[1]).write_text(json.dumps(found))
