"""The settings of `resume`, and its kinds of finding."""

from __future__ import annotations

from typing import Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from distlab.scenario.model import limits
from distlab.scenario.model.commands import Command
from distlab.scenario.model.declarations import FindingKind
from distlab.scenario.model.faults import SignalName
from distlab.scenario.model.parts import Part

RESUME_MISMATCH = FindingKind("resume-mismatch", "a restarted job does not go on as the uninterrupted one did")
NOT_RESUMED = FindingKind("not-resumed", "a restarted job started over")
TORN_CHECKPOINT = FindingKind(
    "torn-checkpoint", "killed while saving, a job then failed, or lost a checkpoint that had been whole"
)


class Experiment(Part):
    """What the probe does in a run that the check asked for."""

    detail: Literal["digests", "sums"]
    settle_at: list[int] = Field(default_factory=list)
    """The steps after which a save in another thread gets the time to finish."""


class ResumeSettings(Part):
    command: Command | None = None
    """The command that resumes, if it is another."""
    nodes: int | None = Field(None, ge=1, le=limits.NODES)
    """Another number of nodes to resume on."""
    signal: SignalName | None = None
    """The warning that the job gets before it is killed."""
    experiment: SkipJsonSchema[Experiment | None] = None
