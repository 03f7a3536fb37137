"""What a check hands back, before `accept` and `expect` are applied."""

from __future__ import annotations

from dataclasses import dataclass, field

from distlab.history.result import Comparison, Finding, Note


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    absences: list[Finding] = field(default_factory=list)
    """Findings that a dump or a metric is not there. If a job failed, they are its consequences."""
    notes: list[Note] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """Why the check could not tell, and what to do."""
    summary: str | None = None
    """What was checked, shown if it passes."""
    comparisons: list[Comparison] = field(default_factory=list)
