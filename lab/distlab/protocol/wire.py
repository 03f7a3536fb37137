"""Messages on a byte stream: JSON and an optional payload, behind their two lengths."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from typing import Any

from distlab.protocol.message import Message

_LENGTHS = struct.Struct("!II")
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def encode(message: Message) -> bytes:
    return encode_fields(message.TAG, message.fields())


def encode_fields(tag: str, fields: dict[str, Any]) -> bytes:
    """For a message whose class is not at hand. Raises TypeError or ValueError if a value is not plain."""
    payload = fields.pop("payload") if isinstance(fields.get("payload"), bytes) else b""
    body = _to_json([tag, fields]).encode()
    return _LENGTHS.pack(len(body), len(payload)) + body + payload


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the tag and the fields of each message that is complete now."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTHS.size:
            body_size, payload_size = _LENGTHS.unpack_from(buffer)
            body_end = _LENGTHS.size + body_size
            if len(buffer) < body_end + payload_size:
                return
            tag, fields = json.loads(buffer[_LENGTHS.size : body_end])
            if payload_size:
                fields["payload"] = bytes(buffer[body_end : body_end + payload_size])
            del buffer[: body_end + payload_size]
            yield tag, fields
