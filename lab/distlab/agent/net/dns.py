"""The node's name server. It knows no names, so a look-up outside the hosts file fails at once and is seen."""

from __future__ import annotations

import socket
import time

from distlab.agent.loop import Loop
from distlab.agent.process.table import NodeProcess
from distlab.protocol.events import LookupFailed
from distlab.protocol.requests import NAME_SERVER

_NO_SUCH_NAME = b"\x81\x83\x00\x01\x00\x00\x00\x00\x00\x00"


class NameServer:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._askers: dict[int, NodeProcess] = {}
        self._reported: dict[tuple[str, str], float] = {}
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind((NAME_SERVER, 53))
        loop.watch(self._socket.fileno(), self._answer)

    def expect_query(self, port: int, process: NodeProcess) -> None:
        self._askers[port] = process

    def _answer(self) -> None:
        try:
            query, sender = self._socket.recvfrom(1500)
            labels, at = [], 12
            while query[at]:
                labels.append(query[at + 1 : at + 1 + query[at]].decode(errors="replace"))
                at += 1 + query[at]
            self._socket.sendto(query[:2] + _NO_SUCH_NAME + query[12 : at + 5], sender)
        except (OSError, IndexError):
            return
        name, asker = ".".join(labels), self._askers.get(sender[1])
        if asker and not name.endswith(".arpa") and time.monotonic() - self._reported.get((asker.id, name), 0) >= 1:
            self._reported[asker.id, name] = time.monotonic()
            self._loop.emit(LookupFailed(process=asker.id, name=name))
