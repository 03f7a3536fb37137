"""The project's source files as a run saw them. A stack may name any path, so each is vetted before it is read."""

from __future__ import annotations

import io
import os
import re
import stat
import tokenize
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from distlab.base.paths import is_within, shorten
from distlab.history.runs import Run
from distlab.protocol.events import FileChanged, FileKept

_SOURCES = (".py", ".pyw", ".sh", ".bash", ".sbatch", ".slurm")
_LARGEST_FILE = 2 << 20
_LONGEST_LINE = 200
# A secret that begins in the part of a line that is shown ends within this.
_LONGEST_MASKED_LINE = 5000


@dataclass
class SourceFile:
    lines: list[str] = field(default_factory=list)
    """With secrets masked."""
    why_not_shown: str | None = None

    def has(self, number: int, function: str) -> bool:
        """Whether a frame can be of this file. Code may be compiled under any name."""
        is_named = not function.isidentifier() or any(function in line for line in self.lines)
        return 0 < number <= len(self.lines) and is_named

    def line(self, number: int) -> str:
        text = self.lines[number - 1].expandtabs(4).rstrip()
        return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 3] + "..."


class ProjectFiles:
    def __init__(self, main: Run, others: Iterable[Run], began: float, mask: Callable[[str], str]) -> None:
        """`began` is when the run started, by the wall clock. `mask` must keep the ends of lines."""
        self._main = main
        self._began = began
        self._mask = mask
        self._project = main.history.run.project
        self._read: dict[str, SourceFile] = {}
        histories = [run.history for run in (main, *others)]
        self._written = {each.path for history in histories for each in history.of(FileKept)}
        self._written |= {each.path for history in histories for each in history.of(FileChanged) if each.how != "mkdir"}

    def read(self, file: str) -> SourceFile:
        """It has no lines unless the file is the user's own source, inside the project, and as the ranks found it."""
        path = self._main.history.absolute(file)
        if path not in self._read:
            try:
                self._read[path] = self._vet_and_read(path)
            except (OSError, ValueError):
                self._read[path] = SourceFile()
        return self._read[path]

    def _vet_and_read(self, path: str) -> SourceFile:
        if not is_within(path, self._project):
            return SourceFile()
        root, real = os.path.realpath(self._project), os.path.realpath(path)
        # The path that nodes know, with its links followed.
        target = os.path.join(self._project, shorten(real, root))
        if any(is_within(name, written) for name in (path, target) for written in self._written):
            return SourceFile(why_not_shown="the job itself wrote this file")
        if not (is_within(real, root) and self._is_given_to_nodes(path) and self._is_given_to_nodes(target)):
            return SourceFile()
        # Without O_NONBLOCK, a named pipe would hold the lab for ever.
        with open(real, "rb", opener=lambda at, flags: os.open(at, flags | os.O_NONBLOCK | os.O_NOFOLLOW)) as opened:
            status = os.fstat(opened.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE:
                return SourceFile()
            data = opened.read(_LARGEST_FILE)
            changed_at = max(os.fstat(opened.fileno()).st_ctime, os.lstat(path).st_ctime)
        if not (real.endswith(_SOURCES) or data.startswith(b"#!")):
            return SourceFile()
        if changed_at > self._began:
            return SourceFile(why_not_shown="the file was changed during the run")
        # Not `splitlines`, which also breaks at characters that Python does not count, such as a form feed.
        lines = re.split(r"\r\n|\r|\n", _decode(data))
        text = "\n".join(line[:_LONGEST_MASKED_LINE] for line in lines).removesuffix("\n")
        return SourceFile(self._mask(text).split("\n"))

    def _is_given_to_nodes(self, path: str) -> bool:
        history, hidden = self._main.history, self._main.scenario.cluster.hide
        return history.is_user_code(path) and not any(history.matches(pattern, path) for pattern in hidden)


def _decode(data: bytes) -> str:
    """By its byte order mark or its coding line, as Python does."""
    try:
        return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0])
    except (SyntaxError, UnicodeError, LookupError):
        return data.decode("utf-8-sig", "backslashreplace")
