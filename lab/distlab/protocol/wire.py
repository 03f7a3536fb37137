"""Messages between the lab and an agent: a JSON object and optional bytes, behind their two lengths."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]
_LENGTHS = struct.Struct("!II")


def encode(message: Message, payload: bytes = b"") -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return _LENGTHS.pack(len(body), len(payload)) + body + payload


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[Message, bytes]]:
        """Yields each message that is complete now."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTHS.size:
            body_size, payload_size = _LENGTHS.unpack_from(buffer)
            body_end = _LENGTHS.size + body_size
            if len(buffer) < body_end + payload_size:
                return
            message = json.loads(buffer[_LENGTHS.size : body_end])
            payload = bytes(buffer[body_end : body_end + payload_size])
            del buffer[: body_end + payload_size]
            yield message, payload
