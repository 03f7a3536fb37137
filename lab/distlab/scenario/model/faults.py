"""Faults: what happens once during a run, and the triggers that say when."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from distlab.scenario.model.commands import Command
from distlab.scenario.model.parts import Part, Regex, Seconds, Text
from distlab.scenario.model.problems import Problem, brief, unknown

SIGNALS = ("TERM", "USR1", "USR2", "INT", "HUP", "QUIT", "ALRM", "URG", "XCPU", "CONT", "KILL")
_SIGNAL_NUMBERS = {
    "1": "HUP",
    "2": "INT",
    "3": "QUIT",
    "9": "KILL",
    "10": "USR1",
    "12": "USR2",
    "14": "ALRM",
    "15": "TERM",
}


class Trigger(Part):
    """A moment in a job. Exactly one of `output`, `file`, `after`, `step` and `writing` is set."""

    output: Regex | None = None
    rank: int | None = Field(None, ge=0)
    file: Text | None = None
    after: Seconds | None = None
    step: int | None = Field(None, ge=1)
    writing: Text | None = None
    count: int = Field(1, ge=1)
    """For `writing`: which of a rank's saves of a matching file."""
    part: float = Field(0.5, ge=0, le=1)
    """For `writing`: how much of the file is written. At 0 it has yet to be opened, or renamed into place."""
    job: str | None = None

    @model_validator(mode="after")
    def _is_one_moment(self) -> Trigger:
        self._require_one_of("output", "file", "after", "step", "writing")
        if self.rank is not None and (self.file is not None or self.after is not None):
            raise Problem(
                "says whose output, steps or saves to watch, so it needs `output`, `step` or `writing`", "rank"
            )
        for key in ("count", "part") if self.writing is None else ():
            if getattr(self, key) != Trigger.model_fields[key].default:
                raise Problem("says which moment of a save is meant, so it needs `writing`", key)
        return self

    def describe(self) -> str:
        if self.step is not None:
            return f"{'every rank' if self.rank is None else f'rank {self.rank}'} has taken optimizer step {self.step}"
        who = "a rank" if self.rank is None else f"rank {self.rank}"
        if self.writing is not None:
            return f"{who} saves {self.writing}{f' {self.count} times' * (self.count > 1)}"
        if self.output is not None:
            return f"{who} prints {self.output!r}"
        return f"{self.file} appears" if self.file is not None else f"{self.after:g} s have passed"


def _bare_regex(given: object) -> object:
    return {"output": given} if isinstance(given, str) else given


Until = Annotated[Trigger, BeforeValidator(_bare_regex)]
"""A trigger, which a file may spell as the bare pattern of its `output`."""


class Target(Part):
    """A rank with its descendants, or a whole node. Exactly one of the two is set."""

    rank: int | None = Field(None, ge=0)
    node: str | None = None
    job: str | None = None

    @model_validator(mode="after")
    def _is_one_target(self) -> Target:
        self._require_one_of("rank", "node")
        return self


class OnNode(Part):
    node: str | None = None
    """None means the last node."""


class Loss(OnNode):
    percent: float = Field(10, ge=0, le=100)


class Delay(OnNode):
    ms: float = Field(50, ge=0, allow_inf_nan=False)


class Bandwidth(OnNode):
    mbit: float = Field(10, gt=0, allow_inf_nan=False)


def read_signal(given: object) -> str:
    """TERM, for any of SIGTERM, term and 15."""
    name = str(given).strip().upper().removeprefix("SIG")
    if (name := _SIGNAL_NUMBERS.get(name, name)) not in SIGNALS:
        raise Problem(unknown("signal", name, SIGNALS))
    return name


SignalName = Annotated[str, BeforeValidator(read_signal)]


class Preempt(Part):
    """A warning signal, SIGKILL after the grace, and then the job again on the same disks."""

    signal: SignalName | None = None
    """None means a batch script's `--signal`, or else TERM."""
    grace: Seconds | None = None
    """None means the seconds of a batch script's `--signal`, or else 30."""
    job: str | None = None
    command: Command | None = None
    """What starts afterwards, if it is another command."""
    nodes: int | None = Field(None, ge=1)
    """How many nodes it then has: its own first, and then the cluster's others."""


class Fault(Part):
    """Exactly one of the fields named in FAULT_KINDS is set."""

    kill: Target | None = None
    pause: Target | None = None
    restart: OnNode | None = None
    preempt: Preempt | None = None
    partition: list[list[str]] | None = None
    loss: Loss | None = None
    delay: Delay | None = None
    bandwidth: Bandwidth | None = None
    disk_full: OnNode | None = Field(None, alias="disk-full")
    when: Trigger = Field(default_factory=lambda: Trigger(after=0))
    heal_after: Seconds | None = Field(None, alias="for")

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_kinds(cls, given: Any) -> Any:
        """`disk-full`, or `disk-full:` with nothing after it, takes the defaults."""
        if isinstance(given, str):
            given = {given: None}
        if isinstance(given, dict) and all(given.get(kind) is None for kind in (*FAULT_KINDS, "disk_full")):
            return given | {kind: {} for kind in FAULT_KINDS if kind in given and kind != "partition"}
        return given

    @model_validator(mode="after")
    def _is_one_fault(self) -> Fault:
        self._require_one_of(*FAULT_KINDS)
        if self.preempt is not None and self.heal_after is not None:
            raise Problem("a preempted job starts again as soon as it has ended; for the warning, set `grace`", "for")
        if self.partition is not None:
            if len(self.partition) < 2 or not all(self.partition):
                raise Problem("needs two or more groups of nodes, as in [[node0], [node1]]", "partition")
            seen: set[str] = set()
            for index, group in enumerate(self.partition):
                if twice := seen.intersection(group):
                    raise Problem(f"{brief(min(twice))} is in two groups", "partition", index)
                seen.update(group)
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in FAULT_KINDS if getattr(self, kind.replace("-", "_")) is not None)


FAULT_KINDS = ("kill", "pause", "restart", "preempt", "partition", "loss", "delay", "bandwidth", "disk-full")
