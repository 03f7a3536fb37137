"""`equals: single_process`: the comparison with a reference run, and with its repeat."""

from __future__ import annotations

import math

from distlab.checks.metrics.arithmetic import show
from distlab.checks.metrics.judge import Judge
from distlab.checks.metrics.values import Series, has_failed, job_of, load
from distlab.history.history import History
from distlab.scenario.model.metrics import MetricCheck
from distlab.scenario.model.scenario import Scenario

_RIGHT = "a single process's"
_FIX = "Gather the ranks' sums and counts, or their predictions, and compute the value once."


def next_run(scenario: Scenario, history: History, check: MetricCheck) -> str | None:
    """The name of the run that a check still needs, if any."""
    judge = Judge(scenario, history, check)
    (published,) = judge.load(check.published)
    if published.status != "ok" or not published.values or has_failed(history, judge.job):
        return None
    for name in _run_names(judge):
        reference = _load(judge, name)
        if reference.status == "unread":
            return name
        if not _is_usable(judge, reference) or judge.are_alike(published, reference):
            break
    return None


def judge_single_process(judge: Judge, published: Series) -> str:
    what = judge.check.published.describe(0)
    if has_failed(judge.history, judge.job):
        message = f"{what} was not compared with a single process, since the job did not finish"
        judge.outcome.absences.append(judge.finding([published], message, None))
        return _RIGHT
    first, second = (_load(judge, name) for name in _run_names(judge))
    for reference in (first, second):
        if not _is_usable(judge, reference):
            why = "it did not finish" if reference.status == "unread" else reference.detail
            judge.outcome.unknown.append(
                f"the single-process run gave no value for {what} ({why or 'it is NaN or empty'}); "
                "adjust that run with `single_process: {command:, env:}`"
            )
            return _RIGHT
        if reference is first and judge.are_alike(published, first):
            judge.plot_pairs(published, judge.pair(published, [first], first.name), _RIGHT)
            return _RIGHT
    if judge.are_alike(second, first) or any(math.isnan(value.number) for value in published.values):
        judge.report(published, judge.pair(published, [first], first.name), _RIGHT)
        for finding in judge.outcome.findings:
            if "; it matches" not in finding.message:
                finding.fix = _FIX
    else:
        ends = f"ending at {show(first.values[-1].number)} and {show(second.values[-1].number)}"
        judge.outcome.unknown.append(
            f"two single-process runs differ on {what} ({ends}), so neither is the right answer; "
            "seed the job, or raise `tolerance`"
        )
    return _RIGHT


def _run_names(judge: Judge) -> tuple[str, str]:
    """Checks that make the same change to the same job share their runs."""
    checks = [check for check in judge.scenario.checks.metrics if check.equals.single_process]
    setups = [(job_of(judge.scenario, check.published), check.equals.single_process) for check in checks]
    distinct = [setup for index, setup in enumerate(setups) if setup not in setups[:index]]
    number = distinct.index((judge.job, judge.check.equals.single_process)) + 1
    name = "single-process" if number == 1 else f"single-process-{number}"
    return name, f"{name}-again"


def _load(judge: Judge, run: str) -> Series:
    (series,) = load(judge.history, judge.check.published, judge.job, [0], run)
    series.name, series.rank, series.node = "the single process", None, None
    return series


def _is_usable(judge: Judge, reference: Series) -> bool:
    compared = reference.last() if judge.check.at else reference.values
    return reference.status == "ok" and bool(compared) and not any(math.isnan(v.number) for v in compared)
