"""Finds, starts and ends the keepers that outlive a lab: one for each user and Python environment.

Each listens in a scratch folder whose name follows from its environment. To remove that folder retires it: no lab finds
it again, and it ends when the last that it serves has gone.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from distlab.base.caller import Caller
from distlab.runtimes.base import ClusterPlan, System
from distlab.runtimes.namespaces import freshness
from distlab.runtimes.namespaces.keeper_line import KeeperLine
from distlab.runtimes.namespaces.reception import LISTEN, READY, SOCKET, STAY, locked
from distlab.runtimes.scratch import Scratch, is_alive, live_folders, own_root, remove_tree

_GREETING_PATIENCE_S = 10
_log = logging.getLogger(__name__)


class _Kept(NamedTuple):
    line: KeeperLine
    origin: freshness.Origin
    folder: Path


class KeptKeepers:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._by_python: dict[str, _Kept | None] = {}
        self._retired: list[_Kept] = []
        self.stay_s: float | None = None
        """With a time, a keeper is started where there is none. 0 asks it to stay no longer than it would anyway."""

    @property
    def pids(self) -> list[int]:
        """Of the keepers that this lab has used, and that are still there."""
        return [kept.line.pid for kept in self._by_python.values() if kept and kept.line.is_open]

    def line_for(self, plan: ClusterPlan, scratch: Scratch) -> KeeperLine | None:
        """None if no keeper is kept, and none is to be."""
        python = plan.system.python
        paths = [str(scratch.path), *(disk.seed for disk in plan.disks if disk.seed), *dict(plan.system.read_only)]
        kept = self._by_python.get(python)
        if kept and (not kept.line.is_open or freshness.misses_a_mount(kept.origin, paths)):
            # Clusters of this lab may still stand on it.
            self._retired.append(kept)
            del self._by_python[python]
        if python not in self._by_python:
            kept = self._by_python[python] = self._find_or_start(plan.system, paths)
            if kept and self.stay_s:
                kept.line.send(STAY + repr(self.stay_s).encode())
        return kept.line if kept else None

    def _find_or_start(self, system: System, paths: list[str]) -> _Kept | None:
        if (root := own_root(self._caller, create=self.stay_s is not None)) is None:
            return None
        # Containers and machines may share the folder, and cannot share a keeper.
        place = f"{os.uname().nodename} {os.readlink('/proc/self/ns/mnt')} {system.python}"
        folder = root / hashlib.sha256(os.fsencode(place)).hexdigest()[:12]
        if self.stay_s is None and not folder.exists():
            return None
        with contextlib.ExitStack() as afterwards, locked(root):
            if found := _dial(folder):
                kept, entries = found
                why = freshness.why_stale(kept.origin, entries, system)
                if not (why or freshness.misses_a_mount(kept.origin, paths)):
                    return kept
                _log.debug("discarding the kept process %d: %s", kept.line.pid, why or "the mounts have changed")
                afterwards.callback(kept.line.close)
            remove_tree(folder)
            return None if self.stay_s is None else _start(folder, system)

    def end_all(self) -> Iterator[int]:
        """Their process ids. One that serves a lab ends after it."""
        for folder in (each for each in live_folders(self._caller) if (each / SOCKET).exists()):
            with locked(folder.parent):
                found = _dial(folder)
                remove_tree(folder)
            if found:
                found[0].line.close()
                yield found[0].line.pid

    def close(self) -> None:
        every, self._by_python, self._retired = [*filter(None, self._by_python.values()), *self._retired], {}, []
        for kept in every:
            kept.line.close()
            # One that was killed has left its folder.
            with contextlib.suppress(OSError), locked(kept.folder.parent):
                if not is_alive(kept.folder):
                    remove_tree(kept.folder)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[tuple[int, str]]:
    """A descriptor of the folder, and through that an address of its socket which is never too long."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield fd, f"/proc/self/fd/{fd}/{SOCKET}"
    finally:
        os.close(fd)


def _dial(folder: Path) -> tuple[_Kept, bytes] | None:
    """The keeper that answers there, and the entries of its ledger."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        line = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        line.settimeout(_GREETING_PATIENCE_S)
        line.connect(undo.enter_context(_opened(folder))[1])
        greeting, fds, _, _ = socket.recv_fds(line, 1 << 16, 1, socket.MSG_CMSG_CLOEXEC)
        for fd in fds:
            undo.callback(os.close, fd)
        origin, entries = freshness.read_ledger(fds[0]) if greeting == READY else (None, b"")
        if origin:
            line.settimeout(None)
            return _Kept(KeeperLine(line.dup(), origin.pid), origin, folder), entries
    return None


def _start(folder: Path, system: System) -> _Kept:
    with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as undo:
        folder.mkdir(mode=0o700)
        on_failure.callback(remove_tree, folder)
        lock, address = undo.enter_context(_opened(folder))
        fcntl.flock(lock, fcntl.LOCK_EX)
        listener = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(address)
        os.chmod(address, 0o600)
        listener.listen()
        origin = freshness.Origin.now(system)
        line = KeeperLine.to_new_keeper(system, may_outlive_us=True)
        on_failure.callback(line.close)
        undo.callback(os.close, ledger := freshness.new_ledger(origin._replace(pid=line.pid), system))
        line.send(LISTEN + bytes(folder), listener.fileno(), lock, ledger)
        on_failure.pop_all()
        return _Kept(line, origin, folder)
