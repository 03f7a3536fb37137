"""Looking at other processes' sockets."""

from __future__ import annotations

import os
import socket
import struct
from typing import NamedTuple

from distlab.agent.linux import kernel, socket_table
from distlab.agent.process.table import NodeProcess

ESTABLISHED, SYN_SENT, TIME_WAIT, CLOSED, LISTENING = 1, 2, 6, 7, 10
_PROTOCOLS = {b"TCP": socket.IPPROTO_TCP, b"UDP": socket.IPPROTO_UDP}

only_bound: dict[int, tuple[str, int]] = {}
"""Where descriptors cannot be copied: the place of each bound TCP socket by its inode, which no table gives."""


class SocketState(NamedTuple):
    inode: int
    is_tcp: bool
    address: str
    port: int
    state: int


def plain_address(address: str) -> str:
    return address.removeprefix("::ffff:") if "." in address else address


def parse_address(raw: bytes) -> tuple[str, int] | None:
    """The address and port in a `struct sockaddr`, or None if it is not an internet one."""
    family = int.from_bytes(raw[:2], "little")
    packed = {int(socket.AF_INET): raw[4:8], int(socket.AF_INET6): raw[8:24]}.get(family)
    if packed is None or len(packed) not in (4, 16):
        return None
    return plain_address(socket.inet_ntop(family, packed)), int.from_bytes(raw[2:4], "big")


def inspect(process: NodeProcess, fd: int) -> SocketState | None:
    """One of a process's internet sockets as it is now, or None if the descriptor is anything else."""
    if not kernel.can_copy_fds():
        return _look_up(process, fd)
    try:
        copy = kernel.copy_fd(process.pid, fd)
    except OSError:
        return None
    try:
        own = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        return None
    with own:
        if own.family not in (socket.AF_INET, socket.AF_INET6):
            return None
        is_tcp = own.proto == socket.IPPROTO_TCP
        state = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] if is_tcp else 0
        address, port = own.getsockname()[:2]
        return SocketState(os.fstat(copy).st_ino, is_tcp, plain_address(address), port, state)


def _look_up(process: NodeProcess, fd: int) -> SocketState | None:
    path = f"/proc/{process.pid}/fd/{fd}"
    try:
        protocol = _PROTOCOLS.get(os.getxattr(path, "system.sockprotoname").rstrip(b"\0").removesuffix(b"v6"))
        inode = os.stat(path).st_ino
        if protocol is None:
            return None
        row = socket_table.by_inode(protocol).get(inode)
    except OSError:
        return None
    is_tcp = protocol == socket.IPPROTO_TCP
    address, port = (row.address, row.port) if row else only_bound.get(inode, ("", 0))
    return SocketState(inode, is_tcp, plain_address(address), port, (row.state if row else CLOSED) * is_tcp)


def tcp_sockets() -> list[SocketState]:
    """Every TCP socket of the node that holds a port. `socket_table` lacks those in TIME_WAIT, and may be absent."""
    found = []
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        try:
            with open(f"/proc/net/{table}") as file:
                rows = [line.split() for line in file][1:]
        except FileNotFoundError:
            continue
        for row in rows:
            words, port = row[1].split(":")
            packed = b"".join(struct.pack("I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8))
            address = plain_address(socket.inet_ntop(family, packed))
            found.append(SocketState(int(row[9]), True, address, int(port, 16), int(row[3], 16)))
    return found


def inode_of(process: NodeProcess, fd: int) -> int:
    """0 if it is no socket."""
    link = kernel.link_target(f"/proc/{process.pid}/fd/{fd}") or ""
    return int(link[8:-1]) if link.startswith("socket:[") else 0


def open_inodes(process: NodeProcess) -> set[int]:
    try:
        return {inode_of(process, int(fd)) for fd in os.listdir(f"/proc/{process.pid}/fd")} - {0}
    except OSError:
        return set()
