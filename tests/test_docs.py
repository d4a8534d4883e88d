"""The manual's examples print what it shows, its links lead somewhere, its rules are current."""

import os
import re

import pytest
import torch
from helpers import ROOT, python

from fusepass.cli import rules_table

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    blocks = re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))
    return [block for block in blocks if hasattr(torch.jit, "script") or ".jit." not in block]


@pytest.mark.parametrize("page", filter(examples, PAGES[1:]), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\nprint(end='\\f')\n".join(examples(page)))
    printed = python(script, cwd=tmp_path).stdout.replace(f"{tmp_path}{os.sep}", "").split("\f")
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
        for link in re.findall(r"\]\(([\w./]+)", page.read_text("utf-8"))
    ]
    assert links and not [link for page, link in links if not (page.parent / link).exists()]


def test_the_table_of_rules_is_current():
    page = ROOT / "docs/rules.md"
    current = f"{page.read_text('utf-8').partition('| Rule |')[0]}{rules_table()}\n"
    if os.environ.get("EXPECTTEST_ACCEPT"):
        page.write_text(current, "utf-8")
    assert page.read_text("utf-8") == current
