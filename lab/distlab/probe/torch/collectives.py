"""Reads a rank's collectives from torch's flight recorder, which also sees those of DDP's backward pass."""

from __future__ import annotations

import contextlib
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from distlab.probe import channel
from distlab.protocol.codes import LossCause
from distlab.protocol.events import Collective, EvidenceLost
from distlab.protocol.stacks import trim_stack

# Reading the recorder may take this share of a job's time. It keeps the last 2000 calls in between.
_TIME_SHARE = 0.003
_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")


class Collectives:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._reported: dict[str, int] = {}
        self._losses: set[LossCause] = set()
        self._next_due = time.monotonic() + 5
        self.unfinished: str | None = None
        """The oldest operation that had not completed at the last reading."""

    def report_if_due(self) -> None:
        if time.monotonic() >= self._next_due:
            self.report()

    def report(self) -> None:
        """Sends the calls made since the last report."""
        with self._lock:
            began = time.thread_time()
            self.unfinished = None
            dumps = [self._new_calls(dump) for dump in _DUMPS]
            if all(calls is None for calls in dumps):
                self._lose("unavailable", "this torch's flight recorder could not be read")
            for calls in filter(None, dumps):
                channel.emit(*calls)
            self._next_due = time.monotonic() + max(5, (time.thread_time() - began) / _TIME_SHARE)

    def _lose(self, cause: LossCause, detail: str) -> None:
        if cause not in self._losses:
            self._losses.add(cause)
            channel.emit(EvidenceLost(evidence=[Collective.TAG], cause=cause, detail=detail))

    def _new_calls(self, dump_name: str) -> list[Collective] | None:
        # These are private functions, so a torch without them, or with others, costs only this evidence.
        try:
            torch = sys.modules["torch"]
            with _without_lazy_imports(torch):
                entries = pickle.loads(getattr(torch._C._distributed_c10d, dump_name)()).get("entries", [])
            waiting = [_operation(entry) for entry in entries if not entry.get("retired", True)]
            self.unfinished = self.unfinished or next(iter(waiting), None)
            fresh = [entry for entry in entries if entry["record_id"] > self._reported.get(dump_name, -1)]
            if fresh:
                if min(entry["record_id"] for entry in fresh) > self._reported.get(dump_name, -1) + 1:
                    self._lose("overflow", "torch's flight recorder forgot some collectives before they were read")
                self._reported[dump_name] = max(entry["record_id"] for entry in fresh)
            lead_ns = _wall_clock_lead_ns()
            return [_describe(entry, lead_ns) for entry in fresh if not entry.get("is_p2p")]
        except Exception:
            return None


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


def _operation(entry: dict[str, Any]) -> str:
    return str(entry["profiling_name"]).rpartition(":")[2]


def _wall_clock_lead_ns() -> int:
    """A pause between reading the two clocks would date collectives before the writes that they follow."""
    return min(-time.monotonic_ns() + time.time_ns() for _ in range(5))


def _describe(entry: dict[str, Any], wall_clock_lead_ns: int) -> Collective:
    frames = [[frame["filename"], frame["line"], frame["name"]] for frame in reversed(entry.get("frames", []))]
    return Collective(
        time=(entry["time_created_ns"] - wall_clock_lead_ns) / 1e9,
        group=str(entry["process_group"][0]),
        sequence=entry["collective_seq_id"],
        operation=_operation(entry),
        shapes=[list(shape) for shape in entry["input_sizes"][:4]],
        dtypes=list(entry["input_dtypes"][:4]),
        stack=trim_stack(frames),
    )
