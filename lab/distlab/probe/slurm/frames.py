"""What goes through the tunnel of a Slurm program. The lab sends pieces of data, each with a label."""

from __future__ import annotations

import struct

from distlab.protocol.message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket
    from collections.abc import Iterator

_SIZES = struct.Struct("!II")
MAX_SCRIPT_BYTES = 4 << 20


class Request(Message):
    """What a Slurm program sends up its tunnel first, marshalled."""

    program: str
    words: list[str]
    env: dict[str, str]
    cwd: str
    input: bytes | None
    """For srun, its standard input. For sbatch, the script, once the lab has said which file that is."""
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
