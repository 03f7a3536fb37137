"""Turns bind and listen into events, and holds the ports that conditions take."""

from __future__ import annotations

import errno
import socket
from collections.abc import Callable

from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.agent.process.table import NodeProcess, ProcessTable
from distlab.agent.process.tracer import RESULT, STACK, Routine, Syscall
from distlab.agent.watch import sockets
from distlab.protocol.events import Bound, Listened, Stack
from distlab.protocol.requests import Listener, WatchSettings


class Binding:
    def __init__(self, process: NodeProcess, inode: int, requested: int, stack: Stack) -> None:
        self.process = process
        self.inode = inode
        self.requested = requested
        self.stack = stack
        self.is_used = False
        """It dialled, or accepted a connection."""


class PortWatch:
    def __init__(self, loop: Loop, processes: ProcessTable, settings: WatchSettings, has_ipv6: bool) -> None:
        self._loop = loop
        self._processes = processes
        self._has_ipv6 = has_ipv6
        self._has_thief = settings.get("port_thief", False)
        self._bindings: dict[int, Binding] = {}
        self._unnamed: dict[int, Bound] = {}
        """By inode, the binds to any free port of which it is not yet known which they got."""
        self._held: dict[int, tuple[socket.socket, str]] = {}
        for port in settings.get("busy_ports", []):
            self._hold(port, "busy-ports")

    def watchers(self) -> dict[str, Callable[[Syscall], Routine | None]]:
        watchers: dict[str, Callable[[Syscall], Routine | None]] = {
            "bind": self._on_bind,
            "listen": self._on_listen,
        }
        if not kernel.can_copy_fds():
            watchers["getsockname"] = self._on_name_query
        if self._has_thief:
            watchers.update(accept=self._on_accept, accept4=self._on_accept)
        return watchers

    def mark_used(self, state: sockets.SocketState | None) -> None:
        if state and (binding := self._bindings.get(state.port)) and binding.inode == state.inode:
            binding.is_used = True

    def listeners(self, job: str) -> list[Listener]:
        """The ports on which a job's ranks and their descendants listen now."""
        processes = [each for each in self._processes.select(job) if not each.is_launchers]
        # The kernel takes 10 ms to list sockets, and most jobs leave no process.
        table = sockets.tcp_sockets() if processes else []
        listening = {each.inode: each for each in table if each.state == sockets.LISTENING}
        found: list[Listener] = []
        for process in processes if listening else []:
            for inode in sockets.open_inodes(process) & listening.keys():
                state = listening.pop(inode)
                found.append({"process": process.id, "address": state.address, "port": state.port})
        return found

    def close(self) -> None:
        for held, _ in self._held.values():
            held.close()

    def _hold(self, port: int, reason: str) -> None:
        """Listens without SO_REUSEADDR, so this fails harmlessly while anyone still has the port."""
        # An IPv6 socket takes the port in both families.
        held = socket.socket(socket.AF_INET6 if self._has_ipv6 else socket.AF_INET)
        try:
            held.bind(("", port))
            held.listen()
        except OSError:
            held.close()
        else:
            self._held[port] = held, reason

    def _on_bind(self, call: Syscall) -> Routine:
        process, fd = call.process, call.integer(0)
        wanted = sockets.parse_address(process.read(call.arguments[1], 28))
        if wanted is None or not (state := sockets.inspect(process, fd)):
            return
        address, requested = wanted
        earlier = self._bindings.get(requested) if state.is_tcp else None
        was_probed = earlier is not None and not earlier.is_used and not self._owner_of(earlier.inode)
        # The thief strikes at the last moment, which is as good as any and leaves nothing to timing.
        if earlier and was_probed and self._has_thief and not earlier.process.is_launchers:
            self._hold(requested, "port-thief")
        result = yield RESULT
        event = Bound(time=call.time, process=process.id, address=address, requested=requested, port=requested)
        event.protocol = "tcp" if state.is_tcp else "udp"
        if result == 0:
            event.port = requested or (sockets.inspect(process, fd) or state).port
        elif -result in errno.errorcode:
            event.error = errno.errorcode[-result]
            if result == -errno.EADDRINUSE:
                event.holder = self._holder_of(requested)
                event.probed_by = earlier.process.id if earlier and was_probed else None
        else:
            return
        event.stack = (yield STACK) if process.is_probed else []
        if result != 0 or not state.is_tcp:
            self._loop.emit(event)
        elif event.port:
            self._add_binding(process, state.inode, event)
        else:
            self._unnamed[state.inode] = event

    def _add_binding(self, process: NodeProcess, inode: int, event: Bound) -> None:
        self._bindings[event.port] = Binding(process, inode, event.requested, event.stack)
        if not kernel.can_copy_fds():
            sockets.only_bound[inode] = event.address, event.port
        self._loop.emit(event)

    def _name(self, process: NodeProcess, inode: int, port: int) -> None:
        if port and (event := self._unnamed.pop(inode, None)):
            event.port = port
            self._add_binding(process, inode, event)

    def _on_name_query(self, call: Syscall) -> Routine:
        """The agent learns the port as the job does."""
        process = call.process
        inode = sockets.inode_of(process, call.integer(0)) if self._unnamed else 0
        if inode in self._unnamed and (yield RESULT) == 0:
            if place := sockets.parse_address(process.read(call.arguments[1], 28)):
                self._name(process, inode, place[1])

    def _on_listen(self, call: Syscall) -> Routine:
        process, fd = call.process, call.integer(0)
        before = sockets.inspect(process, fd)
        if before is None or before.state == sockets.LISTENING:
            return
        result = yield RESULT
        state = sockets.inspect(process, fd) or before
        was_bound = before.port or state.inode in self._unnamed
        self._name(process, state.inode, state.port)
        binding = self._bindings.get(state.port)
        requested, stack = (binding.requested, binding.stack) if binding and was_bound else (0, [])
        event = Listened(
            time=call.time, process=process.id, address=state.address, port=state.port, requested=requested, stack=stack
        )
        if result == 0:
            self._loop.emit(event)
        elif result == -errno.EADDRINUSE:
            # With SO_REUSEADDR two sockets can bind one port, and the second to listen is the one that fails.
            self._loop.emit(Bound(**event.fields(), error="EADDRINUSE", holder=self._holder_of(state.port)))

    def _on_accept(self, call: Syscall) -> Routine:
        if (yield RESULT) >= 0:
            self.mark_used(sockets.inspect(call.process, call.integer(0)))

    def _owner_of(self, inode: int) -> NodeProcess | None:
        return next((each for each in self._processes.select() if inode in sockets.open_inodes(each)), None)

    def _holder_of(self, port: int) -> str | None:
        if port in self._held:
            return self._held[port][1]
        users = [each for each in sockets.tcp_sockets() if each.port == port]
        users.sort(key=lambda each: each.state != sockets.LISTENING)
        # The kernel's table leaves out a socket that is only bound.
        inodes = [each.inode for each in users] + ([self._bindings[port].inode] if port in self._bindings else [])
        owner = next(filter(None, map(self._owner_of, filter(None, inodes))), None)
        if owner is not None:
            return owner.id
        return "TIME_WAIT" if users else None
