"""Hears of the files that processes open without a stop, and tells each process when it may do so."""

from __future__ import annotations

import contextlib
import marshal
import socket
from collections.abc import Callable

from distlab.agent.loop import Loop
from distlab.agent.process.table import NodeProcess
from distlab.protocol.probe_channel import MAY_REPORT_OPENS, OwnOpen

# Reports gather for so long, or each would wake the agent. A socket holds more than a process makes in that time.
_PAUSE_S = 0.01
_LARGEST_REPORT = 1 << 16
_REPORTS_PER_TURN = 2000
_DO_NOT_WAIT = int(socket.MSG_DONTWAIT)


class _Line:
    def __init__(self, fds: list[int]) -> None:
        self.ours, self.theirs = (socket.socket(fileno=fd) for fd in fds)
        self.is_permitted = False


class OwnOpens:
    """Permission is a message that waits at the process's end of its line. The process only peeks at it."""

    def __init__(self, loop: Loop, on_opens: Callable[[NodeProcess, list[OwnOpen]], None]) -> None:
        self._loop = loop
        self._on_opens = on_opens
        self._lines: dict[NodeProcess, _Line] = {}

    def add(self, process: NodeProcess, fds: list[int]) -> None:
        self.remove(process)
        line = self._lines[process] = _Line(fds)
        self._listen(process, line)

    def remove(self, process: NodeProcess) -> None:
        if line := self._lines.get(process):
            self._hear(process, line)
            del self._lines[process]
            self._loop.forget(line.ours.fileno())
            line.ours.close()
            line.theirs.close()

    def is_waiting(self, process: NodeProcess) -> bool:
        return process in self._lines and not self._lines[process].is_permitted

    def permit(self, process: NodeProcess) -> None:
        line = self._lines[process]
        line.is_permitted = True
        with contextlib.suppress(OSError):
            line.ours.send(MAY_REPORT_OPENS, _DO_NOT_WAIT)

    def forbid(self, root: NodeProcess) -> None:
        """Has a process and those below it stop for the tracer again."""
        for process, line in self._lines.items():
            if line.is_permitted and root in process.lineage():
                line.is_permitted = False
                with contextlib.suppress(OSError):
                    line.theirs.recv(len(MAY_REPORT_OPENS), _DO_NOT_WAIT)
        self.hear_all()

    def hear_all(self) -> None:
        for process, line in self._lines.items():
            self._hear(process, line)

    def _listen(self, process: NodeProcess, line: _Line) -> None:
        def on_readable() -> None:
            self._loop.forget(line.ours.fileno())
            self._hear(process, line)
            self._loop.later(_PAUSE_S, lambda: self._listen(process, line))

        if self._lines.get(process) is line:
            self._loop.watch(line.ours.fileno(), on_readable)

    def _hear(self, process: NodeProcess, line: _Line) -> None:
        opens: list[OwnOpen] = []
        try:
            while len(opens) < _REPORTS_PER_TURN and (report := line.ours.recv(_LARGEST_REPORT, _DO_NOT_WAIT)):
                opens.append(marshal.loads(report))
        except OSError:
            pass
        if opens:
            self._on_opens(process, opens)
