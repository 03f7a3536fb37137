"""The condition `slow-disk`: delays a rank's writes, and tells the lab whether anything else could happen meanwhile."""

from __future__ import annotations

import contextlib
import os
import time

from distlab.agent.linux.syscalls import IS_X86
from distlab.agent.loop import Loop
from distlab.agent.process.table import NodeProcess
from distlab.agent.process.tracer import Routine, Syscall
from distlab.protocol.reports import WriteDelayed
from distlab.protocol.requests import WatchSettings

_LOOK_EVERY_S = 0.005
# nanosleep, clock_nanosleep, select and pselect6, with which programs pass time.
_TIMED_SLEEPS = (35, 230, 23, 270) if IS_X86 else (101, 115, 72)


class SlowDisk:
    def __init__(self, loop: Loop, settings: WatchSettings) -> None:
        self._loop = loop
        self.ranks: dict[tuple[str, int | None], tuple[float, bool]] = {
            (job, rank): (seconds, may_end_early) for job, rank, seconds, may_end_early in settings.get("slow_disk", [])
        }
        self._delays = 0
        self._held: dict[int, int] = {}
        """The main threads that stand in a delay which the lab may end, by its number."""

    def delay(self, call: Syscall) -> Routine:
        seconds, may_end_early = self.ranks.get((call.process.job, call.process.owning_rank), (0, False))
        if not seconds:
            return
        if not may_end_early or call.thread.tid != call.process.pid:
            yield seconds
            call.time += seconds
            return
        self._delays = number = self._delays + 1
        self._held[number], ends_at = call.thread.tid, time.monotonic() + seconds
        self._loop.send(WriteDelayed(process=call.process.id, number=number, seconds=seconds))
        try:
            while number in self._held and (left := ends_at - time.monotonic()) > 0:
                yield min(left, _LOOK_EVERY_S)
        finally:
            self.end(number)
        call.time = time.monotonic()

    def end(self, number: int) -> None:
        self._held.pop(number, None)

    def stand_still(self, processes: list[NodeProcess]) -> bool:
        """Whether every thread waits for something. One that lacks a core does not, nor one that sleeps for a time."""
        tasks: list[int] = []
        for process in (each for each in processes if not each.is_launchers):
            with contextlib.suppress(OSError):
                tasks += map(int, os.listdir(f"/proc/{process.pid}/task"))
        return all(_waits(task) for task in tasks if task not in self._held.values())


def _waits(task: int) -> bool:
    try:
        with open(f"/proc/{task}/task/{task}/stat", "rb") as stat, open(f"/proc/{task}/syscall", "rb") as call:
            state, number = stat.read().rpartition(b")")[2].split()[0], int(call.read().split()[0])
    except (OSError, ValueError, IndexError):
        return False
    return state == b"S" and number not in _TIMED_SLEEPS
