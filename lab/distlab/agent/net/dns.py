"""The node's name server. It knows only the cluster's names, so any other look-up fails at once and is seen."""

from __future__ import annotations

import contextlib
import socket
import time

from distlab.agent.loop import Loop
from distlab.agent.process.table import NodeProcess
from distlab.protocol.events import Ipv4Sought, LookupFailed
from distlab.protocol.node_paths import ZONE
from distlab.protocol.requests import NAME_SERVER

_FOUND, _NO_SUCH_NAME = b"\x81\x80", b"\x81\x83"
_IPV4, _POINTER = b"\x00\x01", b"\x00\x0c"
_FAMILIES = {_IPV4: socket.AF_INET, b"\x00\x1c": socket.AF_INET6}
# A pointer to the question's name, the type, the class IN, 30 s to live, and the length of the address.
_RECORD = b"\xc0\x0c%b\x00\x01\x00\x00\x00\x1e\x00%c%b"
_MOST_RECORDS = 64


def _read_zone() -> dict[str, list[str]]:
    addresses: dict[str, list[str]] = {}
    with contextlib.suppress(FileNotFoundError), open(ZONE) as file:
        for address, *names in map(str.split, file):
            for name in names:
                addresses.setdefault(name, []).append(address)
    return addresses


def _reply_with_name(question: bytes, name: str) -> bytes:
    labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b".")) + b"\0"
    return _FOUND + b"\x00\x01\x00\x01" + bytes(4) + question + _RECORD % (_POINTER, len(labels), labels)


def _reply(question: bytes, addresses: list[str] | None) -> bytes:
    """All of a reply but its id. A known name has no other records than its addresses."""
    kind = question[-4:-2]
    of_its_kind = (each for each in addresses or [] if kind in _FAMILIES and (":" in each) != (kind == _IPV4))
    given = [socket.inet_pton(_FAMILIES[kind], each) for each in dict.fromkeys(of_its_kind)][:_MOST_RECORDS]
    counts = b"\x00\x01" + len(given).to_bytes(2, "big") + bytes(4)
    records = b"".join(_RECORD % (kind, len(address), address) for address in given)
    return (_FOUND if addresses else _NO_SUCH_NAME) + counts + question + records


class NameServer:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._zone = _read_zone()
        self._names = {
            ".".join(reversed(address.split("."))) + ".in-addr.arpa": name
            for name, addresses in reversed(self._zone.items())
            for address in addresses
        }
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
            # The asker may have failed of the answer before this process runs again.
            asked_at = time.monotonic()
            labels, at = [], 12
            while query[at]:
                labels.append(query[at + 1 : at + 1 + query[at]].decode(errors="replace"))
                at += 1 + query[at]
            name = ".".join(labels)
            if name in self._names and query[at + 1 : at + 3] == _POINTER:
                self._socket.sendto(query[:2] + _reply_with_name(query[12 : at + 5], self._names[name]), sender)
                return
            addresses = self._zone.get(name.lower())
            self._socket.sendto(query[:2] + _reply(query[12 : at + 5], addresses), sender)
        except (OSError, IndexError):
            return
        lacks_ipv4 = query[at + 1 : at + 3] == _IPV4 and all(":" in each for each in addresses or [])
        asker = self._askers.get(sender[1]) if not addresses or lacks_ipv4 else None
        if asker and not name.endswith(".arpa") and time.monotonic() - self._reported.get((asker.id, name), 0) >= 1:
            self._reported[asker.id, name] = time.monotonic()
            self._loop.emit((Ipv4Sought if addresses else LookupFailed)(time=asked_at, process=asker.id, name=name))
