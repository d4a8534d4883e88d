"""Each fix that a report offers is run: it is finite, and the same wherever the old line was."""

import linecache

import pytest
import torch
from helpers import INF, evaluate, is_finite, rewritten

from fusepass import Report
from fusepass.reporting import by_hand

ZEROS = torch.tensor([[0.0, 0.5, 1.0], [0.25, 0.0, 0.75]])
WIDE = torch.tensor([[-200.0, 0.5, 200.0], [1.0, 2.0, 3.0]])
MASKED = torch.tensor([[-INF, 0.5, 1.0], [1.0, 2.0, 3.0]])
ROOTS = ["sqrt", "rsqrt", "log", "log2", "log10"]
LINES = [
    *(
        (ZEROS, line)
        for line in [
            "-(probs * torch.log(other)).sum()",
            "other.log() * probs",
            "probs * (probs / other).log()",
            "probs * torch.where(probs == 0, 0, other.log())",
            "(probs * other).square().sum(0, keepdim=True).mul(other).sqrt()",
            "squares = probs.square(); squares ** 0.5 / other.size(0) ** 0.5",
            "torch.sqrt(probs) / probs.size(-1) ** 0.5",
            "b = 0.5; probs * probs.log() + b * torch.log(b / (other + 1))",
            "b = 0.1; torch.where(probs > 0, probs.log(), 0) + torch.where(other>0, other / b, 0)",
            "probs.pow(0.5)",
            *(f"torch.{f}(probs)" for f in ("acos", "asin", "arccos", "arcsin")),
            *(f"torch.where(probs > 0, probs.{f}(), 0)" for f in ROOTS),
            *(f"torch.where(probs > 0, other * torch.{f}(probs), 0)" for f in ROOTS),
            "torch.where(probs > 0, other / probs.abs(), 0)",
            "torch.log(1 + probs)",
            "probs.exp() - 1",
        ]
    ),
    *(
        (WIDE, line)
        for line in [
            "torch.where(probs < 9, probs.exp(), 0)",
            "torch.where(probs < 9, other * probs.exp(), 0)",
            "probs.exp() / probs.exp().sum(-1, keepdim=True)",
            "e = torch.exp(probs); e / e.sum(dim=1, keepdim=True)",
            "probs.exp().sum(dim=-1).log()",
            "torch.log(F.softmax(probs, dim=-1))",
            "s = torch.sigmoid(probs); s.log() + torch.log(1 - s)",
            "torch.log1p(-probs.sigmoid())",
            "F = 2; torch.log(probs.exp() + 1) * F",
            "probs.exp().log1p()",
            "probs.exp() / (1 + probs.exp())",
            "1 / (1 + torch.exp(-probs))",
            "torch.log(probs.exp() + other.exp())",
        ]
    ),
    (MASKED, "probs.softmax(-1) * F.log_softmax(other, dim=-1)"),
]


def function_of(statements, path):
    text = "import torch\nimport torch.nn.functional as F\ndef fn(probs, other):\n    "
    path.write_text(text + "\n    ".join(statements) + "\n")
    linecache.checkcache()
    exec(compile(path.read_text(), str(path), "exec"), names := {"__name__": __name__})
    return names["fn"]


@pytest.mark.parametrize("x, line", LINES, ids=[line for _, line in LINES])
def test_a_fix_can_be_pasted(x, line, tmp_path):
    *earlier, last = line.split("; ")
    old = function_of([*earlier, f"return {last}"], tmp_path / "old.py")
    compiled, record = rewritten(old)
    evaluate(compiled, [x, x])
    report = Report(record.rewrites, graphs=1).to_text(verbose=True)
    (fix,) = {row.partition("by hand: ")[2] for row in report.split("\n") if "by hand: " in row}
    got = evaluate(function_of([*earlier, fix], tmp_path / "new.py"), [x, x])
    assert is_finite(got), fix
    for ours, exact in zip(got, evaluate(old, [x, x], torch.float64), strict=True):
        exact = exact.float()
        torch.testing.assert_close(ours, exact.where(exact.isfinite(), ours), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "statements",
    [
        ["s = probs.sigmoid()", "probs = probs + 1", "return s.log()"],
        ["s = probs.sigmoid()", "s.add_(1)", "return s.log()"],
        ["alias = probs", "s = probs.sigmoid()", "alias -= 1", "return s.log()"],
        ["s = probs.sigmoid()", "r = F.relu(probs, inplace=True)", "return s.log()"],
        ["return torch.log(other.softmax(probs))"],
        ["return torch.log(softmax(probs, 2))"],
        ["s = probs.sigmoid()", "return [s.log() for probs in other]"],
        ["s = net.mean(probs).sigmoid()", "return s.log()"],
        ["return [x for x in probs.square().sqrt()]"],
        ["n = 3", "return probs.pow(1 / 2) / n ** 0.5"],
        ["s = model(probs).sigmoid()", "return s.log()"],
        ["return math.log(probs.sigmoid())"],
    ],
)
def test_no_fix_is_offered_that_might_mean_something_else(statements, tmp_path):
    function_of(statements, tmp_path / "old.py")
    line = 3 + len(statements)
    assert (
        by_hand.fix_for(
            str(tmp_path / "old.py"),
            line,
            ["logexp.log_sigmoid", "where.edge", "softmax.log_of_softmax"],
        )
        == ""
    )
