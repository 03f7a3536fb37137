"""The process that `--keep-warm` leaves, seen from outside."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple


class Footprint(NamedTuple):
    processes: int
    descriptors: int
    mounts: int
    megabytes: float
    """Anonymous memory, in which a page that forks share counts once."""


def pid_in(output):
    return int(re.search(r"kept warm  by process (\d+)", output)[1])


def _state_and_parent(pid):
    state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    return state, int(parent)


def has_ended(pid):
    try:
        return _state_and_parent(pid)[0] == "Z"
    except OSError:
        return True


def family_of(pid):
    """It and all below it, with their command lines."""
    known = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            known[int(entry.name)] = _state_and_parent(entry.name)[1], (entry / "cmdline").read_text()
    family = [pid]
    for member in family:
        family += [each for each, (parent, _) in known.items() if parent == member]
    return {each: known[each][1] for each in family if each in known}


def footprint(pid):
    rows = [(0, 0, 0, 0)]
    for each in family_of(pid):
        with contextlib.suppress(OSError, TypeError):
            kilobytes = int(re.search(r"Pss_Anon: *(\d+)", Path(f"/proc/{each}/smaps_rollup").read_text())[1])
            mounts = Path(f"/proc/{each}/mountinfo").read_text().count("\n")
            rows.append((1, len(os.listdir(f"/proc/{each}/fd")), mounts, kilobytes / 1024))
    return Footprint(*map(sum, zip(*rows, strict=True)))
