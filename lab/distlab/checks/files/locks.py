"""Which locks a process held as it changed a file."""

from __future__ import annotations

from collections import defaultdict
from itertools import groupby

from distlab.history.history import History
from distlab.protocol.events import FileChanged, FileLocked


class Locks:
    """Kernel locks, and the files or folders that a process makes exclusively and later removes."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._locked = {(event.process, event.path) for event in history.of(FileLocked)}
        changes = history.of(FileChanged)
        undone = _undone_creations(changes)
        self._markers: dict[int, frozenset[str]] = {}
        """For each change, by its id, the markers that its process held."""
        held: dict[str, frozenset[str]] = defaultdict(frozenset)
        # A file that only one process ever makes excludes no one, and a job may hold thousands of those.
        makers: dict[str, set[str]] = defaultdict(set)
        for event in changes:
            if id(event) in undone:
                makers[event.path].add(event.process)
        for _, moment in groupby(changes, key=lambda event: event.time):
            # One call, such as the rename of a folder, can make several changes at one time.
            at_once = list(moment)
            for event in at_once:
                if id(event) in undone and len(makers[event.path]) > 1:
                    held[event.process] |= {event.path}
            self._markers |= {id(event): held[event.process] for event in at_once if held[event.process]}
            for event in at_once:
                if event.how in ("remove", "rmdir") and event.path in held[event.process]:
                    held[event.process] -= {event.path}

    def held(self, event: FileChanged) -> frozenset[str]:
        # A file that is opened for writing and locked next is its own lock.
        itself = [event.path] if (event.process, event.path) in self._locked else []
        return frozenset((*event.locks, *self._markers.get(id(event), ()), *itself))

    def guard(self, one: FileChanged, other: FileChanged, on_one_disk: bool) -> bool:
        """Whether two changes were made under one lock. Two nodes' private files are two locks."""
        disk = self._history.disk
        common = self.held(one) & self.held(other)
        return any(not on_one_disk or disk(one.node, lock) == disk(other.node, lock) for lock in common)


def _undone_creations(changes: list[FileChanged]) -> set[int]:
    """The ids of the exclusive creations that the same process later undid."""
    made: dict[tuple[str, str], FileChanged] = {}
    undone = set()
    for event in changes:
        key = (event.process, event.path)
        if event.how in ("create", "mkdir"):
            made[key] = event
        elif event.how in ("remove", "rmdir") and key in made:
            undone.add(id(made.pop(key)))
    return undone
