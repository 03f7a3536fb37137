"""Watches who signals whom."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable

from distlab.agent.linux import ptrace
from distlab.agent.process.table import NodeProcess, ProcessTable
from distlab.agent.process.tracer import Routine, Syscall

_TERMINATING = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PF_EXITING = 4


class SignalWatch:
    def __init__(self, processes: ProcessTable) -> None:
        self._processes = processes

    def watchers(self) -> dict[str, Callable[[Syscall], Routine | None]]:
        return {"kill": self._on_kill}

    def _on_kill(self, call: Syscall) -> None:
        target = call.integer(0)
        stood_in_for = (each for each in self._processes.select() if each.known_as == target != each.pid)
        # The stand-in's own signal to itself is how it ends.
        if call.thread.tid != target and (real := next(stood_in_for, None)):
            ptrace.set_argument(call.thread.tid, 0, target := real.pid)
        if call.integer(1) not in _TERMINATING:
            return
        targets = []
        for process in self._processes.select():
            with contextlib.suppress(ProcessLookupError):
                group = -target or os.getpgid(call.process.pid)
                if process.pid == target or (target <= 0 and group in map(os.getpgid, {process.pid, process.known_as})):
                    targets.append(process)
        if self._cuts_a_grace_short(call.process, targets):
            ptrace.fail_call(call.thread.tid, 0)
            return
        for process in targets:
            # MPICH hears of an exit through a socket, and signals that rank too before the tracer has heard of it.
            if not _is_exiting(process.pid):
                process.signalled_by = process.signalled_by or call.process.id

    def _cuts_a_grace_short(self, sender: NodeProcess, targets: list[NodeProcess]) -> bool:
        """A launcher that was not warned takes a rank's exit for a failure, and would end the ranks that still save."""
        if sender.is_warned or sender in targets:
            return False
        lines = (list(each.lineage()) for each in self._processes.select() if each.is_warned)
        return any(sender in line and any(each in line for each in targets) for line in lines)


def _is_exiting(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return bool(int(file.read().rpartition(b")")[2].split()[6]) & _PF_EXITING)
    except (OSError, IndexError):
        return False
