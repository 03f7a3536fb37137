"""Files that are open for update. Opening one is no write, so this learns which bytes then change."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from distlab.agent.loop import Loop
from distlab.agent.process.table import NodeProcess
from distlab.protocol.events import FileAltered, FileChanged

# Contents are kept to be compared, up to these sizes. Beyond them only the file's times tell of a change.
_LARGEST_COPY, _ALL_COPIES = 4 << 20, 16 << 20
_MOST_OPEN = 200
_BLOCK, _EXACT_BLOCKS = 1024, 64
# Writes that follow each other so closely are one event, which is sent after so long at the latest.
_ONE_BURST_S, _LONGEST_BURST_S = 0.005, 0.1


class OpenFile:
    def __init__(self, process: NodeProcess, opening: FileChanged, link: str, room: int) -> None:
        self.process = process
        self.opening = opening
        self.has_read = False
        self.is_partly_seen = False
        self.locks: set[str] = set()
        """All under which its process was seen to write."""
        self.seen: list[list[int]] = []
        # A descriptor of the agent's own, since a copy of the process's would keep its locks alive.
        self._fd = os.open(link, os.O_RDONLY | os.O_NONBLOCK)
        self._status = os.fstat(self._fd)
        is_small = self._status.st_size <= min(room, _LARGEST_COPY)
        self.copy = os.pread(self._fd, self._status.st_size, 0) if is_small else None

    def held_data(self, start: int, end: int) -> bool:
        """Whether some bytes were more than a filler, such as zeros or NaNs, when the file was opened."""
        old = (self.copy or b"")[start:end]
        if self.copy is None or not old.strip(b"\0"):
            return False
        # One short value is a filler only if its neighbour is the same.
        spans = [old] if len(old) >= 16 else [self.copy[max(0, start - 8) : end], self.copy[start : end + 8]]
        return not any(len(span) > size and span[size:] == span[:-size] for span in spans for size in (1, 2, 4, 8))

    def close(self) -> list[list[int]] | None:
        """The bytes that have changed unseen. None if there are none, and no range if they cannot be told."""
        try:
            status = os.fstat(self._fd)
            if self.copy is None or status.st_size > _LARGEST_COPY:
                is_changed = (status.st_mtime_ns, status.st_size) != (self._status.st_mtime_ns, self._status.st_size)
                return [] if is_changed and (self.is_partly_seen or not self.seen) else None
            new = os.pread(self._fd, status.st_size, 0)
            old = bytearray(self.copy[: len(new)].ljust(len(new), b"\0"))
            for start, end in self.seen:
                old[start:end] = new[start:end]
            return _differences(bytes(old), new) or None
        except OSError:
            return None
        finally:
            os.close(self._fd)


def _differences(old: bytes, new: bytes) -> list[list[int]]:
    ranges: list[list[int]] = []
    starts = [at for at in range(0, len(new), _BLOCK) if old[at : at + _BLOCK] != new[at : at + _BLOCK]]
    for index, start in enumerate(starts):
        end = min(start + _BLOCK, len(new))
        is_inner = 0 < index < len(starts) - 1 and starts[index + 1] - starts[index - 1] == 2 * _BLOCK
        if is_inner or len(ranges) > _EXACT_BLOCKS * _BLOCK:
            extend(ranges, start, end)
        else:
            for at in range(start, end):
                if old[at] != new[at]:
                    extend(ranges, at, at + 1)
    return ranges


def extend(ranges: list[list[int]], start: int, end: int) -> None:
    if ranges and ranges[-1][0] <= start <= ranges[-1][1]:
        ranges[-1][1] = max(end, ranges[-1][1])
    else:
        ranges.append([start, end])


class OpenFiles:
    def __init__(self, loop: Loop, emit: Callable[[FileChanged], None]) -> None:
        self._loop = loop
        self._emit = emit
        self._open: list[OpenFile] = []
        self._bursts: dict[tuple[str, str], tuple[FileChanged, float]] = {}

    def add(self, process: NodeProcess, opening: FileChanged, link: str) -> OpenFile:
        if len(self._open) >= _MOST_OPEN:
            self._open[0].is_partly_seen = True
            self.close(self._open[0])
        room = _ALL_COPIES - sum(len(each.copy or b"") for each in self._open)
        self._open.append(OpenFile(process, opening, link, room))
        return self._open[-1]

    def is_open(self, file: OpenFile) -> bool:
        return file in self._open

    def wrote(self, write: FileChanged, writer: NodeProcess) -> None:
        """Takes a write that was seen, through a descriptor or a mapping."""
        family = list(writer.lineage())
        for file in self._open:
            if file.opening.path == write.path and file.process in family:
                file.locks.update(write.locks)
                write.has_read |= file.has_read
                write.replaces_data |= any(file.held_data(start, end) for start, end in write.ranges[:8])
                for start, end in write.ranges:
                    extend(file.seen, start, end)
        key = (write.process, write.path)
        burst, last = self._bursts.get(key, (None, 0.0))
        if burst is None or write.time - last > _ONE_BURST_S or (burst.how, burst.locks) != (write.how, write.locks):
            self._end_burst(key)
            self._bursts[key] = write, write.time
            self._loop.later(_LONGEST_BURST_S, lambda: self._end_burst(key))
            return
        for start, end in write.ranges:
            extend(burst.ranges, start, end)
        burst.replaces_data |= write.replaces_data
        self._bursts[key] = burst, write.time

    def _end_burst(self, key: tuple[str, str]) -> None:
        if key in self._bursts:
            self._emit(self._bursts.pop(key)[0])

    def close(self, file: OpenFile) -> None:
        if file not in self._open:
            return
        self._open.remove(file)
        self._end_burst((file.process.id, file.opening.path))
        if (ranges := file.close()) is not None:
            change = FileAltered(**file.opening.fields(), open_for=time.monotonic() - file.opening.time)
            change.ranges, change.is_partly_seen, change.has_read = ranges, file.is_partly_seen, file.has_read
            change.locks = sorted({*change.locks, *file.locks})
            change.replaces_data = any(file.held_data(start, end) for start, end in ranges[:8])
            self._emit(change)

    def settle(self, process: NodeProcess | None = None) -> None:
        """Reports all that is pending of a process that has ended, or of all."""
        for key in [key for key in self._bursts if process is None or key[0] == process.id]:
            self._end_burst(key)
        for file in [each for each in self._open if process in (None, each.process)]:
            self.close(file)
