"""For `fusepass run` alone: whoever asks torch.compile for Inductor gets our backend."""

from collections.abc import Callable
from typing import Any

from fusepass._torch.patching import Patch


def inductor_to(backend: Any) -> None:
    def compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("backend") in (None, "inductor"):
            kwargs["backend"] = backend
        return original(*args, **kwargs)

    # Module.compile and torch.compiler.compile both look torch.compile up when called.
    Patch("redirected torch.compile", {"torch:compile": compile}).install()
