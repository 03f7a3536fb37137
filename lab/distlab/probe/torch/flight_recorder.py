"""Reads torch's flight recorder, which also sees the collectives of DDP's backward pass.

Its functions are private, so a torch without them, or with others, costs only this evidence.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from distlab.probe.patching import raise_if_the_jobs
from distlab.protocol.versions import numbers

Entry = dict[str, Any]
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_USUAL_CAPACITY = 2000
_TIMING = "TORCH_NCCL_ENABLE_TIMING"


class UnderWay(NamedTuple):
    number: int
    operation: str
    is_queued: bool
    """The GPU is known to be at other work still, and has begun none of the calls."""


class FlightRecorder:
    """torch has one for NCCL, and one for the other backends."""

    def __init__(self, function: str, **which: str) -> None:
        self._function, self._which = function, which
        self._last_read = -1
        self._made_when_read = 0
        self.has_entries = False
        self.has_forgotten = False
        """Whether the last reading came too late for some calls."""
        self.unfinished: str | None = None
        """The oldest operation that had not completed at the last reading."""

    def new_entries(self) -> list[Entry] | None:
        """None if it cannot be read."""
        self.unfinished, self.has_forgotten = None, False
        try:
            dump = self._dump()
            entries = dump.get("entries", [])
            self.unfinished = next((operation_of(each) for each in entries if not each.get("retired", True)), None)
            fresh = [each for each in entries if each["record_id"] > self._last_read]
        except Exception as error:
            raise_if_the_jobs(error)
            return None
        self._made_when_read = _calls_made(dump)
        if fresh:
            self.has_entries = True
            self.has_forgotten = min(each["record_id"] for each in fresh) > self._last_read + 1
            self._last_read = max(each["record_id"] for each in fresh)
        # NCCL closes a batch with an entry that bears the number of the last collective, even a batch of messages.
        return [each for each in fresh if not each.get("is_p2p") and operation_of(each) != "coalesced"]

    def unread(self) -> int:
        """How many calls were made since the last reading. Asking costs a thousandth of one."""
        try:
            return _calls_made(self._dump(False, False)) - self._made_when_read
        except Exception as error:
            raise_if_the_jobs(error)
            return 0

    def oldest_under_way(self) -> UnderWay | None:
        try:
            entries = [each for each in self._dump(True, False, True).get("entries", []) if not each["retired"]]
            if not entries:
                return None
            tells_starts = os.environ.get(_TIMING) == "1" and not self._which
            is_queued = tells_starts and all(each["state"] == "scheduled" for each in entries)
            return UnderWay(entries[0]["record_id"], operation_of(entries[0]), is_queued)
        except Exception as error:
            raise_if_the_jobs(error)
            return None

    def _dump(self, *options: bool) -> dict[str, Any]:
        torch = sys.modules["torch"]
        with _without_lazy_imports(torch):
            dump: dict[str, Any] = pickle.loads(
                getattr(torch._C._distributed_c10d, self._function)(*options, **self._which)
            )
        return dump


def _release() -> tuple[int, ...]:
    return numbers(str(sys.modules["torch"].__version__))


def of_nccl() -> FlightRecorder:
    """In torch 2.16 the name "nccl" stands for a new backend, which has a recorder of its own."""
    is_new = {"0": False, "1": True}.get(os.environ.get("TORCH_DIST_USE_NCCL2", ""), _release() >= (2, 16))
    return FlightRecorder("_dump_fr_trace", backend="nccl2") if is_new else FlightRecorder("_dump_nccl_trace")


def switch_on() -> None:
    """Up to torch 2.10 it is off unless a variable gives its size. That is read when the first group is made."""
    if _release() < (2, 11) and os.environ.keys().isdisjoint(_SIZE_VARIABLES):
        # Up to 2.7 there is only the older name, and from 2.8 it draws a warning.
        os.environ[_SIZE_VARIABLES[0 if knows_gloo() else 1]] = str(_USUAL_CAPACITY)
    if is_on_a_gpu():
        # Without it, a call that waits for its peers looks like one that waits its turn on a busy GPU.
        os.environ.setdefault(_TIMING, "1")


def is_on_a_gpu() -> bool:
    return os.path.exists("/dev/nvidiactl")


def knows_gloo() -> bool:
    return hasattr(sys.modules["torch"]._C._distributed_c10d, "_dump_fr_trace")


def capacity() -> int:
    """How many calls it holds. One that the job has turned off counts as usual, so that it is seldom asked."""
    given = next(filter(None, map(os.environ.get, _SIZE_VARIABLES)), "")
    return (int(given) if given.isdecimal() else 0) or _USUAL_CAPACITY


def operation_of(entry: Entry) -> str:
    return str(entry["profiling_name"]).rpartition(":")[2]


def _calls_made(dump: dict[str, Any]) -> int:
    return sum(max(0, int(each.get("last_enqueued_collective", 0))) for each in dump.get("pg_status", {}).values())


@contextlib.contextmanager
def _without_lazy_imports(torch: Any) -> Iterator[None]:
    """A dump looks for `torch._inductor`, whose import takes longer than a dying rank has."""
    lazy, dumper = torch.__getattr__, threading.get_ident()

    def look_up(name: str) -> Any:
        if threading.get_ident() == dumper:
            raise AttributeError(name)
        return lazy(name)

    torch.__getattr__ = look_up
    try:
        yield
    finally:
        torch.__getattr__ = lazy
