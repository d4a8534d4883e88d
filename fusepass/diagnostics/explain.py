"""fusepass.explain: compile once on the side, and report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from fusepass._torch import dynamo, inductor
from fusepass.compiler import Backend
from fusepass.diagnostics import state
from fusepass.diagnostics.recording import Recorder
from fusepass.engine.settings import split_options
from fusepass.nonfinite.watch import NonFiniteError
from fusepass.options import Given
from fusepass.reporting.report import Report

Function = Callable[..., Any]


def check_arguments(caller: str, fn: Any, options: Given) -> None:
    if not callable(fn):
        raise TypeError(f"{caller}: fn must be a function or an nn.Module, got {type(fn).__name__}")
    inductor.checked_options(None, split_options(options)[1])


@contextmanager
def compiled_aside(fn: Function, options: Given, recorder: Recorder) -> Iterator[Function]:
    """A compile that neither uses nor disturbs the user's own."""
    with dynamo.side_compile():
        yield torch.compile(
            dynamo.uncompiled(fn), backend=Backend(recorder), options=dict(options or {})
        )


def explain(fn: Function, options: Given = None) -> Callable[..., Report]:
    """explain(fn)(*args, **kwargs) calls fn once under fusepass and returns a Report.

    `options` are those of torch.compile. Tensors, gradients and random state are left as they were.
    """
    check_arguments("fusepass.explain", fn, options)

    def run(*args: Any, **kwargs: Any) -> Report:
        recorder = Recorder(wants_code=True)
        with state.preserved(fn, args, kwargs), compiled_aside(fn, options, recorder) as compiled:
            args, kwargs, _ = state.stand_ins(args, kwargs)
            with suppress(NonFiniteError):  # it is in the report
                compiled(*args, **kwargs)
        return recorder.report()

    return run
