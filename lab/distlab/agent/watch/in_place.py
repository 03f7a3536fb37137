"""Learns what a thread does to a file that it opened for appending or for update."""

from __future__ import annotations

import mmap
from collections.abc import Callable

from distlab.agent.process.table import NodeProcess
from distlab.agent.process.tracer import Syscall
from distlab.protocol.events import FileChanged

# Following stops the thread at every call. So it ends after so many calls that leave the file alone, or so many in all.
_IDLE_CALLS_FOLLOWED = 300
_CALLS_FOLLOWED = 20_000


class InPlaceWrites:
    """A follower for the tracer. It emits the event unless the file is closed untouched."""

    def __init__(
        self,
        fd: int,
        event: FileChanged,
        held_locks: Callable[[NodeProcess], list[str]],
        emit: Callable[[FileChanged], None],
    ) -> None:
        self._fd = fd
        self._event = event
        self._held_locks = held_locks
        self._emit = emit
        self._calls = 0
        self._last_call = _IDLE_CALLS_FOLLOWED
        self._has_written = False
        self._may_be_copied = False

    def __call__(self, call: Syscall | None, result: int) -> bool:
        self._calls += 1
        is_closed = call is not None and call.name == "close" and call.integer(0) == self._fd
        if call is not None and result >= 0:
            self._observe(call, result)
        is_settled = self._has_written and self._event.how == "append"
        if call is not None and self._calls < self._last_call and not is_closed and not is_settled:
            return True
        self._event.is_partly_seen = self._event.how == "update" and self._calls >= self._last_call and not is_closed
        if self._has_written or self._may_be_copied or not is_closed:
            self._emit(self._event)
        return False

    def _observe(self, call: Syscall, result: int) -> None:
        if call.name == "mmap":
            is_writable = call.integer(2) & mmap.PROT_WRITE and call.integer(3) & mmap.MAP_SHARED
            if call.integer(4) == self._fd and is_writable:
                self._wrote(call)
        elif call.integer(2 if call.name == "copy_file_range" else 0) != self._fd:
            return
        elif call.name in ("pwrite64", "pwritev", "pwritev2"):
            self._wrote(call, call.arguments[3], result)
        elif call.name in ("write", "writev"):
            self._wrote(call, self._position(call) - result, result)
        elif call.name in ("ftruncate", "sendfile", "copy_file_range", "fallocate"):
            if call.name == "ftruncate" and call.arguments[1] == 0:
                self._event.how = "overwrite"
            self._wrote(call)
        elif call.name in ("dup", "dup2", "dup3") or (call.name == "fcntl" and call.integer(1) in (0, 1030)):
            # A shell moves the descriptor to standard output, and writes through that.
            self._may_be_copied = True

    def _position(self, call: Syscall) -> int:
        try:
            with open(f"/proc/{call.thread.tid}/fdinfo/{self._fd}") as file:
                return int(file.readline().split()[1])
        except OSError:
            return 0

    def _wrote(self, call: Syscall, start: int = 0, size: int = 0) -> None:
        self._last_call = min(self._calls + _IDLE_CALLS_FOLLOWED, _CALLS_FOLLOWED)
        if not self._has_written:
            self._has_written = True
            self._event.locks = self._held_locks(call.process)
        if size:
            ranges = self._event.ranges
            if ranges and ranges[-1][1] == start:
                ranges[-1][1] += size
            else:
                ranges.append([start, start + size])
