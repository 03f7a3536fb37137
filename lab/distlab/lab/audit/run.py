"""An audit: a run with every check on, then the job on other clusters, then each failure again from a cold start."""

from __future__ import annotations

import contextlib
import shutil
import threading
from pathlib import Path

from distlab.base.errors import LabError
from distlab.checks.audit.confirming import ColdRuns, Place
from distlab.checks.audit.merging import judge_audit
from distlab.checks.audit.runs import AuditRuns
from distlab.cluster.conditions import find_faketime
from distlab.cluster.pool import ClusterPool
from distlab.execution.live_run import LiveRun
from distlab.history.folder import RunFolder
from distlab.history.result import Result
from distlab.lab.audit.plan import PlannedTrial, TrialPlan
from distlab.lab.audit.repeating import scenario_text
from distlab.lab.audit.shortening import SHORT_SHARE, step_to_stop_at
from distlab.lab.budget import Budget, OutOfBudget
from distlab.lab.options import RunOptions
from distlab.lab.single_run import SingleRun
from distlab.protocol.audit import ColdRun, TrialLeftOut, TrialRun
from distlab.protocol.events import Remark
from distlab.scenario.model.faults import Trigger
from distlab.scenario.model.scenario import Scenario

# Without its first run an audit can say nothing, so that gets this long whatever the budget.
_SHORTEST_FIRST_RUN_S = 90.0


class _TooLong(BaseException):
    """Ends a first run that is then thrown away."""

    def __init__(self, step: int) -> None:
        self.step = step


def run_audit(
    pool: ClusterPool,
    scenario: Scenario,
    options: RunOptions,
    folder: RunFolder,
    top: Path,
    stop: threading.Event | None,
    cell: str | None,
) -> Result:
    assert scenario.audit
    budget = Budget(scenario.audit.budget)
    try:
        return _AuditRun(pool, scenario, options, folder, top, stop, budget=budget).to_result(cell)
    except _TooLong as too_long:
        step = too_long.step
    for part in (folder.logs, folder.data):
        shutil.rmtree(part, ignore_errors=True)
    options.progress.stage(f"the job is long, so it starts again and stops after step {step}")
    short = scenario.model_copy(update={"until": Trigger(step=step)})
    audit = _AuditRun(pool, short, options, folder, top, stop, budget=budget)
    message = f"the job is long, so each run was stopped after step {step}; choose with --until-step, or raise --budget"
    audit.remarks.append(Remark(kind="shortened", message=message))
    return audit.to_result(cell)


class _AuditRun(SingleRun):
    _audit: AuditRuns | None = None
    _looked_at_s = 0.0

    def _attend(self, live: LiveRun) -> None:
        live.on_tick.append(self._mind_its_length)

    def _mind_its_length(self) -> None:
        scenario, budget, now = self._scenario, self._budget, self._recorder.now()
        if now > max(budget.seconds, _SHORTEST_FIRST_RUN_S) and budget.seconds < scenario.timeout:
            raise LabError(
                f"the job still ran after {now:.0f} s, which is all that the budget gave it; "
                "stop it early with --until or --until-step, or raise --budget"
            )
        # A scenario that says when to stop, or what happens when, means to get that far.
        if not scenario.triggers and now - self._looked_at_s > budget.seconds * SHORT_SHARE / 2:
            step = step_to_stop_at(self._runs.main, budget.seconds)
            self._looked_at_s = self._recorder.now()
            if step is not None:
                raise _TooLong(step)

    def _run_others(self) -> None:
        super()._run_others()
        self._audit = audit = AuditRuns(self._runs)
        assert self._scenario.audit
        for step in TrialPlan(audit, find_faketime() is not None) if self._scenario.audit.clusters else ():
            self._recorder.add(step if isinstance(step, TrialLeftOut) else self._try(audit, step))
        cold = ColdRuns(audit)
        while place := cold.next_wanted():
            self._repeat_cold(audit, place)

    def _try(self, audit: AuditRuns, trial: PlannedTrial) -> TrialRun | TrialLeftOut:
        try:
            self._budget.require_some()
            self._options.progress.stage(f"trying the job with {trial.event.cluster}")
            audit.stored[trial.event.name] = self._run_beside(trial.event.name, trial.scenario, is_a_trial=True)
        except OutOfBudget:
            return TrialLeftOut(what=trial.event.cluster, why="the budget ran out; raise --budget")
        return trial.event

    def _repeat_cold(self, audit: AuditRuns, place: Place) -> None:
        runs, name = audit.runs_of(place.trial), "-".join(filter(None, ("cold", *place)))
        scenario = (runs[place.variant] if place.variant else runs.main).scenario
        self._options.progress.stage(f"confirming from a cold start: {name}")
        cold = scenario.model_copy(update={"warm": False})
        audit.stored[name] = self._run_beside(name, cold, budget=Budget())
        self._recorder.add(ColdRun(name=name, trial=place.trial, variant=place.variant))

    def _judge(self) -> Result:
        audit = self._audit or AuditRuns(self._runs)
        result = judge_audit(audit)
        with contextlib.suppress(OSError):
            text = self._recorder.secrets.mask(scenario_text(audit, self._folder.path))
            self._folder.audit_file.write_text(text, encoding="utf-8")
            assert result.audit
            result.audit.scenario = self._folder.audit_file.name
        return result
