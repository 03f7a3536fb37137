"""A process's line to the agent of its node. Outside the lab, nothing is sent."""

from __future__ import annotations

# This module loads in every Python process of a job, so it imports only what is built in.
import _socket
import errno
import itertools
import marshal
import os
import sys
import time

from distlab.protocol.events import Event, EvidenceLost, Stack
from distlab.protocol.message import Message
from distlab.protocol.pipes import output_pipe, pipe_mode
from distlab.protocol.probe_channel import AGENT_SOCKET, LARGEST_DATAGRAM, MARSHAL_VERSION, Fragment, Hello
from distlab.protocol.reports import BulkData, TunnelOpened
from distlab.protocol.stacks import without_the_warm_start

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import FrameType, TracebackType

MAX_FRAMES = 100
_LABS_OWN = ("/.distlab/", os.path.dirname(os.path.dirname(__file__)) + "/")
_DATA_BYTES_PER_MESSAGE = LARGEST_DATAGRAM - 1024

_sender: _socket.socket | None = None
_series = itertools.count()
_untold: dict[str, EvidenceLost] = {}
"""Losses that could not be reported yet, by what was lost."""


def emit(*events: Event) -> None:
    """Adds events to the run's history. It never raises: what cannot be sent is recorded as lost."""
    for event in events:
        event.time = event.time or time.monotonic()
    send(*events)


def emit_data(name: str, data: bytes) -> None:
    """Adds bytes to this process's bulk data of that name, which is stored beside the history."""
    view = memoryview(data).cast("B")
    for start in range(0, len(view), _DATA_BYTES_PER_MESSAGE):
        send(BulkData(name=str(name), payload=bytes(view[start : start + _DATA_BYTES_PER_MESSAGE])))


def send(*messages: Message, fds: Sequence[int] = ()) -> None:
    try:
        _send(messages, fds)
    except (FileNotFoundError, ConnectionRefusedError):
        return
    except (OSError, ValueError) as error:
        for tag in {message.TAG for message in messages}:
            why = (
                "it holds a value that is not a plain number, text, list or dict"
                if isinstance(error, ValueError)
                else error
            )
            detail = f"a process could not send its {tag}: {why}"
            _untold[tag] = EvidenceLost(time=time.monotonic(), evidence=[tag], cause="unsendable", detail=detail)
    if _untold:
        try:
            _send(list(_untold.values()), ())
        except OSError:
            return
        _untold.clear()


def _send(messages: Sequence[Message], fds: Sequence[int]) -> None:
    data = _pack(messages)
    if len(data) <= LARGEST_DATAGRAM:
        _send_datagram(data, fds)
        return
    series, tags = next(_series), list({message.TAG for message in messages})
    for start in range(0, len(data), LARGEST_DATAGRAM):
        end = start + LARGEST_DATAGRAM
        fragment = Fragment(series=series, tags=tags, is_last=end >= len(data), payload=data[start:end])
        _send_datagram(_pack([fragment]), fds if fragment.is_last else ())


def _pack(messages: Sequence[Message]) -> bytes:
    return marshal.dumps([(message.TAG, message.fields()) for message in messages], MARSHAL_VERSION)


def _send_datagram(data: bytes, fds: Sequence[int], may_retry: bool = True) -> None:
    global _sender
    rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
    if (sender := _sender) is None:
        sender = _sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        sender.settimeout(None)
    try:
        sender.sendmsg([data], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if fds else [], 0, AGENT_SOCKET)
    except OSError as error:
        if not may_retry or error.errno in (errno.ENOENT, errno.ECONNREFUSED, errno.ENOBUFS, errno.EMSGSIZE):
            raise
        # The job closed descriptors that it did not open, and the number may be its own by now.
        sender.detach()
        _sender = None
        _send_datagram(data, fds, may_retry=False)


def in_lab() -> bool:
    return os.path.exists(AGENT_SOCKET)


def stack_of(frame: FrameType | None = None) -> Stack:
    """The caller's stack, or a frame's, as `[file, line, function]` with the outermost first."""
    current: FrameType | None = frame or sys._getframe(1)
    stack: Stack = []
    while current is not None and len(stack) < MAX_FRAMES:
        code = current.f_code
        stack.append([code.co_filename, current.f_lineno or 0, code.co_name])
        current = current.f_back
    return stack[::-1]


def current_stack() -> Stack:
    """The job's stack at this moment, without the frames of the lab and of probes."""
    return without_the_lab(stack_of())


def without_the_lab(stack: Stack) -> Stack:
    return [frame for frame in without_the_warm_start(stack) if not frame[0].startswith(_LABS_OWN)]


def traceback_stack(traceback: TracebackType | None) -> Stack:
    stack: Stack = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        stack.append([code.co_filename, traceback.tb_lineno or 0, code.co_name])
        traceback = traceback.tb_next
    return stack[-MAX_FRAMES:]


def say_hello(is_probed: bool = True) -> None:
    """Moves this process's output to a pipe of its own, so that it can have its own rank's log."""
    streams = {fd: mode for fd in (1, 2) if (mode := pipe_mode(fd))}
    pipes = {mode: output_pipe(mode) for mode in dict.fromkeys(streams.values())}
    send(Hello(is_probed=is_probed), fds=[read_end for read_end, _ in pipes.values()])
    for fd, mode in streams.items():
        os.dup2(pipes[mode][1], fd)
    for read_end, write_end in pipes.values():
        os.close(read_end)
        os.close(write_end)


def open_tunnel(opening: TunnelOpened) -> _socket.socket:
    """A stream socket whose other end is in the lab's own process."""
    ours, theirs = _socket.socketpair()
    ours.settimeout(None)
    send(opening, fds=[theirs.fileno()])
    theirs.close()
    return ours
