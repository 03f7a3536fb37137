"""Files of a group or a user that a user namespace does not know.

An ordinary user's namespace holds one user and one group. An overlay in it cannot change anything that has another,
nor anything in a folder that does. So the layer above the caller's folder gets the caller's own copies of those.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import stat
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path

# A project may hold a data set, which jobs only read. The search goes further once it has found something.
_FIRST_LOOK, _MOST_ENTRIES, _MOST_PER_FOLDER = 2000, 20_000, 500
_MOST_BYTES = 2 << 30
_ONLY_READ = ("/.git/objects", "/node_modules", "/site-packages")
_ACCESS = ((os.R_OK, stat.S_IRUSR), (os.W_OK, stat.S_IWUSR), (os.X_OK, stat.S_IXUSR))


def is_foreign(path: str) -> bool:
    """An access list names more users or groups."""
    try:
        status = os.lstat(path)
        if (status.st_uid, status.st_gid) != (os.getuid(), os.getgid()):
            return True
        return any(name.startswith("system.posix_acl") for name in os.listxattr(path, follow_symlinks=False))
    except OSError:
        return False


def first_foreign(path: str) -> str | None:
    """The path itself, or the nearest folder above it that exists, if that is foreign. Root keeps everyone's ids."""
    there = next(str(each) for each in (Path(path), *Path(path).parents) if os.path.lexists(each))
    return there if os.getuid() and is_foreign(there) else None


def copy_foreign(seed: str, layer: Path, left_out: Collection[str]) -> None:
    """The smallest files go first, and what cannot be copied stays as it is."""
    folders, files = set[Path](), []
    for relative in _foreign_entries(seed, left_out) if os.getuid() else ():
        with contextlib.suppress(OSError):
            status = os.lstat(Path(seed, relative))
            folders.update(relative.parents[:-1])
            if stat.S_ISDIR(status.st_mode):
                folders.add(relative)
            elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                files.append((status.st_size, relative))
    for relative in folders:
        (layer / relative).mkdir(parents=True, exist_ok=True)
    room = min(_MOST_BYTES, shutil.disk_usage(layer).free // 4) if files else 0
    for size, relative in sorted(files):
        if (room := room - size) < 0:
            break
        try:
            shutil.copyfile(Path(seed, relative), layer / relative, follow_symlinks=False)
            _copy_status(Path(seed, relative), layer / relative)
        except OSError:
            (layer / relative).unlink(missing_ok=True)
    for relative in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            _copy_status(Path(seed, relative), layer / relative)


def _foreign_entries(seed: str, left_out: Collection[str]) -> Iterator[Path]:
    waiting, seen, limit = deque([""]), 0, _FIRST_LOOK
    while waiting and seen < limit:
        folder, entries = waiting.popleft(), []
        with contextlib.suppress(OSError), os.scandir(os.path.join(seed, folder)) as listing:
            entries = list(itertools.islice(listing, _MOST_PER_FOLDER))
        seen += len(entries)
        for entry in entries:
            if (relative := os.path.join(folder, entry.name)) in left_out or entry.path.endswith(_ONLY_READ):
                continue
            if entry.is_dir(follow_symlinks=False):
                waiting.append(relative)
            if is_foreign(entry.path):
                limit = _MOST_ENTRIES
                yield Path(relative)


def _copy_status(source: Path, copy: Path) -> None:
    """The caller owns the copy, and may do with it just what they could with the original."""
    if not source.is_symlink():
        status = source.stat()
        rights = sum(bit for access, bit in _ACCESS if os.access(source, access))
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
        copy.chmod(stat.S_IMODE(status.st_mode) & 0o077 | rights)
