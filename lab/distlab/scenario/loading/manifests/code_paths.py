"""Where the project stands in for the code that an image would hold, as at /workspace."""

from __future__ import annotations

import os
import posixpath
import sys
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from distlab.base.paths import is_within
from distlab.scenario.loading.folders import is_system

# Every node has these already, and needs what is in them.
_OWN_FOLDERS = ("/", "/tmp", "/var/tmp", "/opt", "/home", "/root", "/mnt", "/srv")


def choose_project(manifest: Path, working_folder: Path, scripts: Iterable[str]) -> Path:
    """The nearest folder that holds a script: the manifest's, one above it up to the caller's, or the caller's."""
    above = [each for each in manifest.parents[1:] if each.is_relative_to(working_folder)]
    candidates, scripts = [manifest.parent, *above, working_folder], list(scripts)
    found = (folder for folder in candidates for script in scripts if _tail_in(str(folder), script))
    return next(found, manifest.parent)


def _tail_in(project: str, path: str) -> str | None:
    """The longest end of an absolute path that is a file of the project, or a relative path that is one."""
    parts = PurePosixPath(posixpath.normpath(path)).parts
    tails = ["/".join(parts[at:]) for at in range(1, len(parts))] if path.startswith("/") else [path]
    return next((tail for tail in tails if os.path.isfile(os.path.join(project, tail))), None)


class CodePaths:
    def __init__(self, project: str, home: str) -> None:
        self.project, self._home = project, home
        self.links: dict[str, str] = {}

    def place(self, path: str) -> str:
        """Where a path of the pods' really is: relative to the project if a link leads there."""
        link = max((each for each in self.links if is_within(path, each)), key=len, default=None)
        return path if link is None else posixpath.normpath(posixpath.join(self.links[link], "." + path[len(link) :]))

    def is_linked(self, path: str) -> bool:
        return self.place(path) != path or is_within(path, self.project)

    def can_link(self, folder: str) -> bool:
        holds_a_mount = any(is_within(own, folder) for own in (self.project, self._home, sys.prefix, sys.base_prefix))
        return not (folder in _OWN_FOLDERS or is_system(folder) or holds_a_mount)

    def find_script(self, path: str) -> bool:
        """Links the folder that would hold a script at this absolute path. False if the project has no such file."""
        if self.is_linked(path):
            return os.path.exists(os.path.join(self.project, self.place(path)))
        if (tail := _tail_in(self.project, path)) is None:
            return os.path.exists(path)
        folder = posixpath.normpath(path).removesuffix(tail).rstrip("/") or "/"
        if self.can_link(folder):
            self.links[folder] = "."
        elif self.can_link(inner := posixpath.join(folder, first := tail.partition("/")[0])):
            self.links[inner] = first
        else:
            self.links[path] = tail
        return True

    def enter(self, folder: str, scripts: list[str], is_a_volume: bool) -> None:
        """Links a folder in which a command starts these relative scripts. A volume may get its code otherwise."""
        if self.can_link(folder):
            for script in scripts:
                if not self.is_linked(folder) and _tail_in(self.project, path := posixpath.join(folder, script)):
                    self.find_script(path)
            if not (self.is_linked(folder) or is_a_volume):
                self.links[folder] = "."
