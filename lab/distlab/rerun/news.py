"""Which findings an edit has brought, and which it has fixed."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from distlab.base.paths import shape_of
from distlab.history.result import Finding, Result


class _Open(NamedTuple):
    cell: str | None
    check: str
    finding: Finding

    @property
    def cause(self) -> tuple[object, ...]:
        """An edit moves lines, and ranks and the numbers in a file's name change from run to run."""
        finding = self.finding
        file = (finding.source or "").rpartition(":")[0]
        return self.cell, finding.kind, finding.job, shape_of(finding.path or ""), file, *finding.what

    def __str__(self) -> str:
        finding = self.finding
        facts = [("of", finding.path), ("at", finding.source), ("in", self.cell)]
        return " ".join([finding.kind, *(f"{word} {fact}" for word, fact in facts if fact)])


class News:
    def __init__(self) -> None:
        self._open: list[_Open] | None = None

    def after(self, result: Result) -> list[tuple[str, str]]:
        """Labels and texts. There are none for the first run."""
        runs = [(_cell_of(run), run) for run in result.cells or [result]]
        found: list[_Open] = []
        for cell, run in runs:
            found += _without([_Open(cell, c.name, f) for c in run.checks for f in c.findings], found)
        if self._open is None:
            self._open = found
            return []
        new, gone = _without(found, self._open), _without(self._open, found)
        fixed = [each for each in gone if all(_has_checked(run, each) for cell, run in runs if cell == each.cell)]
        unsettled = [each for each in gone if each not in fixed]
        # After a pass, what is left was accepted or is no longer checked.
        self._open = found + (unsettled if result.verdict != "pass" else [])
        groups = {"new": new, "fixed": fixed, "still": _without(found, new)}
        lines = [(label, str(each)) for label, group in groups.items() for each in group]
        return lines + [("not seen", f"{each}, but this run could not tell whether it is fixed") for each in unsettled]


def _cell_of(run: Result) -> str | None:
    """Repeats of one cell count as one."""
    return (run.cell or "").partition("repeat-")[0].rstrip("_") or None


def _without(these: list[_Open], those: list[_Open]) -> list[_Open]:
    left, kept = Counter(each.cause for each in those), []
    for each in these:
        left[each.cause] -= 1
        if left[each.cause] < 0:
            kept.append(each)
    return kept


def _has_checked(run: Result, earlier: _Open) -> bool:
    """A job that fails may never have got to the bug."""
    verdicts = {check.name: check.verdict for check in run.checks}
    is_accepted = any(note.kind == earlier.finding.kind for note in run.notes)
    return verdicts.get("run") == "pass" and verdicts.get(earlier.check, "unknown") != "unknown" and not is_accepted
