"""What a job's processes are doing just now: whether they wait, what they have sent, and which files they write."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import struct
from collections.abc import Callable

from distlab.agent.linux import kernel, socket_table
from distlab.agent.linux.syscalls import IS_X86
from distlab.agent.process.table import NodeProcess
from distlab.agent.process.tracer import Tracer
from distlab.protocol.events import Stack
from distlab.protocol.requests import Activity, Link

# read, recvfrom and recvmsg; poll and ppoll; and the sleeps, selects, futex, epoll, wait4, pause and accept.
_READS = (0, 45, 47) if IS_X86 else (63, 207, 212)
_POLLS = (7, 271) if IS_X86 else (73,)
_SLEEPS = (35, 230, 23, 270, 202, 232, 281, 61, 34, 43, 288) if IS_X86 else (101, 115, 72, 98, 22, 260, 202, 242)


def look_at(
    processes: list[NodeProcess], stacks_of: list[str], tracer: Tracer, deliver: Callable[[list[Activity]], None]
) -> None:
    table = None
    if not kernel.can_copy_fds():
        with contextlib.suppress(OSError):
            table = socket_table.by_inode(socket.IPPROTO_TCP)
    found = {process: _activity(process, table) for process in processes}
    left = [process for process in processes if process.id in stacks_of and process.is_probed]

    def take_next_stack() -> None:
        while left:
            process = left.pop()
            # A thread that runs could make a call which the tracer, busy with its stack, would miss.
            if _blocking_call(process):
                tracer.take_stack(process, lambda stack, process=process: keep(process, stack))  # type: ignore[misc]
                return
            found[process]["is_blocked"] = False
        deliver(list(found.values()))

    def keep(process: NodeProcess, stack: Stack) -> None:
        found[process]["stack"] = stack
        take_next_stack()

    take_next_stack()


def _activity(process: NodeProcess, table: dict[int, socket_table.Row] | None) -> Activity:
    call = _blocking_call(process)
    awaited = _awaited_fd(process, *call) if call else None
    activity = Activity(
        process=process.id, is_probed=process.is_probed, is_blocked=bool(call), stack=[], links=[], writing={}
    )
    folder = f"/proc/{process.pid}/fd"
    try:
        fds = [int(fd) for fd in os.listdir(folder)]
    except OSError:
        return activity
    for fd in fds:
        target = kernel.link_target(f"{folder}/{fd}") or ""
        with contextlib.suppress(OSError, struct.error):
            if target.startswith("socket:"):
                if row := _connection(process, fd) if table is None else table.get(int(target[8:-1])):
                    link = Link(port=row.port, peer_port=row.peer_port, sent=row.bytes_acked, is_awaited=fd == awaited)
                    activity["links"] += [link] if row.peer_port else []
            elif target.startswith("/") and fd > 2 and _is_open_to_overwrite(process, fd):
                status = os.stat(f"{folder}/{fd}")
                if stat.S_ISREG(status.st_mode) and status.st_nlink:
                    activity["writing"][target] = status.st_size
    return activity


def _blocking_call(process: NodeProcess) -> tuple[int, int] | None:
    """The number and first argument of the call in which the main thread sleeps, if it does."""
    try:
        with open(f"/proc/{process.pid}/syscall") as file:
            number, argument = file.read().split()[:2]
        call = int(number), int(argument, 16)
    except (OSError, ValueError):
        return None
    return call if call[0] in (*_READS, *_POLLS, *_SLEEPS) else None


def _awaited_fd(process: NodeProcess, number: int, argument: int) -> int | None:
    if number in _POLLS:
        return int.from_bytes(process.read(argument, 4), "little")
    return argument if number in _READS else None


def _connection(process: NodeProcess, fd: int) -> socket_table.Row | None:
    copy = kernel.copy_fd(process.pid, fd)
    try:
        own = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    with own:
        if own.proto != socket.IPPROTO_TCP:
            return None
        info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, socket_table.BYTES_ACKED.size)
        address, port = own.getsockname()[:2]
        return socket_table.Row(address, port, own.getpeername()[1], info[0], socket_table.BYTES_ACKED.unpack(info)[0])


def _is_open_to_overwrite(process: NodeProcess, fd: int) -> bool:
    with open(f"/proc/{process.pid}/fdinfo/{fd}") as file:
        flags = int(file.read().partition("flags:")[2].split()[0], 8)
    return bool(flags & (os.O_WRONLY | os.O_RDWR)) and not flags & os.O_APPEND
