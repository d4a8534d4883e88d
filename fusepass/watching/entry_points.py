"""fusepass.watch(), and the same for a whole process."""

import atexit
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fusepass.nonfinite.watch import NonFiniteError
from fusepass.watching.interception import Session


def watch(mode: str = "raise") -> Any:
    """A `with` block, or a decorator, that names the line where a NaN or inf was born, in code that
    is compiled or not. "raise" raises NonFiniteError before an optimizer applies it, and "warn"
    warns once for each line.
    """
    if mode not in ("raise", "warn"):
        raise ValueError(f"fusepass.watch: mode must be 'raise' or 'warn', got {mode!r}")
    return _watching(mode)


@contextmanager
def _watching(mode: str) -> Iterator[None]:
    if outer := Session.current():
        outer_mode, outer.watcher.verdicts.mode = outer.watcher.verdicts.mode, mode
        try:
            with _checked_at_its_end(outer):
                yield
        finally:
            outer.watcher.verdicts.mode = outer_mode
        return
    session = Session(mode)
    with session.running(), _checked_at_its_end(session):
        yield


@contextmanager
def _checked_at_its_end(session: Session) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        session.look(session.watcher.after_an_error, error)
        raise
    session.look(session.watcher.at_the_end)


def watch_this_process(mode: str, on_late_failure: Callable[[], None]) -> None:
    """A failure that shows only as Python exits cannot set the exit status, and so calls back."""
    if Session.current():
        return
    session, stack, show = Session(mode), ExitStack(), sys.excepthook
    stack.enter_context(session.running())
    has_raised = False

    def late(method: Callable[..., None], *args: Any) -> None:
        try:
            session.look(method, *args)
        except NonFiniteError as error:
            print(f"fusepass: {error}", file=sys.stderr)
            on_late_failure()

    def on_error(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        nonlocal has_raised
        has_raised = True
        show(kind, error, traceback)
        late(session.watcher.after_an_error, error)

    def on_exit() -> None:
        with stack:
            if not has_raised:
                late(session.watcher.at_the_end)

    sys.excepthook = on_error
    atexit.register(on_exit)
