"""What the view tells its agent. It never waits for the agent, which may itself be waiting for the view."""

from __future__ import annotations

import contextlib
import marshal
import os
import socket
import time
from collections import Counter, deque
from typing import Any

from distlab.agent.linux import kernel, syscalls
from distlab.protocol.codes import StaleWhat
from distlab.protocol.events import AppendsLost, CaughtUp, LabTrouble, LockGivenTwice, StaleAnswer
from distlab.protocol.message import Message
from distlab.protocol.node_paths import is_on_disk

MARK_SIGNAL = 58
"""It stops a traced thread as its call returns, so that the agent can take the stack. No program ever gets it."""
# A rank that waits for a file gets the same answer thousands of times.
_ALL_REPEATS, _LATER_REPEATS_EVERY_S = 50, 0.1


class LocksHeld(Message):
    """All that one process now holds in this folder, as paths and whether each keeps writers out."""

    pid: int
    locks: list[tuple[str, bool]]


def process_of(thread: int) -> int:
    return int(kernel.read_status(thread).get("Tgid", 0))


class Witness:
    def __init__(self, line: socket.socket) -> None:
        self._line = line
        self.unsent: deque[bytes] = deque()
        self._repeats: Counter[tuple[int, str]] = Counter()
        self._times_told: Counter[tuple[type[Message], str]] = Counter()
        self._told_at: dict[tuple[int, str], float] = {}
        self.misled: dict[str, dict[int, StaleWhat]] = {}
        """For a path, the threads whose last answer about it was stale."""

    def stale(self, thread: int, path: str, what: StaleWhat, cached_at: float, **details: Any) -> None:
        if not is_on_disk(path):
            return
        self.misled.setdefault(path, {})[thread] = what
        key, now = (thread, path), time.monotonic()
        self._repeats[key] += 1
        if self._repeats[key] <= _ALL_REPEATS or now - self._told_at[key] > _LATER_REPEATS_EVERY_S:
            self._told_at[key] = now
            self._tell(StaleAnswer(time=now, path=path, what=what, cached_for=now - cached_at, **details), thread)

    def fresh(self, thread: int, path: str, is_an_open: bool = False) -> None:
        # The server knows no more of writes that were not sent, so only to open the file again can be a new look.
        if self.misled.get(path, {}).get(thread) == "unsent" and not is_an_open:
            return
        if self.acquit(thread, path):
            self._tell(CaughtUp(time=time.monotonic(), path=path), thread)

    def listed(self, thread: int, path: str) -> None:
        """The listing may be for something else, such as an import, so a later look is told as well."""
        if self._is_still_news(CaughtUp, path):
            self._tell(CaughtUp(time=time.monotonic(), path=path), thread)

    def acquit(self, thread: int, path: str) -> bool:
        """Whether the thread had been misled about a path. A script looks by a new process each time."""
        threads = self.misled.get(path, {})
        settled = {each for each in threads if each == thread or not os.path.exists(f"/proc/{each}")}
        for each in settled:
            del threads[each]
            self._repeats.pop((each, path), None)
            self._told_at.pop((each, path), None)
        if not threads:
            self.misled.pop(path, None)
        return bool(settled)

    def appends_lost(self, pid: int, path: str, size: int) -> None:
        if self._is_still_news(AppendsLost, path):
            self._tell(AppendsLost(time=time.monotonic(), path=path, size=size), pid, wants_stack=False)

    def lock_given_twice(self, thread: int, path: str) -> None:
        if self._is_still_news(LockGivenTwice, path):
            self._tell(LockGivenTwice(time=time.monotonic(), path=path), thread)

    def locks(self, pid: int, locks: list[tuple[str, bool]]) -> None:
        self._send(LocksHeld(pid=pid, locks=locks), 0, 0, False)

    def trouble(self, reason: str) -> None:
        self._send(LabTrouble(reason=reason), 0, 0, False)

    def _is_still_news(self, kind: type[Message], path: str) -> bool:
        self._times_told[kind, path] += 1
        return self._times_told[kind, path] <= _ALL_REPEATS

    def _tell(self, event: Message, thread: int, wants_stack: bool = True) -> None:
        status = kernel.read_status(thread)
        # What is not traced is a shell or a helper of the lab's, or the run is not watched.
        if status.get("TracerPid", "0") != "1":
            return
        is_marked = wants_stack and not kernel.has_signal(status, "SigBlk", MARK_SIGNAL)
        self._send(event, int(status["Tgid"]), thread, is_marked)
        with contextlib.suppress(OSError):
            if is_marked:
                kernel.syscall(syscalls.NUMBERS["tgkill"], int(status["Tgid"]), thread, MARK_SIGNAL)

    def _send(self, message: Message, pid: int, thread: int, is_marked: bool) -> None:
        self.unsent.append(marshal.dumps((message.TAG, message.fields(), pid, thread, is_marked)))
        self.send_what_fits()

    def send_what_fits(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.unsent:
                self._line.send(self.unsent[0], socket.MSG_DONTWAIT)
                self.unsent.popleft()
