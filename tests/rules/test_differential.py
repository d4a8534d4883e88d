"""A seeded part of the generated programs. `scripts/differential` runs 11,000."""

import dataclasses

import pytest
import torch
from oracle import shards, steps
from oracle.programs import Program, generate, in_one_graph

from fusepass import rules

X = torch.tensor([0.0, -120, 0.5, 7]).repeat(4, 1)


@pytest.mark.parametrize(
    "shard", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in (2, 3))]
)
def test_generated_programs_keep_the_contract(shard):
    found = [b for seed in range(shard, 240, 4) for b in shards.as_graphs(generate(seed))]
    assert not found, "\n\n".join(found)


@pytest.mark.early
@pytest.mark.parametrize("first", [20000, pytest.param(20012, marks=pytest.mark.long)])
def test_generated_programs_keep_it_through_inductor(first):
    found = list(shards.through_inductor([in_one_graph(first + n) for n in range(12)]))
    assert not found, "\n\n".join(found)


def with_rule(monkeypatch, name, replace):
    table = [dataclasses.replace(r, replace=replace) if r.name == name else r for r in rules.RULES]
    monkeypatch.setattr(rules, "RULES", table)


def test_generated_programs_catch_a_wrong_rule(monkeypatch):
    with_rule(monkeypatch, "logexp.softplus", lambda x: x.apply("relu", x))
    idioms = [step for step in steps.IDIOMS if "log(1 + exp" in step]
    found = (b for seed in range(30) for b in shards.as_graphs(generate(seed, idioms)))
    assert any("further from the truth" in breach for breach in found)


@pytest.mark.parametrize(
    "objection, x, wrong",
    [
        ("hides a real NaN", torch.nan, lambda x: x.apply("nan_to_num", x.apply("softplus", x))),
        ("has the wrong sign", -120, lambda x: -x.apply("logsigmoid", -x)),
        ("was an infinity", torch.inf, lambda x: x.apply("softplus", x) + (x - x)),
        ("a repair to the wrong number", 120, lambda x: x.apply("clamp_max", x, 100)),
    ],
)
def test_the_judge_can_object(objection, x, wrong, monkeypatch):
    with_rule(monkeypatch, "logexp.softplus", wrong)
    source = "def program(x, y, k, buffer):\n    return [log(1 + exp(x))]"
    program = Program(1, source, (torch.full((4, 4), float(x)), X, X.long(), X))
    assert any(objection in breach for breach in shards.as_graphs(program))
