"""A warm interpreter's offspring that have each taken a lesson.

    interpreter ── tutor ── pupil

An import can spoil the process that tries it. So the tutor forks one pupil after another, each with less to import,
until one is clean. That one then serves requests as the interpreter does.
"""

from __future__ import annotations

import contextlib
import marshal
import mmap
import os
import select
import signal
import socket
import time
from typing import NamedTuple

from distlab.agent.linux import kernel
from distlab.probe.warm.learned.records import value_of
from distlab.probe.warm.learned.shelf import Shelf
from distlab.probe.warm.learned.study import Plan, Study
from distlab.protocol import ledger, warm
from distlab.protocol.requests import Lesson

_KEPT = 4
_MOST_TRIES = 6
_LONGEST_SLEEP_S, _LONGEST_STUDY_S = 3.0, 120.0
_LONGEST_NAME = 512


class Pupil(NamedTuple):
    requests: socket.socket
    shelf: Shelf
    ready: warm.Ready


class Offspring:
    def __init__(self) -> None:
        self._lines: list[tuple[Lesson, socket.socket]] = []
        """The one that was used longest ago is first."""

    def pass_on(self, request: warm.Enter, fds: list[int], requests: socket.socket) -> Pupil | None:
        """Hands a request that came on `requests` to the pupil that has its lesson. Returns one only in a new pupil."""
        lesson = request.lesson
        assert lesson is not None
        for dead in [each for each in self._lines if _has_hung_up(each[1])]:
            self._lines.remove(dead)
            dead[1].close()
        entry = next((each for each in self._lines if _is_alike(each[0], lesson)), None)
        if entry is None:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            if os.fork() == 0:
                ours.close()
                requests.close()
                self.close()
                return _tutor(lesson, theirs, fds)
            theirs.close()
            entry = lesson, ours
        self._lines = [*(each for each in self._lines if each is not entry), entry]
        # If there is no pupil to take it, the agent finds its socket closed, and asks again with no lesson.
        with contextlib.suppress(OSError):
            message = warm.pack(warm.Enter(user=request.user))
            entry[1].setblocking(False)
            socket.send_fds(entry[1], [message], fds)
        if len(self._lines) > _KEPT:
            self._lines.pop(0)[1].close()
        return None

    def close(self) -> None:
        while self._lines:
            self._lines.pop()[1].close()


def _has_hung_up(line: socket.socket) -> bool:
    waiter = select.poll()
    waiter.register(line, select.POLLHUP)
    return bool(waiter.poll(0))


def _is_alike(taken: Lesson, wanted: Lesson) -> bool:
    names = wanted["read"] if wanted["read"] is not None else {*taken["variables"], *wanted["variables"]}
    is_as_seen = all(value_of(name, taken["variables"]) == value_of(name, wanted["variables"]) for name in names)
    return is_as_seen and all(taken[field] == wanted[field] for field in ("imports", "varying", "cold", "has_gpus"))


def _tutor(lesson: Lesson, requests: socket.socket, inherited: list[int]) -> Pupil:
    """Returns only in a clean pupil."""
    try:
        for fd in inherited:
            os.close(fd)
        kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        plan = lesson["imports"] if lesson["safe"] is None else lesson["safe"]
        barred: dict[str, str] = {}
        running = mmap.mmap(-1, _LONGEST_NAME)
        for is_last in [False] * _MOST_TRIES + [True]:
            results, results_end = os.pipe()
            if (pid := os.fork()) == 0:
                os.close(results)
                return _study(lesson, {} if is_last else plan, barred, running, results_end, requests)
            os.close(results_end)
            answer = _await_answer(pid, results)
            if answer and not answer[1]:
                requests.close()
                os.waitpid(pid, 0)
                break
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            plan, faults = answer or (plan, {running[:].partition(b"\0")[0].decode(): "crashes or hangs"})
            barred |= faults
    except BaseException:
        os._exit(1)
    os._exit(0)


def _study(
    lesson: Lesson, plan: Plan, barred: dict[str, str], running: mmap.mmap, results: int, requests: socket.socket
) -> Pupil:
    def tell_running(name: str) -> None:
        running[:] = name.encode()[:_LONGEST_NAME].ljust(_LONGEST_NAME, b"\0")

    kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
    environment, study = dict(os.environ), Study(lesson, barred, tell_running)
    with ledger.entering_imports():
        study.carry_out(plan)
    with open(results, "wb") as file:
        marshal.dump((study.safe_part(plan) if study.faults else plan, study.faults), file)
    if study.faults:
        os._exit(0)
    os.environ.clear()
    os.environ.update(environment)
    shelf = Shelf(study.batches, study.needs)
    return Pupil(requests, shelf, warm.Ready(safe=plan, left_cold=barred, read=shelf.variables_read()))


def _await_answer(pid: int, results: int) -> tuple[Plan, dict[str, str]] | None:
    """None if the pupil dies, sleeps or spins. Only its own time counts, so a busy machine makes no library cold."""
    waiter = select.poll()
    waiter.register(results, select.POLLIN)
    with open(results, "rb") as file:
        spent, awake_at = 0.0, time.monotonic()
        while not waiter.poll(250):
            with open(f"/proc/{pid}/stat") as status:
                fields = status.read().rpartition(")")[2].split()
            before, spent = spent, (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            if fields[0] in "RD" or spent - before > 0.02:
                awake_at = time.monotonic()
            if time.monotonic() - awake_at > _LONGEST_SLEEP_S or spent > _LONGEST_STUDY_S:
                return None
        try:
            return marshal.load(file)  # type: ignore[no-any-return]
        except (EOFError, ValueError):
            return None
