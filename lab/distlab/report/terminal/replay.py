"""How a replay compares with the run that it repeats."""

from __future__ import annotations

import re

from distlab.base.words import counted, spans
from distlab.history.result import Finding, Result

_MOST_NAMED = 6


def compare(before: Result, after: Result) -> list[str]:
    """One sentence, and then the differences if there are any."""
    if after.cells and not before.cells:
        alike = sum(run.verdict == before.verdict and _findings(run) == _findings(before) for run in after.cells)
        what = "the same findings came back" if before.findings else "the result was the same"
        return [f"{what} in {alike} of {counted(len(after.cells), 'run')}"]
    old, new = _findings(before), _findings(after)
    if old == new and before.verdict == after.verdict:
        return ["the same findings came back" if old else f"the same result: {after.verdict}, with no findings"]
    if after.verdict == "unknown" and not new:
        return [f"nothing can be compared: that run was {_article(before.verdict)}, and this one is unknown"]
    if old == new:
        return [f"that run was {_article(before.verdict)}, and this one is {_article(after.verdict)}"]
    if not new:
        headline = "the findings did not come back"
    elif {kind for kind, _ in old} == {kind for kind, _ in new}:
        headline = "the same kinds of finding came back, in other places"
    else:
        headline = "the findings differ"
    lines = [
        f"{label}: {kind}{where}"
        for label, ones in (("gone", old - new), ("new", new - old))
        for kind, where in sorted(ones)
    ]
    return [headline, *lines[:_MOST_NAMED], *[f"and {len(lines) - _MOST_NAMED} more"] * (len(lines) > _MOST_NAMED)]


def _article(verdict: str) -> str:
    return verdict if verdict == "unknown" else f"a {verdict}"


def _findings(result: Result) -> set[tuple[str, str]]:
    if not result.cells:
        return {(finding.kind, _where(finding)) for finding in result.findings}
    return {(each.kind, f"{_where(each)} in {run.cell}") for run in result.cells for each in run.findings}


def _where(finding: Finding) -> str:
    """Ports, line numbers and the numbers in a file's name change from run to run with no change of cause."""
    facts = [finding.job, finding.ranks and f"rank {spans(finding.ranks)}", re.sub(r"\d+", "N", finding.path or "")]
    return f" ({', '.join(str(fact) for fact in facts if fact)})" if any(facts) else ""
