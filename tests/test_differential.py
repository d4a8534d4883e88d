"""Generated programs, held to the contract against eager and float64.

The long mode: DIFFERENTIAL_PROGRAMS=10000 pytest -n auto tests/test_differential.py
"""

import dataclasses
import os
import re

import pytest
import torch
from generated_programs import IDIOMS, programs
from helpers import evaluate, rewritten
from hypothesis import HealthCheck, Phase, given, seed, settings

from fusepass import rules
from fusepass.context import Surroundings
from fusepass.diagnostics.float64 import InFloat64
from fusepass.diagnostics.verify import compare
from fusepass.options import Options
from fusepass.rewriting import rewrite_module

PROGRAMS = int(os.environ.get("DIFFERENTIAL_PROGRAMS", 200))
SHARDS = 4
ROUNDING = "add sub mul div exp sigmoid sqrt sum mean softmax log_softmax logsumexp".split()
ALWAYS = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))


class BothNumerics:
    """A Dynamo backend that rewrites one trace both ways, since tracing takes most of the time."""

    def __init__(self):
        self.numerics, self.rules = "stable", set()

    def __call__(self, gm, inputs):
        variants = {}
        for numerics in ("stable", "strict"):
            outcome = rewrite_module(gm, Options(numerics), Surroundings())
            self.rules |= {rewrite.rule for rewrite in outcome.findings.rewrites}
            variants[numerics] = torch.fx.GraphModule(gm, gm.graph).forward
            outcome.undo()
        return lambda *args: variants[self.numerics](*args)


class Jittered(InFloat64):
    """float64, with each result disturbed as float32 might round it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        if name not in ROUNDING or not result.is_floating_point():
            return result
        noise = (torch.rand(result.shape, dtype=torch.float64) - 0.5) * 2**-22
        if name == "sub":
            return result + noise * self.twin(args[0])
        return result + noise if name.startswith("log") else result * (1 + noise)


def jittered(fn, args):
    with Jittered():
        return fn(*args)


def sensitivity(fn, inputs, exact):
    """How far rounding alone moves each result. Chained idioms can be very ill-conditioned."""
    spreads = [torch.zeros_like(x) for x in exact]
    for _ in range(8):
        moved = evaluate(lambda *args: jittered(fn, args), inputs, torch.float64)
        spreads = [
            s.fmax((m - x).abs().masked_fill(x.isfinite() != m.isfinite(), torch.inf))
            for s, m, x in zip(spreads, moved, exact, strict=True)
        ]
    return spreads


def follows_a_repaired_value(program):
    """Comparisons and clamps follow a repaired value, so eager's finite result may change."""
    compared = re.findall(r"(v\d)(?: > | == |\.clamp|\.relu|\.repeat)", program.source)
    source = f"{program.source.rpartition('return')[0]}return [{', '.join(compared)}]"
    fn, inputs = dataclasses.replace(program, source=source).function(), program.tensors()
    pairs = zip(fn(*inputs), rewritten(fn)[0](*inputs), strict=True) if compared else ()
    return any((ours.isfinite() & ~eager.isfinite()).any() for eager, ours in pairs)


def breaches(program):
    fn, inputs, backend = program.function(), program.tensors(), BothNumerics()
    eager = evaluate(fn, inputs)
    with InFloat64():
        exact = evaluate(fn, inputs, torch.float64)
    healed = fn(*(torch.where(x.isnan(), 0.25, x) for x in inputs))
    from_nan_input = eager[0].isnan() & exact[0].isnan() & healed.isfinite()
    compiled = torch.compile(fn, backend=backend.__call__, fullgraph=True, dynamic=False)
    for backend.numerics in ("stable", "strict"):
        got = evaluate(compiled, inputs)
        assert [x.dtype for x in got] == [x.dtype for x in eager]
        for index, name in enumerate(["output", "dx", "dy"]):
            # A float64 result may have been through float32.
            theirs, ours, truth = eager[index].float(), got[index].float(), exact[index]
            is_strict = backend.numerics == "strict"
            if compare(name, theirs, ours, truth, is_strict).breach:
                spread = sensitivity(fn, inputs, exact)[index]
                # The jitter misses cancellation among the upstream gradients, which are about 1.
                floor = 2**-21 * (name != "output")
                is_noise = (ours - truth).abs() <= 4 * spread + floor
                has_no_digits = (spread > truth.nan_to_num().abs() / 2) & (not is_strict)
                has_no_digits |= (ours - theirs).abs() <= floor
                ours = torch.where(has_no_digits, theirs, truth.float().where(is_noise, ours))
            breach = compare(name, theirs, ours, truth, is_strict).breach
            if breach and (is_strict or not follows_a_repaired_value(program)):
                yield f"{backend.numerics}, {name}: {breach} {sorted(backend.rules)}"
        if got[0][from_nan_input].isfinite().any():
            yield f"{backend.numerics}: a NaN input is hidden {sorted(backend.rules)}"


def assert_contract(program):
    found = list(breaches(program))
    assert not found, "\n".join([program.source, *found])


@pytest.mark.parametrize("shard", range(SHARDS))
def test_generated_programs_keep_the_contract(shard):
    run = settings(ALWAYS, max_examples=PROGRAMS // SHARDS)(given(programs())(assert_contract))
    seed(shard)(run)()


def test_a_deliberately_wrong_rule_is_caught(monkeypatch):
    def forgets_small_values(x):
        return x.apply("relu", x)

    table = [
        dataclasses.replace(r, replace=forgets_small_values) if r.name == "logexp.softplus" else r
        for r in rules.RULES
    ]
    monkeypatch.setattr(rules, "RULES", table)
    steps = [step for step in IDIOMS.split("\n") if "log(1 " in step]
    run = settings(ALWAYS, phases=[Phase.generate])(given(programs(steps))(assert_contract))
    with pytest.raises(AssertionError, match="further from the truth.*logexp.softplus"):
        seed(0)(run)()
