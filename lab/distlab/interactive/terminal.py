"""The user's own terminal."""

from __future__ import annotations

import contextlib
import os
import select
import termios
import tty
from collections.abc import Iterator

KEYBOARD = 0
_USUAL_SIZE = [24, 80]


def has_terminal() -> bool:
    """False in the background too, where reading the keyboard would stop the whole process."""
    try:
        return os.isatty(KEYBOARD) and os.tcgetpgrp(KEYBOARD) == os.getpgrp()
    except OSError:
        return False


def window_size() -> list[int]:
    """Rows and columns."""
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(KEYBOARD)
        if rows and columns:
            return [rows, columns]
    return _USUAL_SIZE


@contextlib.contextmanager
def raw_keys() -> Iterator[None]:
    """Every key, Ctrl-C included, arrives as a byte, for the terminal at the other end to interpret."""
    usual = termios.tcgetattr(KEYBOARD)
    try:
        tty.setraw(KEYBOARD, termios.TCSANOW)
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(KEYBOARD, termios.TCSADRAIN, usual)


def typed(wait_s: float = 0) -> bytes | None:
    """What was typed since the last call. None once the terminal has gone."""
    try:
        if not select.select([KEYBOARD], [], [], wait_s)[0]:
            return b""
        return os.read(KEYBOARD, 1 << 16) or None
    except OSError:
        return None


def write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])
