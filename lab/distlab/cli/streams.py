"""Standard streams that are closed, full or have lost their reader must not end a run."""

from __future__ import annotations

import errno
import io
import os
import sys
from typing import Any


class _Outlet(io.FileIO):
    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # A reader that left, such as `head` or a terminal that was closed, wanted no more.
            if error.errno not in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
                self.error = error
            return len(data)


class Streams:
    def __init__(self) -> None:
        # Otherwise the next file that is opened would get the number, and with it what is printed.
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(fd, True)
        os.close(fd)
        self._out = _Outlet(1, "w", closefd=False)
        sys.stdin = sys.stdin or io.TextIOWrapper(io.FileIO(0, closefd=False))
        sys.stdout = _as_text(self._out, sys.stdout)
        sys.stderr = _as_text(_Outlet(2, "w", closefd=False), sys.stderr)

    def finish(self) -> OSError | None:
        """Why some of the output was lost, if it was."""
        sys.stdout.flush()
        return self._out.error


def _as_text(outlet: _Outlet, like: Any) -> io.TextIOWrapper:
    encoding = like.encoding if like else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(outlet), encoding, "backslashreplace", line_buffering=True)
