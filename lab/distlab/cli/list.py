"""`distlab list`."""

from __future__ import annotations

import contextlib
import enum
import itertools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from distlab.base.errors import ScenarioError
from distlab.cli.stored import recent_runs
from distlab.history.folder import RunFolder
from distlab.lab.stored import StoredRun
from distlab.report.text import clip, for_log
from distlab.scenario.loading.bundled import bundled_scenarios

_PASSED_OVER = (".", "node_modules", "site-packages")
_MOST_FOLDERS, _MOST_ENTRIES = 2000, 500
_GALLERY = "gallery/"
Row = tuple[str, str]


class Subject(str, enum.Enum):
    SCENARIOS = "scenarios"
    GALLERY = "gallery"
    RUNS = "runs"


def list_command(
    subject: Annotated[
        Subject, typer.Argument(metavar="[scenarios|gallery|runs]", show_default=False)
    ] = Subject.SCENARIOS,
) -> None:
    """List the bundled scenarios and those below this folder, or the stored runs."""
    if subject is Subject.RUNS:
        _print("Runs, newest first", [(str(path), _outcome(RunFolder(path))) for path in recent_runs()])
        return
    bundled = bundled_scenarios()
    rows = [(name, _description(file)) for name, file in bundled.items() if not name.startswith(_GALLERY)]
    gallery = [(name, _description(file)) for name, file in bundled.items() if name.startswith(_GALLERY)]
    if subject is Subject.GALLERY:
        _print("Known bugs, broken and fixed", gallery)
        return
    more = f"{len(gallery)} scenarios of known bugs and their fixes; `distlab list gallery` shows them."
    _print("Bundled scenarios", [*rows, (f"{_GALLERY}...", more)] if gallery else rows)
    if own := [file for file in _scenario_files() if file.resolve() not in bundled.values()]:
        print()
        _print("In this folder", [(str(file), _description(file)) for file in own])


def _print(title: str, rows: list[Row]) -> None:
    print(f"{title}:" if rows else f"{title}: none")
    width = max((len(name) for name, _ in rows), default=0)
    room = max(shutil.get_terminal_size().columns - width - 5, 20) if sys.stdout.isatty() else 300
    for name, text in rows:
        print(for_log(f"  {name:{width}}  {clip(text, room)}".rstrip()))


def _description(file: Path) -> str:
    """The comment with which a file starts."""
    from distlab.scenario.loading.text import read_text
    from distlab.scenario.model import limits

    with contextlib.suppress(ScenarioError):
        lines = read_text(file, limits.FILE_BYTES).splitlines()
        comments = (line.lstrip("# ") for line in itertools.takewhile(lambda line: line.startswith("#"), lines))
        return next((text for text in comments if text and not text.startswith("yaml-language-server")), "")
    return ""


def _scenario_files() -> Iterator[Path]:
    """Looks only so far, since a project may hold a data set."""
    folders = [Path()]
    for folder in itertools.islice(folders, _MOST_FOLDERS):
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            if RunFolder(folder).exists or (folder.name and (folder / "pyvenv.cfg").exists()):
                continue
            for entry in sorted(itertools.islice(listing, _MOST_ENTRIES), key=lambda entry: entry.name):
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith(_PASSED_OVER):
                    folders.append(folder / entry.name)
                elif f".{entry.name}".endswith(".scenario.yaml") and entry.is_file():
                    yield folder / entry.name


def _outcome(folder: RunFolder) -> str:
    from distlab.report.wording import brief_gist
    from distlab.runtimes.scratch import is_alive

    try:
        result = StoredRun(folder.path).result
    except ScenarioError:
        return "its result.json cannot be read"
    if result is None:
        return "running" if is_alive(folder.path) else "cut short; `distlab check` judges what was recorded"
    return f"{result.verdict:8}{brief_gist(result)}"
