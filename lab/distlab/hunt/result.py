"""What a hunt found, what it covered and what it did not."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from distlab.history.result import Finding, Verdict
from distlab.hunt.sighting import Sighting
from distlab.trials.causes import Cause, cause_of
from distlab.trials.trial import ONE_RANK, Trial


@dataclass
class Failure:
    """One bug, on the smallest trial that was seen to show it."""

    findings: list[Finding]
    """The one that was shrunk, then those that come with it."""
    trial: Trial
    sighting: Sighting
    causes: set[Cause]
    shown: int = 1
    runs: int = 1
    """Of this trial, warm and cold."""
    is_confirmed: bool = False
    """It showed from a cold start."""
    is_smallest: bool = False
    """The shrinker got to its end."""
    file: Path | None = None

    @property
    def cause(self) -> Cause:
        return cause_of(self.findings[0])

    @property
    def is_settled(self) -> bool:
        return self.is_confirmed and self.shown == self.runs

    @property
    def is_plain(self) -> bool:
        """It needs no cluster."""
        return self.trial == Trial(ONE_RANK)


@dataclass
class HuntResult:
    failures: list[Failure] = field(default_factory=list)
    covered: dict[Trial, Sighting] = field(default_factory=dict)
    """The first run of each trial of the search that came to a verdict."""
    not_covered: list[tuple[str, str]] = field(default_factory=list)
    """What, and why not."""
    notes: list[str] = field(default_factory=list)
    reason: str | None = None
    """Why the search could not test the job, if it could not."""
    runs: int = 0
    seconds: float = 0
    interrupted: bool = False
    beyond_budget: int = 0
    """How many trials the budget left no room for."""

    @property
    def verdict(self) -> Verdict:
        if any(each.is_confirmed for each in self.failures):
            return "fail"
        return "unknown" if self.failures or self.reason or self.interrupted else "pass"
