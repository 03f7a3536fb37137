"""Copies the caller's files into a node, where they cannot be mounted."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Collection, Iterator

from distlab.cluster.connection import Connection
from distlab.protocol.requests import PutFile

_CHUNK = 1 << 20


def _walk(source: str, left_out: Collection[str], relative: str = "") -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(os.path.join(source, relative)) as listing:
        entries = list(listing)
        for entry in entries:
            path = os.path.join(relative, entry.name)
            if path not in left_out:
                yield path
                if entry.is_dir(follow_symlinks=False):
                    yield from _walk(source, left_out, path)


def copy_folder(connection: Connection, nodes: list[str], source: str, target: str, left_out: Collection[str]) -> None:
    for relative in _walk(source, left_out):
        copy_entry(connection, nodes, os.path.join(source, relative), os.path.join(target, relative))


def copy_entry(connection: Connection, nodes: list[str], source: str, target: str) -> None:
    """A file, an empty folder or a link. What the caller cannot read, a job could not either."""
    with contextlib.suppress(OSError):
        status = os.lstat(source)
        request = PutFile(path=target, mode=status.st_mode, mtime_ns=status.st_mtime_ns)
        if stat.S_ISLNK(status.st_mode):
            request.link = os.readlink(source)
        for chunk in _chunks(source) if stat.S_ISREG(status.st_mode) else [b""]:
            request.payload = chunk
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                for node in nodes:
                    connection.tell(node, request)
            request.is_continued = True


def _chunks(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield file.read(_CHUNK)
        while chunk := file.read(_CHUNK):
            yield chunk
