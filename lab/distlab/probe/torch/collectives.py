"""Reports a process's groups and its calls in them. The flight recorder is read before it is full."""

from __future__ import annotations

import sys
import threading
import time
from bisect import bisect_right
from collections import defaultdict, deque
from typing import Any

from distlab.probe import channel
from distlab.probe.torch import flight_recorder, own_recorder
from distlab.probe.torch.flight_recorder import Entry, FlightRecorder, UnderWay
from distlab.probe.torch.folding import Folder, Made
from distlab.protocol.codes import LossCause, Transfers
from distlab.protocol.events import Collective, EvidenceLost, GroupEntered, GroupLeft
from distlab.protocol.stacks import trim_stack

# Unless it fills up, reading the recorder may take this share of a job's time.
_TIME_SHARE = 0.003
_READ_WHEN_FULL_TO = 0.8
# Calls that come from Python are counted. Those from C++ are noticed by a look this often.
_LOOK_EVERY_S, _LOOKS_PER_FILL = 0.03, 10
# A reading leaves about 8 MB in its thread's part of the heap, so the side thread reads only while the job does not.
_JOB_IS_AWAY_AFTER_S = 0.25
# Some jobs give each step a tag of its own.
_TAGS_TOLD_APART = 64


class _Membership:
    def __init__(self, entered: GroupEntered) -> None:
        self.entered = entered
        self.transfers: dict[tuple[object, ...], Transfers] = {}
        self.is_whole = True
        self.has_news = True


class Collectives:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        flight_recorder.switch_on()
        self._others = FlightRecorder("_dump_fr_trace") if flight_recorder.knows_gloo() else own_recorder.start()
        self._nccl = flight_recorder.of_nccl()
        self._capacity = flight_recorder.capacity()
        self._folder = Folder()
        self._memberships: dict[str, _Membership] = {}
        self._entered = 0
        self._options: deque[tuple[int, int, int, str]] = deque(maxlen=2 * self._capacity)
        """For calls from Python: the thread, the wall clock before and after, and the reduce op and root."""
        self._calls_since_look = 0
        self._losses: set[LossCause] = set()
        self._next_due = time.monotonic() + 5
        self._job_looked_at = 0.0
        self._has_called = False
        self._is_exiting = False
        self._is_reading = False
        self.unfinished: str | None = None
        """The oldest operation that had not completed at the last reading."""

    def enter(self, name: str, ranks: list[int], place: int, backend: str, store: str) -> None:
        with self._lock:
            self._entered += 1
            entered = GroupEntered(
                membership=self._entered, group=name, ranks=ranks, place=place, backend=backend, store=store
            )
            self._memberships[name] = _Membership(entered)
            channel.emit(entered)
            if isinstance(self._others, own_recorder.OwnRecorder):
                self._others.start_counting(name)

    def leave(self, group: Any) -> None:
        """One group is destroyed, or with None all are. Their names may then be given again."""
        with self._lock:
            held = self._membership_in(group)
            names = [name for name, each in self._memberships.items() if group is None or each is held]
            self._close(names)
            for name in names:
                del self._memberships[name]

    def _membership_in(self, group: Any) -> _Membership | None:
        try:
            return self._memberships.get(group.group_name)
        except (AttributeError, RuntimeError):
            return None  # A group that a library built by hand has no name.

    def exit(self) -> None:
        """The job's own `atexit` handlers may still make calls, which are then reported one by one."""
        with self._lock:
            self._is_exiting = True
            self._close(list(self._memberships))

    def _close(self, names: list[str]) -> None:
        self.report()
        for held in filter(None, map(self._memberships.get, names)):
            if held.has_news:
                held.has_news, transfers = False, list(held.transfers.values())
                channel.emit(GroupLeft(membership=held.entered.membership, is_whole=held.is_whole, transfers=transfers))

    def note_call(self, group: Any, began_ns: int, reduce_op: str | None, root: int | None) -> None:
        """A collective was called from Python, where one can see what the recorder leaves out."""
        self._has_called = True
        if root is not None and (held := self._membership_in(group)):
            root = held.entered.ranks[root]
        options = [*([reduce_op] if reduce_op else []), *([] if root is None else [f"root {root}"])]
        if options:
            self._options.append((threading.get_ident(), began_ns, time.time_ns(), ", ".join(options)))
        self._calls_since_look += 1
        self.keep_up()

    def note_transfer(self, group: Any, is_send: bool, tensor: Any, peer: int | None, tag: int) -> None:
        if (held := self._membership_in(group)) is None:
            return
        dtype, stack = str(tensor.dtype).removeprefix("torch."), trim_stack(channel.current_stack())
        with self._lock:
            key = (is_send, peer, tag % _TAGS_TOLD_APART, dtype)
            count = held.transfers[key]["count"] if key in held.transfers else 0
            held.transfers[key] = Transfers(
                is_send=is_send, peer=peer, tag=tag % _TAGS_TOLD_APART, dtype=dtype, count=count + 1, stack=stack
            )
            held.has_news = True
        if self._is_exiting:
            self.exit()

    def keep_up(self) -> None:
        """Is called wherever the job may have made calls, so it is quick unless a reading is due."""
        if self._is_exiting:
            self.exit()
        elif self._calls_since_look * _LOOKS_PER_FILL >= self._capacity or self._job_away_s() >= _LOOK_EVERY_S:
            self._report_if_due()
            self._job_looked_at = time.monotonic()

    def stand_in(self) -> None:
        """The side thread keeps up for a job that waits, or whose calls all come from C++."""
        if self._is_exiting:
            self.exit()
        elif self._job_away_s() >= _JOB_IS_AWAY_AFTER_S:
            self._report_if_due()

    def _job_away_s(self) -> float:
        return time.monotonic() - self._job_looked_at

    def _report_if_due(self) -> None:
        with self._lock:
            self._calls_since_look = 0
            in_use = [self._others, self._nccl] if _has_real_nccl() else [self._others]
            is_nearly_full = max(each.unread() for each in in_use) >= self._capacity * _READ_WHEN_FULL_TO
            if is_nearly_full or time.monotonic() >= self._next_due:
                self.report()

    def under_way_on_the_gpu(self) -> UnderWay | None:
        """The oldest call that real NCCL has not completed."""
        with self._lock:
            return self._nccl.oldest_under_way() if _has_real_nccl() else None

    def report(self) -> None:
        """Sends the calls made since the last report."""
        with self._lock:
            began, has_called = time.thread_time(), self._has_called
            # A handler of the job's signals may have raised in the middle of the last reading.
            was_cut_short, self._is_reading = self._is_reading, True
            options = [self._options.popleft() for _ in range(len(self._options))]
            recorders = (self._others, self._nccl)
            dumps = [recorder.new_entries() for recorder in recorders]
            self.unfinished = self._others.unfinished or self._nccl.unfinished
            if all(entries is None for entries in dumps):
                self._lose("unavailable", "this torch's flight recorder could not be read")
            elif has_called and not any(recorder.has_entries for recorder in recorders):
                self._lose("unavailable", "torch's flight recorder was off; set TORCH_FR_BUFFER_SIZE=2000")
            if was_cut_short or any(recorder.has_forgotten for recorder in recorders):
                self._lose("overflow", "torch's flight recorder forgot some collectives before they were read")
                for held in self._memberships.values():
                    held.is_whole, held.has_news = False, True
            for recorder, entries in zip(recorders, dumps, strict=True):
                if entries:
                    channel.emit(*self._folder.events(self._complete(entries, options, recorder is self._nccl)))
            self._is_reading = False
            self._next_due = time.monotonic() + max(5, (time.thread_time() - began) / _TIME_SHARE)

    def _complete(self, entries: list[Entry], options: list[tuple[int, int, int, str]], is_nccl: bool) -> list[Made]:
        """An entry belongs to the call from Python during which its thread made it."""
        by_thread: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
        for thread, began_ns, ended_ns, text in options:
            by_thread[str(thread)].append((began_ns, ended_ns, text))
        calls = []
        for entry in entries:
            own, created_ns = by_thread.get(entry.get("thread_id", ""), []), entry["time_created_ns"]
            index = bisect_right(own, (created_ns, sys.maxsize)) - 1
            text = own[index][2] if index >= 0 and own[index][0] <= created_ns <= own[index][1] else ""
            if held := self._memberships.get(entry["process_group"][0]):
                held.is_whole = True
            number = held.entered.membership if held else 0
            calls.append(Made(entry, -number if is_nccl else number, text))
        return calls

    def _lose(self, cause: LossCause, detail: str) -> None:
        if cause not in self._losses:
            self._losses.add(cause)
            channel.emit(EvidenceLost(evidence=[Collective.TAG], cause=cause, detail=detail))


def _has_real_nccl() -> bool:
    return bool(sys.modules["torch"]._C._distributed_c10d.__dict__.get("ProcessGroupNCCL"))
