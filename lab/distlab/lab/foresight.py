"""Which variants a run's checks are going to ask for, as far as the runs that have been made show."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from distlab.checks import evidence
from distlab.checks.planning import ActiveCheck, active_checks, likely_variants, wanted_variants
from distlab.history.runs import Run, Runs
from distlab.scenario.model.scenario import Scenario


@dataclass
class _Course:
    active: ActiveCheck
    asked: dict[str, Scenario] = field(default_factory=dict)
    likely: dict[str, Scenario] = field(default_factory=dict)
    is_over: bool = False


class Foresight:
    def __init__(self, main: Run, made: Callable[[str, Scenario], Run | None]) -> None:
        self._main, self._made = main, made
        self._courses = [_Course(active) for active in active_checks(main.scenario)]

    def variants(self) -> dict[str, Scenario]:
        """If two checks use one name, the earlier one's stands."""
        expected: dict[str, Scenario] = {}
        for course in self._courses:
            self._follow(course)
            expected = course.likely | course.asked | expected
        return expected

    def _follow(self, course: _Course) -> None:
        while not course.is_over:
            made = {name: run for name, scenario in course.asked.items() if (run := self._made(name, scenario))}
            if len(made) < len(course.asked):
                return
            active, runs = course.active, Runs(self._main, made)
            course.likely, course.is_over = {}, True
            # A check that crashes does so again when its turn comes, and is reported then.
            with contextlib.suppress(Exception):
                if not evidence.is_in_vain(active, runs) and (wanted := wanted_variants(active, runs, course.asked)):
                    course.asked, course.is_over = course.asked | wanted, False
                    course.likely = likely_variants(active, runs, course.asked)
