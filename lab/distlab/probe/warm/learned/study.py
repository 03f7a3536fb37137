"""Does a lesson's imports under watch, and records what each one needed, relied on and did."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import importlib
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from distlab.agent.linux import kernel
from distlab.probe.warm import places, spying
from distlab.probe.warm.known_libraries import is_excused
from distlab.probe.warm.learned.changes import ABSENT, Change, Snapshot, is_code, namespace_of
from distlab.probe.warm.learned.hazards import NEVER_AHEAD, Hazards
from distlab.probe.warm.learned.records import Batch, value_of, with_dependents
from distlab.protocol.requests import Lesson

_bootstrap: Any = sys.modules["_frozen_importlib"]
Plan = dict[str, list[str]]
"""Modules to import, in order, each with the variables that the job has set by then."""
# Every rank has the lab's own programs on its PATH, and no library looks for those.
_AS_GOOD_AS_THE_SAME = ("PATH",)
_MOST_DRAWS = 1000


class Study:
    def __init__(self, lesson: Lesson, barred: Mapping[str, str], tell_running: Callable[[str], object]) -> None:
        """`barred` are modules not to try, with why. `tell_running` hears whose import is running, in case it dies."""
        self._lesson = lesson
        self._barred = barred
        self._tell_running = tell_running
        self._hazards = Hazards(self._blame, self._on_absent, lesson["has_gpus"])
        self._running: list[str] = []
        self._importers: dict[str, str | None] = {}
        """Each module that was loaded, in the order in which their imports began, and what imported it."""
        self._taken: list[tuple[str, str, str]] = []
        self._batch = Batch("")
        self._varying: set[str] = set()
        self._set_by_imports: set[str] = set()
        self._stream = random.Random()
        self._stream.setstate(random.getstate())
        self.batches: list[Batch] = []
        self.needs: dict[str, set[str]] = {}
        self.faults: dict[str, str] = {}
        """The modules that cannot be imported ahead, and why."""

    def carry_out(self, plan: Plan) -> None:
        os.environ.update(self._lesson["variables"])
        with self._watching():
            snapshot = Snapshot()
            for name, set_by_job in plan.items():
                if name not in sys.modules:
                    self._varying = {*self._lesson["varying"], *set_by_job}
                    self._import_batch(name, snapshot)
        self._link_batches()

    def safe_part(self, plan: Plan) -> Plan:
        """The plan without what is at fault, or imports what is. What those imported in turn takes their place."""
        cold = with_dependents(self.faults, self.needs)
        safe: Plan = {}
        for batch in self.batches:
            for name, importer in self._importers.items():
                if name in batch.modules and name not in cold and (importer is None or importer in cold):
                    safe[name] = plan[batch.name]
        return safe

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        self._load, self._import = _bootstrap._find_and_load, builtins.__import__
        with (
            spying.replacing(_bootstrap, "_find_and_load", self._find_and_load),
            spying.replacing(builtins, "__import__", self._import_statement),
            spying.replacing(atexit, "register", self._register_at_exit),
            spying.on_variables(self._on_variable, self._on_scan),
            spying.on_calls(os, "putenv", self._on_set),
            spying.on_calls(os, "unsetenv", self._on_set),
            spying.on_misses(lambda name: self._note(self._batch.assumptions.missed, name)),
            self._hazards.watching(),
        ):
            yield

    def _import_batch(self, name: str, snapshot: Snapshot) -> None:
        batch = self._batch = Batch(name)
        known, filters = set(sys.modules), list(warnings.filters)
        with _capturing(batch.output):
            try:
                importlib.import_module(name)
            except BaseException as error:
                self.faults.setdefault(name, f"raises {type(error).__name__}")
        # Cython's modules find their shared types in `sys.modules`, with no import.
        new = [
            each for each in sys.modules if each not in known and not each.startswith(("_cython_", "cython_runtime"))
        ]
        batch.modules = {each: sys.modules[each] for each in new}
        batch.packages = {each for each in batch.modules if "." not in each}
        batch.warning_filters = [each for each in warnings.filters if each not in filters]
        for change in snapshot.changes():
            self._on_change(change)
        snapshot.add(batch.modules)
        self._note_borrowed()
        self._set_by_imports.update(batch.sets)
        self.batches.append(batch)

    def _find_and_load(self, name: str, import_: Any) -> Any:
        self._need(name)
        if name in sys.modules:
            return self._load(name, import_)
        if (parent := name.rpartition(".")[0]) and parent not in sys.modules:
            self._find_and_load(parent, import_)
            if name in sys.modules:
                return self._load(name, import_)
        self._importers[name] = self._running[-1] if self._running else None
        self.needs.setdefault(name, set()).update([parent] if parent else [])
        self._count_draws()
        self._running.append(name)
        self._tell_running(name)
        before = self._hazards.vital_signs()
        try:
            self._require_allowed(name)
            return self._load(name, import_)
        finally:
            after = self._hazards.vital_signs()
            if changed := [what for what, sign in before.items() if after.get(what) != sign]:
                self._blame(changed[0])
            self._count_draws()
            self._running.pop()
            self._tell_running(self._running[-1] if self._running else "")

    def _require_allowed(self, name: str) -> None:
        if name in self._lesson["cold"]:
            # It is imported all the same, to find the modules that can take its place.
            self._blame("was outdated in a run")
        reason = self._barred.get(name)
        if not reason and "." not in name and (spec := _bootstrap._find_spec(name, None)):
            if name in NEVER_AHEAD:
                reason = "has a runtime of its own"
            elif not places.is_library(spec):
                reason = "is not an installed library"
        if reason:
            self._blame(reason)
            raise ImportError(f"{name} {reason}", name=name)

    def _import_statement(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """Sees the imports of modules that are loaded already, which never reach importlib."""
        module = self._import(name, globals, locals, fromlist, level)
        if self._running:
            source = namespace_of(module).get("__name__", name) if fromlist or level else name
            self._need(source)
            for each in fromlist or ():
                if f"{source}.{each}" in sys.modules:
                    self._need(f"{source}.{each}")
                if globals is not None and globals is locals:
                    self._taken.append((globals.get("__name__"), source, each))
        return module

    def _need(self, name: str) -> None:
        if self._running:
            self.needs[self._running[-1]].add(name)

    def _blame(self, deed: str) -> bool:
        if counts := bool(self._running) and not is_excused(self._running[-1], deed):
            self.faults.setdefault(self._running[-1], deed)
        return counts

    def _count_draws(self) -> None:
        """Those of the running import since it began, or since one of its own imports ended."""
        if (state := random.getstate()) != self._stream.getstate():
            for _ in range(0 if self._blame("draws random numbers") else _MOST_DRAWS):
                self._stream.getrandbits(32)
                self._batch.random_words += 1
                if self._stream.getstate() == state:
                    return
            self.faults.setdefault(self._running[-1] if self._running else self._batch.name, "draws random numbers")
            self._stream.setstate(state)

    def _note(self, table: dict[Any, list[str]], key: object) -> None:
        if self._running and self._running[-1] not in table.setdefault(key, []):
            table[key].append(self._running[-1])

    def _on_absent(self, path: str) -> None:
        self._note(self._batch.assumptions.absent_paths, path)

    def _on_scan(self) -> None:
        """A library that goes through all the variables is after those that bear its name."""
        if self._running:
            prefix = f"{self._running[-1].partition('.')[0].upper()}_"
            for name in [*(each for each in self._varying if each.startswith(prefix)), f"{prefix}*"]:
                self._on_variable(name)

    def _on_variable(self, name: str) -> None:
        if not self._running or name in self._batch.sets or name in _AS_GOOD_AS_THE_SAME:
            return
        if is_excused(self._running[-1], deed := f"reads {name}"):
            return
        if name in self._varying and name not in self._set_by_imports:
            self._blame(f"{deed}, which the job or its launcher sets")
        self._note(self._batch.assumptions.variables, (name, value_of(name, _variables())))

    def _on_set(self, name: str | bytes, value: str | bytes | None = None) -> None:
        self._batch.sets[os.fsdecode(name)] = None if value is None else os.fsdecode(value)

    def _register_at_exit(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._running:
            return atexit.register(function, *args, **kwargs)
        self._batch.exit_handlers.append((function, args, kwargs))
        return function

    def _on_change(self, change: Change) -> None:
        holder, _, old, new = change
        namespace = namespace_of(holder)
        if namespace and namespace_of(new):
            self._batch.changes.append(change)
        elif is_code(new) and namespace and old is ABSENT:
            self._batch.changes.append(change)
            if "__getattr__" in namespace or hasattr(type(holder), "__getattr__"):
                # A lazy module has kept what it fetched. The next import must fetch it again, to be seen to need it.
                change.undo()
        elif is_code(new) and (old is ABSENT or callable(old)):
            # What a package does to its own parts is no patch, and may be done whenever they are first used.
            home = str(namespace.get("__name__") or holder.__module__)
            if change.author.partition(".")[0] != home.partition(".")[0]:
                self._batch.changes.append(change)

    def _note_borrowed(self) -> None:
        names_by_value: dict[str, dict[int, list[str]]] = {}
        for user, source, name in self._taken:
            if user not in self._batch.modules:
                continue
            if user not in names_by_value:
                names_by_value[user] = {}
                for local, value in namespace_of(sys.modules[user]).items():
                    names_by_value[user].setdefault(id(value), []).append(local)
            offered = namespace_of(sys.modules.get(source))
            for each in offered if name == "*" else [name]:
                value = offered.get(each)
                if source not in ("typing", "collections.abc") and (callable(value) or value is sys.argv):
                    if held_as := names_by_value[user].get(id(value)):
                        holders = self._batch.borrowed.setdefault(source, {}).setdefault(each, (value, []))[1]
                        holders += [(user, local) for local in held_as]
        self._taken.clear()

    def _link_batches(self) -> None:
        owners = {name: index for index, batch in enumerate(self.batches) for name in batch.modules}
        for index, batch in enumerate(self.batches):
            needed = {owners.get(each, index) for name in batch.modules for each in self.needs.get(name, ())}
            batch.needs = [self.batches[each] for each in sorted(needed) if each < index]


def _variables() -> dict[str, str]:
    """Unseen by the watch on `os.environ`."""
    return {os.fsdecode(name): os.fsdecode(value) for name, value in os.environ._data.items()}  # type: ignore[attr-defined]


@contextlib.contextmanager
def _capturing(output: dict[int, bytes]) -> Iterator[None]:
    originals = {fd: os.dup(fd) for fd in (1, 2)}
    for fd in originals:
        os.dup2(file := kernel.memory_file("output"), fd)
        os.close(file)
    yield
    kernel.libc.fflush(None)
    for fd, original in originals.items():
        if size := os.fstat(fd).st_size:
            output[fd] = os.pread(fd, size, 0)
        os.dup2(original, fd)
        os.close(original)
