"""Remembers which installed libraries each job imported, so that its next warm start can import them ahead."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import sys
import threading
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from distlab.base.caller import Caller
from distlab.base.paths import is_within
from distlab.protocol.codes import GpuMode
from distlab.protocol.message import Message
from distlab.protocol.reports import Imports, LessonTaken
from distlab.protocol.requests import Lesson
from distlab.runtimes.base import System
from distlab.scenario.model.scenario import Job, Scenario

_FILES_KEPT = 200
_MOST_IMPORTS = 600
# A new lesson costs all of its imports again, so a process must have lost this much time to the old one.
_WORTH_LEARNING_S = 0.03
_COLD_FOR_S = 24 * 3600

_log = logging.getLogger(__name__)


@dataclass
class _Memory:
    """The part of a `Lesson` that lasts. It holds no variable's value."""

    imports: dict[str, list[str]] = field(default_factory=dict)
    varying: list[str] = field(default_factory=list)
    cold: list[str] = field(default_factory=list)
    cold_since: float = 0.0
    safe: dict[str, list[str]] | None = None
    read: list[str] | None = None


class Lessons:
    """Those of one run's jobs."""

    def __init__(self, scenario: Scenario, system: System, gpus: GpuMode, caller: Caller) -> None:
        folder = caller.path(caller.variables.get("XDG_CACHE_HOME") or "~/.cache") / "distlab" / "imports"
        # A library can start CUDA from native code, unseen. And a file in the project would look like an edit.
        is_off = gpus == "real" or is_within(os.path.realpath(folder), scenario.project)
        is_off |= caller.variables.get("DISTLAB_LEARN_IMPORTS") in ("0", "off")
        setting = [scenario.project, scenario.warm, gpus, system.python, system.image, _installed(system)]
        self._jobs = {
            name: _JobsLesson(folder / _file_name([*setting, _program(job)]), _variables(job, caller), gpus != "none")
            for name, job in scenario.jobs.items()
            if not is_off
        }

    def by_job(self) -> dict[str, Lesson | None]:
        return {name: each.lesson() for name, each in self._jobs.items()}

    def on_message(self, _: str, message: Message) -> bool:
        if not isinstance(message, Imports | LessonTaken):
            return False
        if message.job in self._jobs:
            self._jobs[message.job].hear(message)
        return True

    def learn(self) -> bool:
        """Stores what the run has shown. True if the next run needs other interpreters."""
        return True in [each.learn() for each in self._jobs.values()]


class _JobsLesson:
    def __init__(self, file: Path, variables: dict[str, str], has_gpus: bool) -> None:
        self._file = file
        self._variables = variables
        self._has_gpus = has_gpus
        self._memory = _read(file)
        self._news: list[Imports] = []
        self._taken: LessonTaken | None = None

    def lesson(self) -> Lesson | None:
        memory = self._memory
        if not memory.imports or memory.safe == {}:
            return None
        return Lesson(
            imports=memory.imports,
            varying=memory.varying,
            cold=memory.cold,
            safe=memory.safe,
            read=memory.read,
            variables=self._variables,
            has_gpus=self._has_gpus,
        )

    def hear(self, message: Imports | LessonTaken) -> None:
        if isinstance(message, Imports):
            self._news.append(message)
        else:
            self._taken = message

    def learn(self) -> bool:
        news, self._news, taken, self._taken = self._news, [], self._taken, None
        # Another run may have learned meanwhile.
        stored = _read(self._file)
        memory = self._revised(stored, news)
        if taken and memory == self._memory and memory.safe is None:
            _log.debug("left cold in %s: %s", taken.job, taken.left_cold)
            memory = replace(memory, safe=taken.safe, read=taken.read)
        is_new = (memory.imports, memory.cold) != (self._memory.imports, self._memory.cold)
        if is_new:
            now, before = memory.imports.keys(), self._memory.imports.keys()
            _log.debug("learned %s, forgot %s, outdated %s", sorted(now - before), sorted(before - now), memory.cold)
        is_kept = memory == stored or _write(self._file, memory)
        self._memory = memory
        return is_new and is_kept

    def _revised(self, memory: _Memory, news: list[Imports]) -> _Memory:
        imports = _still_needed(memory.imports, news)
        cold = sorted({*memory.cold, *(name for each in news for name in each.outdated)})
        fresh = [each for each in news if each.loaded.keys() - memory.imports.keys()]
        is_worth_it = sum(each.seconds for each in fresh) > _WORTH_LEARNING_S * max(1, sum(each.began for each in news))
        if not is_worth_it and (imports, cold) == (memory.imports, memory.cold):
            return memory
        for each in news:
            for name, set_by_job in each.loaded.items():
                if name in imports or len(imports) < _MOST_IMPORTS:
                    imports[name] = sorted({*imports.get(name, ()), *set_by_job})
        varying = {*memory.varying, *(name for each in news for name in each.varying)} - self._variables.keys()
        return _Memory(imports, sorted(varying), cold, memory.cold_since if cold == memory.cold else time.time())


def _still_needed(imports: dict[str, list[str]], news: list[Imports]) -> dict[str, list[str]]:
    """Only a job that ran to its end shows what it can do without.

    To forget costs a new lesson. So a part of Python or of a package in use stays, unless it is handed over unasked.
    """
    if not 0 < sum(each.began for each in news) == sum(each.succeeded for each in news):
        return dict(imports)
    asked = {name for each in news for name in each.asked}
    unasked = {name for each in news for name in each.unasked} - asked
    packages = {name.partition(".")[0] for name in asked}
    packages.update(sys.stdlib_module_names, *(each.packages for each in news))
    return {name: each for name, each in imports.items() if name.partition(".")[0] in packages and name not in unasked}


def _program(job: Job) -> list[str]:
    """The command without the script's own arguments, which change far more often than its imports."""
    words = job.argv
    ends = [index for index, word in enumerate(words) if word.endswith((".py", ".sh")) or words[index - 1] == "-m"]
    return words[: ends[0] + 1] if ends else words


def _variables(job: Job, caller: Caller) -> dict[str, str]:
    """Of the caller's variables only paths, since a secret must not stay in an interpreter that serves other runs."""
    passed = {name: value for name in job.pass_env if (value := caller.variables.get(name, "")).startswith("/")}
    return passed | {name: value for name, value in job.env.items() if "$" not in value and name != "PYTHONPATH"}


def _installed(system: System) -> list[int]:
    """Changes when a package is installed or removed."""
    times = []
    for folder in () if system.image else system.import_path:
        with contextlib.suppress(OSError):
            times += [os.stat(folder).st_mtime_ns] if folder.endswith("-packages") else []
    return times


def _file_name(key: list[object]) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32] + ".json"


def _read(file: Path) -> _Memory:
    try:
        digest, _, text = file.read_bytes().partition(b"\n")
        memory = _Memory(**json.loads(text)) if digest == _digest(text) else _Memory()
    except (OSError, ValueError, TypeError):
        return _Memory()
    # What made a module cold may have gone, and only another try can tell.
    return _Memory() if memory.cold and time.time() - memory.cold_since > _COLD_FOR_S else memory


def _write(file: Path, memory: _Memory) -> bool:
    text = json.dumps(asdict(memory)).encode()
    draft = file.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(text) + b"\n" + text)
        draft.replace(file)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        for old in sorted(file.parent.iterdir(), key=os.path.getmtime)[:-_FILES_KEPT]:
            old.unlink()
    return True


def _digest(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest().encode()
