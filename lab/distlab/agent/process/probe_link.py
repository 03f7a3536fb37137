"""The agent's end of the probe's channel."""

from __future__ import annotations

import marshal
import os
import signal
import socket
import struct
from collections.abc import Callable
from typing import Any

from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.agent.process.output import Output
from distlab.agent.process.table import NodeProcess, ProcessTable, read_argv
from distlab.probe.channel import AGENT_SOCKET

Handler = Callable[[NodeProcess, dict[str, Any], list[int]], None]
_LARGEST_MESSAGE = 1 << 18
_LAST_WORDS_S = 0.5
_MAX_READS_KEPT = 20_000


class ProbeLink:
    def __init__(self, loop: Loop, processes: ProcessTable, output: Output) -> None:
        self._loop = loop
        self._processes = processes
        self._output = output
        self._observers: dict[NodeProcess, socket.socket] = {}
        self._awaiting_snapshot: dict[NodeProcess, list[Callable[[], None]]] = {}
        self.reads: dict[tuple[str, str], dict[str, Any]] = {}
        self.handlers: dict[str, Handler] = {
            "hello": self._on_hello,
            "identified": lambda process, message, _: processes.identify(process, message),
            "observer": self._on_observer,
            "snapshot-done": lambda process, *_: self._release(process),
            "file-read": self._on_read,
        }
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(AGENT_SOCKET)
        os.chmod(AGENT_SOCKET, 0o666)
        loop.watch(self._socket.fileno(), self.drain)

    def drain(self, limit: int = 1000) -> None:
        for _ in range(limit):
            try:
                data, ancillary, _, _ = self._socket.recvmsg(_LARGEST_MESSAGE, 256, socket.MSG_CMSG_CLOEXEC)
            except BlockingIOError:
                return
            extras = {kind: value for _, kind, value in ancillary}
            fds = [fd for (fd,) in struct.iter_unpack("i", extras.get(socket.SCM_RIGHTS, b""))]
            pid = struct.unpack_from("i", extras[socket.SCM_CREDENTIALS])[0]
            self._dispatch(pid, marshal.loads(data), fds)

    def _dispatch(self, pid: int, message: dict[str, Any], fds: list[int]) -> None:
        process = self._processes.by_pid.get(pid) or self._adopt(pid)
        if process is None:
            for fd in fds:
                os.close(fd)
        elif handler := self.handlers.get(kind := message.pop("event")):
            handler(process, message, fds)
        else:
            if kind == "joining" and process.role != "rank":
                process.rank = message["rank"]
            self._loop.emit(kind, **{**message, "process": process.id})

    def _adopt(self, pid: int) -> NodeProcess | None:
        """With no tracer to report forks, a descendant is first heard of when it speaks."""
        ancestor = pid
        while ancestor > 1 and ancestor not in self._processes.by_pid:
            ancestor = int(kernel.read_status(ancestor).get("PPid", 0))
        parent = self._processes.by_pid.get(ancestor)
        try:
            pidfd = kernel.pidfd_open(pid) if parent else -1
        except OSError:
            return None
        if parent is None:
            return None
        process = self._processes.add(pid, parent.job, parent, read_argv(pid))

        def on_exit() -> None:
            self._loop.forget(pidfd)
            os.close(pidfd)
            if process.alive:
                self._processes.exited(process, None)

        self._loop.watch(pidfd, on_exit)
        return process

    def _on_hello(self, process: NodeProcess, message: dict[str, Any], fds: list[int]) -> None:
        process.is_probed = message.get("is_probed", True)
        for fd in fds:
            self._output.adopt(fd, process)

    def _on_read(self, process: NodeProcess, message: dict[str, Any], _: list[int]) -> None:
        """Only reads of what some node wrote matter, and that is not known until the end."""
        key = (process.id, message["path"])
        self.reads.pop(key, None)
        self.reads[key] = {**message, "process": process.id}
        if len(self.reads) > _MAX_READS_KEPT:
            del self.reads[next(iter(self.reads))]

    def _on_observer(self, process: NodeProcess, _: dict[str, Any], fds: list[int]) -> None:
        self._observers[process] = socket.socket(fileno=fds[0])
        process.on_exit.append(lambda _: self._forget(process))

    def _forget(self, process: NodeProcess) -> None:
        if observer := self._observers.pop(process, None):
            observer.close()
        self._release(process)

    def _tell(self, process: NodeProcess, request: bytes) -> bool:
        try:
            return bool(self._observers[process].send(request, socket.MSG_DONTWAIT))
        except (KeyError, OSError):
            return False

    def poll(self, job: str) -> None:
        """Has each member of a process group say whether it waits."""
        for process in self._observers:
            if process.job == job:
                self._tell(process, b"p")

    def snapshot(
        self, process: NodeProcess, then: Callable[[], None], patience_s: float, request: bytes = b"s"
    ) -> bool:
        """Has a process report its collectives, and with "s" its stack. False if it cannot be asked."""
        if not self._tell(process, request):
            return False
        self._awaiting_snapshot.setdefault(process, []).append(then)
        self._loop.later(patience_s, lambda: self._release(process))
        return True

    def _release(self, process: NodeProcess) -> None:
        for then in self._awaiting_snapshot.pop(process, []):
            then()

    def hold_signal(self, process: NodeProcess, number: int, deliver: Callable[[], None]) -> bool:
        """Keeps a deadly signal back for a moment, or the process's collectives would die with it."""
        if number not in (signal.SIGABRT, signal.SIGTERM) or process not in self._observers:
            return False
        is_deadly = not kernel.has_signal(kernel.read_status(process.pid), "SigCgt", number)
        return is_deadly and self.snapshot(process, deliver, _LAST_WORDS_S, b"c")
