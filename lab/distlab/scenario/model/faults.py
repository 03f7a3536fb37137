"""Faults: what happens once during a run, and the triggers that say when."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from distlab.scenario.model.parts import Part, Regex, Seconds, Text
from distlab.scenario.model.problems import Problem, brief


class Trigger(Part):
    """A moment in a job. Exactly one of `output`, `file`, `after` and `step` is set."""

    output: Regex | None = None
    rank: int | None = Field(None, ge=0)
    file: Text | None = None
    after: Seconds | None = None
    step: int | None = Field(None, ge=1)
    job: str | None = None

    @model_validator(mode="after")
    def _is_one_moment(self) -> Trigger:
        self._require_one_of("output", "file", "after", "step")
        if self.rank is not None and self.output is None and self.step is None:
            raise Problem("says whose output or steps to watch, so it needs `output` or `step`", "rank")
        return self

    def describe(self) -> str:
        if self.step is not None:
            return f"{'every rank' if self.rank is None else f'rank {self.rank}'} has taken optimizer step {self.step}"
        if self.output is not None:
            return f"{'a rank' if self.rank is None else f'rank {self.rank}'} prints {self.output!r}"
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


FAULT_KINDS = ("kill", "pause", "restart", "partition", "loss", "delay", "bandwidth", "disk-full")
