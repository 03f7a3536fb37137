"""Has a warm interpreter in this node fork a process, and starts it cold if that would not be the same."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
from collections.abc import Callable, Iterator

from distlab.agent import disk
from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.agent.process.spawning import Spawner, command_of
from distlab.agent.process.table import NodeProcess
from distlab.agent.process.warm_line import Order, WarmLine
from distlab.protocol import warm
from distlab.protocol.events import Remark
from distlab.protocol.pipes import output_pipe
from distlab.protocol.probe_channel import WARM_CHILDREN
from distlab.protocol.reports import Imports, LessonTaken
from distlab.protocol.requests import Lesson, Spawn, WarmUp


class WarmStarts:
    def __init__(self, loop: Loop, spawner: Spawner, shared_templates: list[int]) -> None:
        self._loop = loop
        self._spawner = spawner
        self._is_sharing = bool(shared_templates)
        self._templates = {slot: socket.socket(fileno=fd) for slot, fd in enumerate(shared_templates)}
        self._slots: Iterator[int] = iter(())
        self._childrens_slots: Iterator[int] = iter(())
        self._command: WarmUp
        self._lessons: dict[str, Lesson | None] = {}
        self._lines: dict[tuple[int, str | None], WarmLine] = {}
        """By slot, and by the job whose lesson the interpreter has taken."""

    def prepare(self, request: WarmUp, then: Callable[[], None]) -> None:
        """Gets interpreters for each slot: forks of the runtime's templates if it has any, or else of our own."""
        for slot, job in list(self._lines):
            if job is not None and request.lessons.get(job) != self._lessons[job]:
                self._lines.pop((slot, job)).close()
        self._lessons, self._slots = request.lessons, itertools.cycle(request.slots)
        self._command = request
        # Ranks on one node may be the whole of a group, so they must not all hash strings as their parent does.
        self._childrens_slots = itertools.islice(itertools.cycle(range(request.count)), request.slots[0] + 1, None)
        if request.count > 1:
            disk.write_text(WARM_CHILDREN, "")
        lines = {self._line(slot, job) for slot in request.slots for job in request.lessons or [None]}

        def on_ready(line: WarmLine) -> None:
            lines.remove(line)
            if not lines:
                then()

        if not request.waits:
            then()
        for line in list(lines) if request.waits else ():
            line.when_ready(on_ready)

    def spawn(self, request: Spawn, parent: NodeProcess | None, then: Callable[[NodeProcess], None]) -> None:
        read_end, write_end = output_pipe()

        def on_fork(pid: int | None) -> None:
            os.close(write_end)
            if pid:
                then(self._spawner.register(pid, request, parent, read_end, True))
                return
            os.close(read_end)
            if not order.is_cancelled:
                then(self._spawner.spawn(request, parent))

        wish = warm.Fork(job=request.job, argv=command_of(request), env=request.env, cwd=request.cwd)
        order = Order(wish, [write_end], on_fork)
        self._place(order, next(self._slots), request.job)

    def fork_child(self, order: Order) -> None:
        self._place(order, next(self._childrens_slots), order.wish.job)

    def cancel(self, job: str | None, roots: list[str] | None) -> None:
        for line in self._lines.values() if roots is None else ():
            for order in line.orders:
                order.is_cancelled |= job in (None, order.wish.job)

    def _place(self, order: Order, slot: int, job: str | None) -> None:
        def on_reply(reply: warm.Forked | None) -> None:
            if reply and reply.outdated:
                self._loop.send(Imports(job=order.wish.job, outdated=reply.outdated))
            if (reply is None or reply.outdated) and job and self._lessons.get(job):
                self._place(order, slot, None)
                return
            reply = reply or warm.Forked(why_not="the warm interpreter died")
            remarks = reply.remarks + ([f"started cold: {reply.why_not}"] if reply.why_not else [])
            for remark in () if order.wish.legacy else remarks:
                self._loop.emit(Remark(kind="cold-start", message=remark, job=order.wish.job))
            order.then(None if order.is_cancelled else reply.pid)

        order.wish.seccomp = self._spawner.filter or b""
        self._line(slot, job).place(order, on_reply)

    def _line(self, slot: int, job: str | None) -> WarmLine:
        lesson = self._lessons.get(job) if job else None
        if (key := (slot, job if lesson else None)) not in self._lines:
            line = self._lines[key] = WarmLine(self._loop, self._enter(slot, lesson))
            if job and lesson:
                line.when_ready(lambda _: self._tell_lesson_taken(job, line))
        return self._lines[key]

    def _tell_lesson_taken(self, job: str, line: WarmLine) -> None:
        if line.ready:
            self._loop.send(LessonTaken(job=job, **line.ready.fields()))

    def _enter(self, slot: int, lesson: Lesson | None) -> socket.socket:
        if slot not in self._templates:
            self._templates[slot] = self._start_template(self._command)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        node = kernel.pidfd_open(os.getpid())
        message = warm.pack(warm.Enter(user=self._spawner.user if self._is_sharing else None, lesson=lesson))
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(self._templates[slot], [message], [theirs.fileno(), node])
        os.close(node)
        return ours

    def _start_template(self, request: WarmUp) -> socket.socket:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            null = os.open(os.devnull, os.O_WRONLY)
            self._spawner.become(request.argv, request, (theirs.fileno(), null, null))
        theirs.close()
        return ours
