"""The agent's end of the probe's channel."""

from __future__ import annotations

import marshal
import os
import signal
import socket
import struct
from collections.abc import Callable

from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.agent.process.output import OutputPipes
from distlab.agent.process.table import NodeProcess, ProcessTable, read_argv
from distlab.agent.process.tunnels import Tunnels
from distlab.protocol import reports, wire
from distlab.protocol.events import EvidenceLost, Exchanged, Identified, Joining, Probed, ProcessEvent
from distlab.protocol.message import Message, build, kinds_in
from distlab.protocol.probe_channel import (
    AGENT_SOCKET,
    LAST_WORDS,
    POLL,
    SNAPSHOT,
    CopyOutput,
    EndWithParent,
    Fragment,
    Hello,
    Looked,
    ObserverStarted,
    ReportsOpens,
    SnapshotDone,
    StartRank,
    TakeOver,
    WroteToMapping,
)
from distlab.protocol.reports import TunnelOpened

_LARGEST_MESSAGE = 1 << 18
_LAST_WORDS_S = 0.5
# All else goes to the lab unread, since the agent does not know the events of other packages' checks.
_OWN_KINDS = kinds_in(
    [Fragment, Hello, ObserverStarted, SnapshotDone, StartRank, Looked, WroteToMapping, Identified, Joining], Message
)
_OWN_KINDS |= kinds_in([CopyOutput, ReportsOpens, TakeOver, EndWithParent], Message) | kinds_in(
    reports.KINDS.values(), TunnelOpened
)


class ProbeLink:
    def __init__(
        self,
        loop: Loop,
        processes: ProcessTable,
        output: OutputPipes,
        tunnels: Tunnels,
        hold_read: Callable[[str, Looked], None],
        on_mapped_write: Callable[[NodeProcess, WroteToMapping], None],
        start_rank: Callable[[NodeProcess, StartRank, int], None],
    ) -> None:
        self._loop = loop
        self._processes = processes
        self._output = output
        self._observers: dict[NodeProcess, socket.socket] = {}
        self._awaiting_snapshot: dict[NodeProcess, list[Callable[[], None]]] = {}
        self._tunnels = tunnels
        self._hold_read = hold_read
        self._on_mapped_write = on_mapped_write
        self._start_rank = start_rank
        self.take_own_opens: Callable[[NodeProcess, list[int]], None]
        self.on_take_over: Callable[[NodeProcess, TakeOver | EndWithParent, list[int]], None]
        self._unfinished: dict[NodeProcess, dict[int, list[Fragment]]] = {}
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
            self._receive(pid, data, fds)

    def finish(self, process: NodeProcess) -> None:
        """Takes in the last messages of a process that has ended."""
        self.drain()
        for first, *_ in self._unfinished.pop(process, {}).values():
            self._lose(first.tags, "a process ended in the middle of sending its", process)

    def _receive(self, pid: int, data: bytes, fds: list[int]) -> None:
        if process := self._processes.by_pid.get(pid) or self._adopt(pid):
            self._unpack(process, data, fds)
            return
        for fd in fds:
            os.close(fd)
        # Without the watcher, a process that is gone before it is heard belongs to no rank.
        if tags := [
            tag for tag, _ in marshal.loads(data) if tag not in _OWN_KINDS and tag not in (Probed.TAG, Exchanged.TAG)
        ]:
            self._lose(tags, "the lab could not tell which process sent a")

    def _unpack(self, process: NodeProcess, data: bytes, fds: list[int]) -> None:
        for tag, fields in marshal.loads(data):
            if tag in _OWN_KINDS:
                self._handle(process, build(_OWN_KINDS, tag, fields), fds)
                continue
            try:
                self._loop.send_encoded(
                    wire.encode_fields(tag, fields | {"process": process.id} if "process" in fields else fields)
                )
            except (TypeError, ValueError):
                self._lose([tag], "a value that is not a plain number, text, list or dict was in a", process)

    def _handle(self, process: NodeProcess, message: Message, fds: list[int]) -> None:
        if isinstance(message, ProcessEvent):
            message.process = process.id
        match message:
            case Looked():
                self._hold_read(process.id, message)
            case WroteToMapping():
                self._on_mapped_write(process, message)
            case ReportsOpens():
                self.take_own_opens(process, fds)
            case Fragment():
                self._on_fragment(process, message, fds)
            case Hello():
                process.is_probed = message.is_probed
                for fd in fds:
                    self._output.adopt(fd, process)
            case CopyOutput():
                self._output.adopt_with_copy(fds[0], fds[1], message.is_error, process)
            case Identified():
                self._processes.identify(process, message)
            case Joining():
                process.rank = process.rank if process.role == "rank" else message.rank
                self._loop.emit(message)
            case ObserverStarted():
                self._observers[process] = socket.socket(fileno=fds[0])
                process.on_exit.append(lambda _: self._forget(process))
            case SnapshotDone():
                self._release(process)
            case StartRank():
                self._start_rank(process, message, fds[0])
            case TakeOver() | EndWithParent():
                self.on_take_over(process, message, fds)
            case TunnelOpened():
                self._tunnels.open(process, message, fds[0])

    def _on_fragment(self, process: NodeProcess, fragment: Fragment, fds: list[int]) -> None:
        series = self._unfinished.setdefault(process, {})
        series.setdefault(fragment.series, []).append(fragment)
        if fragment.is_last:
            self._unpack(process, b"".join(each.payload for each in series.pop(fragment.series)), fds)

    def _lose(self, tags: list[str], why: str, process: NodeProcess | None = None) -> None:
        for tag in dict.fromkeys(tags):
            sender = process.id if process else None
            self._loop.emit(EvidenceLost(evidence=[tag], cause="unsendable", detail=f"{why} {tag}", process=sender))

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
                self._tell(process, POLL)

    def snapshot(
        self, process: NodeProcess, then: Callable[[], None], patience_s: float, request: bytes = SNAPSHOT
    ) -> bool:
        """Has a process report its collectives, and with SNAPSHOT its stack. False if it cannot be asked."""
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
        return is_deadly and self.snapshot(process, deliver, _LAST_WORDS_S, LAST_WORDS)
