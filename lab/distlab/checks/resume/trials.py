"""What one of the check's runs shows: a finding, or that the job resumed, or why neither is known."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import get_args

from distlab.base.words import counted, name_ranks
from distlab.checks.failure.check import RunCheck
from distlab.checks.resume import saves
from distlab.checks.resume.disks import lost_with_its_pod, missing_checkpoint
from distlab.checks.resume.lives import lives_of
from distlab.checks.resume.restarts import Restart, Terms, restarts_of
from distlab.checks.resume.state import What
from distlab.history.result import FAILURE_KINDS, Finding
from distlab.history.runs import Run, Runs
from distlab.protocol.events import Preempted
from distlab.scenario.model.declarations import NoSettings

COULD_NOT_GO_ON = ", the job could not resume: "


@dataclass
class Trial:
    name: str
    run: Run
    restarts: list[Restart] = field(default_factory=list)
    """Up to the first that went wrong."""
    finding: Finding | None = None
    untested: str | None = None
    unknown: list[str] = field(default_factory=list)

    @property
    def holds(self) -> bool:
        return not (self.finding or self.untested or self.unknown)


def judge_trial(name: str, run: Run, terms: Terms, means_to_resume: bool) -> Trial:
    trial, lives = Trial(name, run), lives_of(run, terms.main.job)
    ending = RunCheck().judge(NoSettings(), Runs(run))
    failure = next((each for each in ending.findings if each.kind in FAILURE_KINDS), None)
    if len(lives) < 2:
        trial.untested = f"in the run {name}, the job {'failed' if failure else 'ended'} before it was started again"
        return trial
    if not failure and not run.has_succeeded:
        trial.unknown = ending.unknown or [f"the run {name} did not finish"]
        return trial
    for restart in restarts_of(lives, terms):
        trial.restarts.append(restart)
        _judge_restart(trial, restart, failure if restart.life is lives[-1] else None, means_to_resume)
        if not trial.holds:
            break
    if trial.finding:
        trial.finding.job, trial.finding.runs, trial.finding.time = terms.main.job, [name], None
    return trial


def _judge_restart(trial: Trial, restart: Restart, failure: Finding | None, means_to_resume: bool) -> None:
    life = restart.life
    if not restart.saves and not failure and not restart.terms.was_warned:
        trial.untested = f"in the run {trial.name}, the job had saved nothing when it was killed"
        return
    search = restart.loads[0] if restart.loads else saves.search_for(life, restart.saves)
    source = life.history.source(search.stack) if search else None
    has_resumed = bool(life.steps) and not restart.has_started_over
    if not (search or has_resumed or (means_to_resume and (failure or life.steps))):
        saved = saves.name_of(life.history, restart.saves[-1]) if restart.saves else "a checkpoint"
        trial.untested = f"started again, the job did not look for {saved}; if another command resumes it, pass "
        trial.untested += "--resume-command"
    elif (failure or restart.has_started_over) and (lost := lost_with_its_pod(trial.run.scenario, restart)):
        trial.finding = lost
    elif failure and failure.kind == "missing-on-node":
        trial.finding = _after_restart(restart, failure)
    elif (failure or restart.has_started_over or restart.differences) and (missing := missing_checkpoint(restart)):
        missing.consequences = [failure.message] if failure else missing.consequences
        trial.finding = missing
    elif restart.has_started_over:
        trial.finding = _not_resumed(restart, source)
    elif restart.differences:
        trial.finding = _mismatch(restart, source)
        trial.finding.consequences = [failure.message] if failure else []
    elif failure:
        trial.finding = _after_restart(restart, failure)


def occasion(restart: Restart) -> str:
    """Such as "killed after step 20"."""
    terms = restart.terms
    preempted = restart.life.history.of(Preempted)
    if terms.was_finished:
        when = "started again after its end"
    elif terms.was_warned and preempted:
        when = f"preempted with SIG{preempted[0].signal}"
    else:
        when = f"killed {'a second time ' * bool(restart.earlier_positions)}after step {restart.killed_at}"
    return f"{when} and moved to {counted(len(set(restart.life.nodes.values())), 'node')}" if terms.is_resized else when


def _after_restart(restart: Restart, failure: Finding) -> Finding:
    return failure.model_copy(update={"message": f"{occasion(restart)}{COULD_NOT_GO_ON}{failure.message}"})


def _not_resumed(restart: Restart, source: str | None) -> Finding:
    history, lost = restart.life.history, counted(restart.killed_at, "step")
    finding = Finding(kind="not-resumed", message=f"{occasion(restart)}, the job started over and lost {lost}")
    finding.ranks, finding.source = list(restart.life.steps), source
    if not restart.saves:
        finding.message += ", since it had saved nothing"
        finding.fix = "save a checkpoint when the signal comes, and at regular steps too"
        return finding
    save = restart.saves[-1]
    finding.path, saved_at = saves.name_of(history, save), saves.source_of(history, save.main_file)
    finding.source = source or saved_at
    if restart.loads:
        finding.message += f", although it read {history.shorten(restart.loads[0].path)}"
        finding.fix = "load what it reads into the model and the optimizer that are trained, and continue from its step"
    elif source:
        finding.message += f"; it looked for a checkpoint, and did not load {finding.path}"
        finding.fix = "look for the checkpoint under the name and in the folder that the last run gave it"
    else:
        finding.message += f"; it never looked for {finding.path}"
        finding.fix = "load the newest checkpoint at the start; if another command does, pass --resume-command"
    finding.evidence = [f"it had saved {finding.path} after step {save.step}{f', at {saved_at}' if saved_at else ''}"]
    return finding


def faults_in_words(restart: Restart) -> str:
    everyone = set(restart.life.steps)
    return "; ".join(
        each.text if set(each.ranks) in (everyone, set()) else f"on {name_ranks(each.ranks)}, {each.text}"
        for each in restart.differences
    )


def _mismatch(restart: Restart, source: str | None) -> Finding:
    history, differences, save = restart.life.history, restart.differences, restart.save
    resumed = f"{occasion(restart)}, the job resumed from step {restart.position}"
    finding = Finding(kind="resume-mismatch", message=f"{resumed}, but {faults_in_words(restart)}", source=source)
    finding.what = [what for what in get_args(What) if any(each.what == what for each in differences)]
    finding.ranks = sorted({rank for each in differences for rank in each.ranks or restart.life.steps})
    finding.fix = "; ".join(dict.fromkeys(each.fix for each in differences))
    if save:
        finding.path, saved_at = saves.name_of(history, save), saves.source_of(history, save.main_file)
        finding.source = source or saved_at
        finding.evidence = [f"it had saved {finding.path}{f' at {saved_at}' if saved_at else ''}"]
    if not restart.terms.was_finished:
        finding.evidence.append(f"the kill cost {counted(restart.killed_at - restart.position, 'step')}")
    return finding
