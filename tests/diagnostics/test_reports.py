"""What a report puts first, folds and hides."""

from dataclasses import replace

from fusepass import Origin, Report
from fusepass.reporting.findings import Miss, Rewrite

LIBRARY = "/env/site-packages/models/llama.py"
REPAIR = Rewrite("xlogy.bare", "xlogy", "repair", "train.py", 7, "", "", "It was NaN.")
SEEN = replace(REPAIR, line=11, summary="It is 0.", was_needed=True)
REPORT = Report(
    [replace(REPAIR, file=LIBRARY), REPAIR, replace(REPAIR, line=9), SEEN],
    [Miss("where.branch", "where", LIBRARY, 30, "a hook is in the way")],
    graphs=1,
    origins=[Origin("z.py", 3, "div", "forward", "<b>0 / 0</b>", "<script>", step=4)],
)


def test_it_opens_with_how_things_stand():
    assert str(REPORT).split("\n")[:5] == [
        "NaN or inf born:   z.py:3",
        "Repaired:          train.py:11",
        "Guarded:           train.py:7, train.py:9, models/llama.py:7",
        "Made faster:       nothing",
        "Still at risk:     models/llama.py:30",
    ]


def test_repeats_and_libraries_are_folded_unless_it_is_verbose():
    short, long = str(REPORT), REPORT.to_text(verbose=True)
    assert short.count("It was NaN") == 1 and "also at train.py:9" in short
    assert "a hook" not in short and "2 more entries inside models" in short
    assert long.count("It was NaN") == 3 and "a hook" in long


def test_an_origin_stays_text_in_html_and_survives_json():
    page = REPORT._repr_html_()
    assert "&lt;b&gt;0 / 0" in page and "<script>" not in page
    assert Report.from_json(REPORT.to_json()) == REPORT
