"""An agent's stream over a plain socket."""

from __future__ import annotations

import contextlib
import selectors
import socket

WRITE_PATIENCE_S = 180


class SocketStream:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.settimeout(None)

    def read(self) -> bytes:
        try:
            return self._socket.recv(1 << 18)
        except OSError:
            return b""

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                # A timeout on the socket itself would apply to `read` too.
                rest = rest[self._socket.send(rest, socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                with selectors.DefaultSelector() as waiter:
                    waiter.register(self._socket, selectors.EVENT_WRITE)
                    if not waiter.select(WRITE_PATIENCE_S):
                        raise TimeoutError(f"took nothing from the lab for {WRITE_PATIENCE_S} s") from None

    def close(self) -> None:
        # Only a shutdown wakes the thread that is blocked in `read`.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
