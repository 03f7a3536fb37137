"""The requests about open files: opening asks the server anew, and closing sends it what was written."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import struct
import time
from typing import NamedTuple

from distlab.agent.nfs import byte_locks, fuse
from distlab.agent.nfs.cache import Cache, Inode
from distlab.agent.nfs.file_locks import FileLocks, Wish
from distlab.agent.nfs.fuse import Request, error
from distlab.agent.nfs.held_writes import HeldWrites
from distlab.agent.nfs.names import AGENT, Names
from distlab.agent.nfs.witness import Witness

_WRITE_HEADER, _FROM_A_MAPPING, _IS_FLOCK = 40, 1, 1
_PASSED_ON = os.O_ACCMODE | os.O_TRUNC


class _Handle(NamedTuple):
    inode: Inode
    fd: int
    can_write: bool
    is_agents: bool


class OpenFiles:
    def __init__(self, cache: Cache, names: Names, writes: HeldWrites, locks: FileLocks, witness: Witness) -> None:
        self._cache = cache
        self._names = names
        self._writes = writes
        self._locks = locks
        self._witness = witness
        self._handles: dict[int, _Handle] = {}
        self._numbers = itertools.count(1)
        self.waiting: dict[int, Wish] = {}
        """The requests for a lock that another holds."""
        names.fd_of_handle = lambda number: self._handles[number].fd

    def open(self, request: Request) -> bytes:
        inode, flags, thread = self._names.inode_of(request), request.unpack("I")[0], request.thread
        if thread != AGENT or flags & os.O_ACCMODE:
            self._writes.send(inode)
            self._cache.fetch(inode)
        fd = os.open(self._cache.link(inode), flags & _PASSED_ON)
        if flags & os.O_TRUNC:
            self._cache.learn(inode, os.fstat(fd))
        if thread != AGENT:
            since = None if flags & os.O_ACCMODE else self._writes.held_elsewhere_since(inode, fd)
            if since is None:
                self._names.note_opened(inode, thread)
            else:
                path, ago = self._cache.path(inode), time.monotonic() - since
                self._witness.stale(thread, path, "unsent", since, changed_ago=ago, is_an_open=True)
        return self._add(inode, fd, flags, thread)

    def create(self, request: Request) -> bytes:
        folder, (flags, mode), name = self._names.inode_of(request), request.unpack("II"), request.names(16)[0]
        folder.names.pop(name, None)
        with self._names.changing(folder) as folder_fd:
            fd = os.open(name, flags & (_PASSED_ON | os.O_EXCL) | os.O_CREAT | os.O_NOFOLLOW, mode, dir_fd=folder_fd)
        try:
            inode = self._cache.look_up(folder, name)
        except OSError:
            os.close(fd)
            # Another node has removed it already. The kernel tries once more.
            raise error(errno.ESTALE) from None
        return self._names.entry(inode) + self._add(inode, fd, flags, request.thread)

    def _add(self, inode: Inode, fd: int, flags: int, thread: int) -> bytes:
        number, is_agents = next(self._numbers), thread == AGENT
        self._handles[number] = _Handle(inode, fd, bool(flags & os.O_ACCMODE), is_agents)
        inode.opens += not is_agents
        return fuse.open_reply(number, fuse.DIRECT_IO | fuse.KEEP_CACHE if is_agents else 0)

    def read(self, request: Request) -> bytes:
        number, start, size = request.unpack("QQI")
        handle = self._handles[number]
        if not handle.is_agents and self._cache.truth(handle.inode) is None:
            with self._names.noting_stale_handle(handle.inode, request.thread):
                self._cache.fetch(handle.inode)
        return self._writes.read(handle.inode, handle.fd, start, size)

    def write(self, request: Request) -> bytes:
        number, start, size, how, flags = request.unpack("QQII8xI")
        (inode, fd, _, is_agents), data = self._handles[number], request.body[_WRITE_HEADER : _WRITE_HEADER + size]
        if is_agents or how & _FROM_A_MAPPING:
            self._writes.write_through(inode, fd, start, data)
        else:
            if is_appended := bool(flags & os.O_APPEND):
                # The server cannot append. The node writes where it believes the end to be.
                with self._names.noting_stale_handle(inode, request.thread):
                    start = self._writes.size_of(inode, self._cache.attributes(inode))
            self._writes.write(inode, fd, request.thread, start, data, is_appended)
            if flags & os.O_DIRECT:
                self._writes.sync(inode)
        return struct.pack("I4x", size)

    def fsync(self, request: Request) -> bytes:
        inode = self._names.inode_of(request)
        with self._names.noting_stale_handle(inode, request.thread):
            self._writes.sync(inode)
        return b""

    def flush(self, request: Request) -> bytes:
        number, owner = request.unpack("Q8xQ")
        handle = self._handles[number]
        try:
            return self.fsync(request) if handle.can_write and not handle.is_agents else b""
        finally:
            self._locks.on_close(handle.inode, owner)

    def release(self, request: Request) -> bytes:
        number = request.unpack("Q")[0]
        inode, fd, can_write, is_agents = self._handles.pop(number)
        if can_write:
            self._writes.send(inode)
        self._locks.on_last_close(number)
        os.close(fd)
        inode.opens -= not is_agents
        if not inode.opens:
            self._names.remove_hidden(inode)
        return b""

    def _wish(self, request: Request) -> Wish:
        number, owner, first, last, kind, flags = request.unpack("4QI4xI")
        handle, end = self._handles[number], min(last + 1, byte_locks.JOBS_END)
        first = min(first, end - 1)
        return Wish(
            handle.inode, owner, bool(flags & _IS_FLOCK), kind, first, end, number, handle.can_write, request.thread
        )

    def grant(self, wish: Wish) -> bool:
        """A lock is where nodes meet: its holder sends what it wrote, and whoever gets it forgets what it believed."""
        self._writes.send(wish.inode)
        if (is_granted := self._locks.set(wish)) and wish.kind != fcntl.F_UNLCK:
            with contextlib.suppress(OSError):
                self._cache.fetch(wish.inode)
        return is_granted

    def setlk(self, request: Request) -> bytes:
        if not self.grant(self._wish(request)):
            raise error(errno.EAGAIN)
        return b""

    def setlkw(self, request: Request) -> bytes | None:
        if self.grant(wish := self._wish(request)):
            return b""
        self.waiting[request.unique] = wish
        return None

    def getlk(self, request: Request) -> bytes:
        kind, start, end = self._locks.test(self._wish(request)) or (fcntl.F_UNLCK, 0, 1)
        return struct.pack("QQII", start, end - 1 if end < byte_locks.JOBS_END else (1 << 63) - 1, kind, 0)
