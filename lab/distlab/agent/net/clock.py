"""Measures this node's clock against the first node's, where nodes are on several machines.

A packet cannot arrive before it was sent, so each one bounds the difference from one side. The packets take the
same way as the job's, so what error remains is less than the time that such a message needs.
"""

from __future__ import annotations

import contextlib
import math
import os
import socket
import struct
import time
from pathlib import Path

from distlab.agent.loop import Loop
from distlab.protocol.clocks import wall_clock_lead_ns

_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")
# When the question left and arrived, and when the answer left.
_PACKET = struct.Struct("!ddd")
_ROUND_TRIPS, _EVERY_S, _AT_FIRST_EVERY_S = 12, 1.0, 0.2
# Each change becomes an event.
_LEAST_CHANGE_S = 10e-6


def clock_identity() -> str:
    """A kernel has one monotonic clock, which a time namespace may shift."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return os.urandom(8).hex()
    offsets = Path("/proc/self/timens_offsets")
    return boot + (offsets.read_text() if offsets.exists() else "")


class ClockComparison:
    def __init__(self, loop: Loop, first_node: tuple[str, int] | None) -> None:
        """The first node itself only answers."""
        self._loop = loop
        self._first_node = first_node
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        # The kernel dates each arrival, so it does not matter how busy either agent is.
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._socket.bind(("", 0))
        self.port: int = self._socket.getsockname()[1]
        self.lead: float | None = None if first_node else 0.0
        """How far this node's monotonic clock is ahead of the first node's, once that is known."""
        self._least, self._most, self._trips = -math.inf, math.inf, 0
        self.is_cut_off = self._is_waiting = False
        loop.watch(self._socket.fileno(), self._receive)
        if first_node:
            self._begin_round()

    def _begin_round(self) -> None:
        # A round that is under way goes on, so that a lost packet or a slow answer costs it nothing.
        if self._trips >= _ROUND_TRIPS or self._least > self._most:
            self._least, self._most, self._trips = -math.inf, math.inf, 0
        self.is_cut_off, self._is_waiting = self._is_waiting, True
        self._ask()
        self._loop.later(_AT_FIRST_EVERY_S if self.lead is None else _EVERY_S, self._begin_round)

    def _ask(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendto(_PACKET.pack(time.monotonic(), 0, 0), self._first_node or ("", 0))

    def _receive(self) -> None:
        with contextlib.suppress(OSError, struct.error, IndexError):
            data, stamps, _, sender = self._socket.recvmsg(_PACKET.size, socket.CMSG_SPACE(_TIMESPEC.size))
            asked, heard, answered = _PACKET.unpack(data)
            arrived = _monotonic_of(stamps[0][2])
            if self._first_node is None:
                self._socket.sendto(_PACKET.pack(asked, arrived, time.monotonic()), sender)
            elif sender == self._first_node:
                self.is_cut_off = self._is_waiting = False
                self._narrow(asked - heard, arrived - answered)

    def _narrow(self, least: float, most: float) -> None:
        self._least, self._most, self._trips = max(self._least, least), min(self._most, most), self._trips + 1
        if self._trips < _ROUND_TRIPS:
            self._ask()
        # Bounds that cross mean that the wall clock, by which arrivals are dated, was set meanwhile.
        elif self._least <= self._most:
            middle, noise = (self._least + self._most) / 2, max((self._most - self._least) / 4, _LEAST_CHANGE_S)
            if self.lead is None or abs(middle - self.lead) > noise:
                self.lead = middle


def _monotonic_of(stamp: bytes) -> float:
    seconds, nanoseconds = _TIMESPEC.unpack(stamp)
    return float(seconds * 10**9 + nanoseconds - wall_clock_lead_ns()) / 1e9
