"""The folder in which each process of a job keeps its findings, written as they are made."""

import os
from pathlib import Path

from fusepass._torch import dynamo
from fusepass.command import outside
from fusepass.compiler import subscriptions
from fusepass.diagnostics.recording import Recorder
from fusepass.log import warn_once
from fusepass.nonfinite.wording import rank
from fusepass.reporting.report import Report, of_job

FOLDER, TARGETS = "FUSEPASS_JOB", "FUSEPASS_JOB_TARGETS"
_UNREPORTED = (
    "process {} is missing from the report, as it cannot write to {}. If it runs on another "
    "machine, start `fusepass run` there, as in `srun fusepass run ...`"
)


class _Writer(Recorder):
    def __init__(self, folder: Path) -> None:
        super().__init__(wants_code=False)
        self.folder = folder

    def changed(self) -> None:
        path = self.folder / f"{os.getpid()}_{rank()}.json"
        try:
            path.with_suffix(".part").write_text(self.report().to_json(), "utf-8")
            path.with_suffix(".part").replace(path)
        except OSError:
            warn_once("job", _UNREPORTED.format(os.getpid(), self.folder))


def join() -> None:
    if folder := os.environ.get(FOLDER):
        writer = _Writer(Path(folder))
        subscriptions.append(lambda options: None if dynamo.is_side_compile() else writer)
        outside.report_to(writer)


def report(folder: Path) -> Report:
    found = [(path.stem.partition("_")[2], path) for path in sorted(folder.glob("*.json"))]
    return of_job(
        [
            (int(r) if r.isdigit() else None, Report.from_json(p.read_text("utf-8")))
            for r, p in found
        ]
    )


def warnings(folder: Path, targets: list[str]) -> list[str]:
    problems = {
        "imported": "its module was never imported",
        "found": "its module has no such function",
        "called": "it was never called",
    }
    found = []
    for index, target in enumerate(targets):
        missed = [
            text for event, text in problems.items() if not (folder / f"{index}.{event}").exists()
        ]
        found += [f"--compile {target} did nothing: {text}" for text in missed[:1]]
    return found
