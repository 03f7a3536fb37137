"""How the caller's files differ from those that the nodes see, and what would close the gap."""

from __future__ import annotations

import os
import shlex
from functools import cached_property
from pathlib import PurePosixPath

from distlab.base.caller import Caller
from distlab.base.paths import is_within
from distlab.cluster.cluster import Blueprint
from distlab.history.history import History
from distlab.protocol.events import FileChanged

_OF_EACH_NODE = ("/proc", "/sys", "/dev", "/etc", "/.distlab")


class Sight:
    def __init__(self, blueprint: Blueprint, history: History, caller: Caller) -> None:
        plan = blueprint.plan
        self.caller = caller
        self.project = history.run.project
        self.has_image = plan.system.image is not None
        self._history = history
        self._home = blueprint.home
        self.hidden = [os.path.join(disk.path, each) for disk in plan.disks for each in disk.hidden]
        self._given = [disk.path for disk in plan.disks if disk.seed] + [path for _, path in plan.system.read_only]
        self._given += [*_OF_EACH_NODE, *blueprint.files, *dict(plan.system.links)]
        # The user asked for these to start empty.
        self._emptied = [disk.path for disk in plan.disks if not disk.seed and disk.path not in ("/tmp", self._home)]
        self._too_wide = {self._home, "/tmp", *map(str, PurePosixPath(self._home).parents)}
        self._holders = {str(parent) for each in self._given for parent in PurePosixPath(each).parents}

    @cached_property
    def _changed(self) -> set[str]:
        """What the run wrote, made or removed, with the folders above."""
        paths = {event.path for event in self._history.of(FileChanged)}
        return paths | {str(up) for each in set(map(os.path.dirname, paths)) for up in PurePosixPath(each, "_").parents}

    def is_runs_own(self, path: str) -> bool:
        """A node that lacks what the run itself makes is not helped by the caller's old copy."""
        return path in self._changed

    def is_given(self, path: str) -> bool:
        return any(is_within(path, each) for each in self._given) and self._hider(path) is None

    def _hider(self, path: str) -> str | None:
        return next((each for each in self.hidden if is_within(path, each)), None)

    def cure(self, path: str) -> str | None:
        """How to give the nodes a path, or None unless the caller has it and they lack it."""
        if not os.path.exists(path) or self.is_runs_own(path) or any(is_within(path, each) for each in self._emptied):
            return None
        places = list(dict.fromkeys([path, os.path.realpath(path)]))
        if hider := next(filter(None, map(self._hider, places)), None):
            return None if self.is_runs_own(hider) else f"stop hiding {self._history.shorten(hider)}"
        lacking = [each for each in places if not self.is_given(each) and each not in self._holders | self._too_wide]
        return self.mounting(*map(self._folder_for, lacking)) if lacking else None

    def _folder_for(self, path: str) -> str:
        """What lies beside a file is likely to be wanted next."""
        return path if os.path.isdir(path) or os.path.dirname(path) in self._too_wide else os.path.dirname(path)

    def mounting(self, *paths: str) -> str:
        return "pass " + " ".join(f"--mount {self._as_typed(path)}" for path in dict.fromkeys(paths))

    def _as_typed(self, path: str) -> str:
        short = "~" + path[len(self._home) :]
        return short if is_within(path, self._home) and shlex.quote(short[1:]) == short[1:] else shlex.quote(path)

    def surroundings(self) -> list[str]:
        """The folders above the project that are the user's own work, nearest first."""
        return [str(each) for each in PurePosixPath(self.project).parents if str(each) not in self._too_wide]
