"""The `output` source: numbers that a rank printed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from decimal import Decimal

from distlab.protocol.colours import without_colours
from distlab.readers.base import MAX_SAMPLES, TOO_MANY, Sample, Unreadable, sample
from distlab.readers.text import plain_number


def read_output(lines: Iterable[str], patterns: Iterable[str]) -> dict[str, list[Sample] | Unreadable]:
    """What each regular expression finds, in one pass over a log."""
    searches: dict[str, tuple[re.Pattern[str], list[Sample]]] = {
        pattern: (re.compile(pattern), []) for pattern in patterns
    }
    problems: dict[str, Unreadable] = {}
    for line in lines:
        line = without_colours(line)
        # A progress bar redraws its line after a carriage return.
        for part in line.rstrip("\r\n").split("\r"):
            for pattern, (regex, samples) in searches.items():
                if pattern not in problems and regex.search(part):
                    try:
                        samples += filter(None, map(_to_sample, regex.finditer(part)))
                    except Unreadable as problem:
                        problems[pattern] = problem
                    if len(samples) > MAX_SAMPLES:
                        problems[pattern] = Unreadable("unknown", f"the output {TOO_MANY}")
    return {pattern: problems.get(pattern) or samples for pattern, (_, samples) in searches.items()}


def _to_sample(match: re.Match[str]) -> Sample | None:
    names = match.re.groupindex
    printed = match[names.get("value") or (2 if names.get("step") == 1 else 1)]
    if printed is None:
        return None
    value = _number(printed, match)
    step = float(_number(match["step"], match)) if "step" in names and match["step"] else math.nan
    found = sample(float(value), step if math.isfinite(step) else None)
    if math.isfinite(found["value"]):
        found["precision"] = float(f"5e{int(Decimal(value).as_tuple().exponent) - 1}")
    return found


def _number(text: str, match: re.Match[str]) -> str:
    try:
        # A group such as (\S+) takes the punctuation around the number with it.
        return plain_number(text.strip("[]{}'\" ").lstrip("(").rstrip(".,;:|)]}'\""))
    except ValueError:
        line = match.string.strip()[:120]
        raise Unreadable("unreadable", f"{text[:40]!r} is not a number, in the line {line!r}") from None
