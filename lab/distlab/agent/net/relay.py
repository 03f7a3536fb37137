"""A process in the middle of a node's cable, which drops, delays and throttles its frames.

It needs no program, no kernel module and no privilege beyond the node's own network, so firewalls,
partitions, loss, delay and bandwidth work alike on every kernel and in every image.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import select
import socket
import struct
import time
from collections import deque
from typing import NamedTuple, NoReturn

from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.protocol.events import Blocked, LabTrouble
from distlab.protocol.requests import LinkRules

_ALL_PROTOCOLS, _SOL_PACKET, _VNET_HEADER, _IGNORE_OUTGOING = 3, 263, 15, 23
# With the 10-byte virtio header, frames keep their offloaded checksums and sizes of up to 64 KB.
_DESTINATION, _ETHER_TYPE, _IP = 10, 22, 24
_SYN, _ACK = 0x02, 0x10
_IPV6_EXTENSIONS = (socket.IPPROTO_HOPOPTS, socket.IPPROTO_ROUTING, socket.IPPROTO_FRAGMENT, socket.IPPROTO_DSTOPTS)
_FIRST_NEIGHBOUR_MESSAGE = 130
_QUEUE_BYTES = 8 << 20
_QUEUE_S = 0.25


class Relay:
    """The agent's handle."""

    def __init__(self, loop: Loop, inner: str, outer: str) -> None:
        self._loop = loop
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ends = _open_link(inner), _open_link(outer)
        if os.fork() == 0:
            try:
                kernel.close_all_but({theirs.fileno(), *(end.fileno() for end in ends)})
                _Forwarder(theirs, *ends).run()
            finally:
                os._exit(1)
        for each in (theirs, *ends):
            each.close()
        loop.watch(self._control.fileno(), self._on_report)

    def set_rules(self, rules: LinkRules) -> None:
        self._control.send(json.dumps(rules).encode())

    def _on_report(self) -> None:
        if report := self._control.recv(4096):
            self._loop.emit(Blocked(**json.loads(report)))
        else:
            self._loop.forget(self._control.fileno())
            self._loop.emit(LabTrouble(reason="a node's network relay died, which cut that node off"))


def _open_link(name: str) -> socket.socket:
    link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
    for option in (_VNET_HEADER, _IGNORE_OUTGOING):
        link.setsockopt(_SOL_PACKET, option, 1)
    for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
        link.setsockopt(socket.SOL_SOCKET, option, _QUEUE_BYTES)
    link.bind((name, _ALL_PROTOCOLS))
    return link


class _Packet(NamedTuple):
    source: str
    destination: str
    protocol: int | None
    """None for a fragment after the first, which has no ports."""
    transport: int
    """Where that protocol's header begins."""


def _parse(frame: bytes) -> _Packet | None:
    """None for what only holds the link together: ARP, and its counterparts in IPv6."""
    kind = frame[_ETHER_TYPE:_IP]
    if kind == b"\x08\x00":
        source, destination = (socket.inet_ntoa(frame[_IP + at : _IP + at + 4]) for at in (12, 16))
        is_first = not struct.unpack_from("!H", frame, _IP + 6)[0] & 0x1FFF
        return _Packet(source, destination, frame[_IP + 9] if is_first else None, _IP + (frame[_IP] & 15) * 4)
    if kind != b"\x86\xdd":
        return None
    source, destination = (socket.inet_ntop(socket.AF_INET6, frame[_IP + at : _IP + at + 16]) for at in (8, 24))
    protocol, at = frame[_IP + 6], _IP + 40
    while protocol in _IPV6_EXTENSIONS:
        if protocol == socket.IPPROTO_FRAGMENT and struct.unpack_from("!H", frame, at + 2)[0] >> 3:
            return _Packet(source, destination, None, at)
        protocol, at = frame[at], at + 8 * (frame[at + 1] + 1)
    is_housekeeping = protocol == socket.IPPROTO_ICMPV6 and frame[at] >= _FIRST_NEIGHBOUR_MESSAGE
    return None if is_housekeeping else _Packet(source, destination, protocol, at)


class _Direction:
    def __init__(self, source: socket.socket, sink: socket.socket, is_inbound: bool) -> None:
        self.source = source
        self.sink = sink
        self.is_inbound = is_inbound
        self.queue: deque[tuple[float, bytes]] = deque()
        self.queued_bytes = 0
        self.busy_until = 0.0
        self.random = random.Random()


class _Forwarder:
    def __init__(self, control: socket.socket, inner: socket.socket, outer: socket.socket) -> None:
        self._control = control
        self._directions = (_Direction(outer, inner, True), _Direction(inner, outer, False))
        self._rules: LinkRules = {}
        self._udp_flows: set[tuple[str, int, int]] = set()
        self._reported: dict[tuple[str, str, int], float] = {}

    def run(self) -> NoReturn:
        sources = [self._control, *(direction.source for direction in self._directions)]
        while True:
            due = [direction.queue[0][0] for direction in self._directions if direction.queue]
            readable = select.select(sources, [], [], max(0, min(due) - time.monotonic()) if due else None)[0]
            if self._control in readable:
                self._set_rules(json.loads(self._control.recv(1 << 16)))
            for direction in self._directions:
                with contextlib.suppress(BlockingIOError):
                    for _ in range(64 if direction.source in readable else 0):
                        self._accept(direction, direction.source.recv(1 << 17))
                while direction.queue and direction.queue[0][0] <= time.monotonic():
                    frame = direction.queue.popleft()[1]
                    direction.queued_bytes -= len(frame)
                    with contextlib.suppress(OSError):
                        direction.sink.send(frame)

    def _set_rules(self, rules: LinkRules) -> None:
        # Counted from the moment at which loss begins, the same packets are lost under the same seed.
        if rules.get("loss") != self._rules.get("loss"):
            for direction in self._directions:
                direction.random.seed(f"{rules.get('seed')} {direction.is_inbound}")
        self._rules = rules

    def _accept(self, direction: _Direction, frame: bytes) -> None:
        now, rules = time.monotonic(), self._rules
        leaves_at = now
        if packet := _parse(frame):
            # A bridge sends multicast at moments of its own, which must not use up the seed's numbers.
            draw = random.random if frame[_DESTINATION] & 1 else direction.random.random
            if self._is_blocked(frame, packet, direction.is_inbound) or draw() * 100 < rules.get("loss", 0):
                return
            if direction.queued_bytes > _QUEUE_BYTES or direction.busy_until > now + _QUEUE_S:
                return
            if rules.get("mbit"):
                direction.busy_until = max(now, direction.busy_until) + len(frame) * 8 / (rules["mbit"] * 1e6)
                leaves_at = direction.busy_until
            leaves_at += rules.get("delay_ms", 0) / 1000 * direction.is_inbound
        direction.queue.append((leaves_at, frame))
        direction.queued_bytes += len(frame)

    def _is_blocked(self, frame: bytes, packet: _Packet, is_inbound: bool) -> bool:
        rules, (source, destination, protocol, transport) = self._rules, packet
        peer = source if is_inbound else destination
        if protocol not in (socket.IPPROTO_TCP, socket.IPPROTO_UDP):
            return peer in rules.get("cut", ())
        source_port, port = struct.unpack_from("!HH", frame, transport)
        if protocol == socket.IPPROTO_TCP:
            is_opening = frame[transport + 13] & (_SYN | _ACK) == _SYN
        else:
            is_opening = is_inbound and (peer, source_port, port) not in self._udp_flows
            if not is_inbound:
                self._udp_flows.add((peer, port, source_port))
        cause = "partition" if peer in rules.get("cut", ()) else None
        if is_inbound and is_opening and cause is None:
            is_open = any(low <= port <= high for low, high in rules.get("open_ports", [(0, 65535)]))
            cause = "nat" if rules.get("nat") else None if is_open else "firewall"
        if cause and is_opening and time.monotonic() - self._reported.get((source, destination, port), 0) > 1:
            self._reported[source, destination, port] = time.monotonic()
            blocked = Blocked(source=source, destination=destination, port=port, cause=cause)
            self._control.send(json.dumps(blocked.fields()).encode())
        return cause is not None
