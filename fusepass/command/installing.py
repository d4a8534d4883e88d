"""fusepass.install(): fusepass wherever Inductor would be used, here and in child processes."""

import os
from pathlib import Path
from typing import Any

from fusepass._torch import dynamo
from fusepass._torch.patching import Original, Patch
from fusepass.command import job
from fusepass.compiler import backend
from fusepass.engine import mask_capture
from fusepass.options import PREFIX

_STARTUP = str(Path(__file__).with_name("startup"))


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


def with_startup(path: str | None) -> str:
    """A PYTHONPATH under which Python installs fusepass when it first compiles."""
    entries = path.split(os.pathsep) if path else []
    return os.pathsep.join([_STARTUP, *(entry for entry in entries if entry != _STARTUP)])


def install() -> None:
    """Make fusepass the backend wherever Inductor would be used, by default or by name, in this
    process and its children. Other backends are left alone, and a second call does nothing.
    """
    os.environ["PYTHONPATH"] = with_startup(os.environ.get("PYTHONPATH"))
    if not INSTALL.is_tried and INSTALL.install():
        dynamo.register_as("inductor", backend.prepared)
        mask_capture.in_place_of_inductor.append(backend)
        job.join()
