"""Runs a command so that its exit status, its signals and its streams stay its own."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FrameType

_PASSED_ON = "SIGTERM SIGINT SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM".split()
_PR_SET_PDEATHSIG = 1
_GRACE = 2.0  # seconds after SIGTERM before the command counts as stuck
_PROBE_WAIT = 0.2  # seconds within which a signal to the whole job reaches the probe too


def _start_probe() -> subprocess.Popen[bytes]:
    """An idle process that dies if a signal goes to the whole job, as from a terminal or a
    scheduler. The command then has the signal already, and must not get it from us again.
    """
    return subprocess.Popen(
        [sys.executable, "-IS", "-c", "input()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _kill_with_parent() -> Callable[[], None] | None:
    """SIGKILL cannot be passed on, so on Linux the child asks the kernel to send it."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def ask() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:  # we were killed before it asked
            os.kill(os.getpid(), signal.SIGKILL)

    return ask


def run(
    command: list[str], environment: Mapping[str, str], on_slow_exit: Callable[[], None]
) -> int:
    """Returns the exit status, which is negative after a signal. If the command outlasts SIGTERM,
    `on_slow_exit` is called, since a SIGKILL may follow and leave no time for a report.
    """
    received: list[int] = []

    def receive(number: int, _: FrameType | None) -> None:
        received.append(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    numbers = [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN]  # as under nohup
    before = {number: signal.signal(number, receive) for number in numbers}
    probe, deadline = _start_probe(), None
    try:
        child = subprocess.Popen(
            command, env=environment, close_fds=False, preexec_fn=_kill_with_parent()
        )
        while child.poll() is None:
            time.sleep(0.05)
            if received:
                with suppress(subprocess.TimeoutExpired):
                    probe.wait(_PROBE_WAIT)
                child_has_it = probe.returncode is not None and _shares_our_group(child)
                if probe.returncode is not None:
                    probe.communicate()
                    probe = _start_probe()
                while received:
                    if (number := received.pop(0)) == signal.SIGTERM:
                        deadline = time.monotonic() + _GRACE
                    if not child_has_it:
                        child.send_signal(number)
            if deadline and time.monotonic() > deadline:
                deadline = None
                on_slow_exit()
        return child.returncode
    finally:
        probe.communicate()
        for number, handler in before.items():
            signal.signal(number, handler)


def _shares_our_group(child: subprocess.Popen[bytes]) -> bool:
    with suppress(AttributeError, ProcessLookupError):
        return os.getpgid(child.pid) == os.getpgrp()
    return True


def die_of(number: int) -> None:
    with suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
