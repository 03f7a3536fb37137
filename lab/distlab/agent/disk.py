"""The node's files: preparing them before a job, and handing them to the lab after it."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator

from distlab.agent.loop import Loop
from distlab.protocol import node_paths
from distlab.protocol.reports import FilePiece
from distlab.protocol.requests import PutFile, SendFiles, SetUp, User

_CHUNK = 1 << 18


def install_kit() -> None:
    for folder in (node_paths.RUN, node_paths.BIN):
        os.makedirs(folder, exist_ok=True)
    os.symlink(f"{node_paths.PACKAGE}/probe/sitecustomize.py", f"{node_paths.LIBRARY}/sitecustomize.py")


def prepare(settings: SetUp, user: User) -> None:
    for path, target in sorted(settings.links.items()):
        _link(path, target)
    for path, text in settings.files.items():
        write_text(path, text)
    for path, mode in settings.owned.items():
        with contextlib.suppress(OSError):
            os.makedirs(path, exist_ok=True)
            os.chown(path, user[0], user[1])
            os.chmod(path, mode)
    for path in settings.sealed:
        with contextlib.suppress(OSError):
            os.chmod(path, 0o555)


def _link(path: str, target: str) -> None:
    with contextlib.suppress(OSError):
        # An image may have an empty folder there. One that another link leads to is the project's, and stays.
        if os.path.realpath(path) == path:
            os.rmdir(path)
    with contextlib.suppress(FileExistsError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if os.path.realpath(path) != os.path.realpath(target):
            os.symlink(target, path)


def make_folder(path: str, user: User) -> None:
    """Other nodes may be making it too."""
    if not os.path.lexists(path):
        make_folder(os.path.dirname(path), user)
        os.makedirs(path, exist_ok=True)
        _give(path, user)


def _give(path: str, user: User) -> None:
    # A network disk may refuse even root, and then gives the file to whomever it takes the node for.
    with contextlib.suppress(PermissionError):
        os.lchown(path, user[0], user[1])


def write_text(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)
    os.chmod(path, 0o755 if text.startswith("#!") else 0o644)


def put(request: PutFile, user: User) -> None:
    """Makes a folder or a link, or writes a piece of a file, of the caller's that could not be mounted."""
    path, mode = request.path, request.mode
    if stat.S_ISDIR(mode):
        os.makedirs(path, exist_ok=True)
        if os.getuid() not in (0, os.stat(path).st_uid):
            return  # The runtime has made it, on the way to a mount.
    elif stat.S_ISLNK(mode):
        os.symlink(request.link, path)
    else:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab" if request.is_continued else "wb") as file:
            file.write(request.payload)
        os.utime(path, ns=(request.mtime_ns, request.mtime_ns))
    _give(path, user)
    if not stat.S_ISLNK(mode):
        os.chmod(path, stat.S_IMODE(mode))


def remove(paths: Iterable[str]) -> None:
    for path in paths:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            with contextlib.suppress(OSError):
                os.unlink(path)


def clear_shared_memory() -> None:
    remove(glob.glob("/dev/shm/*") + glob.glob("/dev/shm/.*"))


def is_full(folder: str) -> bool:
    status = os.statvfs(folder)
    return status.f_blocks > 0 and status.f_bavail * status.f_frsize < _CHUNK


def modified_since(folders: list[str], time_ns: int) -> Iterator[str]:
    """What a run that was not watched wrote, going by the files' times."""
    for folder in folders:
        for parent, children, names in os.walk(folder):
            children[:] = [name for name in children if not os.path.ismount(f"{parent}/{name}")]
            for name in names if "__pycache__" not in parent else ():
                with contextlib.suppress(OSError):
                    if os.lstat(f"{parent}/{name}").st_ctime_ns >= time_ns:
                        yield f"{parent}/{name}"


def send_files(loop: Loop, paths: Iterable[str], request: SendFiles) -> None:
    """Sends each regular file that matches `stored` and is not too large, and lists the others."""
    is_stored = re.compile(request.stored, re.DOTALL).match
    for path in paths:
        try:
            # No link is followed, and a FIFO must not block the agent.
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            continue
        status = os.fstat(fd)
        if stat.S_ISREG(status.st_mode) and os.readlink(f"/proc/self/fd/{fd}") == path:
            has_content = status.st_size <= request.largest and is_stored(path) is not None
            piece = FilePiece(path=path, size=status.st_size, has_content=has_content, is_last=False)
            while not piece.is_last:
                piece.payload = os.read(fd, _CHUNK) if has_content else b""
                piece.is_last = len(piece.payload) < _CHUNK
                loop.send(piece)
        os.close(fd)
