"""Where the run folders of tests go."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from datetime import datetime
from pathlib import Path

import pytest


def is_remote(config: pytest.Config) -> bool:
    return bool(getattr(config, "workerinput", {}).get("distlab_is_remote"))


def new_folder(config: pytest.Config, nodeid: str) -> Path:
    """An empty run folder that is named for a test."""
    start = config.invocation_params.dir
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", nodeid)[-120:].strip("-.") or "run"
    # A remote worker's folders are sent home, and the option names a place there.
    chosen = None if is_remote(config) else config.getoption("distlab_out")
    if chosen:
        parent = start / os.path.expanduser(chosen)
    else:
        parent, name = start / ".distlab/runs", f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        if not chosen and not (ignore := parent.parent / ".gitignore").exists():
            ignore.write_text("*\n")
        for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
            with contextlib.suppress(FileExistsError):
                (folder := parent / f"{name}{suffix}").mkdir()
                break
    except OSError as error:
        message = f"cannot make a run folder in {parent}: {error.strerror}; choose a place with --distlab-out"
        raise pytest.fail.Exception(message, pytrace=False) from None
    return folder.resolve()
