"""report.html: a fixed page plus one JSON value, from which the page's script draws everything."""

from __future__ import annotations

import json
import math
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from typing import Any

from distlab.history.folder import RunFolder
from distlab.history.history import History
from distlab.history.result import Comparison, Finding, Result
from distlab.history.runs import Run
from distlab.report.html.compared import clusters, compared, link_to_run
from distlab.report.html.lanes import Lanes
from distlab.report.html.logs import log_excerpts
from distlab.report.html.tables import file_table, port_table, stack_groups
from distlab.report.html.timeline import timeline
from distlab.report.html.training import training_views
from distlab.report.text import link_to, printable
from distlab.report.verdict import verdict_text
from distlab.report.wording import explain_command, gist, headline, is_expected, runs_of, setting
from distlab.scenario.model.scenario import Scenario

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = ("dom", "verdict", "compared", "timeline", "tables", "metrics", "training", "logs", "main")
MOST_FINDINGS = 500
MOST_POINTS = 2000


def write_report(folder: RunFolder, scenario: Scenario, history: History, result: Result) -> None:
    """Writes the folder's report.html. The logs must be complete by now."""
    lanes = Lanes(history)
    data = {
        **_verdict(folder, result),
        "title": result.cell or posixpath.basename(scenario.project.rstrip("/")),
        "reproduce": _replay_command(folder, history) if result.verdict == "fail" else None,
        "startedAt": history.run.started_at,
        "jobs": [_job(name, scenario) for name in scenario.jobs],
        "conditions": [condition.name for condition in scenario.cluster.conditions],
        "watched": history.run.watched,
        "lanes": [{"name": lane.name, "job": lane.job, "rank": lane.rank, "node": lane.node} for lane in lanes],
        "clusters": clusters(folder, result),
        "compared": compared(folder, result),
        "files": file_table(history, lanes, result),
        "ports": port_table(history, lanes, result),
        "metrics": [_plot(each) for check in result.checks for each in check.comparisons],
        "training": training_views(Run(scenario, history, folder.path)),
        "stacks": stack_groups(history, lanes),
    }
    # These two are large, and make their own text printable.
    _write(folder, result, data, timeline=timeline(history, lanes), logs=log_excerpts(folder, lanes))


def write_matrix_report(folder: RunFolder, result: Result) -> None:
    """Writes an index that links the report of each cell."""
    cells = []
    for name, cell in runs_of(result):
        page = f"cells/{Path(cell.folder).name if cell.folder else name}/report.html"
        link = link_to(page) if (folder.path / page).is_file() else None
        cells.append({"name": name, "verdict": cell.verdict, "gist": gist(cell), "seconds": cell.seconds, "link": link})
    _write(folder, result, {**_verdict(folder, result), "title": "matrix", "cells": cells})


def _verdict(folder: RunFolder, result: Result) -> dict[str, Any]:
    findings = [] if result.cells else result.findings
    return {
        "verdict": result.verdict,
        "headline": headline(result),
        "setting": setting(result),
        "findings": [_finding(folder, finding, result) for finding in findings[:MOST_FINDINGS]],
        "moreFindings": len(findings[MOST_FINDINGS:]),
        "checks": [
            {
                "name": check.name,
                "verdict": check.verdict,
                "reason": check.reason,
                "summary": check.summary,
                "findings": len(check.findings),
                "kinds": list(dict.fromkeys(finding.kind for finding in check.findings)),
            }
            for check in result.checks
        ],
        "notes": [{"kind": note.kind, "message": note.message} for note in result.notes[:MOST_FINDINGS]],
        "notChecked": [vars(each) for each in result.not_checked],
        "moreNotes": len(result.notes[MOST_FINDINGS:]),
    }


def _finding(folder: RunFolder, finding: Finding, result: Result) -> dict[str, Any]:
    from distlab.report.code import callers, code_lines, evidence_beside_calls

    code = finding.code
    return {
        **vars(finding),
        "isExpected": is_expected(finding, result),
        "runs": [{"name": name, "link": link_to_run(folder, name)} for name in finding.runs],
        "code": code_lines(code, around=len(code.lines)) if code else [],
        "whyNoCode": code and code.why_not_shown,
        "calls": [vars(call) for call in callers(finding)],
        "evidence": evidence_beside_calls(finding),
        "explain": explain_command(finding.kind),
    }


def _replay_command(folder: RunFolder, history: History) -> str:
    return shlex.join(["distlab", "replay", history.shorten(str(folder.path))])


def _job(name: str, scenario: Scenario) -> dict[str, str]:
    job = scenario.jobs[name]
    command = job.command if isinstance(job.command, str) else shlex.join(job.command)
    return {"name": name, "launcher": job.launcher, "command": command}


def _plot(comparison: Comparison) -> dict[str, Any]:
    """Points as `[step, actual, expected]`. A long series keeps the worst point of each stretch."""
    series = (comparison.steps, comparison.actual, comparison.expected)
    total = max(len(comparison.actual), len(comparison.expected))
    points = [[values[index] if index < len(values) else None for values in series] for index in range(total)]
    stride = math.ceil(total / MOST_POINTS) or 1
    kept = [max(points[start : start + stride], key=_gap) for start in range(0, total, stride)]
    return {"label": comparison.label, "points": kept, "total": total, "wrong": comparison.wrong}


def _gap(point: list[Any]) -> float:
    _, actual, expected = point
    gap = math.inf if actual is None or expected is None else abs(actual - expected)
    return math.inf if math.isnan(gap) else gap


def _inert(value: Any) -> Any:
    """The value with printable text and finite numbers throughout."""
    if isinstance(value, str):
        return value if value.isprintable() else "\n".join(map(printable, value.split("\n")))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _inert(each) for key, each in value.items()}
    return [_inert(each) for each in value] if isinstance(value, list | tuple) else value


def _in_pieces(data: dict[str, Any]) -> Iterator[str]:
    """As JSON. `iterencode` would hold less at once, but it does without the encoder in C."""
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    for place, (key, value) in enumerate(data.items()):
        yield f"{',' if place else '{'}{encode(key)}:"
        yield encode(value)
    yield "}"


def _write(folder: RunFolder, result: Result, data: dict[str, Any], **inert: Any) -> None:
    pieces = _in_pieces({**_inert(data), **inert})
    parts: dict[str, Iterable[str]] = {
        "title": [escape(printable(f"{result.verdict.upper()} {data['title']}"))],
        "style": [_asset("style.css")],
        "plain": [escape(verdict_text(result))],
        # With no "<" in it, no text can close the element that holds the data.
        "data": (piece.replace("<", "\\u003c") for piece in pieces),
        "script": ["\n".join(_asset(f"{name}.js") for name in _SCRIPTS)],
    }
    draft = folder.report_file.with_suffix(".html.tmp")
    with draft.open("w", encoding="utf-8") as page:
        for place, text in enumerate(re.split(r"\{\{(\w+)\}\}", _asset("page.html"))):
            page.writelines(parts[text] if place % 2 else [text])
    draft.replace(folder.report_file)


def _asset(name: str) -> str:
    return (_PAGE / name).read_text(encoding="utf-8")
