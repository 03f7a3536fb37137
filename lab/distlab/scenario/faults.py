"""Faults: what happens once during a run, and the triggers that say when."""

from __future__ import annotations

from pydantic import Field

from distlab.scenario.base import Part, Regex, Seconds


class Trigger(Part):
    """A moment in a job. Exactly one of `output`, `file` and `after` is set."""

    output: Regex | None = None
    rank: int | None = Field(None, ge=0)
    file: str | None = None
    after: Seconds | None = None
    job: str | None = None

    def describe(self) -> str:
        if self.output is not None:
            return f"{'a rank' if self.rank is None else f'rank {self.rank}'} prints {self.output!r}"
        return f"{self.file} appears" if self.file is not None else f"{self.after:g} s have passed"


class Target(Part):
    """A rank with its descendants, or a whole node. Exactly one of the two is set."""

    rank: int | None = Field(None, ge=0)
    node: str | None = None
    job: str | None = None


class OnNode(Part):
    node: str | None = None
    """None means the last node."""


class Loss(OnNode):
    percent: float = Field(10, ge=0, le=100)


class Delay(OnNode):
    ms: float = Field(50, ge=0)


class Bandwidth(OnNode):
    mbit: float = Field(10, gt=0)


class Fault(Part):
    """Exactly one of the fields named in FAULT_KINDS is set."""

    kill: Target | None = None
    pause: Target | None = None
    restart: OnNode | None = None
    partition: list[list[str]] | None = None
    loss: Loss | None = None
    delay: Delay | None = None
    bandwidth: Bandwidth | None = None
    disk_full: OnNode | None = Field(None, alias="disk-full")
    when: Trigger = Field(default_factory=lambda: Trigger(after=0))
    heal_after: Seconds | None = Field(None, alias="for")

    @property
    def kind(self) -> str:
        return next(kind for kind in FAULT_KINDS if getattr(self, kind.replace("-", "_")) is not None)


FAULT_KINDS = ("kill", "pause", "restart", "partition", "loss", "delay", "bandwidth", "disk-full")
