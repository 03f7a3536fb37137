"""Puts a warm fork in the place of a Python that a job has started. The history knows the two as one process."""

from __future__ import annotations

import contextlib
import os

from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.agent.process import rank_proxy
from distlab.agent.process.table import NodeProcess, ProcessTable
from distlab.agent.process.tracer import Tracer
from distlab.agent.process.warm_line import Order
from distlab.agent.process.warm_starts import WarmStarts
from distlab.protocol import warm
from distlab.protocol.probe_channel import TAKEN_OVER, EndWithParent, TakeOver


class TakeOvers:
    def __init__(self, loop: Loop, processes: ProcessTable, tracer: Tracer, starts: WarmStarts) -> None:
        self._loop = loop
        self._processes = processes
        self._tracer = tracer
        self._starts = starts

    def hear(self, process: NodeProcess, message: TakeOver | EndWithParent, fds: list[int]) -> None:
        if isinstance(message, TakeOver):
            self._begin(process, message, fds[0])
        else:
            self._end_with_parent(process, message.signal)

    def _begin(self, process: NodeProcess, wish: TakeOver, line: int) -> None:
        """To close `line` tells the process to go on by itself."""
        copies: list[int] = []

        def on_fork(pid: int | None) -> None:
            for fd in copies:
                os.close(fd)
            order.is_cancelled |= not process.alive or process.is_paused or process.is_dying
            if pid is None or order.is_cancelled:
                os.close(line)
                return
            self._processes.move(process, pid)
            self._tracer.seize(process)
            with contextlib.suppress(OSError):
                os.write(line, TAKEN_OVER)
            rank_proxy.connect(self._loop, line, process, lambda number: self._pass_on(process, number))

        legacy = warm.Legacy(pid=process.pid, fds=wish.fds, ignored=wish.ignored, umask=wish.umask)
        fork = warm.Fork(job=process.job, argv=wish.argv, env=wish.env, cwd=wish.cwd, legacy=legacy)
        order = Order(fork, copies, on_fork)
        try:
            copies.extend(kernel.copy_fd(process.pid, fd) for fd in wish.fds)
        except OSError:
            order.is_cancelled = True
        if order.is_cancelled or not _is_worth_it(process, wish):
            on_fork(None)
        else:
            self._starts.fork_child(order)

    def _pass_on(self, process: NodeProcess, number: int) -> None:
        """The watch on signals has noted who sent it."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)

    def _end_with_parent(self, process: NodeProcess, number: int) -> None:
        if process.parent:
            process.parent.on_exit.append(lambda _: self._pass_on(process, number) if process.alive else None)


def _is_worth_it(process: NodeProcess, wish: TakeOver) -> bool:
    """A process with no parent has been refused once. What a rank starts has its variables, and is no rank."""
    owner = next((each for each in process.lineage() if each.role or each.rank is not None), None)
    is_under_a_rank = owner is not None and owner.role not in ("launcher", "starter")
    is_new = process.parent is not None and process.pid == process.known_as
    return is_new and not (wish.may_be_a_helper and is_under_a_rank)
