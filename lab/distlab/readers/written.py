"""Which of the files that a run wrote belong to a source."""

from __future__ import annotations

import glob
import os
import posixpath
import re
from collections import defaultdict
from typing import Any

from distlab.base.paths import is_within
from distlab.history.history import History
from distlab.protocol.events import FileChanged, FileKept
from distlab.readers.in_node import digest_of
from distlab.readers.registry import READERS

_MAX_BEHIND_A_LINK = 2000


class WrittenFiles:
    def __init__(self, history: History) -> None:
        self._history = history
        self._matches: dict[tuple[str, str], list[FileKept]] = {}
        self._changes: dict[tuple[str, str], list[FileChanged]] = defaultdict(list)
        for change in history.of(FileChanged):
            self._changes[history.disk(change.node, change.path), change.path].append(change)

    def request(self, kind: str, pattern: str, node: str) -> dict[str, Any] | None:
        """The files for `in_node` to read, or None if the node can have none."""
        if files := self._on(node, self._matching(kind, pattern)):
            return {"files": [self._entry(file) for file in files]}
        if re.search(r"[*?[]", pattern):
            return None
        # The path may be a symlink, or lie below one, to any file that this reader could take.
        name, readable = posixpath.basename(pattern), re.compile(READERS[kind].files)
        kept = self._history.of(FileKept)
        files = self._on(node, [f for f in kept if f.path.endswith(f"/{name}") or readable.search(f.path)])
        entries = [self._entry(file) for file in files[:_MAX_BEHIND_A_LINK]]
        return {"files": entries, "within": self._history.absolute(pattern)} if entries else None

    def why_missing(self, kind: str, pattern: str, node: str) -> str:
        if disks := sorted({file.disk for file in self._matching(kind, pattern)}):
            return f"{pattern} was written on the disk of {' and '.join(disks)}, and not on that of {node}"
        if READERS[kind].library:
            missing = f"this run wrote no {kind} data in {pattern}"
        else:
            missing = f"this run did not write {pattern}"
        whole = self._history.absolute(pattern)
        in_project = is_within(whole, self._history.run.project)
        if in_project and (os.path.exists(whole) or any(glob.iglob(pattern, root_dir=self._history.run.project))):
            return f"{missing}; there is only the caller's old copy, which does not count"
        return missing

    def _matching(self, kind: str, pattern: str) -> list[FileKept]:
        if (kind, pattern) not in self._matches:
            history, reader = self._history, READERS[kind]
            self._matches[kind, pattern] = [
                file
                for file in history.of(FileKept)
                if history.matches(pattern, file.path)
                # A JSON or CSV file that the scenario names itself may have any name.
                if re.search(reader.files, file.path)
                or not (reader.library or history.matches(pattern, posixpath.dirname(file.path)))
            ]
        return self._matches[kind, pattern]

    def _on(self, node: str, files: list[FileKept]) -> list[FileKept]:
        """Those that a node sees, with version_9 before version_10."""
        seen = [file for file in files if file.disk == self._history.disk(node, file.path)]
        return sorted(seen, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.path))

    def _entry(self, file: FileKept) -> dict[str, Any]:
        # Nodes write to copies, so the caller's file is still as the run found it.
        had_old_copy = os.path.isfile(file.path)
        entry = {"path": file.path, "name": self._history.shorten(file.path), "had_old_copy": had_old_copy}
        if not had_old_copy:
            return entry
        try:
            size = os.path.getsize(file.path)
            if size and self._may_have_kept(file, size):
                return {**entry, "old": {"size": size, "digest": digest_of(file.path, size)}}
        except OSError:
            pass  # What the caller cannot read, no node could build on.
        return entry

    def _may_have_kept(self, file: FileKept, old_size: int) -> bool:
        """Whether the run may have left the old content in place, and at most added to it."""
        changes = self._changes[file.disk, file.path]
        if not changes:
            # The run was not watched, or the file came with a folder that was renamed.
            return file.size > old_size
        if not changes[0].existed:
            return False
        return all(
            change.how == "append" or (change.how == "update" and all(r[0] >= old_size for r in change.ranges))
            for change in changes
        )
