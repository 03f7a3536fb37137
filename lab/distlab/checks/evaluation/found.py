"""What `evaluation` found by itself, as settings for a scenario that repeats it."""

from __future__ import annotations

import glob
from typing import Any

from distlab.checks.evaluation.check import EvaluationCheck, compare
from distlab.checks.evaluation.experiments import NotCheckable, Wanted
from distlab.checks.evaluation.reporting import names_of
from distlab.checks.evaluation.settings import EvaluationSettings
from distlab.history.runs import MissingEvidence, Runs


def found_settings(runs: Runs) -> dict[str, Any]:
    """The entries for `checks:`. Empty if no result was compared."""
    settings = EvaluationCheck().settings_in(runs.main.scenario)
    if not isinstance(settings, EvaluationSettings):
        return {}
    try:
        trial, _ = compare(settings, runs)
    except (Wanted, NotCheckable, MissingEvidence):
        return {}
    names = names_of([*trial.agreeing, *(each.pair for each in trial.mismatches)])
    found = {"results": settings.results or [glob.escape(each) for each in names], "ignore": settings.ignore}
    return {"evaluation": {key: list(value) for key, value in found.items() if value}} if names else {}
