"""The fixed words that messages hold. Stored runs have them, so none may be renamed."""

from typing import Any, Literal, TypedDict

Role = Literal["rank", "starter", "launcher", "worker"]
"""A starter starts its own ranks. A worker, such as one of Ray's, has no rank."""
Ending = Literal["finished", "failed", "stalled", "timeout", "until", "stopped", "skipped"]
Change = Literal["overwrite", "create", "append", "update", "rename", "move", "remove", "mkdir", "rmdir"]
"""An overwrite is a truncating open, a create is exclusive, and an update is in place.
A rename is onto the path, and a move is away from it."""
Look = Literal["open", "hold", "list", "test"]
"""A file that is held was mapped or opened for update, so it may be read at any later time."""
StaleWhat = Literal["missing", "nearly-missing", "present", "replaced", "size", "times", "contents", "unsent", "handle"]
"""A name that is missing, present or another file's; attributes; what an open file holds; or an error.
A name that is nearly missing was found, and a real client might as well not have found it."""
Way = Literal["sent", "received", "unseen"]
"""From an unseen exchange on, the process may talk to others in ways that the probe does not report."""
DialOutcome = Literal["connected", "refused", "no-answer", "no-route"]
Sighting = Literal["exit", "logged", "call", "lookup"]
"""An exception was being handled as the process quit, had its traceback formatted,
or came out of a call of a process group or the look-up of a name."""
GpuMode = Literal["none", "simulated", "real"]
LossCause = Literal["limit", "overflow", "unsendable", "malformed", "probe-failed", "unavailable"]

Cargo = Literal["gradients", "weights", "shards", "activations", "handover"]
"""Weights are averaged, and shards gathered for use.
A handover is a send, a receive or an all-to-all, as between the stages of a pipeline."""
Drawing = Literal["once", "independent", "unknown"]
"""A sampler hands each index out once a pass, or draws at random with no regard for other ranks."""
WeightsMoment = Literal["before", "after", "use", "settled"]
"""Before and after a step, at a call outside the training loop, and at the end of a Join or of the process's group."""
TensorRole = Literal["trained", "frozen", "table", "statistic", "norm"]
"""The last three are buffers: one such as a codebook, one that a rank may keep for itself, and a norm's own."""
Keeper = Literal["ddp", "added", "sharded", "none"]
"""What keeps a tensor's copies equal. An added one is in a module that DDP had wrapped without it."""

ReasonCode = Literal[
    "crashed",
    "evidence-lost",
    "fault-never-fired",
    "full-disk",
    "imported-twice",
    "interrupted",
    "job-failed",
    "lab-error",
    "missing-library",
    "never-connected",
    "never-started",
    "no-fuse",
    "no-gpu",
    "no-internet",
    "node-lost",
    "not-allowed",
    "not-installed",
    "not-mounted",
    "not-reached",
    "not-recorded",
    "not-simulated",
    "not-watched",
    "nothing-compared",
    "one-node",
    "other",
    "out-of-memory",
    "probe-failed",
    "slurm-unsupported",
    "ssh-unsupported",
    "unreadable",
    "unstable",
    "variant-failed",
    "variant-missing",
    "withheld",
]
"""Why a check is unknown. docs/reference/verdicts.md explains each."""


class _Role(TypedDict):
    role: Role


class Identity(_Role, total=False):
    """What a launcher says of a process that it starts: the fields of its `Identified` event."""

    rank: int | None
    local_rank: int | None
    world: int | None
    step: int
    is_script: bool
    replaces: str | None


class Transfers(TypedDict):
    """A process's sends, or its receives, of one type on one route of a group."""

    is_send: bool
    peer: int | None
    """Its place in the group, or None for a receive from any."""
    tag: int
    dtype: str
    count: int
    stack: list[list[Any]]
    """That of the last."""
