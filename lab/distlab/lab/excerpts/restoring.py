"""A stored run that is judged again takes its code from the stored result, since the project may have changed."""

from __future__ import annotations

from distlab.history.result import Finding


def restore_code(findings: list[Finding], stored: list[Finding]) -> None:
    code = {each.source: each.code for each in stored if each.code}
    calls = {_identity(each): each.calls for each in stored}
    for finding in findings:
        finding.code, finding.calls = code.get(finding.source), calls.get(_identity(finding), [])


def _identity(finding: Finding) -> tuple[object, ...]:
    """Without its words, which another release may choose differently."""
    return finding.kind, finding.job, finding.source, finding.path, finding.port, *finding.ranks, *finding.runs
