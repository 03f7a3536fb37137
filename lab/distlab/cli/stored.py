"""Finding and opening stored runs."""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path

from distlab.base.caller import Caller
from distlab.base.errors import ScenarioError
from distlab.history.folder import RunFolder
from distlab.lab.stored import StoredRun, open_stored

RUNS = Path(".distlab/runs")


def recent_runs() -> list[Path]:
    """The run folders that were made in the usual place, newest first."""
    started = {}
    for path in RUNS.glob("*"):
        with contextlib.suppress(OSError):
            if not path.is_symlink() and RunFolder(path).exists:
                started[path] = RunFolder(path).scenario_file.stat().st_mtime
    return sorted(started, key=lambda path: (started[path], path.name), reverse=True)


def find_run(named: Path | None) -> StoredRun:
    """The folder that was named, or one of whose files was. With no name, the newest run."""
    if named is None:
        if not (recent := recent_runs()):
            raise ScenarioError(f"there is no run in {RUNS}; name a run folder")
        return StoredRun(recent[0].resolve())
    caller = Caller.now()
    is_an_id = not os.path.exists(caller.path(named)) and os.path.exists(RUNS / named)
    return open_stored(RUNS / named if is_an_id else named, caller)


def shown(path: str | Path) -> str:
    """Relative to the current folder, if it is in there."""
    with contextlib.suppress(ValueError, OSError):
        relative = str(Path(path).relative_to(Path.cwd()))
        return f"./{relative}" if relative.startswith(("-", "~")) else relative
    return str(path)


def command_on(verb: str, folder: str | Path, *more: str) -> str:
    return shlex.join(["distlab", verb, shown(folder), *more])
