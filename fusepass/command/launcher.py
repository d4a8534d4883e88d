"""`fusepass run`: any command, with fusepass installed in each Python that it starts."""

import json
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from fusepass.command import job, supervisor
from fusepass.reporting import text
from fusepass.reporting.report import Report

_NOTHING_COMPILED = (
    "nothing was compiled. If the program never calls torch.compile, name a function with "
    "--compile MODULE:FUNCTION. If it sets PYTHONPATH for its children, it must keep what was there"
)
_WATCH_FOUND_NOTHING = "the watch saw no NaN or inf reach a weight, a statistic or a model's output"
_NOTHING_WATCHED = "warning: nothing was watched, as no Python that we reached imported torch"


class UsageError(Exception):
    """A mistake on the command line. It is shown as one line, with no traceback."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


def resolved(command: list[str]) -> list[str]:
    """Adds an interpreter to a file that cannot run by itself: bash for `.sh`, else Python."""
    path, program = Path(command[0]), shutil.which(command[0])
    if path.suffix == ".py" and not path.exists() and program is None:
        raise UsageError(f"no such script: {path}")
    if path.is_file() and path.suffix == ".sh" and not os.access(path, os.X_OK):
        return ["bash", *command]
    if path.is_file() and path.suffix != ".py" and program is None and os.access(path, os.X_OK):
        return [str(path.absolute()), *command[1:]]
    if (path.is_file() and path.suffix == ".py") or (program is None and path.exists()):
        return [sys.executable, *command]
    # An environment that was never activated still has its torchrun beside its Python.
    program = program or shutil.which(command[0], path=os.path.dirname(sys.executable))
    if program is None:
        raise UsageError(f"command not found: {command[0]}", 127)
    return [program, *command[1:]]


def launch(
    command: list[str],
    targets: list[str],
    watch: str | None,
    fail_on: str | None,
    verbose: bool,
    report_path: Path | None,
) -> int:
    shown: list[str] = []
    with tempfile.TemporaryDirectory(prefix="fusepass", ignore_cleanup_errors=True) as folder:

        def read_report() -> Report:
            """Someone who only watches uncompiled code need not hear that it is not compiled."""
            report = job.read_report(Path(folder))
            if watch and not report.graphs and fail_on != "risk":
                misses = [miss for miss in report.misses if miss.rule != text.UNCOMPILED_LOSS]
                return replace(report, misses=misses)
            return report

        def summarise() -> None:
            report = read_report()
            problems = job.target_warnings(Path(folder), targets)
            if not report.graphs and not watch:
                problems.append(_NOTHING_COMPILED)
            parts = [f"fusepass: warning: {problem}" for problem in problems]
            if report.graphs or report.misses or report.origins:
                parts.insert(0, f"\nfusepass report\n\n{text.render(report, verbose, verbose)}")
            if watch and not report.origins:
                was_on = Path(folder, job.WATCHED).exists()
                parts.append(f"fusepass: {_WATCH_FOUND_NOTHING if was_on else _NOTHING_WATCHED}")
            summary = "\n".join(parts)
            if report_path:
                report_path.write_text(report.to_json(), "utf-8")
            if summary not in shown:
                shown.append(summary)
                print(summary, file=sys.stderr, flush=True)

        environment = os.environ | {job.FOLDER: folder} | ({job.WATCH: watch} if watch else {})
        environment[job.TARGETS] = json.dumps(targets) if targets else ""
        environment["PYTHONPATH"] = job.with_startup(environment.get("PYTHONPATH"))
        try:
            status = supervisor.run(command, environment, summarise)
        except OSError as error:
            raise UsageError(f"cannot run {command[0]}: {error.strerror}", 126) from error
        summarise()
        report = read_report()
        found = text.risks(report, verbose) if fail_on == "risk" else report.origins
        if status == 0 and fail_on and found:
            places = ", ".join(dict.fromkeys(map(text.place, found)))
            print(f"fusepass: failed by --fail-on {fail_on}: {places}", file=sys.stderr)
        if status == 0 and ((fail_on and found) or Path(folder, job.FAILED_AT_EXIT).exists()):
            status = 1
    if status < 0:
        supervisor.die_of(-status)
    return status
