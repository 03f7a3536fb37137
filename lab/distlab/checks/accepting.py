"""Shapes the checks' findings: `accept` turns some into notes, and those with one cause become one."""

from __future__ import annotations

from distlab.base.paths import shape_of
from distlab.checks.base import Outcome
from distlab.history.history import History
from distlab.history.result import Finding, Note
from distlab.scenario.model.registry import installed_checks
from distlab.scenario.model.scenario import Accept, Scenario

_MAX_FINDINGS_PER_CHECK = 50


def _accepts(entry: Accept, finding: Finding, history: History) -> bool:
    path = finding.path
    is_its_path = entry.path is None or (path is not None and history.matches(entry.path, history.absolute(path)))
    return (
        entry.kind == finding.kind
        and is_its_path
        and entry.port in (None, finding.port)
        and entry.job in (None, finding.job)
    )


def is_accepted(scenario: Scenario, finding: Finding, history: History) -> bool:
    return any(_accepts(entry, finding, history) for entry in scenario.accept)


def apply_accept(scenario: Scenario, history: History, outcomes: dict[str, Outcome]) -> list[Note]:
    notes = []
    for outcome in outcomes.values():
        if outcome.summary and any(is_accepted(scenario, each, history) for each in outcome.findings):
            outcome.summary = f"apart from what is accepted, {outcome.summary}"
    for entry in scenario.accept:
        accepted = []
        for outcome in outcomes.values():
            accepted += [each for each in outcome.findings if _accepts(entry, each, history)]
            outcome.findings = [each for each in outcome.findings if not _accepts(entry, each, history)]
        for each in merge_alike(accepted):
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


def merge_alike(findings: list[Finding]) -> list[Finding]:
    """One bug that touches several files from one line, or a series of numbered files, is one finding."""
    groups: dict[object, list[Finding]] = {}
    keys_by_shape: dict[object, object] = {}
    for index, each in enumerate(findings):
        key: object = index
        if installed_checks().kinds[each.kind].repeats_per_file:
            # Only the first few files of a series have a source line.
            culprits = (each.kind, each.job, tuple(each.ranks))
            shape = (culprits, shape_of(each.path or ""))
            key = keys_by_shape.setdefault(shape, (culprits, each.source) if each.source else shape)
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
