"""Jobs' locks. Under `shared` the server has them, under `local` each node has its own, and `none` refuses them."""

from __future__ import annotations

import errno
import fcntl
import os
from dataclasses import dataclass
from typing import NamedTuple

from distlab.agent.linux import kernel
from distlab.agent.nfs import byte_locks
from distlab.agent.nfs.cache import Cache, Inode
from distlab.agent.nfs.fuse import error
from distlab.agent.nfs.witness import Witness, process_of


class Wish(NamedTuple):
    inode: Inode
    owner: int
    is_flock: bool
    kind: int
    start: int
    end: int
    handle: int
    can_write: bool
    thread: int


@dataclass
class _Holder:
    on_server: int
    on_node: int | None
    """Under `local`. The lock on the server is then only tried, to learn if another node has it too."""
    handle: int
    pid: int
    path: str
    can_write: bool
    keeps_writers_out: bool | None = None
    """None while it holds nothing."""


class FileLocks:
    def __init__(self, mode: str, cache: Cache, witness: Witness) -> None:
        self._mode = mode
        self._cache = cache
        self._witness = witness
        self._holders: dict[tuple[Inode, int, bool], _Holder] = {}
        self._stand_ins: dict[tuple[Inode, bool], int] = {}

    def set(self, wish: Wish) -> bool:
        """False if another holds it."""
        if wish.kind == fcntl.F_UNLCK and (wish.inode, wish.owner, wish.is_flock) not in self._holders:
            return True
        holder = self._holder(wish)
        span = wish.kind, wish.start, wish.end
        if not byte_locks.take(holder.on_server if holder.on_node is None else holder.on_node, *span):
            return False
        is_known_to_server = holder.on_node is None or (wish.kind == fcntl.F_WRLCK and not holder.can_write)
        if not (is_known_to_server or byte_locks.take(holder.on_server, *span)):
            self._witness.lock_given_twice(wish.thread, holder.path)
        is_whole = (wish.start, wish.end) == (0, byte_locks.JOBS_END)
        if is_whole or wish.kind != fcntl.F_UNLCK:
            # Whoever locks parts of a file, as SQLite does, follows a protocol in which shared locks count too.
            now = None if wish.kind == fcntl.F_UNLCK else wish.kind == fcntl.F_WRLCK or not is_whole
            if now != holder.keeps_writers_out:
                holder.keeps_writers_out = now
                self._tell_agent(holder.pid)
        return True

    def test(self, wish: Wish) -> tuple[int, int, int] | None:
        holder = self._holder(wish)
        return byte_locks.in_the_way(holder.on_node or holder.on_server, wish.kind, wish.start, wish.end)

    def _holder(self, wish: Wish) -> _Holder:
        if self._mode == "none":
            raise error(errno.ENOLCK)
        key, link = (wish.inode, wish.owner, wish.is_flock), self._cache.link(wish.inode)
        if (holder := self._holders.get(key)) is None:
            # To open a file of the caller's for writing would copy it.
            on_server = os.open(link, os.O_RDWR if wish.can_write else os.O_RDONLY)
            pid, path = process_of(wish.thread), self._cache.path(wish.inode)
            holder = self._holders[key] = _Holder(
                on_server, self._on_node(wish), wish.handle, pid, path, wish.can_write
            )
        elif wish.can_write and not holder.can_write and holder.keeps_writers_out is None:
            self._drop([key])
            return self._holder(wish)
        return holder

    def _on_node(self, wish: Wish) -> int | None:
        if self._mode != "local":
            return None
        if (key := (wish.inode, wish.is_flock)) not in self._stand_ins:
            self._stand_ins[key] = kernel.memory_file("locks")
        return os.open(f"/proc/self/fd/{self._stand_ins[key]}", os.O_RDWR)

    def on_close(self, inode: Inode, owner: int) -> None:
        """A process that closes a file loses its `fcntl` locks on it."""
        if (inode, owner, False) in self._holders:
            self._drop([(inode, owner, False)])

    def on_last_close(self, handle: int) -> None:
        self._drop([key for key, holder in self._holders.items() if holder.handle == handle])

    def _drop(self, keys: list[tuple[Inode, int, bool]]) -> None:
        for key in keys:
            holder = self._holders.pop(key)
            for fd in filter(None, (holder.on_server, holder.on_node)):
                os.close(fd)
            if holder.keeps_writers_out is not None:
                self._tell_agent(holder.pid)
        for unused in (
            self._stand_ins.keys() - {(inode, is_flock) for inode, _, is_flock in self._holders} if keys else ()
        ):
            os.close(self._stand_ins.pop(unused))

    def _tell_agent(self, pid: int) -> None:
        """The kernel does not list the locks that a FUSE server keeps."""
        own = [each for each in self._holders.values() if each.pid == pid and each.keeps_writers_out is not None]
        self._witness.locks(pid, [(each.path, bool(each.keeps_writers_out)) for each in own])
