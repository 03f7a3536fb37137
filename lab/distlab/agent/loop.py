"""The agent's event loop. One thread does everything, because ptrace answers only the thread that seized."""

from __future__ import annotations

import heapq
import itertools
import os
import select
import time
from collections.abc import Callable
from typing import NoReturn

from distlab.agent.linux.kernel import Cores
from distlab.protocol import wire
from distlab.protocol.events import Event
from distlab.protocol.message import Message
from distlab.protocol.requests import Request, SomeReply

# Each write wakes the lab, so events that come in floods gather for so long.
_GATHERING_S = 0.005
_ALERT_S = 0.0003


class Loop:
    """Calls back on readable descriptors and timers, and carries messages to and from the lab."""

    def __init__(self, from_lab: int, to_lab: int) -> None:
        self._from_lab, self._to_lab = from_lab, to_lab
        self._poller = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._inbox = bytearray()
        self._outbox = bytearray()
        self._may_flush_at = self._flushed_at = self._alert_until = 0.0
        self._cores = Cores()
        for fd in (from_lab, to_lab):
            os.set_blocking(fd, False)
        self.watch(from_lab, self._receive)

    def watch(self, fd: int, on_readable: Callable[[], None]) -> None:
        """A callback can come with nothing to read, so the descriptor must not block."""
        self._readers[fd] = on_readable
        self._poller.register(fd, select.EPOLLIN)

    def forget(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._poller.unregister(fd)

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), action))

    def send(self, message: Message) -> None:
        self.send_encoded(wire.encode(message))

    def send_encoded(self, data: bytes) -> None:
        self._outbox += data
        self._may_flush_at = 0.0
        if len(self._outbox) > 1 << 18:
            self.flush()

    def emit(self, event: Event) -> None:
        """Adds an event to the run's history, as of now unless it has a time."""
        event.time = event.time or time.monotonic()
        self.send(event)

    def emit_one_of_many(self, event: Event) -> None:
        """The same, but it waits a moment for others if the lab has only just been written to."""
        may_flush_at = self._may_flush_at if self._outbox else self._flushed_at + _GATHERING_S
        if not self._outbox:
            self.later(_GATHERING_S, self.flush)
        self.emit(event)
        self._may_flush_at = may_flush_at

    def stay_alert(self) -> None:
        """More work is likely at once. Waking a core that has gone idle takes longer than a trapped call does."""
        self._alert_until = time.monotonic() + _ALERT_S

    def reply(self, request: Request[SomeReply], reply: SomeReply) -> None:
        if request.serial is not None:
            reply.serial = request.serial
            self.send(reply)

    def flush(self) -> None:
        """Blocks while the lab is behind, which slows a flood of output down instead of losing it."""
        while self._outbox:
            self._flushed_at = time.monotonic()
            try:
                del self._outbox[: os.write(self._to_lab, self._outbox)]
            except BlockingIOError:
                self._wait_for_lab()
            except OSError:
                os._exit(0)

    def _wait_for_lab(self) -> None:
        """The lab may be behind because it is writing to this agent, so that must go on."""
        waiter = select.poll()
        waiter.register(self._to_lab, select.POLLOUT)
        waiter.register(self._from_lab, select.POLLIN | (select.POLLOUT if self._from_lab == self._to_lab else 0))
        waiter.poll()
        self._receive()

    def _receive(self) -> None:
        try:
            data = os.read(self._from_lab, 1 << 20)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            os._exit(0)
        self._inbox += data

    def _wait(self) -> list[tuple[int, int]]:
        while time.monotonic() < self._alert_until and self._cores.are_enough():
            if ready := self._poller.poll(0):
                return ready
            os.sched_yield()
        timeout = max(0.0, self._timers[0][0] - time.monotonic()) if self._timers else -1
        return self._poller.poll(0 if self._inbox else timeout)

    def run(self, on_data: Callable[[bytes], None]) -> NoReturn:
        """`on_data` gets what the lab sends."""
        while True:
            if time.monotonic() >= self._may_flush_at:
                self.flush()
            for fd, _ in self._wait():
                if reader := self._readers.get(fd):
                    reader()
            if data := bytes(self._inbox):
                self._inbox.clear()
                on_data(data)
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                heapq.heappop(self._timers)[2]()
