"""What is said of the runs once the tests are over, in the terminal and on GitHub."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from distlab.history.result import Result
from distlab.report import ci
from distlab.report.text import for_log
from distlab.report.verdict import verdict_text
from distlab.report.wording import gist

_PASSES_IN_FULL = 4


@dataclass(frozen=True)
class _Run:
    nodeid: str
    result: Result
    project: Path
    source: str
    has_failed: bool


def write_summary(terminal: Any, reports: list[pytest.TestReport]) -> None:
    root = terminal.config.rootpath.resolve()
    runs = [
        _Run(
            report.nodeid, Result.model_validate(each["result"]), root / each["project"], each["source"], report.failed
        )
        for report in reports
        if not report.skipped
        for each in vars(report)["distlab_runs"]
    ]
    # Other tests have told their own failures, and what one that passed has run may have been meant to fail.
    scenarios = [run for run in runs if run.source == "scenario"]
    notes: dict[str, list[str]] = {}
    for run in runs:
        for note in run.result.notes if run.source == "mark" and not run.has_failed else ():
            notes.setdefault(note.message, []).append(run.nodeid)
    if scenarios or notes:
        terminal.section("distlab")
        _write_verdicts(terminal, scenarios)
        _write_notes(terminal, notes)
    news = [run for run in runs if run.source == "scenario" or run.has_failed]
    if news and os.environ.get("GITHUB_ACTIONS") == "true":
        _tell_github(terminal, news)


def _write_notes(terminal: Any, notes: dict[str, list[str]]) -> None:
    for message, (first, *others) in notes.items():
        terminal.write("NOTE  ", bold=True, yellow=True)
        terminal.line(for_log(f"{first}{f' and {len(others)} more' if others else ''}: {message}"))


def _write_verdicts(terminal: Any, runs: list[_Run]) -> None:
    is_in_full = len(runs) <= _PASSES_IN_FULL or terminal.verbosity > 0
    for run in runs:
        result = run.result
        colour = {"pass": "green", "fail": "red", "unknown": "yellow"}[result.verdict]
        terminal.write(f"{result.verdict.upper()}  ", bold=True, **{colour: True})
        about = gist(result).split("\n")[0]
        if result.verdict == "pass" and not is_in_full:
            about += f"; checked {', '.join(check.name for check in result.checks if check.summary)}"
        terminal.line(for_log(f"{run.nodeid}: {about}"))
        if result.verdict == "pass" and is_in_full:
            for line in filter(None, verdict_text(result).splitlines()[1:]):
                terminal.line(f"  {line}")


def _tell_github(terminal: Any, runs: list[_Run]) -> None:
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or ".")
    for command in dict.fromkeys(each for run in runs for each in ci.annotations(run.result, run.project, workspace)):
        terminal.line(command)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        results: dict[str, Result] = {}
        for number, run in enumerate(runs, 1):
            name = f"{run.nodeid} (run {number})" if run.nodeid in results else run.nodeid
            # The test's name holds the cell's already.
            results[name] = run.result.model_copy(update={"cell": None})
        try:
            with open(path, "a", encoding="utf-8") as summary:
                summary.write(ci.job_summary(results))
        except OSError as error:
            terminal.line(f"the job summary could not be written to {path}: {error.strerror}", yellow=True)
