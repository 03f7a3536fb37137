"""The agent's side: it puts a view over each shared folder, and turns what the views see into events."""

from __future__ import annotations

import contextlib
import marshal
import os
import re
import socket
from collections.abc import Iterator
from typing import NamedTuple

from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.agent.nfs import fuse
from distlab.agent.nfs.server import FORGET, STOP_CACHING, Server
from distlab.agent.nfs.witness import MARK_SIGNAL, LocksHeld
from distlab.agent.process.table import NodeProcess, ProcessTable
from distlab.agent.process.tracer import STACK, Routine, Thread, Tracer
from distlab.protocol import events
from distlab.protocol.events import AppendsLost, CaughtUp, LabTrouble, LockGivenTwice, StaleAnswer
from distlab.protocol.message import Message, build
from distlab.protocol.requests import MountNfs, User

_KINDS: dict[str, type[Message]] = {**events.KINDS, LocksHeld.TAG: LocksHeld}
_BIND, _RECURSIVE = 4096, 16384


class _Marked(NamedTuple):
    process: NodeProcess
    event: StaleAnswer | CaughtUp | LockGivenTwice


class Views:
    def __init__(self, loop: Loop, processes: ProcessTable, tracer: Tracer, request: MountNfs, user: User) -> None:
        self._loop = loop
        self._processes = processes
        self._lines: dict[socket.socket, str] = {}
        self._marked: dict[int, list[_Marked]] = {}
        self._locks: dict[tuple[socket.socket, int], list[tuple[str, bool]]] = {}
        for folder in sorted(request.folders, key=len):
            self._mount(folder, request, user)
        tracer.own_signals[MARK_SIGNAL] = self._on_mark
        processes.before_exit.append(self._on_exit)

    def _mount(self, folder: str, request: MountNfs, user: User) -> None:
        real = os.open(folder, os.O_PATH)
        inner = {point: os.open(point, os.O_PATH) for point in _mount_points_in(os.path.realpath(folder))}
        device = fuse.mount(folder)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            try:
                kernel.close_all_but({device, real, theirs.fileno()})
                os.umask(0)
                kernel.act_for_user(*user)
                Server(device, real, theirs, request, list(inner)).run()
            finally:
                os._exit(1)
        # Once the server alone has the device, its end frees all who wait for it.
        for fd in (device, real, theirs.detach()):
            os.close(fd)
        for point, fd in inner.items():
            source = f"/proc/self/fd/{fd}".encode()
            kernel.checked(kernel.libc.mount(source, os.fsencode(point), None, _BIND | _RECURSIVE, None), point)
            os.close(fd)
        self._lines[ours] = folder
        self._loop.watch(ours.fileno(), self.hear)

    def hear(self) -> None:
        for line, folder in self._lines.items():
            with contextlib.suppress(BlockingIOError):
                while data := line.recv(1 << 17, socket.MSG_DONTWAIT):
                    self._take(line, data)
                # What the job then meets is no fault of its own, so the run ends here.
                raise OSError(f"the process that shows {folder} as on NFS died")

    def _take(self, line: socket.socket, data: bytes) -> None:
        tag, fields, pid, thread, is_marked = marshal.loads(data)
        message, process = build(_KINDS, tag, fields), self._processes.by_pid.get(pid)
        if isinstance(message, LocksHeld):
            self._locks[line, message.pid] = message.locks
        elif isinstance(message, LabTrouble):
            raise OSError(message.reason)
        elif process and isinstance(message, StaleAnswer | CaughtUp | LockGivenTwice | AppendsLost):
            message.process = process.id
            if is_marked and not isinstance(message, AppendsLost):
                self._marked.setdefault(thread, []).append(_Marked(process, message))
            else:
                self._loop.emit(message)

    def _on_mark(self, thread: Thread) -> Routine:
        self.hear()
        marked = self._marked.pop(thread.tid, [])
        try:
            stack = (yield STACK) if marked else []
            for each in marked:
                each.event.stack = stack
        finally:
            for each in marked:
                self._loop.emit(each.event)

    def _on_exit(self, process: NodeProcess) -> None:
        self.hear()
        for thread in [thread for thread, marked in self._marked.items() if marked[0].process is process]:
            for each in self._marked.pop(thread):
                self._loop.emit(each.event)
        if process.role == "rank":
            process.on_exit.append(lambda status: self.forget() if status or process.signalled_by else None)

    def locks_of(self, process: NodeProcess) -> Iterator[tuple[str, bool]]:
        self.hear()
        for line in self._lines:
            yield from self._locks.get((line, process.pid), ())

    def forget(self) -> None:
        self._order(FORGET)

    def stop_caching(self) -> None:
        """What reads the results after the jobs is not under test."""
        self.hear()
        self._order(STOP_CACHING)

    def _order(self, order: bytes) -> None:
        for line in self._lines:
            with contextlib.suppress(OSError):
                line.send(order, socket.MSG_DONTWAIT)


def _mount_points_in(folder: str) -> list[str]:
    """The outermost."""
    with open("/proc/self/mountinfo", errors="surrogateescape") as file:
        spelled = [line.split(" ")[4] for line in file]
    points = {re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each) for each in spelled}
    inside = sorted(point for point in points if point.startswith(f"{folder}/") and os.path.exists(point))
    return [point for point in inside if not any(point.startswith(f"{other}/") for other in inside)]
