"""Which runs the check `resume` still needs, and what it concludes from them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from distlab.base.words import counted
from distlab.checks.accepting import is_accepted
from distlab.checks.base import Outcome
from distlab.checks.resume import tearing, telling
from distlab.checks.resume.plan import Plan
from distlab.checks.resume.restarts import Restart
from distlab.checks.resume.settings import RESUME_MISMATCH, ResumeSettings
from distlab.checks.resume.trials import Trial, judge_trial
from distlab.history.result import Finding, NotChecked, Note
from distlab.history.runs import Runs
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.variants import only_for

_UNINTERRUPTED = "resume-uninterrupted"
_TEARING = "resume after a kill during a save"


def runs_wanted(settings: ResumeSettings, runs: Runs, is_hopeful: bool) -> dict[str, Scenario]:
    if settings.experiment:
        return {}
    if _is_disturbed(runs) and _UNINTERRUPTED not in runs:
        return {_UNINTERRUPTED: only_for(runs.main.scenario, data=True, resume=settings)}
    plan = _plan(settings, runs)
    return {} if plan.obstacle else _Inquiry(plan, runs, is_hopeful).conduct().wanted


def outcome_of(settings: ResumeSettings, runs: Runs) -> Outcome:
    if settings.experiment or runs.main.history.run.variant:
        return Outcome(nothing_to_check="the run that asked for this one judges it")
    plan = _plan(settings, runs)
    if plan.obstacle:
        return Outcome(nothing_to_check=plan.obstacle)
    inquiry = _Inquiry(plan, runs).conduct()
    for name in (each for each in inquiry.wanted if each not in inquiry.optional):
        runs[name]  # Raises for one that is not there.
    return inquiry.outcome()


def _is_disturbed(runs: Runs) -> bool:
    return bool(runs.main.scenario.faults) and runs.main.has_succeeded


def _plan(settings: ResumeSettings, runs: Runs) -> Plan:
    reference = runs[_UNINTERRUPTED] if _is_disturbed(runs) else runs.main
    return Plan.of(reference, settings, is_asked="resume" in runs.main.scenario.checks)


def _has_left_nothing_out(restart: Restart) -> bool:
    """Only then can later steps be set beside the main run's."""
    return bool(restart.life.steps) and not restart.surplus and restart.course.way not in ("next-pass", "new-pass")


@dataclass
class _Inquiry:
    """Each run is made only if those before it leave it something to show."""

    plan: Plan
    runs: Runs
    is_hopeful: bool = False
    """It takes each run that has yet to be made to hold, and so learns which it would want then."""
    wanted: dict[str, Scenario] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    optional: set[str] = field(default_factory=set)
    """Those of `wanted` that a stored run may lack."""
    torn: list[tuple[Trial, Finding | None]] = field(default_factory=list)

    def _try(self, name: str, scenario: Scenario, **terms: Any) -> Trial | None:
        self.wanted[name] = scenario
        if name not in self.runs:
            return None
        # Once it has resumed, it is known to mean to, whatever it does or does not look for later.
        means_to_resume = self.plan.is_asked or any(each.holds for each in self.trials)
        return judge_trial(name, self.runs[name], self.plan.terms(**terms), means_to_resume)

    def _holds(self, name: str, scenario: Scenario, **terms: Any) -> bool:
        trial = self._try(name, scenario, **terms)
        self.trials += [trial] if trial else []
        return trial.holds if trial else self.is_hopeful

    def conduct(self) -> _Inquiry:
        plan, settings = self.plan, self.plan.settings
        nodes = settings.nodes if settings.nodes != len(set(plan.main.nodes.values())) else None
        if plan.midway:
            if self._holds("resume-restart", plan.restart()):
                self._after_one_restart(nodes)
            if self._may_tear:
                self._tear()
        elif settings.signal:
            if self._holds("resume-signal", plan.warned(), was_warned=True) and nodes:
                self._holds("resume-nodes", plan.warned(nodes), was_warned=True, is_resized=True)
        elif self._holds("resume-restart", plan.after_the_end(), was_finished=True) and nodes:
            self._holds("resume-nodes", plan.after_the_end(nodes), was_finished=True, is_resized=True)
        return self

    def _after_one_restart(self, nodes: int | None) -> None:
        plan, tried = self.plan, self.trials[0].restarts[0] if self.trials else None
        if plan.second and (tried is None or _has_left_nothing_out(tried)):
            if not self._holds("resume-twice", plan.two_restarts(plan.second)):
                return
        if plan.settings.signal:
            self._holds("resume-signal", plan.warned(), was_warned=True)
        if nodes:
            self._holds("resume-nodes", plan.restart(nodes), is_resized=True)

    @property
    def _obstacle(self) -> Trial | None:
        """The plain restart that went wrong, so that the harder ones were not made."""
        return next((x for x in self.trials if x.name in ("resume-restart", "resume-twice") and not x.holds), None)

    @property
    def _may_tear(self) -> bool:
        """A mismatch that is accepted will never be mended, and must not hide a checkpoint that cannot be loaded."""
        if (obstacle := self._obstacle) is None:
            return not self._is_waiting
        finding, main = obstacle.finding, self.runs.main
        if not (finding and finding.kind == RESUME_MISMATCH.name and self.trials[0].restarts[0].life.steps):
            return False
        return is_accepted(main.scenario, finding, main.history)

    @property
    def _is_waiting(self) -> bool:
        return not self.is_hopeful and "resume-twice" in self.wanted and "resume-twice" not in self.runs

    def _tear(self) -> None:
        plan, compares = self.plan, self._obstacle is None
        if not self.trials or self.trials[0].name != "resume-restart" or (save := plan.to_tear) is None:
            return
        tried = self.trials[0].restarts[0]
        for number, moment in enumerate(tearing.moments_in(save, plan.main, tried), 1):
            name = f"resume-torn-{number}"
            self.optional |= set() if compares else {name}
            if trial := self._try(name, plan.torn(save, moment)):
                if tearing.came_too_early(trial, tried):
                    return
                self.torn.append((trial, tearing.damage(trial, tried, compares)))
            if self.torn[-1][1] if trial else not self.is_hopeful:
                return

    def outcome(self) -> Outcome:
        outcome, trials = Outcome(), self.trials
        outcome.findings = [each.finding for each in trials if each.finding]
        outcome.unknown = [why for each in trials for why in each.unknown]
        if untested := next((each.untested for each in trials if each.name != "resume-twice"), None):
            outcome.nothing_to_check = untested
            return outcome
        outcome.unknown += [each.untested for each in trials[1:] if each.untested and each.name != "resume-twice"]
        notes = [note for each in trials for note in telling.notes_on(each)]
        outcome.notes = list({note.kind: note for note in reversed(notes)}.values())[::-1]
        outcome.side_by_side = [telling.table_of(each) for each in trials if each.restarts]
        parts = [
            "it resumed a second time too" if each.name == "resume-twice" else telling.summary_of(each)
            for each in trials
            if each.holds
        ]
        outcome.summary = "; ".join([*parts, *self._judge_tearing(outcome)])
        outcome.left_out = list(self._left_out())
        return outcome

    def _left_out(self) -> Iterator[NotChecked]:
        plan, made = self.plan, {each.name for each in self.trials}
        finding = next((each.finding for each in self.trials if each.finding), None)
        if self._obstacle and finding:
            why = f"a plain restart already gives {finding.kind}; fix that first"
            if plan.settings.signal and "resume-signal" not in made:
                yield NotChecked(name="resume after a warning", reason=why)
            if plan.settings.nodes not in (None, len(set(plan.main.nodes.values()))) and "resume-nodes" not in made:
                yield NotChecked(name="resume on other nodes", reason=why)
        if not plan.midway or any(trial.restarts for trial, _ in self.torn):
            return
        if self._obstacle and finding and not self._may_tear:
            why += ", or accept it" * (finding.kind == RESUME_MISMATCH.name)
        elif plan.to_tear is None:
            why = (
                "in the main run, the checkpoint that the resume command loads was not written again after step "
                f"{plan.first.step}; have the job write it at least twice"
            )
        else:
            why = "no run was killed during a save that followed a whole one"
        yield NotChecked(name=_TEARING, reason=why)

    def _judge_tearing(self, outcome: Outcome) -> list[str]:
        for trial, damage in self.torn:
            if damage and tearing.is_a_frameworks(trial):
                advice = (
                    "the library does this save itself, so after such a kill remove it and resume from an older one"
                )
                outcome.notes.append(Note(kind="torn-save", message=f"{damage.message}; {advice}", job=damage.job))
                return ["a kill during the library's own save is not held against it: see the note"]
            if damage:
                outcome.findings.append(damage)
        outcome.unknown += [why for trial, _ in self.torn for why in trial.unknown]
        survived = sum(bool(trial.restarts) and not damage for trial, damage in self.torn)
        deed = "started again after" if self._obstacle else "survived"
        return [f"it {deed} a kill at {counted(survived, 'point')} during a save"] if survived else []
