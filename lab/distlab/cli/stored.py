"""Finding and opening stored runs."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path

from distlab.base.errors import ScenarioError
from distlab.history.folder import RunFolder
from distlab.history.result import Result

RUNS = Path(".distlab/runs")


def is_run_folder(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.scenario_file.is_file() and (folder.history_file.is_file() or folder.cells.is_dir())


def recent_runs() -> list[Path]:
    """The run folders that were made in the usual place, newest first."""
    started = {}
    for path in RUNS.glob("*"):
        with contextlib.suppress(OSError):
            if not path.is_symlink() and is_run_folder(path):
                started[path] = RunFolder(path).scenario_file.stat().st_mtime
    return sorted(started, key=lambda path: (started[path], path.name), reverse=True)


def open_run(named: Path | None) -> RunFolder:
    """The folder that was named, or one of whose files was. With no name, the newest run."""
    if named is None:
        if not (recent := recent_runs()):
            raise ScenarioError(f"there is no run in {RUNS}; name a run folder")
        return RunFolder(recent[0].resolve())
    path = Path(os.path.expanduser(named))
    if not os.path.exists(path) and not os.path.exists(path := RUNS / named):
        raise ScenarioError(f"{named}: no such run folder")
    path = path.resolve() if path.is_dir() else path.resolve().parent
    if not is_run_folder(path):
        lacking = "history.jsonl" if RunFolder(path).scenario_file.is_file() else "scenario.yaml"
        raise ScenarioError(f"{shown(path)} is not a run folder: it has no {lacking}")
    return RunFolder(path)


def stored_result(folder: RunFolder) -> Result | None:
    """None for a run whose lab did not live to judge it. Refuses a format that is too new."""
    return folder.read_result() if folder.result_file.exists() else None


def parts_of(folder: RunFolder) -> list[RunFolder]:
    """The folders of a matrix's cells or of repeats, in the order in which they were planned."""
    result = stored_result(folder)
    listed = [Path(each.cell).name for each in result.cells if each.cell] if result else []
    names = listed or sorted(path.name for path in folder.cells.glob("*") if path.is_dir())
    return [RunFolder(folder.cells / name) for name in names]


def shown(path: str | Path) -> str:
    """Relative to the current folder, if it is in there."""
    with contextlib.suppress(ValueError, OSError):
        relative = str(Path(path).relative_to(Path.cwd()))
        return f"./{relative}" if relative.startswith(("-", "~")) else relative
    return str(path)


def command_on(verb: str, folder: str | Path, *more: str) -> str:
    return shlex.join(["distlab", verb, shown(folder), *more])
