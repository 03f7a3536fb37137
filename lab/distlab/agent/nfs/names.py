"""The requests about names and attributes, and which of their answers are stale."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterator

from distlab.agent.nfs import calls, fuse
from distlab.agent.nfs.cache import Cache, Inode, Misnaming, Name, version
from distlab.agent.nfs.fuse import Request, error
from distlab.agent.nfs.held_writes import HeldWrites
from distlab.agent.nfs.witness import Witness

AGENT = 1
"""It is told the truth, and what it asks changes nothing that the node believes."""
_FOR_GOOD_S = 1 << 30
_MODE, _UID, _GID, _SIZE, _ATIME, _MTIME, _HANDLE, _ATIME_NOW, _MTIME_NOW = (1 << bit for bit in range(9))


class Names:
    def __init__(self, cache: Cache, writes: HeldWrites, witness: Witness, mount_points: list[str]) -> None:
        self._cache = cache
        self._writes = writes
        self._witness = witness
        self._listings: dict[int, list[tuple[int, int, bytes]]] = {}
        self.fd_of_handle: Callable[[int], int | None] = lambda _: None
        # Every import passes these if the environment lies in the folder, and they cannot change.
        self._fixed = set()
        for point in mount_points:
            inode = cache.root
            for name in os.fsencode(os.path.relpath(point, cache.path(cache.root))).split(b"/"):
                self._fixed.add(inode := cache.find(inode, name)[0])

    def inode_of(self, request: Request) -> Inode:
        return self._cache.by_number[request.inode]

    def entry(self, inode: Inode, status: os.stat_result | None = None) -> bytes:
        self._cache.lend(inode)
        status, valid_s = status or inode.status, _FOR_GOOD_S * (inode in self._fixed)
        return fuse.entry_reply(inode.number, status, self._writes.size_of(inode, status), valid_s)

    def _truth_for_the_lab(self, folder: Inode, name: bytes) -> bytes:
        inode, status = self._cache.find(folder, name)
        # The kernel has one size for a file, and the job that has it open goes by that.
        return self.entry(inode, None if inode.opens else status)

    def lookup(self, request: Request) -> bytes:
        cache, folder, name, thread = self._cache, self.inode_of(request), request.names()[0], request.thread
        if thread == AGENT:
            return self._truth_for_the_lab(folder, name)
        believed = cache.belief(folder, name)
        self.note_misnaming(folder, thread)
        if believed is None and cache.is_behind(folder) and calls.intent_for(thread, name) == "peeks":
            # The answer would refresh the folder, and spare the job the stale answer that it is about to get.
            return self._truth_for_the_lab(folder, name)
        if believed and not cache.is_right(folder, name, believed):
            intent = calls.intent_for(thread, name)
            is_luck = believed.inode is None and cache.outlasted_a_race(folder, name, believed)
            if intent == "peeks" and (believed.inode or is_luck):
                return self._truth_for_the_lab(folder, name)
            if is_luck:
                self._witness.stale(thread, cache.path(folder, name), "nearly-missing", believed.cached_at)
            elif intent != "creates-exclusively" and (believed.inode or intent != "creates"):
                path = cache.path(folder, name)
                if believed.inode:
                    is_removed = cache.holder(folder, name) is None
                    believed.inode.misnaming = Misnaming(path, believed.cached_at, is_removed)
                    return self.entry(believed.inode)
                if intent != "peeks":
                    self._witness.stale(thread, path, "missing", believed.cached_at, is_an_open=intent == "opens")
                raise error(errno.ENOENT)
            believed = None
        try:
            if (inode := believed.inode if believed else cache.look_up(folder, name)) is None:
                raise error(errno.ENOENT)
        except FileNotFoundError:
            self._note_fresh(thread, folder, name)
            raise
        inode.misnaming = None
        if not believed or version(cache.truth(inode) or inode.status) == version(inode.status):
            self._note_fresh(thread, folder, name)
        return self.entry(inode)

    def _note_fresh(self, thread: int, inode: Inode, name: bytes = b"") -> None:
        if self._witness.misled and (path := self._cache.path(inode, name)) in self._witness.misled:
            intent = calls.intent_for(thread, name)
            if intent == "creates":
                # To write the file over is no second look at it.
                self._witness.acquit(thread, path)
            elif intent != "peeks" and not (calls.flags_of_stat(thread) or 0) & os.O_PATH:
                self._witness.fresh(thread, path)

    def note_misnaming(self, inode: Inode, thread: int) -> None:
        """For a request that uses what a name led to."""
        if (wrong := inode.misnaming) and self._cache.truth(inode) and calls.intent_for(thread, b"") != "peeks":
            self._witness.stale(thread, wrong.path, "replaced", wrong.cached_at, is_an_open=True)
            inode.misnaming = None

    def note_opened(self, inode: Inode, thread: int) -> None:
        if inode.misnaming:
            self.note_misnaming(inode, thread)
        elif self._witness.misled:
            self._witness.fresh(thread, self._cache.path(inode), is_an_open=True)

    def getattr(self, request: Request) -> bytes:
        cache, inode, thread = self._cache, self.inode_of(request), request.thread
        is_for_a_read = bool(request.unpack("I")[0] & 1)
        truth = cache.truth(inode)
        is_behind = not truth or (version(truth) != version(inode.status) and not inode.is_folder)
        is_in_doubt = is_behind or inode.misnaming or self._writes.holds(inode)
        flags = calls.flags_of_stat(thread) if is_in_doubt and thread != AGENT and not is_for_a_read else None
        if thread == AGENT or (flags or 0) & os.O_PATH:
            return self._attributes(inode, truth or inode.status)
        if not is_for_a_read:
            self._writes.send(inode)
        fetched_at = inode.fetched_at
        with self.noting_stale_handle(inode, thread, is_for_a_read or flags is not None):
            status = cache.attributes(inode)
        is_cached = inode.fetched_at == fetched_at
        if inode.misnaming and not is_for_a_read and flags is None:
            self._note_old_name(inode, thread)
        elif is_cached and truth and is_behind and version(truth) != version(status) and not self._writes.holds(inode):
            self._witness.stale(
                thread,
                cache.path(inode),
                "contents" if is_for_a_read else "size" if truth.st_size != status.st_size else "times",
                fetched_at,
                changed_ago=time.time() - truth.st_ctime,
            )
        elif truth:
            self._note_fresh(thread, inode)
        return self._attributes(inode, status)

    def _note_old_name(self, inode: Inode, thread: int) -> None:
        wrong = inode.misnaming
        assert wrong
        self._witness.stale(thread, wrong.path, "present" if wrong.is_removed else "replaced", wrong.cached_at)
        inode.misnaming = None

    @contextlib.contextmanager
    def noting_stale_handle(self, inode: Inode, thread: int, is_open: bool = True) -> Iterator[None]:
        """The job sees this error only on a file that it has open. For a path, the kernel looks the name up again."""
        try:
            yield
        except OSError as problem:
            if problem.errno == errno.ESTALE and is_open and inode.fd is not None:
                path = self._cache.path(inode)
                if os.path.basename(path).startswith(".nfs") and inode.place:
                    # Another node had it open too, and hid it under a name that the job never used.
                    path = os.path.join(os.path.dirname(path), os.fsdecode(inode.place[1]))
                self._witness.stale(thread, path, "handle", inode.fetched_at, is_an_open=True)
            raise

    def _attributes(self, inode: Inode, status: os.stat_result) -> bytes:
        return fuse.attributes_reply(status, self._writes.size_of(inode, status))

    def access(self, request: Request) -> bytes:
        inode, wanted = self.inode_of(request), request.unpack("I")[0]
        if request.thread != AGENT:
            self._cache.attributes(inode)
            if inode.misnaming and inode.misnaming.is_removed:
                self._note_old_name(inode, request.thread)
        if wanted and not os.access(self._cache.link(inode), wanted):
            raise error(errno.EACCES)
        return b""

    def readlink(self, request: Request) -> bytes:
        inode = self.inode_of(request)
        if request.thread != AGENT:
            self._cache.attributes(inode)
            if (wrong := inode.misnaming) and calls.intent_for(request.thread, b"") != "peeks":
                self._witness.stale(request.thread, wrong.path, "replaced", wrong.cached_at, is_an_open=True)
        return os.readlink(b"", dir_fd=self._cache.fd(inode))

    def setattr(self, request: Request) -> bytes:
        inode = self.inode_of(request)
        wanted, handle, size, *times, mode, uid, gid = request.unpack("I4xQQ8x2q8x2I4xI4xII")
        self._writes.send(inode)
        status, link = self._cache.fetch(inode), self._cache.link(inode)
        if wanted & (_UID | _GID):
            os.chown(link, uid if wanted & _UID else -1, gid if wanted & _GID else -1)
        if wanted & _MODE:
            os.chmod(link, stat.S_IMODE(mode))
        if wanted & _SIZE:
            os.truncate((wanted & _HANDLE and self.fd_of_handle(handle)) or link, size)
        if wanted & _ATIME_NOW and wanted & _MTIME_NOW:
            os.utime(link)
        elif wanted & (_ATIME | _MTIME) and not wanted & _SIZE:
            accessed = times[0] * 10**9 + times[2] if wanted & _ATIME else status.st_atime_ns
            os.utime(link, ns=(accessed, times[1] * 10**9 + times[3] if wanted & _MTIME else status.st_mtime_ns))
        return self._attributes(inode, self._cache.fetch(inode, is_own_change=True))

    @contextlib.contextmanager
    def changing(self, folder: Inode) -> Iterator[int]:
        """The server's answer tells others' changes to the folder from this one."""
        self._cache.before_own_change(folder)
        yield self._cache.fd(folder)
        self._cache.after_own_change(folder)

    def _make(self, request: Request, name: bytes, action: Callable[[int], object]) -> bytes:
        folder = self.inode_of(request)
        folder.names.pop(name, None)
        with self.changing(folder) as fd:
            action(fd)
        return self.entry(self._cache.look_up(folder, name))

    def mkdir(self, request: Request) -> bytes:
        name = request.names(8)[0]
        return self._make(request, name, lambda fd: os.mkdir(name, request.unpack("I")[0], dir_fd=fd))

    def mknod(self, request: Request) -> bytes:
        name = request.names(16)[0]
        return self._make(request, name, lambda fd: os.mknod(name, *request.unpack("II"), dir_fd=fd))

    def symlink(self, request: Request) -> bytes:
        name, target, *_ = request.names()
        return self._make(request, name, lambda fd: os.symlink(target, name, dir_fd=fd))

    def link(self, request: Request) -> bytes:
        inode, name = self._cache.by_number[request.unpack("Q")[0]], request.names(8)[0]
        self._writes.send(inode)
        return self._make(request, name, lambda fd: os.link(self._cache.link(inode), name, dst_dir_fd=fd))

    def _hide_if_open(self, folder: Inode, name: bytes) -> bool:
        """The server does not know what is open, so the node keeps such a file under another name."""
        believed = folder.names.get(name)
        try:
            inode = believed.inode if believed and believed.inode else self._cache.find(folder, name)[0]
        except FileNotFoundError:
            return False
        if not inode.opens or not self._cache.is_right(folder, name, Name(inode, 0)):
            return False
        if inode.hidden_as == (folder, name):
            raise error(errno.EBUSY)
        if inode.hidden_as:
            return False
        hidden = b".nfs" + secrets.token_hex(12).encode()
        os.rename(name, hidden, src_dir_fd=self._cache.fd(folder), dst_dir_fd=self._cache.fd(folder))
        inode.hidden_as = inode.place = folder, hidden
        return True

    def remove_hidden(self, inode: Inode) -> None:
        if place := inode.hidden_as:
            inode.hidden_as = None
            place[0].names.pop(place[1], None)
            with contextlib.suppress(OSError), self.changing(place[0]) as fd:
                os.unlink(place[1], dir_fd=fd)

    def unlink(self, request: Request) -> bytes:
        folder, name = self.inode_of(request), request.names()[0]
        with self.changing(folder) as fd:
            if not self._hide_if_open(folder, name):
                self._expire(folder, name)
                os.unlink(name, dir_fd=fd)
        self._cache.remember(folder, name, None)
        return b""

    def _expire(self, folder: Inode, name: bytes) -> None:
        """It may have other names, and then has one link fewer."""
        if (believed := folder.names.pop(name, None)) and believed.inode:
            believed.inode.fetched_at = -float("inf")

    def rmdir(self, request: Request) -> bytes:
        folder, name = self.inode_of(request), request.names()[0]
        with self.changing(folder) as fd:
            self._expire(folder, name)
            os.rmdir(name, dir_fd=fd)
        self._cache.remember(folder, name, None)
        return b""

    def rename(self, request: Request) -> bytes:
        source, target = self.inode_of(request), self._cache.by_number[request.unpack("Q")[0]]
        old, new, *_ = request.names(8)
        with self.changing(source) as source_fd, self.changing(target) as target_fd:
            moved = self._cache.find(source, old)[0]
            if moved.hidden_as == (source, old):
                raise error(errno.EBUSY)
            self._writes.send(moved)
            self._hide_if_open(target, new)
            self._expire(source, old)
            self._expire(target, new)
            os.rename(old, new, src_dir_fd=source_fd, dst_dir_fd=target_fd)
        moved.place = target, new
        self._cache.remember(target, new, moved)
        return b""

    def opendir(self, request: Request) -> bytes:
        cache, folder = self._cache, self.inode_of(request)
        if request.thread != AGENT:
            cache.revalidate(folder)
            self.note_misnaming(folder, request.thread)
            for path in [each for each in self._witness.misled if os.path.dirname(each) == cache.path(folder)]:
                self._witness.listed(request.thread, path)
        with os.scandir(os.fsencode(cache.link(folder))) as listing:
            entries = [(each.inode(), _kind_of(each), each.name) for each in listing]
        self._listings[request.unique] = [
            (folder.status.st_ino, stat.S_IFDIR, name) for name in (b".", b"..")
        ] + entries
        return fuse.open_reply(request.unique)

    def readdir(self, request: Request) -> bytes:
        handle, start, room = request.unpack("QQI")
        return fuse.listing_reply(self._listings[handle], start, room)

    def releasedir(self, request: Request) -> bytes:
        del self._listings[request.unpack("Q")[0]]
        return b""

    def statfs(self, _: Request) -> bytes:
        return fuse.disk_reply(os.statvfs(self._cache.link(self._cache.root)))


def _kind_of(entry: os.DirEntry[bytes]) -> int:
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0
