"""Which locks a process held as it changed a file."""

from __future__ import annotations

from collections import defaultdict

from distlab.history.history import History
from distlab.protocol.events import FileChanged, FileLocked


class Locks:
    """Kernel locks, and the files or folders that a process makes exclusively and later removes."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._locked = {(event.process, event.path) for event in history.of(FileLocked)}
        self._markers: dict[str, list[tuple[float, float, str]]] = defaultdict(list)
        made: dict[tuple[str, str], float] = {}
        for event in history.of(FileChanged):
            key = (event.process, event.path)
            if event.how in ("create", "mkdir"):
                made[key] = event.time
            elif event.how in ("remove", "rmdir") and key in made:
                self._markers[event.process].append((made.pop(key), event.time, event.path))

    def held(self, event: FileChanged) -> frozenset[str]:
        markers = (path for start, end, path in self._markers[event.process][-200:] if start <= event.time <= end)
        # A file that is opened for writing and locked next is its own lock.
        itself = [event.path] if (event.process, event.path) in self._locked else []
        return frozenset((*event.locks, *markers, *itself))

    def guard(self, one: FileChanged, other: FileChanged, on_one_disk: bool) -> bool:
        """Whether two changes were made under one lock. Two nodes' private files are two locks."""
        disk = self._history.disk
        common = self.held(one) & self.held(other)
        return any(not on_one_disk or disk(one.node, lock) == disk(other.node, lock) for lock in common)
