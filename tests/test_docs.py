"""The manual's examples print what it shows, its links lead somewhere, its rules are current."""

import os
import re
import sys

import pytest
import torch
from helpers import COMMAND, ROOT, python, rewritten, warm_python

import fusepass
from fusepass.cli import rules_table
from fusepass.rules import RULES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    blocks = re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))
    return [block for block in blocks if hasattr(torch.jit, "script") or ".jit." not in block]


@pytest.mark.parametrize("page", filter(examples, PAGES), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\nprint(end='\\f')\n".join(examples(page)))
    run = warm_python(script, cwd=tmp_path)
    printed = run.stdout.replace(f"{tmp_path}{os.sep}", "").split("\f")
    outputs = iter(filter(None, printed))
    text = page.read_text("utf-8")
    current = re.sub(r"(?s)(```output\n).*?```", lambda m: f"{m[1]}{next(outputs)}```", text)
    if os.environ.get("EXPECTTEST_ACCEPT"):
        page.write_text(text := current, "utf-8")
    assert text == current


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([\w./-]+)", page.read_text("utf-8"))
    ]
    assert links and not [link for page, link in links if not (page.parent / link).exists()]


def test_the_table_of_rules_is_current():
    page = ROOT / "docs/rules.md"
    current = f"{page.read_text('utf-8').partition('| Rule |')[0]}{rules_table()}\n"
    if os.environ.get("EXPECTTEST_ACCEPT"):
        page.write_text(current, "utf-8")
    assert page.read_text("utf-8") == current


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_the_pattern_in_the_table_is_one_that_the_rule_takes(rule, no_row_kernels, graphs):
    names = {
        name: getattr(torch, name)
        for name in re.findall(r"(?<![.\w])\w+(?=[(.])", rule.example)
        if hasattr(torch, name)
    }
    names |= {"F": torch.nn.functional, "__name__": __name__}
    body = f"{rule.example}; return out" if " = " in rule.example else f"return {rule.example}"
    exec(f"def fn(x, y, mask, weights, labels):\n    out = x.clone(); {body}", names)
    size = 1024 if rule.family == "rows" else 4
    x, y, weights = torch.rand(3, size, size)
    fn, record = rewritten(names["fn"], chunk_mb=1)
    inputs = (x.requires_grad_(), y.requires_grad_(), x > 0.5, weights, torch.arange(size))
    fn(*inputs)
    if rule.name == "rows.defer":  # The backend applies it, before the graph is rewritten.
        record.rewrites += fusepass.explain(names["fn"], {"fusepass.chunk_mb": 1})(*inputs).rewrites
    assert rule.name in record.rules | {m.rule for m in record.misses if m.rule == "where.returned"}


def test_the_readme_shows_what_the_watch_prints():
    shown = re.search(
        r"(?s)```console\n\$ fusepass (.*?)\n...\n(.*?)```", PAGES[0].read_text("utf-8")
    )
    assert shown[2] in python(COMMAND, *shown[1].split(), cwd=ROOT, status=1).stderr


def test_the_readme_shows_the_memory_of_a_step():
    shown = re.findall(r"loss (\S+), peak (\d+) MB", PAGES[0].read_text("utf-8"))[1]
    printed = python(COMMAND, "run", "examples/step_memory.py", cwd=ROOT).stdout
    loss, peak = re.search(r"loss (\S+), peak (\d+) MB", printed).groups()
    # The matmul that wins on this machine has a workspace of its own.
    assert loss == shown[0] and int(peak) < 1.5 * int(shown[1])


@pytest.mark.long
def test_the_example_on_two_ranks_prints_what_the_manual_shows():
    page = (ROOT / "docs/ranks.md").read_text("utf-8")
    command, shown = re.search(r"(?s)```console\n\$ torchrun (.*?)\n(.*?)```", page).groups()
    env = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    assert (
        python("-m", "torch.distributed.run", *command.split(), cwd=ROOT, env=env).stdout == shown
    )
