"""Byte streams between the lab and a process in the node, for `srun`, a debugger or a shell."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import signal
import socket
import struct
import termios

from distlab.agent.loop import Loop
from distlab.agent.process.table import NodeProcess
from distlab.protocol.reports import TunnelClosed, TunnelData, TunnelOpened
from distlab.protocol.requests import ToTunnel


def open_terminal(size: list[int] | None, uid: int) -> tuple[int, int]:
    """A tunnel's end and a process's: a pseudo-terminal, or with no size, sockets that leave the bytes alone."""
    if size is None:
        ours, theirs = socket.socketpair()
        return ours.detach(), theirs.detach()
    master, terminal = os.openpty()
    os.fchown(terminal, uid, -1)
    _resize(master, size)
    return master, terminal


def _resize(fd: int, size: list[int]) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))


class Tunnels:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._serials = itertools.count(1)
        self._fds: dict[int, int] = {}
        self._unsent: dict[int, bytearray] = {}
        self._openers: dict[int, NodeProcess] = {}
        self._closing: set[int] = set()
        self._ending_input: set[int] = set()

    def open(self, process: NodeProcess, opening: TunnelOpened, fd: int) -> None:
        serial = opening.tunnel = next(self._serials)
        opening.process = process.id
        self._fds[serial], self._openers[serial] = fd, process
        os.set_blocking(fd, False)
        self._loop.send(opening)
        self._loop.watch(fd, lambda: self._read(serial))

    def _read(self, serial: int) -> None:
        if serial not in self._fds:
            return
        try:
            data = os.read(self._fds[serial], 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._loop.send(TunnelData(tunnel=serial, payload=data))
        else:
            self._close(serial)

    def write(self, request: ToTunnel) -> None:
        serial = request.tunnel
        if serial not in self._fds:
            return
        if request.size:
            _resize(self._fds[serial], request.size)
        if request.signal and self._openers[serial].alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._openers[serial].pid, getattr(signal, request.signal))
        if request.ends_input:
            self._ending_input.add(serial)
        if request.closes:
            self._closing.add(serial)
        is_idle = serial not in self._unsent
        self._unsent.setdefault(serial, bytearray()).extend(request.payload)
        if is_idle:
            self._flush(serial)

    def _flush(self, serial: int) -> None:
        unsent = self._unsent.get(serial)
        if unsent is None:
            return
        try:
            while unsent:
                del unsent[: os.write(self._fds[serial], unsent)]
        except BlockingIOError:
            self._loop.later(0.01, lambda: self._flush(serial))
            return
        except OSError:
            pass
        del self._unsent[serial]
        if serial in self._closing:
            self._close(serial)
        elif serial in self._ending_input:
            with (
                contextlib.suppress(OSError),
                socket.fromfd(self._fds[serial], socket.AF_UNIX, socket.SOCK_STREAM) as end,
            ):
                end.shutdown(socket.SHUT_WR)

    def _close(self, serial: int) -> None:
        fd = self._fds.pop(serial)
        del self._openers[serial]
        self._unsent.pop(serial, None)
        self._closing.discard(serial)
        self._ending_input.discard(serial)
        self._loop.forget(fd)
        os.close(fd)
        self._loop.send(TunnelClosed(tunnel=serial))
