"""Tells a file that is being saved from a log, which stays open for as long as the job runs."""

from __future__ import annotations

from dataclasses import dataclass

# A file is a log once its writer has gone on to other things and left it open this long, or it has stopped growing.
_BRIEF_S, _IDLE_S = 1.0, 3.0
_STEPS_TO_MOVE_ON = 2


@dataclass
class _OpenFile:
    size: int
    seen_at: float
    grew_at: float
    steps: int


class Saves:
    def __init__(self) -> None:
        self._open: dict[tuple[str, str], _OpenFile] = {}

    def began_again(self, process: str, path: str) -> None:
        """A file that is saved at every step may be open at each look, and is no log for that."""
        self._open.pop((process, path), None)

    def unfinished(self, sizes: dict[tuple[str, str], int], steps: dict[str, int], now: float) -> list[str]:
        """Takes in the open files by process and path. A process's `steps` rise as its rank prints or sends."""
        self._open = {
            key: self._open.get(key) or _OpenFile(size, now, now, steps.get(key[0], 0)) for key, size in sizes.items()
        }
        paths = []
        for (process, path), file in self._open.items():
            if file.size != sizes[process, path]:
                file.size, file.grew_at = sizes[process, path], now
            has_moved_on = steps.get(process, 0) - file.steps >= _STEPS_TO_MOVE_ON and now - file.seen_at >= _BRIEF_S
            if not has_moved_on and now - file.grew_at < _IDLE_S:
                paths.append(path)
        return paths
