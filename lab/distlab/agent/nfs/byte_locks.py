"""Locks on bytes of the real files, which belong to a descriptor and are seen by every node."""

from __future__ import annotations

import fcntl
import struct

_TEST, _SET, _SET_AND_WAIT = 36, 37, 38
_FLOCK = struct.Struct("hhqqi4x")
JOBS_END = 1 << 61
"""Jobs' locks end here. The nodes' views use the bytes beyond to tell each other things."""


def take(fd: int, kind: int, start: int, end: int, waits: bool = False) -> bool:
    try:
        fcntl.fcntl(fd, _SET_AND_WAIT if waits else _SET, _FLOCK.pack(kind, 0, start, end - start, 0))
    except BlockingIOError:
        return False
    return True


def in_the_way(fd: int, kind: int, start: int, end: int) -> tuple[int, int, int] | None:
    """The kind, the start and the end of a lock that is another descriptor's."""
    found, _, first, length, _ = _FLOCK.unpack(fcntl.fcntl(fd, _TEST, _FLOCK.pack(kind, 0, start, end - start, 0)))
    return None if found == fcntl.F_UNLCK else (found, first, first + length)
