"""The folders outside the project in which a job keeps its checkpoints."""

from __future__ import annotations

import posixpath
import re

from distlab.base.paths import is_within
from distlab.history.history import History
from distlab.protocol.events import FileChanged

WRITES = ("overwrite", "create", "rename")
SURE_ENDING = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|pth\.tar)$")
_SAVERS = ("/torch/serialization.py", "/safetensors/", "/torch/distributed/checkpoint/")
_TEMPORARY = ("/tmp", "/var/tmp")
_MOST_STEPS_UP = 2


def is_serialised(change: FileChanged) -> bool:
    return any(saver in frame[0] for frame in change.stack for saver in _SAVERS)


def is_scratch(history: History, path: str) -> bool:
    return any(is_within(path, each) for each in ("/dev/shm", f"{history.run.home}/.cache"))


def folders_outside(history: History) -> list[str]:
    """For each checkpoint, the topmost folder that the job made for it, or else its own."""
    changes = [each for each in history.of(FileChanged) if not each.failed]
    made = {each.path for each in changes if each.how == "mkdir"}
    folders = {
        min((each for each in made if is_within(change.path, each)), key=len, default=posixpath.dirname(change.path))
        for change in changes
        if change.how in WRITES and (SURE_ENDING.search(change.path) or is_serialised(change))
        if not (history.is_in_jobs_folders(change.path) or is_scratch(history, change.path))
    }
    # These hold much else.
    general = (history.run.project, history.run.home, *_TEMPORARY)
    return sorted(folder for folder in folders if not any(is_within(each, folder) for each in general))


def may_be_shared(history: History, folder: str) -> bool:
    """To share a folder that has contents would hide them, and no cluster shares its temporary files."""
    run = history.run
    is_made = any(each.how == "mkdir" and each.path == folder for each in history.of(FileChanged))
    is_mounted = any(is_within(folder, each) for each in run.private if each not in (run.home, *_TEMPORARY))
    is_temporary = any(is_within(folder, each) for each in _TEMPORARY) and not _is_near_the_project(history, folder)
    return (is_made or is_mounted) and not is_temporary


def as_typed(history: History, path: str) -> str:
    """As the user would give it to `--shared`."""
    if is_within(path, history.run.project) or _is_near_the_project(history, path):
        return posixpath.relpath(path, history.run.project)
    return with_tilde(history, path)


def with_tilde(history: History, path: str) -> str:
    home = history.run.home
    return "~" + path[len(home) :] if is_within(path, home) else path


def _is_near_the_project(history: History, path: str) -> bool:
    run = history.run
    steps_up = posixpath.relpath(path, run.project).split("/").count("..")
    return steps_up <= _MOST_STEPS_UP and posixpath.commonpath([path, run.project]) not in ("/", "/var", *_TEMPORARY)
