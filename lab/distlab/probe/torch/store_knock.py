"""Spares a warm rank the half second that torch sleeps if it dials a store a moment before that listens."""

from __future__ import annotations

import _socket
import errno
import time

_PATIENCE_S, _PAUSE_S = 0.5, 0.004


def wait_for_listener(host: str, port: int) -> None:
    """Only a refusal is waited out. Whatever else is wrong, torch's own attempt meets it and says so."""
    try:
        address = _socket.getaddrinfo(host, port, _socket.AF_INET, _socket.SOCK_STREAM)[0][4]
    except (OSError, ValueError, OverflowError):
        return
    deadline = time.monotonic() + _PATIENCE_S
    while (left_s := deadline - time.monotonic()) > 0:
        knock = _socket.socket()
        try:
            knock.settimeout(max(left_s, _PAUSE_S * 10))
            if knock.connect_ex(address) != errno.ECONNREFUSED:
                return
        finally:
            knock.close()
        time.sleep(_PAUSE_S)
