"""Tells whether a process's groups still move data, from the kernel's counts for their sockets."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
from collections.abc import Iterator

_BYTES_ACKED_OFFSET = 120
# A heartbeat takes minutes to send this much.
_MORE_THAN_A_HEARTBEAT = 16 << 10

_Sockets = set[tuple[int, str]]


class Traffic:
    def __init__(self) -> None:
        self._of_groups: _Sockets = set()
        self._before_groups: _Sockets | None = None
        self._libc = ctypes.CDLL(None)

    @contextlib.contextmanager
    def learning_sockets(self) -> Iterator[None]:
        """The sockets opened with a group carry its tensors. Others carry heartbeats even in a hang."""
        before = _open_sockets()
        if self._before_groups is None:
            self._before_groups = before
        yield
        self._of_groups = self._of_groups | (_open_sockets() - before)

    def of_gloo(self) -> int:
        return sum(self._bytes_moved(fd) for fd, _ in self._of_groups)

    def of_nccl(self) -> int:
        """NCCL connects when a call first needs it, from threads of its own. So any later socket may be one of its."""
        later = _open_sockets() - (self._before_groups or set())
        return sum(self._bytes_moved(fd) // _MORE_THAN_A_HEARTBEAT for fd, _ in later)

    def _bytes_moved(self, fd: int) -> int:
        info = ctypes.create_string_buffer(256)
        size = ctypes.c_int(len(info))
        if self._libc.getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size)):
            return 0
        return sum(struct.unpack_from("QQ", info, _BYTES_ACKED_OFFSET))


def _open_sockets() -> _Sockets:
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{fd}")).startswith("socket:"):
                found.add((int(fd), target))
    return found
