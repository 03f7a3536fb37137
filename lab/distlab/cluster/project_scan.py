"""A short look at the project. It stops early, so a project that holds a data set starts as fast as any."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from distlab.history.folder import RunFolder

_MAX_ENTRIES, _MAX_ENTRIES_PER_FOLDER, _MAX_SOURCES, _MAX_SOURCE_BYTES = 5000, 500, 1000, 1 << 18
_SOURCES = (".py", ".sh", ".yaml", ".yml", ".toml", ".cfg", ".sbatch", ".slurm")
_PASSED_OVER = {".git", "__pycache__", "node_modules", "site-packages"}


@dataclass(frozen=True)
class ProjectScan:
    run_folders: tuple[str, ...]
    fingerprint: str
    """A digest of the code and configuration near the top of the project."""


def scan_project(project: str) -> ProjectScan:
    run_folders, sources = [], []
    waiting, budget = deque([project]), _MAX_ENTRIES
    while waiting and budget > 0:
        folder = waiting.popleft()
        try:
            with os.scandir(folder) as listing:
                entries = {entry.name: entry for entry in itertools.islice(listing, _MAX_ENTRIES_PER_FOLDER)}
        except OSError:
            continue
        if folder != project and _is_run_folder(folder, set(entries)):
            run_folders.append(folder)
        elif folder == project or ("pyvenv.cfg" not in entries and "conda-meta" not in entries):
            budget -= len(entries)
            for name, entry in sorted(entries.items()):
                if entry.is_dir(follow_symlinks=False) and name not in _PASSED_OVER:
                    waiting.append(entry.path)
                elif name.endswith(_SOURCES) and not name.endswith("scenario.yaml") and entry.is_file():
                    sources.append(entry.path)
    digest = hashlib.sha256()
    for path in sources[:_MAX_SOURCES]:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            digest.update(os.fsencode(os.path.relpath(path, project)) + b"\0" + file.read(_MAX_SOURCE_BYTES))
    return ProjectScan(tuple(run_folders), digest.hexdigest()[:16])


def _is_run_folder(folder: str, names: set[str]) -> bool:
    return os.path.basename(folder) == ".distlab" or ("scenario.yaml" in names and RunFolder(Path(folder)).is_labs_own)
