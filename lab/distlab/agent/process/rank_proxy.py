"""Runs a command for a process that stands in for it, as torchrun's child does for a warm rank."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable
from typing import Any

from distlab.agent.loop import Loop
from distlab.agent.process.table import NodeProcess


def connect(loop: Loop, fd: int, real: NodeProcess, pass_on: Callable[[int], object]) -> None:
    """The stand-in's signals go to `pass_on`, and the real process's exit status comes back."""

    def on_signals() -> None:
        try:
            numbers: Any = os.read(fd, 64)
        except BlockingIOError:
            return
        except OSError:
            numbers = b""
        if not numbers:
            loop.forget(fd)
        for number in numbers or [signal.SIGKILL]:
            pass_on(number)

    def on_exit(status: int | None) -> None:
        loop.forget(fd)
        with contextlib.suppress(OSError):
            os.write(fd, str(status or 0).encode())
        os.close(fd)

    os.set_blocking(fd, False)
    loop.watch(fd, on_signals)
    real.on_exit.append(on_exit)
