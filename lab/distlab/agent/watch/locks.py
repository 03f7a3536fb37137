"""Follows the locks that processes take on files."""

from __future__ import annotations

import fcntl
import struct
from collections.abc import Callable, Iterable, Iterator

from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.agent.process.table import NodeProcess
from distlab.agent.process.tracer import RESULT, Routine, Syscall
from distlab.protocol.events import FileLocked
from distlab.protocol.node_paths import is_on_disk

_FLOCK = struct.Struct("hhqq")


class LockWatch:
    def __init__(self, loop: Loop, hear_probes: Callable[[], None]) -> None:
        self._loop = loop
        self._hear_probes = hear_probes
        self._has_seen_one = False
        self.on_locking: Callable[[NodeProcess], None] = lambda _: None
        self.unlisted: Callable[[NodeProcess], Iterable[tuple[str, bool]]] = lambda _: ()
        """The locks of a process that the kernel does not list, each with whether it keeps writers out."""

    def watchers(self) -> dict[str, Callable[[Syscall], Routine | None]]:
        return dict.fromkeys(("flock", "fcntl"), self._on_lock)

    def _on_lock(self, call: Syscall) -> Routine:
        process, fd = call.process, call.integer(0)
        path = (kernel.link_target(f"/proc/{call.thread.tid}/fd/{fd}") or "").removesuffix(" (deleted)")
        if not is_on_disk(path):
            return
        self._has_seen_one = True
        process.lock_fds.add(fd)
        self.on_locking(process)
        if call.name == "flock":
            is_release = bool(call.integer(1) & fcntl.LOCK_UN)
        else:
            kind, _, start, length = _FLOCK.unpack(process.read(call.arguments[2], _FLOCK.size).ljust(_FLOCK.size))
            if start or length:
                # A database takes several such locks for each transaction.
                process.locks_ranges = True
                return
            is_release = kind == fcntl.F_UNLCK
        # What the probe has reported so far was done before this.
        self._hear_probes()
        if is_release:
            self._release(process, path, call.time)
        elif (yield RESULT) == 0:
            self.on_locking(process)
            process.locked_files.add(path)
            self._loop.emit(FileLocked(process=process.id, path=path))

    def _release(self, process: NodeProcess, path: str, when: float) -> None:
        if path in process.locked_files:
            process.locked_files.discard(path)
            self._loop.emit(FileLocked(time=when, process=process.id, path=path, is_released=True))

    def held_at(self, call: Syscall) -> list[str]:
        """The files that keep other writers out while a thread is stopped at a call."""
        held: list[str] = []
        for process in _holders(call.process) if self._has_seen_one else ():
            now = dict([*_locks_of(process), *self.unlisted(process)])
            # Closing a file ends its lock with no call that stops.
            for path in process.locked_files - now.keys():
                self._release(process, path, call.time - 1e-6)
            held += [path for path, keeps_writers_out in now.items() if keeps_writers_out and path not in held]
        return held

    @staticmethod
    def is_clear(process: NodeProcess) -> bool:
        """Whether no lock guards what a process writes, and none will before `on_locking` is called."""
        return not any(each.locks_ranges or each.locked_files or any(_locks_of(each)) for each in _holders(process))

    @staticmethod
    def last_known(process: NodeProcess) -> list[str]:
        """The same for a process that has run on since."""
        return sorted({path for holder in _holders(process) for path in holder.locked_files})


def _holders(process: NodeProcess) -> Iterator[NodeProcess]:
    """A process and its parents within its rank. A lock above the ranks keeps none of them from another."""
    for each in process.lineage():
        if each.alive:
            yield each
        if each.role or each.rank is not None:
            return


def _locks_of(process: NodeProcess) -> Iterator[tuple[str, bool]]:
    for fd in list(process.lock_fds):
        try:
            with open(f"/proc/{process.pid}/fdinfo/{fd}", "rb") as file:
                locks = [line for line in file.read().splitlines() if line.startswith(b"lock:")]
        except OSError:
            process.lock_fds.discard(fd)
            continue
        if locks and (path := kernel.link_target(f"/proc/{process.pid}/fd/{fd}")):
            # Whoever locks parts of a file, as SQLite does, follows a protocol in which shared locks count too.
            keeps_writers_out = any(b" WRITE " in lock or not lock.endswith(b" 0 EOF") for lock in locks)
            yield path.removesuffix(" (deleted)"), keeps_writers_out
