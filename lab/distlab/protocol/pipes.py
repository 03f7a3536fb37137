"""The pipes that carry a process's output to its agent."""

from __future__ import annotations

import os

OUTPUT_PIPE_MODE = 0o1666
"""Tells the lab's pipes from those that a job made to capture a child's output."""
ERROR_PIPE_MODE = 0o1667
"""One of the lab's pipes that carries stderr alone, where a launcher must keep the two streams apart."""
SESSION_PIPE_MODE = 0o1665
"""A pipe that carries the output of an `ssh` session back to its caller."""


def output_pipe(mode: int = OUTPUT_PIPE_MODE) -> tuple[int, int]:
    read_end, write_end = os.pipe()
    os.fchmod(write_end, mode)
    return read_end, write_end


def pipe_mode(fd: int) -> int | None:
    """Which kind of the lab's pipes a descriptor is, if it is one."""
    mode = _mode_as_a_pipe(fd)
    return mode if mode in (OUTPUT_PIPE_MODE, ERROR_PIPE_MODE) else None


def is_session_pipe(fd: int) -> bool:
    return _mode_as_a_pipe(fd) == SESSION_PIPE_MODE


def _mode_as_a_pipe(fd: int) -> int | None:
    try:
        return os.fstat(fd).st_mode ^ 0o010000
    except OSError:
        return None
