"""Brings run folders home from the hosts of `pytest --tx ssh=...`. They travel inside the tests' reports."""

from __future__ import annotations

import contextlib
import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import pytest

from distlab.pytest_plugin.folders import new_folder

# A report is held in memory at both ends.
MOST_BYTES = 256 << 20


def pack_folder(folder: str) -> bytes:
    """The smallest files go first, so a folder that is too large loses checkpoints and not its verdict."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                sizes[file] = file.stat().st_size
    room, left_behind = MOST_BYTES, []
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for file in sorted(sizes, key=sizes.__getitem__):
            try:
                if sizes[file] > room:
                    raise OSError(f"past the limit of {MOST_BYTES >> 20} MB for one run")
                archive.write(file, file.relative_to(folder))
                room -= sizes[file]
            except (OSError, ValueError) as error:
                left_behind.append(f"{file}: {error}\n")
        if left_behind:
            archive.writestr("left-behind.txt", "".join(left_behind).encode(errors="backslashreplace"))
    return data.getvalue()


class RemoteRunFolders:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._moves: dict[str, dict[str, str]] = {}
        """For each test in progress, where each of its folders was and is."""

    def take(self, report: pytest.TestReport) -> None:
        """Unpacks the report's run folders, and makes it name them."""
        moves = self._moves.setdefault(report.nodeid, {})
        records = vars(report).get("distlab_runs", [])
        for record in [each for each in records if "archive" in each]:
            there, data = record["result"]["folder"], record.pop("archive")
            try:
                here = new_folder(self._config, report.nodeid)
                with zipfile.ZipFile(io.BytesIO(data)) as archive:
                    archive.extractall(here)
            except (OSError, pytest.fail.Exception) as error:
                record["result"]["folder"] = f"{there} (on the worker; it could not be brought here: {error})"
                continue
            moves[there] = str(here)
            for file in (here / "result.json", *here.glob("cells/*/result.json")):
                with contextlib.suppress(OSError, ValueError):
                    file.write_text(json.dumps(_moved(json.loads(file.read_bytes()), moves), indent=2) + "\n")
        if moves:
            for record in records:
                record["result"] = _moved(record["result"], moves)
            for name in ("longrepr", "sections", "user_properties"):
                setattr(report, name, _moved(getattr(report, name), moves))
        if report.when == "teardown":
            del self._moves[report.nodeid]


def _moved(value: Any, moves: dict[str, str]) -> Any:
    if isinstance(value, str):
        # One folder's name may begin with another's.
        there = max((each for each in moves if each in value), key=len, default=None)
        return value.replace(there, moves[there]) if there else value
    if isinstance(value, list | tuple):
        return type(value)(_moved(each, moves) for each in value)
    if isinstance(value, dict):
        return {key: _moved(each, moves) for key, each in value.items()}
    if type(value).__module__.startswith("_pytest._code"):
        vars(value).update(_moved(vars(value), moves))
    return value
