"""`fusepass run`: any command, with fusepass installed in each Python that it starts."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from fusepass.command import job, supervisor
from fusepass.reporting import text

_NOTHING_COMPILED = (
    "nothing was compiled. If the program never calls torch.compile, name a function with "
    "--compile MODULE:FUNCTION. If it sets PYTHONPATH for its children, it must keep what was there"
)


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
    variables: dict[str, str],
    verbose: bool,
    report_path: Path | None,
) -> int:
    shown: list[str] = []
    with tempfile.TemporaryDirectory(prefix="fusepass", ignore_cleanup_errors=True) as folder:

        def summarise() -> None:
            report = job.read_report(Path(folder))
            problems = job.target_warnings(Path(folder), targets)
            if not report.graphs:
                problems.append(_NOTHING_COMPILED)
            parts = [f"fusepass: warning: {problem}" for problem in problems]
            if report.graphs or report.misses:
                parts.insert(0, f"\nfusepass report\n\n{text.render(report, verbose, verbose)}")
            summary = "\n".join(parts)
            if report_path:
                report_path.write_text(report.to_json(), "utf-8")
            if summary not in shown:
                shown.append(summary)
                print(summary, file=sys.stderr, flush=True)

        environment = os.environ | variables | {job.FOLDER: folder}
        environment[job.TARGETS] = json.dumps(targets) if targets else ""
        environment["PYTHONPATH"] = job.with_startup(environment.get("PYTHONPATH"))
        try:
            status = supervisor.run(command, environment, summarise)
        except OSError as error:
            raise UsageError(f"cannot run {command[0]}: {error.strerror}", 126) from error
        summarise()
    if status < 0:
        supervisor.die_of(-status)
    return status
