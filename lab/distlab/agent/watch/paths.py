"""Finds the file that a path in a system call means, and reports the links that lead to it."""

from __future__ import annotations

import os

from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.agent.process.tracer import Syscall
from distlab.protocol.events import Linked
from distlab.protocol.node_paths import is_on_disk

_AT_CWD = -100


class PathResolver:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.links: set[tuple[str, str]] = set()
        self._explained: set[tuple[str, str]] = set()

    def resolve(self, call: Syscall, folder_argument: int | None, name_argument: int) -> str:
        """The absolute path with the links in its folders resolved, or "" if it is no file on a disk."""
        path = os.fsdecode(call.process.read_string(call.arguments[name_argument]))
        if not path or (path.startswith("/") and not is_on_disk(path)):
            return ""
        if not path.startswith("/"):
            fd = _AT_CWD if folder_argument is None else call.integer(folder_argument)
            start = kernel.link_target(f"/proc/{call.thread.tid}/{'cwd' if fd == _AT_CWD else f'fd/{fd}'}") or ""
            path = f"{start.removesuffix(' (deleted)')}/{path}"
        folder, _, name = path.rstrip("/").rpartition("/")
        real = _real_folder(folder := folder or "/")
        if real != folder:
            self._report_links(folder, real)
        path = f"{real.rstrip('/')}/{name}"
        return os.path.normpath(path) if name in ("", ".", "..") else path

    def follow(self, path: str) -> str:
        """The file behind a resolved path that may itself be a link."""
        if not os.path.islink(path):
            return path
        real = os.path.realpath(path)
        self._report_links(path, real)
        return real

    def _report_links(self, spelt: str, real: str) -> None:
        if (spelt, real) in self._explained or not is_on_disk(real):
            return
        self._explained.add((spelt, real))
        reached = "/"
        for name in spelt.split("/"):
            step = os.path.normpath(os.path.join(reached, name))
            reached = os.path.realpath(step) if os.path.islink(step) else step
            if reached != step and (step, reached) not in self.links:
                self.links.add((step, reached))
                self._loop.emit(Linked(link=step, target=reached))


def _real_folder(folder: str) -> str:
    try:
        fd = os.open(folder, os.O_PATH)
    except OSError:
        # Another rank may just have removed it, and then a failed removal in it is evidence.
        return os.path.realpath(folder)
    try:
        return os.readlink(f"/proc/self/fd/{fd}").removesuffix(" (deleted)")
    finally:
        os.close(fd)
