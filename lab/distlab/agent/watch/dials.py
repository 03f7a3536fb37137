"""Turns connection attempts into events, each with how it ended."""

from __future__ import annotations

import errno
import socket
import time
from collections.abc import Callable

from distlab.agent.loop import Loop
from distlab.agent.net.dns import NameServer
from distlab.agent.process.table import NodeProcess
from distlab.agent.process.tracer import RESULT, STACK, Routine, Syscall
from distlab.agent.watch import sockets
from distlab.agent.watch.ports import PortWatch
from distlab.protocol.codes import DialOutcome
from distlab.protocol.events import ConnectionBroke, Dialled, Stack

_PATIENCE_S = 1.0
_OUTCOMES: dict[int, DialOutcome] = {
    0: "connected",
    errno.ECONNREFUSED: "refused",
    errno.ECONNRESET: "connected",
    errno.ETIMEDOUT: "no-answer",
    errno.EHOSTUNREACH: "no-answer",
    errno.ENETUNREACH: "no-route",
}


class Dial:
    def __init__(self, process: NodeProcess, fd: int, inode: int, address: str, port: int) -> None:
        self.process = process
        self.fd = fd
        self.inode = inode
        self.key = (process.id, address, port)


class DialWatch:
    def __init__(self, loop: Loop, ports: PortWatch, names: NameServer) -> None:
        self._loop = loop
        self._ports = ports
        self._names = names
        self._cut_off: set[str] = set()
        self._pending: dict[tuple[int, int], Dial] = {}
        self._reported: dict[tuple[str, str, int], tuple[str, float]] = {}
        self._stacks: dict[tuple[str, str, int], Stack] = {}

    def watchers(self) -> dict[str, Callable[[Syscall], Routine | None]]:
        return {"connect": self._on_connect, "getsockopt": self._on_error_query}

    def give_up(self, process: NodeProcess) -> None:
        for dial in [each for each in self._pending.values() if each.process is process]:
            self._settle(dial, "no-answer")

    def on_broken_pipe(self, process: NodeProcess, fd: int | None) -> None:
        """Python raises the same BrokenPipeError for a peer that has gone and for a pipe of the process's own."""
        if process.id not in self._cut_off and (fd is None or sockets.inspect(process, fd)):
            self._cut_off.add(process.id)
            self._loop.later(_PATIENCE_S, lambda: self._cut_off.discard(process.id))
            self._loop.emit(ConnectionBroke(process=process.id))

    def _on_connect(self, call: Syscall) -> Routine:
        process, fd = call.process, call.integer(0)
        target = sockets.parse_address(process.read(call.arguments[1], 28))
        if target is None or not (state := sockets.inspect(process, fd)):
            return
        if not state.is_tcp:
            if target[1] == 53 and (yield RESULT) == 0 and (state := sockets.inspect(process, fd)):
                self._names.expect_query(state.port, process)
            return
        self._ports.mark_used(state)
        dial = Dial(process, fd, state.inode, *target)
        if earlier := self._pending.get((process.pid, fd)):
            self._settle(earlier, None if earlier.inode == dial.inode else "no-answer")
        self._pending[process.pid, fd] = dial
        self._loop.later(_PATIENCE_S, lambda: self._look_again(dial))
        error = -(yield RESULT)
        is_open = error in (errno.EINPROGRESS, errno.EALREADY) or error >= 512
        outcome = self._outcome_now(dial) if is_open else _OUTCOMES.get(error)
        if outcome != "connected" and process.is_probed and dial.key not in self._stacks and error < 512:
            self._stacks[dial.key] = yield STACK
        if outcome or not is_open:
            self._settle(dial, outcome)

    def _on_error_query(self, call: Syscall) -> Routine:
        """A connect with a timeout learns its fate from SO_ERROR."""
        dial = self._pending.get((call.process.pid, call.integer(0)))
        if dial and call.integer(1) == socket.SOL_SOCKET and (yield RESULT) == 0:
            error = int.from_bytes(call.process.read(call.arguments[3], 4), "little")
            if outcome := _OUTCOMES.get(error) if error else self._outcome_now(dial):
                self._settle(dial, outcome)

    @staticmethod
    def _outcome_now(dial: Dial) -> DialOutcome | None:
        state = sockets.inspect(dial.process, dial.fd)
        if state is None or state.inode != dial.inode:
            return "no-answer"
        if state.state == sockets.SYN_SENT:
            return None
        return "refused" if state.state == sockets.CLOSED else "connected"

    def _look_again(self, dial: Dial) -> None:
        if self._pending.get((dial.process.pid, dial.fd)) is not dial:
            return
        if outcome := self._outcome_now(dial):
            self._settle(dial, outcome)
        else:
            self._report(dial, "no-answer")
            self._loop.later(_PATIENCE_S, lambda: self._look_again(dial))

    def _settle(self, dial: Dial, outcome: DialOutcome | None) -> None:
        self._pending.pop((dial.process.pid, dial.fd), None)
        if outcome:
            self._report(dial, outcome)

    def _report(self, dial: Dial, outcome: DialOutcome) -> None:
        now = time.monotonic()
        last_outcome, last_time = self._reported.get(dial.key, ("", 0.0))
        if outcome != last_outcome or now - last_time >= _PATIENCE_S:
            self._reported[dial.key] = outcome, now
            process, address, port = dial.key
            stack = [] if outcome == "connected" else self._stacks.get(dial.key, [])
            self._loop.emit(Dialled(process=process, address=address, port=port, outcome=outcome, stack=stack))
