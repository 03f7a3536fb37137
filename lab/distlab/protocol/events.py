"""The events of a history, one JSON object per line of `history.jsonl`.

`time` is seconds since the run began, on the one monotonic clock that all nodes share. A `process`
is an id such as "node1:7" that is never reused. Paths are absolute, as the node saw them. A stack
is a list of `[file, line, function]`, outermost first. Stored runs must stay readable: a field may
be added with a default, and none may be removed or renamed.
"""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Any

Frame = list[Any]
Stack = list[Frame]


@dataclass(slots=True, kw_only=True)
class Event:
    time: float = 0.0


@dataclass(slots=True, kw_only=True)
class ProcessEvent(Event):
    """Something that one process did. `History.actor` turns the process into a rank."""

    process: str

    @property
    def node(self) -> str:
        return self.process.partition(":")[0]


# The run and its jobs.


@dataclass(slots=True, kw_only=True)
class RunStarted(Event):
    started_at: str = ""
    runtime: str
    seed: int
    project: str
    home: str
    addresses: dict[str, str] = field(default_factory=dict)
    dead_addresses: dict[str, str] = field(default_factory=dict)
    """Under `second-nic`: each node's address that reaches no peer."""
    shared: list[str] = field(default_factory=list)
    private: list[str] = field(default_factory=list)
    gpus: str = "none"
    """"none", "simulated" or "real"."""
    warm: bool = False
    watched: bool = True
    libraries: list[str] = field(default_factory=list)
    """Folders whose Python files are not the user's own code."""
    fingerprint: str = ""
    """A digest of the project's files, by which a replay tells that they have changed."""


@dataclass(slots=True, kw_only=True)
class RunEnded(Event):
    """The last line of a history. One without it was cut short."""


@dataclass(slots=True, kw_only=True)
class JobStarted(Event):
    job: str
    ranks: dict[str, list[int]]
    """The ranks planned on each node."""


@dataclass(slots=True, kw_only=True)
class JobReady(Event):
    job: str


@dataclass(slots=True, kw_only=True)
class JobEnded(Event):
    """The lab's decision that a job is over. Processes that end later were stopped by the lab."""

    job: str
    how: str
    """"finished", "failed", "stalled", "timeout", "until", "stopped" or "skipped"."""


@dataclass(slots=True, kw_only=True)
class LabTrouble(Event):
    """The lab could not do part of its work, so the named check cannot pass."""

    reason: str
    check: str = "run"


@dataclass(slots=True, kw_only=True)
class Remark(Event):
    """Something that the lab chose or noticed, shown as a note."""

    kind: str
    message: str
    job: str | None = None


@dataclass(slots=True, kw_only=True)
class FaultFired(Event):
    index: int
    kind: str
    target: str
    effect: str
    processes: list[str] = field(default_factory=list)
    """Those that it killed or paused."""


@dataclass(slots=True, kw_only=True)
class FaultHealed(Event):
    index: int
    kind: str
    effect: str


# Processes.


@dataclass(slots=True, kw_only=True)
class Spawned(ProcessEvent):
    job: str
    parent: str | None = None
    pid: int = 0
    argv: list[str] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Executed(ProcessEvent):
    argv: list[str]


@dataclass(slots=True, kw_only=True)
class Identified(ProcessEvent):
    """What a launcher made of a process. Descendants inherit it."""

    role: str
    """"rank"; "starter", which starts its own ranks; "launcher"; or "worker", which has no rank."""
    rank: int | None = None
    """For a starter, the lowest rank planned on its node."""
    local_rank: int | None = None
    world: int | None = None
    """The size that the launcher gave the job, if the launcher sizes it."""
    step: int = 0
    """Counts the `srun` calls of a batch script. Each step has its own ranks and attempts."""
    is_script: bool = False
    """It is a batch script. What its shell prints, which may be every rank's lines, is the launcher's output."""


@dataclass(slots=True, kw_only=True)
class Labelled(ProcessEvent):
    """From now on a worker runs this task or actor, such as "Ray task prepare"."""

    label: str


@dataclass(slots=True, kw_only=True)
class Raised(ProcessEvent):
    """An exception that reached the top of a process."""

    type: str
    message: str
    stack: Stack = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    """The exceptions chained behind it, as "Type: message"."""
    filename: str | None = None
    fatal: bool = True
    """False if the process lives on, as after an exception in a thread or in a Ray task."""


@dataclass(slots=True, kw_only=True)
class Finishing(ProcessEvent):
    """A member of a process group has run its program to the end, and Python is shutting down."""


@dataclass(slots=True, kw_only=True)
class Exited(ProcessEvent):
    status: int | None
    """Negative for a signal, and None where the lab could not see it."""
    signalled_by: str | None = None
    """The process that sent it a terminating signal, or "lab"."""
    last_output: list[str] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Snapshot(ProcessEvent):
    """Where a process was when its job stalled, timed out or was stopped."""

    stack: Stack = field(default_factory=list)
    call: str | None = None
    """The `torch.distributed` call in which it waited, if any."""
    handling: str | None = None
    """The exception that it was handling, as "Type: message"."""
    handling_stack: Stack = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class GpuWanted(ProcessEvent):
    """A process asked for CUDA on a node that has no GPU, real or simulated."""

    call: str
    stack: Stack = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class NotSimulated(ProcessEvent):
    """A process used a CUDA feature that simulated GPUs do not imitate."""

    feature: str
    stack: Stack = field(default_factory=list)


# Process groups.


@dataclass(slots=True, kw_only=True)
class Rendezvous(ProcessEvent):
    """A process began to open a TCP store."""

    host: str
    port: int
    server: bool = False
    stack: Stack = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Joining(ProcessEvent):
    """A process began to join the default group."""

    rank: int
    world: int
    local_rank: int | None = None
    stack: Stack = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Joined(ProcessEvent):
    rank: int
    world: int
    backend: str = ""


@dataclass(slots=True, kw_only=True)
class Collective(ProcessEvent):
    group: str
    sequence: int
    operation: str
    shapes: list[list[int]] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    stack: Stack = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class ReplicaDigest(ProcessEvent):
    """Digests of a DDP model's parameters after an optimizer step, packed as `probe/replicas.py` describes."""

    model: int
    step: int
    digests: dict[str, str]
    final: bool = False
    stack: Stack = field(default_factory=list)


# Files.


@dataclass(slots=True, kw_only=True)
class FileChanged(ProcessEvent):
    path: str
    how: str
    """"overwrite" (a truncating open, or a link), "create" (exclusive), "append", "update" (in place),
    "rename" (onto the path), "move" (away from it), "remove", "mkdir" or "rmdir"."""
    existed: bool = False
    size: int = 0
    """The most that the file was seen to hold around this change."""
    failed: bool = False
    """For a removal: the file was gone already."""
    ranges: list[list[int]] = field(default_factory=list)
    """For an update: the `[start, end)` bytes that were seen written."""
    locks: list[str] = field(default_factory=list)
    """The files that the process held exclusive locks on."""
    origin: str | None = None
    """For a rename: where the file came from."""
    stack: Stack = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class FileLocked(ProcessEvent):
    path: str


@dataclass(slots=True, kw_only=True)
class FileRead(ProcessEvent):
    """The last time that a process opened or listed a path which the run changed on some node."""

    path: str
    found: bool
    stack: Stack = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class FileKept(Event):
    """A file that the run wrote, as it was at the end."""

    disk: str
    """A node's name, or "shared"."""
    path: str
    size: int
    stored: str | None = None
    """Its place in the run folder, or None if it is only listed."""


@dataclass(slots=True, kw_only=True)
class NotMounted(Event):
    """A failed process named a path that the caller has and the nodes were not given."""

    path: str
    mount: str
    """The folder to pass to `--mount`."""


# Ports and names.


@dataclass(slots=True, kw_only=True)
class Bound(ProcessEvent):
    address: str
    port: int
    requested: int
    """0 if the kernel was left to choose."""
    protocol: str = "tcp"
    error: str | None = None
    """The errno's name, such as "EADDRINUSE"."""
    holder: str | None = None
    """If the port was taken: a process, a condition's name, or "TIME_WAIT"."""
    probed_by: str | None = None
    """If the port was taken: a process that had found it free and let it go."""
    stack: Stack = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Listened(ProcessEvent):
    address: str
    port: int
    requested: int
    stack: Stack = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Dialled(ProcessEvent):
    """A TCP connection attempt. Repeats with one outcome are recorded at most once a second."""

    address: str
    port: int
    outcome: str
    """"connected", "refused", "no-answer" or "no-route"."""
    stack: Stack = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class LookupFailed(ProcessEvent):
    name: str


@dataclass(slots=True, kw_only=True)
class Blocked(Event):
    """A condition or a fault dropped the first packet of a connection."""

    source: str
    destination: str
    port: int
    cause: str


@dataclass(slots=True, kw_only=True)
class StillListening(ProcessEvent):
    """A port that stayed open well after its job had ended by itself."""

    address: str
    port: int


# Metrics.


@dataclass(slots=True, kw_only=True)
class Recorded(ProcessEvent):
    """A call of `distlab.record`."""

    name: str
    value: float
    weight: float | None = None
    step: int | None = None
    stack: Stack = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Reading(Event):
    """What one metric source held for one rank once the jobs had ended."""

    source: str
    job: str
    rank: int
    run: str = "main"
    """"main", or the name of a single-process reference run."""
    status: str = "ok"
    detail: str = ""
    node: str | None = None
    path: str | None = None
    samples: list[dict[str, Any]] = field(default_factory=list)


def _name_of(kind: type[Event]) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "-", kind.__name__).lower()


_KINDS: dict[str, type[Event]] = {
    _name_of(kind): kind for kind in list(globals().values()) if isinstance(kind, type) and issubclass(kind, Event)
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_FIELDS = {kind: tuple(each.name for each in dataclasses.fields(kind)) for kind in _KINDS.values()}


def to_record(event: Event) -> dict[str, Any]:
    kind = type(event)
    return {"event": _NAMES[kind], **{name: getattr(event, name) for name in _FIELDS[kind]}}


def from_record(record: dict[str, Any]) -> Event | None:
    """The event that a stored line holds, or None for a kind that a later release added."""
    kind = _KINDS.get(record["event"])
    return None if kind is None else kind(**{name: record[name] for name in _FIELDS[kind] if name in record})
