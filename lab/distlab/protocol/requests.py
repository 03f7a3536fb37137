"""What the lab asks of an agent. An agent serves requests in order, and each has one type of reply."""

from __future__ import annotations

from typing import Any, Generic, TypedDict, TypeVar

from distlab.protocol.codes import Identity
from distlab.protocol.message import Message, kinds_in

User = tuple[int, int, list[int]]
"""A user, a group and further groups."""
NAME_SERVER = "127.0.0.53"
"""Where each agent answers its node's look-ups."""


class Reply(Message):
    serial: int = 0


SomeReply = TypeVar("SomeReply", bound=Reply)


class Request(Message, Generic[SomeReply]):
    serial: int | None = None
    """Set if the lab waits for the reply."""


# Setting a node up.


class NetworkSettings(TypedDict):
    address: str
    """The IPv4 address that the runtime has given it."""
    families: list[int]
    """4, 6 or both."""
    prefix: int
    has_relay: bool
    dead_address: str | None
    """Under `second-nic`: an address that reaches no peer."""
    neighbours: list[str]
    """The addresses to enter in the neighbour table for good."""


class Greeting(Reply):
    unseeded: list[str]
    """Disks that could not be mounted over their seed, and need a copy of it."""


class SetUp(Request[Greeting]):
    """The first request."""

    node: str
    uid: int
    gid: int
    groups: list[int]
    owned: dict[str, int]
    """Folders to give to the user, with their modes."""
    sealed: list[str]
    """Folders that the user may not write."""
    files: dict[str, str]
    links: dict[str, str] = {}
    """Symbolic links with their targets. None is made where the node has files of its own."""
    network: NetworkSettings | None
    """None leaves it as the runtime has made it."""
    pids_to_skip: int


class Mounted(Reply):
    refusal: str | None = None
    """Why FUSE cannot be mounted."""


class MountNfs(Request[Mounted]):
    """From now on the node sees these shared folders as an NFS client would."""

    folders: list[str]
    attribute_s: float
    missing_s: float
    locks: str


class ForgetNfsCache(Request[Reply]):
    """A real restart takes longer than the cache lasts. A node without one does nothing."""


class PutFile(Request[Reply]):
    """Makes a folder or a link of the caller's, or writes a piece of a file."""

    path: str
    mode: int
    mtime_ns: int
    link: str = ""
    is_continued: bool = False
    payload: bytes = b""


class WriteText(Request[Reply]):
    path: str
    text: str


class Command(Request[SomeReply]):
    argv: list[str]
    env: dict[str, str]
    cwd: str


class Lesson(TypedDict):
    """What a job's warm interpreters are to import ahead, from what it imported in earlier runs."""

    imports: dict[str, list[str]]
    """Modules, in order, each with the names of the variables that the job had set itself by then."""
    varying: list[str]
    """The names of the variables that its launcher sets."""
    cold: list[str]
    """Modules that were imported ahead, and then did not fit the job."""
    variables: dict[str, str]
    """Those of its scenario, which the imports are to see."""
    has_gpus: bool
    safe: dict[str, list[str]] | None
    """What is left of `imports` without those that cannot be done ahead, once that is known."""
    read: list[str] | None
    """The names of the variables that those read, once that is known."""


class WarmUp(Command[Reply]):
    """Starts warm interpreters, or takes forks of the runtime's templates with these numbers."""

    slots: list[int]
    count: int = 1
    """Of all slots. The ranks that a job starts itself are forked from each in turn."""
    lessons: dict[str, Lesson | None] = {}
    """By job. They replace those of an earlier request."""
    waits: bool = False
    """The reply comes only when the interpreters are ready."""


# A run.


class WatchSettings(TypedDict, total=False):
    """What conditions and faults ask of a node's watchers."""

    slow_disk: list[tuple[str, int, float, bool]]
    """A job, a rank, the seconds by which its writes are delayed, and whether the lab may end a delay early."""
    can_fill_disk: bool
    can_hold_saves: bool
    port_thief: bool
    busy_ports: list[int]


class Clock(Reply):
    monotonic: float
    lead: float | None = None
    """Over the first node's, once `CompareClocks` has measured that."""
    is_cut_off: bool = False
    """Its last question to the first node was not answered."""


class ClockPort(Reply):
    port: int
    identity: str
    """The same for nodes that read one clock."""


class CompareClocks(Request[ClockPort]):
    """From now on, with the first node's, which answers at this address and port. That node gets none."""

    address: str | None = None
    port: int = 0


class ReadClock(Request[Clock]):
    pass


class Begin(Request[Clock]):
    """Gets ready for a run, with its own watchers."""

    watched: bool
    checked_paths: str
    """A regex for the paths whose changes get a stack and their locks."""
    folders: list[str]
    """Folders to make."""
    settings: WatchSettings


class Started(Reply):
    process: str


class Spawn(Command[Started]):
    job: str
    identity: Identity | None = None
    expands_variables: bool = False
    is_warm: bool = False


class OpenTerminal(Command[Started]):
    """Runs a command on a new pseudo-terminal, whose other end becomes a tunnel."""

    job: str
    ticket: int
    size: list[int] | None
    """Rows and columns. With none, the command gets sockets that leave the bytes alone."""


class HelperOutput(Reply):
    out: str
    err: str


class RunHelper(Command[HelperOutput]):
    """Runs a program of the lab's, unwatched and outside the history."""

    stdin: str = ""


class ToTunnel(Request[Reply]):
    tunnel: int
    payload: bytes = b""
    size: list[int] | None = None
    signal: str | None = None
    ends_input: bool = False
    closes: bool = False


class Signalled(Reply):
    processes: list[str]


class Signal(Request[Signalled]):
    """Signals a job's processes, or those at and below `roots` but not `spare`, or all."""

    signal: str
    job: str | None = None
    roots: list[str] | None = None
    spare: list[str] = []


class Warn(Request[Signalled]):
    """Sends a preemption's signal to these processes alone. The reply has those that have a handler for it."""

    signal: str
    processes: list[str]
    if_caught: list[str]
    """Those that get it only if they have a handler."""


class HoldSaves(Request[Reply]):
    """From now on, holds each rank in its save with this count of a file that matches the regex."""

    watch: int
    job: str
    rank: int | None
    paths: str
    count: int
    part: float


class ReleaseSaves(Request[Reply]):
    watch: int


class Stillness(Reply):
    is_so: bool


class StandStill(Request[Stillness]):
    """Asks whether all threads of the node's jobs wait for something, if only for a slow disk."""


class EndWriteDelay(Request[Reply]):
    number: int


class Poll(Request[Reply]):
    """Has each member of a process group say whether it waits."""

    job: str


class TakeSnapshots(Request[Reply]):
    """Records where each Python process of a job is."""

    job: str


class AskForCalls(Request[Reply]):
    """Has each member of a process group report what it has held back, before the job is stopped."""

    job: str


class Link(TypedDict):
    """A TCP connection."""

    port: int
    peer_port: int
    sent: int
    is_awaited: bool
    """The process's main thread waits for it."""


class Activity(TypedDict):
    process: str
    is_probed: bool
    is_blocked: bool
    """Its main thread sleeps or waits."""
    stack: list[list[Any]]
    links: list[Link]
    writing: dict[str, int]
    """The sizes of the files that it has open for writing, other than to append."""


class Activities(Reply):
    processes: list[Activity]


class LookAtJob(Request[Activities]):
    """Says what each of a job's processes is doing, with the stacks of those named if they are blocked."""

    job: str
    stacks_of: list[str] = []


class Listener(TypedDict):
    process: str
    address: str
    port: int


class Listeners(Reply):
    listeners: list[Listener]


class FindListeners(Request[Listeners]):
    job: str


class LinkRules(TypedDict, total=False):
    seed: str
    """Decides which packets are lost."""
    open_ports: list[tuple[int, int]]
    nat: bool
    cut: list[str]
    loss: float
    delay_ms: float
    mbit: float


class SetLink(Request[Reply]):
    rules: LinkRules


class FillDisk(Request[Reply]):
    is_full: bool


class ClearMemory(Request[Reply]):
    """Empties /dev/shm, as a restart does."""


# After the jobs.


class SendReads(Request[Reply]):
    """Emits the reads of these paths, which the agent has held back."""

    paths: list[str]


class MemoryKills(Reply):
    count: int


class CountMemoryKills(Request[MemoryKills]):
    """The processes that the kernel has killed for want of memory, in a node that has a cgroup of its own."""


class DiskState(Reply):
    is_full: bool


class SendFiles(Request[DiskState]):
    """Lists the files that the run wrote, with the contents of those that match `stored`."""

    stored: str
    largest: int
    folders: list[str]
    """Where to look, if the run was not watched."""


class NodeState(Reply):
    is_as_new: bool


class Reset(Request[NodeState]):
    """Undoes a run that is over."""


KINDS = kinds_in(list(globals().values()), Request)
REPLIES = kinds_in(list(globals().values()), Reply)
