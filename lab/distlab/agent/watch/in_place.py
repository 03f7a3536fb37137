"""Followers for the tracer, which learn what a thread does to a file that was opened for appending or for update."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable

from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.agent.process.tracer import Follower, Syscall
from distlab.agent.watch.locks import LockWatch
from distlab.agent.watch.open_files import OpenFile, OpenFiles
from distlab.protocol.events import FileChanged

# Following stops the thread at every call. So it ends after so many calls that leave the file alone, or so many in all.
_IDLE_CALLS_FOLLOWED = 300
_CALLS_FOLLOWED = 20_000
_LOOK_AGAIN_S = 0.1
_WRITES_AT_AN_OFFSET = ("pwrite64", "pwritev", "pwritev2")
_WRITES = ("write", "writev", "sendfile", "copy_file_range", *_WRITES_AT_AN_OFFSET)


def _descriptor(call: Syscall) -> int:
    return call.integer({"mmap": 4, "copy_file_range": 2}.get(call.name, 0))


def _is_a_copy(call: Syscall) -> bool:
    """A shell moves a descriptor to standard output, and writes through that."""
    return call.name in ("dup", "dup2", "dup3") or (call.name == "fcntl" and call.integer(1) in (0, 1030))


def _position(task: int, fd: int) -> int | None:
    try:
        with open(f"/proc/{task}/fdinfo/{fd}") as file:
            return int(file.readline().split()[1])
    except (OSError, IndexError):
        return None


class Updates(Follower):
    """What it does not see, `OpenFiles` finds by comparing the contents."""

    def __init__(self, fd: int, file: OpenFile, files: OpenFiles, locks: LockWatch, is_opener: bool = True) -> None:
        self._fd = fd
        self._file = file
        self._files = files
        self._locks = locks
        self._is_opener = is_opener
        self._is_reachable_otherwise = False
        self._calls = 0
        self._last_call = _IDLE_CALLS_FOLLOWED

    def for_a_child(self) -> Follower:
        self._is_reachable_otherwise = True
        return Updates(self._fd, self._file, self._files, self._locks, is_opener=False)

    def follow(self, call: Syscall, result: int) -> bool:
        self._calls += 1
        if result >= 0 and call.name and _descriptor(call) == self._fd and self._files.is_open(self._file):
            if call.name == "close":
                if self._is_opener and not self._is_reachable_otherwise:
                    self._files.close(self._file)
                return False
            self._observe(call, result)
        if self._calls >= self._last_call and self._is_opener:
            self._file.is_partly_seen = True
        return self._calls < self._last_call and self._files.is_open(self._file)

    def _observe(self, call: Syscall, result: int) -> None:
        if call.name == "mmap":
            self._is_reachable_otherwise |= bool(call.integer(3) & mmap.MAP_SHARED)
            self._file.locks.update(self._locks.held_at(call))
        elif call.name in ("read", "readv", "pread64"):
            self._file.has_read |= result > 0
        elif _is_a_copy(call):
            self._is_reachable_otherwise = True
        elif call.name in ("ftruncate", "fallocate") or (call.name in _WRITES and result):
            self._wrote(call, result)

    def _wrote(self, call: Syscall, size: int) -> None:
        # Another thread may have closed the file, and its number may be another's by now.
        if kernel.link_target(f"/proc/{call.thread.tid}/fd/{self._fd}") != self._file.opening.path:
            return
        self._last_call = min(self._calls + _IDLE_CALLS_FOLLOWED, _CALLS_FOLLOWED)
        write = self._file.opening.copy()
        write.time, write.process, write.locks = call.time, call.process.id, self._locks.held_at(call)
        if call.name in _WRITES and (end := self._end_of(call, size)) is not None:
            write.ranges = [[end - size, end]]
        elif call.name == "ftruncate" and call.arguments[1] == 0:
            write.how = "overwrite"
        self._files.wrote(write, call.process)

    def _end_of(self, call: Syscall, size: int) -> int | None:
        if call.name in _WRITES_AT_AN_OFFSET and call.arguments[3] < 1 << 63:
            return call.arguments[3] + size
        if call.name == "copy_file_range" and call.arguments[3]:
            return int.from_bytes(call.process.read(call.arguments[3], 8), "little")
        return _position(call.thread.tid, self._fd)


class Appends(Follower):
    """Emits the event at the first append. One that it does not see still moves the descriptor's position."""

    def __init__(
        self, fd: int, pid: int, event: FileChanged, loop: Loop, locks: LockWatch, emit: Callable[[FileChanged], None]
    ) -> None:
        self._fd = fd
        self._pid = pid
        self._event = event
        self._loop = loop
        self._locks = locks
        self._emit = emit
        self._calls = 0
        self._position = 0
        self._size = event.size
        self.is_settled = False

    def before(self, call: Syscall) -> None:
        if call.name == "close" and call.integer(0) == self._fd:
            self.look()
            self.is_settled = True

    def follow(self, call: Syscall, result: int) -> bool:
        self._calls += 1
        if result >= 0 and call.name and _descriptor(call) == self._fd and not self.is_settled:
            if call.name in ("lseek", "read"):
                self._position = _position(self._pid, self._fd) or 0
            elif call.name in (*_WRITES, "ftruncate") or _is_a_copy(call):
                self._event.time, self._event.locks = call.time, self._locks.held_at(call)
                if call.name == "ftruncate" and call.arguments[1] == 0:
                    self._event.how = "overwrite"
                self._settle()
        if self._calls == _IDLE_CALLS_FOLLOWED:
            self._keep_looking()
        return not self.is_settled and self._calls < _IDLE_CALLS_FOLLOWED

    def _keep_looking(self) -> None:
        self.look()
        if not self.is_settled:
            self._loop.later(_LOOK_AGAIN_S, self._keep_looking)

    def look(self) -> None:
        if self.is_settled:
            return
        is_open = kernel.link_target(f"/proc/{self._pid}/fd/{self._fd}") == self._event.path
        try:
            size = os.stat(self._event.path).st_size
        except OSError:
            size = self._size
        # Once it is closed, what was added since the last look may be its own.
        if size != self._size and not (is_open and _position(self._pid, self._fd) == self._position):
            self._settle()
        self._size = size
        self.is_settled |= not is_open

    def _settle(self) -> None:
        self.is_settled = True
        self._emit(self._event)
