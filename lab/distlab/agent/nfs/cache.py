"""What a node believes of a shared folder's files. The folder on the real disk plays the server.

As in Linux's client for NFS version 3, attributes are believed for a time. A name, there or missing, is believed until
new attributes of its folder show a change, and those come with the answer to each request about that folder.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import stat
import time
import weakref
from collections import OrderedDict
from typing import NamedTuple

from distlab.agent.nfs.fuse import ROOT, error

_MOST_DESCRIPTORS, _MOST_NAMES, _MOST_LISTED = 2000, 100_000, 2000


class Name(NamedTuple):
    inode: Inode | None
    cached_at: float


class Misnaming(NamedTuple):
    """A cached name led to an inode that it no longer has on the server."""

    path: str
    cached_at: float
    is_removed: bool


def identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_dev, status.st_ino, stat.S_IFMT(status.st_mode)


def version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size


class Inode:
    def __init__(self, number: int, status: os.stat_result) -> None:
        self.number = number
        self.fd: int | None = None
        self.place: tuple[Inode, bytes] | None = None
        """Where it was last seen, for opening it again."""
        self.status = status
        self.fetched_at = -float("inf")
        self.is_folder = stat.S_ISDIR(status.st_mode)
        self.names: dict[bytes, Name] = {}
        self.changed_here_at = -float("inf")
        """When this node last changed the folder."""
        self.earlier_entries: set[tuple[bytes, int]] | None = None
        """What the folder held when this node first changed it after learning of another's change."""
        self.is_too_large_to_list = False
        self.is_gone = False
        """The server has said that it is no more."""
        self.misnaming: Misnaming | None = None
        self.lookups = self.opens = 0
        self.hidden_as: tuple[Inode, bytes] | None = None
        """Its `.nfs` name, if this node removed it while it was open here."""

    def __del__(self) -> None:
        self.close()

    def forget_names(self) -> None:
        self.names.clear()
        self.earlier_entries = None

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None


class Cache:
    def __init__(self, root: int, attribute_s: float, missing_s: float) -> None:
        self._lifetimes_s = {False: attribute_s, True: missing_s}
        self._began_ns = time.time_ns()
        self._numbers = itertools.count(ROOT + 1)
        self.root = Inode(ROOT, os.fstat(root))
        self.root.fd, self.root.lookups = root, 1
        self.by_number = {ROOT: self.root}
        """Those that the kernel holds."""
        self._known = weakref.WeakValueDictionary({identity(self.root.status): self.root})
        self._with_descriptors: OrderedDict[int, weakref.ref[Inode]] = OrderedDict()
        self._names_kept = 0

    # The server's side.

    def fd(self, inode: Inode) -> int:
        if inode.fd is None:
            assert inode.place
            with contextlib.suppress(FileNotFoundError):
                self.find(*inode.place)
        if inode.fd is None:
            inode.is_gone = True
            raise error(errno.ESTALE)
        return inode.fd

    def link(self, inode: Inode) -> str:
        return f"/proc/self/fd/{self.fd(inode)}"

    def path(self, inode: Inode, name: bytes = b"") -> str:
        own = os.readlink(self.link(inode)).removesuffix(" (deleted)")
        return f"{own}/{os.fsdecode(name)}" if name else own

    def find(self, folder: Inode, name: bytes) -> tuple[Inode, os.stat_result]:
        """What has a name on the server. No belief changes."""
        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.fd(folder))
        status = os.fstat(fd)
        if (inode := self._known.get(identity(status))) is None:
            inode = self._known[identity(status)] = Inode(next(self._numbers), status)
        inode.close()
        inode.fd, inode.place, inode.is_gone = fd, (folder, name), False
        self._with_descriptors[inode.number] = weakref.ref(inode)
        self._with_descriptors.move_to_end(inode.number)
        if len(self._with_descriptors) > _MOST_DESCRIPTORS:
            oldest = self._with_descriptors.popitem(last=False)[1]()
            if oldest and not (oldest.opens or (oldest.is_folder and oldest.lookups)):
                oldest.close()
        return inode, status

    def truth(self, inode: Inode) -> os.stat_result | None:
        """None if it is no more."""
        try:
            status = os.fstat(self.fd(inode))
        except OSError:
            return None
        # A file of the caller's is only covered by a removal, and keeps its count of links.
        is_covered = status.st_ctime_ns < self._began_ns and os.readlink(self.link(inode)).endswith(" (deleted)")
        return None if is_covered or not status.st_nlink else status

    def holder(self, folder: Inode, name: bytes) -> tuple[int, int, int] | None:
        try:
            return identity(os.stat(name, dir_fd=self.fd(folder), follow_symlinks=False))
        except OSError:
            return None

    def is_right(self, folder: Inode, name: bytes, believed: Name) -> bool:
        return self.holder(folder, name) == (believed.inode and identity(believed.inode.status))

    # The node's side.

    def is_fresh(self, inode: Inode) -> bool:
        return time.monotonic() - inode.fetched_at < self._lifetimes_s[inode.is_folder]

    def is_behind(self, inode: Inode) -> bool:
        return (truth := self.truth(inode)) is not None and version(truth) != version(inode.status)

    def fetch(self, inode: Inode, is_own_change: bool = False) -> os.stat_result:
        """Asks the server for the attributes. Raises ESTALE if it is no more."""
        if (status := self.truth(inode)) is None:
            inode.is_gone = True
            inode.forget_names()
            raise error(errno.ESTALE)
        self.learn(inode, status, is_own_change)
        return status

    def learn(self, inode: Inode, status: os.stat_result, is_own_change: bool = False) -> None:
        if version(status) != version(inode.status) and not is_own_change:
            inode.forget_names()
        inode.status, inode.fetched_at = status, time.monotonic()

    def revalidate(self, inode: Inode) -> None:
        self.fetch(inode)
        # Two changes within one tick of the clock leave the same times.
        for name in [name for name, believed in inode.names.items() if not self.is_right(inode, name, believed)]:
            del inode.names[name]

    def attributes(self, inode: Inode) -> os.stat_result:
        if inode.is_gone or not self.is_fresh(inode):
            self.revalidate(inode)
        return inode.status

    def belief(self, folder: Inode, name: bytes) -> Name | None:
        self.attributes(folder)
        believed = folder.names.get(name)
        return None if believed and believed.inode and believed.inode.is_gone else believed

    def before_own_change(self, folder: Inode) -> None:
        # The listing comes first: what another node makes too late for the attributes must not be in it.
        if folder.earlier_entries is None and folder.names and not folder.is_too_large_to_list:
            with contextlib.suppress(OSError), os.scandir(os.fsencode(self.link(folder))) as listing:
                entries = {(each.name, each.inode()) for each in itertools.islice(listing, _MOST_LISTED + 1)}
                folder.is_too_large_to_list = len(entries) > _MOST_LISTED
                folder.earlier_entries = None if folder.is_too_large_to_list else entries
        self.fetch(folder)

    def after_own_change(self, folder: Inode) -> None:
        folder.changed_here_at = time.monotonic()
        with contextlib.suppress(OSError):
            # The disk may give one time to all changes within a tick of its clock, and hide this one from other nodes.
            os.utime(self.link(folder), ns=(folder.status.st_atime_ns, time.time_ns()))
        with contextlib.suppress(OSError):
            self.fetch(folder, is_own_change=True)

    def outlasted_a_race(self, folder: Inode, name: bytes, miss: Name) -> bool:
        """Whether this node and another have both made files there since a miss, as ranks that save their shards do.

        The miss would have been forgotten if the other's had come first. Listings say which files are new, since
        files' times are too coarse for that. With no listing, any file of another node's counts.
        """
        if folder.changed_here_at < miss.cached_at:
            return False
        earlier = folder.earlier_entries or ()
        with contextlib.suppress(OSError), os.scandir(os.fsencode(self.link(folder))) as listing:
            others = (each for each in listing if each.name != name and not folder.names.get(each.name, miss).inode)
            return any((each.name, each.inode()) not in earlier for each in others)
        return False

    def look_up(self, folder: Inode, name: bytes) -> Inode:
        """Asks the server. Raises FileNotFoundError."""
        self.fetch(folder)
        try:
            inode, status = self.find(folder, name)
        except FileNotFoundError:
            self.remember(folder, name, None)
            raise
        self.learn(inode, status)
        self.remember(folder, name, inode)
        return inode

    def remember(self, folder: Inode, name: bytes, inode: Inode | None) -> None:
        self._names_kept += 1
        if self._names_kept > _MOST_NAMES:
            self.forget_all()
        folder.names[name] = Name(inode, time.monotonic())

    def forget_all(self) -> None:
        self._names_kept = 0
        for inode in list(self._known.values()):
            inode.forget_names()
            inode.fetched_at = -float("inf")

    def stop_caching(self) -> None:
        self._lifetimes_s = dict.fromkeys(self._lifetimes_s, 0)

    def lend(self, inode: Inode) -> None:
        """To the kernel, which says when it has no more use for it."""
        inode.lookups += 1
        self.by_number[inode.number] = inode

    def take_back(self, number: int, count: int) -> None:
        inode = self.by_number[number]
        inode.lookups -= count
        if inode.lookups <= 0 and inode is not self.root:
            del self.by_number[number]
