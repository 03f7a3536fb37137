"""How an agent gets a Python stack from a process, and how much of one is kept."""

from __future__ import annotations

from distlab.protocol.events import Stack

STACK_FILE = "/.distlab/run/stack"
STACK_FD = 917
STACK_SIGNAL = 57
_LIBRARY_MARKS = ("/lib/python3", "/lib64/python3", "-packages/", "<frozen ", "/.distlab/", "/distlab/probe/")


def trim_stack(stack: Stack) -> Stack:
    """The innermost frames, and the innermost ones that are not a library's. Histories hold many stacks."""
    own = [at for at, frame in enumerate(stack) if not any(part in frame[0] for part in _LIBRARY_MARKS)]
    return [frame for at, frame in enumerate(stack) if at in own[-4:] or at >= len(stack) - 3]
