"""A finding's code and calls, as the terminal and the page show them."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

from distlab.history.result import Call, Code, Finding


class CodeLine(NamedTuple):
    number: int
    text: str
    is_the_findings: bool


def code_lines(code: Code, around: int) -> list[CodeLine]:
    """Without the indentation that all share, and without blank lines at either end."""
    near = {n: text for n, text in enumerate(code.lines, code.first_line) if abs(n - code.line) <= around}
    filled = [number for number, text in near.items() if text or number == code.line]
    numbers = range(filled[0], filled[-1] + 1) if filled else range(0)
    texts = textwrap.dedent("\n".join(near[number] for number in numbers)).split("\n")
    return [CodeLine(number, text, number == code.line) for number, text in zip(numbers, texts, strict=False)]


def code_as_text(code: Code | None) -> list[str]:
    if code is None:
        return []
    if code.why_not_shown:
        return [f"(its code is not shown: {code.why_not_shown})"]
    lines = code_lines(code, around=2)
    width = len(str(lines[-1].number)) if lines else 0
    return [f"{'>' if each.is_the_findings else ' '} {each.number:{width}} | {each.text}".rstrip() for each in lines]


def callers(finding: Finding) -> list[Call]:
    """The nearest first."""
    return finding.calls[-2::-1]


def callers_as_text(finding: Finding) -> list[str]:
    return [
        call.source + f" in {call.function}" * (call.function != "<module>") + f": {call.text}" * bool(call.text)
        for call in callers(finding)
    ]


def evidence_beside_calls(finding: Finding) -> list[str]:
    """A failure's evidence lists its frames too, which need not be said twice."""
    said = {f"{call.source} in {call.function}" for call in finding.calls}
    return [each for each in finding.evidence if each not in said]
