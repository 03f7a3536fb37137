"""Holds back the reads that probes report. Only those of what some node wrote matter, which is known at the end."""

from __future__ import annotations

import marshal
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from distlab.agent.loop import Loop
from distlab.protocol.events import EvidenceLost, FileRead, FileSeen, Stack
from distlab.protocol.probe_channel import Looked

# A job reads every file of its data set, so all but the newest wait on disk, at some 100 bytes each.
_READS_IN_MEMORY = 10_000
_BYTES_ON_DISK = 256 << 20

_Gist = tuple[Any, ...]
"""A process, a path, how and where it looked, and what it saw."""
_Repeats = tuple[float, float, int, list[int], Stack]
"""The times of the first and the last such look, their number, the threads busy at the last, and the stack."""


class HeldReads:
    def __init__(self, loop: Loop, node: str, folder: str = "/tmp") -> None:
        self._loop = loop
        self._path = f"{folder}/.distlab-reads-{node}"
        self._newest: dict[_Gist, _Repeats] = {}
        self._older: BinaryIO | None = None
        self._has_lost_some = False

    def clear(self) -> None:
        if self._older:
            self._older.close()
        self._newest, self._older, self._has_lost_some = {}, None, False

    def add(self, process: str, look: Looked) -> None:
        lines = sum(frame[1] << 4 * depth for depth, frame in enumerate(look.stack))
        gist = (process, look.path, look.how, look.size, look.pattern, look.modified_ns, lines)
        _join(self._newest, gist, (look.time, look.time, 1, look.busy_threads, look.stack))
        if len(self._newest) >= _READS_IN_MEMORY:
            self._move_to_disk()

    def emit(self, paths: set[str]) -> None:
        wanted: dict[_Gist, _Repeats] = {}
        for batch in (self._from_disk(), self._newest.items()):
            for gist, repeats in batch:
                if gist[1] in paths:
                    _join(wanted, gist, repeats)
        for (process, path, how, size, pattern, *_), (first, last, count, busy, stack) in wanted.items():
            found = size is not None
            # A rank learns that a file is there the first time that it sees it.
            kind, time = (FileSeen, first) if found and how == "test" else (FileRead, last)
            read = kind(time=time, process=process, path=path, found=found, how=how, stack=stack)
            read.size, read.pattern, read.count, read.busy_threads = size, pattern, count, busy
            self._loop.emit(read)

    def _move_to_disk(self) -> None:
        reads, self._newest = self._newest, {}
        # marshal writes an object that it meets again as a reference.
        stacks: dict[str, Stack] = {}
        batch = [(gist, (*times, stacks.setdefault(repr(stack), stack))) for gist, (*times, stack) in reads.items()]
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

    def _from_disk(self) -> Iterator[tuple[_Gist, _Repeats]]:
        if self._older:
            self._older.seek(0)
            while size := int.from_bytes(self._older.read(8), "little"):
                if len(data := self._older.read(size)) == size:
                    yield from marshal.loads(data)


def _join(looks: dict[_Gist, _Repeats], gist: _Gist, later: _Repeats) -> None:
    earlier = looks.get(gist)
    looks[gist] = (earlier[0], later[1], earlier[2] + later[2], later[3], earlier[4]) if earlier else later
