"""Writes each rank's output to its own log."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from distlab.history.batch_scripts import is_scripts_shell
from distlab.history.folder import RunFolder
from distlab.history.roster import Actor, Process, Roster

_MAX_OPEN_FILES = 100
_MAX_MASKED_LINES = 500_000


class Logs:
    def __init__(self, folder: RunFolder, roster: Roster) -> None:
        self._folder = folder
        self._roster = roster
        self._files: dict[Path, BinaryIO] = {}
        self._held: dict[str, Path] = {}
        self._as_printed: dict[str, str] = {}
        """The lines that are stored with a secret masked."""
        folder.logs.mkdir(exist_ok=True)

    def write(self, process: Process, data: bytes, as_printed: bytes) -> None:
        """A process that may yet join a group has its output held aside until its rank is known."""
        if data != as_printed and len(self._as_printed) < _MAX_MASKED_LINES:
            pairs = zip(*(_lines(each) for each in (data, as_printed)), strict=False)
            self._as_printed |= {stored: printed for stored, printed in pairs if stored != printed}
        owner = next((each for each in process.lineage() if each.identity), process)
        if is_scripts_shell(process):
            path = self._folder.log_file(Actor(process.job, process.node, "launcher"))
        elif owner.role == "starter" and process.joining is None and process.exit is None:
            name = f"{process.job}.unranked.{process.id.replace(':', '.')}.log"
            path = self._held.setdefault(process.id, self._folder.logs / name)
        else:
            self.release(process.id)
            path = self._folder.log_file(self._roster.actor(process.id))
        self._open(path).write(data)

    def release(self, process_id: str) -> None:
        if held := self._held.pop(process_id, None):
            self._open(held).close()
            del self._files[held]
            with held.open("rb") as text:
                shutil.copyfileobj(text, self._open(self._folder.log_file(self._roster.actor(process_id))))
            held.unlink()

    def _open(self, path: Path) -> BinaryIO:
        if path not in self._files:
            if len(self._files) >= _MAX_OPEN_FILES:
                self._files.pop(next(iter(self._files))).close()
            self._files[path] = path.open("ab")
        return self._files[path]

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()

    def close(self) -> None:
        """Every rank gets a log, even one that printed nothing."""
        for process_id in list(self._held):
            self.release(process_id)
        for process in self._roster.processes.values():
            if process.role == "rank" or process.joining:
                self._open(self._folder.log_file(self._roster.actor(process.id)))
        while self._files:
            self._files.popitem()[1].close()

    def lines(self, actor: Actor) -> Iterator[str]:
        """As they were printed, for reading values: a secret of digits may be part of any number."""
        if (path := self._folder.log_file(actor)).exists():
            with path.open(encoding="utf-8", errors="replace") as file:
                yield from (self._as_printed.get(line.rstrip("\n"), line) for line in file)


def _lines(data: bytes) -> list[str]:
    return [line.decode(errors="replace") for line in data.splitlines()]
