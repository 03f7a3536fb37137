"""Which locks a rank held as it changed a file."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict

from distlab.history.file_lives import FileLives
from distlab.history.roster import Actor
from distlab.protocol.events import FileChanged

_LOCK_FILE_ENDINGS = (".lock", ".lck", ".pid", "/LOCK")


class Locks:
    """Kernel locks, and the files or folders that a rank makes exclusively and later removes."""

    def __init__(self, lives: FileLives) -> None:
        self._history = lives.history
        self._spans: dict[Actor, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
        for creation, removal in lives.lock_file_turns:
            self._spans[self._history.actor(creation)][creation.path].append((creation.time, removal.time))
        self._taken_in_turn = {creation.path for creation, _ in lives.lock_file_turns}
        self._lock_files = {lock for change in lives.changes for lock in change.locks if lock != change.path}
        self._lock_files |= {creation.path for creation in lives.changes if _is_filelocks(creation)}

    def held(self, change: FileChanged) -> set[str]:
        held = set(change.locks)
        for path, spans in self._spans.get(self._history.actor(change), {}).items():
            turn = bisect_right(spans, change.time, key=lambda span: span[0])
            if turn and change.time <= spans[turn - 1][1] and path != change.path:
                held.add(path)
        return held

    def guard(self, one: FileChanged, other: FileChanged) -> bool:
        """Whether two changes were made under one lock. Two nodes' private files are two locks."""
        disk = self._history.disk
        is_one_file = disk(one.node, one.path) == disk(other.node, other.path)
        common = self.held(one) & self.held(other)
        return any(not is_one_file or disk(one.node, lock) == disk(other.node, lock) for lock in common)

    def is_only_a_lock(self, path: str) -> bool:
        """Such a file holds at most its holder's name, and it does no harm to empty it before locking it."""
        return path in self._lock_files or path.endswith(_LOCK_FILE_ENDINGS)

    def is_taken_in_turn(self, path: str) -> bool:
        """Those who wait for such a file may read it, to learn whether its holder still lives."""
        return path in self._taken_in_turn


def _is_filelocks(change: FileChanged) -> bool:
    """The library may break a lock that seems stale, so its turns do not always pair up."""
    return change.how == "create" and any("-packages/filelock/" in frame[0] for frame in change.stack[-1:])
