"""`resume`: kills a job after a checkpoint and within one, and starts it again on the same disks."""

from __future__ import annotations

from distlab.checks.base import Check, Outcome
from distlab.checks.failure.check import RunCheck
from distlab.checks.resume.settings import NOT_RESUMED, RESUME_MISMATCH, TORN_CHECKPOINT, ResumeSettings
from distlab.history.observations import Probe
from distlab.history.result import FAILURE_KINDS
from distlab.history.runs import Runs
from distlab.probe.resume import resume_probe
from distlab.protocol.events import FileChanged, FileRead
from distlab.protocol.message import Message
from distlab.protocol.reports import BulkData
from distlab.protocol.resume import ResumeClock, SoughtCheckpoint, StateTaken
from distlab.scenario.model.scenario import Scenario


class ResumeCheck(Check):
    name = "resume"
    description = "Kills the job after a checkpoint and within one, and checks that it goes on as it would have."
    Settings = ResumeSettings
    kinds = (
        *(RESUME_MISMATCH, NOT_RESUMED, TORN_CHECKPOINT),
        *(each for each in RunCheck.kinds if each.name in FAILURE_KINDS),
    )
    events = (ResumeClock, SoughtCheckpoint, StateTaken)
    is_audited = True
    rests_on_disks = True

    def observe(self, settings: ResumeSettings) -> list[Probe]:
        experiment = settings.experiment
        detail, settle_at = (experiment.detail, experiment.settle_at) if experiment else ("outline", [])
        return [Probe(resume_probe, detail=detail, settle_at=settle_at)]

    def needs(self, settings: ResumeSettings) -> list[type[Message]]:
        return [BulkData, FileChanged, FileRead]

    def variants(self, settings: ResumeSettings, runs: Runs) -> dict[str, Scenario]:
        return self._variants(settings, runs, is_hopeful=False)

    def likely_variants(self, settings: ResumeSettings, runs: Runs) -> dict[str, Scenario]:
        return self._variants(settings, runs, is_hopeful=True)

    def _variants(self, settings: ResumeSettings, runs: Runs, is_hopeful: bool) -> dict[str, Scenario]:
        from distlab.checks.resume import concluding

        return concluding.runs_wanted(settings, runs, is_hopeful)

    def may_differ_on_a_shared_disk(self, settings: ResumeSettings, runs: Runs) -> bool:
        from distlab.checks.resume.disks import keeps_nodes_apart

        own = (run for name, run in runs.variants.items() if name.startswith("resume-"))
        return not all(keeps_nodes_apart(each.history) for each in (runs.main, *own))

    def judge(self, settings: ResumeSettings, runs: Runs) -> Outcome:
        from distlab.checks.resume import concluding

        return concluding.outcome_of(settings, runs)
