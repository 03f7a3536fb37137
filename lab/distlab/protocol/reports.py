"""What an agent tells the lab unasked, besides events. None of it goes into the history as it is."""

from __future__ import annotations

from distlab.protocol.message import Message, kinds_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from distlab.protocol.codes import Change
    from distlab.protocol.events import Stack


class Report(Message):
    pass


class Crashed(Report):
    reason: str
    is_lost: bool = False
    """The runtime gave the reason, which is a whole sentence."""


class FilesOpened(Report):
    """Each of these is a `FileChanged`. They come from a process that writes many, and so travel together."""

    process: str
    files: list[tuple[float, str, Change, int | None, int, Stack]]
    """The time, the path, how, the size before if the file was there, the thread and the stack."""


class FilePiece(Report):
    """A piece of a file that the run wrote, in answer to `SendFiles`."""

    path: str
    size: int
    has_content: bool
    is_last: bool
    payload: bytes = b""


class Imports(Report):
    """News of a job's imports, from one of its warm processes or interpreters."""

    job: str
    began: int = 0
    succeeded: int = 0
    """How many processes have begun, and how many have come to a good end."""
    varying: list[str] = []
    asked: list[str] = []
    unasked: list[str] = []
    """Imported ahead, and handed over only because others needed them."""
    packages: list[str] = []
    """Those that were handed over, by the end of a process."""
    loaded: dict[str, list[str]] = {}
    """Not imported ahead. Each is as in a `Lesson`."""
    seconds: float = 0.0
    outdated: list[str] = []


class LessonTaken(Report):
    """The fields are those of a `Lesson`."""

    job: str
    safe: dict[str, list[str]]
    read: list[str]
    left_cold: dict[str, str]
    """Modules, and what each does that keeps it cold."""


class FromProcess(Report):
    process: str = ""
    """The agent fills this in for a probe."""


class Output(FromProcess):
    payload: bytes = b""
    is_error: bool = False
    """Known to be stderr."""
    is_partial: bool = False
    """A line that has not ended yet, and will be sent again when it has."""
    is_relayed: bool = False
    """A launcher or `ssh` got it too, and prints it as its own."""


FOR_COORDINATOR = "coordinator:"
"""Begins the token of a wait that a framework's coordinator ends, once every rank has come to the same one."""


class Waiting(FromProcess):
    token: str | None
    """Stays the same for as long as the process waits in one call and no data moves. None if it does not wait."""


class WriteDelayed(FromProcess):
    """A slow disk holds the process's main thread for so long, unless `EndWriteDelay` comes first."""

    number: int
    seconds: float


class Stepped(FromProcess):
    """Now and then, on the way to an optimizer step that a trigger names."""

    step: int


class BulkData(FromProcess):
    """Bytes to add to one of the process's files in the run folder."""

    name: str
    payload: bytes = b""


# Tunnels: byte streams between the lab and a process. The kind of opening says what one is for.


class TunnelOpened(FromProcess):
    tunnel: int = 0
    """The agent's number for it."""


class SrunTunnel(TunnelOpened):
    size: int
    """The bytes of the call, which comes first."""


class SshTunnel(TunnelOpened):
    """A call of `ssh`. `protocol/ssh.py` has the frames that follow."""

    address: str
    port: int
    timeout_s: int
    """Its ConnectTimeout, or 0."""
    command: str
    is_subsystem: bool
    hangs_up: bool
    """It forced a terminal, so the command gets SIGHUP if the caller goes away."""
    env: dict[str, str]


class SshSessionTunnel(TunnelOpened):
    ticket: int


class OutputFilesTunnel(TunnelOpened):
    pass


class DebuggerTunnel(TunnelOpened):
    is_stepping: bool
    takes_interrupts: bool


class MarkedTestTunnel(TunnelOpened):
    rank: int
    port: int | None
    """The port on which rank 0 must listen before this rank may go on."""


class StepTunnel(TunnelOpened):
    """The process has just taken this optimizer step, and waits for a byte."""

    step: int


class RequeueTunnel(TunnelOpened):
    """`scontrol requeue`. The lab answers with one of the two bytes below, or with none if nothing is preempted."""


REQUEUED, REQUEUE_DISABLED = b"r", b"d"


class TerminalTunnel(TunnelOpened):
    ticket: int


class TunnelData(Report):
    tunnel: int
    payload: bytes = b""


class TunnelClosed(Report):
    tunnel: int


KINDS = kinds_in(list(globals().values()), Report)
