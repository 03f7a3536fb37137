"""A side thread in each member of a process group, which says on request whether the process waits.

Stacks and CPU use cannot tell a deadlock from a slow transfer. So a wait is described by a token that
holds the place of the call and the bytes moved, and only a token that stays the same means no progress.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from types import FrameType

from distlab.probe import caught, channel, exceptions
from distlab.probe.patching import guarded
from distlab.probe.torch.collectives import Collectives
from distlab.probe.torch.flight_recorder import is_on_a_gpu
from distlab.probe.torch.threads import Threads, native_progress, others_frames, read_task, task_state
from distlab.probe.torch.traffic import Traffic
from distlab.probe.torch.waits import (
    BACKWARD,
    FUTURE,
    distributed_calls,
    may_wait_for_a_gpu,
    patience_s,
    seconds_if_short,
)
from distlab.protocol.events import CallsReported, Finishing, Snapshot
from distlab.protocol.probe_channel import POLL, SNAPSHOT, ObserverStarted, SnapshotDone
from distlab.protocol.reports import FOR_COORDINATOR, Waiting

_RENDEZVOUS = {"init_process_group", "open_store", "next_rendezvous", "new_group"}
_WRAPPERS = {
    "wrapper",
    "wrapped",
    "inner",
    "_call_impl",
    "_wrapped_call_impl",
    "__call__",
    "decorate_context",
}
_PLAIN_NAMES = {
    "open_store": "TCPStore",
    "store_wait": "a store's wait",
    "__init__": "DDP's constructor",
    FUTURE: "a future",
}
_RETURNED = "Ray Train, having left its training function"
# A rank that came before the store was up dials again after a second.
_REDIAL_S = 1.5


class Observer:
    def __init__(self) -> None:
        self.collectives = Collectives()
        self.traffic = Traffic()
        self.store_waits_ended = 0
        self._pid = os.getpid()
        self._threads = Threads()
        self._short_timeout_s = 0.0
        self._framework_wait: tuple[str, int] | None = None
        self._framework_waits = 0
        self._last_place: object = None
        self._last_own_place: object = None
        self._gpu_waits_in: str | None = None
        self._place_since = 0.0
        self._has_joined = False
        self._has_read_recorder = False
        ours, theirs = socket.socketpair()
        ours.settimeout(None)
        channel.send(ObserverStarted(), fds=[theirs.fileno()])
        theirs.close()
        # A thread inherits the mask, and the job's signals must go on reaching the job's threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(guarded(self._serve), (ours,))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        exceptions.after_report.append(self._report_collectives)
        caught.before_hard_exit.append(guarded(self._on_hard_exit))
        atexit.register(guarded(self._on_shutdown))

    def follow_this_thread(self) -> None:
        self._threads.follow_this_one()
        self._has_joined, self._framework_wait = True, None

    def note_timeout(self, timeout: object) -> None:
        """A group was made with it."""
        self._short_timeout_s = max(self._short_timeout_s, seconds_if_short(timeout))

    def note_return(self) -> None:
        """The training function has returned, and its process lives on until the other ranks' have."""
        self._framework_wait = (_RETURNED, 0)

    @contextlib.contextmanager
    def waiting_in(self, call: str) -> Iterator[None]:
        """A framework's own wait for all ranks, which does not go through `torch.distributed`."""
        self._framework_waits += 1
        self._framework_wait = (call, self._framework_waits)
        try:
            yield
        finally:
            self._framework_wait = None

    def _report_collectives(self) -> None:
        if self._has_joined and os.getpid() == self._pid:
            self.collectives.report()
            channel.emit(CallsReported())

    def _on_hard_exit(self) -> None:
        """It is how the ranks that `multiprocessing` forks end."""
        if self._has_joined and os.getpid() == self._pid:
            self.collectives.exit()

    def _on_shutdown(self) -> None:
        if not self._has_joined or os.getpid() != self._pid:
            return
        self.collectives.exit()
        channel.emit(Finishing())
        let_workers_rest()

    def _serve(self, requests: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while request := requests.recv(1):
                if request == POLL:
                    self._report_wait()
                    continue
                self._report_collectives()
                if request == SNAPSHOT:
                    self._report_snapshot()
                channel.send(SnapshotDone())

    def _report_wait(self) -> None:
        channel.send(Waiting(token=self._token()))
        if self._has_joined:
            self.collectives.stand_in()

    def _token(self) -> str | None:
        frames = others_frames()
        if wait := self._framework_wait:
            return "{}{}#{}".format(FOR_COORDINATOR, *wait)
        thread = self._threads.waiter(frames)
        token = self._call_token(thread.native_id, frames[thread.ident]) if thread else None
        if thread is None and self._threads.waits_for_a_dead_one(frames):
            token = "dead thread"
        elif thread is None:
            token = self._gpu_token(frames.get(self._threads.followed.ident))
        return None if token is None or self._threads.has_one_at_work(frames, thread) else repr(token)

    def _gpu_token(self, frame: FrameType | None) -> object:
        """NCCL's calls return at once. The rank waits later, at whatever needs its GPU: `.item()`, a copy, a kernel."""
        place, before = _place(frame), self._last_own_place
        self._last_own_place = place
        is_still = frame and place == before and may_wait_for_a_gpu(frame)
        under_way = self.collectives.under_way_on_the_gpu() if is_still else None
        if under_way is None or under_way.is_queued:
            self._gpu_waits_in = None
            return None
        self._gpu_waits_in = f"its GPU's {under_way.operation}"
        return place, under_way, self.traffic.of_nccl()

    def _call_token(self, native_id: int, frame: FrameType) -> object:
        calls = distributed_calls(frame)
        # A rendezvous polls, so it moves bytes and changes lines while it gets nowhere.
        is_rendezvous = any(each.f_code.co_name in _RENDEZVOUS for each in calls)
        # A rank that waits for NCCL spins.
        if not calls or (not is_rendezvous and task_state(native_id) == "R" and not is_on_a_gpu()):
            return None
        place: tuple[object, ...] = (_place(calls[-1].f_back),)
        if not is_rendezvous:
            place += (_place(calls[0]), self.store_waits_ended, self.traffic.of_gloo())
        if self._has_joined and is_on_a_gpu():
            under_way, progress = self.collectives.under_way_on_the_gpu(), native_progress(native_id)
            if progress is None or (under_way and under_way.is_queued):
                return None
            place += (under_way, progress, is_rendezvous or self.traffic.of_nccl())
        if place != self._last_place:
            self._last_place, self._place_since, self._has_read_recorder = place, time.monotonic(), False
        elif not self._has_read_recorder and not is_rendezvous:
            self._has_read_recorder = True
            self.collectives.report()
        patience = max(patience_s(calls, self._short_timeout_s), _REDIAL_S * is_rendezvous)
        if time.monotonic() - self._place_since < patience:
            return None
        is_own_code = _may_be_own_code(calls) and self._has_read_recorder and not self.collectives.unfinished
        return None if is_own_code else place

    def _report_snapshot(self) -> None:
        frames = others_frames()
        ident = (self._threads.waiter(frames) or self._threads.followed).ident
        frame = frames.get(ident)
        call = self._framework_wait[0] if self._framework_wait else self._name_call(distributed_calls(frame))
        if call is None and _place(frame) == self._last_own_place:
            call = self._gpu_waits_in
        if frame is None and call is None:
            return
        handled = sys._current_exceptions().get(ident)
        error = handled[1] if isinstance(handled, tuple) else handled
        channel.emit(
            Snapshot(
                stack=channel.stack_of(frame) if frame and call != _RETURNED else [],
                call=call,
                handling=exceptions.describe(error) if error else None,
                handling_stack=channel.traceback_stack(error.__traceback__) if error else [],
            )
        )

    def _name_call(self, calls: list[FrameType]) -> str | None:
        names = [frame.f_code.co_name for frame in calls if frame.f_code.co_name not in _WRAPPERS]
        unfinished = self.collectives.unfinished
        if not names or (_may_be_own_code(calls) and not unfinished):
            return None
        if "next_rendezvous" in names or "launch_agent" in names:
            return "torchrun's rendezvous"
        if names[0] == BACKWARD:
            return f"backward's {unfinished}"
        if set(names) <= {"wait", FUTURE} and unfinished:
            return unfinished
        return "DDP's forward" if names[-1] == "forward" else _PLAIN_NAMES.get(names[-1], names[-1])


def _may_be_own_code(calls: list[FrameType]) -> bool:
    """A backward pass or a future waits for peers only if a collective is under way."""
    return [each.f_code.co_name for each in calls] in ([BACKWARD], [FUTURE])


def _place(frame: FrameType | None) -> tuple[int, int]:
    return (0, 0) if frame is None else (id(frame.f_code), frame.f_lasti)


def let_workers_rest() -> None:
    """A gloo worker that frees its last tensor needs the GIL, and is late for it when nodes share cores.

    It then aborts a Python that is shutting down (pytorch/pytorch#190489), or deadlocks with a thread that
    holds the GIL as it frees the group.
    """
    quiet_looks = 0
    for _ in range(200):
        time.sleep(0.005)
        quiet_looks = 0 if any(map(_is_running_gloo, os.listdir("/proc/self/task"))) else quiet_looks + 1
        if quiet_looks == 3:
            return


def _is_running_gloo(tid: str) -> bool:
    return "gloo_runloop" in read_task(tid) and task_state(tid) == "R"
