"""An agent's stream over a container's standard input and output."""

from __future__ import annotations

import struct
from typing import Any

from distlab.protocol import wire
from distlab.protocol.reports import Crashed
from distlab.runtimes.sockets import SocketStream

_HEADER = struct.Struct(">BxxxI")
_STDOUT = 1


class AttachedStream(SocketStream):
    """Attach before the container starts: the engine closes the agent's input when this connection ends."""

    def __init__(self, api: Any, container: str) -> None:
        raw = api.attach_socket(container, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
        super().__init__(getattr(raw, "_sock", raw))
        # Python 3.13 complains of a response whose file was closed under it.
        self._response = getattr(raw, "_response", raw)
        self._buffer = bytearray()
        self._errors = b""

    def read(self) -> bytes:
        output = bytearray()
        while not output:
            data = super().read()
            if not data:
                errors, self._errors = self._errors, b""
                return wire.encode(Crashed(reason=errors.decode(errors="replace").strip())) if errors else b""
            self._buffer += data
            while len(self._buffer) >= _HEADER.size:
                kind, size = _HEADER.unpack_from(self._buffer)
                if len(self._buffer) < (end := _HEADER.size + size):
                    break
                if kind == _STDOUT:
                    output += self._buffer[_HEADER.size : end]
                else:
                    self._errors = (self._errors + self._buffer[_HEADER.size : end])[-2000:]
                del self._buffer[:end]
        return bytes(output)

    def close(self) -> None:
        super().close()
        self._response.close()
