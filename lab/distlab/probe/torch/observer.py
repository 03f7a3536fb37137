"""A side thread in each member of a process group, which says on request whether the process waits.

Stacks and CPU use cannot tell a deadlock from a slow transfer. So a wait is described by a token that
holds the place of the call and the bytes moved, and only a token that stays the same means no progress.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator
from types import FrameType

from distlab.probe import channel, exceptions
from distlab.probe.patching import guarded
from distlab.probe.torch.collectives import Collectives
from distlab.protocol.events import Finishing, Snapshot
from distlab.protocol.probe_channel import POLL, SNAPSHOT, ObserverStarted, SnapshotDone
from distlab.protocol.reports import Waiting

_WAITING_FILES = (
    "/torch/distributed/",
    "/torch/nn/parallel/distributed.py",
    "/torch/futures/",
    "/torch/_ops.py",
    "/distlab/probe/torch/process_group.py",
    "/distlab/probe/gpus/",
)
_BACKWARD = "_engine_run_backward"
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
_PLAIN_NAMES = {"open_store": "TCPStore", "store_wait": "a store's wait", "__init__": "DDP's constructor"}
_BYTES_ACKED_OFFSET = 120


class Observer:
    def __init__(self) -> None:
        self.collectives = Collectives()
        self.store_waits_ended = 0
        self._pid = os.getpid()
        self._payload_sockets: set[tuple[int, str]] = set()
        self._thread = (_thread.get_ident(), _thread.get_native_id())
        self._last_place: object = None
        self._has_joined = False
        self._has_read_recorder = False
        self._libc = ctypes.CDLL(None)
        ours, theirs = socket.socketpair()
        ours.settimeout(None)
        channel.send(ObserverStarted(), fds=[theirs.fileno()])
        theirs.close()
        # A thread inherits the mask, and the job's signals must go on reaching the job's threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(guarded(self._serve), (ours,))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        exceptions.after_report.append(self._report_collectives)
        atexit.register(guarded(self._on_shutdown))

    def follow_this_thread(self) -> None:
        self._thread = (_thread.get_ident(), _thread.get_native_id())
        self._has_joined = True

    @contextlib.contextmanager
    def learning_payload_sockets(self) -> Iterator[None]:
        """The sockets opened with a group carry its tensors. Others carry heartbeats even in a hang."""
        before = _open_sockets()
        yield
        self._payload_sockets = self._payload_sockets | (_open_sockets() - before)

    def _report_collectives(self) -> None:
        if self._has_joined and os.getpid() == self._pid:
            self.collectives.report()

    def _on_shutdown(self) -> None:
        if not self._has_joined or os.getpid() != self._pid:
            return
        self.collectives.report()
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

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread[0])

    def _report_wait(self) -> None:
        calls = _distributed_calls(self._frame())
        token: object = None
        if calls and any(frame.f_code.co_name in _RENDEZVOUS for frame in calls):
            # A rendezvous polls, so it moves bytes and changes lines while it gets nowhere.
            token = ("rendezvous", _place(calls[-1].f_back))
        elif calls and (_task_state(self._thread[1]) != "R" or _is_on_a_gpu()):
            place = (_place(calls[0]), _place(calls[-1].f_back), self.store_waits_ended, self._bytes_moved())
            is_backward = calls[0].f_code.co_name == _BACKWARD
            if place != self._last_place:
                self._last_place, self._has_read_recorder = place, False
            elif not self._has_read_recorder:
                self._has_read_recorder = True
                self.collectives.report()
            is_own_code = is_backward and self._has_read_recorder and not self.collectives.unfinished
            token = None if is_own_code else ("collective", place)
        channel.send(Waiting(token=None if token is None else repr(token)))
        if self._has_joined:
            self.collectives.report_if_due()

    def _report_snapshot(self) -> None:
        frame = self._frame()
        if frame is None:
            return
        handled = sys._current_exceptions().get(self._thread[0])
        error = handled[1] if isinstance(handled, tuple) else handled
        channel.emit(
            Snapshot(
                stack=channel.stack_of(frame),
                call=self._name_call(_distributed_calls(frame)),
                handling=exceptions.describe(error) if error else None,
                handling_stack=channel.traceback_stack(error.__traceback__) if error else [],
            )
        )

    def _name_call(self, calls: list[FrameType]) -> str | None:
        names = [frame.f_code.co_name for frame in calls if frame.f_code.co_name not in _WRAPPERS]
        if not names:
            return None
        if "next_rendezvous" in names or "launch_agent" in names:
            return "torchrun's rendezvous"
        if names[0] == _BACKWARD:
            return f"backward's {self.collectives.unfinished}" if self.collectives.unfinished else None
        if names == ["wait"] and self.collectives.unfinished:
            return self.collectives.unfinished
        return "DDP's forward" if names[-1] == "forward" else _PLAIN_NAMES.get(names[-1], names[-1])

    def _bytes_moved(self) -> int:
        total = 0
        info = ctypes.create_string_buffer(256)
        for fd, _ in self._payload_sockets:
            size = ctypes.c_int(len(info))
            if self._libc.getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size)) == 0:
                total += sum(struct.unpack_from("QQ", info, _BYTES_ACKED_OFFSET))
        return total


def _distributed_calls(frame: FrameType | None) -> list[FrameType]:
    """The innermost frames, for as long as they are `torch.distributed`'s. None of them if it is not there."""
    if frame is not None and frame.f_code.co_name == _BACKWARD:
        return [frame]
    calls: list[FrameType] = []
    # torchrun's rendezvous sleeps through `threading`.
    while frame is not None and frame.f_code.co_filename.endswith("/threading.py"):
        frame = frame.f_back
    while frame is not None and any(part in frame.f_code.co_filename for part in _WAITING_FILES):
        if frame.f_code.co_name != "<module>":
            calls.append(frame)
        frame = frame.f_back
    return calls


def _place(frame: FrameType | None) -> tuple[int, int]:
    return (0, 0) if frame is None else (id(frame.f_code), frame.f_lasti)


def _is_on_a_gpu() -> bool:
    """A rank that waits for NCCL spins."""
    return os.path.exists("/dev/nvidiactl")


def _read_task(tid: int | str) -> str:
    try:
        with open(f"/proc/self/task/{tid}/stat") as file:
            return file.read()
    except OSError:
        return ") X"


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


def _task_state(tid: int | str) -> str:
    return _read_task(tid).rpartition(") ")[2][:1]


def _is_running_gloo(tid: str) -> bool:
    return "gloo_runloop" in _read_task(tid) and _task_state(tid) == "R"


def _open_sockets() -> set[tuple[int, str]]:
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{fd}")).startswith("socket:"):
                found.add((int(fd), target))
    return found
