"""A cluster's working folder on this machine. Its lock says that the run which made it is alive."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import socket
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from distlab.base.caller import Caller
from distlab.base.errors import LabError


def _roots(caller: Caller) -> Iterator[Path]:
    """/var/tmp comes first because /tmp is often memory, and these folders hold what the nodes write."""
    chosen = caller.variables.get("DISTLAB_STATE_DIR")
    for parent in [chosen] if chosen else ["/var/tmp", caller.variables.get("TMPDIR") or "/tmp", "~/.cache"]:
        yield caller.path(parent).resolve() / f"distlab-{os.getuid()}"


def _is_ours(root: Path) -> bool:
    status = root.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()


def owner() -> str:
    """Only this user on this machine can tell whether a run of theirs is alive."""
    return f"{os.getuid()}@{socket.gethostname()}"


def own_root(caller: Caller, create: bool) -> Path | None:
    """The first of the folders for this user alone."""
    for root in _roots(caller):
        with contextlib.suppress(OSError):
            if create:
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_ours(root):
                return root
    return None


class Scratch:
    def __init__(self, caller: Caller, outside_of: Iterable[str] = ()) -> None:
        """Overlay layers must lie outside what they cover, and mount options cannot hold commas or colons."""
        self.id = secrets.token_hex(6)
        covered = list(outside_of)
        for root in _roots(caller):
            if re.search(r"[,:\\]", str(root)) or any(root.is_relative_to(folder) for folder in covered):
                continue
            with contextlib.suppress(OSError):
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                if _is_ours(root):
                    self.path = root / self.id
                    # The lock is taken first, so that no one ever sees this folder without a live owner.
                    self._lock = os.open(root, os.O_RDONLY)
                    fcntl.flock(self._lock, fcntl.LOCK_SH)
                    self._claim()
                    return
        raise LabError("found no place for the nodes' disks; set DISTLAB_STATE_DIR to a folder outside the project")

    def _claim(self) -> None:
        root_lock = self._lock
        try:
            self.path.mkdir()
            # A folder that belongs to another group hands that down, and a user namespace knows only the caller's own.
            with contextlib.suppress(OSError):
                os.chown(self.path, -1, os.getgid())
            self._lock = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        finally:
            os.close(root_lock)

    def top_layer(self, name: str) -> Path:
        """What is put here covers the caller's folder in the overlay of that name."""
        return self.path / f"{name}.mask"

    def lower_layers(self, name: str, seed: str, hidden: Iterable[str]) -> str:
        """An overlay's `lowerdir` for the caller's folder less some paths. Raises OSError if it cannot hide."""
        link, mask = self.path / f"{name}.seed", self.top_layer(name)
        link.symlink_to(seed)
        mask.mkdir()
        for relative in hidden:
            (mask / relative).parent.mkdir(parents=True, exist_ok=True)
            # To an overlay, the character device 0:0 means "not here". Anyone may make that one.
            os.mknod(mask / relative, stat.S_IFCHR, 0)
        return f"{mask}:{link}"

    def remove(self) -> None:
        remove_tree(self.path)
        os.close(self._lock)


def remove_tree(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        # Overlays and jobs leave folders that not even their owner may enter.
        for parent, folders, _ in os.walk(path):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    with contextlib.suppress(OSError):
                        folder.chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)


def is_alive(path: Path) -> bool:
    """Whether the run that made a scratch folder still holds it."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    finally:
        os.close(fd)
    return False


def dead_folders(caller: Caller) -> list[Path]:
    """The scratch folders of this user's runs that are no longer alive."""
    return _folders(caller, alive=False)


def live_folders(caller: Caller) -> list[Path]:
    return _folders(caller, alive=True)


def _folders(caller: Caller, alive: bool) -> list[Path]:
    found: list[Path] = []
    for root in dict.fromkeys(_roots(caller)):
        with contextlib.suppress(OSError):
            if not _is_ours(root):
                continue
            lock = os.open(root, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                folders = [each for each in root.iterdir() if re.fullmatch(r"[0-9a-f]{12}", each.name)]
                found += [folder for folder in folders if is_alive(folder) == alive]
            finally:
                os.close(lock)
    return found
