"""Stands in the way of a warm process's imports: it serves them from the shelf, and tells the lab of the others."""

from __future__ import annotations

import _thread
import os
import sys
import time
from importlib.machinery import PathFinder
from typing import Any

from distlab.probe import channel
from distlab.probe.warm import places
from distlab.probe.warm.learned.changes import namespace_of
from distlab.probe.warm.learned.shelf import Shelf
from distlab.protocol.events import LabTrouble, Remark
from distlab.protocol.reports import Imports

_bootstrap: Any = sys.modules["_frozen_importlib"]


class _Thread(_thread._local):
    is_in_a_library = False


class Importer:
    def __init__(self, job: str, shelf: Shelf, varying: list[str]) -> None:
        """`varying` names the variables that this process starts with, and its warm interpreter did not."""
        self._job = job
        self._shelf = shelf
        self._thread = _Thread()
        self._variables = _variables()
        """As they were at the start, or as an import set them."""
        self._told_outdated: set[str] = set()
        self._load = _bootstrap._find_and_load
        _bootstrap._find_and_load = self._find_and_load
        channel.send(Imports(job=job, began=1, varying=varying))

    def tell_success(self) -> None:
        channel.send(Imports(job=self._job, succeeded=1, packages=self._shelf.handed_over))

    def _find_and_load(self, name: str, import_: Any) -> Any:
        if name in sys.modules:
            return self._load(name, import_)
        if (parent := name.rpartition(".")[0]) and parent not in sys.modules:
            self._find_and_load(parent, import_)
        if name in self._shelf.owners:
            self._take_from_shelf(name)
        if name in sys.modules or self._thread.is_in_a_library or not _is_library(name):
            return self._load(name, import_)
        before, began = _variables(), time.thread_time()
        self._thread.is_in_a_library = True
        try:
            module = self._load(name, import_)
        except Exception as error:
            self._excuse(name, error)
            raise
        finally:
            self._thread.is_in_a_library = False
        self._tell_import(name, before, time.thread_time() - began)
        return module

    # Tracebacks and warnings pass over the frames of this file.
    _find_and_load.__code__ = _find_and_load.__code__.replace(co_filename="<frozen importlib._bootstrap>")

    def _take_from_shelf(self, name: str) -> None:
        before = _variables()
        unasked = self._shelf.hand_over(name)
        self._accept_changes(before)
        outdated = {each: why for each, why in self._shelf.outdated.items() if each not in self._told_outdated}
        self._told_outdated.update(outdated)
        channel.send(Imports(job=self._job, asked=[name], unasked=unasked, outdated=list(outdated)))
        for module, why in list(outdated.items())[:1]:
            text = f"{module} was imported ahead, and then again since {why}; from the next run it is left cold"
            channel.emit(Remark(kind="cold-start", message=text, job=self._job))

    def _excuse(self, name: str, error: Exception) -> None:
        if self._shelf.outdated and name in self._shelf.owners:
            reason = f"{name} had to be imported twice in a warm start, and raised {type(error).__name__}; run again"
            channel.emit(LabTrouble(reason=reason, code="imported-twice"))

    def _tell_import(self, name: str, before: dict[bytes, bytes], seconds: float) -> None:
        set_by_job = sorted({os.fsdecode(each) for each, _ in before.items() ^ self._variables.items()})
        self._accept_changes(before)
        channel.send(Imports(job=self._job, asked=[name], loaded={name: set_by_job}, seconds=seconds))

    def _accept_changes(self, before: dict[bytes, bytes]) -> None:
        if (after := _variables()) != before:
            self._variables.update(after.items() - before.items())


def _variables() -> dict[bytes, bytes]:
    return dict(getattr(os.environ, "_data", {}))


def _is_library(name: str) -> bool:
    if "." in name:
        return places.is_library(namespace_of(sys.modules.get(name.partition(".")[0])).get("__spec__"))
    return places.is_library(PathFinder.find_spec(name))
