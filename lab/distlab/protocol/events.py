"""The events of a history, one JSON object per line of `history.jsonl`.

`time` is seconds since the run began, on the one monotonic clock that all nodes share. A `process`
is an id such as "node1:7" that is never reused. Paths are absolute, as the node saw them. A stack
is a list of `[file, line, function]`, outermost first. Stored runs must stay readable: a field may
be added with a default, and none may be removed or renamed.
"""

from __future__ import annotations

from distlab.protocol.message import Message, kinds_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from distlab.protocol.codes import (
        Change,
        DialOutcome,
        Ending,
        GpuMode,
        Look,
        LossCause,
        ReasonCode,
        Role,
        Sighting,
        StaleWhat,
        Transfers,
        Way,
    )

Frame = list["Any"]
Stack = list[Frame]
Stop = list["Any"]
"""A `raise`, an `assert` or an exit, as `[file, first line, last line, texts]`.
An exit leaves no stack, and is known by the texts that it prints. For the other two they are None."""
Lines = list["Any"]
"""`[file, first line, last line]`."""
CallForm = list["Any"]
"""A way to call a collective, as `[number, operation, shapes, dtypes, options, number of its stack]`."""


class Event(Message):
    time: float = 0.0


class ProcessEvent(Event):
    """Something that one process did. `History.actor` turns the process into a rank."""

    process: str = ""
    """The agent fills this in for a probe's events."""

    @property
    def node(self) -> str:
        return self.process.partition(":")[0]


# The run and its jobs.


class RunStarted(Event):
    """The first line of a history. It describes the cluster."""

    started_at: str = ""
    runtime: str
    seed: int
    project: str
    home: str
    addresses: dict[str, str] = {}
    second_addresses: dict[str, str] = {}
    """Under `dual-stack`: the IPv6 address of each node that has both."""
    dead_addresses: dict[str, str] = {}
    """Under `second-nic`: each node's address that reaches no peer."""
    machines: dict[str, str] = {}
    """The machine that each node was on, where the runtime has several."""
    shared: list[str] = []
    private: list[str] = []
    gpus: GpuMode = "none"
    warm: bool = False
    watched: bool = True
    libraries: list[str] = []
    """Folders whose Python files are not the user's own code."""
    fingerprint: str = ""
    """A digest of the project's files, by which a replay tells that they have changed."""
    recorded: list[str] | None = None
    """The kinds of event that this run could record, by their stored names. None in a run of the first release."""
    checks: list[str] = []
    """The checks that were on. The first release did not say."""
    variant: str | None = None
    """Its name, if a check asked for this run in order to compare another with it."""


class RunEnded(Event):
    """The last line of a history. One without it was cut short."""


class ClockMoved(Event):
    """A node's clock has drifted. The times of events allow for that, and those in bulk data do not."""

    on: str
    """The node."""
    start: float
    """From when, before any correction."""
    correction: float
    """The seconds that are added to its times from then on."""


class JobStarted(Event):
    """The lab began to launch a job."""

    job: str
    ranks: dict[str, list[int]]
    """The ranks planned on each node."""


class JobReady(Event):
    """A job met its `ready` condition, so the jobs that wait for it may start."""

    job: str


class JobEnded(Event):
    """The lab's decision that a job is over. Processes that end later were stopped by the lab."""

    job: str
    how: Ending

    @property
    def has_succeeded(self) -> bool:
        return self.how == "finished" or self.was_stopped

    @property
    def was_stopped(self) -> bool:
        """The lab ended it on purpose, at a moment that the job did not choose."""
        return self.how in ("until", "stopped")

    @property
    def has_failed(self) -> bool:
        return self.how == "failed" or self.is_stuck

    @property
    def is_stuck(self) -> bool:
        return self.how in ("stalled", "timeout")


class UntilReached(Event):
    """How far a job had got when the lab stopped it for its `until`."""

    job: str
    set_off_by: str | None = None
    """The process that printed the line or wrote the file."""
    text: str = ""
    """That line, or the file's path."""
    behind: list[int] = []
    """The ranks that had not got as far when the lab gave up waiting."""
    waited_s: float = 0.0
    finished: list[int] = []
    """For a step: the ranks that had run to their end in fewer."""


class VariantRun(Event):
    """The lab made another run, because a check asked for it."""

    check: str
    name: str


class LabTrouble(Event):
    """The lab could not do part of its work, so the named check cannot pass."""

    reason: str
    check: str = "run"
    """Trouble with `run` concerns every check."""
    code: ReasonCode = "lab-error"


class EvidenceLost(Event):
    """Something happened that is not in the history. The checks that need such evidence are unknown."""

    evidence: list[str]
    """The stored names of the kinds of event that are incomplete, or "output" or "bulk-data"."""
    cause: LossCause
    detail: str
    probe: str | None = None
    process: str | None = None


class Remark(Event):
    """Something that the lab chose or noticed, shown as a note."""

    kind: str
    message: str
    job: str | None = None
    code: ReasonCode | None = None
    """Set if it is about a gap of the lab's, which excuses a failure that it causes."""


class FaultFired(Event):
    """One of the scenario's faults began. `index` is its place in their list."""

    index: int
    kind: str
    target: str
    effect: str
    processes: list[str] = []
    """Those that it killed or paused."""


class BatchLaunch(Event):
    """The lab's Slurm starts a batch job's script, or one of its steps."""

    job: str
    batch_job: str
    """As Slurm shows it, such as "1002" or "1001_3"."""
    launch: int
    step: int | None
    """Slurm's number for it. None for the script."""
    caller: str | None
    """The process that ran `srun` or `sbatch`. None if the scenario's command is the script."""


class BatchLaunchesStopped(Event):
    """A job's own `scancel` or `scontrol requeue` ends these launches, so their status from now on is no failure."""

    job: str
    launches: list[int]


class Preempted(Event):
    """Every process of a preempted job has ended. The `FaultFired` with the same index marks the signal."""

    job: str
    index: int
    signal: str
    """Such as "TERM". It is "KILL" if there was no warning."""
    signalled_at: float
    grace_s: float
    attempt: int
    """The attempt that follows. Each process of the job that starts after this event has that one, or a later one."""
    ranks: dict[str, list[int]] = {}
    """The ranks planned on each node from now on. There are none if the job is not requeued."""
    handlers: list[str] = []
    """The processes that got the warning and had a handler for it."""
    outlasted: list[str] = []
    """Those of them that still ran when the grace was over, with the ranks of a batch script that alone was warned.
    Each has a `Snapshot`, if it runs Python."""
    unfinished: dict[str, list[str]] = {}
    """By process: the files that it opened after the warning and was still writing when the grace was over."""
    was_requested: bool = False
    """The job ran `scontrol requeue` during the grace."""
    spared: list[str] = []
    """Processes that went on, such as the command that submitted the preempted batch job."""


class SaveHeld(ProcessEvent):
    """The trigger `writing` stopped a thread in a save."""

    path: str
    """The file that matches. For a save by renaming, it is the new name."""
    count: int = 1
    part: float = 0.5
    origin: str | None = None
    """For a save by renaming: the temporary file or folder."""
    size: int = 0
    """The bytes of the whole file, or 0 if it has yet to be opened."""
    written: int = 0
    """How many of them are on the disk."""
    watch: int = 0
    """Tells a run's triggers apart."""
    is_main_thread: bool = True
    stack: Stack = []


class FaultMissed(Event):
    """Some ranks reached the step that a fault waited for, and the lab had to let them go on without it."""

    index: int
    why: str


class FaultHealed(Event):
    """A fault that lasts for a time has ended."""

    index: int
    kind: str
    effect: str


# Processes.


class Spawned(ProcessEvent):
    """A process of a job was started or forked."""

    job: str
    parent: str | None = None
    pid: int = 0
    argv: list[str] = []


class Executed(ProcessEvent):
    """A process replaced its program, with `exec`."""

    argv: list[str]


class Identified(ProcessEvent):
    """What a launcher made of a process. Descendants inherit it."""

    role: Role
    rank: int | None = None
    """For a starter, the lowest rank planned on its node."""
    local_rank: int | None = None
    world: int | None = None
    """The size that the launcher gave the job, if the launcher sizes it."""
    step: int = 0
    """Its launch, which Slurm calls a step: it counts the `srun` calls of a batch script."""
    is_script: bool = False
    """It is a batch script. What its shell prints, which may be every rank's lines, is the launcher's output."""
    replaces: str | None = None
    """The process that its launcher started it in the place of, as when a pod is restarted."""
    is_guess: bool = False
    """It is a Python program behind `ssh` that was told no rank, and so is taken for its node's first."""


class LoggedIn(ProcessEvent):
    """A process is the far end of a call of `ssh`, and counts as a child of its caller."""

    caller: str
    left_behind: list[str] = []
    """The names of the variables that the caller had and the session has not."""


class Probed(ProcessEvent):
    """These probes were installed in a Python process. Its forks have them too."""

    probes: list[str]


class Labelled(ProcessEvent):
    """From now on a worker runs this task or actor, such as "Ray task prepare"."""

    label: str


class Raised(ProcessEvent):
    """An exception that reached the top of a process."""

    type: str
    message: str
    stack: Stack = []
    causes: list[str] = []
    """The exceptions chained behind it, as "Type: message"."""
    filename: str | None = None
    fatal: bool = True
    """False if the process lives on, as after an exception in a thread or in a Ray task."""
    raised_in: list[str | None] = []
    """For it and each of its causes: the file whose `raise` or `assert` made it, or None if native code did."""
    decided_by: list[Lines] | None = None
    """If the job's own statement made it: the lines that decide whether that is reached. None if they are unknown."""
    thread: str | None = None
    """The name of the thread that it ended."""
    bare_address: str | None = None
    """A node's IPv6 address and a port with only a colon between them, if one of its frames held that."""
    is_daemon: bool = False


class Caught(Raised):
    """An exception that was seen on its way, and need not have ended anything. Floods of them are thinned out."""

    how: Sighting
    fatal: bool = False
    waited_s: float = 0.0
    """For a call: how long it had waited."""


class Quitting(ProcessEvent):
    """A process called `sys.exit` or the like, with a status that is not 0."""

    status: int
    message: str = ""
    stack: Stack = []
    decided_by: list[Lines] | None = None


class HandlerSet(ProcessEvent):
    """A process chose what happens on a signal. Only a run with a preemption records this."""

    signal: int
    file: str | None = None
    function: str | None = None
    """None if it is no Python function, as for the default."""
    stack: Stack = []


class Finishing(ProcessEvent):
    """A member of a process group has run its program to the end, and Python is shutting down."""


class Exited(ProcessEvent):
    """A process ended."""

    status: int | None
    """Negative for a signal, and None where the lab could not see it."""
    signalled_by: str | None = None
    """The process that sent it a terminating signal, or "lab"."""
    last_output: list[str] = []


class Snapshot(ProcessEvent):
    """Where a process was when its job stalled, timed out or was stopped."""

    stack: Stack = []
    call: str | None = None
    """The `torch.distributed` call in which it waited, if any."""
    handling: str | None = None
    """The exception that it was handling, as "Type: message"."""
    handling_stack: Stack = []


class GpuWanted(ProcessEvent):
    """A process asked for CUDA on a node that has no GPU, real or simulated."""

    call: str
    stack: Stack = []
    stops: list[Stop] = []
    """Where the job gives up if the answer is no."""
    may_stop_elsewhere: bool = True
    """The probe could not follow the answer to its end."""


class NotSimulated(ProcessEvent):
    """A process used a CUDA feature that simulated GPUs do not imitate."""

    feature: str
    stack: Stack = []

    @property
    def refusal(self) -> str:
        """The message of the exception that the job gets."""
        return f"distlab's simulated GPUs do not imitate {self.feature}"


class SavedFromGpu(ProcessEvent):
    """`torch.save` wrote a file that holds tensors of a simulated GPU."""

    fingerprint: str
    gpu: int


class LoadedUnmapped(ProcessEvent):
    """A process that sees several simulated GPUs called `torch.load` with no `map_location`."""

    fingerprint: str
    own_gpu: int
    stored_gpu: int | None = None
    """If the file names one, as it does when a real GPU saved it."""
    stack: Stack = []


class UnknownVersion(ProcessEvent):
    """A process imported a release of torch or Ray outside those that the lab knows."""

    library: str
    version: str
    known: str
    is_older: bool = False


# Process groups.


class Rendezvous(ProcessEvent):
    """A process began to open a TCP store."""

    host: str
    port: int
    server: bool = False
    stack: Stack = []


class Joining(ProcessEvent):
    """A process began to join the default group."""

    rank: int
    world: int
    local_rank: int | None = None
    stack: Stack = []


class Joined(ProcessEvent):
    """A process has joined the default process group."""

    rank: int
    world: int
    backend: str = ""


class GroupFormed(ProcessEvent):
    """A group was made, the default one included. Its first member says so."""

    group: str
    """Its name, as collectives give it."""
    ranks: list[int]


class GroupEntered(ProcessEvent):
    """A process became a member of a group. Every member says so."""

    membership: int
    """Counts this process's groups, from 1."""
    group: str
    ranks: list[int]
    place: int
    """Its own index among the ranks."""
    backend: str = ""
    store: str = ""
    """The port or the file through which the members met."""


class GroupLeft(ProcessEvent):
    """A process has reported all its calls in a group, as it destroyed that or exited. A later one replaces it."""

    membership: int
    is_whole: bool = True
    """False if its last calls may be among those that the flight recorder forgot."""
    transfers: list[Transfers] = []


class Collective(ProcessEvent):
    """One of a process's first calls. `history/collectives.py` reads these and the folded ones alike."""

    group: str
    sequence: int
    operation: str
    shapes: list[list[int]] = []
    dtypes: list[str] = []
    stack: Stack = []
    membership: int = 0
    """That of its `GroupEntered`, or 0 if there is none. It is negative for a call that NCCL counted."""
    options: str = ""
    """Its reduce op and root, as in "MAX, root 2", if it was called from Python."""


class CollectivesFolded(ProcessEvent):
    """Many calls in one group. Its time is that of the first. Stacks and forms are numbered within the process."""

    group: str
    membership: int
    count: int
    new_stacks: list[list[Any]] = []
    """`[number, stack]` for those that no earlier event described."""
    new_forms: list[CallForm] = []
    forms: str
    """This and the next two hold a number for each call, as `packing.py` writes them."""
    sequences: str
    microseconds: str


class CallsReported(ProcessEvent):
    """A process that raised, or was asked, has got all its calls so far into the history. A signal can come first."""


class Exchanged(ProcessEvent):
    """A process is about to send something, or has received something, other than in a collective."""

    channel: str
    """Both sides give it the same name."""
    way: Way


# Files.


class FileChanged(ProcessEvent):
    """Its path has no link in it, unless the link itself was changed."""

    path: str
    how: Change
    existed: bool = False
    size: int = 0
    """What the file held before this change, or for a rename, what it holds after."""
    failed: bool = False
    """For a removal: the file was gone already."""
    ranges: list[list[int]] = []
    """For an update: the `[start, end)` bytes that were seen written."""
    locks: list[str] = []
    """The files that the process, or a parent within its rank, had locked against other writers."""
    origin: str | None = None
    """Where a renamed file came from, or the file to which a hard link was made."""
    is_partly_seen: bool = False
    """For an update: the file was still open when the agent stopped following it, so `ranges` may lack some."""
    has_read: bool = False
    """For an update: the process had read from the file since it opened it."""
    replaces_data: bool = False
    """For an update: those bytes were known to hold more than a filler such as zeros."""
    thread: int = 0
    """The kernel's id of the thread that made it, or 0 for a main thread."""
    stack: Stack = []


class FileAltered(FileChanged):
    """Bytes changed, by a write that was not seen, while a process had the file open for update.

    Its time is when the file was opened. With no `ranges`, the file was too large to compare.
    """

    open_for: float = 0.0


class FileLocked(ProcessEvent):
    """A process got a lock on a whole file, or is known to have let it go."""

    path: str
    is_released: bool = False


class FileRead(ProcessEvent):
    """A process opened, listed or missed a path that the run changed on some node. Links are resolved.

    Looks from one line that saw the same are one event, at the time of the last.
    """

    path: str
    found: bool
    how: Look = "open"
    size: int | None = None
    pattern: str | None = None
    """For a listing: the glob that it served."""
    count: int = 1
    busy_threads: list[int] = []
    """The process's other side threads that were at work just then, and not waiting to be given some."""
    stack: Stack = []


class FileSeen(FileRead):
    """A test such as `exists` found the path. That reads nothing, though a rank may have waited for it."""


class StaleAnswer(ProcessEvent):
    """Under the condition `nfs`, a process was told something about a shared file that was no longer so."""

    path: str
    what: StaleWhat
    cached_for: float
    """How long before this the node had learnt it. For `unsent`, how long the writer's node had held its writes."""
    changed_ago: float | None = None
    """How long before this the contents or attributes changed, where that is what the answer lacked."""
    is_an_open: bool = False
    stack: Stack = []


class CaughtUp(ProcessEvent):
    """A process got the truth about a path, after a stale answer about it."""

    path: str
    stack: Stack = []


class AppendsLost(ProcessEvent):
    """Under the condition `nfs`, what a process had appended was written over what another node had."""

    path: str
    size: int


class LockGivenTwice(ProcessEvent):
    """Under `nfs` with local locks, a process got a lock that another node's held."""

    path: str
    stack: Stack = []


class Linked(Event):
    """A symbolic link that a write went through, or that lies in a check's pattern."""

    link: str
    target: str


class FileKept(Event):
    """A file that the run wrote, as it was at the end."""

    disk: str
    """A node's name, or "shared"."""
    path: str
    size: int
    stored: str | None = None
    """Its place in the run folder, or None if it is only listed."""


class NotMounted(Event):
    """A failed process named a path that the caller has and the nodes were not given. Newer runs have `Withheld`."""

    path: str
    mount: str
    """The folder to pass to `--mount`."""


class Missed(ProcessEvent):
    """A process looked in vain for a program, or for a variable that the caller has or `ssh` left behind."""

    what: str
    """Either "variable" or "program"."""
    name: str
    stack: Stack = []


class Unforwarded(ProcessEvent):
    """A process failed for want of a variable that `ssh` had left behind."""

    name: str


class LookedIn(ProcessEvent):
    """Where a process that raised an exception, or added to its import path, looked for files and modules."""

    cwd: str
    import_path: list[str] = []


class Withheld(ProcessEvent):
    """A process failed for want of something that the caller has and the nodes were not given."""

    thing: str
    cure: str
    code: ReasonCode = "withheld"


# Ports and names.


class Bound(ProcessEvent):
    """A process bound a socket to a port, or tried to."""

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
    stack: Stack = []


class Listened(ProcessEvent):
    """A process began to listen on a TCP port."""

    address: str
    port: int
    requested: int
    stack: Stack = []


class Dialled(ProcessEvent):
    """A TCP connection attempt. Repeats with one outcome are recorded at most once a second."""

    address: str
    port: int
    outcome: DialOutcome
    stack: Stack = []


class ConnectionBroke(ProcessEvent):
    """A write to a network socket failed with EPIPE. Writes to a broken pipe are not recorded."""


class LookupFailed(ProcessEvent):
    """A process looked up a host name, and got no address."""

    name: str


class Ipv4Sought(ProcessEvent):
    """A process asked for the IPv4 address of a node that has only IPv6."""

    name: str


class Blocked(Event):
    """A condition or a fault dropped the first packet of a connection."""

    source: str
    destination: str
    port: int
    cause: str


class StillListening(ProcessEvent):
    """A port that stayed open well after its job had ended by itself."""

    address: str
    port: int


# Metrics.


class Recorded(ProcessEvent):
    """A call of `distlab.record`."""

    name: str
    value: float
    weight: float | None = None
    step: int | None = None
    stack: Stack = []


class Reading(Event):
    """What one metric source held for one rank once the jobs had ended."""

    source: str
    job: str
    rank: int
    run: str = "main"
    """Always "main" now. The first release also kept its single-process runs' readings here, under their names."""
    status: str = "ok"
    detail: str = ""
    node: str | None = None
    path: str | None = None
    samples: list[dict[str, Any]] = []
    blanks: list[dict[str, Any]] = []
    """Empty cells and nulls that may stand for NaN."""
    near_misses: list[str] = []
    """Values that `where` refused only for their case or spaces."""
    lenient_samples: list[dict[str, Any]] = []
    """If there are any such: the samples with their rows let in."""


# Bulk data.


class DataStored(ProcessEvent):
    """A process began to send bulk data under a name. The bytes are in a file of the run folder."""

    name: str
    file: str
    clock_lead: float | None = None
    """How far its node's monotonic clock, by which the bytes may give times, was ahead of the run's at the start."""


KINDS = {
    tag: kind for tag, kind in kinds_in(list(globals().values()), Event).items() if kind not in (Event, ProcessEvent)
}
