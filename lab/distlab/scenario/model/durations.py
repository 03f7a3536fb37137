"""A time that was typed as an option's value."""

from __future__ import annotations

import contextlib

from pydantic import TypeAdapter, ValidationError

from distlab.base.errors import ScenarioError
from distlab.scenario.model.parts import Seconds
from distlab.scenario.model.problems import Problem


def seconds_above_zero(option: str, text: str) -> float:
    with contextlib.suppress(ValidationError, Problem):
        if seconds := TypeAdapter[float](Seconds).validate_python(text):
            return seconds
    raise ScenarioError(f"{option} takes a time above 0, such as 90 or 10m, not {text!r}")
