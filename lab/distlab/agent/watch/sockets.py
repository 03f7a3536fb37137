"""Looking at other processes' sockets."""

from __future__ import annotations

import os
import socket
import struct
from typing import NamedTuple

from distlab.agent.linux import kernel
from distlab.agent.process.table import NodeProcess

ESTABLISHED, SYN_SENT, TIME_WAIT, CLOSED, LISTENING = 1, 2, 6, 7, 10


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


def tcp_sockets() -> list[SocketState]:
    """Every listening or connected TCP socket of the node."""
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


def open_inodes(process: NodeProcess) -> set[int]:
    folder = f"/proc/{process.pid}/fd"
    try:
        links = [kernel.link_target(f"{folder}/{fd}") or "" for fd in os.listdir(folder)]
    except OSError:
        return set()
    return {int(link[8:-1]) for link in links if link.startswith("socket:[")}
