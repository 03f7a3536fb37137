"""Lists of hosts, in the forms of Open MPI, MPICH and DeepSpeed."""

from __future__ import annotations

import os
import re
from pathlib import Path

from distlab.base.errors import ScenarioError
from distlab.scenario.loading.text import read_text
from distlab.scenario.model import limits
from distlab.scenario.model.problems import brief

Slots = dict[str, int | None]
"""By host. None where the list leaves the count to the host's hardware."""

_HOST = re.compile(r"(?:[\w.-]+@)?(\w[\w.-]*)(?::(\S*))?", re.ASCII)
_COUNTS = ("slots", "count", "cpu")
_OTHER_KEYS = ("max_slots", "max-slots", "slots_max", "port", "username", "user", "ifhn", "binding")


def read_host_file(path: Path, shown: str) -> Slots:
    """Raises ScenarioError with the line that cannot be read."""
    if not os.path.isfile(path):
        cure = "$HOSTFILE names one that lists the lab's nodes, and with --nodes and --ranks-per-node none is needed"
        raise ScenarioError(f"{shown}: there is no such host file; {cure}")
    slots: Slots = {}
    for number, line in enumerate(read_text(path, limits.FILE_BYTES).split("\n"), 1):
        try:
            if entry := line.partition("#")[0].strip():
                _add(slots, entry)
        except ValueError as error:
            raise ScenarioError(f"{shown}:{number}: {error}") from None
    if not any(count != 0 for count in slots.values()):
        raise ScenarioError(f"{shown}:1: this host file lists no host with a slot")
    return {host: count for host, count in slots.items() if count != 0}


def read_host_list(text: str) -> Slots:
    """As in `-H a:2,b:2`. There is none in what it cannot read, such as a variable."""
    slots: Slots = {}
    try:
        for entry in text.split(","):
            _add(slots, entry)
    except ValueError:
        return {}
    return slots


def _add(slots: Slots, entry: str) -> None:
    first, *settings = re.sub(r"\s*=\s*", "=", entry).split() or [""]
    if not (host := _HOST.fullmatch(first)):
        raise ValueError(f"expected a host, as in `node0 slots=8` or `node0:8`, not {brief(first)}")
    count = host[2]
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals or key not in (*_COUNTS, *_OTHER_KEYS):
            raise ValueError(f"expected slots=N after {host[1]}, not {brief(setting)}")
        count = value if key in _COUNTS else count
    if count is not None and not re.fullmatch(r"[0-9]{1,6}", count):
        raise ValueError(f"the slots of {host[1]} must be a whole number, not {brief(count)}")
    name, own = host[1], None if count is None else int(count)
    # Each line that repeats a host adds to it.
    slots[name] = (slots[name] or 1) + (own or 1) if name in slots else own
