"""Runs every check on a history, and adds them up to a verdict."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import NamedTuple

from distlab.checks.failure.check import check_run
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.faults import check_faults
from distlab.checks.files.check import check_files, shape_of
from distlab.checks.files.rank_zero import check_rank_zero_only
from distlab.checks.metrics import check_metrics
from distlab.checks.outcome import Outcome
from distlab.checks.ports import check_ports
from distlab.checks.training.replicas import check_replicas
from distlab.history.history import History
from distlab.history.result import FAILURE_KINDS, CheckResult, Finding, Note, Result, Verdict, worst
from distlab.protocol.events import LabTrouble, Remark
from distlab.scenario.model.scenario import Accept, Scenario

_MAX_FINDINGS_PER_CHECK = 50


class Check(NamedTuple):
    run: Callable[[Scenario, History], Outcome]
    applies: Callable[[Scenario], object] = lambda _: True
    needs_watcher: bool = False


CHECKS = {
    "run": Check(check_run),
    "files": Check(check_files, needs_watcher=True),
    "ports": Check(check_ports, needs_watcher=True),
    "rank_zero_only": Check(check_rank_zero_only, lambda scenario: scenario.checks.rank_zero_only, True),
    "metrics": Check(check_metrics, lambda scenario: scenario.checks.metrics),
    "replicas": Check(check_replicas, lambda scenario: scenario.checks.replicas),
    "faults": Check(check_faults, lambda scenario: scenario.faults),
}


def judge(scenario: Scenario, history: History) -> Result:
    outcomes = {name: _run(name, check, scenario, history) for name, check in CHECKS.items() if check.applies(scenario)}
    _settle_absences(scenario, history, outcomes)
    notes = [Note(kind=each.kind, message=each.message, job=each.job) for each in history.of(Remark)]
    notes += [note for outcome in outcomes.values() for note in outcome.notes]
    notes += _apply_accept(scenario, history, outcomes)
    checks = [_conclude(name, outcome) for name, outcome in outcomes.items()]
    run = history.run
    result = Result(verdict=worst(check.verdict for check in checks), checks=checks, notes=notes)
    result.runtime, result.seed, result.warm, result.gpus = run.runtime or None, run.seed, run.warm, run.gpus
    if scenario.expect is not None:
        result.expected = scenario.expect
        result.verdict = _against_expectation(result, history)
    return result


def _run(name: str, check: Check, scenario: Scenario, history: History) -> Outcome:
    troubles = [each.reason for each in history.of(LabTrouble) if each.check in (name, "run")]
    if not history.run.runtime:
        return Outcome(unknown=troubles or ["the history has no record of a cluster"])
    if check.needs_watcher and not history.run.watched:
        return Outcome(unknown=["the watcher was off (--no-watch), so files and ports were not seen"])
    try:
        outcome = check.run(scenario, history)
    except Exception:
        return Outcome(unknown=[*troubles, f"the check crashed; please report this.\n{traceback.format_exc()}"])
    if troubles:
        # What was seen still stands, but nothing can be concluded from what was not.
        outcome.unknown, outcome.absences = troubles, []
        outcome.findings = [] if name == "metrics" and any("events" in each for each in troubles) else outcome.findings
    return outcome


def _settle_absences(scenario: Scenario, history: History, outcomes: dict[str, Outcome]) -> None:
    """A dump or a metric that is absent after a job's failure is its consequence, and no second finding."""
    run = outcomes["run"]
    failure = next((each for each in run.findings if each.kind in FAILURE_KINDS), None)
    is_excused = bool(run.unknown) and (
        any(history.ending(job) is None or FailedJob.of(scenario, history, job) for job in scenario.jobs)
        or any("--gpus" in each for each in run.unknown)
    )
    for outcome in outcomes.values():
        if outcome.absences and failure:
            failure.consequences += [each.message for each in outcome.absences]
            outcome.unknown.append(f"the job {failure.job} failed before this could be checked")
        elif outcome.absences and is_excused:
            outcome.unknown += run.unknown
        else:
            outcome.findings += outcome.absences
    if failure and failure.kind == "missing-on-node":
        outcomes["files"].findings = [each for each in outcomes["files"].findings if each.path != failure.path]


def _accepts(entry: Accept, finding: Finding, history: History) -> bool:
    path = finding.path
    is_its_path = entry.path is None or (path is not None and history.matches(entry.path, history.absolute(path)))
    return (
        entry.kind == finding.kind
        and is_its_path
        and entry.port in (None, finding.port)
        and entry.job in (None, finding.job)
    )


def _apply_accept(scenario: Scenario, history: History, outcomes: dict[str, Outcome]) -> list[Note]:
    notes = []
    for entry in scenario.accept:
        accepted = []
        for outcome in outcomes.values():
            accepted += [each for each in outcome.findings if _accepts(entry, each, history)]
            outcome.findings = [each for each in outcome.findings if not _accepts(entry, each, history)]
        for each in _merge_alike(accepted):
            message = f"accepted{f' ({entry.reason})' if entry.reason else ''}: {each.message}"
            notes.append(
                Note(
                    kind=each.kind,
                    message=message,
                    job=each.job,
                    ranks=each.ranks,
                    path=each.path,
                    port=each.port,
                )
            )
        if not accepted:
            what = " ".join(str(part) for part in (entry.kind, entry.path, entry.port, entry.job) if part)
            notes.append(Note(kind="unused-accept", message=f"`accept` names {what}, and nothing matched it"))
    return notes


def _merge_alike(findings: list[Finding]) -> list[Finding]:
    """One bug that touches a series of numbered files is one finding."""
    groups: dict[object, list[Finding]] = {}
    for index, each in enumerate(findings):
        is_about_a_file = each.kind in ("write-conflict", "non-zero-writer")
        key = (each.kind, each.job, shape_of(each.path or ""), tuple(each.ranks)) if is_about_a_file else index
        groups.setdefault(key, []).append(each)
    for first, *others in groups.values():
        if others:
            first.evidence.append(f"the same happened to {len(others)} more, such as {others[0].path}")
    merged = [group[0] for group in groups.values()]
    if len(merged) > _MAX_FINDINGS_PER_CHECK:
        merged[_MAX_FINDINGS_PER_CHECK - 1].evidence.append(
            f"{len(merged) - _MAX_FINDINGS_PER_CHECK} more are left out"
        )
    return merged[:_MAX_FINDINGS_PER_CHECK]


def _conclude(name: str, outcome: Outcome) -> CheckResult:
    verdict: Verdict = "fail" if outcome.findings else "unknown" if outcome.unknown else "pass"
    return CheckResult(
        name=name,
        verdict=verdict,
        findings=_merge_alike(outcome.findings),
        reason="; ".join(dict.fromkeys(outcome.unknown)) if verdict == "unknown" else None,
        summary=outcome.summary if verdict == "pass" else None,
        comparisons=outcome.comparisons,
    )


def _against_expectation(result: Result, history: History) -> Verdict:
    found, expected = {finding.kind for finding in result.findings}, set(result.expected or [])
    if found - expected:
        return "fail"
    is_unsure = any(check.verdict == "unknown" for check in result.checks)
    if found == expected:
        return "unknown" if history.of(LabTrouble) or (is_unsure and not found) else "pass"
    return "unknown" if is_unsure and not found else "fail"
