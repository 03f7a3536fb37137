"""What a hunt leaves in its folder: a scenario for each failure, and hunt.json."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from distlab.hunt.result import Failure, HuntResult
from distlab.hunt.trial_runner import scenario_to_keep
from distlab.report.text import clip, printable
from distlab.scenario.loading.dumping import dump_scenario
from distlab.trials.space import Space


def write_repro(space: Space, failure: Failure, folder: Path) -> None:
    """Replaces the failure's earlier file. One that did not show from a cold start stays out of repro/."""
    if failure.file:
        failure.file.unlink(missing_ok=True)
    place, finding = folder / ("repro" if failure.is_confirmed else "unconfirmed"), failure.findings[0]
    place.mkdir(exist_ok=True)
    names = (f"{finding.kind}{f'-{number}' if number > 1 else ''}.scenario.yaml" for number in range(1, 10_000))
    failure.file = next(place / name for name in names if not (place / name).exists())
    scenario = scenario_to_keep(space, failure.trial, failure.sighting)
    if not failure.is_confirmed and not scenario.warm:
        scenario = scenario.model_copy(update={"warm": True})
    # Inside the project, the file goes on working when the project is moved or cloned.
    relative_to = place if place.is_relative_to(scenario.project) else None
    about = clip(printable(f"{finding.kind}: {finding.message}"), 400)
    header = f"# {about}\n# `distlab hunt` saw it in {failure.shown} of {failure.runs} runs on {failure.trial}.\n"
    failure.file.write_text(header + dump_scenario(scenario, relative_to=relative_to, brief=True), encoding="utf-8")


def write_record(outcome: HuntResult, folder: Path, seed: int | None) -> None:
    record = {
        "format": 1,
        "verdict": outcome.verdict,
        "reason": outcome.reason,
        "seed": seed,
        "runs": outcome.runs,
        "seconds": round(outcome.seconds, 1),
        "interrupted": outcome.interrupted,
        "beyond_budget": outcome.beyond_budget,
        "failures": [_describe(each, folder) for each in outcome.failures],
        "covered": [{"trial": str(trial), "verdict": seen.verdict} for trial, seen in outcome.covered.items()],
        "not_covered": [{"what": what, "why": why} for what, why in outcome.not_covered],
        "notes": outcome.notes,
    }
    (folder / "hunt.json").write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def _describe(failure: Failure, folder: Path) -> dict[str, Any]:
    run = failure.sighting.folder
    return {
        "kind": failure.cause.kind,
        "trial": str(failure.trial),
        "ranks_per_node": failure.trial.shape,
        "distributed": not failure.is_plain,
        "confirmed": failure.is_confirmed,
        "smallest": failure.is_smallest,
        "shown": failure.shown,
        "runs": failure.runs,
        "scenario": failure.file and str(failure.file.relative_to(folder)),
        "run": run and str(Path(run).relative_to(folder)),
        "findings": [each.model_dump(mode="json") for each in failure.findings],
    }
