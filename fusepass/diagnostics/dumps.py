"""Writes each graph, its kernels and one index.html into a folder of this process's own."""

import os
import re
from pathlib import Path

from fusepass.diagnostics.recording import Recorder
from fusepass.diagnostics.splits import Boundary
from fusepass.listeners import Compiled
from fusepass.log import warn_once
from fusepass.nonfinite import repro
from fusepass.nonfinite.replay import Call, Tangents
from fusepass.options import Options
from fusepass.reporting import page
from fusepass.reporting.findings import GraphRecord, Origin
from fusepass.reporting.report import report_of

_dumpers: dict[tuple[str, int], "Dumper"] = {}


def dumper_for(options: Options) -> "Dumper | None":
    if options.dump_dir is None:
        return None
    key = (os.path.abspath(options.dump_dir), os.getpid())
    if key not in _dumpers:
        _dumpers[key] = Dumper(Path(key[0]))
    return _dumpers[key]


class Dumper(Recorder):
    def __init__(self, root: Path) -> None:
        super().__init__(wants_code=True)
        self._root = root
        self.folder: Path | None = None

    def add(self, record: GraphRecord, boundary: Boundary, compiled: Compiled) -> Compiled:
        watched = super().add(record, boundary, compiled)
        stem = _stem(len(self.records) - 1, record)
        breaks = [record.graph_break] if record.graph_break else []
        files = {
            f"{stem}_before.py": record.before,
            f"{stem}_after.py": record.after,
            f"{stem}.diff": page.diff(record),
            f"{stem}.json": report_of([record], [], breaks).to_json(),
        }
        files |= {page.kernel_file(stem, i, k): k.source for i, k in enumerate(record.kernels)}
        self._write(files)
        return watched

    def add_origin(self, origin: Origin, call: Call | None, tangents: Tangents) -> None:
        count = len(self.origins)
        super().add_origin(origin, call, tangents)
        if call and self.folder and len(self.origins) > count:
            try:
                repro.write(self.folder / f"nonfinite{count}", origin, call, tangents)
            except (OSError, RuntimeError) as error:
                warn_once(f"dump {self._root}", f"cannot save the failing step: {error}")

    def changed(self) -> None:
        self._write({})

    def _write(self, files: dict[str, str]) -> None:
        report = self.report()
        records = {_stem(index, record): record for index, record in enumerate(self.records)}
        summaries = {"report.json": report.to_json(), "index.html": page.document(report, records)}
        try:
            self.folder = self.folder or _claim_folder(self._root)
            self.folder.mkdir(parents=True, exist_ok=True)
            for name, content in (files | summaries).items():
                (self.folder / name).write_text(content, "utf-8", "backslashreplace")
        except (OSError, ValueError) as error:
            warn_once(f"dump {self._root}", f"cannot write dumps to {self._root}: {error}")


def _stem(index: int, record: GraphRecord) -> str:
    name = record.name.replace("torch_dynamo_resume_in_", "")
    return f"{index:02d}_{re.sub(r'[^A-Za-z0-9_]', '', name).strip('_')[:24] or 'graph'}"


def _claim_folder(root: Path) -> Path:
    """Creating a file or folder is atomic, so no two processes get the same place.

    The first process to come writes into the root itself. Later ones, and ranks, get a subfolder.
    """
    root.mkdir(parents=True, exist_ok=True)
    rank = os.environ.get("RANK", "")
    if not rank.isdigit() and not any(root.iterdir()):
        try:
            (root / "index.html").touch(exist_ok=False)
            return root
        except FileExistsError:
            pass
    run = 1
    while True:
        folder = root / (f"run{run}_rank{rank}" if rank.isdigit() else f"run{run}")
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            run += 1
