"""Has a warm interpreter in this node fork a process, and starts it cold if that would not be the same."""

from __future__ import annotations

import os
import socket
from collections import deque
from collections.abc import Callable

from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.agent.process.spawning import Spawner, command_of
from distlab.agent.process.table import NodeProcess
from distlab.protocol import warm
from distlab.protocol.events import Remark
from distlab.protocol.pipes import output_pipe
from distlab.protocol.requests import Spawn, WarmUp

_DIED = warm.Forked(why_not="the warm interpreter died")


class _Order:
    def __init__(self, request: Spawn, parent: NodeProcess | None, then: Callable[[NodeProcess], None]) -> None:
        self.request = request
        self.parent = parent
        self.then = then
        self.output = self.gate = -1
        self.is_cancelled = False


class WarmStarts:
    def __init__(self, loop: Loop, spawner: Spawner, shared_templates: list[int]) -> None:
        self._loop = loop
        self._spawner = spawner
        self._shared_templates = [socket.socket(fileno=fd) for fd in shared_templates]
        self._interpreters: deque[tuple[socket.socket, deque[_Order]]] = deque()

    def prepare(self, request: WarmUp) -> None:
        """Gets `slots` interpreters: forks of the runtime's templates if it has any, or else our own."""
        for slot in () if self._interpreters else request.slots:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            if self._shared_templates:
                node = kernel.pidfd_open(os.getpid())
                message = warm.pack(warm.EnterNode(user=self._spawner.user))
                socket.send_fds(self._shared_templates[slot], [message], [theirs.fileno(), node])
                os.close(node)
            elif os.fork() == 0:
                null = os.open(os.devnull, os.O_WRONLY)
                self._spawner.become(request.argv, request, (theirs.fileno(), null, null))
            theirs.close()
            orders: deque[_Order] = deque()
            self._interpreters.append((ours, orders))
            self._loop.watch(ours.fileno(), lambda ours=ours, orders=orders: self._on_reply(ours, orders))  # type: ignore[misc]

    def spawn(self, request: Spawn, parent: NodeProcess | None, then: Callable[[NodeProcess], None]) -> None:
        order = _Order(request, parent, then)
        interpreter, orders = self._interpreters[0]
        self._interpreters.rotate()
        orders.append(order)
        if len(orders) == 1:
            self._place(interpreter, orders)

    def cancel(self, job: str | None, roots: list[str] | None) -> None:
        for _, orders in self._interpreters if roots is None else ():
            for order in orders:
                order.is_cancelled |= job in (None, order.request.job)

    def _place(self, interpreter: socket.socket, orders: deque[_Order]) -> None:
        """One order at a time, so that sending never blocks while the interpreter is still importing."""
        order = orders[0]
        order.output, write_end = output_pipe()
        gate, order.gate = os.pipe()
        request = order.request
        seccomp = self._spawner.filter or b""
        data = warm.pack(warm.Fork(argv=command_of(request), env=request.env, cwd=request.cwd, seccomp=seccomp))
        try:
            socket.send_fds(interpreter, [data], [write_end, gate])
        except OSError:
            self._loop.later(0, lambda: self._settle(interpreter, orders, _DIED))
        os.close(write_end)
        os.close(gate)

    def _on_reply(self, interpreter: socket.socket, orders: deque[_Order]) -> None:
        try:
            data = interpreter.recv(1 << 16)
        except OSError:
            data = b""
        if not data:
            self._loop.forget(interpreter.fileno())
        self._settle(interpreter, orders, warm.unpack(data, warm.Forked) if data else _DIED)

    def _settle(self, interpreter: socket.socket, orders: deque[_Order], reply: warm.Forked) -> None:
        if not orders:
            return
        order = orders.popleft()
        remarks = reply.remarks + ([f"started cold: {reply.why_not}"] if reply.why_not else [])
        for remark in remarks:
            self._loop.emit(Remark(kind="cold-start", message=remark, job=order.request.job))
        if reply.pid and not order.is_cancelled:
            order.then(self._spawner.register(reply.pid, order.request, order.parent, order.output, True))
            os.write(order.gate, b"g")
        else:
            os.close(order.output)
            if not order.is_cancelled:
                order.then(self._spawner.spawn(order.request, order.parent))
        os.close(order.gate)
        if orders:
            self._place(interpreter, orders)
