"""Transactions, the view that edits keep current, composites and the budget of a walk."""

import importlib
import pkgutil

import pytest
import torch
from helpers import evaluate, rewritten
from idioms import IDIOMS

from fusepass import rules
from fusepass.engine import rewriting
from fusepass.graph.refusals import Refusal
from fusepass.graph.view import View
from fusepass.graph.walking import BUDGET


def test_a_refused_edit_leaves_the_graph_as_it_was(monkeypatch):
    def refuse_halfway(context):
        view, before = context.view, str(context.graph)
        (node,) = context.graph.output_node().all_input_nodes
        value = view[node]
        with context.edit(rules.RULES[0], node):
            view.move_to(node)
            view.substitute(node, value.args[0] * 2)
            assert str(context.graph) != before
            raise Refusal("it changed its mind")
        found.append((str(context.graph) == before, view[node] is value))

    found = []
    monkeypatch.setattr(rewriting, "PASSES", (refuse_halfway,))
    fn, record = rewritten(lambda x: x.sin())
    fn(torch.rand(3))
    assert found == [(True, True)] and "it changed its mind" in record.reasons


def described(value):
    return value.op, value.differentiable, value.bounds, value.hazards, set(value.holders)


@pytest.mark.parametrize("idiom", IDIOMS[::4], ids=str)
def test_after_each_pass_the_view_equals_a_new_one(idiom, monkeypatch, no_row_kernels):
    def compare(context):
        nodes, fresh = list(context.graph.nodes), View(context.graph, True, False)
        ours, theirs = ([view[node] for node in nodes] for view in (context.view, fresh))
        stale.extend(
            n for n, a, b in zip(nodes, ours, theirs, strict=True) if described(a) != described(b)
        )

    stale, passes = [], rewriting.PASSES
    monkeypatch.setattr(
        rewriting, "PASSES", [p for run in passes[:-1] for p in (run, compare)] + [passes[-1]]
    )
    fn, record = rewritten(idiom.fn)
    evaluate(fn, idiom.inputs)
    assert idiom.rule in record.rules and not stale


def test_a_search_that_runs_out_of_budget_is_a_miss():
    def scaled_many_times(x):
        p = x.exp() / x.exp().sum()
        for _ in range(BUDGET):
            p = p * 1.001
        return p

    fn, record = rewritten(scaled_many_times)
    fn(torch.rand(3))
    assert "softmax.unshifted: what is computed from this softmax has more than" in record.reasons


def test_a_rules_name_leads_to_its_file():
    modules = [each.name for each in pkgutil.walk_packages(rules.__path__, "fusepass.rules.")]
    for rule in rules.RULES:
        own = [name for name in modules if name.split(".")[2] == rule.family]
        sources = (importlib.import_module(name).__loader__.get_source(name) for name in own)
        assert any(f'"{rule.name}"' in source for source in sources), rule.name
