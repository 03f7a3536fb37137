"""Spares a warm rank or the lab's torchrun the half second that torch sleeps if it dials a store a moment too soon."""

from __future__ import annotations

import _socket
import errno
import os
import time
from datetime import timedelta

_PATIENCE_S, _PAUSE_S = 0.5, 0.004
_SHARE_OF_A_TIMEOUT = 0.05


def wait_for_listener(host: str, port: int, timeout: object) -> None:
    """Only a refusal is waited out. Whatever else is wrong, torch's own attempt meets it and says so."""
    try:
        family, *_, address = _socket.getaddrinfo(host, port, 0, _socket.SOCK_STREAM)[0]
    except (OSError, ValueError, OverflowError):
        return
    # Torch's sleeps grow while it waits for a late node. A timeout that the lateness may matter to is left to torch.
    late_s = float(os.environ.get("DISTLAB_LATE_S", 0))
    if isinstance(timeout, timedelta) and late_s > timeout.total_seconds() * _SHARE_OF_A_TIMEOUT:
        late_s = 0
    began = time.monotonic()
    deadline = began + late_s + _PATIENCE_S
    while (left_s := deadline - time.monotonic()) > 0:
        knock = _socket.socket(family)
        try:
            knock.settimeout(max(left_s, _PAUSE_S * 10))
            if knock.connect_ex(address) != errno.ECONNREFUSED:
                return
        finally:
            knock.close()
        time.sleep(_PAUSE_S if time.monotonic() - began < _PATIENCE_S else _PAUSE_S * 10)
