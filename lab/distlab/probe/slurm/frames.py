"""What goes through the tunnel of a Slurm program. The lab sends pieces of data, each with a label."""

from __future__ import annotations

import struct

from distlab.protocol.message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from collections.abc import Iterator

_SIZES = struct.Struct("!II")


class SrunRequest(Message):
    """What `srun` sends up its tunnel first, marshalled."""

    words: list[str]
    env: dict[str, str]
    cwd: str
    input: bytes
    streams: list[str]
    """Where its stdout and stderr lead."""
    is_merged: bool


def pack(label: str, data: bytes = b"") -> bytes:
    name = label.encode(errors="surrogateescape")
    return _SIZES.pack(len(name), len(data)) + name + data


def receive(tunnel: _socket.socket) -> Iterator[tuple[str, bytes]]:
    """Ends when the lab closes the tunnel."""
    with open(tunnel.fileno(), "rb", closefd=False) as stream:
        while len(header := stream.read(_SIZES.size)) == _SIZES.size:
            label_size, size = _SIZES.unpack(header)
            yield stream.read(label_size).decode(errors="surrogateescape"), stream.read(size)
