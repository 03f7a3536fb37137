"""The kernel's FUSE protocol, version 7.31. A node has only the standard library, and so no libfuse."""

from __future__ import annotations

import contextlib
import errno
import os
import struct
from typing import Any, NamedTuple

from distlab.agent.linux import kernel

DEVICE = "/dev/fuse"
ROOT = 1
OPERATIONS = {
    **{1: "lookup", 2: "forget", 3: "getattr", 4: "setattr", 5: "readlink", 6: "symlink", 8: "mknod", 9: "mkdir"},
    **{10: "unlink", 11: "rmdir", 12: "rename", 13: "link", 14: "open", 15: "read", 16: "write", 17: "statfs"},
    **{18: "release", 20: "fsync", 25: "flush", 26: "init", 27: "opendir", 28: "readdir", 29: "releasedir"},
    **{31: "getlk", 32: "setlk", 33: "setlkw", 34: "access", 35: "create", 36: "interrupt", 42: "batch_forget"},
}
DIRECT_IO, KEEP_CACHE = 1, 2
"""Flags of an open file."""
LONGEST_WRITE = 1 << 20
_POSIX_LOCKS, _ATOMIC_TRUNCATE, _BIG_WRITES, _FLOCK_LOCKS, _AUTO_INVALIDATE, _MANY_PAGES = (
    1 << bit for bit in (1, 3, 5, 10, 12, 22)
)
_NO_SUID, _NO_DEVICES = 2, 4
_IN, _OUT, _ATTRIBUTES = struct.Struct("IIQQIII4x"), struct.Struct("IiQ"), struct.Struct("3Q3q10I")


class Request(NamedTuple):
    operation: str
    unique: int
    inode: int
    thread: int
    body: memoryview
    """Valid only until the next request is read."""

    def unpack(self, form: str) -> tuple[Any, ...]:
        return struct.unpack_from(form, self.body)

    def names(self, offset: int = 0) -> list[bytes]:
        return bytes(self.body[offset:]).split(b"\0")


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def mount(path: str) -> int:
    """Returns the device on which the requests come."""
    device = os.open(DEVICE, os.O_RDWR | os.O_NONBLOCK)
    options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()},allow_other"
    result = kernel.libc.mount(b"nfs", os.fsencode(path), b"fuse.distlab", _NO_SUID | _NO_DEVICES, options.encode())
    kernel.checked(result, "mount")
    return device


class Device:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._buffer = memoryview(bytearray(LONGEST_WRITE + 8192))

    def next_request(self) -> Request | None:
        try:
            size = os.readv(self.fd, [self._buffer])
        except OSError as problem:
            if problem.errno in (errno.EAGAIN, errno.ENOENT):
                return None
            raise
        _, code, unique, inode, _, _, thread = _IN.unpack_from(self._buffer)
        return Request(OPERATIONS.get(code, "unknown"), unique, inode, thread, self._buffer[_IN.size : size])

    def reply(self, unique: int, data: bytes = b"", error_number: int = 0) -> None:
        # Whoever asked may have been killed.
        with contextlib.suppress(FileNotFoundError):
            os.writev(self.fd, [_OUT.pack(_OUT.size + len(data), -error_number, unique), data])


def greeting() -> bytes:
    flags = _POSIX_LOCKS | _FLOCK_LOCKS | _ATOMIC_TRUNCATE | _BIG_WRITES | _AUTO_INVALIDATE | _MANY_PAGES
    return struct.pack("4I2H2IH", 7, 31, 1 << 17, flags, 4096, 3072, LONGEST_WRITE, 1, 256).ljust(64, b"\0")


def _attributes(status: os.stat_result, size: int) -> bytes:
    seconds, nanoseconds = zip(
        *(divmod(each, 10**9) for each in (status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns)), strict=True
    )
    owners = status.st_mode, status.st_nlink, status.st_uid, status.st_gid
    return _ATTRIBUTES.pack(status.st_ino, size, status.st_blocks, *seconds, *nanoseconds, *owners, 0, 1 << 16, 0)


def attributes_reply(status: os.stat_result, size: int) -> bytes:
    """The kernel may keep nothing. All caching is the lab's, which so sees each answer that comes from a cache."""
    return bytes(16) + _attributes(status, size)


def entry_reply(inode: int, status: os.stat_result, size: int, valid_s: int = 0) -> bytes:
    return struct.pack("4Q8x", inode, 0, valid_s, 0) + _attributes(status, size)


def open_reply(handle: int, flags: int = 0) -> bytes:
    return struct.pack("QI4x", handle, flags)


def listing_reply(entries: list[tuple[int, int, bytes]], start: int, room: int) -> bytes:
    """Each entry is an inode's number, its mode and its name."""
    reply = bytearray()
    for index in range(start, len(entries)):
        number, mode, name = entries[index]
        packed = struct.pack("QQII", number, index + 1, len(name), mode >> 12) + name + bytes(-len(name) % 8)
        if len(reply) + len(packed) > room:
            break
        reply += packed
    return bytes(reply)


def disk_reply(disk: os.statvfs_result) -> bytes:
    counts = disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree
    return struct.pack("5Q3I", *counts, disk.f_bsize, disk.f_namemax, disk.f_frsize).ljust(80, b"\0")
