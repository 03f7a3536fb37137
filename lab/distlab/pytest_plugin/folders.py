"""Where the run folders of tests go."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from datetime import datetime
from pathlib import Path

import pytest

from distlab.history.folder import RunFolder


def is_remote(config: pytest.Config) -> bool:
    return bool(getattr(config, "workerinput", {}).get("distlab_is_remote"))


def as_typed(config: pytest.Config, path: Path) -> str:
    """A path for a command that is run where pytest was."""
    start = config.invocation_params.dir
    return str(path.relative_to(start) if path.is_relative_to(start) else path)


def _chosen(config: pytest.Config) -> str | None:
    # A remote worker's folders are sent home, and the option names a place there.
    return None if is_remote(config) else config.getoption("distlab_out")


def _make_top(config: pytest.Config) -> Path:
    top = config.invocation_params.dir / os.path.expanduser(_chosen(config) or ".distlab")
    top.mkdir(parents=True, exist_ok=True)
    if not _chosen(config) and not (top / ".gitignore").exists():
        (top / ".gitignore").write_text("*\n")
    return top.resolve()


def runs_folder(config: pytest.Config) -> Path | None:
    """The folder that holds nothing but runs, made if need be. `--distlab-out` may name one that holds more."""
    with contextlib.suppress(OSError):
        top = _make_top(config)
        if not _chosen(config) or all(RunFolder(each).exists for each in top.iterdir()):
            return top
    return None


def new_folder(config: pytest.Config, nodeid: str) -> Path:
    """An empty run folder that is named for a test."""
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", nodeid)[-120:].strip("-.") or "run"
    try:
        parent = _make_top(config)
        if not _chosen(config):
            parent, name = parent / "runs", f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
            parent.mkdir(exist_ok=True)
        for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
            with contextlib.suppress(FileExistsError):
                (folder := parent / f"{name}{suffix}").mkdir()
                break
    except OSError as error:
        message = f"cannot make the run folder {error.filename}: {error.strerror}; choose a place with --distlab-out"
        raise pytest.fail.Exception(message, pytrace=False) from None
    return folder
