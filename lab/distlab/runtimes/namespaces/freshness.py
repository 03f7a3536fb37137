"""Whether a kept keeper would still give the nodes that a new one would."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import resource
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from distlab.base.paths import is_within
from distlab.protocol import ledger
from distlab.protocol.node_paths import PACKAGE
from distlab.runtimes.base import PACKAGE_FOLDER, System

# Reading a longer one would cost more than it saves.
_LONGEST_LEDGER_BYTES = 16 << 20
_LIMITS = ("AS", "CPU", "DATA", "FSIZE", "MEMLOCK", "NPROC", "STACK")


class Origin(NamedTuple):
    """What a keeper took over from the lab that started it. It is the first line of its ledger."""

    inherited: str
    mounts: list[str]
    pid: int = 0

    @classmethod
    def now(cls, system: System) -> Origin:
        return cls(_inherited(system), _mounts())


def _inherited(system: System) -> str:
    limits = [resource.getrlimit(getattr(resource, f"RLIMIT_{name}")) for name in _LIMITS]
    limits.append((0, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    process = [os.getgid(), sorted(os.getgroups()), sorted(os.sched_getaffinity(0)), os.nice(0), limits]
    return json.dumps([str(PACKAGE_FOLDER), system.agent_variables, process])


def _mounts() -> list[str]:
    """The id, the device and the place of each."""
    lines = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]
    spelled = (f"{fields[0]} {fields[2]} {fields[4]}" for fields in (line.split(" ") for line in lines))
    return [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each) for each in spelled]


def new_ledger(origin: Origin, system: System) -> int:
    # This loads libc, which a lab on another system must never do.
    from distlab.agent.linux import kernel

    fd = kernel.memory_file(ledger.NAME)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    os.write(fd, json.dumps(origin._asdict()).encode() + b"\n")
    # To install, upgrade or remove a package changes the folder that holds it.
    folders = [path for path in system.import_path if path.endswith("-packages")]
    ledger.enter(fd, [*folders, *map(str, PACKAGE_FOLDER.rglob("*.py"))])
    return fd


def read_ledger(fd: int) -> tuple[Origin | None, bytes]:
    """There is no origin in one that another release began."""
    head, _, entries = os.pread(fd, os.fstat(fd).st_size, 0).partition(b"\n")
    with contextlib.suppress(ValueError, TypeError):
        return Origin(**json.loads(head)), entries
    return None, entries


def why_stale(origin: Origin, entries: bytes, system: System) -> str | None:
    if origin.inherited != _inherited(system):
        return "it was started with other groups, cores, limits or library path"
    if len(entries) > _LONGEST_LEDGER_BYTES:
        return "it has loaded too many files"
    changed = ledger.first_changed(entries, (f"{PACKAGE}/", f"{PACKAGE_FOLDER}/"))
    return changed and f"{changed} has changed"


def misses_a_mount(origin: Origin, paths: Iterable[str]) -> bool:
    """A keeper sees the mounts that there were when it began, and so perhaps other files than the caller does."""
    places = [mount.split(" ", 2)[2] for mount in set(origin.mounts).symmetric_difference(_mounts())]
    return any(is_within(path, place) or is_within(place, path) for path in paths for place in places)
