"""Adds an audit's runs up to one result."""

from __future__ import annotations

import copy
import shlex
from dataclasses import replace

from distlab.checks.audit.confirming import ColdRuns
from distlab.checks.audit.runs import GIVEN, SHARED, AuditRuns, Showing
from distlab.checks.base import Outcome
from distlab.checks.evidence import lab_troubles
from distlab.checks.files.private_disks import MISSING_ON_NODE
from distlab.checks.judging import Assessment, conclude
from distlab.checks.planning import active_checks
from distlab.history.result import AuditRecord, ClusterTried, Finding, NotChecked, Note, Reason, Result, Verdict, worst
from distlab.protocol.audit import TrialLeftOut, TrialRun
from distlab.scenario.model.registry import installed_checks
from distlab.scenario.variants import has_open_disks
from distlab.trials.leads import suggested_by
from distlab.trials.trial import describe_shape, shape_of

_PRIVATE = "private disks, one for each node"


def judge_audit(audit: AuditRuns) -> Result:
    main = audit.given.main
    merged = Assessment(_outcomes(audit), _not_checked(audit), _notes(audit))
    cold = ColdRuns(audit)
    unrepeated = []
    for bug in audit.bugs():
        showing, is_confirmed = cold.confirmation(bug)
        outcome = merged.outcomes.setdefault(showing.check, Outcome())
        if is_confirmed is False:
            outcome.unknown.append(reason := _not_repeated(audit, showing))
            unrepeated.append((outcome, NotChecked(name=f"another {showing.finding.kind}", reason=reason)))
        else:
            alike = [each.finding for each in bug if each.trial == showing.trial]
            outcome.findings += [_placed(audit, bug, showing, each, is_confirmed) for each in alike]
    merged.not_checked = [each for each in merged.not_checked if each.name not in merged.outcomes]
    # A check that fails shows no reasons.
    merged.not_checked += [entry for outcome, entry in unrepeated if outcome.findings]
    # An interruption comes after the first run has been assessed.
    merged.outcomes["run"].unknown += lab_troubles("run", main.history)
    for trial in (each for each in main.history.of(TrialRun) if each.name not in audit.stored):
        merged.outcomes["run"].unknown.append(Reason("variant-missing", f"the run {trial.name} is not there"))
    result = conclude(main, merged)
    result.audit = AuditRecord(clusters=_clusters(audit))
    return result


def _not_repeated(audit: AuditRuns, showing: Showing) -> Reason:
    finding = showing.finding
    text = f"a warm run gave {finding.kind}, and a cold one did not: {finding.message}"
    if showing.trial != GIVEN:
        text = f"with {audit.trials[showing.trial].cluster}, {text}"
    if run := "/".join(filter(None, [showing.trial, *finding.runs[:1]])):
        text += f"; see the run {run}"
    return Reason("unstable", f"{text}; audit it with --cold")


def _outcomes(audit: AuditRuns) -> dict[str, Outcome]:
    """Without their findings. What could not be checked on private disks is taken from the shared one."""
    outcomes = {name: _in_trial(GIVEN, each) for name, each in audit.assessment(GIVEN).outcomes.items()}
    for name, other in audit.assessment(SHARED).outcomes.items() if SHARED in audit.trials else ():
        own, other = outcomes.get(name), _in_trial(SHARED, other)
        if own is None or (own.unknown and name != "run" and not other.unknown):
            outcomes[name] = other
        else:
            own.side_by_side += other.side_by_side
    order = list(installed_checks().by_name)
    return dict(sorted(outcomes.items(), key=lambda each: order.index(each[0]) if each[0] in order else len(order)))


def _in_trial(trial: str, outcome: Outcome) -> Outcome:
    tables = copy.deepcopy(outcome.side_by_side)
    for table in tables if trial != GIVEN else ():
        table.title += ", on a shared disk"
        table.runs = [name and f"{trial}/{name}" for name in table.runs]
    return replace(outcome, findings=[], unknown=[*outcome.unknown], side_by_side=tables)


def _placed(audit: AuditRuns, bug: list[Showing], showing: Showing, finding: Finding, cold: bool | None) -> Finding:
    placed = finding.model_copy(deep=True, update={"needs": _needs(audit, bug, showing), "confirmed": bool(cold)})
    if showing.trial != GIVEN:
        # Its time is on another run's clock.
        placed.runs, placed.time = [f"{showing.trial}/{name}" for name in finding.runs] or [showing.trial], None
    return placed


def _needs(audit: AuditRuns, bug: list[Showing], showing: Showing) -> str | None:
    shown_in = {each.trial for each in bug}
    if GIVEN in shown_in:
        other = audit.assessment(SHARED).outcomes.get(showing.check) if audit.has_succeeded(SHARED) else None
        if other is None or other.unknown or SHARED in shown_in:
            return None
        return f"{_PRIVATE}; it does not show on a shared disk. If your nodes share a folder, name it with --shared"
    if SHARED in shown_in and not _got_through_on_private_disks(audit, showing):
        # On private disks the job may just not have got as far.
        return None
    trial = audit.trials[SHARED if SHARED in shown_in else showing.trial]
    needs = f"{trial.cluster}: {_flags(trial)}"
    if SHARED in trial.conditions:
        needs += ". If your nodes share only some folders, name them with --shared; if none, pass --private-disks"
    return needs


def _got_through_on_private_disks(audit: AuditRuns, showing: Showing) -> bool:
    """An experiment ends at a file that a node lacks, and that hides whatever else is wrong."""
    kinds = [each.finding.kind for each in audit.showings_in(GIVEN) if each.check == showing.check]
    return audit.has_succeeded(GIVEN) and not (showing.finding.runs and MISSING_ON_NODE.name in kinds)


def _flags(trial: TrialRun) -> str:
    flags = [*(("--condition", each) for each in trial.conditions), *(("--shared", each) for each in trial.shared)]
    return " ".join(f"{flag} {shlex.quote(value)}" for flag, value in flags)


def _not_checked(audit: AuditRuns) -> list[NotChecked]:
    # Where the job failed on private disks, the shared one gives the better reason.
    source = SHARED if audit.has_succeeded(SHARED) and not audit.has_succeeded(GIVEN) else GIVEN
    idle = {each.name: each for trial in (GIVEN, source) for each in audit.assessment(trial).not_checked}
    on_private_disks = audit.assessment(GIVEN).outcomes
    for check, shared in audit.assessment(SHARED).outcomes.items() if SHARED in audit.trials else ():
        still_left_out = {part.name: part for part in shared.left_out}
        if check in on_private_disks and not shared.unknown:
            for made in {part.name for part in on_private_disks[check].left_out} - still_left_out.keys():
                idle.pop(made, None)
        # What is in the way of a part on the shared disk too is the thing to mend.
        idle |= {name: part for name, part in still_left_out.items() if name in idle}
    left_out = [NotChecked(name=each.what, reason=each.why) for each in audit.given.main.history.of(TrialLeftOut)]
    for name, trial in audit.trials.items():
        if excuse := audit.excuse(name):
            left_out.append(NotChecked(name=trial.cluster, reason=excuse))
        elif _verdict(audit, name) == "unknown" and _verdict(audit, GIVEN) != "unknown":
            reasons = (why for outcome in audit.assessment(name).outcomes.values() for why in outcome.unknown)
            left_out.append(NotChecked(name=trial.cluster, reason=next(reasons)))
    return [*idle.values(), *left_out]


def _notes(audit: AuditRuns) -> list[Note]:
    """Those of the plain clusters, but for any that asks for a test which the audit has dealt with."""
    trials = [GIVEN, *([SHARED] if SHARED in audit.trials else [])]
    notes = {(note.kind, note.message): note for trial in trials for note in audit.assessment(trial).notes}
    tried = {each.partition(":")[0] for trial in audit.trials.values() for each in trial.conditions}
    if not has_open_disks(audit.given.main.scenario):
        tried.add(SHARED)
    unused = [
        {note.message for note in audit.assessment(trial).notes if note.kind == "unused-accept"}
        for trial in (GIVEN, *audit.trials)
    ]
    accepted = {
        (note.kind, note.path): note
        for trial in audit.trials
        for note in audit.assessment(trial).notes
        if note.message.startswith("accepted")
    }
    for note in notes.values():
        accepted.pop((note.kind, note.path), None)

    def still_holds(note: Note) -> bool:
        if note.kind == "unused-accept":
            return all(note.message in each for each in unused)
        suggested = {each.name for each in suggested_by(note)}
        return not (suggested and suggested <= tried)

    return [*filter(still_holds, notes.values()), *accepted.values()]


def _verdict(audit: AuditRuns, trial: str) -> Verdict:
    outcomes = audit.assessment(trial).outcomes.values()
    return worst("fail" if each.findings else "unknown" if each.unknown else "pass" for each in outcomes)


def _clusters(audit: AuditRuns) -> list[ClusterTried]:
    scenario = audit.given.main.scenario
    own = [each.name for each in scenario.cluster.conditions]
    own += [f"shared {', '.join(scenario.cluster.shared)}"] if scenario.cluster.shared else []
    own += ["private disks"] if not scenario.cluster.shared and SHARED not in own else []
    clusters = {GIVEN: f"{describe_shape(shape_of(scenario))}, with {', '.join(own)}"}
    clusters |= {name: f"with {trial.cluster}" for name, trial in audit.trials.items()}
    made = dict.fromkeys(check for name in clusters for check in audit.assessment(name).outcomes)
    return [
        ClusterTried(
            cluster=cluster,
            run=name or None,
            verdict=_verdict(audit, name),
            failed=list(dict.fromkeys(each.check for each in audit.showings_in(name))),
            left_out=[each for each in _turned_off(audit, name) if each in made],
        )
        for name, cluster in clusters.items()
    ]


def _turned_off(audit: AuditRuns, trial: str) -> list[str]:
    on = {each.name for each in active_checks(audit.runs_of(trial).main.scenario)}
    return [each.name for each in active_checks(audit.given.main.scenario) if each.name not in on]
