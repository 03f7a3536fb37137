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
MAX_FRAMES = 60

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
