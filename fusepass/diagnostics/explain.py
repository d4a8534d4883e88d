"""fusepass.explain: compile once, apart from the user's own compiles, and report."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from fusepass._torch import dynamo, inductor
from fusepass.compiler import Backend
from fusepass.diagnostics import state
from fusepass.diagnostics.recording import Recorder
from fusepass.engine.settings import split_options
from fusepass.nonfinite import wording
from fusepass.nonfinite.tape import function_site, is_bad_result
from fusepass.nonfinite.watch import NonFiniteError
from fusepass.options import Given
from fusepass.reporting.findings import Origin
from fusepass.reporting.report import Report

Function = Callable[..., Any]


def check_arguments(caller: str, fn: Any, options: Given) -> None:
    if not callable(fn):
        raise TypeError(f"{caller}: fn must be a function or an nn.Module, got {type(fn).__name__}")
    inductor.checked_options(None, split_options(options)[1])


@contextmanager
def compiled_in_isolation(fn: Function, options: Given, recorder: Recorder) -> Iterator[Function]:
    """A compile that neither uses nor disturbs the user's own."""
    with dynamo.side_compile():
        yield torch.compile(
            dynamo.uncompiled(fn), backend=Backend(recorder), options=dict(options or {})
        )


def explain(fn: Function, options: Given = None) -> Callable[..., Report]:
    """explain(fn)(*args, **kwargs) calls fn once under fusepass and returns a Report. If a result
    is NaN, it calls fn again under the watch, to name the origin.

    `options` are those of torch.compile. Tensors, gradients and random state are left as they were.
    """
    check_arguments("fusepass.explain", fn, options)

    def call(recorder: Recorder, settings: Given, args: Any, kwargs: Any) -> bool:
        """Compiles and calls fn, and returns whether its result looks wrong."""
        with (
            state.preserved(fn, args, kwargs),
            compiled_in_isolation(fn, settings, recorder) as compiled,
        ):
            args, kwargs, _ = state.detached_arguments(args, kwargs)
            with suppress(NonFiniteError):  # it is in the report
                return _looks_wrong(compiled(*args, **kwargs))
        return False

    def run(*args: Any, **kwargs: Any) -> Report:
        recorder, watched = (
            Recorder(True, evidence_bytes=math.inf),
            Recorder(False, evidence_bytes=0),
        )
        if not call(recorder, options, args, kwargs) or recorder.origins:
            return recorder.report()
        watching = {**(options or {}), "fusepass.watch": "raise", "fusepass.dump_dir": None}
        call(watched, watching, args, kwargs)
        return replace(recorder.report(), origins=watched.report().origins or [_unknown_origin(fn)])

    return run


def _looks_wrong(result: Any) -> bool:
    return any(is_bad_result(x) for _, x in state.reachable({"": result}))


def _unknown_origin(fn: Function) -> Origin:
    site = function_site("the result", fn)
    reason = "a result is not finite, and no compiled operation was found to be the cause"
    return wording.origin_at(site, "forward", reason, "call fusepass.locate on the function")
