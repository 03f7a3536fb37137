"""How a probe talks to the agent of its node, and the messages that go no further than the agent.

Each datagram is a marshalled list of `(tag, fields)`. The kernel tells the agent which process sent it, and the agent
adds that to the events and reports that it passes on to the lab.
"""

from __future__ import annotations

import marshal

from distlab.protocol.message import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from distlab.protocol.codes import Identity, Look
    from distlab.protocol.events import Stack

AGENT_SOCKET = "/.distlab/run/agent.sock"
MARSHAL_VERSION = 4
LARGEST_DATAGRAM = 1 << 16
SETTINGS_IN_SOURCE = "_distlab_settings"
"""A probe that is copied to the nodes holds its settings under this name, since a variable's size is limited."""


class Fragment(Message):
    """A piece of what is too large for one datagram."""

    series: int
    tags: list[str]
    """What is lost if the process dies before the last piece."""
    is_last: bool
    payload: bytes


class Hello(Message):
    """Comes with the pipes that carry the process's output from now on."""

    is_probed: bool


class CopyOutput(Message):
    """Comes with a pipe that carries one of the process's streams from now on, and with where that stream led."""

    is_error: bool


class ObserverStarted(Message):
    """Comes with a socket on which the agent sends the process one of the three bytes below."""


POLL, SNAPSHOT, LAST_WORDS = b"p", b"s", b"c"


class SnapshotDone(Message):
    pass


class Looked(Message):
    """The agent holds these back, and makes a `FileRead` or a `FileSeen` of those that matter."""

    time: float
    path: str
    how: Look
    size: int | None
    """None if the path was not there."""
    modified_ns: int
    pattern: str | None
    stack: Stack
    busy_threads: list[int] = []


class WroteToMapping(Message):
    """The agent joins these into updates."""

    time: float
    path: str
    ranges: list[list[int]]
    has_read: bool
    stack: Stack


class ReportsOpens(Message):
    """Comes with both ends of a socket, on which the process sends a marshalled `OwnOpen` for each file."""


OwnOpen = tuple[float, str, int, int | None, int, bytes]
"""The time, the resolved path, the flags, the size before if the file was there, the thread and a marshalled stack."""
MAY_REPORT_OPENS = b"distlab: report opens"
UNTRAPPED_MODE = 0x6C620000
"""The filter lets an open through whose mode has these bits, which the kernel drops."""


class StartRank(Message):
    """Has the agent start a rank for the sender, which stands in for it. Comes with a socket for signals."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    identity: Identity
    is_warm: bool


WARM_CHILDREN = "/.distlab/run/warm-children"
"""Is there if the agent can serve a `TakeOver`."""
TAKEN_OVER = b"t"


class TakeOver(Message):
    """Asks for a warm fork in the sender's place. Comes with a socket for the answer, and then for signals."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    fds: list[int]
    ignored: list[int]
    """Signals."""
    umask: int
    may_be_a_helper: bool
    """Only its variables suggest that it is a rank."""


class EndWithParent(Message):
    """Such a fork wants this signal when the parent of its stand-in ends."""

    signal: int


def describe_probe(name: str, source: str, settings: dict[str, object]) -> str:
    """One word of DISTLAB_PROBES. `source` is one of the lab's modules, or the path of a file in the node."""
    return f"{name}={source}={marshal.dumps(settings, MARSHAL_VERSION).hex() if settings else ''}"


def read_probe(word: str) -> tuple[str, str, dict[str, object]]:
    name, source, settings = word.split("=")
    return name, source, marshal.loads(bytes.fromhex(settings)) if settings else {}
