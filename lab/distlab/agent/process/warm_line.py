"""The agent's line to one warm interpreter."""

from __future__ import annotations

import os
import socket
from collections import deque
from collections.abc import Callable

from distlab.agent.loop import Loop
from distlab.protocol import warm
from distlab.protocol.message import Message

OnReply = Callable[[warm.Forked | None], None]
"""Gets None if the interpreter has died."""


class Order:
    def __init__(self, wish: warm.Fork, fds: list[int], then: Callable[[int | None], None]) -> None:
        """`then` gets the fork's id, which starts once it returns, or None if there is none."""
        self.wish = wish
        self.fds = fds
        self.then = then
        self.is_cancelled = False


class WarmLine:
    def __init__(self, loop: Loop, line: socket.socket) -> None:
        self._loop = loop
        self._line = line
        self._queue: deque[tuple[Order, OnReply]] = deque()
        self._gate: int | None = None
        """Of the order that the interpreter has been sent."""
        self._awaiting_ready: list[Callable[[WarmLine], None]] = []
        self._is_closed = False
        self.ready: warm.Ready | None = None
        loop.watch(line.fileno(), self._receive)

    @property
    def orders(self) -> list[Order]:
        return [order for order, _ in self._queue]

    def when_ready(self, then: Callable[[WarmLine], None]) -> None:
        """Or when it is clear that it never will be."""
        if self.ready or self._is_closed:
            then(self)
        else:
            self._awaiting_ready.append(then)

    def place(self, order: Order, on_reply: OnReply) -> None:
        if self._is_closed:
            on_reply(None)
            return
        self._queue.append((order, on_reply))
        self._send_next()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._loop.forget(self._line.fileno())
            self._line.close()
            self._tell_ready()
            while self._queue:
                self._settle(None)

    def _send_next(self) -> None:
        """One order at a time, so that sending never blocks."""
        if self.ready and self._queue and self._gate is None and not self._is_closed:
            order = self._queue[0][0]
            gate, self._gate = os.pipe()
            try:
                socket.send_fds(self._line, [warm.pack(order.wish)], [gate, *order.fds])
            except OSError:
                self._loop.later(0, self.close)
            os.close(gate)

    def _receive(self) -> None:
        try:
            data = self._line.recv(1 << 18, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        message = warm.unpack(data, Message) if data else None
        if isinstance(message, warm.Ready):
            self.ready = message
            self._tell_ready()
        elif isinstance(message, warm.Forked):
            self._settle(message)
        else:
            self.close()
        self._send_next()

    def _tell_ready(self) -> None:
        while self._awaiting_ready:
            self._awaiting_ready.pop(0)(self)

    def _settle(self, reply: warm.Forked | None) -> None:
        (order, on_reply), gate = self._queue.popleft(), self._gate
        on_reply(reply)
        self._gate = None
        if gate is not None:
            if reply and reply.pid and not order.is_cancelled:
                os.write(gate, b"g")
            os.close(gate)
