"""The short verdict that ends a run, with the first cause first."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from distlab.base.words import counted
from distlab.history.result import AuditRecord, Finding, Result, Verdict, worst
from distlab.report.scorecard import describe_cluster, scorecard
from distlab.report.text import clip, for_log
from distlab.report.wording import (
    brief_gist,
    explain_command,
    headline,
    how_often,
    is_expected,
    repeats_of,
    runs_of,
    setting,
)

if TYPE_CHECKING:
    from rich.console import Console

_BADGES = {"pass": "bold black on green", "fail": "bold white on red", "unknown": "bold black on yellow"}
_COLOURS = {"pass": "green", "fail": "bold red", "unknown": "bold yellow"}
_STANDING_COLOURS = {"holds": "green", "fails": "bold red", "unknown": "bold yellow", "not checked": "yellow"}
_LABEL_WIDTH = 11
_FULL_FINDINGS = 3
_BRIEF_FINDINGS = 5
_FULL_CELLS = 3
_NOTES = 6
_DETAIL_LINES = {"evidence": 12, "then": 4, "fix": 8}
_LONGEST_TEXT = 1000


@dataclass(frozen=True)
class _Line:
    label: str = ""
    text: str = ""
    label_style: str = "dim"
    text_style: str = ""
    verbatim: bool = False
    """For a command or a path, which must survive being copied."""


def verdict_text(result: Result, *, reproduce: str | None = None) -> str:
    """The verdict as plain, unwrapped lines."""
    return "\n".join(for_log(line.label + line.text).rstrip() for line in _lines(result, reproduce))


def print_verdict(result: Result, console: Console | None, *, reproduce: str | None = None) -> None:
    if console is None:
        print(verdict_text(result, reproduce=reproduce), flush=True)
        return
    from rich.text import Text

    printed = []
    for line in _lines(result, reproduce):
        label = for_log(line.label, console.encoding)
        head = Text.assemble((label.rstrip(), line.label_style), label[len(label.rstrip()) :])
        if line.label_style in _BADGES.values() and console.color_system:
            head = Text.assemble((f" {label.strip()} ", line.label_style), " ")
        body = Text(for_log(line.text, console.encoding), line.text_style)
        room = console.width - head.cell_len
        wraps = console.is_terminal and not line.verbatim and body.cell_len > room >= 30
        first, *rest = body.wrap(console, room) if wraps else [body]
        printed += [head + first, *(Text(" " * head.cell_len) + each for each in rest)]
    for each in printed:
        each.rstrip()
    console.print(Text("\n").join(printed), soft_wrap=True)


def _lines(result: Result, reproduce: str | None) -> Iterator[_Line]:
    yield _Line(f"{result.verdict.upper()}  ", headline(result), _BADGES[result.verdict], "bold")
    yield from _matrix(result) if result.cells else _causes(result, _FULL_FINDINGS)
    if not result.audit and (checked := list(_checked(result))):
        yield _Line()
        yield from checked
    if notes := list(_notes(result)):
        yield _Line()
        yield from notes
    if result.audit:
        yield _Line()
        yield from _scorecard(result, result.audit)
    yield _Line()
    if facts := setting(result):
        yield _Line("ran on".ljust(_LABEL_WIDTH), ", ".join(facts))
    if result.folder:
        yield _Line("run folder".ljust(_LABEL_WIDTH), result.folder, verbatim=True)
    if result.folder and result.audit and result.audit.scenario:
        command = shlex.join(["pytest", f"{result.folder}/{result.audit.scenario}"])
        yield _Line("as a test".ljust(_LABEL_WIDTH), command, verbatim=True)
    if reproduce:
        yield _Line("reproduce".ljust(_LABEL_WIDTH), reproduce, text_style="bold", verbatim=True)


def _labelled(label: str, texts: list[str], style: str = "dim", limit: int = 12) -> Iterator[_Line]:
    """Texts under one label. Of too many lines the end is kept too, where a traceback has its point."""
    lines = [clip(line, _LONGEST_TEXT) for text in texts for line in text.rstrip().split("\n")]
    if len(lines) > limit + 1:
        tail = limit // 3
        skipped = f"... {len(lines) - limit} more lines in report.html"
        lines = [*lines[: limit - tail], skipped, *lines[len(lines) - tail :]]
    label = f"{label} ".ljust(_LABEL_WIDTH)
    for index, line in enumerate(lines):
        yield _Line(" " * len(label) if index else label, line, style)


def _causes(result: Result, in_full: int) -> Iterator[_Line]:
    findings = sorted(result.findings, key=lambda finding: is_expected(finding, result))
    # Findings of one kind tend to share a cause and a fix, so only the first of each is spelled out.
    firsts: dict[str, Finding] = {}
    for finding in findings:
        firsts.setdefault(finding.kind, finding)
    full = list(firsts.values())[:in_full]
    for index, finding in enumerate(full):
        yield _Line()
        yield from _finding(finding, result, with_code=all(finding.source != each.source for each in full[:index]))
    rest = [finding for finding in findings if not any(finding is each for each in full)]
    if rest:
        yield _Line()
    fixes = {finding.fix for finding in full}
    for finding in rest[:_BRIEF_FINDINGS]:
        yield _title(finding, result)
        if finding.fix and finding.fix not in fixes:
            fixes.add(finding.fix)
            yield from _labelled("  fix", [finding.fix], "green", _DETAIL_LINES["fix"])
    if hidden := Counter(finding.kind for finding in rest[_BRIEF_FINDINGS:]):
        kinds = ", ".join(f"{number} {kind}" for kind, number in hidden.items())
        yield _Line(text=f"... {counted(hidden.total(), 'more finding')} in report.html: {kinds}")
    if unexplained := list(firsts)[in_full:]:
        yield from _labelled("  explain", [", ".join(map(explain_command, unexplained))])
    if result.reasons:
        yield _Line()
    for reason in result.reasons:
        names = ", ".join(check.name for check in result.checks if check.reason == reason)
        yield from _labelled("unknown", [f"{names}: {reason}"], _COLOURS["unknown"], limit=30)


def _title(finding: Finding, result: Result) -> _Line:
    expected = is_expected(finding, result)
    label = f"{finding.kind}{' (expected)' if expected else ''}  "
    message = clip(" ".join(finding.message.strip().split("\n")), _LONGEST_TEXT)
    return _Line(label, message, "bold cyan" if expected else _COLOURS["fail"])


def _finding(finding: Finding, result: Result, with_code: bool) -> Iterator[_Line]:
    from distlab.report.code import callers_as_text, code_as_text, evidence_beside_calls

    yield _title(finding, result)
    if finding.source:
        yield _Line("  at".ljust(_LABEL_WIDTH), finding.source, text_style="cyan", verbatim=True)
    for text in code_as_text(finding.code) if with_code else ():
        yield _Line(" " * _LABEL_WIDTH, text, text_style="bold" if text.startswith(">") else "dim", verbatim=True)
    yield from _labelled("  from", callers_as_text(finding))
    yield from _labelled("  needs", [finding.needs] if finding.needs else [], "yellow")
    yield from _labelled("  evidence", evidence_beside_calls(finding), limit=_DETAIL_LINES["evidence"])
    yield from _labelled("  then", finding.consequences, limit=_DETAIL_LINES["then"])
    yield from _labelled("  fix", [finding.fix] if finding.fix else [], "green", _DETAIL_LINES["fix"])
    yield from _labelled("  showed", ["from a cold start too"] if finding.confirmed and result.warm else [])
    yield _Line("  explain".ljust(_LABEL_WIDTH), explain_command(finding.kind), verbatim=True)


def _matrix(result: Result) -> Iterator[_Line]:
    cells = runs_of(result)
    repeats = repeats_of(result)
    rows = list(_tallies(repeats)) if repeats else [(run.verdict, name, brief_gist(run)) for name, run in cells]
    width = min(max((len(name) for _, name, _ in rows), default=0), 40)
    if rows:
        yield _Line()
    for verdict, name, about in rows:
        yield _Line(f"  {verdict}".ljust(_LABEL_WIDTH), f"{name:{width}}  {about}".lstrip(), _COLOURS[verdict])
    distinct: dict[object, tuple[str, Result]] = {}
    for name, cell in sorted(cells, key=lambda each: each[1].verdict != "fail"):
        if cell.verdict != "pass":
            cause = (*{(each.kind, each.source): None for each in cell.findings}, *cell.reasons)
            distinct.setdefault(cause, (name, cell))
    for name, cell in list(distinct.values())[:_FULL_CELLS]:
        yield _Line()
        yield _Line(("run" if repeats else "cell").ljust(_LABEL_WIDTH), f"{name}: {headline(cell)}", text_style="bold")
        yield from _causes(cell, 1)
    for reason in dict.fromkeys(check.reason for check in result.checks if check.reason):
        yield from _labelled("unknown", [reason], _COLOURS["unknown"])


def _tallies(repeats: dict[str, list[Result]]) -> Iterator[tuple[Verdict, str, str]]:
    """How often each cell failed, and how often each cause showed."""
    for name, runs in repeats.items():
        if name:
            yield worst(run.verdict for run in runs), name, how_often(runs)
        failed = [run for run in runs if run.verdict == "fail"]
        causes = Counter(
            cause
            for run in failed
            for cause in dict.fromkeys(each.kind + f" at {each.source}" * bool(each.source) for each in run.findings)
        )
        for cause, number in causes.most_common(_BRIEF_FINDINGS):
            yield "fail", name, f"{cause}, in {number} of {len(runs)}"


def _checked(result: Result) -> Iterator[_Line]:
    """Only a pass lists what was checked: under any other verdict the list would read as comfort."""
    if result.verdict != "pass":
        return
    summaries: dict[str, list[str]] = {}
    for _, run in runs_of(result):
        for check in run.checks:
            if check.verdict == "pass" and check.summary:
                summaries.setdefault(check.name, []).append(check.summary)
    width = max(map(len, summaries), default=0)
    rows = [
        f"{name:{width}}  {texts[0]}" + (" (in the first such cell)" if len(set(texts)) > 1 else "")
        for name, texts in summaries.items()
    ]
    yield from _labelled("checked", rows, "green", limit=20)


def _scorecard(result: Result, audit: AuditRecord) -> Iterator[_Line]:
    scores = scorecard(result)
    width = max(len(check.name) for check in result.checks)
    for standing, name, text in scores:
        about = f"{name:{width}}  {clip(' '.join(text.split()), _LONGEST_TEXT)}"
        yield _Line(standing.ljust(len("not checked") + 2), about, _STANDING_COLOURS[standing])
    yield _Line()
    clusters = [f"{each.verdict:7}  {describe_cluster(each)}" for each in audit.clusters]
    yield from _labelled("clusters", clusters, limit=30)


def _notes(result: Result) -> Iterator[_Line]:
    idle: dict[str, dict[str, None]] = {}
    for each in (each for run in (result, *result.cells) for each in run.not_checked if not result.audit):
        idle.setdefault(each.reason, {})[each.name] = None
    for reason, (*others, last) in idle.items():
        names = f"{', '.join(others)} and {last} were" if others else f"{last} was"
        yield from _labelled("skipped", [f"{names} not checked: {reason}"], "yellow", limit=4)
    notes = list(dict.fromkeys(note.message for run in (result, *result.cells) for note in run.notes))
    for note in notes[:_NOTES]:
        yield from _labelled("note", [note], "yellow", limit=4)
    if len(notes) > _NOTES:
        yield from _labelled("", [f"... {counted(len(notes) - _NOTES, 'more note')} in report.html"])
