"""Stores what probes send in bulk. It goes straight to the run folder, and takes no room in the history."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from distlab.execution.secrets import Secrets
from distlab.history.folder import RunFolder
from distlab.protocol.events import DataStored, Event, EvidenceLost
from distlab.protocol.reports import BulkData

MAX_DATA_BYTES = 8 << 30


class BulkStore:
    def __init__(self, folder: RunFolder, secrets: Secrets, record: Callable[[Event], None]) -> None:
        self._folder = folder
        self._secrets = secrets
        self._record = record
        self._files: dict[tuple[str, str], Path] = {}
        self._bytes = 0

    def add(self, piece: BulkData, clock_lead: float) -> None:
        self._bytes += len(piece.payload)
        if self._bytes > MAX_DATA_BYTES:
            detail = f"probes sent more data than the limit of {MAX_DATA_BYTES >> 30} GB; shorten the run with --until"
            self._record(EvidenceLost(evidence=[BulkData.TAG], cause="limit", detail=detail))
            return
        if (key := (piece.process, piece.name)) not in self._files:
            self._folder.data.mkdir(exist_ok=True)
            name = re.sub(r"[^\w-]+", "-", self._secrets.mask(piece.name), flags=re.ASCII)[:60]
            self._files[key] = self._folder.data / f"{len(self._files) + 1}-{name}.bin"
            path = f"data/{self._files[key].name}"
            self._record(DataStored(process=piece.process, name=piece.name, file=path, clock_lead=clock_lead))
        with self._files[key].open("r+b" if self._files[key].exists() else "w+b") as file:
            # A secret can straddle two pieces.
            start = file.seek(max(0, file.seek(0, 2) - self._secrets.longest))
            data = self._secrets.mask_bytes(file.read() + piece.payload)
            file.seek(start)
            file.write(data)
