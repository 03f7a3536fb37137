"""The scenario that repeats an audit, with what the audit has learned of the job filled in."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from distlab.checks.audit.runs import GIVEN, AuditRuns
from distlab.checks.planning import active_checks
from distlab.history.file_lives import FOLDER_CHANGES, REMOVALS
from distlab.history.runs import Run
from distlab.scenario.loading.dumping import dump_scenario
from distlab.scenario.model.check_settings import read_choices

_MOST_PATTERNS = 12
_HEADER = "# Repeats an audit: `pytest` on this file, or `distlab run`. If you move it, adjust `project`.\n"


def scenario_text(audit: AuditRuns, folder: Path) -> str:
    scenario = audit.given.main.scenario
    whole = [trial for trial in (GIVEN, *audit.trials) if audit.has_succeeded(trial)]
    found: dict[str, Any] = {}
    if patterns := rank_zero_only([audit.runs_of(trial).main for trial in whole]):
        found["rank_zero_only"] = patterns
    for active in active_checks(scenario) if whole else ():
        if active.name in audit.assessment(whole[0]).outcomes:
            found |= active.check.found_settings(active.settings, audit.runs_of(whole[0]))
    # What the user has set stands.
    own = {name: choice for name, choice in scenario.checks.items() if choice is not True or name not in found}
    filled = scenario.model_copy(update={"checks": read_choices(found, is_stored=False) | own})
    # Inside the project, the file goes on working when the project is moved or cloned.
    relative_to = folder if folder.is_relative_to(scenario.project) else None
    return _HEADER + dump_scenario(filled, relative_to=relative_to, brief=True)


def rank_zero_only(runs: list[Run]) -> list[str]:
    """Patterns of the files that rank 0 left in every run, and that no other rank touched in any."""
    if not runs or sum(runs[0].scenario.ranks_by_node(runs[0].scenario.main_job).values()) < 2:
        return []
    kept, touched = zip(*map(_files, runs), strict=True)
    history = runs[0].history
    candidates = dict.fromkeys(_pattern(history.shorten(path)) for path in kept[0])
    return sorted(
        pattern
        for pattern in candidates
        if all(any(history.matches(pattern, path) for path in paths) for paths in kept)
        if not any(history.matches(pattern, path) for paths in touched for path in paths)
    )[:_MOST_PATTERNS]


def _files(run: Run) -> tuple[list[str], set[str]]:
    """Those that rank 0 wrote and left there, and those that anyone else changed."""
    history, kept, touched = run.history, [], set()
    for life in run.file_lives.by_place.values():
        changes = [each for each in life.changes if each.how not in FOLDER_CHANGES and not each.failed]
        if not changes or not history.is_in_jobs_folders(life.path) or "/__pycache__/" in life.path:
            continue
        if life.unattributed or any(history.actor(each).rank != 0 for each in changes):
            touched.add(life.path)
        elif changes[-1].how not in REMOVALS:
            kept.append(life.path)
    return kept, touched


def _pattern(path: str) -> str:
    """Steps, times and ids change from run to run. A name's ending does not."""
    stem, ending = re.fullmatch(r"(.*?)(\.[A-Za-z]\w*)?", path, re.DOTALL).groups("")  # type: ignore[union-attr]
    return re.sub(r"(?:[0-9a-f]{8,}|\d+)(?:[-_.:T]?\d+)*|[*?\[]", "*", stem).replace("**", "*") + ending
