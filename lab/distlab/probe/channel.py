"""A process's line to the agent of its node. Outside the lab, nothing is sent."""

from __future__ import annotations

# This module loads in every Python process of a job, so it imports only what is built in.
import _socket
import marshal
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any

AGENT_SOCKET = "/.distlab/run/agent.sock"
MARSHAL_VERSION = 4
MAX_FRAMES = 100
STACK_FILE = "/.distlab/run/stack"
STACK_FD = 917
STACK_SIGNAL = 57
OUTPUT_PIPE_MODE = 0o1666
"""Tells the lab's pipes from those that a job made to capture a child's output."""
ERROR_PIPE_MODE = 0o1667
"""One of the lab's pipes that carries stderr alone, where a launcher must keep the two streams apart."""

_sender: _socket.socket | None = None


def send(kind: str, fds: tuple[int, ...] = (), /, **fields: Any) -> None:
    """Sends plain values as one datagram. The kernel tells the agent which process it came from."""
    global _sender
    data = marshal.dumps({"event": kind, "time": time.monotonic(), **fields}, MARSHAL_VERSION)
    rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
    ancillary = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if fds else []
    for _ in range(2):
        try:
            if _sender is None:
                _sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
                _sender.settimeout(None)
            _sender.sendmsg([data], ancillary, 0, AGENT_SOCKET)
            return
        except (FileNotFoundError, ConnectionRefusedError):
            return
        except OSError:
            # The job closed descriptors that it did not open, and the number may be its own by now.
            if _sender is not None:
                _sender.detach()
            _sender = None


def in_lab() -> bool:
    return os.path.exists(AGENT_SOCKET)


def stack_of(frame: FrameType | None = None) -> list[list[Any]]:
    """The caller's stack, or a frame's, as `[file, line, function]` with the outermost first."""
    current: FrameType | None = frame or sys._getframe(1)
    stack: list[list[Any]] = []
    while current is not None and len(stack) < MAX_FRAMES:
        code = current.f_code
        stack.append([code.co_filename, current.f_lineno or 0, code.co_name])
        current = current.f_back
    return stack[::-1]


def traceback_stack(traceback: TracebackType | None) -> list[list[Any]]:
    stack: list[list[Any]] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        stack.append([code.co_filename, traceback.tb_lineno or 0, code.co_name])
        traceback = traceback.tb_next
    return stack[-MAX_FRAMES:]


def trim_stack(stack: list[list[Any]]) -> list[list[Any]]:
    """The innermost frames, and the innermost ones that are not a library's. Histories hold many stacks."""
    own = [at for at, frame in enumerate(stack) if not any(part in frame[0] for part in _LIBRARY_MARKS)]
    return [frame for at, frame in enumerate(stack) if at in own[-4:] or at >= len(stack) - 3]


_LIBRARY_MARKS = ("/lib/python3", "/lib64/python3", "-packages/", "<frozen ", "/.distlab/", "/distlab/probe/")


def output_pipe(mode: int = OUTPUT_PIPE_MODE) -> tuple[int, int]:
    read_end, write_end = os.pipe()
    os.fchmod(write_end, mode)
    return read_end, write_end


def pipe_mode(fd: int) -> int | None:
    """Which kind of the lab's pipes a descriptor is, if it is one."""
    try:
        mode = os.fstat(fd).st_mode ^ 0o010000
    except OSError:
        return None
    return mode if mode in (OUTPUT_PIPE_MODE, ERROR_PIPE_MODE) else None


def say_hello(is_probed: bool = True) -> None:
    """Moves this process's output to a pipe of its own, so that it can have its own rank's log."""
    streams = {fd: mode for fd in (1, 2) if (mode := pipe_mode(fd))}
    pipes = {mode: output_pipe(mode) for mode in dict.fromkeys(streams.values())}
    send("hello", tuple(read_end for read_end, _ in pipes.values()), is_probed=is_probed)
    for fd, mode in streams.items():
        os.dup2(pipes[mode][1], fd)
    for read_end, write_end in pipes.values():
        os.close(read_end)
        os.close(write_end)


def open_tunnel(purpose: str, /, **fields: Any) -> _socket.socket:
    """A stream socket whose other end is in the lab's own process."""
    ours, theirs = _socket.socketpair()
    ours.settimeout(None)
    send("tunnel", (theirs.fileno(),), purpose=purpose, **fields)
    theirs.close()
    return ours


def expand_variables(word: str, variables: dict[str, str]) -> str:
    """Replaces `$NAME` and `${NAME}`. A name that is not set stays, since it may be meant for a shell."""
    if "$" not in word:
        return word
    import re

    return re.sub(r"\$(?:(\w+)|\{(\w+)\})", lambda match: variables.get(match[1] or match[2], match[0]), word)
