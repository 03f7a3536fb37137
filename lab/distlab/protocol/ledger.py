"""The files that kept interpreters have loaded, by which a later lab knows whether those are out of date.

A ledger is a file in memory. Each entry is a file's state and its path, and ends with a zero byte.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator

NAME = "distlab-ledger"
TEMPLATE_FD = 3
"""Where a warm interpreter finds it, if its keeper is kept."""

_entered: set[str] = set()


def _state_of(path: bytes, loaded_since_ns: int | None = None) -> bytes:
    try:
        status = os.stat(path)
    except OSError:
        return b"absent"
    if loaded_since_ns is not None and loaded_since_ns <= status.st_mtime_ns <= time.time_ns():
        return b"changed-while-loading"
    return b"%d,%d,%d" % (status.st_ino, status.st_size, status.st_mtime_ns)


def enter(ledger: int, paths: Iterable[str], loaded_since_ns: int | None = None) -> None:
    entries = (b"%s %s\0" % (_state_of(path, loaded_since_ns), path) for path in map(os.fsencode, paths))
    os.write(ledger, b"".join(entries))


def _is_inherited() -> bool:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/self/fd/{TEMPLATE_FD}").startswith(f"/memfd:{NAME}")
    return False


@contextlib.contextmanager
def entering_imports() -> Iterator[None]:
    """A warm interpreter does all of its imports under this, or an edit to those files would go unseen."""
    began_ns, is_kept = time.time_ns(), _is_inherited()
    yield
    if is_kept:
        files = loaded_files() - _entered
        enter(TEMPLATE_FD, files, began_ns)
        _entered.update(files)


def let_go() -> None:
    """For a fork that moves into a node."""
    if _is_inherited():
        os.close(TEMPLATE_FD)


def loaded_files() -> set[str]:
    """This process's modules and native libraries."""
    # A lazy module may import on any attribute that is asked of it.
    spaces = [object.__getattribute__(each, "__dict__") for each in list(sys.modules.values()) if _is_module(each)]
    files = {file for space in spaces if isinstance(file := space.get("__file__"), str)}
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        files |= {line.rstrip("\n").split(maxsplit=5)[-1] for line in maps if line.split()[1] == "r-xp"}
    return {file for file in files if file.startswith("/") and os.path.isfile(file)}


def _is_module(value: object) -> bool:
    return issubclass(type(value), type(sys))


def first_changed(entries: bytes, moved: tuple[str, str]) -> str | None:
    """A file that is no longer as it was entered. `moved` is a folder's place in nodes, and its place here."""
    there, here = map(os.fsencode, moved)
    for entry in set(entries.split(b"\0")[:-1]):
        state, _, path = entry.partition(b" ")
        if path.startswith(there):
            path = here + path[len(there) :]
        if _state_of(path) != state:
            return os.fsdecode(path)
    return None
