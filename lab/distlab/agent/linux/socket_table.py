"""The kernel's table of a node's internet sockets, which anyone may read."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_SOCK_DIAG, _BY_FAMILY, _DUMP = 4, 20, 0x301
_ERROR, _DONE = 2, 3
_TCP_INFO, _TIME_WAIT = 2, 6
_HEADER = struct.Struct("IHHII")
_ROW = struct.Struct("BBxx2s2s16s44xI")
BYTES_ACKED = struct.Struct("120xQ")
"""In `struct tcp_info`."""


class Row(NamedTuple):
    address: str
    port: int
    peer_port: int
    state: int
    bytes_acked: int


def by_inode(protocol: int) -> dict[int, Row]:
    """It lacks a TCP socket that is only bound. Raises OSError if the kernel keeps no such table."""
    return {inode: row for family in (socket.AF_INET, socket.AF_INET6) for inode, row in _dump(family, protocol)}


def _dump(family: int, protocol: int) -> Iterator[tuple[int, Row]]:
    states = 0xFFF & ~(1 << _TIME_WAIT)
    request = struct.pack("BBBxI48x", family, protocol, 1 << (_TCP_INFO - 1), states)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP, 0, 0) + request)
        while data := kernel.recv(1 << 16):
            while data:
                size, kind, *_ = _HEADER.unpack_from(data)
                body, data = data[_HEADER.size : size], data[(size + 3) & ~3 :]
                if kind in (_ERROR, _DONE):
                    if (error := -struct.unpack_from("i", body)[0]) > 0:
                        raise OSError(error, f"listing sockets: {os.strerror(error)}")
                    return
                yield _parse(body)


def _parse(body: bytes) -> tuple[int, Row]:
    family, state, port, peer_port, packed, inode = _ROW.unpack_from(body)
    bytes_acked, at = 0, _ROW.size
    while at < len(body):
        size, kind = struct.unpack_from("HH", body, at)
        if kind == _TCP_INFO and size - 4 >= BYTES_ACKED.size:
            (bytes_acked,) = BYTES_ACKED.unpack_from(body, at + 4)
        at += (size + 3) & ~3
    address = socket.inet_ntop(family, packed[:4] if family == socket.AF_INET else packed)
    return inode, Row(address, int.from_bytes(port, "big"), int.from_bytes(peer_port, "big"), state, bytes_acked)
