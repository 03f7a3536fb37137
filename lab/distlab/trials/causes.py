"""Tells when two findings, of one run or of two, come from the same bug."""

from __future__ import annotations

import re
from typing import NamedTuple

from distlab.history.result import Finding
from distlab.scenario.model.registry import installed_checks

_VARYING = re.compile(r"[0-9a-f]{8,}|\d+")


class Cause(NamedTuple):
    kind: str
    job: str | None
    place: str | None


def cause_of(finding: Finding) -> Cause:
    """What stays the same when the ranks, the nodes, the ports and the numbers in paths change."""
    if installed_checks().kinds[finding.kind].moves_with_shape:
        return Cause(finding.kind, finding.job, None)
    return Cause(finding.kind, finding.job, finding.source or (finding.path and _VARYING.sub("0", finding.path)))


def group_by_cause(findings: list[Finding]) -> list[list[Finding]]:
    """One run's findings as a list for each bug. Each list keeps the order given, first causes first."""
    groups: list[list[int]] = []
    for index, finding in enumerate(findings):
        related = [group for group in groups if any(_are_related(findings[each], finding) for each in group)]
        groups = [group for group in groups if group not in related]
        groups.append(sorted([index, *(each for group in related for each in group)]))
    return [[findings[each] for each in group] for group in sorted(groups)]


def _are_related(one: Finding, other: Finding) -> bool:
    if one.job != other.job:
        return False
    if cause_of(one) == cause_of(other) or "world-mismatch" in (one.kind, other.kind):
        return True
    if (one.source and one.source == other.source) or (one.path and one.path == other.path):
        return True
    # A library's native code writes many files of one folder, from no line that can be named.
    if one.path and other.path and one.kind == other.kind and not (one.source and other.source):
        return _top_folder(one.path) == _top_folder(other.path)
    return False


def _top_folder(path: str) -> str:
    return path.lstrip("/").partition("/")[0]
