"""`equals: single_process`: the comparison with a reference run, and with its repeat."""

from __future__ import annotations

import math
from collections import defaultdict
from pathlib import Path

from distlab.checks.metrics.arithmetic import show
from distlab.checks.metrics.judge import Judge
from distlab.checks.metrics.settings import Equals, MetricCheck, Metrics, SingleProcess
from distlab.checks.metrics.values import Series, has_failed, job_of, load
from distlab.checks.one_rank import only_on_one_rank, why_not_one_rank
from distlab.history.folder import RunFolder
from distlab.history.result import Reason
from distlab.history.runs import Runs
from distlab.scenario.model.scenario import Scenario
from distlab.scenario.variants import with_cluster, with_job

_NAME = "single-process"
_RIGHT = "a single process's"
_FIX = "Gather the ranks' sums and counts, or their predictions, and compute the value once."


def runs_still_needed(checks: list[MetricCheck], runs: Runs) -> dict[str, Scenario]:
    """A run as one process for each set-up that is compared with, and a second one if the first disagrees."""
    main, needed = runs.main, defaultdict[str, list[MetricCheck]](list)
    if not main.has_succeeded or not all(runs[name].has_succeeded for name in runs.variants if name.startswith(_NAME)):
        return {}
    for check in (each for each in checks if each.equals.single_process):
        if name := _next_run(Judge(main.scenario, main.history, check), checks, runs):
            needed[name].append(check)
    scenario = main.scenario
    if scenario.cluster.gpus == "auto" and main.history.run.gpus == "none":
        # One rank may find the GPU that was too little for all, and would round differently on it.
        scenario = with_cluster(scenario, gpus="none")
    return {name: _as_one_process(scenario, wanting) for name, wanting in needed.items()}


def _next_run(judge: Judge, checks: list[MetricCheck], runs: Runs) -> str | None:
    (published,) = judge.load(judge.check.published)
    if published.status != "ok" or not published.values:
        return None
    for name in _run_names(judge, checks):
        if name not in runs:
            return name
        reference = _load(judge, name, runs)
        if not _is_usable(judge, reference) or judge.are_alike(published, reference):
            break
    return None


def _as_one_process(scenario: Scenario, checks: list[MetricCheck]) -> Scenario:
    publisher, changes = job_of(scenario, checks[0].published), checks[0].equals.single_process or SingleProcess()
    single = with_job(only_on_one_rank(scenario, publisher), publisher, command=changes.command, env=changes.env)
    # These only say what to read. On one rank, `every_rank` asks for nothing more.
    sources = [check.published.model_copy(update={"rank": None, "job": publisher}) for check in checks]
    reads = Metrics([MetricCheck(published=source, equals=Equals(every_rank=True)) for source in sources])
    return single.model_copy(update={"checks": {"metrics": reads}, "accept": []})


def judge_single_process(judge: Judge, published: Series, checks: list[MetricCheck], runs: Runs) -> str:
    what = judge.check.published.describe(0)
    if has_failed(judge.history, judge.job):
        message = f"{what} was not compared with a single process, since the job did not finish"
        judge.outcome.absences.append(judge.finding([published], message, None))
        return _RIGHT
    names = _run_names(judge, checks)
    first, second = (_load(judge, name, runs) for name in names)
    for name, reference in zip(names, (first, second), strict=True):
        if name in runs and not runs[name].has_succeeded:
            logs = RunFolder(runs[name].folder or Path(name)).logs
            text = f"the job failed as one process, so there is nothing to compare with; see {logs}"
            text = why_not_one_rank(runs[name], job_of(runs.main.scenario, judge.check.published)) or text
            judge.outcome.unknown.append(Reason("variant-failed", text))
            return _RIGHT
        if not _is_usable(judge, reference):
            why = "it did not finish" if reference.status == "unread" else reference.detail
            judge.outcome.unknown.append(
                Reason(
                    "variant-failed",
                    f"the single-process run gave no value for {what} ({why or 'it is NaN, infinite or empty'}); "
                    "adjust that run with `single_process: {command:, env:}`",
                )
            )
            return _RIGHT
        if reference is first and judge.are_alike(published, first):
            judge.report(published, judge.pair(published, [first], first.name), _RIGHT)
            return _RIGHT
    if judge.are_alike(second, first) or not all(math.isfinite(value.number) for value in published.values):
        judge.report(published, judge.pair(published, [first], first.name), _RIGHT, usual_fix=_FIX)
    else:
        ends = f"ending at {show(first.values[-1].number)} and {show(second.values[-1].number)}"
        judge.outcome.unknown.append(
            Reason(
                "unstable",
                f"two single-process runs differ on {what} ({ends}), so neither is the right answer; "
                "seed the job, or raise `tolerance`",
            )
        )
    return _RIGHT


def _run_names(judge: Judge, all_checks: list[MetricCheck]) -> tuple[str, str]:
    """Checks that make the same change to the same job share their runs."""
    checks = [check for check in all_checks if check.equals.single_process]
    setups = [(job_of(judge.scenario, check.published), check.equals.single_process) for check in checks]
    distinct = [setup for index, setup in enumerate(setups) if setup not in setups[:index]]
    number = distinct.index((judge.job, judge.check.equals.single_process)) + 1
    name = _NAME if number == 1 else f"{_NAME}-{number}"
    return name, f"{name}-again"


def _load(judge: Judge, name: str, runs: Runs) -> Series:
    # The first release kept these readings in the main run's history, under the other run's name.
    history, run = (runs[name].history, "main") if name in runs else (judge.history, name)
    (series,) = load(history, judge.check.published, judge.job, [0], run, judge.is_lenient)
    series.name, series.rank, series.node = "the single process", None, None
    return series


def _is_usable(judge: Judge, reference: Series) -> bool:
    compared = reference.last() if judge.check.at else reference.values
    return reference.status == "ok" and bool(compared) and all(math.isfinite(v.number) for v in compared)
