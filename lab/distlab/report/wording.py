"""The sentences about a result that the terminal, the page and CI all use."""

from __future__ import annotations

import re
from collections import Counter

from distlab.base.words import counted
from distlab.history.result import Finding, Result
from distlab.report.text import clip


def headline(result: Result) -> str:
    """What follows the verdict's own word."""
    if repeats_of(result):
        text = how_often(result.cells)
    elif result.cells:
        tally = Counter(cell.verdict for cell in result.cells)
        parts = [f"{tally[each]} {each}" for each in ("fail", "unknown", "pass") if tally[each]]
        text = f"{counted(len(result.cells), 'cell')}: {', '.join(parts)}"
    elif result.verdict == "unknown":
        text = "the lab could not tell, so this is not a pass"
    elif result.expected is not None:
        text = _against_expectation(result)
    else:
        text = counted(len(result.findings), "finding") if result.findings else "no findings"
    return f"{text} (interrupted)" if result.interrupted else text


def _against_expectation(result: Result) -> str:
    expected = list(dict.fromkeys(result.expected or []))
    found = list(dict.fromkeys(finding.kind for finding in result.findings))
    if set(expected) == set(found):
        return f"found {', '.join(found) or 'nothing'}, as the scenario expects"
    return f"expected {', '.join(expected) or 'no findings'}, but found {', '.join(found) or 'nothing'}"


def is_expected(finding: Finding, result: Result) -> bool:
    return finding.kind in (result.expected or [])


def explain_command(kind: str) -> str:
    return f"distlab explain {kind}"


def gist(result: Result) -> str:
    """The one line that stands for a run in a list: its first cause, or why it is unknown."""
    if result.verdict == "unknown" and result.reasons:
        return result.reasons[0]
    if result.verdict == "fail" and result.expected is None and result.findings:
        first, *others = result.findings
        return f"{first.kind}: {first.message}" + (f" (and {len(others)} more)" if others else "")
    return headline(result)


def brief_gist(result: Result) -> str:
    return clip(gist(result).split("\n")[0], 120)


def repeats_of(result: Result) -> dict[str, list[Result]]:
    """The runs of `--repeat` by the cell that they repeat, which is "" with no matrix. Empty for other results."""
    groups: dict[str, list[Result]] = {}
    for run in result.cells:
        if not (named := re.fullmatch(r"(?:(.+)_)?repeat-\d+", run.cell or "")):
            return {}
        groups.setdefault(named[1] or "", []).append(run)
    return groups


def how_often(runs: list[Result]) -> str:
    tally, total = Counter(run.verdict for run in runs), counted(len(runs), "run")
    unknown = f", {tally['unknown']} unknown" if tally["unknown"] else ""
    if not tally["fail"]:
        return f"{tally['pass']} of {total} passed{unknown}"
    return f"{tally['fail']} of {total} failed ({tally['fail'] / len(runs):.0%}){unknown}"


def setting(result: Result) -> list[str]:
    """Where a run took place, with all that sets it apart from a real cluster's cold start."""
    runs = result.cells or [result]
    runtimes = sorted({run.runtime for run in runs if run.runtime})
    facts = [f"{' and '.join(runtimes)} runtime"] if runtimes else []
    facts += [f"{gpus} GPUs" for gpus in sorted({run.gpus for run in runs} - {"none"})]
    if any(run.warm for run in runs):
        facts.append("warm start")
    if result.seed is not None:
        facts.append(f"seed {result.seed}")
    if result.seconds is not None:
        facts.append(f"{result.seconds:.1f} s")
    return facts


def runs_of(result: Result) -> list[tuple[str, Result]]:
    """The cells of a matrix by name, or the run itself."""
    cells = [(cell.cell or f"cell {index}", cell) for index, cell in enumerate(result.cells)]
    return cells or [(result.cell or "", result)]
