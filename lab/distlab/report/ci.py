"""Results in the forms that CI systems read: JUnit XML, a job summary and annotations."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

from distlab.base.words import counted
from distlab.history.result import Finding, Result
from distlab.report.text import clip, printable
from distlab.report.verdict import verdict_text
from distlab.report.wording import gist, is_expected, runs_of, setting

# GitHub drops a summary of over 1 MiB whole.
_SUMMARY_BYTES = 900_000
_SUMMARY_FINDINGS = 10
_ICONS = {"pass": "\u2705 pass", "fail": "\u274c **fail**", "unknown": "\u26a0\ufe0f **unknown**"}
Reproducer = Callable[[Result], str | None]
"""Gives the command that runs a failure again."""


def junit_xml(results: dict[str, Result], reproducer: Reproducer = lambda _: None) -> str:
    """A suite per scenario and a case per cell. A fail is a failure, and an unknown is an error."""
    root = ElementTree.Element("testsuites", name="distlab")
    for scenario, result in results.items():
        cases = _cases(scenario, result)
        suite = _child(root, "testsuite", name=scenario, **_totals([run for _, run in cases]))
        for name, run in cases:
            _test_case(suite, scenario, name, run, reproducer(run))
    root.attrib.update(_totals([run for name, each in results.items() for _, run in _cases(name, each)]))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _cases(scenario: str, result: Result) -> list[tuple[str, Result]]:
    cases = [(f"{scenario}[{cell}]" if cell else scenario, run) for cell, run in runs_of(result)]
    # A matrix that was cut short may hold only passing cells, and must not read as a pass.
    if result.verdict != "pass" and all(run.verdict == "pass" for _, run in cases):
        cases.append((scenario, result))
    return cases


def _child(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    return ElementTree.SubElement(parent, tag, {key: printable(text) for key, text in attributes.items()})


def _totals(runs: list[Result]) -> dict[str, str]:
    verdicts = [run.verdict for run in runs]
    return {
        "tests": str(len(runs)),
        "failures": str(verdicts.count("fail")),
        "errors": str(verdicts.count("unknown")),
        "time": f"{sum(run.seconds or 0 for run in runs):.3f}",
    }


def _test_case(suite: ElementTree.Element, scenario: str, name: str, run: Result, reproduce: str | None) -> None:
    case = _child(suite, "testcase", classname=scenario, name=name, time=f"{run.seconds or 0:.3f}")
    properties = _child(case, "properties")
    facts = {"verdict": run.verdict, "runtime": run.runtime, "seed": run.seed, "folder": run.folder}
    for key, value in facts.items():
        if value is not None:
            _child(properties, "property", name=f"distlab.{key}", value=str(value))
    for finding in run.findings:
        _child(properties, "property", name="distlab.finding", value=f"{finding.kind}: {finding.message}")
    if run.verdict == "pass":
        outcome = _child(case, "system-out")
    elif run.verdict == "fail":
        outcome = _child(case, "failure", message=gist(run), type=run.findings[0].kind if run.findings else "fail")
    else:
        outcome = _child(case, "error", message=gist(run), type="unknown")
    outcome.text = verdict_text(run, reproduce=reproduce)


def job_summary(results: dict[str, Result], reproducer: Reproducer = lambda _: None) -> str:
    """Markdown for GITHUB_STEP_SUMMARY: a row per run, then the causes of those that did not pass."""
    cases = [case for scenario, result in results.items() for case in _cases(scenario, result)]
    lines = ["## distlab", "", "| Verdict | Scenario | Result | Ran on |", "| --- | --- | --- | --- |"]
    for name, run in cases:
        cells = (name, gist(run), ", ".join(setting(run)))
        lines.append(f"| {_ICONS[run.verdict]} | {' | '.join(_markdown(each, 300) for each in cells)} |")
    for name, run in cases:
        if run.verdict != "pass" and (run.findings or run.reasons):
            lines += ["", f"### {_markdown(name)}", "", *_causes(run)]
            if command := reproducer(run):
                lines.append(f"- Reproduce: {_markdown(command)}")
    text = "\n".join(lines).encode()
    if len(text) > _SUMMARY_BYTES:
        text = text[: text.rindex(b"\n", 0, _SUMMARY_BYTES)] + b"\n\nThe rest is in the run folders."
    return text.decode() + "\n"


def _causes(run: Result) -> list[str]:
    lines = []
    for finding in run.findings[:_SUMMARY_FINDINGS]:
        kind = finding.kind + (" (expected)" if is_expected(finding, run) else "")
        lines.append(f"- **{_markdown(kind)}**: {_markdown(finding.message)}")
        lines += [f"  - {label}: {_markdown(text)}" for label, text in _details(finding)]
    if hidden := len(run.findings[_SUMMARY_FINDINGS:]):
        lines.append(f"- and {counted(hidden, 'more finding')} in report.html")
    return lines + [f"- **unknown**: {_markdown(reason)}" for reason in run.reasons]


def _details(finding: Finding) -> list[tuple[str, str]]:
    details = [
        ("At", finding.source),
        ("Needs", finding.needs),
        *(("Evidence", each) for each in finding.evidence[:6]),
        *(("Then", each) for each in finding.consequences[:4]),
        ("Fix", finding.fix),
    ]
    return [(label, text) for label, text in details if text]


def _markdown(text: str, limit: int = 1000) -> str:
    """One line in which nothing is markup, a link or a table's border."""
    line = printable(clip(" ".join(text.split("\n")), limit))
    return re.sub(r"[\\`*_\[\]<>&|~#!$@]|:(?=\S)|(?<=www)\.", lambda found: f"\\{found[0]}", line)


def annotations(result: Result, project: Path, workspace: Path) -> list[str]:
    """GitHub's `::error` commands, one per distinct cause, at its line where that is in the workspace."""
    commands = []
    for _, run in _cases("", result):
        if run.verdict == "pass":
            continue
        unexpected = [finding for finding in run.findings if not is_expected(finding, run)]
        for finding in unexpected:
            place = _place(finding.source, project, workspace)
            details = [f"{label}: {text}" for label, text in _details(finding) if label != "At" or not place]
            commands.append(_error([finding.message, *details], **place, title=f"distlab: {finding.kind}"))
        commands += [_error([reason], title="distlab: unknown") for reason in run.reasons]
        if not unexpected and not run.reasons:
            commands.append(_error([gist(run)], title=f"distlab: {run.verdict}"))
    return list(dict.fromkeys(commands))


def _place(source: str | None, project: Path, workspace: Path) -> dict[str, str]:
    name, _, line = (source or "").rpartition(":")
    if not name or not line.isdecimal() or name.startswith("<"):
        return {}
    file, root = Path(os.path.normpath(project.resolve() / name)), workspace.resolve()
    return {"file": file.relative_to(root).as_posix(), "line": line} if file.is_relative_to(root) else {}


def _error(lines: list[str], **properties: str) -> str:
    message = "%0A".join(_data(line) for text in lines for line in clip(text, 1000).split("\n"))
    settings = (f"{key}={_data(text).replace(':', '%3A').replace(',', '%2C')}" for key, text in properties.items())
    return f"::error {','.join(settings)}::{message}"


def _data(text: str) -> str:
    return printable(text).replace("%", "%25")
