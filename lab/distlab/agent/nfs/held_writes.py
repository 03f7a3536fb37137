"""What a node has written and not yet sent to the server. Other nodes cannot see it, and may write over it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from dataclasses import dataclass, field

from distlab.agent.nfs import byte_locks
from distlab.agent.nfs.cache import Cache, Inode
from distlab.agent.nfs.witness import Witness, process_of

# Linux sends what has waited so long, and what no longer fits in memory.
_LONGEST_HELD_S, _MOST_BYTES, _MOST_PIECES = 30, 32 << 20, 1000
_APPENDING = byte_locks.JOBS_END
"""Locked while a node sends appends, so that each loss is seen."""
_HOLDING = _APPENDING + 1
"""A node that holds writes locks the byte so many microseconds after this as the clock showed at the first."""


@dataclass
class _Piece:
    start: int
    data: bytearray
    is_appended: bool


@dataclass
class _Held:
    fd: int
    since: float
    appender: int = 0
    """A process, since the thread that wrote may have ended by the time that the writes are sent."""
    end: int = 0
    pieces: list[_Piece] = field(default_factory=list)


class HeldWrites:
    def __init__(self, cache: Cache, witness: Witness) -> None:
        self._cache = cache
        self._witness = witness
        self._held: dict[Inode, _Held] = {}
        self._bytes = 0
        self._streaming: Inode | None = None
        self._errors: dict[Inode, OSError] = {}

    def size_of(self, inode: Inode, status: os.stat_result) -> int:
        return max(status.st_size, self._held[inode].end) if inode in self._held else status.st_size

    def holds(self, inode: Inode) -> bool:
        return inode in self._held

    def held_elsewhere_since(self, inode: Inode, fd: int) -> float | None:
        lock = None if inode in self._held else byte_locks.in_the_way(fd, fcntl.F_RDLCK, _HOLDING, 2 * _HOLDING)
        return (lock[1] - _HOLDING) / 1e6 if lock else None

    def write(self, inode: Inode, fd: int, thread: int, start: int, data: memoryview, is_appended: bool) -> None:
        if inode is self._streaming and len(data) >= 1 << 18 and not is_appended:
            # Most of a large file reaches the server before it is closed, so to hold this would only cost a copy.
            self.write_through(inode, fd, start, data)
            return
        if (held := self._held.get(inode)) is None:
            held = self._held[inode] = _Held(os.dup(fd), time.monotonic())
            mark = _HOLDING + int(held.since * 1e6)
            byte_locks.take(held.fd, fcntl.F_WRLCK, mark, mark + 1)
        last = held.pieces[-1] if held.pieces else None
        if last and (last.start + len(last.data), last.is_appended) == (start, is_appended):
            last.data += data
        else:
            held.pieces.append(_Piece(start, bytearray(data), is_appended))
        held.end = max(held.end, start + len(data))
        if is_appended and not held.appender:
            held.appender = process_of(thread)
        self._bytes += len(data)
        if self._bytes > _MOST_BYTES:
            self._streaming = inode
            self.send_all()
        elif len(held.pieces) > _MOST_PIECES:
            self.send(inode)

    def write_through(self, inode: Inode, fd: int, start: int, data: memoryview) -> None:
        self.send(inode)
        _write_all(fd, data, start)
        self._cache.fetch(inode)

    def read(self, inode: Inode, fd: int, start: int, size: int) -> bytes:
        data = os.pread(fd, size, start)
        if (held := self._held.get(inode)) is None:
            return data
        merged = bytearray(data.ljust(min(size, held.end - start), b"\0"))
        for piece in held.pieces:
            first, end = max(start, piece.start), min(start + size, piece.start + len(piece.data))
            if first < end:
                merged[first - start : end - start] = piece.data[first - piece.start : end - piece.start]
        return bytes(merged)

    def send(self, inode: Inode) -> None:
        """An error waits for `sync`, as it does for `close` or `fsync`."""
        if (held := self._held.pop(inode, None)) is None:
            return
        self._bytes -= sum(len(piece.data) for piece in held.pieces)
        try:
            for piece in held.pieces:
                if piece.is_appended:
                    self._look_for_loss(inode, held, piece)
                _write_all(held.fd, memoryview(piece.data), piece.start)
            self._cache.fetch(inode)
        except OSError as error:
            self._errors[inode] = error
        finally:
            byte_locks.take(held.fd, fcntl.F_UNLCK, _APPENDING, 2 * _HOLDING)
            os.close(held.fd)

    def sync(self, inode: Inode) -> None:
        self.send(inode)
        if inode is self._streaming:
            self._streaming = None
        if error := self._errors.pop(inode, None):
            raise error

    def _look_for_loss(self, inode: Inode, held: _Held, piece: _Piece) -> None:
        byte_locks.take(held.fd, fcntl.F_WRLCK, _APPENDING, _APPENDING + 1, waits=True)
        if (covered := min(os.fstat(held.fd).st_size - piece.start, len(piece.data))) > 0:
            with contextlib.suppress(OSError):
                self._witness.appends_lost(held.appender, self._cache.path(inode), covered)

    def send_all(self, held_before: float = float("inf")) -> None:
        for inode in [inode for inode, held in self._held.items() if held.since < held_before]:
            self.send(inode)

    def send_old(self) -> None:
        self.send_all(time.monotonic() - _LONGEST_HELD_S)


def _write_all(fd: int, data: memoryview, start: int) -> None:
    while data:
        written = os.pwrite(fd, data, start)
        data, start = data[written:], start + written
