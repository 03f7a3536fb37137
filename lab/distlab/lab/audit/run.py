"""An audit: a run with every check on, then the job on other clusters, then each failure again from a cold start."""

from __future__ import annotations

import contextlib
import shutil
import threading
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from distlab.base.errors import LabError
from distlab.checks.audit.confirming import ColdRuns, Place
from distlab.checks.audit.merging import judge_audit
from distlab.checks.audit.runs import GIVEN, AuditRuns
from distlab.cluster.conditions import find_faketime
from distlab.cluster.pool import ClusterPool
from distlab.execution.live_run import LiveRun
from distlab.history.folder import RunFolder
from distlab.history.result import Result
from distlab.history.runs import Run, Runs
from distlab.lab.audit.plan import PlannedTrial, TrialPlan
from distlab.lab.audit.repeating import scenario_text
from distlab.lab.audit.shortening import SHORT_SHARE, step_to_stop_at
from distlab.lab.budget import Budget, OutOfBudget
from distlab.lab.options import RunOptions
from distlab.lab.other_runs import Order
from distlab.lab.single_run import SingleRun
from distlab.protocol.audit import ColdRun, TrialLeftOut, TrialRun
from distlab.protocol.events import LabTrouble, Remark
from distlab.scenario.model.faults import Trigger
from distlab.scenario.model.scenario import Scenario

# Without its first run an audit can say nothing, so that gets this long whatever the budget.
_SHORTEST_FIRST_RUN_S = 90.0
_NO_LIMIT = Budget()
_NO_FUSE = "FUSE cannot be mounted here; `distlab doctor` says how to get it"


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
    _foreseen: dict[str, Order]
    """The trials and the cold runs that it expects to take."""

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
        self._foresee(AuditRuns(Runs(self._runs.main)), with_cold_runs=False)
        super()._run_others()
        self._audit = audit = AuditRuns(self._runs)
        for step in self._trials(audit):
            self._recorder.add(step if isinstance(step, TrialLeftOut) else self._try(audit, step))
        cold = ColdRuns(audit)
        while places := cold.wanted():
            self._foreseen = dict(self._cold_run(audit, each) for each in places)
            name, order = self._cold_run(audit, place := places[0])
            audit.stored[name] = self._take(name, order, f"confirming from a cold start: {name}")
            self._recorder.add(ColdRun(name=name, trial=place.trial, variant=place.variant))

    def _trials(self, audit: AuditRuns, is_a_forecast: bool = False) -> Iterable[PlannedTrial | TrialLeftOut]:
        assert self._scenario.audit
        return TrialPlan(audit, self._can_skew_clocks, is_a_forecast) if self._scenario.audit.clusters else ()

    @cached_property
    def _can_skew_clocks(self) -> bool:
        system = self._system
        return bool(system.faketime if system and system.image else find_faketime())

    def _try(self, audit: AuditRuns, trial: PlannedTrial) -> TrialRun | TrialLeftOut:
        name, cluster = trial.event.name, trial.event.cluster
        self._foresee(audit, with_cold_runs=True)
        try:
            audit.stored[name] = self._take(name, self._trial_run(trial), f"trying the job with {cluster}")
        except OutOfBudget:
            return TrialLeftOut(what=cluster, why="the budget ran out; raise --budget")
        for trouble in audit.stored[name].main.history.of(LabTrouble):
            if trouble.code in ("no-fuse", "not-allowed"):
                del audit.stored[name]
                return TrialLeftOut(what=cluster, why=_NO_FUSE if trouble.code == "no-fuse" else trouble.reason)
        return trial.event

    def _trial_run(self, trial: PlannedTrial) -> Order:
        return Order(trial.scenario, self._budget, is_a_trial=True)

    def _cold_run(self, audit: AuditRuns, place: Place) -> tuple[str, Order]:
        runs, name = audit.runs_of(place.trial), "-".join(filter(None, ("cold", *place)))
        scenario = (runs[place.variant] if place.variant else runs.main).scenario
        return name, Order(scenario.model_copy(update={"warm": False}), _NO_LIMIT)

    def _foresee(self, so_far: AuditRuns, with_cold_runs: bool) -> None:
        self._foreseen = {}
        if not self._others.looks_ahead:
            return
        trials = (each for each in self._trials(so_far, is_a_forecast=True) if isinstance(each, PlannedTrial))
        self._foreseen = {each.event.name: self._trial_run(each) for each in trials}
        # What a trial has shown may yet show on a plainer cluster, and be confirmed there.
        places = ColdRuns(so_far).wanted() if with_cold_runs else []
        self._foreseen |= dict(self._cold_run(so_far, each) for each in places if each.trial == GIVEN)

    def _expected_runs(self) -> dict[str, Order]:
        return super()._expected_runs() | self._foreseen

    def _runs_by_name(self) -> dict[str, Run]:
        named = super()._runs_by_name()
        for trial, runs in self._audit.stored.items() if self._audit else ():
            named |= {trial: runs.main} | {f"{trial}/{name}": run for name, run in runs.variants.items()}
        return named

    def _judge(self) -> Result:
        audit = self._audit or AuditRuns(self._runs)
        result = judge_audit(audit)
        with contextlib.suppress(OSError):
            text = self._recorder.secrets.mask(scenario_text(audit, self._folder.path))
            self._folder.audit_file.write_text(text, encoding="utf-8")
            assert result.audit
            result.audit.scenario = self._folder.audit_file.name
        return result
