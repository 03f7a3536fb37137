"""The process that answers for one shared folder on one node."""

from __future__ import annotations

import errno
import os
import select
import socket
import struct
import time
import traceback
from collections.abc import Callable
from typing import NoReturn, TypeVar

from distlab.agent.nfs import fuse
from distlab.agent.nfs.cache import Cache
from distlab.agent.nfs.file_locks import FileLocks
from distlab.agent.nfs.fuse import Request
from distlab.agent.nfs.held_writes import HeldWrites
from distlab.agent.nfs.names import Names
from distlab.agent.nfs.open_files import OpenFiles
from distlab.agent.nfs.witness import Witness
from distlab.protocol.requests import MountNfs

Asked = TypeVar("Asked")
FORGET, STOP_CACHING = b"forget", b"stop"
"""The agent's orders."""
_TRY_LOCKS_EVERY_S, _TIDY_EVERY_S = 0.005, 1.0


class Server:
    def __init__(self, device: int, folder: int, agent: socket.socket, settings: MountNfs, inner: list[str]) -> None:
        """`inner` are the mount points in the folder."""
        self._device = fuse.Device(device)
        self._agent = agent
        self._witness = witness = Witness(agent)
        self._cache = cache = Cache(folder, settings.attribute_s, settings.missing_s)
        self._writes = writes = HeldWrites(cache, witness)
        names = Names(cache, writes, witness, inner)
        self._files = OpenFiles(cache, names, writes, FileLocks(settings.locks, cache, witness), witness)
        self._handlers: dict[str, Callable[[Request], bytes | None]] = {
            name: getattr(part, name)
            for part in (self, names, self._files)
            for name in fuse.OPERATIONS.values()
            if hasattr(part, name)
        }

    def run(self) -> NoReturn:
        poll, tidied_at = select.poll(), time.monotonic()
        poll.register(self._device.fd, select.POLLIN)
        while True:
            poll.register(self._agent, select.POLLIN | (select.POLLOUT if self._witness.unsent else 0))
            ready = dict(poll.poll(1000 * (_TRY_LOCKS_EVERY_S if self._files.waiting else _TIDY_EVERY_S)))
            if ready.get(self._agent.fileno(), 0) & ~select.POLLOUT:
                self._obey(self._agent.recv(16))
            self._witness.send_what_fits()
            if request := self._device.next_request():
                self._answer(request.unique, self._handlers.get(request.operation, _refuse), request)
            for unique in list(self._files.waiting):
                self._answer(unique, self._try_lock_again, unique)
            if time.monotonic() - tidied_at > _TIDY_EVERY_S:
                tidied_at = time.monotonic()
                self._writes.send_old()

    def _obey(self, order: bytes) -> None:
        self._writes.send_all()
        self._cache.forget_all()
        self._witness.misled.clear()
        if order == STOP_CACHING:
            self._cache.stop_caching()
        elif not order:
            os._exit(0)

    def _answer(self, unique: int, handler: Callable[[Asked], bytes | None], asked: Asked) -> None:
        try:
            reply = handler(asked)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._witness.trouble("the condition nfs ran out of file descriptors; raise `ulimit -n`")
            self._device.reply(unique, error_number=error.errno or errno.EIO)
        except Exception:
            self._witness.trouble(f"the condition nfs crashed; please report this.\n{traceback.format_exc()}")
            self._device.reply(unique, error_number=errno.EIO)
        else:
            if reply is not None:
                self._device.reply(unique, reply)

    def _try_lock_again(self, unique: int) -> bytes | None:
        if self._files.grant(wish := self._files.waiting.pop(unique)):
            return b""
        self._files.waiting[unique] = wish
        return None

    def init(self, _: Request) -> bytes:
        return fuse.greeting()

    def interrupt(self, request: Request) -> None:
        if self._files.waiting.pop(unique := request.unpack("Q")[0], None):
            # The kernel then starts the call again, unless the signal has a handler or ends the process.
            self._device.reply(unique, error_number=errno.EINTR)

    def forget(self, request: Request) -> None:
        self._cache.take_back(request.inode, request.unpack("Q")[0])

    def batch_forget(self, request: Request) -> None:
        for number, count in struct.iter_unpack("QQ", request.body[8:]):
            self._cache.take_back(number, count)


def _refuse(_: Request) -> NoReturn:
    """As version 3 of NFS has no extended attributes, no `fallocate` and no nameless files."""
    raise fuse.error(errno.ENOSYS)
