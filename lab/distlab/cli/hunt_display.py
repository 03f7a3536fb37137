"""A hunt in the terminal: a line for each run, and the summary."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.status import Status
from rich.text import Text

from distlab.base.words import counted
from distlab.cli.stored import shown
from distlab.hunt.result import Failure, HuntResult
from distlab.hunt.sighting import Sighting
from distlab.hunt.trial_runner import Listener
from distlab.report.code import callers_as_text, code_as_text, evidence_beside_calls
from distlab.report.text import clip, for_log
from distlab.report.wording import explain_command
from distlab.trials.trial import Trial

_COLOURS = {"pass": "green", "fail": "bold red", "unknown": "bold yellow"}
_LABEL_WIDTH = 13
Line = tuple[str, str, str]
"""A label, its style and a text."""


class HuntProgress(Listener):
    def __init__(self, console: Console, budget_s: float) -> None:
        self._console = console
        self._budget_s = budget_s
        self._began = time.monotonic()
        self._status = Status("", console=console) if console.is_terminal and not console.is_dumb_terminal else None

    def __enter__(self) -> HuntProgress:
        self._console.print(Text(f"hunting, with a budget of {self._budget_s:g} s"))
        if self._status:
            self._status.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._status:
            self._status.stop()

    def began(self, trial: Trial, purpose: str) -> None:
        if self._status:
            self._status.update(Text(for_log(f"{purpose}: {trial}", self._console.encoding)))

    def ended(self, trial: Trial, purpose: str, sighting: Sighting) -> None:
        seen = ", ".join(dict.fromkeys(each.kind for each in sighting.findings))
        seen = seen or ("cut short" if sighting.timed_out_after_s and purpose != "confirm" else sighting.verdict)
        line = Text.assemble(
            (f"{time.monotonic() - self._began:4.0f} s  {purpose:8}", "dim"),
            for_log(f"{trial}{', cold' * (purpose == 'confirm')}: ", self._console.encoding),
            (seen, _COLOURS[sighting.verdict]),
        )
        self._console.print(line, soft_wrap=True)


def print_summary(outcome: HuntResult, folder: Path, console: Console) -> None:
    for label, style, text in _lines(outcome, folder):
        for index, part in enumerate(text.split("\n")):
            head = ("" if index else label + " ").ljust(_LABEL_WIDTH)
            line = Text.assemble((head, style), for_log(clip(part, 1000), console.encoding))
            line.rstrip()
            console.print(line, soft_wrap=True)


def _lines(outcome: HuntResult, folder: Path) -> Iterator[Line]:
    blank = ("", "", "")
    yield blank
    effort = f"{counted(outcome.runs, 'run')} and {outcome.seconds:.0f} s"
    if outcome.verdict == "pass" and outcome.beyond_budget:
        left = f"{counted(outcome.beyond_budget, 'trial')} left; the {len(outcome.covered)} covered showed no failure"
        yield "INCOMPLETE", _COLOURS["unknown"], f"the budget ran out with {left}, in {effort}"
    else:
        yield outcome.verdict.upper(), _COLOURS[outcome.verdict], f"{_headline(outcome)}, in {effort}"
    if outcome.reason:
        yield "because", _COLOURS["unknown"], outcome.reason
    for failure in outcome.failures:
        yield blank
        yield from _failure(failure)
    yield blank
    if outcome.covered:
        yield "covered", "dim", "\n".join(f"{trial}: {seen.verdict}" for trial, seen in outcome.covered.items())
    by_reason: dict[str, list[str]] = {}
    for what, why in outcome.not_covered:
        by_reason.setdefault(why.strip().partition("\n")[0], []).append(what)
    gaps = ["\n".join([*whats, f"  ({why})"]) for why, whats in by_reason.items()]
    if gaps:
        yield "not covered", "yellow", "\n".join(gaps)
    for note in outcome.notes:
        yield "note", "yellow", note
    yield "hunt folder", "dim", shown(folder)


def _headline(outcome: HuntResult) -> str:
    if outcome.verdict == "fail":
        return f"found {counted(sum(each.is_confirmed for each in outcome.failures), 'failure')}"
    if outcome.interrupted:
        return "interrupted"
    if outcome.failures:
        return "saw a failure that did not show again from a cold start"
    return "could not test the job" if outcome.reason else "found no failure"


def _failure(failure: Failure) -> Iterator[Line]:
    finding, *others = failure.findings
    yield finding.kind, _COLOURS["fail" if failure.is_confirmed else "unknown"], finding.message
    if finding.source:
        yield "  at", "dim", "\n".join([finding.source, *code_as_text(finding.code)])
    if callers := callers_as_text(finding):
        yield "  from", "dim", "\n".join(callers)
    if evidence := evidence_beside_calls(finding):
        yield "  evidence", "dim", "\n".join(evidence[:4])
    if also := {each.kind: each.message for each in reversed(others) if each.kind != finding.kind}:
        yield "  also", "dim", "\n".join(f"{kind}: {message}" for kind, message in also.items())
    if finding.fix:
        yield "  fix", "green", finding.fix
    size = f"{failure.trial}{': a plain bug, and not a distributed one' * failure.is_plain}"
    yield "  needs", "dim", size if failure.is_smallest or failure.is_plain else f"{size} (not shrunk to the end)"
    start = "a cold start among them" if failure.is_confirmed else "and not from a cold start"
    yield "  showed", "dim", f"in {failure.shown} of {counted(failure.runs, 'run')}, {start}"
    yield "  explain", "dim", explain_command(finding.kind)
    if failure.is_confirmed and failure.sighting.folder:
        yield "  report", "dim", shown(Path(failure.sighting.folder, "report.html"))
    if failure.file:
        yield "  reproduce", "bold", shlex.join(["distlab", "run", shown(failure.file)])
