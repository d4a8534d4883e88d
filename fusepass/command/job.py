"""What the processes of one `fusepass run` share: variables, and a folder for their findings."""

import os
from contextlib import suppress
from pathlib import Path

from fusepass.reporting.report import Report, of_job

FOLDER, TARGETS, WATCH = "FUSEPASS_JOB", "FUSEPASS_JOB_TARGETS", "FUSEPASS_JOB_WATCH"
# Files in the folder. A process leaves the second if a NaN showed too late for its exit status.
WATCHED, FAILED_AT_EXIT = "watched", "failed"
_STARTUP = str(Path(__file__).with_name("startup"))
# The events that a `--compile` target goes through, in order, and what the lack of each means.
_TARGET_EVENTS = {
    "imported": "its module was never imported",
    "found": "its module has no such function",
    "called": "it was never called",
}


def with_startup(path: str | None) -> str:
    """A PYTHONPATH under which Python installs fusepass when it first compiles."""
    entries = path.split(os.pathsep) if path else []
    return os.pathsep.join([_STARTUP, *(entry for entry in entries if entry != _STARTUP)])


def write_report(folder: Path, rank: int | None, report: Report) -> None:
    """Replaces this process's file in one step, since the launcher may read it at any time."""
    path = folder / f"{os.getpid()}_{rank}.json"
    path.with_suffix(".part").write_text(report.to_json(), "utf-8")
    path.with_suffix(".part").replace(path)


def note(folder: str, event: str) -> None:
    with suppress(OSError):  # as on another machine
        Path(folder, event).touch()


def read_report(folder: Path) -> Report:
    reports = []
    for path in sorted(folder.glob("*.json")):
        rank = path.stem.partition("_")[2]
        report = Report.from_json(path.read_text("utf-8"))
        reports.append((int(rank) if rank.isdigit() else None, report))
    return of_job(reports)


def target_warnings(folder: Path, targets: list[str]) -> list[str]:
    found = []
    for index, target in enumerate(targets):
        for event, problem in _TARGET_EVENTS.items():
            if not (folder / f"{index}.{event}").exists():
                found.append(f"--compile {target} did nothing: {problem}")
                break
    return found
