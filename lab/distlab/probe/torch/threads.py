"""A rank's threads: which of them waits for its peers, and whether another is at work that may end the wait."""

from __future__ import annotations

import _thread
import os
import sys
import threading
import time
from types import FrameType
from typing import NamedTuple

from distlab.probe import exceptions, statements
from distlab.probe.torch.waits import SHORT_TIMEOUT_S, distributed_calls, jobs_frames, line_of, outwards, patience_s
from distlab.protocol.stacks import is_library

_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)
_BETWEEN_THREADS = ("/threading.py", "/queue.py", "/concurrent/futures/_base.py", "/concurrent/futures/thread.py")
_PROCESS_POOLS = ("/multiprocessing/pool.py", "/concurrent/futures/process.py")
_SERVING = ("accept", "serve_forever", "run_forever")
# A thread that only reports now and then uses far less of a core, even on a busy machine.
_BUSY_SHARE = 0.1
_FOR_EVER_S = 600

Frames = dict[int, FrameType]


class Thread(NamedTuple):
    ident: int
    native_id: int


class Threads:
    def __init__(self) -> None:
        self.followed = Thread(_thread.get_ident(), _thread.get_native_id())
        """The one that joined the group, or that runs the training function."""
        self._cpu_s: dict[int, tuple[float, float]] = {}

    def follow_this_one(self) -> None:
        self.followed = Thread(_thread.get_ident(), _thread.get_native_id())

    def waiter(self, frames: Frames) -> Thread | None:
        """The thread in whose `torch.distributed` call the rank waits: the followed one, or one that it waits for."""
        if distributed_calls(frames.get(self.followed.ident)):
            return self.followed
        if self.followed.ident in frames and not self._only_waits_for_threads(frames):
            return None
        waiters = (each for each, frame in _jobs_threads(frames) if distributed_calls(frame))
        return next((Thread(each.ident or 0, each.native_id or 0) for each in waiters), None)

    def waits_for_a_dead_one(self, frames: Frames) -> bool:
        has_lost_one = os.getpid() in exceptions.dead_threads and self.followed.ident in frames
        return has_lost_one and self._only_waits_for_threads(frames) and _is_blocked(self.followed.native_id)

    def _only_waits_for_threads(self, frames: Frames) -> bool:
        """In a `join`, a future, a queue or an event, and with no timeout after which it would go on."""
        frame = frames[self.followed.ident]
        caller = next((each for each in outwards(frame) if not _is_between_threads(each)), None)
        own = jobs_frames(frame)
        is_the_jobs_wait = caller is not frame and (not own or caller is own[0])
        if not is_the_jobs_wait or any(_passes_through(each, _PROCESS_POOLS) for each in frames.values()):
            return False
        return _is_blocked(self.followed.native_id) or bool(own and statements.is_in_open_loop(*line_of(own[0])))

    def has_one_at_work(self, frames: Frames, waiter: Thread | None) -> bool:
        spared = (self.followed.ident, waiter and waiter.ident)
        # Each is looked at, so that its use of the CPU is known at the next poll.
        at_work = [self._is_at_work(each, frame) for each, frame in _jobs_threads(frames) if each.ident not in spared]
        return any(at_work)

    def _is_at_work(self, thread: threading.Thread, frame: FrameType) -> bool:
        """Whether it is on its way to an end. One that sleeps once is, and a heartbeat that sleeps for ever is not."""
        native_id = thread.native_id or 0
        if self._is_busy(native_id):
            return not distributed_calls(frame)
        if calls := distributed_calls(frame):
            return patience_s(calls, 0) > 0
        names = {each.f_code.co_name for each in outwards(frame)}
        is_serving = not names.isdisjoint(_SERVING) and frame.f_code.co_name in ("accept", "select")
        if _is_blocked(native_id) or is_serving or _passes_through(frame, ("/queue.py",)):
            return False
        if isinstance(thread, threading.Timer) and not jobs_frames(frame):
            return thread.interval <= SHORT_TIMEOUT_S
        places = jobs_frames(frame) or [each for each in outwards(frame) if not _is_between_threads(each)]
        place = line_of(places[0] if places else frame)
        return not statements.is_in_open_loop(*place) and statements.written_pause_s(*place) < _FOR_EVER_S

    def _is_busy(self, native_id: int) -> bool:
        fields = read_task(native_id).rpartition(") ")[2].split()
        now, used_s = time.monotonic(), sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")
        then, before_s = self._cpu_s.get(native_id, (now, used_s))
        self._cpu_s[native_id] = now, used_s
        return used_s - before_s > _BUSY_SHARE * (now - then)


def others_frames() -> Frames:
    """Without the caller's own, which would hold these in a cycle, and with them the job's tensors.

    They would then fill a GPU until the next collection, and abort a loader's worker that came to free a pinned one.
    """
    frames = sys._current_frames()
    del frames[_thread.get_ident()]
    return frames


def _jobs_threads(frames: Frames) -> list[tuple[threading.Thread, FrameType]]:
    """Those that run the job's code, or a task that it gave to an executor or a timer. Libraries keep others."""
    live = [(each, frames[each.ident]) for each in threading.enumerate() if each.ident in frames and each.native_id]
    return [(each, frame) for each, frame in live if jobs_frames(frame) or _runs_a_task(frame) or _is_jobs_timer(each)]


def _runs_a_task(frame: FrameType) -> bool:
    codes = (each.f_code for each in outwards(frame))
    return any(code.co_name == "run" and code.co_filename.endswith("/concurrent/futures/thread.py") for code in codes)


def _is_jobs_timer(thread: threading.Thread) -> bool:
    code = getattr(thread.function, "__code__", None) if isinstance(thread, threading.Timer) else None
    return isinstance(thread, threading.Timer) and (code is None or not is_library(code.co_filename))


def _is_between_threads(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith(_BETWEEN_THREADS)


def _passes_through(frame: FrameType, files: tuple[str, ...]) -> bool:
    return any(each.f_code.co_filename.endswith(files) for each in outwards(frame))


def _is_blocked(native_id: int) -> bool:
    """On a lock, with no timeout. A wait for the GIL has one."""
    number, *arguments = read_task(native_id, "syscall").split()
    return number == _FUTEX and arguments[3] == "0x0"


def native_progress(waiter: int) -> int | None:
    """NCCL takes seconds to start, and spins then as it does in a wait. But only work touches new memory.

    This counts the page faults of the waiter and of the threads that are not Python's. None if one is in the driver.
    """
    others = {each.native_id for each in threading.enumerate()} - {waiter} | {_thread.get_native_id()}
    tasks = [read_task(each) for each in os.listdir("/proc/self/task") if int(each) not in others]
    fields = [each.rpartition(") ")[2].split() for each in tasks]
    return None if any(each[0] == "D" for each in fields) else sum(int(n) for each in fields for n in each[7:10:2])


def read_task(native_id: int | str, name: str = "stat") -> str:
    try:
        with open(f"/proc/self/task/{native_id}/{name}") as file:
            return file.read() or ") X"
    except OSError:
        return ") X"


def task_state(native_id: int | str) -> str:
    return read_task(native_id).rpartition(") ")[2][:1]
