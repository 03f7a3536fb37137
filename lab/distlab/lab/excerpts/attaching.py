"""Gives each finding the lines around its source, and the calls that led there."""

from __future__ import annotations

from collections.abc import Mapping

from distlab.history.result import Call, Code, Finding
from distlab.history.runs import Run
from distlab.lab.excerpts.call_paths import CallPaths
from distlab.lab.excerpts.project_files import ProjectFiles
from distlab.protocol.events import Frame

_LINES_AROUND = 4
_MOST_CALLS = 6


def attach_code(findings: list[Finding], main: Run, others: Mapping[str, Run], files: ProjectFiles) -> None:
    """`others` are the runs that findings may name."""
    paths = CallPaths()
    for finding in findings:
        file, _, number = (finding.source or "").rpartition(":")
        if not (number.isdecimal() and main.history.is_user_code(file)):
            continue
        runs = [others[name] for name in finding.runs if name in others]
        frames = next(filter(None, (paths.to(finding, run) for run in (*runs, main))), [])
        finding.calls = [_call(frame, main, files) for frame in frames[-_MOST_CALLS:]]
        finding.code = _code(file, int(number), frames[-1][2] if frames else "", files)


def _code(file: str, number: int, function: str, files: ProjectFiles) -> Code | None:
    source = files.read(file)
    if source.why_not_shown:
        return Code(line=number, why_not_shown=source.why_not_shown)
    if not source.has(number, function):
        return None
    first, last = max(1, number - _LINES_AROUND), min(len(source.lines), number + _LINES_AROUND)
    return Code(line=number, first_line=first, lines=[source.line(each) for each in range(first, last + 1)])


def _call(frame: Frame, run: Run, files: ProjectFiles) -> Call:
    file, number, function = frame[:3]
    source = files.read(file)
    text = source.line(number).strip() if source.has(number, function) else None
    return Call(source=f"{run.history.shorten(file)}:{number}", function=function, text=text)
