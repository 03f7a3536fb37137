"""The node's processes: who started whom, for which job, and how each ended."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
from collections.abc import Callable, Iterator

from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.protocol.events import Exited, Identified, Spawned
from distlab.protocol.requests import Warn

_HARMLESS = (signal.SIGCONT, signal.SIGURG)


class NodeProcess:
    def __init__(self, id: str, pid: int, job: str, parent: NodeProcess | None) -> None:
        self.id = id
        self.pid = pid
        self.known_as = pid
        """The id that its parent has for it, which is its stand-in's once a warm fork has taken over."""
        self.job = job
        self.parent = parent
        self.alive = True
        self.role: str | None = None
        self.rank: int | None = None
        self.is_probed = False
        """It runs Python with the probe, so it can be asked for a stack."""
        self.signalled_by: str | None = None
        self.is_paused = self.is_dying = False
        """By a signal of the lab's."""
        self.is_warned = False
        """It got a preemption's signal."""
        self.lock_fds: set[int] = set(parent.lock_fds) if parent else set()
        self.locked_files: set[str] = set()
        """Those of which it has locked the whole, as far as is known."""
        self.locks_ranges = False
        """It has asked for a lock on part of a file, and the agent does not learn when it gets one."""
        self.last_output: list[str] = []
        self.on_exit: list[Callable[[int | None], None]] = []
        self._memory_fd: int | None = None

    def lineage(self) -> Iterator[NodeProcess]:
        process: NodeProcess | None = self
        while process is not None:
            yield process
            process = process.parent

    @property
    def owning_rank(self) -> int | None:
        """The rank as far as it is known yet. The lab decides for good once the run is over."""
        return next((each.rank for each in self.lineage() if each.role or each.rank is not None), None)

    @property
    def is_launchers(self) -> bool:
        return next((each.role for each in self.lineage() if each.role), "launcher") == "launcher"

    def _memory(self) -> int:
        if self._memory_fd is None:
            self._memory_fd = os.open(f"/proc/{self.pid}/mem", os.O_RDWR)
        return self._memory_fd

    def read(self, address: int, size: int) -> bytes:
        try:
            return os.pread(self._memory(), size, address)
        except (OSError, OverflowError):
            return b""

    def read_string(self, address: int) -> bytes:
        text = self.read(address, 256)
        while text and b"\0" not in text and (more := self.read(address + len(text), 4096)):
            text += more
        return text.partition(b"\0")[0]

    def write(self, address: int, data: bytes) -> bool:
        try:
            return os.pwrite(self._memory(), data, address) == len(data)
        except OSError:
            return False

    def forget_memory(self) -> None:
        if self._memory_fd is not None:
            os.close(self._memory_fd)
            self._memory_fd = None


def read_argv(pid: int) -> list[str]:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return [os.fsdecode(word) for word in file.read(2048).rstrip(b"\0").split(b"\0")]
    except OSError:
        return []


class ProcessTable:
    def __init__(self, loop: Loop, node: str) -> None:
        self._loop = loop
        self._node = node
        self._serials = itertools.count(1)
        self.by_pid: dict[int, NodeProcess] = {}
        self.before_exit: list[Callable[[NodeProcess], None]] = []
        """Take in what a process left unread, so that its exit is the last of its events."""

    def add(self, pid: int, job: str, parent: NodeProcess | None, argv: list[str] | None = None) -> NodeProcess:
        process = self.by_pid[pid] = NodeProcess(f"{self._node}:{next(self._serials)}", pid, job, parent)
        parent_id = parent.id if parent else None
        self._loop.emit(Spawned(process=process.id, job=job, parent=parent_id, pid=pid, argv=argv or []))
        return process

    def move(self, process: NodeProcess, pid: int) -> None:
        process.forget_memory()
        self.by_pid[pid] = self.by_pid.pop(process.pid)
        process.pid = pid

    def identify(self, process: NodeProcess, identity: Identified) -> None:
        process.role, process.rank, identity.process = identity.role, identity.rank, process.id
        self._loop.emit(identity)

    def exited(self, process: NodeProcess, status: int | None) -> None:
        for hook in self.before_exit:
            hook(process)
        process.alive = False
        process.forget_memory()
        del self.by_pid[process.pid]
        self._loop.emit(
            Exited(
                process=process.id,
                status=status,
                signalled_by=process.signalled_by,
                last_output=process.last_output if status != 0 or process.role else [],
            )
        )
        for callback in process.on_exit:
            callback(status)

    def select(self, job: str | None = None, roots: list[str] | None = None) -> list[NodeProcess]:
        """The live processes of a job, or those at and below some processes, or all."""
        return [
            process
            for process in self.by_pid.values()
            if job in (None, process.job) and (roots is None or any(each.id in roots for each in process.lineage()))
        ]

    def signal(self, processes: list[NodeProcess], number: int, sender: str = "lab") -> None:
        for process in processes:
            if number in (signal.SIGSTOP, signal.SIGCONT):
                process.is_paused = number == signal.SIGSTOP
            else:
                process.signalled_by = process.signalled_by or sender
            process.is_dying |= number == signal.SIGKILL
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def warn(self, request: Warn) -> list[NodeProcess]:
        """Returns those that have a handler."""
        number, handlers = getattr(signal, request.signal), []
        for process in [each for each in self.select() if each.id in (*request.processes, *request.if_caught)]:
            status = kernel.read_status(process.pid)
            is_caught, is_ignored = (kernel.has_signal(status, field, number) for field in ("SigCgt", "SigIgn"))
            # A thread that calls `sigwait` keeps the signal blocked.
            is_caught |= kernel.has_signal(status, "SigBlk", number) and process.is_probed
            if is_caught or process.id in request.processes:
                process.is_warned = True
                process.is_dying |= not (is_caught or is_ignored or number in _HARMLESS)
                self.signal([process], number)
                handlers += [process] * is_caught
        return handlers
