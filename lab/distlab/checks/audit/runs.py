"""The runs of an audit, and what the checks make of each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from distlab.base.paths import is_within
from distlab.checks.files.stale_views import ACROSS_TRAINING, STALE_VIEW
from distlab.checks.judging import Assessment, assess
from distlab.history.file_lives import FOLDER_CHANGES
from distlab.history.history import History
from distlab.history.result import Finding, Reason
from distlab.history.runs import Runs
from distlab.protocol.audit import TrialRun
from distlab.protocol.events import FileChanged, FileRead, FileSeen
from distlab.scenario.model.conditions import Nfs, SharedDisk
from distlab.trials.causes import Cause, cause_of

GIVEN = ""
"""Stands for the scenario's own cluster among the names of trials."""
SHARED = SharedDisk.name
"""The trial that differs from it in its disks alone."""


@dataclass(frozen=True, eq=False)
class Showing:
    """A finding, and where it was made."""

    trial: str
    check: str
    finding: Finding


class AuditRuns:
    def __init__(self, given: Runs) -> None:
        self.given = given
        self.stored: dict[str, Runs] = {}
        """The trials and the cold runs, by name. Each has the variants that its own checks asked for."""
        self._assessments: dict[str, Assessment] = {}
        self._excuses: dict[str, Reason | None] = {}

    @property
    def trials(self) -> dict[str, TrialRun]:
        return {each.name: each for each in self.given.main.history.of(TrialRun) if each.name in self.stored}

    def runs_of(self, trial: str) -> Runs:
        return self.given if trial == GIVEN else self.stored[trial]

    def assessment(self, trial: str) -> Assessment:
        if trial not in self._assessments:
            self._assessments[trial] = assess(self.runs_of(trial))
            if trial in self.trials and Nfs.name in self.trials[trial].conditions:
                self._excuses[trial] = _excuse_a_short_run(self._assessments[trial], trial)
            for folder in self.trials[trial].shared[1:] if trial in self.trials else ():
                _excuse_a_ready_folder(self._assessments[trial], self.runs_of(trial).main.history, folder)
        return self._assessments[trial]

    def excuse(self, trial: str) -> Reason | None:
        """The stale view that is not held against the job, though the trial may have failed for something else."""
        self.assessment(trial)
        return self._excuses.get(trial)

    def has_succeeded(self, trial: str) -> bool:
        return (trial == GIVEN or trial in self.trials) and self.runs_of(trial).main.has_succeeded

    def showings_in(self, trial: str) -> Iterator[Showing]:
        for check, outcome in self.assessment(trial).outcomes.items():
            yield from (Showing(trial, check, finding) for finding in outcome.findings)

    def bugs(self) -> list[list[Showing]]:
        """Each bug's findings, those on the plainest cluster first."""
        bugs: dict[tuple[str, Cause], list[Showing]] = {}
        for trial in [GIVEN, *sorted(self.trials, key=lambda name: len(self.trials[name].conditions))]:
            for showing in self.showings_in(trial):
                bugs.setdefault((showing.check, cause_of(showing.finding)), []).append(showing)
        return list(bugs.values())


def _excuse_a_ready_folder(assessment: Assessment, history: History, typed: str) -> None:
    """A shared folder is there from the start. A job that would make it may refuse it, or take it for a checkpoint."""
    folder, run = history.absolute(typed), assessment.outcomes["run"]
    if any(is_within(each.path, folder) and each.how not in FOLDER_CHANGES for each in history.of(FileChanged)):
        return
    is_looked_at = any(is_within(each.path, folder) for each in (*history.of(FileRead), *history.of(FileSeen)))
    if run.findings and (is_looked_at or any(folder.rpartition("/")[2] in each.message for each in run.findings)):
        text = f"{run.findings[0].message}; that may be because {typed} was there from the start, as a shared folder is"
        run.findings, run.unknown = [], [Reason("other", text)]


def _excuse_a_short_run(assessment: Assessment, trial: str) -> Reason | None:
    """Nobody asked for NFS here, and a cache that outlasts a short job's training would not outlast the real one's."""
    files = assessment.outcomes.get("files")
    stale = [each for each in files.findings if each.kind == STALE_VIEW.name] if files else []
    excused = [each for each in stale if ACROSS_TRAINING in each.what]
    if not (files and excused):
        return None
    files.findings = [each for each in files.findings if each not in excused]
    text = (
        f"{excused[0].message}{', and the job failed' * bool(assessment.outcomes['run'].findings)}; a run that trains "
        f"for over a minute is spared. See the run {trial}, or try --condition nfs --repeat 5, since it comes and goes"
    )
    reason = Reason("other", f"stale-view: {text}")
    if excused == stale:
        # What the other checks saw may have followed from it.
        for outcome in (each for each in assessment.outcomes.values() if each is not files):
            outcome.findings, outcome.unknown = [], []
        files.unknown.insert(0, reason)
    return reason
