"""Passes a rank's output on to the launcher that was reading it, and never waits for that launcher."""

from __future__ import annotations

import os
from collections.abc import Callable

from distlab.agent.loop import Loop

# A line that is printed in pieces goes on whole, and the lab hears it from the rank before it does from the launcher.
_GATHERING_S = 0.01


class OutputCopy:
    """It closes once all who hold it have let go and everything is written."""

    def __init__(self, loop: Loop, fd: int, on_close: Callable[[], object]) -> None:
        self._loop = loop
        self._fd = fd
        self._on_close = on_close
        self._unsent = bytearray()
        self._holders = 0

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._unsent:
            self._flush()

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._loop.later(_GATHERING_S, self._flush)
        self._unsent += data

    def _flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: os.write(self._fd, self._unsent)]
        except BlockingIOError:
            self._loop.later(0.002, self._flush)
            return
        except OSError:
            self._unsent.clear()
        if not self._holders:
            os.close(self._fd)
            self._on_close()
