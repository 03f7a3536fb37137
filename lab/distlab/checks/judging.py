"""Runs every check on a run and its variants, and adds them up to a verdict."""

from __future__ import annotations

from dataclasses import dataclass

from distlab.checks import evidence
from distlab.checks.accepting import apply_accept, merge_alike
from distlab.checks.base import Outcome
from distlab.checks.failure.failed_job import FailedJob
from distlab.checks.planning import ActiveCheck, active_checks
from distlab.history.result import FAILURE_KINDS, CheckResult, NotChecked, Note, Reason, Result, Verdict, code_of, worst
from distlab.history.runs import MissingEvidence, Run, Runs
from distlab.protocol.audit import BudgetSpent
from distlab.protocol.events import LabTrouble, Remark
from distlab.scenario.model.registry import installed_checks

# With part of the evidence gone, a check may take what is left for the whole.
_LOSSES = ("evidence-lost", "probe-failed", "variant-missing")
# The run was not the one that the scenario describes, or was not seen whole. So finding what is expected is no pass.
_SPOILS_THE_RUN = (
    *_LOSSES,
    *(
        "fault-never-fired",
        "variant-failed",
        "crashed",
        "lab-error",
        "no-fuse",
        "node-lost",
        "not-allowed",
        "out-of-memory",
        "imported-twice",
        "interrupted",
        "not-installed",
        "slurm-unsupported",
    ),
)


@dataclass
class Assessment:
    """What the checks make of a run, with `accept` applied."""

    outcomes: dict[str, Outcome]
    not_checked: list[NotChecked]
    notes: list[Note]


def judge(runs: Runs) -> Result:
    return conclude(runs.main, assess(runs))


def assess(runs: Runs) -> Assessment:
    scenario, history = runs.main.scenario, runs.main.history
    outcomes = {active.name: _judge_one(active, runs) for active in active_checks(scenario)}
    outcomes |= _of_absent_checks(runs.main)
    not_checked = _set_aside_idle_checks(runs.main, outcomes)
    not_checked += [each for outcome in outcomes.values() for each in outcome.left_out]
    _settle_absences(runs.main, outcomes)
    notes = [Note(kind=each.kind, message=each.message, job=each.job) for each in history.of(Remark)]
    notes += [Note(kind="broken-check", message=why) for why in installed_checks().broken.values()]
    notes += [note for outcome in outcomes.values() for note in outcome.notes]
    notes += apply_accept(scenario, history, outcomes)
    return Assessment(outcomes, not_checked, notes)


def conclude(main: Run, assessment: Assessment) -> Result:
    scenario, run, outcomes = main.scenario, main.history.run, assessment.outcomes
    checks = [_conclude_one(name, outcome) for name, outcome in outcomes.items()]
    result = Result(verdict=worst(each.verdict for each in checks), checks=checks)
    result.not_checked, result.notes = assessment.not_checked, assessment.notes
    result.runtime, result.seed, result.warm, result.gpus = run.runtime or None, run.seed, run.warm, run.gpus
    if scenario.expect is not None:
        result.expected = scenario.expect
        result.verdict = _against_expectation(result, outcomes)
    return result


def _judge_one(active: ActiveCheck, runs: Runs) -> Outcome:
    history = runs.main.history
    of_the_lab = evidence.lab_troubles(active.name, history)
    if not history.run.runtime:
        return Outcome(unknown=[*of_the_lab] or [Reason("lab-error", "the history has no record of a cluster")])
    if any(each.check == active.name != "run" and each.code == "crashed" for each in history.of(LabTrouble)):
        return Outcome(unknown=[*of_the_lab])
    try:
        if reason := evidence.why_unrecorded(active, history):
            return Outcome(unknown=[reason]) if reason.code == "not-watched" else Outcome(nothing_to_check=reason)
        if any(each.check == active.name for each in history.of(BudgetSpent)):
            return _of_unfinished_check(active, runs)
        troubles = evidence.troubles(active, runs)
        if evidence.has_nothing_probed(active, history):
            outcome = Outcome(nothing_to_check="the jobs ran no Python, so its probe saw nothing")
        else:
            outcome = _call_judge(active, runs)
    except Exception:
        return Outcome(unknown=[*of_the_lab, active.crash()])
    is_idle = outcome.nothing_to_check and not outcome.findings and active.name not in runs.main.scenario.checks
    if is_idle and troubles and troubles == list(evidence.unprobed_ranks(active, history)):
        # No one asked for it, and nothing suggests that the job has what it looks for.
        outcome.nothing_to_check = troubles[0]
    elif troubles:
        # Nothing can be concluded from what was not seen.
        outcome.unknown, outcome.absences, outcome.nothing_to_check = [*troubles], [], None
        if not active.check.findings_outlast_losses and any(each.code in _LOSSES for each in troubles):
            outcome.findings = []
    return outcome


def _of_unfinished_check(active: ActiveCheck, runs: Runs) -> Outcome:
    """What it found in the runs that it got stands, and it passes nothing."""
    if not evidence.troubles(active, runs) and (outcome := _call_judge(active, runs)).findings:
        return outcome
    return Outcome(nothing_to_check="the budget ran out; raise --budget, or shorten the job with --until-step")


def _call_judge(active: ActiveCheck, runs: Runs) -> Outcome:
    try:
        outcome = active.check.judge(active.settings, runs)
    except MissingEvidence as missing:
        # A variant has no variants of its own.
        is_a_variant = runs.main.history.run.variant and missing.reason.code == "variant-missing"
        return Outcome(nothing_to_check=missing.reason) if is_a_variant else Outcome(unknown=[missing.reason])
    if not isinstance(outcome, Outcome):
        raise TypeError(f"`judge` returns an Outcome, and not {outcome!r}")
    outcome = outcome.checked()
    declared = {kind.name for kind in active.check.kinds}
    if undeclared := {each.kind for each in (*outcome.findings, *outcome.absences)} - declared:
        raise ValueError(f"its `kinds` lack {min(undeclared)!r}")
    return outcome


def _of_absent_checks(run: Run) -> dict[str, Outcome]:
    """A stored run may have been made with another package's check."""
    names = [*(name for name, choice in run.scenario.checks.items() if choice is not False), *run.history.run.checks]
    return {
        name: Outcome(unknown=[Reason("not-installed", f"the check {name} is not installed here")])
        for name in names
        if name not in installed_checks().by_name and run.scenario.checks.get(name) is not False
    }


def _set_aside_idle_checks(run: Run, outcomes: dict[str, Outcome]) -> list[NotChecked]:
    """Of the checks that had nothing to look at, those that the user asked for are unknown."""
    not_checked = []
    for name, outcome in list(outcomes.items()):
        if (why := outcome.nothing_to_check) is None or outcome.findings or outcome.absences or outcome.unknown:
            continue
        if name in run.scenario.checks and not run.history.run.variant:
            outcome.unknown.append(why if isinstance(why, Reason) else Reason("nothing-compared", why))
        else:
            not_checked.append(NotChecked(name=name, reason=why))
            del outcomes[name]
    return not_checked


def _settle_absences(main: Run, outcomes: dict[str, Outcome]) -> None:
    """A dump or a metric that is absent after a job's failure is its consequence, and no second finding."""
    run = outcomes["run"]
    failure = next((each for each in run.findings if each.kind in FAILURE_KINDS), None)
    scenario, history = main.scenario, main.history
    is_cut_short = any(history.ending(job) is None or FailedJob.of(scenario, history, job) for job in scenario.jobs)
    is_excused = any(is_cut_short or code_of(each) == "no-gpu" for each in run.unknown)
    for outcome in outcomes.values():
        if outcome.absences and failure:
            failure.consequences += [each.message for each in outcome.absences]
            outcome.unknown.append(Reason("job-failed", f"the job {failure.job} failed before this could be checked"))
        elif outcome.absences and is_excused:
            outcome.unknown += run.unknown
        else:
            outcome.findings += outcome.absences
    for name, check in installed_checks().by_name.items():
        # Another check that knows this kind of failure has found the same thing at the same file.
        if failure and name in outcomes and outcomes[name] is not run:
            if any(kind.name == failure.kind for kind in check.kinds):
                outcomes[name].findings = [each for each in outcomes[name].findings if each.path != failure.path]


def _conclude_one(name: str, outcome: Outcome) -> CheckResult:
    verdict: Verdict = "fail" if outcome.findings else "unknown" if outcome.unknown else "pass"
    check = CheckResult(
        name=name,
        verdict=verdict,
        findings=merge_alike(outcome.findings),
        summary=outcome.summary if verdict == "pass" else None,
        comparisons=outcome.comparisons,
        side_by_side=outcome.side_by_side,
    )
    if verdict == "unknown":
        _give_reasons(check, outcome.unknown)
    return check


def _give_reasons(check: CheckResult, reasons: list[str]) -> None:
    check.reason = "; ".join(dict.fromkeys(reasons))
    check.reason_codes = list(dict.fromkeys(map(code_of, reasons)))


def _against_expectation(result: Result, outcomes: dict[str, Outcome]) -> Verdict:
    found, expected = {finding.kind for finding in result.findings}, set(result.expected or [])
    if found - expected:
        return "fail"
    is_in_doubt = False
    for check in result.checks:
        doubts = [each for each in outcomes[check.name].unknown if not found or code_of(each) in _SPOILS_THE_RUN]
        if doubts:
            is_in_doubt = True
            _give_reasons(check, outcomes[check.name].unknown)
    return "unknown" if is_in_doubt else "pass" if found == expected else "fail"
