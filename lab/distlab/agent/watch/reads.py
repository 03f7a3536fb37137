"""Holds back the reads that probes report. Only those of what some node wrote matter, which is known at the end."""

from __future__ import annotations

import marshal
import os
from collections.abc import Iterator
from typing import BinaryIO

from distlab.agent.loop import Loop
from distlab.protocol.events import EvidenceLost, FileRead, Stack

# A job reads every file of its data set, so all but the newest wait on disk, at some 80 bytes each.
_READS_IN_MEMORY = 10_000
_BYTES_ON_DISK = 256 << 20

_Read = tuple[str, str, float, bool, Stack]


class HeldReads:
    def __init__(self, loop: Loop, node: str, folder: str = "/tmp") -> None:
        self._loop = loop
        self._path = f"{folder}/.distlab-reads-{node}"
        self._newest: dict[tuple[str, str], FileRead] = {}
        self._older: BinaryIO | None = None
        self._has_lost_some = False

    def clear(self) -> None:
        if self._older:
            self._older.close()
        self._newest, self._older, self._has_lost_some = {}, None, False

    def add(self, read: FileRead) -> None:
        self._newest[read.process, read.path] = read
        if len(self._newest) >= _READS_IN_MEMORY:
            self._move_to_disk()

    def emit(self, paths: set[str]) -> None:
        """Each process's last read of each of these paths."""
        wanted = {
            (process, path): FileRead(process=process, path=path, time=time, found=found, stack=stack)
            for process, path, time, found, stack in self._from_disk()
            if path in paths
        }
        for read in (wanted | {key: read for key, read in self._newest.items() if read.path in paths}).values():
            self._loop.emit(read)

    def _move_to_disk(self) -> None:
        reads, self._newest = self._newest.values(), {}
        # marshal writes an object that it meets again as a reference.
        stacks: dict[str, Stack] = {}
        batch = [(r.process, r.path, r.time, r.found, stacks.setdefault(repr(r.stack), r.stack)) for r in reads]
        try:
            if self._older is None:
                self._older = open(self._path, "xb+", buffering=0)  # noqa: SIM115
                os.unlink(self._path)
            data = marshal.dumps(batch)
            if self._has_lost_some or self._older.seek(0, os.SEEK_END) > _BYTES_ON_DISK:
                self._lose(f"a node read more files than fit in the limit of {_BYTES_ON_DISK >> 20} MB; use --until")
            elif self._older.write(len(data).to_bytes(8, "little") + data) < len(data) + 8:
                self._lose("the disk had no room for the list of files that a node read")
        except OSError as error:
            self._lose(f"the list of files that a node read could not be kept: {error.strerror}")

    def _lose(self, detail: str) -> None:
        if not self._has_lost_some:
            self._has_lost_some = True
            self._loop.emit(EvidenceLost(evidence=[FileRead.TAG], cause="limit", detail=detail))

    def _from_disk(self) -> Iterator[_Read]:
        if self._older:
            self._older.seek(0)
            while size := int.from_bytes(self._older.read(8), "little"):
                if len(data := self._older.read(size)) == size:
                    yield from marshal.loads(data)
