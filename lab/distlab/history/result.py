"""The verdict on a run, as `result.json` stores it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from distlab.protocol.codes import ReasonCode

Verdict = Literal["pass", "fail", "unknown"]
EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "unknown": 3}

FAILURE_KINDS = (
    "port-race",
    "port-in-use",
    "loopback-only",
    "rendezvous-mismatch",
    "unreachable",
    "missing-on-node",
    "unforwarded-variable",
    "left-early",
    "rank-failed",
    "hang",
    "timeout",
)
"""Why a job failed or stalled. It gets the first that applies."""
_CAUSES = ("world-mismatch", "read-race", "stale-view")
"""A failure in the same run most likely follows from these."""


class Reason(str):
    """Why a check is unknown, and what to do. People read the text, and programs the code."""

    code: ReasonCode

    def __new__(cls, code: ReasonCode, text: str) -> Reason:
        reason = super().__new__(cls, text)
        reason.code = code
        return reason


def code_of(reason: str) -> ReasonCode:
    return reason.code if isinstance(reason, Reason) else "other"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    order: list[Verdict] = ["pass", "unknown", "fail"]
    return max(verdicts, key=order.index, default="pass")


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True)

    def __getitem__(self, key: str) -> Any:
        """Lets a result be read like the JSON that it mirrors."""
        if key not in type(self).model_fields:
            raise KeyError(key)
        return getattr(self, key)


class Code(_Record):
    """The lines around a finding's source, as they were when the job ran, with secrets masked."""

    line: int
    """The number of the finding's own line."""
    first_line: int = 1
    """The number of the first of `lines`."""
    lines: list[str] = Field(default_factory=list)
    why_not_shown: str | None = None
    """Set if there are no lines because the file may not be the one that ran."""


class Call(_Record):
    """A frame of the user's code."""

    source: str
    function: str
    text: str | None = None
    """Its line, with secrets masked."""


class Finding(_Record):
    kind: str
    message: str
    """One sentence that names the culprit and what it did."""
    job: str | None = None
    ranks: list[int] = Field(default_factory=list)
    nodes: list[str] = Field(default_factory=list)
    path: str | None = None
    port: int | None = None
    expected: float | None = None
    actual: float | None = None
    source: str | None = None
    """The line of the user's code, as "train.py:41", relative to the project if it is in there."""
    evidence: list[str] = Field(default_factory=list)
    fix: str | None = None
    consequences: list[str] = Field(default_factory=list)
    time: float | None = None
    what: list[str] = Field(default_factory=list)
    """The parts that are wrong, in the fixed words of its kind."""
    runs: list[str] = Field(default_factory=list)
    """The variants in which the job did it. Empty if that was in the run itself."""
    needs: str | None = None
    """In an audit: the cluster on which it shows, if the user did not name that."""
    confirmed: bool = False
    """In an audit: it showed from a cold start."""
    code: Code | None = None
    """The lab adds this and `calls` once the run is judged. Neither tells one finding from another."""
    calls: list[Call] = Field(default_factory=list)
    """The calls that led to `source`, outermost first. The last is `source` itself."""

    @property
    def is_in_a_library(self) -> bool:
        return "-packages/" in (self.source or "")


class Note(_Record):
    kind: str
    message: str
    job: str | None = None
    ranks: list[int] = Field(default_factory=list)
    path: str | None = None
    port: int | None = None


class Comparison(_Record):
    """A published metric beside what it should be, point by point, for the report to plot."""

    label: str
    steps: list[Any] = Field(default_factory=list)
    actual: list[float | None] = Field(default_factory=list)
    expected: list[float | None] = Field(default_factory=list)
    """In both series, None stands for a value that is missing or not finite."""
    wrong: int | None = None
    """How many of the published values are outside the tolerance. An older release did not say."""


class SideBySideRow(_Record):
    label: str
    cells: list[str] = Field(default_factory=list)
    differs: bool = False


class SideBySide(_Record):
    """A table of the runs that a check compared, for the report to show."""

    title: str
    columns: list[str] = Field(default_factory=list)
    """A heading for each cell of a row, such as "uninterrupted" and "resumed"."""
    runs: list[str] = Field(default_factory=list)
    """The variant behind each column, or "" if there is none."""
    rows: list[SideBySideRow] = Field(default_factory=list)


class CheckResult(_Record):
    name: str
    verdict: Verdict
    findings: list[Finding] = Field(default_factory=list)
    reason: str | None = None
    """For an unknown check: why the lab could not tell, and what to do."""
    reason_codes: list[str] = Field(default_factory=list)
    """The same for programs, such as "no-gpu"."""
    summary: str | None = None
    """For a passing check: what was checked."""
    comparisons: list[Comparison] = Field(default_factory=list)
    side_by_side: list[SideBySide] = Field(default_factory=list)


class NotChecked(_Record):
    """A check that is on by default and had nothing to look at. It is no part of the verdict."""

    name: str
    reason: str


class ClusterTried(_Record):
    cluster: str
    verdict: Verdict
    run: str | None = None
    """Its variant. None for the scenario's own cluster."""
    failed: list[str] = Field(default_factory=list)
    """The checks that failed there."""
    left_out: list[str] = Field(default_factory=list)
    """The checks that the audit made elsewhere and not there. The verdict says nothing of them."""


class AuditRecord(_Record):
    clusters: list[ClusterTried] = Field(default_factory=list)
    scenario: str | None = None
    """The file in the run folder that repeats the audit."""


class Result(_Record):
    format: int = 1
    verdict: Verdict
    runtime: str | None = None
    seed: int | None = None
    warm: bool = False
    gpus: str = "none"
    checks: list[CheckResult] = Field(default_factory=list)
    not_checked: list[NotChecked] = Field(default_factory=list)
    notes: list[Note] = Field(default_factory=list)
    expected: list[str] | None = None
    """The scenario's `expect`. If set, the run passes when exactly these kinds are found."""
    seconds: float | None = None
    folder: str | None = None
    """The run folder."""
    cell: str | None = None
    """Its name, if this is one cell of a matrix."""
    cells: list[Result] = Field(default_factory=list)
    interrupted: bool = False
    audit: AuditRecord | None = None

    @property
    def findings(self) -> list[Finding]:
        """Every finding, those of all cells included, with first causes first."""
        own = [finding for check in self.checks for finding in check.findings]
        own.sort(key=lambda f: (f.kind not in _CAUSES, f.kind not in FAILURE_KINDS, f.is_in_a_library, f.time or 0.0))
        return own + [finding for cell in self.cells for finding in cell.findings]

    @property
    def reasons(self) -> list[str]:
        """Why checks are unknown, each reason once."""
        own = [check.reason for check in self.checks if check.reason]
        return list(dict.fromkeys(own + [reason for cell in self.cells for reason in cell.reasons]))

    def check(self, name: str) -> CheckResult:
        return {check.name: check for check in self.checks}[name]
