"""Keeps the modules that were imported ahead out of sight, and hands each batch over when the job imports it.

So a rank has only what it asked for, and the probes patch it at the same moment as in a cold start.
"""

from __future__ import annotations

import _imp
import atexit
import marshal
import os
import random
import sys
import warnings
from collections.abc import Iterable, Mapping
from importlib.machinery import ExtensionFileLoader

from distlab.probe import patching
from distlab.probe.warm import places, reset
from distlab.probe.warm.learned.changes import namespace_of
from distlab.probe.warm.learned.records import Batch, value_of, with_dependents


class Shelf:
    def __init__(self, batches: Iterable[Batch] = (), needs: Mapping[str, set[str]] | None = None) -> None:
        self._batches = {batch.name: batch for batch in batches}
        self._packed_needs = marshal.dumps(dict(needs or {}))
        self.owners = {name: batch for batch in self._batches.values() for name in batch.modules}
        self._dropped: set[str] = set()
        self.handed_over: list[str] = []
        """Top-level modules."""
        self.outdated: dict[str, str] = {}
        """The modules whose imports would end otherwise in this process, and why."""
        for batch in reversed(self._batches.values()):
            _put_away(batch)

    def variables_read(self) -> list[str]:
        return sorted({name for batch in self._batches.values() for name, _ in batch.assumptions.variables})

    def outdated_for(self, environment: dict[str, str], cwd: str, import_path: list[str]) -> dict[str, str]:
        """What would be outdated in a process that starts so, and changes nothing itself."""
        variables = dict(environment)
        found: dict[str, str] = {}
        for batch in self._batches.values():
            found |= _outdated(batch, variables, cwd, import_path)
            variables |= {name: value for name, value in batch.sets.items() if value is not None}
        return found

    def hand_over(self, name: str) -> list[str]:
        """Does what importing that module would, if it is here. Returns the batches that came with it unasked."""
        batch = self.owners.get(name)
        if batch is None or batch.name not in self._batches or name in self._dropped:
            return []
        return [each for each in self._hand_over(batch) if each != name]

    def _hand_over(self, batch: Batch) -> list[str]:
        given = [name for each in batch.needs if each.name in self._batches for name in self._hand_over(each)]
        _imp.acquire_lock()
        try:
            if self._batches.pop(batch.name, None) is None:
                return given
            if outdated := _outdated(batch, dict(os.environ), "", sys.path):
                self._drop(outdated)
            modules = batch.modules
            if self._dropped:
                modules = {name: module for name, module in modules.items() if name not in self._dropped}
            sys.modules.update(modules)
            self.handed_over += batch.packages
            for change in batch.changes:
                if not (self._dropped and change.author in self._dropped):
                    change.redo()
        finally:
            _imp.release_lock()
        if batch.name not in self._dropped:
            _repeat_effects(batch)
        reset.reset_modules(modules)
        _patch(batch, modules)
        return [*given, batch.name]

    def _drop(self, outdated: dict[str, str]) -> None:
        """The job then imports these and their dependents itself. Native modules cannot be loaded twice, and stay."""
        self.outdated |= outdated
        needs = marshal.loads(self._packed_needs)
        for name in self.owners:
            # What a module puts in `sys.modules` by hand goes with its package.
            needs.setdefault(name, {name.rpartition(".")[0]})
        for name in with_dependents(outdated, needs):
            module = self.owners[name].modules[name] if name in self.owners else None
            is_native = isinstance(namespace_of(module).get("__loader__"), ExtensionFileLoader)
            if module is not None and name not in sys.modules and not is_native:
                self._dropped.add(name)
                package, _, child = name.rpartition(".")
                siblings = namespace_of(self.owners[package].modules[package]) if package in self.owners else {}
                if siblings.get(child) is module:
                    del siblings[child]


def _put_away(batch: Batch) -> None:
    for name in batch.modules:
        sys.modules.pop(name, None)
    for change in reversed(batch.changes):
        change.undo()
    warnings.filters[:] = [each for each in warnings.filters if each not in batch.warning_filters]  # type: ignore[index]


def _outdated(batch: Batch, variables: Mapping[str, str], cwd: str, import_path: list[str]) -> dict[str, str]:
    assumed = batch.assumptions
    found: dict[str, str] = {}
    for (name, value), modules in assumed.variables.items():
        # A variable that the batch goes on to set may have come down from a parent that imported it too.
        if value_of(name, variables) not in (value, batch.sets.get(name, value)):
            found |= dict.fromkeys(modules, f"the job sets {name}")
    for path, modules in assumed.absent_paths.items():
        if os.access(os.path.join(cwd, path), os.F_OK):
            found |= dict.fromkeys(modules, f"{path} is there now")
    for folder in places.own_folders(import_path) if batch.packages or assumed.missed else ():
        for entry in places.modules_in(os.path.join(cwd, folder), batch.packages, assumed.missed):
            name = entry.partition(".")[0]
            found |= dict.fromkeys(assumed.missed.get(name, [name]), f"the job has its own {entry}")
    for finder in sys.meta_path:
        # A shared interpreter does not see the project, and so none of the editable installs in it.
        if "editable" in getattr(finder, "__module__", ""):
            for name, modules in assumed.missed.items():
                if finder.find_spec(name, None):
                    found |= dict.fromkeys(modules, f"the job has its own {name}")
    return found


def _repeat_effects(batch: Batch) -> None:
    for name, value in batch.sets.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    for _ in range(batch.random_words):
        random.getrandbits(32)
    if batch.warning_filters:
        warnings.filters[:0] = batch.warning_filters  # type: ignore[index]
        warnings._filters_mutated()  # type: ignore[attr-defined]
    for function, args, kwargs in batch.exit_handlers:
        atexit.register(function, *args, **kwargs)
    for fd, data in batch.output.items():
        if stream := sys.stdout if fd == 1 else sys.stderr:
            stream.write(data.decode(errors="replace"))


def _patch(batch: Batch, modules: Mapping[str, object]) -> None:
    """Lets the probes patch the modules, and gives each module what its `from ... import` would take now."""
    changed = [source for source in batch.borrowed if source not in modules]
    changed += patching.patch_imported(modules)
    while changed:
        offered = namespace_of(sys.modules.get(source := changed.pop()))
        for name, (old, holders) in batch.borrowed.get(source, {}).items():
            if (new := offered.get(name, old)) is not old:
                for user, local in holders:
                    if (namespace := namespace_of(modules.get(user))).get(local) is old:
                        namespace[local] = new
                        changed.append(user)
