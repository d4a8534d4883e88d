"""fusepass.install(): fusepass wherever Inductor would be used, here and in child processes."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from fusepass._torch import dynamo
from fusepass._torch.patching import Original, Patch
from fusepass.command import job, outside
from fusepass.command.results import Results
from fusepass.compiler import backend
from fusepass.deferred.models import defer_everywhere
from fusepass.diagnostics.recording import Recorder
from fusepass.diagnostics.splits import Boundary
from fusepass.engine import mask_capture
from fusepass.engine.settings import split_options
from fusepass.listeners import Compiled, subscriptions
from fusepass.log import warn_once
from fusepass.nonfinite.wording import rank
from fusepass.options import PREFIX
from fusepass.reporting.findings import GraphRecord
from fusepass.watching.entry_points import watch_this_process

_UNREPORTED = (
    "process {} is missing from the report, as it cannot write to {}. If it runs on another "
    "machine, start `fusepass run` there, as in `srun fusepass run ...`"
)


def _compile(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Inductor's own wrapper would reject our options."""
    has_ours = any(str(key).startswith(PREFIX) for key in kwargs.get("options") or ())
    if has_ours and kwargs.get("backend") in (None, "inductor"):
        kwargs["backend"] = backend
    return original(*args, **kwargs)


def _inductor(original: Original, self: Any, model_: Any, inputs_: Any, **kwargs: Any) -> Any:
    if self.compiler_name != "inductor":
        return original(self, model_, inputs_, **kwargs)
    return backend(model_, inputs_, options=self.config | (kwargs.get("config_patches") or {}))


INSTALL = Patch(
    "install", {"torch:compile": _compile, "torch:_TorchCompileInductorWrapper.__call__": _inductor}
)


class _JobWriter(Recorder):
    """Writes findings as they are made, so that a process which is killed still reports them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(wants_code=False)
        self.folder = folder
        self.results = Results(self)

    def add(self, record: GraphRecord, boundary: Boundary, compiled: Compiled) -> Compiled:
        run = super().add(record, boundary, compiled)
        run = run if record.options.kernels else outside.counted_as_compiled(run)
        return self.results.around(run) if not record.graph_break else run

    def changed(self) -> None:
        try:
            job.write_report(self.folder, rank(), self.report())
        except OSError:
            warn_once("job", _UNREPORTED.format(os.getpid(), self.folder))


def install() -> None:
    """Make fusepass the backend wherever Inductor would be used, by default or by name, in this
    process and its children. Other backends are left alone, and a second call does nothing.
    """
    os.environ["PYTHONPATH"] = job.with_startup(os.environ.get("PYTHONPATH"))
    if not INSTALL.is_tried and INSTALL.install():
        dynamo.register_as("inductor", backend.prepared)
        mask_capture.in_place_of_inductor.append(backend)
        if folder := os.environ.get(job.FOLDER):
            writer = _JobWriter(Path(folder))
            subscriptions.append(lambda options: None if dynamo.is_side_compile() else writer)
            # The watch looks at every loss, and knows which ones the script skips.
            outside.report_to(writer, None if os.environ.get(job.WATCH) else writer.results)
            defer_everywhere(split_options(None)[0])
            if mode := os.environ.get(job.WATCH):
                watch_this_process(mode, partial(job.note, folder, job.FAILED_AT_EXIT))
                job.note(folder, job.WATCHED)
